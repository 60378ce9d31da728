//! Stored weights to floats, in loops that the compiler vectorises.

use crate::backend::{Backend, dispatch};
use crate::codebooks::{Aligned, ENTRIES, Layout, indices};
use crate::isa::Simd;
use crate::math::{power_of_two, widen};
use crate::matrix::{BLOCK, Code, Data, Grouped, MX_GROUP, Matrix, Rvq, VECTOR};

/// Columns widened to floats at a time. It fixes the order of an exact product's sums.
pub(crate) const DEPTH: usize = 1024;

impl Backend {
    /// Writes one row of `matrix` as floats.
    pub fn decode_row(self, matrix: &Matrix, row: usize, out: &mut [f32]) {
        assert!(row < matrix.rows() && out.len() == matrix.cols());
        dispatch!(self, |isa| {
            let room = &mut [0; DEPTH];
            for (run, out) in out.chunks_mut(DEPTH).enumerate() {
                decode(isa, matrix, row, run * DEPTH, room, out);
            }
        });
    }
}

/// Writes up to [`DEPTH`] weights of `row` from column `first` on, which is a multiple of that.
#[inline(always)]
pub(crate) fn decode<S: Simd>(
    s: S,
    matrix: &Matrix,
    row: usize,
    first: usize,
    room: &mut [u8; DEPTH],
    out: &mut [f32],
) {
    let start = row * matrix.cols() + first;
    match &matrix.data {
        Data::F32(values) => out.copy_from_slice(&values[start..][..out.len()]),
        Data::Bf16(values) => {
            for (out, &bytes) in out.iter_mut().zip(&values.as_chunks().0[start..]) {
                *out = f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
            }
        }
        Data::Grouped(m) => grouped(m, row, first, room, out),
        Data::Rvq(m) => match m.books.layout() {
            Some(Layout::Vq2r) => rvq::<S, 2, 2>(s, m, row, first, out),
            Some(Layout::Vq3r) => rvq::<S, 3, 3>(s, m, row, first, out),
            Some(Layout::Vq4p) => rvq::<S, 3, 4>(s, m, row, first, out),
            None => rvq_of_any_depth(m, row, first, out),
        },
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
fn grouped(m: &Grouped, row: usize, first: usize, room: &mut [u8; DEPTH], out: &mut [f32]) {
    let (values, scales) = m.row(row);
    let mut codes = unpack(m.code, values, first, out.len(), room);
    if m.code == Code::Mx {
        let blocks = codes.as_chunks::<MX_GROUP>().0.iter().zip(&scales[first / MX_GROUP..]);
        for (out, (codes, &scale)) in out.as_chunks_mut::<MX_GROUP>().0.iter_mut().zip(blocks) {
            mxfp4(codes, power_of_two(scale), out);
        }
        return;
    }
    let offset = match m.code {
        Code::Q3 => 4,
        Code::Q4 => 8,
        Code::Q8 | Code::Mx => 0,
    };
    let (mut out, mut len) = (out, m.group - first % m.group);
    for &scale in &scales.as_chunks().0[first / m.group..] {
        let (Some(run), scale) = (out.split_off_mut(..len.min(out.len())), widen(scale)) else {
            break;
        };
        let ((whole, rest), (whole_codes, _)) =
            (run.as_chunks_mut::<32>(), codes.as_chunks::<32>());
        for (out, &codes) in whole.iter_mut().zip(whole_codes) {
            for i in 0..32 {
                out[i] = f32::from(codes[i] as i8 - offset) * scale;
            }
        }
        for (out, &code) in rest.iter_mut().zip(&codes[whole.len() * 32..]) {
            *out = f32::from(code as i8 - offset) * scale;
        }
        if out.is_empty() {
            break;
        }
        (codes, len) = (&codes[len..], m.group);
    }
}

/// A byte for each of `len` codes from column `first` on.
#[inline(always)]
fn unpack<'a>(
    code: Code,
    values: &'a [u8],
    first: usize,
    len: usize,
    room: &'a mut [u8; DEPTH],
) -> &'a [u8] {
    match code {
        Code::Q8 => return &values[first..][..len],
        Code::Q4 | Code::Mx => {
            for (pair, &byte) in
                room.as_chunks_mut().0.iter_mut().zip(&values[first / 2..][..len.div_ceil(2)])
            {
                *pair = ((u16::from(byte) | u16::from(byte) << 4) & 0x0f0f).to_le_bytes();
            }
        }
        Code::Q3 => {
            let words = room[..len.next_multiple_of(8)].as_chunks_mut().0.iter_mut();
            for (word, bytes) in words.zip(values[first / 8 * 3..].chunks(3)) {
                let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
                let bits = (bits | bits << 20) & 0x0000_0fff_0000_0fff;
                let bits = (bits | bits << 10) & 0x003f_003f_003f_003f;
                *word = ((bits | bits << 5) & 0x0707_0707_0707_0707).to_le_bytes();
            }
        }
    }
    &room[..len]
}

#[inline(always)]
fn mxfp4(codes: &[u8; MX_GROUP], scale: f32, out: &mut [f32; MX_GROUP]) {
    for i in 0..MX_GROUP {
        let (code, level) = (u32::from(codes[i]), u32::from(codes[i] & 7));
        let magnitude = if level < 2 { level * 0x3f00_0000 } else { (level + 252) << 22 };
        out[i] = f32::from_bits(magnitude | (code & 8) << 28) * scale;
    }
}

#[inline(always)]
fn rvq<S: Simd, const B: usize, const N: usize>(
    s: S,
    m: &Rvq,
    row: usize,
    first: usize,
    out: &mut [f32],
) {
    let (scale, books) = (s.splat(widen(m.scales[row])), &m.books.floats[..N]);
    let codes = m.block(row / BLOCK, first / VECTOR..(first + out.len()) / VECTOR);
    let codes = codes.as_chunks::<B>().0.as_chunks::<BLOCK>().0;
    let ((pairs, last), (out, rest)) = (codes.as_chunks::<2>(), out.as_chunks_mut::<16>());
    for (out, [a, b]) in out.iter_mut().zip(pairs) {
        *out = two_vectors(
            s,
            books,
            [indices::<B, N>(&a[row % BLOCK]), indices(&b[row % BLOCK])],
            scale,
        );
    }
    if let [a] = last {
        let picks = indices::<B, N>(&a[row % BLOCK]);
        rest.copy_from_slice(&two_vectors(s, books, [picks; 2], scale)[..VECTOR]);
    }
}

#[inline(always)]
fn two_vectors<S: Simd, const N: usize>(
    s: S,
    books: &[Aligned<[[f32; VECTOR]; ENTRIES]>],
    picks: [[usize; N]; 2],
    scale: S::V,
) -> [f32; 16] {
    let mut sum = s.splat(0.0);
    for stage in 0..N {
        let entries = s.join(&books[stage].0[picks[0][stage]], &books[stage].0[picks[1][stage]]);
        sum = s.mul_add(entries, scale, sum);
    }
    s.store(sum)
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
