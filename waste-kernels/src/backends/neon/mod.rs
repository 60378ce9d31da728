//! NEON, which every 64-bit Arm CPU has, with the dot product extensions where present.

mod lanes;
mod pack;
mod pairs;
mod rvq;
mod tile;
mod trellis;

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use crate::backends::isa::{Isa, Simd};
use crate::backends::layouts::{Group, Lanes, Line, Panel, Segment, TrellisLanes};
use crate::formats::codebooks::Codebooks;
use crate::formats::{BLOCK, Grouped, Rvq, Trellis};
use crate::memory::prefetch;

/// The instructions that multiply bytes. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    Plain,
    Dotprod,
    I8mm,
}

/// Proof that this CPU has NEON and the instructions of a level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Neon(Level);

impl Neon {
    pub fn detect(level: Level) -> Option<Self> {
        let found = is_aarch64_feature_detected!("neon")
            && (level == Level::Plain || is_aarch64_feature_detected!("dotprod"))
            && (level != Level::I8mm || is_aarch64_feature_detected!("i8mm"));
        found.then_some(Self(level))
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Level::Plain => "neon",
            Level::Dotprod => "neon-dotprod",
            Level::I8mm => "neon-i8mm",
        }
    }
}

/// Proof that this CPU has dotprod.
///
/// The extensions have no stable intrinsics. Naming one in the assembly, and not as a target
/// feature, lets its instructions inline into code that all levels share.
#[derive(Clone, Copy)]
struct Dotprod(());

impl Dotprod {
    /// Adds to each word of `sums` the four products of its bytes in `a` and `b`.
    #[inline(always)]
    fn add(self, mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
        // SAFETY: `self` proves the instruction, which touches only these registers.
        unsafe {
            asm!(
                ".arch_extension dotprod",
                "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                inout(vreg) sums, in(vreg) a, in(vreg) b,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }

    /// As [`Dotprod::add`], with one word of `b` in the place of all four.
    #[inline(always)]
    fn add_word<const WORD: usize>(
        self,
        mut sums: int32x4_t,
        a: int8x16_t,
        b: int8x16_t,
    ) -> int32x4_t {
        // SAFETY: `self` proves the instruction, which touches only these registers.
        unsafe {
            asm!(
                ".arch_extension dotprod",
                "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
                inout(vreg) sums, in(vreg) a, in(vreg) b, const WORD,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}

/// Proof that this CPU has i8mm.
#[derive(Clone, Copy)]
struct I8mm(());

impl I8mm {
    /// Adds to word `2i + j` of `sums` the dot product of half `i` of `a` and half `j` of `b`.
    #[inline(always)]
    fn add(self, mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
        // SAFETY: `self` proves the instruction, which touches only these registers.
        unsafe {
            asm!(
                ".arch_extension i8mm",
                "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b",
                inout(vreg) sums, in(vreg) a, in(vreg) b,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}

/// `a[0]·b[0] + a[1]·b[1]` for the low and the high eight bytes. It would overflow 16 bits only if
/// all four bytes were −128, and activations are rounded so that no pair of them is.
#[inline]
#[target_feature(enable = "neon")]
fn pair_products(a: [int8x16_t; 2], b: [int8x16_t; 2]) -> [int16x8_t; 2] {
    let low = vmull_s8(vget_low_s8(a[0]), vget_low_s8(b[0]));
    let low = vmlal_s8(low, vget_low_s8(a[1]), vget_low_s8(b[1]));
    [low, vmlal_high_s8(vmull_high_s8(a[0], b[0]), a[1], b[1])]
}

/// The low and the high half of each byte.
#[inline]
#[target_feature(enable = "neon")]
fn nibbles(codes: uint8x16_t) -> [uint8x16_t; 2] {
    [vandq_u8(codes, vdupq_n_u8(15)), vshrq_n_u8::<4>(codes)]
}

/// Four f16 values as floats.
#[inline]
#[target_feature(enable = "neon")]
fn widen(halves: uint16x4_t) -> float32x4_t {
    vcvt_f32_f16(vreinterpret_f16_u16(halves))
}

impl Simd for Neon {
    type V = [float32x4_t; 4];
    const WIDE: bool = false;

    #[inline(always)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::V {
        // SAFETY: `self` proves the features.
        unsafe { [vdupq_n_f32(value); 4] }
    }

    #[inline(always)]
    fn load(self, from: &[f32; 16]) -> Self::V {
        cast(*from)
    }

    #[inline(always)]
    fn load_halves(self, from: &[u8; 32]) -> Self::V {
        let [a, b, c, d]: [uint16x4_t; 4] = cast(*from);
        // SAFETY: `self` proves the features.
        unsafe { [widen(a), widen(b), widen(c), widen(d)] }
    }

    #[inline(always)]
    fn load_signed_bytes(self, from: &[u8; 16]) -> Self::V {
        let [low, high]: [int8x8_t; 2] = cast(*from);
        // SAFETY: `self` proves the features.
        unsafe {
            let (low, high) = (vmovl_s8(low), vmovl_s8(high));
            [
                vcvtq_f32_s32(vmovl_s16(vget_low_s16(low))),
                vcvtq_f32_s32(vmovl_high_s16(low)),
                vcvtq_f32_s32(vmovl_s16(vget_low_s16(high))),
                vcvtq_f32_s32(vmovl_high_s16(high)),
            ]
        }
    }

    #[inline(always)]
    fn store(self, value: Self::V) -> [f32; 16] {
        cast(value)
    }

    #[inline(always)]
    fn mul(self, mut a: Self::V, b: Self::V) -> Self::V {
        for i in 0..4 {
            // SAFETY: `self` proves the features.
            a[i] = unsafe { vmulq_f32(a[i], b[i]) };
        }
        a
    }

    #[inline(always)]
    fn mul_add(self, a: Self::V, b: Self::V, mut c: Self::V) -> Self::V {
        for i in 0..4 {
            // SAFETY: `self` proves the features.
            c[i] = unsafe { vfmaq_f32(c[i], a[i], b[i]) };
        }
        c
    }

    #[inline(always)]
    fn sum(self, [a, b, c, d]: Self::V) -> f32 {
        // SAFETY: `self` proves the features.
        unsafe { vaddvq_f32(vaddq_f32(vaddq_f32(a, c), vaddq_f32(b, d))) }
    }

    #[inline(always)]
    fn sum_each(self, vectors: [Self::V; 4]) -> [f32; 4] {
        // SAFETY: `self` proves the features.
        unsafe {
            let mut sums = vectors[0];
            for (sum, [a, b, c, d]) in sums.iter_mut().zip(vectors) {
                *sum = vaddq_f32(vaddq_f32(a, c), vaddq_f32(b, d));
            }
            cast(vpaddq_f32(vpaddq_f32(sums[0], sums[1]), vpaddq_f32(sums[2], sums[3])))
        }
    }

    #[inline(always)]
    fn splat_half(self, half: [u8; 2]) -> Self::V {
        // SAFETY: `self` proves the features.
        unsafe { [widen(vdup_n_u16(u16::from_le_bytes(half))); 4] }
    }

    #[inline(always)]
    fn unzip(self, a: Self::V, b: Self::V) -> [Self::V; 2] {
        let pairs: [[float32x4_t; 2]; 4] = cast([a, b]);
        let (mut even, mut odd) = (a, b);
        for (i, [a, b]) in pairs.into_iter().enumerate() {
            // SAFETY: `self` proves the features.
            (even[i], odd[i]) = unsafe { (vuzp1q_f32(a, b), vuzp2q_f32(a, b)) };
        }
        [even, odd]
    }
}

impl Isa for Neon {
    const TABLES: bool = true;

    fn lanes_product(self, m: &Grouped, x: &[Lanes], out: &mut [f32]) {
        // SAFETY: `self` proves the features.
        unsafe {
            match self.0 {
                Level::Plain => lanes::plain(m, x, out),
                Level::Dotprod | Level::I8mm => lanes::dotprod(Dotprod(()), m, x, out),
            }
        }
    }

    fn build_table(self, books: &Codebooks, x: &[[i16; 8]], planes: &mut [Line]) {
        // SAFETY: `self` proves the features.
        unsafe { rvq::build(books, x, planes) }
    }

    fn table_product(self, m: &Rvq, segment: &Segment, sums: &mut [[f32; BLOCK]]) {
        // SAFETY: `self` proves the features.
        unsafe { rvq::product(m, segment, sums) }
    }

    #[inline(always)]
    fn trellis_product<const T: usize>(
        self,
        m: &Trellis,
        x: [&[TrellisLanes]; T],
        out: [&mut [f32]; T],
    ) {
        match self.0 {
            Level::Plain => crate::backends::trellis::product(self, (self, self), m, x, out),
            Level::Dotprod | Level::I8mm => {
                crate::backends::trellis::product(self, (self, Dotprod(())), m, x, out);
            }
        }
    }

    fn pack_grouped(self, m: &Grouped, first: usize, panels: &mut [Panel]) {
        // SAFETY: `self` proves the features.
        unsafe {
            match self.0 {
                Level::Plain | Level::Dotprod => pack::grouped::<false>(m, first, panels),
                Level::I8mm => pack::grouped::<true>(m, first, panels),
            }
        }
    }

    fn pack_rvq(self, m: &Rvq, first: usize, panels: &mut [Panel]) {
        // SAFETY: `self` proves the features.
        unsafe { pack::rvq(self.0 == Level::I8mm, m, first, panels) }
    }

    fn tile_product(self, panels: &[Panel], x: &[&[Group]], sums: &mut [[f32; BLOCK]]) {
        // SAFETY: `self` proves the features.
        unsafe {
            match self.0 {
                Level::Plain => tile::plain(panels, x, sums),
                Level::Dotprod => tile::dotprod(Dotprod(()), panels, x, sums),
                Level::I8mm => tile::i8mm(I8mm(()), panels, x, sums),
            }
        }
    }
}
