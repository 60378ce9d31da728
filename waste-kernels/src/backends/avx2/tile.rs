//! The matrix product on panels.

use std::arch::x86_64::*;
use std::hint::black_box;

use bytemuck::{cast, cast_ref};

use super::pack::{Strip, Strips};
use super::{Dot, add_pairs};
use crate::backends::layouts::{Group, HIGH_SHIFT, OUTLIERS, Panel};
use crate::formats::{BLOCK, GROUP};

const RUNS: usize = GROUP / 4;
/// The bits of a panel's weights, which are offset by 128.
pub(super) const BYTES: usize = 8;
/// The bits of Q4G's weights, which are offset by 8.
pub(super) const NIBBLES: usize = 4;

/// Picks as many strips at a time as the 16 registers have room for.
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn product<const VNNI: bool, const BITS: usize>(
    dot: Dot<VNNI>,
    panels: &[Panel],
    x: &[&[Group]],
    sums: &mut [[f32; BLOCK]],
) {
    match (x.len(), VNNI) {
        (1, true) => tokens::<VNNI, BITS, 8, 1>(dot, panels, x, sums),
        (2, true) => tokens::<VNNI, BITS, 4, 2>(dot, panels, x, sums),
        (1, false) => tokens::<VNNI, BITS, 4, 1>(dot, panels, x, sums),
        (2, false) => tokens::<VNNI, BITS, 2, 2>(dot, panels, x, sums),
        (3, _) => tokens::<VNNI, BITS, 2, 3>(dot, panels, x, sums),
        (4, true) => tokens::<VNNI, BITS, 2, 4>(dot, panels, x, sums),
        (5, true) => tokens::<VNNI, BITS, 2, 5>(dot, panels, x, sums),
        (_, true) => tokens::<VNNI, BITS, 2, 6>(dot, panels, x, sums),
        (4, false) => tokens::<VNNI, BITS, 1, 4>(dot, panels, x, sums),
        (5, false) => tokens::<VNNI, BITS, 1, 5>(dot, panels, x, sums),
        (_, false) => tokens::<VNNI, BITS, 1, 6>(dot, panels, x, sums),
    }
}

/// Multiplies `R` strips at a time by `T` tokens. Float sums stay in memory.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn tokens<const VNNI: bool, const BITS: usize, const R: usize, const T: usize>(
    dot: Dot<VNNI>,
    panels: &[Panel],
    x: &[&[Group]],
    sums: &mut [[f32; BLOCK]],
) {
    assert!(x.len() == T && sums.len() == T);
    for (number, panel) in panels.iter().enumerate() {
        // Copied side by side, all tokens can be read through one address register.
        let mut groups = [x[0][number]; T];
        for t in 1..T {
            groups[t] = x[t][number];
        }
        let strips = cast_ref::<_, Strips>(&panel.values).as_chunks::<R>().0;
        for (part, strips) in strips.iter().enumerate() {
            let mut dots = [[_mm256_setzero_si256(); R]; T];
            for t in 0..T {
                dots[t] = start::<VNNI, BITS, R>(dot, strips, &groups[t]);
            }
            if BITS != BYTES {
                add_narrow::<BITS, R, T>(&mut dots, strips, &groups);
            } else {
                for run in 0..RUNS {
                    for t in 0..T {
                        let x = _mm256_set1_epi32(cast(groups[t].values[run]));
                        for r in 0..R {
                            dots[t][r] = dot.add(dots[t][r], strips[r][run], x);
                        }
                    }
                }
            }
            for t in 0..T {
                for r in 0..R {
                    let scale = cast(panel.scale.as_chunks::<8>().0[part * R + r]);
                    let scale = _mm256_mul_ps(scale, _mm256_set1_ps(groups[t].scale));
                    let sums = &mut sums[t].as_chunks_mut::<8>().0[part * R + r];
                    *sums =
                        cast(_mm256_fmadd_ps(_mm256_cvtepi32_ps(dots[t][r]), scale, cast(*sums)));
                }
            }
        }
    }
}

/// The sums to start from: the products with the outliers' high bytes, plus the bias that cancels
/// the weights' offset.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn start<const VNNI: bool, const BITS: usize, const R: usize>(
    dot: Dot<VNNI>,
    strips: &[Strip; R],
    x: &Group,
) -> [__m256i; R] {
    let mut dots = [_mm256_setzero_si256(); R];
    for outlier in 0..OUTLIERS {
        let (run, high) =
            (x.outliers[outlier] as usize % RUNS, _mm256_set1_epi32(cast(x.high[outlier])));
        for r in 0..R {
            dots[r] = dot.add(dots[r], strips[r][run], high);
        }
    }
    let bias = _mm256_set1_epi32(if BITS == NIBBLES { x.bias >> 4 } else { x.bias });
    for r in 0..R {
        dots[r] = _mm256_add_epi32(_mm256_slli_epi32::<{ HIGH_SHIFT as i32 }>(dots[r]), bias);
    }
    dots
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn add_narrow<const BITS: usize, const R: usize, const T: usize>(
    dots: &mut [[__m256i; R]; T],
    strips: &[Strip; R],
    groups: &[Group; T],
) {
    // This many runs' products add up within 16 bits, since a pair of activations is at most 128.
    let runs = 256 >> BITS;
    for part in 0..RUNS / runs {
        let mut pairs = [[_mm256_setzero_si256(); R]; T];
        for run in 0..runs {
            let run = part * runs + run;
            for t in 0..T {
                let x = _mm256_set1_epi32(cast(groups[t].values[run]));
                for r in 0..R {
                    pairs[t][r] =
                        _mm256_add_epi16(pairs[t][r], _mm256_maddubs_epi16(strips[r][run], x));
                }
            }
        }
        for t in 0..T {
            for r in 0..R {
                dots[t][r] = add_pairs(dots[t][r], pairs[t][r]);
            }
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn peak_int8_loop<const VNNI: bool>(dot: Dot<VNNI>, rounds: usize) -> usize {
    let (factor, mut sums) = black_box((_mm256_set1_epi8(3), [_mm256_set1_epi8(1); 12]));
    for _ in 0..rounds {
        for sum in &mut sums {
            // Constant factors would be multiplied once, outside the loop.
            *sum = dot.add(*sum, *sum, factor);
        }
    }
    rounds * black_box(sums).len() * 32
}
