//! The operations on bytes that the trellis kernels are written in.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::Avx512;
use crate::backends::isa::Simd;
use crate::backends::layouts::{Panel, TrellisLanes};
use crate::backends::trellis::{Accumulator, Bytes};

impl Bytes for Avx512 {
    type B = __m512i;

    #[inline(always)]
    fn join_parts(self, part: impl Fn(usize) -> [u8; 16]) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe {
            let low = _mm256_set_m128i(cast(part(1)), cast(part(0)));
            let high = _mm256_set_m128i(cast(part(3)), cast(part(2)));
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
        }
    }

    #[inline(always)]
    fn and(self, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_and_si512(a, b) }
    }

    #[inline(always)]
    fn xor(self, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_xor_si512(a, b) }
    }

    #[inline(always)]
    fn double(self, a: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_add_epi16(a, a) }
    }

    #[inline(always)]
    fn halve(self, a: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_srli_epi16::<1>(a) }
    }

    #[inline(always)]
    fn high_nibbles(self, a: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { self.and(_mm512_srli_epi16::<4>(a), self.repeat(15)) }
    }

    #[inline(always)]
    fn look_up(self, table: __m512i, indices: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_shuffle_epi8(table, indices) }
    }

    #[inline(always)]
    fn unless_top_bit(self, value: u8, flags: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_shuffle_epi8(self.repeat(value), flags) }
    }

    #[inline(always)]
    fn transpose(self, [a, b, c, d]: [__m512i; 4]) -> [__m512i; 4] {
        // SAFETY: `self` proves the features.
        unsafe {
            let (first, second) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let (third, fourth) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            [
                _mm512_unpacklo_epi64(first, third),
                _mm512_unpackhi_epi64(first, third),
                _mm512_unpacklo_epi64(second, fourth),
                _mm512_unpackhi_epi64(second, fourth),
            ]
        }
    }

    #[inline(always)]
    fn store_runs(self, weights: [__m512i; 2], panel: &mut Panel, row: usize, run: usize) {
        for i in 0..2 {
            // SAFETY: `self` proves the features.
            let offset_levels =
                unsafe { _mm512_add_epi8(self.double(weights[i]), self.repeat(65)) };
            panel.values[run + i].as_chunks_mut::<16>().0[row / 16] = cast(offset_levels);
        }
    }
}

impl Accumulator<__m512i> for Avx512 {
    type Sums = __m512;

    #[inline(always)]
    fn add_lanes(self, sums: __m512, weights: &[__m512i; 8], x: &TrellisLanes, _: usize) -> __m512 {
        // Two chains hide more of the instruction's latency.
        let mut dots = [cast(x.bias), self.repeat(0)];
        // SAFETY: `self` proves the features.
        unsafe {
            for j in 0..8 {
                dots[j % 2] = _mm512_dpbusd_epi32(dots[j % 2], weights[j], cast(x.runs[j]));
            }
            let dots = _mm512_cvtepi32_ps(_mm512_add_epi32(dots[0], dots[1]));
            self.mul_add(dots, self.load(&x.scale), sums)
        }
    }

    #[inline(always)]
    fn total(self, sums: __m512) -> f32 {
        self.sum(sums)
    }
}
