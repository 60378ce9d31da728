//! Expanding weights into panels of signed bytes.

use std::arch::aarch64::*;

use bytemuck::{cast, cast_mut};

use super::{nibbles, prefetch, widen};
use crate::backends::layouts::Panel;
use crate::backends::portable::tile::mx_group;
use crate::formats::codebooks::{by_layout, indices};
use crate::formats::{BLOCK, Code, GROUP, Grouped, Rvq, VECTOR, integer, mx_blocks};

/// Four rows of a panel, with two registers for each eight columns.
///
/// The registers hold the even and the odd columns of all four rows. For i8mm they are *paired*,
/// and hold all eight columns of two rows each.
pub(super) type Strip = [[int8x16_t; 2]; GROUP / VECTOR];
/// The values of a panel.
pub(super) type Strips = [Strip; BLOCK / 4];
/// One row of a group: for each 32 columns, the even and the odd ones.
type Columns = [[int8x16_t; 2]; 4];

#[inline(never)]
#[target_feature(enable = "neon")]
pub(super) fn grouped<const PAIRED: bool>(m: &Grouped, first: usize, panels: &mut [Panel]) {
    let (last, spare) = (m.rows() - 1, &mut [0; 64]);
    for strip in 0..=last.min(BLOCK - 1) / 4 {
        let mut rows = [m.row(last); 4];
        for r in 0..4 {
            rows[r] = m.row(last.min(strip * 4 + r));
        }
        // The hardware prefetcher misses streams this short, so each row prefetches the row eight
        // below it.
        let ahead = 8 * m.row_bytes;
        for (panel, group) in panels.iter_mut().zip(first..) {
            let out = &mut cast_mut::<_, Strips>(&mut panel.values)[strip];
            let scales = &mut panel.scale.as_chunks_mut::<4>().0[strip];
            match m.code {
                Code::Q3 => fill::<PAIRED>(out, |r| q3(rows[r].0, group)),
                Code::Q4 => fill::<PAIRED>(out, |r| q4(&rows[r].0.as_chunks().0[group], ahead)),
                Code::Q8 => fill::<PAIRED>(out, |r| q8(&rows[r].0.as_chunks().0[group], ahead)),
                Code::Mx => fill::<PAIRED>(out, |r| {
                    prefetch(rows[r].0, group * 64 + ahead);
                    let (codes, powers) = mx_blocks(rows[r], group, spare);
                    let levels;
                    (scales[r], levels) = mx_group(powers);
                    mxfp4(codes, levels)
                }),
            }
            if m.code != Code::Mx {
                let mut halves = [[0; 2]; 4];
                for r in 0..4 {
                    halves[r] = rows[r].1.as_chunks::<2>().0[group];
                }
                *scales = cast(widen(cast(halves)));
            }
        }
    }
}

/// Transposes four rows into a strip.
#[inline]
#[target_feature(enable = "neon")]
fn fill<const PAIRED: bool>(out: &mut Strip, mut row: impl FnMut(usize) -> Columns) {
    // Two rows at a time fit the registers. They fill half of each vector's place.
    for half in 0..2 {
        let [upper, lower]: [[[int32x4_t; 2]; 4]; 2] = cast([row(half * 2), row(half * 2 + 1)]);
        for (i, out) in out.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let ([a, b], [c, d]) = (upper[i], lower[i]);
            if PAIRED {
                let [a, b, c, d]: [int64x2_t; 4] =
                    cast([vzip1q_s32(a, b), vzip2q_s32(a, b), vzip1q_s32(c, d), vzip2q_s32(c, d)]);
                let pairs =
                    [vzip1q_s64(a, c), vzip2q_s64(a, c), vzip1q_s64(b, d), vzip2q_s64(b, d)];
                for vector in 0..4 {
                    out[vector][half] = cast(pairs[vector]);
                }
            } else {
                let [even, odd]: [[i64; 4]; 2] =
                    cast([vzip1q_s32(a, c), vzip2q_s32(a, c), vzip1q_s32(b, d), vzip2q_s32(b, d)]);
                for vector in 0..4 {
                    let out: &mut [[i64; 2]; 2] = cast_mut(&mut out[vector]);
                    (out[0][half], out[1][half]) = (even[vector], odd[vector]);
                }
            }
        }
    }
}

#[inline]
fn q3(values: &[u8], group: usize) -> Columns {
    let mut columns = [[[0; 16]; 2]; 4];
    for vector in 0..GROUP / VECTOR {
        let codes = &values[(group * GROUP / VECTOR + vector) * 3..][..4];
        for j in 0..VECTOR {
            columns[vector / 4][j % 2][vector % 4 * 4 + j / 2] = integer(Code::Q3, codes, j);
        }
    }
    cast(columns)
}

#[inline]
#[target_feature(enable = "neon")]
fn q4(codes: &[u8; 64], ahead: usize) -> Columns {
    prefetch(codes, ahead);
    let (codes, offset): ([uint8x16_t; 4], _) = (cast(*codes), vdupq_n_s8(8));
    let mut columns = [[offset; 2]; 4];
    for i in 0..4 {
        let [even, odd]: [int8x16_t; 2] = cast(nibbles(codes[i]));
        columns[i] = [vsubq_s8(even, offset), vsubq_s8(odd, offset)];
    }
    columns
}

#[inline]
#[target_feature(enable = "neon")]
fn q8(codes: &[u8; 128], ahead: usize) -> Columns {
    prefetch(codes, ahead);
    prefetch(codes, ahead + 64);
    let mut columns: Columns = cast(*codes);
    for [a, b] in &mut columns {
        (*a, *b) = (vuzp1q_s8(*a, *b), vuzp2q_s8(*a, *b));
    }
    columns
}

#[inline]
#[target_feature(enable = "neon")]
fn mxfp4(codes: &[u8; 64], levels: [&[u8; 16]; 4]) -> Columns {
    let (codes, offset): ([uint8x16_t; 4], _) = (cast(*codes), vdupq_n_s8(i8::MIN));
    let mut columns = [[offset; 2]; 4];
    for i in 0..4 {
        let ([even, odd], levels) = (nibbles(codes[i]), veorq_s8(cast(*levels[i]), offset));
        columns[i] = [vqtbl1q_s8(levels, even), vqtbl1q_s8(levels, odd)];
    }
    columns
}

#[target_feature(enable = "neon")]
pub(super) fn rvq(paired: bool, m: &Rvq, first: usize, panels: &mut [Panel]) {
    by_layout!(m.books, expand(paired, m, first, panels));
}

/// Loads whole entries, which takes a third of the instructions of a lookup for each column.
#[inline(never)]
#[target_feature(enable = "neon")]
fn expand<const B: usize, const S: usize>(
    paired: bool,
    m: &Rvq,
    first: usize,
    panels: &mut [Panel],
) {
    let (books, offset) = (&m.books.bytes[..S], vdup_n_s8(i8::MIN));
    let codes = m.block(0, first * GROUP / VECTOR..m.vectors).as_chunks::<B>().0.as_chunks::<4>().0;
    let codes = codes.as_chunks::<{ BLOCK / 4 }>().0;
    for (panel, codes) in panels.iter_mut().zip(codes.chunks(GROUP / VECTOR)) {
        let strips: &mut Strips = cast_mut(&mut panel.values);
        for (vector, codes) in (0..GROUP / VECTOR).zip(codes) {
            for line in 0..B {
                prefetch(codes, 3072 + line * 64);
            }
            for (strip, codes) in strips.iter_mut().zip(codes) {
                let mut rows = [offset; 4];
                for r in 0..4 {
                    let picks = indices::<B, S>(&codes[r]);
                    for stage in 0..S {
                        rows[r] = vadd_s8(rows[r], cast(books[stage].entries[picks[stage]]));
                    }
                }
                let [a, b] = cast([vcombine_s8(rows[0], rows[1]), vcombine_s8(rows[2], rows[3])]);
                strip[vector] =
                    cast(if paired { [a, b] } else { [vuzp1q_s32(a, b), vuzp2q_s32(a, b)] });
            }
        }
    }
}
