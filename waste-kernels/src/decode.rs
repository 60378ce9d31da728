//! Stored weights to floats, in loops that the compiler vectorises.

use crate::backend::{Backend, dispatch};
use crate::codebooks::{by_layout, indices};
use crate::math::{power_of_two, widen};
use crate::matrix::{BLOCK, Code, Data, Grouped, MX_GROUP, Matrix, Rvq, VECTOR};

impl Backend {
    /// Writes one row of `matrix` as floats.
    pub fn decode_row(self, matrix: &Matrix, row: usize, out: &mut [f32]) {
        assert!(row < matrix.rows() && out.len() == matrix.cols());
        dispatch!(self, |_isa| decode(matrix, row, 0, out));
    }
}

/// Writes the weights of `row` from column `first` on, which is a multiple of 32.
#[inline(always)]
pub(crate) fn decode(matrix: &Matrix, row: usize, first: usize, out: &mut [f32]) {
    let start = row * matrix.cols() + first;
    match &matrix.data {
        Data::F32(values) => out.copy_from_slice(&values[start..][..out.len()]),
        Data::Bf16(values) => {
            for (out, &bytes) in out.iter_mut().zip(&values.as_chunks().0[start..]) {
                *out = f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
            }
        }
        Data::Grouped(m) if m.code == Code::Mx => mxfp4(m, row, first, out),
        Data::Grouped(m) => grouped(m, row, first, out),
        Data::Rvq(m) if m.books.layout().is_some() => by_layout!(m.books, rvq(m, row, first, out)),
        Data::Rvq(m) => rvq_of_any_depth(m, row, first, out),
    }
}

/// The integer at `column` of a Q3G, Q4G or Q8G row.
#[inline(always)]
pub(crate) fn integer(code: Code, values: &[u8], column: usize) -> i8 {
    match code {
        Code::Q8 => values[column] as i8,
        Code::Q3 => {
            let (byte, bit) = (column * 3 / 8, column * 3 % 8);
            (u16::from_le_bytes([values[byte], values[byte + 1]]) >> bit & 7) as i8 - 4
        }
        Code::Q4 | Code::Mx => (values[column / 2] >> (column % 2 * 4) & 15) as i8 - 8,
    }
}

#[inline(always)]
fn grouped(m: &Grouped, row: usize, first: usize, out: &mut [f32]) {
    let (values, scales) = m.row(row);
    let scales = scales.as_chunks().0;
    let mut done = 0;
    if m.group.is_multiple_of(32) {
        let (mut group, mut within) = (first / m.group, first % m.group);
        for out in out.as_chunks_mut::<32>().0 {
            run_of_32(m.code, values, first + done, widen(scales[group]), out);
            done += 32;
            within += 32;
            if within == m.group {
                (group, within) = (group + 1, 0);
            }
        }
    }
    for (out, column) in out[done..].iter_mut().zip(first + done..) {
        *out = f32::from(integer(m.code, values, column)) * widen(scales[column / m.group]);
    }
}

#[inline(always)]
fn run_of_32(code: Code, values: &[u8], first: usize, scale: f32, out: &mut [f32; 32]) {
    match code {
        Code::Q8 => {
            let bytes: [u8; 32] = *values[first..].first_chunk().expect("a padded row");
            for i in 0..32 {
                out[i] = f32::from(bytes[i] as i8) * scale;
            }
        }
        Code::Q3 => fields::<3>(&values[first / 8 * 3..][..13], 4, scale, out),
        Code::Q4 | Code::Mx => fields::<4>(&values[first / 2..][..16], 8, scale, out),
    }
}

/// Unpacks fields of `BITS` bits, eight from each word.
#[inline(always)]
fn fields<const BITS: usize>(bytes: &[u8], offset: i32, scale: f32, out: &mut [f32; 32]) {
    let mut words = [0; 4];
    for (i, word) in words.iter_mut().enumerate() {
        *word = u32::from_le_bytes(*bytes[i * BITS..].first_chunk().expect("a padded row"));
    }
    for i in 0..32 {
        let field = words[i / 8] >> (i % 8 * BITS) & ((1 << BITS) - 1);
        out[i] = (field as i32 - offset) as f32 * scale;
    }
}

#[inline(always)]
fn mxfp4(m: &Grouped, row: usize, first: usize, out: &mut [f32]) {
    let (values, scales) = m.row(row);
    let blocks = values[first / 2..].as_chunks::<16>().0.iter().zip(&scales[first / MX_GROUP..]);
    for (out, (&bytes, &scale)) in out.as_chunks_mut::<MX_GROUP>().0.iter_mut().zip(blocks) {
        let (words, scale): ([[u8; 4]; 4], _) = (bytemuck::cast(bytes), power_of_two(scale));
        for i in 0..MX_GROUP {
            let code = u32::from_le_bytes(words[i / 8]) >> (i % 8 * 4);
            let level = code & 7;
            let magnitude = if level < 2 { level * 0x3f00_0000 } else { (level + 252) << 22 };
            out[i] = f32::from_bits(magnitude | (code & 8) << 28) * scale;
        }
    }
}

#[inline(always)]
fn rvq<const B: usize, const S: usize>(m: &Rvq, row: usize, first: usize, out: &mut [f32]) {
    let (out, scale) = (out.as_chunks_mut::<VECTOR>().0, widen(m.scales[row]));
    let codes = m.block(row / BLOCK, first / VECTOR..first / VECTOR + out.len());
    let books = &m.books.floats[..S];
    for (out, codes) in out.iter_mut().zip(codes.as_chunks::<B>().0.as_chunks::<BLOCK>().0) {
        let picks = indices::<B, S>(&codes[row % BLOCK]);
        let mut sum = books[0].0[picks[0]];
        for stage in 1..S {
            for j in 0..VECTOR {
                sum[j] += books[stage].0[picks[stage]][j];
            }
        }
        for j in 0..VECTOR {
            out[j] = sum[j] * scale;
        }
    }
}

#[inline(always)]
fn rvq_of_any_depth(m: &Rvq, row: usize, first: usize, out: &mut [f32]) {
    let (stages, scale) = (m.books.stages(), widen(m.scales[row]));
    for (out, vector) in out.as_chunks_mut::<VECTOR>().0.iter_mut().zip(first / VECTOR..) {
        let codes = &m.block(row / BLOCK, vector..vector + 1)[row % BLOCK * stages..];
        let mut sum = [0.0; VECTOR];
        for (book, &code) in m.books.floats.iter().zip(codes) {
            for j in 0..VECTOR {
                sum[j] += book.0[usize::from(code)][j];
            }
        }
        for j in 0..VECTOR {
            out[j] = sum[j] * scale;
        }
    }
}
