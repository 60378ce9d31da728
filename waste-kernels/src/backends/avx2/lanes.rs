//! The product of one token and rows of Q3G, Q4G, Q8G or MXFP4.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};

use super::{Dot, add_pairs, nibbles, prefetch};
use crate::backends::layouts::Lanes;
use crate::backends::portable::lanes::{MX_LEVELS, Q3_BYTES};
use crate::formats::{Code, Grouped, mx_blocks};
use crate::memory::stream;

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn product<const VNNI: bool>(dot: Dot<VNNI>, m: &Grouped, x: &[Lanes], out: &mut [f32]) {
    for (row, out) in out.iter_mut().enumerate() {
        let (values, scales) = m.row(row);
        prefetch(&scales[0], 256);
        let [low, high] = match m.code {
            Code::Q8 => q8(dot, values, scales, x),
            Code::Mx => mxfp4(dot, values, scales, x),
            Code::Q3 => q3(dot, values, scales, x),
            Code::Q4 => q4(dot, values, scales, x),
        };
        let [low, high]: [__m128; 2] = cast(_mm256_add_ps(low, high));
        let four = _mm_add_ps(low, high);
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        *out = _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
    }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn q8<const VNNI: bool>(dot: Dot<VNNI>, values: &[u8], scales: &[u8], x: &[Lanes]) -> [__m256; 2] {
    let mut sums = [_mm256_setzero_ps(); 2];
    for ((codes, &scale), x) in values.as_chunks::<128>().0.iter().zip(scales.as_chunks().0).zip(x)
    {
        stream(codes, 0);
        stream(codes, 64);
        let codes: [[__m256i; 2]; 2] = cast(*codes);
        let halves: [[__m256i; 2]; 2] = cast(x.halves);
        let mut dots: [__m256i; 2] = cast(if VNNI { x.bias } else { [0; 16] });
        for i in 0..2 {
            for half in 0..2 {
                let (weights, x) = (codes[half][i], halves[half][i]);
                // Without VNNI, the weights' signs are moved over to `x`. Pairs of products of
                // magnitudes up to 128 and 127 always fit 16 bits.
                dots[i] = match VNNI {
                    true => {
                        dot.add(dots[i], _mm256_xor_si256(weights, _mm256_set1_epi8(i8::MIN)), x)
                    }
                    false => {
                        dot.add(dots[i], _mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights))
                    }
                };
            }
            sums[i] = _mm256_fmadd_ps(scaled(dots[i], x, i), spread(scale), sums[i]);
        }
    }
    sums
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn q4<const VNNI: bool>(dot: Dot<VNNI>, values: &[u8], scales: &[u8], x: &[Lanes]) -> [__m256; 2] {
    let mut sums = [_mm256_setzero_ps(); 2];
    for ((codes, &scale), x) in values.as_chunks::<64>().0.iter().zip(scales.as_chunks().0).zip(x) {
        stream(codes, 0);
        let codes: [__m256i; 2] = cast(*codes);
        for i in 0..2 {
            sums[i] = _mm256_fmadd_ps(small(dot, nibbles(codes[i]), x, i), spread(scale), sums[i]);
        }
    }
    sums
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn q3<const VNNI: bool>(dot: Dot<VNNI>, values: &[u8], scales: &[u8], x: &[Lanes]) -> [__m256; 2] {
    // The upper half of a register is loaded four bytes early, so that no load leaves the group.
    let places = _mm256_add_epi8(cast([Q3_BYTES; 2]), cast([[0u8; 16], [4; 16]]));
    let (factors, mask) = (_mm256_set1_epi32(0x0001_0010), _mm256_set1_epi8(7));
    let mut sums = [_mm256_setzero_ps(); 2];
    for ((codes, &scale), x) in values.as_chunks::<48>().0.iter().zip(scales.as_chunks().0).zip(x) {
        stream(codes, 0);
        for i in 0..2 {
            let (lower, upper) = (&codes[24 * i..][..16], &codes[24 * i + 8..][..16]);
            let bytes = _mm256_set_m128i(pod_read_unaligned(upper), pod_read_unaligned(lower));
            let bytes = _mm256_shuffle_epi8(bytes, places);
            // Now all halves have their codes from bit 4 on, and each byte gets two of them.
            let fours = _mm256_mullo_epi16(bytes, factors);
            let low = _mm256_and_si256(_mm256_srli_epi16::<4>(fours), _mm256_set1_epi16(63));
            let pairs =
                _mm256_or_si256(low, _mm256_slli_epi16::<8>(_mm256_srli_epi16::<10>(fours)));
            let weights = [
                _mm256_and_si256(pairs, mask),
                _mm256_and_si256(_mm256_srli_epi16::<3>(pairs), mask),
            ];
            sums[i] = _mm256_fmadd_ps(small(dot, weights, x, i), spread(scale), sums[i]);
        }
    }
    sums
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn mxfp4<const VNNI: bool>(
    dot: Dot<VNNI>,
    values: &[u8],
    scales: &[u8],
    x: &[Lanes],
) -> [__m256; 2] {
    let levels: __m256i = cast([MX_LEVELS; 2]);
    // Each four lanes take their own scale byte, and clear the rest of the word.
    let picks: [__m256i; 2] = cast([[-256; 4], [-255; 4], [-254; 4], [-253; 4]]);
    let mut sums = [_mm256_setzero_ps(); 2];
    let spare = &mut [0; 64];
    for (group, x) in x.iter().enumerate() {
        stream(values, group * 64);
        let (codes, scale) = mx_blocks((values, scales), group, spare);
        let codes: [__m256i; 2] = cast(*codes);
        let bytes = _mm256_set1_epi32(i32::from_le_bytes(scale));
        for i in 0..2 {
            let [low, high] = nibbles(codes[i]);
            let weights = [_mm256_shuffle_epi8(levels, low), _mm256_shuffle_epi8(levels, high)];
            let power = _mm256_slli_epi32::<23>(_mm256_shuffle_epi8(bytes, picks[i]));
            let power = _mm256_max_epu32(power, _mm256_set1_epi32(1 << 22));
            sums[i] = _mm256_fmadd_ps(small(dot, weights, x, i), cast(power), sums[i]);
        }
    }
    [_mm256_mul_ps(sums[0], _mm256_set1_ps(0.5)), _mm256_mul_ps(sums[1], _mm256_set1_ps(0.5))]
}

/// Multiplies lanes `8i..8i + 8` by unsigned weights below 64, for which four products add up
/// within 16 bits.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn small<const VNNI: bool>(dot: Dot<VNNI>, weights: [__m256i; 2], x: &Lanes, i: usize) -> __m256 {
    let [even, odd]: [[__m256i; 2]; 2] = cast(x.halves);
    let bias: [__m256i; 2] = cast(x.bias);
    let dots = if VNNI {
        dot.add(dot.add(bias[i], weights[0], even[i]), weights[1], odd[i])
    } else {
        let even = _mm256_maddubs_epi16(weights[0], even[i]);
        add_pairs(bias[i], _mm256_add_epi16(even, _mm256_maddubs_epi16(weights[1], odd[i])))
    };
    scaled(dots, x, i)
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn scaled(dots: __m256i, x: &Lanes, i: usize) -> __m256 {
    _mm256_mul_ps(_mm256_cvtepi32_ps(dots), cast::<_, [__m256; 2]>(x.scale)[i])
}

/// Widens an f16 scale into every lane.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn spread(half: [u8; 2]) -> __m256 {
    _mm256_cvtph_ps(_mm_set1_epi16(i16::from_le_bytes(half)))
}
