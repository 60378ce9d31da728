//! The product of one token and an RVQ matrix.

use bytemuck::cast_slice;

use crate::backends::layouts::{Line, Segment};
use crate::formats::codebooks::{Codebooks, TABLE_SHIFT, by_layout, indices};
use crate::formats::{BLOCK, Rvq, VECTOR};

/// The value from which a stage's 32-bit products start: its bias, plus half a unit for rounding.
#[inline(always)]
pub(crate) fn start(books: &Codebooks, stage: usize) -> i32 {
    ((books.table_bias[stage] << TABLE_SHIFT) + (1 << (TABLE_SHIFT - 1))) as i32
}

pub(crate) fn build(books: &Codebooks, x: &[[i16; VECTOR]], planes: &mut [Line]) {
    let runs = books.runs();
    for (x, planes) in x.iter().zip(planes.chunks_mut(books.pairs.len() * 2)) {
        for (number, pairs) in books.pairs.iter().enumerate() {
            let (stage, run) = (number / runs, number % runs);
            let mut sums = [start(books, stage); 64];
            for (sums, pairs) in sums.as_chunks_mut::<16>().0.iter_mut().zip(&pairs.0) {
                for (pairs, x) in pairs.iter().zip(x.as_chunks::<2>().0) {
                    for (sum, pair) in sums.iter_mut().zip(pairs) {
                        let [a, b] = [0, 1].map(|i| i32::from(pair[i]) * i32::from(x[i]));
                        *sum = sum.wrapping_add(a).wrapping_add(b);
                    }
                }
            }
            planes[stage * 2 * runs + run].0 = sums.map(|sum| (sum >> 24) as u8);
            planes[(stage * 2 + 1) * runs + run].0 =
                sums.map(|sum| (sum >> TABLE_SHIFT) as u8 & 63);
        }
    }
}

pub(crate) fn product(m: &Rvq, segment: &Segment, sums: &mut [[f32; BLOCK]]) {
    by_layout!(m.books, look_up(m, segment, sums));
}

fn look_up<const B: usize, const S: usize>(m: &Rvq, segment: &Segment, sums: &mut [[f32; BLOCK]]) {
    let entries = if B == S { 256 } else { 64 };
    for (block, sums) in sums.iter_mut().enumerate() {
        let codes = m.block(block, segment.vectors.clone()).as_chunks::<B>().0;
        let tables = cast_slice::<Line, u8>(segment.planes).chunks_exact(S * 2 * entries);
        let mut totals = [-segment.bias; BLOCK];
        for (codes, table) in codes.as_chunks::<BLOCK>().0.iter().zip(tables) {
            for (total, codes) in totals.iter_mut().zip(codes) {
                for (stage, index) in indices::<B, S>(codes).into_iter().enumerate() {
                    let at = stage * 2 * entries + index;
                    *total += i32::from(table[at]) * 64 + i32::from(table[at + entries]);
                }
            }
        }
        for (sum, total) in sums.iter_mut().zip(totals) {
            *sum += total as f32 * segment.scale;
        }
    }
}

pub(crate) fn direct(m: &Rvq, x: &[[f32; VECTOR]], sums: &mut [[f32; BLOCK]]) {
    by_layout!(m.books, multiply(m, x, sums));
}

fn multiply<const B: usize, const S: usize>(
    m: &Rvq,
    x: &[[f32; VECTOR]],
    sums: &mut [[f32; BLOCK]],
) {
    let books = &m.books.floats[..S];
    for (block, sums) in sums.iter_mut().enumerate() {
        let codes = m.block(block, 0..x.len()).as_chunks::<B>().0.as_chunks::<BLOCK>().0;
        let mut totals = [[0.0; VECTOR]; BLOCK];
        for (codes, x) in codes.iter().zip(x) {
            for (total, codes) in totals.iter_mut().zip(codes) {
                let picks = indices::<B, S>(codes);
                for j in 0..VECTOR {
                    total[j] += x[j] * (0..S).map(|s| books[s].0[picks[s]][j]).sum::<f32>();
                }
            }
        }
        for (sum, total) in sums.iter_mut().zip(totals) {
            *sum += total.iter().sum::<f32>();
        }
    }
}
