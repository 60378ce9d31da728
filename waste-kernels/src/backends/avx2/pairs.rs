//! The operations that attention in tiles is written in.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::{Zeroable, cast_ref};

use super::Avx2;
use crate::backends::pairs::{LEAST_EXPONENT, Pairs, fraction_weight};

impl Pairs for Avx2 {
    type Line = [__m256i; 2];
    type Sums = [__m256i; 2];

    #[inline(always)]
    fn pair(self, a: Self::V, b: Self::V) -> Self::Line {
        let mut line = Self::Line::zeroed();
        for i in 0..2 {
            // SAFETY: `self` proves the features.
            line[i] = unsafe {
                let high = _mm256_slli_epi32::<16>(_mm256_cvtps_epi32(b[i]));
                _mm256_blend_epi16::<0xaa>(_mm256_cvtps_epi32(a[i]), high)
            };
        }
        line
    }

    #[inline(always)]
    fn add_dots(
        self,
        mut sums: Self::Sums,
        lanes: Self::Line,
        line: &Self::Line,
        at: usize,
    ) -> Self::Sums {
        // SAFETY: `self` proves the features.
        unsafe {
            let pair = _mm256_set1_epi32(cast_ref::<_, [i32; 16]>(line)[at]);
            for i in 0..2 {
                sums[i] = add_dots(self, sums[i], lanes[i], pair);
            }
        }
        sums
    }

    #[inline(always)]
    fn floats(self, sums: Self::Sums) -> Self::V {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_cvtepi32_ps(sums[0]), _mm256_cvtepi32_ps(sums[1])] }
    }

    #[inline(always)]
    fn add(self, a: Self::V, b: Self::V) -> Self::V {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn max(self, a: Self::V, b: Self::V) -> Self::V {
        // SAFETY: `self` proves the features.
        unsafe { [_mm256_max_ps(a[0], b[0]), _mm256_max_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn weight(self, x: Self::V) -> Self::V {
        // SAFETY: `self` proves the features.
        unsafe {
            let wholes = [_mm256_floor_ps(x[0]), _mm256_floor_ps(x[1])];
            let fractions = [_mm256_sub_ps(x[0], wholes[0]), _mm256_sub_ps(x[1], wholes[1])];
            let mut weights = fraction_weight(self, fractions);
            for i in 0..2 {
                // NaN converts to the sign bit, which the shift drops.
                let exponent = _mm256_slli_epi32::<23>(_mm256_cvtps_epi32(wholes[i]));
                let weight = _mm256_add_epi32(_mm256_castps_si256(weights[i]), exponent);
                let kept = _mm256_cmp_ps::<_CMP_NLT_UQ>(x[i], _mm256_set1_ps(LEAST_EXPONENT));
                weights[i] = _mm256_and_ps(kept, _mm256_castsi256_ps(weight));
            }
            weights
        }
    }

    #[inline(always)]
    fn specialize<R>(self, work: impl FnOnce(Self) -> R) -> R {
        if self.vnni { work(Self { vnni: true }) } else { work(Self { vnni: false }) }
    }
}

/// The intrinsic of `vpdpwssd` would need a copy of every caller with other target features. Without
/// VNNI, the compiler would reorder the additions of an unrolled loop, and run out of registers.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn add_dots(isa: Avx2, mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: `isa` proves the instructions, which touch only these registers.
    unsafe {
        match isa.vnni {
            true => asm!(
                "{{vex}} vpdpwssd {}, {}, {}",
                inout(ymm_reg) sums, in(ymm_reg) a, in(ymm_reg) b,
                options(pure, nomem, nostack, preserves_flags),
            ),
            false => asm!(
                "vpmaddwd {1}, {2}, {3}",
                "vpaddd {0}, {0}, {1}",
                inout(ymm_reg) sums, out(ymm_reg) _, in(ymm_reg) a, in(ymm_reg) b,
                options(pure, nomem, nostack, preserves_flags),
            ),
        }
    }
    sums
}
