//! The kernels for AVX2 with FMA and F16C, which Haswell, Zen and later CPUs have. They also use
//! AVX-VNNI where it is present, as on Alder Lake and later.

mod lanes;
mod pack;
mod pairs;
mod rotated;
mod rvq;
mod tile;
mod trellis;

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use self::tile::{BYTES, NIBBLES};
use crate::backends::isa::{Isa, Simd};
use crate::backends::layouts::{Group, Lanes, Panel, TrellisLanes};
use crate::formats::{BLOCK, Grouped, Rvq, Trellis};
use crate::memory::{Upcoming, prefetch};

/// Proof that this CPU has AVX2, FMA and F16C, and AVX-VNNI if `vnni` is set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2 {
    vnni: bool,
}

impl Avx2 {
    pub fn detect(vnni: bool) -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!vnni || is_x86_feature_detected!("avxvnni"));
        found.then_some(Self { vnni })
    }

    pub fn name(self) -> &'static str {
        if self.vnni { "avxvnni" } else { "avx2" }
    }
}

/// Chooses the instructions that multiply bytes. A `Dot<true>` proves that the CPU has AVX-VNNI.
#[derive(Clone, Copy)]
struct Dot<const VNNI: bool>(());

impl<const VNNI: bool> Dot<VNNI> {
    /// Adds to each word of `sums` the four products of its bytes in `weights` and `x`.
    ///
    /// The weights are unsigned. Without VNNI each pair of products must fit 16 bits.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn add(self, mut sums: __m256i, weights: __m256i, x: __m256i) -> __m256i {
        if !VNNI {
            return add_pairs(sums, _mm256_maddubs_epi16(weights, x));
        }
        // The intrinsic would need a copy of every caller with other target features.
        // SAFETY: `self` proves the instruction, which touches only these registers.
        unsafe {
            asm!(
                "{{vex}} vpdpbusd {}, {}, {}",
                inout(ymm_reg) sums, in(ymm_reg) weights, in(ymm_reg) x,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}

/// Adds to each word of `sums` both of its halves in `pairs`.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn add_pairs(sums: __m256i, pairs: __m256i) -> __m256i {
    _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
}

/// The low and the high half of each byte.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn nibbles(codes: __m256i) -> [__m256i; 2] {
    let mask = _mm256_set1_epi8(15);
    [_mm256_and_si256(codes, mask), _mm256_and_si256(_mm256_srli_epi16::<4>(codes), mask)]
}

#[target_feature(enable = "avx2,fma,f16c")]
fn enabled<R>(work: impl FnOnce() -> R) -> R {
    work()
}

impl Simd for Avx2 {
    type V = [__m256; 2];
    const WIDE: bool = false;

    #[inline(always)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves the features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::V {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_set1_ps(value); 2] }
    }

    #[inline(always)]
    fn load(self, from: &[f32; 16]) -> Self::V {
        cast(*from)
    }

    #[inline(always)]
    fn load_halves(self, from: &[u8; 32]) -> Self::V {
        let [low, high]: [__m128i; 2] = cast(*from);
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] }
    }

    #[inline(always)]
    fn load_signed_bytes(self, from: &[u8; 16]) -> Self::V {
        let [low, high]: [i64; 2] = cast(*from);
        // SAFETY: `self` proves the features.
        unsafe {
            [
                _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(low))),
                _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(high))),
            ]
        }
    }

    #[inline(always)]
    fn store(self, value: Self::V) -> [f32; 16] {
        cast(value)
    }

    #[inline(always)]
    fn mul(self, a: Self::V, b: Self::V) -> Self::V {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_mul_ps(a[0], b[0]), _mm256_mul_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])] }
    }

    #[inline(always)]
    fn sum(self, value: Self::V) -> f32 {
        // SAFETY: `self` proves the features.
        unsafe {
            let eight = _mm256_add_ps(value[0], value[1]);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn sum_each(self, [a, b, c, d]: [Self::V; 4]) -> [f32; 4] {
        // SAFETY: `self` proves the features.
        unsafe {
            let (a, b) = (_mm256_add_ps(a[0], a[1]), _mm256_add_ps(b[0], b[1]));
            let (c, d) = (_mm256_add_ps(c[0], c[1]), _mm256_add_ps(d[0], d[1]));
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let all =
                _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            cast(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
        }
    }

    #[inline(always)]
    fn splat_half(self, half: [u8; 2]) -> Self::V {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_cvtph_ps(_mm_set1_epi16(i16::from_le_bytes(half))); 2] }
    }

    #[inline(always)]
    fn unzip(self, a: Self::V, b: Self::V) -> [Self::V; 2] {
        let (mut even, mut odd) = (a, b);
        for (i, [low, high]) in [a, b].into_iter().enumerate() {
            // SAFETY: `self` proves the features.
            unsafe {
                even[i] =
                    cast(_mm256_permute4x64_pd::<0xd8>(cast(_mm256_shuffle_ps::<0x88>(low, high))));
                odd[i] =
                    cast(_mm256_permute4x64_pd::<0xd8>(cast(_mm256_shuffle_ps::<0xdd>(low, high))));
            }
        }
        [even, odd]
    }

    #[inline(always)]
    fn hadamard(self, mut halves: Self::V) -> Self::V {
        let signs = |distance: usize| {
            cast(std::array::from_fn::<f32, 8, _>(|i| if i & distance == 0 { 1.0 } else { -1.0 }))
        };
        // SAFETY: `self` proves the features.
        unsafe {
            for x in &mut halves {
                *x = _mm256_fmadd_ps(*x, signs(1), _mm256_permute_ps::<0xb1>(*x));
                *x = _mm256_fmadd_ps(*x, signs(2), _mm256_permute_ps::<0x4e>(*x));
                *x = _mm256_fmadd_ps(*x, signs(4), _mm256_permute2f128_ps::<1>(*x, *x));
            }
            [_mm256_add_ps(halves[0], halves[1]), _mm256_sub_ps(halves[0], halves[1])]
        }
    }
}

impl Isa for Avx2 {
    // AVX2's shuffles reach only sixteen entries, which is too few for a lookup table, and its
    // gathers are no faster than plain loads.
    const TABLES: bool = false;

    fn lanes_product(self, m: &Grouped, x: &[Lanes], out: &mut [f32]) {
        // SAFETY: `self` proves the features.
        unsafe {
            match self.vnni {
                true => lanes::product(Dot::<true>(()), m, x, out),
                false => lanes::product(Dot::<false>(()), m, x, out),
            }
        }
    }

    fn direct_product(self, m: &Rvq, x: &[[f32; 8]], sums: &mut [[f32; BLOCK]]) {
        // SAFETY: `self` proves the features.
        unsafe { rvq::product(m, x, sums) }
    }

    #[inline(always)]
    fn trellis_product<const T: usize>(
        self,
        m: &Trellis,
        x: [&[TrellisLanes]; T],
        out: [&mut [f32]; T],
    ) {
        match self.vnni {
            true => crate::backends::trellis::product(self, (self, Dot::<true>(())), m, x, out),
            false => crate::backends::trellis::product(self, (self, Dot::<false>(())), m, x, out),
        }
    }

    fn pack_grouped(self, m: &Grouped, first: usize, panels: &mut [Panel]) {
        // SAFETY: `self` proves the features.
        unsafe { pack::grouped(self.vnni, m, first, panels) }
    }

    fn pack_rvq(self, m: &Rvq, first: usize, panels: &mut [Panel]) {
        // SAFETY: `self` proves the features.
        unsafe { pack::rvq(m, first, panels) }
    }

    fn tile_product(self, panels: &[Panel], x: &[&[Group]], sums: &mut [[f32; BLOCK]]) {
        // SAFETY: `self` proves the features.
        unsafe {
            match self.vnni {
                true => tile::product::<true, BYTES>(Dot(()), panels, x, sums),
                false => tile::product::<false, BYTES>(Dot(()), panels, x, sums),
            }
        }
    }

    fn peak_int8_loop(self, rounds: usize) -> usize {
        // SAFETY: `self` proves the features.
        unsafe {
            match self.vnni {
                true => tile::peak_int8_loop(Dot::<true>(()), rounds),
                false => tile::peak_int8_loop(Dot::<false>(()), rounds),
            }
        }
    }

    fn q4_tile_product(self, panels: &[Panel], x: &[&[Group]], sums: &mut [[f32; BLOCK]]) {
        match self.vnni {
            true => self.tile_product(panels, x, sums),
            // SAFETY: `self` proves the features.
            false => unsafe { tile::product::<false, NIBBLES>(Dot(()), panels, x, sums) },
        }
    }

    fn trellis_tile_product(
        self,
        panels: &[Panel],
        x: &[&[Group]],
        sums: &mut [[f32; BLOCK]],
        upcoming: &mut Upcoming,
    ) {
        // SAFETY: `self` proves the features.
        unsafe {
            match self.vnni {
                true => rotated::product(Dot::<true>(()), panels, x, sums, upcoming),
                false => rotated::product(Dot::<false>(()), panels, x, sums, upcoming),
            }
        }
    }
}
