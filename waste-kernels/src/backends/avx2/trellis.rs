//! The operations on bytes that the trellis kernels are written in.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_mut, cast_ref};

use super::pack::Strips;
use super::{Avx2, Dot, add_pairs};
use crate::backends::isa::Simd;
use crate::backends::layouts::{Panel, TrellisLanes};
use crate::backends::trellis::{Accumulator, Bytes, ROWS};

impl Bytes for Avx2 {
    type B = __m256i;

    #[inline(always)]
    fn join_parts(self, part: impl Fn(usize) -> [u8; 16]) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_set_m128i(cast(part(1)), cast(part(0))) }
    }

    #[inline(always)]
    fn and(self, a: __m256i, b: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_and_si256(a, b) }
    }

    #[inline(always)]
    fn xor(self, a: __m256i, b: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_xor_si256(a, b) }
    }

    #[inline(always)]
    fn double(self, a: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_add_epi16(a, a) }
    }

    #[inline(always)]
    fn halve(self, a: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_srli_epi16::<1>(a) }
    }

    #[inline(always)]
    fn high_nibbles(self, a: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { self.and(_mm256_srli_epi16::<4>(a), self.repeat(15)) }
    }

    #[inline(always)]
    fn look_up(self, table: __m256i, indices: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_shuffle_epi8(table, indices) }
    }

    #[inline(always)]
    fn unless_top_bit(self, value: u8, flags: __m256i) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_shuffle_epi8(self.repeat(value), flags) }
    }

    #[inline(always)]
    fn transpose(self, [a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
        // SAFETY: `self` proves the features.
        unsafe {
            let (first, second) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let (third, fourth) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            [
                _mm256_unpacklo_epi64(first, third),
                _mm256_unpackhi_epi64(first, third),
                _mm256_unpacklo_epi64(second, fourth),
                _mm256_unpackhi_epi64(second, fourth),
            ]
        }
    }

    #[inline(always)]
    fn store_runs(self, weights: [__m256i; 2], panel: &mut Panel, row: usize, run: usize) {
        cast_mut::<_, Strips>(&mut panel.values)[row / 8][run..][..2].copy_from_slice(&weights);
    }
}

impl<const VNNI: bool> Accumulator<__m256i> for (Avx2, Dot<VNNI>) {
    type Sums = __m256;

    #[inline(always)]
    fn add_lanes(
        self,
        sums: __m256,
        weights: &[__m256i; 8],
        x: &TrellisLanes,
        at: usize,
    ) -> __m256 {
        let (half, runs) = (at / 32 % 2, cast_ref::<_, [[__m256i; 2]; 8]>(&x.runs));
        // SAFETY: `self` proves the features.
        unsafe {
            let mut dots = cast_ref::<_, [__m256i; 2]>(&x.bias)[half];
            if VNNI {
                for j in 0..8 {
                    dots = self.1.add(dots, weights[j], runs[j][half]);
                }
            } else {
                // The sums may wrap on the way, but the bias brings them back within 16 bits.
                let mut pairs = cast_ref::<_, [__m256i; 2]>(&x.half_bias)[half];
                for j in 0..8 {
                    pairs =
                        _mm256_add_epi16(pairs, _mm256_maddubs_epi16(weights[j], runs[j][half]));
                }
                dots = add_pairs(_mm256_setzero_si256(), pairs);
            }
            _mm256_fmadd_ps(
                _mm256_cvtepi32_ps(dots),
                cast_ref::<_, [__m256; 2]>(&x.scale)[half],
                sums,
            )
        }
    }

    #[inline(always)]
    fn totals(self, sums: [__m256; ROWS]) -> [f32; ROWS] {
        let [a, b, c, d] = sums;
        let nothing = cast([-0.0f32; 8]);
        self.0.sum_each([[a, nothing], [b, nothing], [c, nothing], [d, nothing]])
    }
}
