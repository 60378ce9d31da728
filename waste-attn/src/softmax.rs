//! Causal softmax attention for a tile of queries that share their keys.
//!
//! Queries lie side by side in vector lanes, so the softmax needs no reduction across lanes and no
//! query affects another. Keys pass in blocks under a running maximum, so memory does not grow
//! with the context.

use waste_kernels::math::exp;
use waste_kernels::{Backend, Grid, GridMut};

/// Queries in one vector.
pub(crate) const LANES: usize = 16;
/// The number of queries that fills the registers.
pub(crate) const QUERIES: usize = 64;
/// Keys in a block. Blocks start at multiples of it, wherever a batch starts.
const KEYS: usize = 48;

pub(crate) struct Tile<'a> {
    backend: Backend,
    count: usize,
    lanes: usize,
    /// By channel, then lane.
    queries: &'a mut [f32],
    /// By key of the block, then lane.
    scores: &'a mut [f32],
    /// By query, then channel.
    outputs: &'a mut [f32],
    /// For each lane: the last position it sees, its largest score, and its sum of weights.
    positions: &'a mut [f32],
    tops: &'a mut [f32],
    sums: &'a mut [f32],
}

impl<'a> Tile<'a> {
    /// The room that `count` queries need.
    pub fn floats(count: usize, key_dim: usize, value_dim: usize) -> usize {
        count.next_multiple_of(LANES) * (key_dim + KEYS + value_dim + 3)
    }

    pub fn new(
        backend: Backend,
        room: &'a mut [f32],
        count: usize,
        [key_dim, value_dim]: [usize; 2],
    ) -> Self {
        let lanes = count.next_multiple_of(LANES);
        let mut room = &mut room[..Self::floats(count, key_dim, value_dim)];
        room.fill(0.0);
        let [queries, scores, positions, tops, sums] = [key_dim, KEYS, 1, 1, 1]
            .map(|rows| room.split_off_mut(..rows * lanes).expect("counted by `floats`"));
        tops.fill(f32::MIN);
        let outputs = &mut room[..count * value_dim];
        Self { backend, count, lanes, queries, scores, outputs, positions, tops, sums }
    }

    /// Sets one query, which sees the keys up to and including `position`.
    pub fn set(&mut self, lane: usize, query: &[f32], scale: f32, position: usize) {
        for (slot, value) in self.queries[lane..].iter_mut().step_by(self.lanes).zip(query) {
            *slot = value * scale;
        }
        self.positions[lane] = position as f32;
    }

    /// Returns each query's weighted mean of the values.
    pub fn attend(mut self, keys: Grid, values: Grid) -> impl Iterator<Item = &'a [f32]> + use<'a> {
        let (backend, lanes, value_dim) = (self.backend, self.lanes, values.cols());
        let end = self.positions.iter().fold(0.0, |end: f32, &p| end.max(p)) as usize + 1;
        for first in (0..end).step_by(KEYS) {
            let block = first..end.min(first + KEYS);
            let size = block.len() * lanes;
            self.scores[..size].fill(0.0);
            let scores = GridMut::new(&mut self.scores[..size], lanes);
            backend.add_product(
                keys.slice_rows(block.clone()),
                Grid::new(self.queries, lanes),
                scores,
            );
            for run in 0..lanes / LANES {
                backend.vectorize(
                    #[inline(always)]
                    || self.weigh(run, first, size, value_dim),
                );
            }
            let weights = Grid::new(&self.scores[..size], lanes).slice_cols(0..self.count);
            let outputs = GridMut::new(self.outputs, value_dim);
            backend.add_transposed_product(weights, values.slice_rows(block), outputs);
        }
        self.outputs.chunks_mut(value_dim).zip(&*self.sums).map(move |(output, sum)| {
            backend.scale(output, sum.recip());
            &*output
        })
    }

    /// Turns one run of lanes' scores into weights, and rescales what earlier blocks left.
    #[inline(always)]
    fn weigh(&mut self, run: usize, first: usize, size: usize, value_dim: usize) {
        let runs = self.lanes / LANES;
        let scores = &mut self.scores[run * LANES..size].as_chunks_mut::<LANES>().0;
        let positions: [f32; LANES] = self.positions.as_chunks().0[run];
        let old: [f32; LANES] = self.tops.as_chunks().0[run];
        let mut tops = old;
        for (key, scores) in scores.iter_mut().step_by(runs).enumerate() {
            hide_and_raise(scores, (first + key) as f32, &positions, &mut tops);
        }
        let mut shrink = old;
        let mut sums: [f32; LANES] = self.sums.as_chunks().0[run];
        for lane in 0..LANES {
            shrink[lane] = exp(old[lane] - tops[lane]);
            sums[lane] *= shrink[lane];
        }
        for scores in scores.iter_mut().step_by(runs) {
            for lane in 0..LANES {
                scores[lane] = exp(scores[lane] - tops[lane]);
                sums[lane] += scores[lane];
            }
        }
        self.tops.as_chunks_mut().0[run] = tops;
        self.sums.as_chunks_mut().0[run] = sums;
        for (output, shrink) in self.outputs.chunks_mut(value_dim).skip(run * LANES).zip(shrink) {
            if shrink != 1.0 {
                for value in output {
                    *value *= shrink;
                }
            }
        }
    }
}

/// Hides a key from the lanes that come before it, and raises the others' largest scores.
#[inline(always)]
fn hide_and_raise(
    scores: &mut [f32; LANES],
    key: f32,
    positions: &[f32; LANES],
    tops: &mut [f32; LANES],
) {
    for lane in 0..LANES {
        scores[lane] = if key > positions[lane] { f32::NEG_INFINITY } else { scores[lane] };
        tops[lane] = if scores[lane] > tops[lane] { scores[lane] } else { tops[lane] };
    }
}
