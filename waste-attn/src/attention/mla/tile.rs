//! One span of attention for many queries that share their keys, as the heads of MLA do.
//!
//! The queries lie side by side in vector lanes, so the softmax needs no reduction across lanes,
//! and the keys can serve as values without a second, transposed copy.

use waste_kernels::{Backend, Grid, GridMut, math::exp};

use crate::attention::span::{self, SPAN, partial_floats};

/// How many queries fill one vector.
pub(crate) const LANES: usize = 16;
/// The most queries in a tile.
pub(crate) const QUERIES: usize = 64;
/// How many keys' values are added at a time, so that a strip of them stays in the nearest cache.
const DEPTH: usize = 96;

/// The scratch floats that a tile needs for keys of `width`.
pub(crate) fn scratch_floats(width: usize) -> usize {
    QUERIES * (width + SPAN)
}

/// Some queries, and one span of the keys and values that they attend to.
pub(crate) struct Tile<'a> {
    pub queries: Grid<'a>,
    pub keys: Grid<'a>,
    pub values: Grid<'a>,
    pub scale: f32,
}

impl Tile<'_> {
    /// Writes each query's partial to `out`. `visible` is the causal mask: it gives, for a query,
    /// how many of the keys it may attend to.
    pub fn attend(
        &self,
        backend: Backend,
        visible: impl Fn(usize) -> usize,
        scratch: &mut [f32],
        out: &mut [f32],
    ) {
        let (count, width, len) = (self.queries.rows(), self.keys.cols(), self.keys.rows());
        let (lanes, size) = (count.next_multiple_of(LANES), partial_floats(self.values.cols()));
        let (transposed, scores) = scratch[..lanes * (width + len)].split_at_mut(lanes * width);
        self.transpose(transposed, lanes);
        scores.fill(0.0);
        backend.add_product(self.keys, Grid::new(transposed, lanes), GridMut::new(scores, lanes));
        for lane in 0..count {
            let later = scores.chunks_mut(lanes).skip(visible(lane));
            later.for_each(|scores| scores[lane] = f32::NEG_INFINITY);
        }

        for (run, partials) in out.chunks_mut(LANES * size).enumerate() {
            let scores = scores[run * LANES..].as_chunks_mut().0;
            let [tops, sums] = backend.vectorize(
                #[inline(always)]
                || softmax_weights(scores, lanes / LANES),
            );
            for (lane, partial) in partials.chunks_mut(size).enumerate() {
                span::start(partial, tops[lane], sums[lane]);
            }
        }
        for first in (0..len).step_by(DEPTH) {
            let keys = first..len.min(first + DEPTH);
            backend.add_transposed_product(
                Grid::new(scores, lanes).slice_rows(keys.clone()).slice_cols(0..count),
                self.values.slice_rows(keys),
                GridMut::new(out, size).slice_cols(0..self.values.cols()),
            );
        }
    }

    /// Writes the scaled queries by channel, then lane.
    fn transpose(&self, out: &mut [f32], lanes: usize) {
        for (run, out) in out.chunks_mut(LANES * lanes).enumerate() {
            for lane in 0..lanes {
                // Spare lanes repeat the last query, and nothing reads their results.
                let query = &self.queries.row(lane.min(self.queries.rows() - 1))[run * LANES..];
                for (out, value) in out.chunks_exact_mut(lanes).zip(query) {
                    out[lane] = value * self.scale;
                }
            }
        }
    }
}

/// Turns every `step`th vector of scores into weights. Returns each lane's top score and sum.
#[inline(always)]
fn softmax_weights(scores: &mut [[f32; LANES]], step: usize) -> [[f32; LANES]; 2] {
    let (mut tops, mut sums) = ([f32::MIN; LANES], [0.0; LANES]);
    for scores in scores.iter().step_by(step) {
        for lane in 0..LANES {
            tops[lane] = if scores[lane] > tops[lane] { scores[lane] } else { tops[lane] };
        }
    }
    for scores in scores.iter_mut().step_by(step) {
        for lane in 0..LANES {
            scores[lane] = exp(scores[lane] - tops[lane]);
            sums[lane] += scores[lane];
        }
    }
    [tops, sums]
}
