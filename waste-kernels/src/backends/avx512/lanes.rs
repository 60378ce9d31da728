//! The product of one or two tokens and rows of Q3G, Q4G, Q8G or MXFP4, at the speed of memory.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::prefetch;
use crate::backends::layouts::Lanes;
use crate::backends::portable::lanes::MX_LEVELS;
use crate::formats::{Code, Grouped, mx_blocks};
use crate::memory::stream;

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
            Code::Q3 => q3(values, &scales.as_chunks().0[..groups], &mut sums),
            Code::Q4 => q4(values, &scales.as_chunks().0[..groups], &mut sums),
        }
        // MXFP4's levels are doubled to make them whole.
        let factor = if m.code == Code::Mx { 0.5 } else { 1.0 };
        for t in 0..T {
            out[t][row] = factor * _mm512_reduce_add_ps(sums.sums[t]);
        }
    }
}

/// The product of one token and Q8G, for AMD's CPUs. Their hardware prefetcher beats any hint if it is
/// given two long streams, so a row of the upper half is multiplied beside one of the lower half.
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
pub(super) fn q8_in_two_streams(m: &Grouped, x: &[Lanes], out: &mut [f32]) {
    let height = out.len();
    for upper in 0..height.div_ceil(2) {
        let rows = [upper, height / 2 + upper];
        let ((upper, upper_scales), (lower, lower_scales)) = (m.row(rows[0]), m.row(rows[1]));
        prefetch(upper_scales, 256);
        prefetch(lower_scales, 256);
        let codes = upper.as_chunks::<128>().0.iter().zip(lower.as_chunks().0);
        let scales = upper_scales.as_chunks().0[..x.len()].iter().zip(lower_scales.as_chunks().0);
        let mut sums = [Sums { x: [x], sums: [_mm512_setzero_ps()] }; 2];
        for (group, (codes, scales)) in codes.zip(scales).enumerate() {
            sums[0].add(group, unsigned(codes.0), spread(*scales.0));
            sums[1].add(group, unsigned(codes.1), spread(*scales.1));
        }
        for i in 0..2 {
            out[rows[i]] = _mm512_reduce_add_ps(sums[i].sums[0]);
        }
    }
}

/// The running sums of one row's products with each token.
#[derive(Clone, Copy)]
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
    let groups = values.as_chunks().0;
    for (group, (codes, &scale)) in groups.iter().zip(scales).enumerate() {
        stream(codes, 0);
        stream(codes, 64);
        sums.add(group, unsigned(codes), spread(scale));
    }
}

/// Offsets a group of Q8G by 128.
#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn unsigned(codes: &[u8; 128]) -> [__m512i; 2] {
    let ([first, second], offset) = (cast(*codes), _mm512_set1_epi8(i8::MIN));
    [_mm512_xor_si512(first, offset), _mm512_xor_si512(second, offset)]
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn q4<const T: usize>(values: &[u8], scales: &[[u8; 2]], sums: &mut Sums<T>) {
    for (group, (codes, &scale)) in values.as_chunks().0.iter().zip(scales).enumerate() {
        stream(codes, 0);
        sums.add(group, nibbles(codes), spread(scale));
    }
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn q3<const T: usize>(values: &[u8], scales: &[[u8; 2]], sums: &mut Sums<T>) {
    // Each 64 bits get the six bytes of sixteen codes, from which the even and the odd ones are cut.
    let places = cast(std::array::from_fn::<_, 64, _>(|i| (i / 8 * 6 + i % 8) as u8));
    let starts =
        |odd: usize| cast(std::array::from_fn::<_, 64, _>(|i| (i % 8 * 6 + 3 * odd) as u8));
    let (even, odd, mask) = (starts(0), starts(1), _mm512_set1_epi8(7));
    for (group, (codes, &scale)) in values.as_chunks::<48>().0.iter().zip(scales).enumerate() {
        stream(codes, 0);
        // SAFETY: the mask covers the 48 bytes of `codes`.
        let codes = unsafe { _mm512_maskz_loadu_epi32(0xfff, codes.as_ptr().cast()) };
        let codes = _mm512_permutexvar_epi8(places, codes);
        let weights = [
            _mm512_and_si512(_mm512_multishift_epi64_epi8(even, codes), mask),
            _mm512_and_si512(_mm512_multishift_epi64_epi8(odd, codes), mask),
        ];
        sums.add(group, weights, spread(scale));
    }
}

#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni,avx512vl,avx512dq")]
fn mxfp4<const T: usize>(values: &[u8], scales: &[u8], groups: usize, sums: &mut Sums<T>) {
    let levels: __m512i = cast([MX_LEVELS; 4]);
    let turns: __m512i = cast([[23; 4], [15; 4], [7; 4], [31; 4]]);
    let spare = &mut [0; 64];
    for group in 0..groups {
        stream(values, group * 64);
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
