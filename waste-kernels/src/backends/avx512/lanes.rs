//! The product of one or two tokens and rows of Q4G, Q8G or MXFP4, at the speed of memory.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::prefetch;
use crate::backends::layouts::Lanes;
use crate::backends::portable::lanes::MX_LEVELS;
use crate::formats::{Code, Grouped, mx_blocks};

/// How far ahead weights are prefetched. Hardware prefetchers stop at each 4 KiB page.
const PREFETCH_BYTES: usize = 2048;

#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) fn product<const T: usize>(m: &Grouped, x: [&[Lanes]; T], out: [&mut [f32]; T]) {
    let groups = x[0].len();
    assert!(x.iter().all(|x| x.len() == groups));
    for row in 0..out[0].len() {
        let (values, scales) = m.row(row);
        prefetch(&scales[0], 256);
        let mut sums = Sums { x, sums: [_mm512_setzero_ps(); T] };
        match m.code {
            Code::Q8 => q8(values, &scales.as_chunks().0[..groups], &mut sums),
            Code::Mx => mxfp4(values, scales, groups, &mut sums),
            Code::Q3 | Code::Q4 => q4(values, &scales.as_chunks().0[..groups], &mut sums),
        }
        // MXFP4's levels are doubled to make them whole.
        let factor = if m.code == Code::Mx { 0.5 } else { 1.0 };
        for t in 0..T {
            out[t][row] = factor * _mm512_reduce_add_ps(sums.sums[t]);
        }
    }
}

/// The running sums of one row's products with each token.
struct Sums<'a, const T: usize> {
    x: [&'a [Lanes]; T],
    sums: [__m512; T],
}

impl<const T: usize> Sums<'_, T> {
    #[inline]
    #[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
    fn add(&mut self, group: usize, weights: [__m512i; 2], scale: __m512) {
        for t in 0..T {
            let x = &self.x[t][group];
            let first = _mm512_dpbusd_epi32(cast(x.bias), weights[0], cast(x.halves[0]));
            let both = _mm512_dpbusd_epi32(first, weights[1], cast(x.halves[1]));
            let dots = _mm512_mul_ps(_mm512_cvtepi32_ps(both), cast(x.scale));
            self.sums[t] = _mm512_fmadd_ps(dots, scale, self.sums[t]);
        }
    }
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn q8<const T: usize>(values: &[u8], scales: &[[u8; 2]], sums: &mut Sums<T>) {
    let (pairs, offset) =
        (values.as_chunks::<64>().0.as_chunks::<2>().0, _mm512_set1_epi8(i8::MIN));
    for (group, ([first, second], &scale)) in pairs.iter().zip(scales).enumerate() {
        prefetch(first, PREFETCH_BYTES);
        prefetch(second, PREFETCH_BYTES);
        let weights =
            [_mm512_xor_si512(cast(*first), offset), _mm512_xor_si512(cast(*second), offset)];
        sums.add(group, weights, spread(scale));
    }
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn q4<const T: usize>(values: &[u8], scales: &[[u8; 2]], sums: &mut Sums<T>) {
    for (group, (codes, &scale)) in values.as_chunks().0.iter().zip(scales).enumerate() {
        prefetch(codes, PREFETCH_BYTES);
        sums.add(group, nibbles(codes), spread(scale));
    }
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn mxfp4<const T: usize>(values: &[u8], scales: &[u8], groups: usize, sums: &mut Sums<T>) {
    let levels: __m512i = cast([MX_LEVELS; 4]);
    let turns: __m512i = cast([[23; 4], [15; 4], [7; 4], [31; 4]]);
    let spare = &mut [0; 64];
    for group in 0..groups {
        prefetch(values, group * 64 + PREFETCH_BYTES);
        let (codes, scale) = mx_blocks((values, scales), group, spare);
        let [low, high] = nibbles(codes);
        let weights = [_mm512_shuffle_epi8(levels, low), _mm512_shuffle_epi8(levels, high)];
        // Each quarter rotates its own scale byte into the exponent.
        let bytes = _mm512_set1_epi32(i32::from_le_bytes(scale));
        let power = _mm512_and_si512(_mm512_rolv_epi32(bytes, turns), _mm512_set1_epi32(255 << 23));
        sums.add(group, weights, cast(_mm512_max_epu32(power, _mm512_set1_epi32(1 << 22))));
    }
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) fn nibbles(codes: &[u8; 64]) -> [__m512i; 2] {
    let (codes, mask) = (cast(*codes), _mm512_set1_epi8(15));
    [_mm512_and_si512(codes, mask), _mm512_and_si512(_mm512_srli_epi16::<4>(codes), mask)]
}

/// Widens an f16 scale into every lane.
#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn spread(half: [u8; 2]) -> __m512 {
    _mm512_cvtph_ps(_mm256_set1_epi16(i16::from_le_bytes(half)))
}
