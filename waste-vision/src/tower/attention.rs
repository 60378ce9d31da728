//! Attention over all patches of an image, with rotary positions in two dimensions.
//!
//! A tile of queries passes over the keys span by span, and rescales what it has summed whenever a
//! higher score turns up. No more scores exist at a time than those of one tile and one span.

use waste_kernels::{Backend, Engine, Grid, GridMut};

use super::rope::Rope;
use crate::Config;

const QUERIES: usize = 96;
const SPAN: usize = 128;
/// Keys are stored in transposed blocks of this many, so that consecutive patches fill the vector
/// lanes.
pub(crate) const BLOCK: usize = 64;
/// The floats from one row of scores to the next, which leaves a place for the top score so far.
const PITCH: usize = SPAN + 16;

pub(crate) fn worker_floats(config: &Config) -> usize {
    QUERIES * (PITCH + 2 * config.head_dim + 2)
}

/// The queries, keys and values of one image in one block.
pub(crate) struct Attention<'a> {
    pub config: &'a Config,
    pub grid: [usize; 2],
    /// The queries, by patch and then head. [`attend`](Self::attend) replaces each by its output.
    pub queries: &'a mut [f32],
    /// The keys, by head, block of patches, channel and patch. The last block is padded with zeros.
    pub keys: &'a mut [f32],
    /// The values, by head and then patch. They are padded as the keys are.
    pub values: &'a mut [f32],
    pub rope: Rope,
}

impl Attention<'_> {
    /// Stores the queries, keys and values of some patches, from patch `first` on. It rotates the
    /// queries and keys in `qkv` in place.
    pub fn store(&mut self, engine: &mut Engine, first: usize, qkv: &mut [f32]) {
        let (d, all) = (self.config.head_dim, self.config.heads * self.config.head_dim);
        let rope = &self.rope;
        engine.for_rows(qkv, 3 * all, |row, qkv| rope.rotate(first + row, &mut qkv[..2 * all]));
        for (queries, qkv) in self.queries[first * all..].chunks_mut(all).zip(qkv.chunks(3 * all)) {
            queries.copy_from_slice(&qkv[..all]);
        }
        let (plane, qkv) = (self.keys.len() / self.config.heads, &*qkv);
        let heads = self.keys.chunks_mut(plane).zip(self.values.chunks_mut(plane)).enumerate();
        engine.for_each(heads, |_, (head, (keys, values))| {
            for (patch, qkv) in (first..).zip(qkv.chunks(3 * all)) {
                let column =
                    keys[patch / BLOCK * BLOCK * d + patch % BLOCK..].iter_mut().step_by(BLOCK);
                column.zip(&qkv[all + head * d..][..d]).for_each(|(slot, key)| *slot = *key);
                values[patch * d..][..d].copy_from_slice(&qkv[2 * all + head * d..][..d]);
            }
        });
    }

    pub fn attend(&mut self, engine: &mut Engine) {
        let (backend, d) = (engine.backend(), self.config.head_dim);
        let (patches, plane) = (self.grid[0] * self.grid[1], self.keys.len() / self.config.heads);
        let (keys, values) = (&*self.keys, &*self.values);
        let heads = GridMut::new(self.queries, self.config.heads * d).split_cols(d).enumerate();
        let tiles = heads
            .flat_map(|(head, (_, all))| all.split_rows(QUERIES).map(move |tile| (head, tile.1)));
        engine.for_each(tiles, |worker, (head, tile)| {
            let values = Grid::new(&values[head * plane..][..patches * d], d);
            attend(backend, tile, &keys[head * plane..][..plane], values, &mut worker.floats);
        });
    }
}

fn attend(
    backend: Backend,
    mut tile: GridMut,
    keys: &[f32],
    values: Grid,
    mut scratch: &mut [f32],
) {
    let (count, d) = (tile.rows(), tile.cols());
    let [scores, queries, totals, tops, sums] = [PITCH, d, d, 1, 1]
        .map(|len| scratch.split_off_mut(..count * len).expect("`worker_floats`"));
    queries.chunks_mut(d).enumerate().for_each(|(row, query)| query.copy_from_slice(tile.row(row)));
    backend.scale(queries, (d as f32).sqrt().recip());
    totals.fill(0.0);
    tops.fill(f32::NEG_INFINITY);
    sums.fill(0.0);

    for start in (0..values.rows()).step_by(SPAN) {
        let len = SPAN.min(values.rows() - start);
        scores.fill(0.0);
        for column in (0..len).step_by(BLOCK) {
            let block = Grid::new(&keys[(start + column) * d..][..BLOCK * d], BLOCK);
            let scores = GridMut::new(scores, PITCH).slice_cols(column..column + BLOCK);
            backend.add_product(Grid::new(queries, d), block, scores);
        }
        let rows = scores.chunks_mut(PITCH).zip(totals.chunks_mut(d));
        for ((row, total), (top, sum)) in rows.zip(tops.iter_mut().zip(&mut *sums)) {
            // The old top score is appended to the row. Its exponential is then the factor by which
            // all earlier spans must be rescaled.
            row[len] = *top;
            let (new_top, with_factor) = backend.exponentials(&mut row[..=len]);
            if new_top != *top {
                backend.scale(total, row[len]);
            }
            (*top, *sum) = (new_top, *sum * row[len] + (with_factor - row[len]));
        }
        let weights = Grid::new(scores, PITCH).slice_cols(0..len);
        backend.add_product(
            weights,
            values.slice_rows(start..start + len),
            GridMut::new(totals, d),
        );
    }
    for (row, (total, sum)) in totals.chunks_mut(d).zip(sums).enumerate() {
        backend.scale(total, sum.recip());
        tile.row(row).copy_from_slice(total);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_add_up_to_one_softmax_over_all_keys() {
        let (d, count, patches) = (8, 5, 2 * SPAN + 9);
        let value = |i: usize| 3.0 * (i as f32 * 0.37).sin();
        let key = |patch: usize, channel| value(7 * patch + 3 * channel) * patch as f32 / 100.0;
        let place = |i: usize| key(i / (BLOCK * d) * BLOCK + i % BLOCK, i / BLOCK % d);
        let keys: Vec<_> = (0..patches.next_multiple_of(BLOCK) * d).map(place).collect();
        let values: Vec<_> = (0..patches * d).map(|i| value(i * i % 101)).collect();
        let queries: Vec<_> = (0..count * d).map(|i| value(11 * i)).collect();
        for backend in Backend::available() {
            let (mut out, scratch) = (queries.clone(), &mut vec![0.0; count * (PITCH + 2 * d + 2)]);
            attend(backend, GridMut::new(&mut out, d), &keys, Grid::new(&values, d), scratch);
            for (query, out) in queries.chunks(d).zip(out.chunks(d)) {
                let score = |p| (0..d).map(|c| f64::from(query[c] * key(p, c))).sum::<f64>();
                let weights: Vec<_> =
                    (0..patches).map(|p| (score(p) / (d as f64).sqrt()).exp()).collect();
                for (channel, &found) in out.iter().enumerate() {
                    let terms = weights
                        .iter()
                        .zip(values.chunks(d))
                        .map(|(w, v)| w * f64::from(v[channel]));
                    let expected = terms.sum::<f64>() / weights.iter().sum::<f64>();
                    assert!((f64::from(found) - expected).abs() < 2e-5, "{}", backend.name());
                }
            }
        }
    }
}
