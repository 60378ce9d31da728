//! The operations on bytes that the trellis kernels are written in.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::Avx512;
use crate::backends::isa::Simd;
use crate::backends::layouts::{Panel, TrellisLanes};
use crate::backends::trellis::{Accumulator, Bytes, Planes, ROWS, tables};
use crate::formats::trellis::LEVEL_LIMIT;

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
            panel.values[run + i].as_chunks_mut::<16>().0[row / 16] = cast(weights[i]);
        }
    }

    #[inline(always)]
    fn expand<const BITS: usize>(self, planes: Planes<__m512i>) -> [__m512i; 8] {
        self.expand_through::<BITS>(&const { wide_tables(BITS, 1, 0) }, planes)
    }

    #[inline(always)]
    fn expand_for_panel<const BITS: usize>(self, planes: Planes<__m512i>) -> [__m512i; 8] {
        self.expand_through::<BITS>(&const { wide_tables(BITS, 2, 65) }, planes)
    }
}

/// A table for each parity of a weight's bit, and for each half of the nibble that may hold its subset.
type WideTables = [[[u8; 64]; 2]; 2];

/// Widens [`tables`] to an index of six bits, and maps each weight `w` to `step · w + offset`. The two
/// further bits are the signs of an even and an odd weight of four bits. Other codes ignore them.
const fn wide_tables(bits: usize, step: u8, offset: u8) -> WideTables {
    let (narrow, mut wide, mut i) = (tables(bits), [[[0; 64]; 2]; 2], 0);
    while i < 256 {
        let (odd, half, index) = (i / 128, i / 64 % 2, i % 64);
        let weight = if bits < 4 {
            narrow[odd][half][index % 16]
        } else if index >> (4 + odd) & 1 == 0 {
            narrow[odd][half][index % 16] ^ LEVEL_LIMIT as u8
        } else {
            // Negation reverses the order of the subsets.
            narrow[odd][half][(index % 16) ^ (3 << (2 * half))]
        };
        wide[odd][half][index] = step * weight + offset;
        i += 1;
    }
    wide
}

impl Avx512 {
    /// Takes the bits of `a` that are set in `mask`, and the others from `b`.
    #[inline(always)]
    fn select(self, mask: u8, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_ternarylogic_epi32::<0xe4>(a, b, self.repeat(mask)) }
    }

    /// A permute ignores the top bits of its indices and has room for the signs, so this takes about
    /// half of the operations that tables of 16 bytes do.
    #[inline(always)]
    fn expand_through<const BITS: usize>(
        self,
        tables: &WideTables,
        Planes { low, high, plain }: Planes<__m512i>,
    ) -> [__m512i; 8] {
        let subsets =
            [self.select(0x55, low, self.double(high)), self.select(0x55, self.halve(low), high)];
        let mut weights = [low; 8];
        // SAFETY: `self` proves the features.
        unsafe {
            // Each of these has the signs of two neighbouring weights in bits 4 and 5.
            let signs = [
                _mm512_slli_epi16::<4>(plain[2]),
                _mm512_slli_epi16::<2>(plain[2]),
                plain[2],
                _mm512_srli_epi16::<2>(plain[2]),
            ];
            for odd in 0..2 {
                let nibbles = [
                    self.select(0x33, subsets[odd], plain[odd]),
                    self.select(0x33, plain[odd], subsets[odd]),
                ];
                for pair in 0..4 {
                    let mut index = nibbles[pair % 2];
                    if pair >= 2 {
                        index = _mm512_srli_epi16::<4>(index);
                    }
                    if BITS == 4 {
                        index = self.select(15, index, signs[pair]);
                    }
                    weights[2 * pair + odd] =
                        _mm512_permutexvar_epi8(index, cast(tables[odd][pair % 2]));
                }
            }
        }
        weights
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
    fn totals(self, sums: [__m512; ROWS]) -> [f32; ROWS] {
        self.sum_each(sums)
    }
}
