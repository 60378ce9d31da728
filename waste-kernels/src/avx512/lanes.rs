//! One token times rows of Q4G, Q8G or MXFP4, at the speed of memory.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::prefetch;
use crate::matrix::{Code, Grouped};
use crate::operand::Lanes;
use crate::portable::lanes::MX_LEVELS;

/// How far ahead weights are requested. Hardware prefetchers stop at each 4 KiB page.
const AHEAD: usize = 2048;

#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) fn product(m: &Grouped, x: &[Lanes], out: &mut [f32]) {
    for (row, out) in out.iter_mut().enumerate() {
        let (values, scales) = m.row(row);
        prefetch(&scales[0], 256);
        *out = _mm512_reduce_add_ps(match m.code {
            Code::Q8 => q8(values, scales, x),
            Code::Mx => mxfp4(values, scales, x),
            Code::Q3 | Code::Q4 => q4(values, scales, x),
        });
    }
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn q8(values: &[u8], scales: &[u8], x: &[Lanes]) -> __m512 {
    let (mut sum, offset) = (_mm512_setzero_ps(), _mm512_set1_epi8(i8::MIN));
    let groups = values.as_chunks::<64>().0.as_chunks::<2>().0.iter().zip(scales.as_chunks().0);
    for (([first, second], &scale), x) in groups.zip(x) {
        prefetch(first, AHEAD);
        prefetch(second, AHEAD);
        let weights =
            [_mm512_xor_si512(cast(*first), offset), _mm512_xor_si512(cast(*second), offset)];
        sum = _mm512_fmadd_ps(dot(weights, x), spread(scale), sum);
    }
    sum
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn q4(values: &[u8], scales: &[u8], x: &[Lanes]) -> __m512 {
    let mut sum = _mm512_setzero_ps();
    for ((codes, &scale), x) in values.as_chunks().0.iter().zip(scales.as_chunks().0).zip(x) {
        prefetch(codes, AHEAD);
        sum = _mm512_fmadd_ps(dot(nibbles(codes), x), spread(scale), sum);
    }
    sum
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn mxfp4(values: &[u8], scales: &[u8], x: &[Lanes]) -> __m512 {
    let levels: __m512i = cast([MX_LEVELS; 4]);
    let turns: __m512i = cast([[23; 4], [15; 4], [7; 4], [31; 4]]);
    let mut sum = _mm512_setzero_ps();
    for ((codes, &scale), x) in values.as_chunks().0.iter().zip(scales.as_chunks().0).zip(x) {
        prefetch(codes, AHEAD);
        let [low, high] = nibbles(codes);
        let weights = [_mm512_shuffle_epi8(levels, low), _mm512_shuffle_epi8(levels, high)];
        // Each quarter rotates its own scale byte into the exponent.
        let bytes = _mm512_set1_epi32(i32::from_le_bytes(scale));
        let power = _mm512_and_si512(_mm512_rolv_epi32(bytes, turns), _mm512_set1_epi32(255 << 23));
        let power = _mm512_max_epu32(power, _mm512_set1_epi32(1 << 22));
        sum = _mm512_fmadd_ps(dot(weights, x), cast(power), sum);
    }
    _mm512_mul_ps(sum, _mm512_set1_ps(0.5))
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) fn nibbles(codes: &[u8; 64]) -> [__m512i; 2] {
    let (codes, mask) = (cast(*codes), _mm512_set1_epi8(15));
    [_mm512_and_si512(codes, mask), _mm512_and_si512(_mm512_srli_epi16::<4>(codes), mask)]
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn spread(half: [u8; 2]) -> __m512 {
    _mm512_cvtph_ps(_mm256_set1_epi16(i16::from_le_bytes(half)))
}

/// Each lane's product, without the weights' scale.
#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn dot(weights: [__m512i; 2], x: &Lanes) -> __m512 {
    let first = _mm512_dpbusd_epi32(cast(x.bias), weights[0], cast(x.halves[0]));
    let both = _mm512_dpbusd_epi32(first, weights[1], cast(x.halves[1]));
    _mm512_mul_ps(_mm512_cvtepi32_ps(both), cast(x.scale))
}
