//! The exact product, which widens weights of any format to floats and rounds nothing to integers.

use super::{Tile, Tokens, by_format};
use crate::backends::isa::{Isa, Simd};
use crate::formats::{BLOCK, Matrix};
use crate::memory::GridMut;

/// How many columns are widened at a time. Changing it changes the order of the sums.
pub(super) const DEPTH: usize = 1024;
/// The floats from one widened row to the next. It is an odd number of cache lines, so that the
/// rows do not evict each other from the cache.
pub(super) const PITCH: usize = DEPTH + 16;

#[inline(always)]
pub(super) fn product<S: Isa>(s: S, m: &Matrix, x: Tokens, out: &mut GridMut, tile: &mut Tile) {
    if out.rows() < 4 && by_format::float_product(s, m, x, out) {
        return;
    }
    // For few tokens, a tile of few rows stays in the nearest cache. For many, a tile of more rows
    // means fewer passes over the tokens.
    let (height, scratch) = (if out.rows() < 4 { 4 } else { BLOCK }, &mut [0; DEPTH]);
    for top in (0..m.rows()).step_by(height) {
        let rows = height.min(m.rows() - top);
        let mut out = out.reborrow().slice_cols(top..top + rows);
        for first in (0..m.stored_cols()).step_by(DEPTH) {
            let depth = DEPTH.min(m.stored_cols() - first);
            for (row, floats) in tile.0.chunks_mut(PITCH).take(rows).enumerate() {
                by_format::decode(s, m, top + row, first, scratch, &mut floats[..depth]);
                floats[depth..depth.next_multiple_of(16)].fill(0.0);
            }
            let span = Span { weights: &tile.0, x, first, vectors: depth.div_ceil(16) };
            let mut token = 0;
            while S::WIDE && token + 4 <= out.rows() {
                span.add::<S, 4, 4>(s, token, &mut out);
                token += 4;
            }
            while !S::WIDE && token + 4 <= out.rows() {
                span.add::<S, 1, 4>(s, token, &mut out);
                token += 4;
            }
            for token in token..out.rows() {
                span.add::<S, 4, 1>(s, token, &mut out);
            }
        }
    }
}

/// A run of columns of widened weights, and the tokens that they multiply.
struct Span<'a> {
    weights: &'a [f32],
    x: Tokens<'a>,
    first: usize,
    vectors: usize,
}

impl Span<'_> {
    /// Adds the span's share for `T` tokens to `out`, `R` rows at a time.
    #[inline(always)]
    fn add<S: Simd, const R: usize, const T: usize>(&self, s: S, token: usize, out: &mut GridMut) {
        let mut tokens: [&[[f32; 16]]; T] = [&[]; T];
        for t in 0..T {
            tokens[t] = &self.x.floats(token + t)[self.first..].as_chunks().0[..self.vectors];
        }
        let height = out.cols();
        for top in (0..height).step_by(R) {
            let mut rows: [&[[f32; 16]]; R] = [&[]; R];
            for r in 0..R {
                let start = (top + r).min(height - 1) * PITCH;
                rows[r] = &self.weights[start..].as_chunks().0[..self.vectors];
            }
            for (t, sums) in dots(s, rows, tokens).into_iter().enumerate() {
                for (out, sum) in out.row(token + t)[top..].iter_mut().zip(sums) {
                    *out = if self.first == 0 { sum } else { *out + sum };
                }
            }
        }
    }
}

/// The dot product of each of `R` rows with each of `T` tokens, all of one length.
#[inline(always)]
fn dots<S: Simd, const R: usize, const T: usize>(
    s: S,
    rows: [&[[f32; 16]]; R],
    tokens: [&[[f32; 16]]; T],
) -> [[f32; R]; T] {
    let len = rows[0].len();
    assert!(rows.iter().chain(&tokens).all(|vectors| vectors.len() == len));
    let mut sums = [[s.splat(0.0); R]; T];
    for i in 0..len {
        let mut weights = [s.splat(0.0); R];
        for r in 0..R {
            // SAFETY: every slice has `len` elements.
            weights[r] = s.load(unsafe { rows[r].get_unchecked(i) });
        }
        for t in 0..T {
            // SAFETY: every slice has `len` elements.
            let x = s.load(unsafe { tokens[t].get_unchecked(i) });
            for r in 0..R {
                sums[t][r] = s.mul_add(weights[r], x, sums[t][r]);
            }
        }
    }
    let mut out = [[0.0; R]; T];
    for t in 0..T {
        for r in 0..R {
            out[t][r] = s.sum(sums[t][r]);
        }
    }
    out
}
