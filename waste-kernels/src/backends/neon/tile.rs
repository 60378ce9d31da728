//! The matrix product on panels, in one kernel for each level.

use std::arch::aarch64::*;

use bytemuck::{cast, cast_ref};

use super::pack::{Strip, Strips};
use super::{Dotprod, I8mm, pair_products};
use crate::backends::layouts::{Group, HIGH_SHIFT, OUTLIERS, Panel};
use crate::formats::{BLOCK, GROUP, VECTOR};

type Sums = [f32; BLOCK];

const RUNS: usize = GROUP / 4;
const SHIFT: i32 = HIGH_SHIFT as i32;

#[target_feature(enable = "neon")]
pub(super) fn plain(panels: &[Panel], x: &[&[Group]], sums: &mut [Sums]) {
    match x.len() {
        1 => multiply::<4, 1>(panels, x, sums, |w, x| by_pairs(w, x)),
        2 => multiply::<2, 2>(panels, x, sums, |w, x| by_pairs(w, x)),
        3 => multiply::<2, 3>(panels, x, sums, |w, x| by_pairs(w, x)),
        4 => multiply::<1, 4>(panels, x, sums, |w, x| by_pairs(w, x)),
        5 => multiply::<1, 5>(panels, x, sums, |w, x| by_pairs(w, x)),
        _ => multiply::<1, 6>(panels, x, sums, |w, x| by_pairs(w, x)),
    }
}

#[target_feature(enable = "neon")]
pub(super) fn dotprod(dot: Dotprod, panels: &[Panel], x: &[&[Group]], sums: &mut [Sums]) {
    match x.len() {
        1 => multiply::<4, 1>(panels, x, sums, |w, x| by_words(dot, w, x)),
        2 => multiply::<4, 2>(panels, x, sums, |w, x| by_words(dot, w, x)),
        3 => multiply::<4, 3>(panels, x, sums, |w, x| by_words(dot, w, x)),
        4 => multiply::<4, 4>(panels, x, sums, |w, x| by_words(dot, w, x)),
        5 => multiply::<2, 5>(panels, x, sums, |w, x| by_words(dot, w, x)),
        _ => multiply::<2, 6>(panels, x, sums, |w, x| by_words(dot, w, x)),
    }
}

#[target_feature(enable = "neon")]
pub(super) fn i8mm(mm: I8mm, panels: &[Panel], x: &[&[Group]], sums: &mut [Sums]) {
    match x.len() {
        1 => multiply::<4, 1>(panels, x, sums, |w, x| by_squares(mm, w, x)),
        2 => multiply::<4, 2>(panels, x, sums, |w, x| by_squares(mm, w, x)),
        3 => multiply::<4, 3>(panels, x, sums, |w, x| by_squares(mm, w, x)),
        4 => multiply::<4, 4>(panels, x, sums, |w, x| by_squares(mm, w, x)),
        5 => multiply::<2, 5>(panels, x, sums, |w, x| by_squares(mm, w, x)),
        _ => multiply::<2, 6>(panels, x, sums, |w, x| by_squares(mm, w, x)),
    }
}

/// Scales and adds up what `dots` makes of `R` strips at a time and `T` tokens.
#[inline(never)]
#[target_feature(enable = "neon")]
fn multiply<const R: usize, const T: usize>(
    panels: &[Panel],
    x: &[&[Group]],
    sums: &mut [Sums],
    dots: impl Fn(&[Strip; R], [&Group; T]) -> [[int32x4_t; R]; T],
) {
    assert!(x.len() == T && sums.len() == T);
    for (number, panel) in panels.iter().enumerate() {
        let mut groups = [&x[0][number]; T];
        for t in 1..T {
            groups[t] = &x[t][number];
        }
        let strips = cast_ref::<_, Strips>(&panel.values).as_chunks::<R>().0;
        for (part, strips) in strips.iter().enumerate() {
            let dots = dots(strips, groups);
            for t in 0..T {
                for r in 0..R {
                    let scale = cast(panel.scale.as_chunks::<4>().0[part * R + r]);
                    let scale = vmulq_n_f32(scale, groups[t].scale);
                    let sums = &mut sums[t].as_chunks_mut::<4>().0[part * R + r];
                    *sums = cast(vfmaq_f32(cast(*sums), vcvtq_f32_s32(dots[t][r]), scale));
                }
            }
        }
    }
}

/// Repeats four bytes in every word of a register.
#[inline]
#[target_feature(enable = "neon")]
fn spread(run: [i8; 4]) -> int8x16_t {
    vreinterpretq_s8_s32(vdupq_n_s32(cast(run)))
}

/// The kernel for plain NEON. Its widening multiplications leave each row with two sums, which are
/// added at the end.
#[inline]
#[target_feature(enable = "neon")]
fn by_pairs<const R: usize, const T: usize>(
    strips: &[Strip; R],
    x: [&Group; T],
) -> [[int32x4_t; R]; T] {
    let mut halves = [[[vdupq_n_s32(0); 2]; R]; T];
    for t in 0..T {
        for r in 0..R {
            let [low, high] = &mut halves[t][r];
            for outlier in 0..OUTLIERS {
                let weights = strips[r].as_flattened()[x[t].outliers[outlier] as usize % RUNS];
                let x = spread(x[t].high[outlier]);
                *low = vpadalq_s16(*low, vmull_s8(vget_low_s8(weights), vget_low_s8(x)));
                *high = vpadalq_s16(*high, vmull_high_s8(weights, x));
            }
            (*low, *high) = (vshlq_n_s32::<SHIFT>(*low), vshlq_n_s32::<SHIFT>(*high));
        }
    }
    for vector in 0..GROUP / VECTOR {
        for t in 0..T {
            let x = [spread(x[t].values[vector * 2]), spread(x[t].values[vector * 2 + 1])];
            for r in 0..R {
                let pairs = pair_products(strips[r][vector], x);
                for half in 0..2 {
                    halves[t][r][half] = vpadalq_s16(halves[t][r][half], pairs[half]);
                }
            }
        }
    }
    let mut dots = [[vdupq_n_s32(0); R]; T];
    for t in 0..T {
        for r in 0..R {
            dots[t][r] = vpaddq_s32(halves[t][r][0], halves[t][r][1]);
        }
    }
    dots
}

/// The kernel for dotprod. Each `sdot` multiplies four rows by one run of a token.
#[inline]
#[target_feature(enable = "neon")]
fn by_words<const R: usize, const T: usize>(
    dot: Dotprod,
    strips: &[Strip; R],
    x: [&Group; T],
) -> [[int32x4_t; R]; T] {
    let mut dots = [[vdupq_n_s32(0); R]; T];
    for t in 0..T {
        for r in 0..R {
            for outlier in 0..OUTLIERS {
                let weights = strips[r].as_flattened()[x[t].outliers[outlier] as usize % RUNS];
                dots[t][r] = dot.add(dots[t][r], weights, spread(x[t].high[outlier]));
            }
            dots[t][r] = vshlq_n_s32::<SHIFT>(dots[t][r]);
        }
    }
    for step in 0..RUNS / 4 {
        let mut runs = [vdupq_n_s8(0); T];
        for t in 0..T {
            runs[t] = cast(x[t].values.as_chunks::<4>().0[step]);
        }
        add_word::<0, R, T>(dot, &mut dots, strips, step, runs);
        add_word::<1, R, T>(dot, &mut dots, strips, step, runs);
        add_word::<2, R, T>(dot, &mut dots, strips, step, runs);
        add_word::<3, R, T>(dot, &mut dots, strips, step, runs);
    }
    dots
}

#[inline(always)]
fn add_word<const WORD: usize, const R: usize, const T: usize>(
    dot: Dotprod,
    dots: &mut [[int32x4_t; R]; T],
    strips: &[Strip; R],
    step: usize,
    runs: [int8x16_t; T],
) {
    for r in 0..R {
        let weights = strips[r].as_flattened()[step * 4 + WORD];
        for t in 0..T {
            dots[t][r] = dot.add_word::<WORD>(dots[t][r], weights, runs[t]);
        }
    }
}

/// The kernel for i8mm. Each `smmla` multiplies two tokens by two rows over eight columns. An odd
/// last token is paired with itself.
#[inline]
#[target_feature(enable = "neon")]
fn by_squares<const R: usize, const T: usize>(
    mm: I8mm,
    strips: &[Strip; R],
    x: [&Group; T],
) -> [[int32x4_t; R]; T] {
    // The sums are indexed by pair of tokens, strip and pair of rows. Only the first half of the
    // array is used.
    let mut highs = [[[vdupq_n_s32(0); 2]; R]; T];
    for pair in 0..T.div_ceil(2) {
        highs[pair] = high_squares(mm, strips, [x[pair * 2], x[(pair * 2 + 1).min(T - 1)]]);
    }
    // A second array stays in registers even when the loop above is not unrolled.
    let mut squares = [[[vdupq_n_s32(0); 2]; R]; T];
    for pair in 0..T.div_ceil(2) {
        for r in 0..R {
            for half in 0..2 {
                squares[pair][r][half] = vshlq_n_s32::<SHIFT>(highs[pair][r][half]);
            }
        }
    }
    for vector in 0..GROUP / VECTOR {
        for pair in 0..T.div_ceil(2) {
            let first = cast(x[pair * 2].values.as_chunks::<2>().0[vector]);
            let second = cast(x[(pair * 2 + 1).min(T - 1)].values.as_chunks::<2>().0[vector]);
            let both = vcombine_s8(first, second);
            for r in 0..R {
                for half in 0..2 {
                    let square = &mut squares[pair][r][half];
                    *square = mm.add(*square, both, strips[r][vector][half]);
                }
            }
        }
    }
    let mut dots = [[vdupq_n_s32(0); R]; T];
    for t in 0..T {
        for r in 0..R {
            let [upper, lower] = cast(squares[t / 2][r]);
            dots[t][r] =
                cast(if t % 2 == 0 { vzip1q_s64(upper, lower) } else { vzip2q_s64(upper, lower) });
        }
    }
    dots
}

/// The products of two tokens' high bytes.
#[inline]
#[target_feature(enable = "neon")]
fn high_squares<const R: usize>(
    mm: I8mm,
    strips: &[Strip; R],
    x: [&Group; 2],
) -> [[int32x4_t; 2]; R] {
    let mut squares = [[vdupq_n_s32(0); 2]; R];
    for t in 0..2 {
        for outlier in 0..OUTLIERS {
            // Zeros stand for the vector's other run, and for the other token.
            let (run, mut high) = (x[t].outliers[outlier] as usize % RUNS, [0; 2]);
            high[t] = u64::from(cast::<_, u32>(x[t].high[outlier])) << (run % 2 * 32);
            for r in 0..R {
                for half in 0..2 {
                    squares[r][half] =
                        mm.add(squares[r][half], cast(high), strips[r][run / 2][half]);
                }
            }
        }
    }
    squares
}
