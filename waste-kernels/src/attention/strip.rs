//! The products and the softmax of one block, for a few vectors of queries.

use std::hint::black_box;
use std::ops::Range;

use bytemuck::Zeroable;

use super::block::Block;
use super::{KEYS, Softmax, hull, overlap};
use crate::backends::pairs::{Pairs, TOP_WEIGHT};
use crate::memory::LINE;

/// The scores and then the weights of a block's keys, for `N` vectors of queries.
pub(super) struct Strip<S: Pairs, const N: usize> {
    s: S,
    scores: [[S::V; N]; KEYS],
    /// A line for each pair of keys.
    weights: [[S::Line; N]; KEYS / 2],
}

impl<S: Pairs, const N: usize> Strip<S, N> {
    #[inline(always)]
    pub fn new(s: S) -> Self {
        Self { s, scores: [[s.splat(0.0); N]; KEYS], weights: Zeroable::zeroed() }
    }

    /// Adds the block to the queries' softmaxes and totals. `queries` and `totals` have an equal part
    /// for each vector.
    #[inline(always)]
    pub fn attend<const M: usize>(
        &mut self,
        block: &Block<S, M>,
        queries: &[[S::Line; LINE]],
        softmaxes: &mut [Softmax; N],
        totals: &mut [[f32; LINE]],
    ) {
        let (mut any, mut all) = (softmaxes[0].seen_by_any, softmaxes[0].seen_by_all);
        for softmax in &softmaxes[1..] {
            (any, all) = (hull(any, softmax.seen_by_any), overlap(all, softmax.seen_by_all));
        }
        let within = |position: u32| (position as usize).saturating_sub(block.start).min(KEYS);
        let (seen_by_any, seen_by_all) =
            (within(any[0])..within(any[1]), within(all[0])..within(all[1]));
        if seen_by_any.is_empty() {
            return;
        }
        let groups = seen_by_any.start / M..seen_by_any.end.div_ceil(M);
        let (keys, pairs) =
            (groups.start * M..groups.end * M, groups.start * M / 2..groups.end * M / 2);

        let mut tops = self.score(block, groups, queries, softmaxes);
        if seen_by_all != keys {
            tops = self.mask(block.start, keys, softmaxes);
        }
        let sums = self.weigh(block, pairs.clone(), tops);
        let mut shares = tops;
        for (n, totals) in totals.chunks_mut(totals.len() / N).enumerate().take(N) {
            shares[n] = merge(self.s, tops[n], sums[n], &mut softmaxes[n], totals);
        }
        self.add_values(block, pairs, shares, totals);
    }

    /// Scores some groups of keys, and returns each query's top score.
    #[inline(always)]
    fn score<const M: usize>(
        &mut self,
        block: &Block<S, M>,
        groups: Range<usize>,
        queries: &[[S::Line; LINE]],
        softmaxes: &[Softmax; N],
    ) -> [S::V; N] {
        let (s, chunks) = (self.s, block.shape.key_chunks());
        let mut tops = [s.splat(f32::MIN); N];
        for group in groups {
            let mut sums = [[S::Sums::zeroed(); N]; M];
            for (chunk, keys) in block.keys[group * chunks..][..chunks].iter().enumerate() {
                let mut lines = [&queries[chunk]; N];
                for n in 1..N {
                    lines[n] = &queries[n * chunks + chunk];
                }
                for pair in 0..LINE {
                    for m in 0..M {
                        for n in 0..N {
                            sums[m][n] = s.add_dots(sums[m][n], lines[n][pair], &keys[m], pair);
                        }
                    }
                }
            }
            let scores = &mut self.scores.as_chunks_mut::<M>().0[group];
            let steps = &block.steps.as_chunks::<M>().0[group];
            let exponents = &block.exponents.as_chunks::<M>().0[group];
            for m in 0..M {
                for n in 0..N {
                    let dots = s.mul(s.floats(sums[m][n]), s.splat(steps[m]));
                    scores[m][n] =
                        s.mul_add(dots, s.load(&softmaxes[n].scale), s.splat(exponents[m]));
                    tops[n] = s.max(tops[n], scores[m][n]);
                }
            }
        }
        tops
    }

    /// Hides the keys that a query does not see, and returns its top score among the others.
    #[inline(always)]
    fn mask(&mut self, start: usize, keys: Range<usize>, softmaxes: &[Softmax; N]) -> [S::V; N] {
        let s = self.s;
        let mut tops = [s.splat(f32::MIN); N];
        for key in keys {
            let position = (start + key) as u32;
            for (n, Softmax { start, end, .. }) in softmaxes.iter().enumerate() {
                let mut scores = s.store(self.scores[key][n]);
                for i in 0..LINE {
                    let is_seen = position.wrapping_sub(start[i]) < end[i].wrapping_sub(start[i]);
                    scores[i] = if is_seen { scores[i] } else { f32::NEG_INFINITY };
                }
                self.scores[key][n] = s.load(&scores);
                tops[n] = s.max(tops[n], self.scores[key][n]);
            }
        }
        tops
    }

    /// Turns the scores of some pairs of keys into weights. Returns their sums, without the values'
    /// powers of two.
    #[inline(always)]
    fn weigh<const M: usize>(
        &mut self,
        block: &Block<S, M>,
        pairs: Range<usize>,
        tops: [S::V; N],
    ) -> [S::V; N] {
        let (s, mut offsets) = (self.s, tops);
        for n in 0..N {
            offsets[n] = s.mul(tops[n], s.splat(-1.0));
        }
        let mut sums = [s.splat(0.0); N];
        let scores = self.scores.as_chunks::<2>().0[pairs.clone()].iter();
        let inverses = &block.inverses.as_chunks::<2>().0[pairs.clone()];
        for ((scores, inverses), weights) in scores.zip(inverses).zip(&mut self.weights[pairs]) {
            for n in 0..N {
                let even = s.weight(s.add(scores[0][n], offsets[n]));
                let odd = s.weight(s.add(scores[1][n], offsets[n]));
                sums[n] = s.mul_add(even, s.splat(inverses[0]), sums[n]);
                sums[n] = s.mul_add(odd, s.splat(inverses[1]), sums[n]);
                weights[n] = s.pair(even, odd);
            }
        }
        sums
    }

    /// Adds the weighted values of some pairs of keys, times `shares`, to the totals.
    #[inline(always)]
    fn add_values<const M: usize>(
        &self,
        block: &Block<S, M>,
        pairs: Range<usize>,
        shares: [S::V; N],
        totals: &mut [[f32; LINE]],
    ) {
        let (s, weights) = (self.s, &self.weights[pairs.clone()]);
        let (totals, parts) =
            (totals.as_chunks_mut::<M>().0, block.shape.value_chunks() * LINE / M);
        for part in 0..block.shape.value_width.div_ceil(M) {
            let (values, first) = (&block.values[part * M / LINE][pairs.clone()], part * M % LINE);
            let mut sums = [[S::Sums::zeroed(); N]; M];
            for (weights, values) in weights.iter().zip(values) {
                for m in 0..M {
                    for n in 0..N {
                        sums[m][n] = s.add_dots(sums[m][n], weights[n], values, first + m);
                    }
                }
            }
            for n in 0..N {
                let totals = &mut totals[n * parts + part];
                for m in 0..M {
                    let total = s.mul_add(s.floats(sums[m][n]), shares[n], s.load(&totals[m]));
                    totals[m] = s.store(total);
                }
            }
        }
    }
}

/// Adds a block's top score and sum to a running softmax, and scales its totals to the new top.
/// Returns the factor that does so for the block's weights.
#[inline(always)]
fn merge<S: Pairs>(
    s: S,
    top: S::V,
    sum: S::V,
    softmax: &mut Softmax,
    totals: &mut [[f32; LINE]],
) -> S::V {
    let old_top = s.load(&softmax.top);
    let new_top = s.max(old_top, top);
    let (offset, unit) = (s.mul(new_top, s.splat(-1.0)), s.splat(TOP_WEIGHT.recip()));
    let old_share = s.mul(s.weight(s.add(old_top, offset)), unit);
    let share = s.mul(s.weight(s.add(top, offset)), unit);
    // In a long context, few blocks raise the top. Where it stays, the old share is exactly 1.
    if s.store(new_top) != softmax.top {
        for total in totals {
            *total = s.store(s.mul(s.load(total), old_share));
        }
    }
    softmax.top = s.store(new_top);
    softmax.sum = s.store(s.mul_add(sum, share, s.mul(s.load(&softmax.sum), old_share)));
    share
}

/// Runs the multiply-adds of the products as fast as this back end can, to measure their peak rate.
/// Returns how many it did in `rounds` steps, or zero if they are not of 16-bit integers.
#[inline(always)]
pub(crate) fn peak_int16_loop<S: Pairs>(s: S, rounds: usize) -> usize {
    s.specialize(
        #[inline(always)]
        |s| match (S::IS_INT16, S::WIDE) {
            (false, _) => 0,
            (true, true) => dot_chains::<S, 12>(s, rounds),
            (true, false) => dot_chains::<S, 6>(s, rounds),
        },
    )
}

#[inline(always)]
fn dot_chains<S: Pairs, const N: usize>(s: S, rounds: usize) -> usize {
    let (lines, mut sums) = black_box(([S::Line::zeroed(); 4], [S::Sums::zeroed(); N]));
    for round in 0..rounds {
        // Constant factors could be multiplied once, outside the loop.
        let line = &lines[round % 4];
        for sum in &mut sums {
            *sum = s.add_dots(*sum, *line, line, 0);
        }
    }
    black_box(sums);
    rounds * N * 2 * LINE
}
