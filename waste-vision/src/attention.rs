//! Attention over all patches of an image, with rotary positions in two dimensions.
//!
//! A tile of queries passes over the keys span by span, and rescales what it has summed whenever a
//! higher score turns up. No more scores exist at a time than those of one tile and one span.

use waste_kernels::{Backend, Engine, Grid, GridMut};

use crate::Config;

const QUERIES: usize = 96;
const SPAN: usize = 128;
/// Keys in a transposed block, in which they lie side by side.
pub(crate) const BLOCK: usize = 64;
/// A row of scores, with room for the top score so far.
const PITCH: usize = SPAN + 16;

pub(crate) fn worker_floats(config: &Config) -> usize {
    QUERIES * (PITCH + 2 * config.head_dim + 2)
}

/// The queries, keys and values of one image in one block.
pub(crate) struct Attention<'a> {
    pub config: &'a Config,
    pub grid: [usize; 2],
    /// By patch, then head. [`attend`](Self::attend) replaces each by its output.
    pub queries: &'a mut [f32],
    /// By head, block of patches, channel and patch. The last block is padded with zeros.
    pub keys: &'a mut [f32],
    /// By head, then patch, padded as the keys are.
    pub values: &'a mut [f32],
    /// For each column or row and each frequency, the sine and the cosine of its angle.
    pub turns: Vec<(f32, f32)>,
}

pub(crate) fn turns(config: &Config, grid: [usize; 2]) -> Vec<(f32, f32)> {
    let d = config.head_dim;
    let angle = |at: usize| {
        let (place, i) = (at / (d / 4), at % (d / 4));
        (place as f32 * 10_000f32.powf(4.0 * i as f32 / d as f32).recip()).sin_cos()
    };
    (0..grid[0].max(grid[1]) * (d / 4)).map(angle).collect()
}

impl Attention<'_> {
    /// Takes the projections of some patches from number `first` on, and may change them.
    pub fn store(&mut self, engine: &mut Engine, first: usize, qkv: &mut [f32]) {
        let (d, all) = (self.config.head_dim, self.config.heads * self.config.head_dim);
        let (turns, across) = (&self.turns, self.grid[0]);
        engine.for_rows(qkv, 3 * all, |row, qkv| {
            let places = [(first + row) % across, (first + row) / across];
            let [columns, rows] = places.map(|place| &turns[place * d / 4..][..d / 4]);
            for head in qkv[..2 * all].chunks_mut(d) {
                for (four, turns) in head.as_chunks_mut().0.iter_mut().zip(columns.iter().zip(rows))
                {
                    let turn =
                        |a, b, (sin, cos): (f32, f32)| [a * cos - b * sin, a * sin + b * cos];
                    let [a, b, c, e] = *four;
                    let ([a, b], [c, e]) = (turn(a, b, *turns.0), turn(c, e, *turns.1));
                    *four = [a, b, c, e];
                }
            }
        });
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

fn attend(backend: Backend, mut tile: GridMut, keys: &[f32], values: Grid, mut room: &mut [f32]) {
    let (count, d) = (tile.rows(), tile.cols());
    let [scores, queries, totals, tops, sums] =
        [PITCH, d, d, 1, 1].map(|len| room.split_off_mut(..count * len).expect("`worker_floats`"));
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
            // Among the scores, the old top turns into the factor for all that came before.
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
            let (mut out, room) = (queries.clone(), &mut vec![0.0; count * (PITCH + 2 * d + 2)]);
            attend(backend, GridMut::new(&mut out, d), &keys, Grid::new(&values, d), room);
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
