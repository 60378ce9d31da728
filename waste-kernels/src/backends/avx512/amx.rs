//! The matrix product on panels of trellis codes, with AMX.
//!
//! A tile register has 16 rows of 64 bytes. One instruction multiplies 64 columns of 16 tokens by those
//! of 16 rows of weights, which it takes in the order that a panel already has.

use std::arch::asm;
use std::arch::x86_64::*;
use std::sync::OnceLock;

use bytemuck::{Zeroable, bytes_of_mut, cast};

use super::Avx512;
use super::tile::{add_scaled, rotated_product, total_bias};
use crate::backends::isa::{MAX_TILE_TOKENS as TOKENS, TILE_TOKENS};
use crate::backends::layouts::{Group, Panel, ROTATED_GROUPS};
use crate::formats::BLOCK;
use crate::memory::Upcoming;

/// The operand of `ldtilecfg` that gives all eight tiles their full size.
static CONFIG: [u8; 64] = {
    let (mut config, mut tile) = ([0; 64], 0);
    config[0] = 1;
    while tile < 8 {
        (config[16 + 2 * tile], config[48 + tile]) = (64, 16);
        tile += 1;
    }
    config
};

/// The bit of the tiles' contents among the parts of a thread's state.
const XFEATURE_XTILEDATA: libc::c_long = 18;

/// Whether the CPU and the kernel have AMX. This changes nothing in the process.
pub(super) fn is_present() -> bool {
    const TILE_AND_INT8: u32 = 3 << 24;
    const ARCH_GET_XCOMP_SUPP: libc::c_long = 0x1021;
    static PRESENT: OnceLock<bool> = OnceLock::new();
    *PRESENT.get_or_init(|| {
        let mut parts = 0u64;
        __cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8
            // SAFETY: this call writes 64 bits to `parts`.
            && unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_GET_XCOMP_SUPP, &raw mut parts) } == 0
            && parts >> XFEATURE_XTILEDATA & 1 == 1
    })
}

/// Whether the system allows AMX, and it gives the results of the vector units.
///
/// The permission is the whole process's, and makes the kernel refuse signal stacks that are too small
/// for the tiles. So only a product asks for it, and only once.
pub(super) fn is_usable(_: Avx512) -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    static USABLE: OnceLock<bool> = OnceLock::new();
    *USABLE.get_or_init(|| {
        is_present()
            // SAFETY: this call takes no pointer.
            && unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } == 0
            // SAFETY: the token proves AVX-512, and the lines above prove AMX.
            && unsafe { agrees_with_vnni() }
    })
}

/// Multiplies arbitrary bytes with both kernels.
///
/// # Safety
/// The process must be allowed to use AMX.
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
unsafe fn agrees_with_vnni() -> bool {
    let mut panels = [Panel { scale: [1.0; BLOCK], ..Panel::zeroed() }; ROTATED_GROUPS];
    let mut tokens = [[Group { scale: 1.0, ..Group::zeroed() }; ROTATED_GROUPS]; TOKENS];
    let weights = panels.iter_mut().flat_map(|panel| bytes_of_mut(&mut panel.values));
    let inputs = tokens.iter_mut().flatten().flat_map(|group| bytes_of_mut(&mut group.values));
    for (byte, place) in weights.chain(inputs).zip(0u32..) {
        *byte = (place.wrapping_mul(0x9e37_79b9) >> 24) as u8;
    }
    let (x, upcoming) = (tokens.each_ref().map(|token| &token[..]), &mut Upcoming::default());
    let [mut ours, mut expected] = [[[0.0; BLOCK]; TOKENS]; 2];
    for (x, sums) in x.chunks(TILE_TOKENS).zip(expected.chunks_mut(TILE_TOKENS)) {
        rotated_product(&panels, x, sums, upcoming);
    }
    // SAFETY: the caller vouches for AMX.
    unsafe { product(&panels, &x, &mut ours, upcoming) };
    ours == expected
}

/// As [`rotated_product`], for up to 16 tokens.
///
/// # Safety
/// The process must be allowed to use AMX.
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) unsafe fn product(
    panels: &[Panel],
    x: &[&[Group]],
    sums: &mut [[f32; BLOCK]],
    upcoming: &mut Upcoming,
) {
    assert!((1..=ROTATED_GROUPS).contains(&panels.len()) && x.len() <= TOKENS);
    // A tile's rows must be evenly spaced, and an expert's tokens are not. The results later take the
    // place of these copies.
    let mut rows = [[_mm512_setzero_si512(); 4]; TOKENS];
    for (row, groups) in rows.iter_mut().zip(x) {
        for (halves, group) in row.as_chunks_mut::<2>().0.iter_mut().zip(*groups) {
            *halves = cast(group.values);
        }
        upcoming.prefetch(2);
    }
    // SAFETY: the caller vouches for AMX. Each step reads 64 bytes of each of `rows`, and 16 runs of a
    // panel. There are two steps for each panel, and at most four in all. The stores cover `rows`.
    unsafe {
        configure();
        asm!(
            "tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3",
            "2:",
            ".irp half, 0, 1",
            "tileloadd tmm4, [{x} + {stride} + 64 * \\half]",
            "tileloadd tmm5, [{weights} + {stride} + 4096 * \\half]",
            "tdpbsud tmm0, tmm4, tmm5",
            "tileloadd tmm6, [{weights} + {stride} + 4096 * \\half + 64]",
            "tdpbsud tmm1, tmm4, tmm6",
            "tileloadd tmm7, [{weights} + {stride} + 4096 * \\half + 128]",
            "tdpbsud tmm2, tmm4, tmm7",
            "tileloadd tmm5, [{weights} + {stride} + 4096 * \\half + 192]",
            "tdpbsud tmm3, tmm4, tmm5",
            ".endr",
            "add {x}, 128",
            "add {weights}, {panel_bytes}",
            "dec {panels}",
            "jnz 2b",
            "tilestored [{out} + {stride}], tmm0",
            "tilestored [{out} + {stride} + 64], tmm1",
            "tilestored [{out} + {stride} + 128], tmm2",
            "tilestored [{out} + {stride} + 192], tmm3",
            x = inout(reg) &raw const rows => _,
            weights = inout(reg) panels.as_ptr() => _,
            panels = inout(reg) panels.len() => _,
            out = in(reg) &raw mut rows,
            stride = in(reg) 4 * BLOCK,
            panel_bytes = const size_of::<Panel>(),
            out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
            out("tmm4") _, out("tmm5") _, out("tmm6") _, out("tmm7") _,
            options(nostack),
        );
    }
    let scales = cast(panels[0].scale);
    for ((mut dots, groups), sums) in rows.into_iter().zip(x).zip(sums) {
        for dots in &mut dots {
            *dots = _mm512_add_epi32(*dots, _mm512_set1_epi32(total_bias(groups)));
        }
        add_scaled(sums, dots, scales, groups[0].scale);
        upcoming.prefetch(1);
    }
}

/// Gives this thread's tiles their shapes. Loading those is slow, so it first looks whether they are
/// there. Other code on the thread may have changed them since the last product.
///
/// # Safety
/// The process must be allowed to use AMX.
#[inline(always)]
unsafe fn configure() {
    let mut present = [0u8; 64];
    // SAFETY: the caller vouches for AMX, and both operands have 64 bytes.
    unsafe {
        asm!("sttilecfg [{}]", in(reg) &raw mut present, options(nostack, preserves_flags));
        if present != CONFIG {
            asm!(
                "ldtilecfg [{}]", in(reg) &raw const CONFIG,
                out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
                out("tmm4") _, out("tmm5") _, out("tmm6") _, out("tmm7") _,
                options(nostack, preserves_flags, readonly),
            );
        }
    }
}
