//! Expanding weights into panels, and multiplying panels by tokens.

use crate::backends::layouts::{Group, HIGH_SHIFT, Panel};
use crate::formats::codebooks::{TILE_ORDER, by_layout, indices};
use crate::formats::{BLOCK, Code, GROUP, Grouped, MX_GROUP, Rvq, VECTOR, integer, mx_blocks};
use crate::math::{power_of_two, widen};

/// The panel byte of each MXFP4 code. The first index is how many powers of two the block's scale
/// lies below the largest scale of its group. The bytes are exact for a gap of up to three.
pub(crate) const MX_BYTES: [[u8; 16]; 9] = {
    let mut bytes = [[0; 16]; 9];
    let mut i = 0;
    while i < 9 * 8 {
        let (below, level) = (i / 8, i % 8);
        let sixteenths = [0, 8, 16, 24, 32, 48, 64, 96][level];
        let rounded = ((sixteenths + (1 << below >> 1)) >> below) as u8;
        (bytes[below][level], bytes[below][level + 8]) = (128 + rounded, 128 - rounded);
        i += 1;
    }
    bytes
};

/// The scale of a group of four MXFP4 blocks, and each block's row of [`MX_BYTES`].
#[inline(always)]
pub(crate) fn mx_group(scales: [u8; 4]) -> (f32, [&'static [u8; 16]; 4]) {
    let top = scales[0].max(scales[1]).max(scales[2]).max(scales[3]);
    (power_of_two(top) / 16.0, scales.map(|scale| &MX_BYTES[usize::from(top - scale).min(8)]))
}

#[inline(always)]
pub(crate) fn pack_grouped(m: &Grouped, first: usize, panels: &mut [Panel]) {
    for row in 0..m.rows().min(BLOCK) {
        let (values, scales) = m.row(row);
        for (panel, group) in panels.iter_mut().zip(first..) {
            let mut bytes = [0; GROUP];
            if m.code == Code::Mx {
                let spare = &mut [0; 64];
                let (codes, powers) = mx_blocks((values, scales), group, spare);
                let (scale, levels) = mx_group(powers);
                panel.scale[row] = scale;
                for (i, byte) in bytes.iter_mut().enumerate() {
                    let code = integer(Code::Q4, codes, i) + 8;
                    *byte = levels[i / MX_GROUP][code as usize];
                }
            } else {
                panel.scale[row] = widen(scales.as_chunks().0[group]);
                for (i, byte) in bytes.iter_mut().enumerate() {
                    *byte = integer(m.code, values, group * GROUP + i) as u8 ^ 128;
                }
            }
            for i in 0..GROUP {
                panel.values[i / 4][row][i % 4] =
                    bytes[i / VECTOR * VECTOR + TILE_ORDER[i % VECTOR]];
            }
        }
    }
}

#[inline(always)]
pub(crate) fn pack_rvq(m: &Rvq, first: usize, panels: &mut [Panel]) {
    by_layout!(m.books, expand(m, first, panels));
}

#[inline(always)]
fn expand<const B: usize, const S: usize>(m: &Rvq, first: usize, panels: &mut [Panel]) {
    let books = &m.books.bytes[..S];
    let codes = m.block(0, first * GROUP / VECTOR..m.vectors).as_chunks::<B>().0;
    for (panel, codes) in panels.iter_mut().zip(codes.chunks(BLOCK * GROUP / VECTOR)) {
        let vectors = panel.values.as_chunks_mut::<2>().0.iter_mut();
        for ([even, odd], codes) in vectors.zip(codes.as_chunks::<BLOCK>().0) {
            for row in 0..BLOCK {
                // No byte carries, so one addition serves all eight columns.
                let mut word = 0;
                for (book, index) in books.iter().zip(indices::<B, S>(&codes[row])) {
                    word += u64::from_ne_bytes(book.entries[index]);
                }
                [even[row], odd[row]] = bytemuck::cast(word);
            }
        }
    }
}

pub(crate) fn product(panels: &[Panel], x: &[&[Group]], sums: &mut [[f32; BLOCK]]) {
    for (x, sums) in x.iter().zip(sums) {
        for (panel, x) in panels.iter().zip(*x) {
            let mut dots = [0; BLOCK];
            for (&run, high) in x.outliers.iter().zip(x.high) {
                add_run(&mut dots, &panel.values[run as usize], high);
            }
            dots = dots.map(|dot| dot << HIGH_SHIFT);
            for (weights, low) in panel.values.iter().zip(x.values) {
                add_run(&mut dots, weights, low);
            }
            for row in 0..BLOCK {
                sums[row] += dots[row].wrapping_add(x.bias) as f32 * (panel.scale[row] * x.scale);
            }
        }
    }
}

#[inline(always)]
fn add_run(dots: &mut [i32; BLOCK], weights: &[[u8; 4]; BLOCK], x: [i8; 4]) {
    for (dot, weights) in dots.iter_mut().zip(weights) {
        for i in 0..4 {
            *dot += i32::from(i16::from(weights[i]) * i16::from(x[i]));
        }
    }
}
