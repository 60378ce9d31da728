//! The products of residual vector quantized (RVQ) matrices.

use super::operand::OperandKind;
use super::{Form, Method, Tile, Tokens};
use crate::backends::Backend;
use crate::backends::isa::{Isa, Simd};
use crate::formats::codebooks::{Aligned, ENTRIES, Layout, indices};
use crate::formats::{BLOCK, Rvq, VECTOR};
use crate::math::widen;
use crate::memory::GridMut;

/// Chooses the form of the input. Only the index layouts of [`Layout`] have fast kernels.
pub(super) fn form<'a>(backend: Backend, method: Method, m: &Rvq<'a>, cols: usize) -> Form<'a> {
    match (method, m.books.layout()) {
        (_, None) => Form::of_kind(OperandKind::Floats, cols),
        (Method::Tile, _) => Form::of_kind(OperandKind::Groups, cols),
        _ if backend.has_tables() => Form::table(m.books, cols),
        _ => Form::of_kind(OperandKind::Direct, cols),
    }
}

/// Multiplies one token at a time, through its lookup table or straight from the codebooks.
#[inline(always)]
pub(super) fn vector_product<I: Isa>(
    isa: I,
    m: &Rvq,
    x: Tokens,
    out: &mut GridMut,
    tile: &mut Tile,
) {
    const HEIGHT: usize = 64 * BLOCK;
    for top in (0..m.rows()).step_by(HEIGHT) {
        let rows = top..m.rows().min(top + HEIGHT);
        let part = m.slice_rows(rows.clone());
        let sums = &mut tile.0.as_chunks_mut().0[..rows.len().div_ceil(BLOCK)];
        for token in 0..out.rows() {
            sums.as_flattened_mut().fill(0.0);
            if let (OperandKind::Table(lines), _) = x.shape() {
                for segment in x.segments(token, lines) {
                    isa.table_product(&part, &segment, sums);
                }
            } else {
                isa.direct_product(&part, x.get(token, m.vectors), sums);
            }
            let scaled = sums.as_flattened().iter().zip(part.scales);
            for (out, (sum, &scale)) in out.row(token)[rows.clone()].iter_mut().zip(scaled) {
                *out = sum * widen(scale);
            }
        }
    }
}

/// Writes the weights of `row` as floats, from column `first` on.
#[inline(always)]
pub(super) fn decode<S: Simd>(s: S, m: &Rvq, row: usize, first: usize, out: &mut [f32]) {
    match m.books.layout() {
        Some(Layout::Vq2r) => decode_layout::<S, 2, 2>(s, m, row, first, out),
        Some(Layout::Vq3r) => decode_layout::<S, 3, 3>(s, m, row, first, out),
        Some(Layout::Vq4p) => decode_layout::<S, 3, 4>(s, m, row, first, out),
        None => decode_any_stages(m, row, first, out),
    }
}

/// Decodes a layout in which `B` bytes hold the indices of `N` stages.
#[inline(always)]
fn decode_layout<S: Simd, const B: usize, const N: usize>(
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
fn decode_any_stages(m: &Rvq, row: usize, first: usize, out: &mut [f32]) {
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
