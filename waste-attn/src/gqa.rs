//! Grouped-query attention with rotary positions.

use waste_kernels::{Backend, Engine, Grid, GridMut};

use crate::history::{BLOCK, History};
use crate::span::{self, SPAN, partial_floats};

/// Queries that pass over the keys together.
const QUERIES: usize = 24;
/// A row of scores. The odd cache line keeps rows from evicting each other.
const PITCH: usize = SPAN + 16;
/// Tokens that one thread rotates at a time.
const ROTATED: usize = 16;

/// Grouped-query attention. Channel `i` of a head rotates with channel `i + head_dim / 2`.
///
/// Few queries share a key head, so it is the keys that lie side by side in vector lanes.
#[derive(Clone, Debug)]
pub struct Gqa {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    frequencies: Vec<f32>,
    scale: f32,
}

impl Gqa {
    /// `theta` is the base of the rotary frequencies, and `scale` the factor of every score.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize, theta: f32, scale: f32) -> Self {
        assert!(heads.is_multiple_of(kv_heads) && head_dim.is_multiple_of(2));
        let frequency = |i| theta.powf(2.0 * i as f32 / head_dim as f32).recip();
        Self {
            heads,
            kv_heads,
            head_dim,
            frequencies: (0..head_dim / 2).map(frequency).collect(),
            scale,
        }
    }

    /// An empty history with room for `context` positions, unless the system refuses the memory.
    pub fn history(&self, context: usize) -> Option<History> {
        History::new(2 * self.kv_heads, self.kv_heads, self.head_dim, context)
    }

    /// The floats that the history holds for each position.
    pub fn position_floats(&self) -> usize {
        2 * self.kv_heads * self.head_dim
    }

    /// The floats that each worker of the engine needs.
    pub fn worker_floats(&self) -> usize {
        let each = PITCH + 2 * partial_floats(self.head_dim) + self.head_dim;
        QUERIES.max(self.heads / self.kv_heads) * each
    }

    /// Adds the tokens to `history`, and replaces each query head in `q` by its output.
    /// `k` is rotated in place.
    pub fn forward(
        &self,
        engine: &mut Engine,
        history: &mut History,
        q: &mut [f32],
        k: &mut [f32],
        v: &[f32],
    ) {
        let (d, group, past) = (self.head_dim, self.heads / self.kv_heads, history.positions());
        let (width, kv_width) = (self.heads * d, self.kv_heads * d);
        let runs = q.chunks_mut(ROTATED * width).zip(k.chunks_mut(ROTATED * kv_width));
        engine.for_each(runs.zip((past..).step_by(ROTATED)), |_, ((q, k), first)| {
            for ((q, k), position) in q.chunks_mut(width).zip(k.chunks_mut(kv_width)).zip(first..) {
                self.rotate(position, q, k);
            }
        });

        let plane = history.plane_floats();
        let (keys, values) = history.grow(q.len() / width).split_at_mut(self.kv_heads * plane);
        let heads = keys.chunks_mut(plane).zip(values.chunks_mut(plane)).enumerate();
        engine.for_each(heads, |_, (head, (keys, values))| {
            for ((k, v), position) in k.chunks(kv_width).zip(v.chunks(kv_width)).zip(past..) {
                let column = &mut keys[position / BLOCK * BLOCK * d + position % BLOCK..];
                for (slot, &key) in column.iter_mut().step_by(BLOCK).zip(&k[head * d..][..d]) {
                    *slot = key;
                }
                values[position * d..][..d].copy_from_slice(&v[head * d..][..d]);
            }
        });

        let (backend, history) = (engine.backend(), &*history);
        let tiles = GridMut::new(q, width).split_cols(group * d).enumerate().flat_map(|head| {
            let (head, (_, grid)) = head;
            grid.split_rows((QUERIES / group).max(1)).map(move |(first, q)| (head, past + first, q))
        });
        engine.for_each(tiles, |worker, (head, first, q)| {
            self.attend(backend, history, head, first, q, &mut worker.floats);
        });
    }

    /// Replaces one key head's queries, from position `first` on, by their outputs.
    fn attend(
        &self,
        backend: Backend,
        history: &History,
        head: usize,
        first: usize,
        mut q: GridMut,
        mut room: &mut [f32],
    ) {
        let (d, group, size) =
            (self.head_dim, self.heads / self.kv_heads, partial_floats(self.head_dim));
        let (count, end) = (q.rows() * group, first + q.rows());
        let [scores, totals, partials, queries] = [PITCH, size, size, d]
            .map(|len| room.split_off_mut(..count * len).expect("counted by `worker_floats`"));
        for (token, queries) in queries.chunks_mut(group * d).enumerate() {
            queries.copy_from_slice(q.row(token));
        }
        backend.scale(queries, self.scale);

        for start in (0..end).step_by(SPAN) {
            let len = SPAN.min(end - start);
            scores.chunks_mut(PITCH).for_each(|row| row[..len.next_multiple_of(BLOCK)].fill(0.0));
            for column in (0..len).step_by(BLOCK) {
                let scores = GridMut::new(scores, PITCH).slice_cols(column..column + BLOCK);
                backend.add_product(
                    Grid::new(queries, d),
                    history.block(head, start + column),
                    scores,
                );
            }
            let out = if start == 0 { &mut *totals } else { &mut *partials };
            for (query, (row, partial)) in
                scores.chunks_mut(PITCH).zip(out.chunks_mut(size)).enumerate()
            {
                let seen = (first + query / group + 1).saturating_sub(start).min(len);
                let (top, sum) = backend.exponentials(&mut row[..seen]);
                row[seen..len].fill(0.0);
                span::start(partial, top, sum);
            }
            backend.add_product(
                Grid::new(scores, PITCH).slice_cols(0..len),
                history.rows(self.kv_heads + head).slice_rows(start..start + len),
                GridMut::new(out, size).slice_cols(0..d),
            );
            if start > 0 {
                for (total, partial) in totals.chunks_mut(size).zip(partials.chunks(size)) {
                    span::merge(backend, total, partial);
                }
            }
        }
        for (query, total) in totals.chunks_mut(size).enumerate() {
            q.row(query / group)[query % group * d..][..d]
                .copy_from_slice(span::finish(backend, total, d));
        }
    }

    fn rotate(&self, position: usize, q: &mut [f32], k: &mut [f32]) {
        const RUN: usize = 32;
        let half = self.head_dim / 2;
        for first in (0..half).step_by(RUN) {
            let (mut sines, mut cosines) = ([0.0; RUN], [0.0; RUN]);
            for i in first..half.min(first + RUN) {
                // The models are trained with this angle rounded to f32.
                let angle = position as f32 * self.frequencies[i];
                (sines[i - first], cosines[i - first]) = angle.sin_cos();
            }
            for head in q.chunks_mut(self.head_dim).chain(k.chunks_mut(self.head_dim)) {
                let (low, high) = head.split_at_mut(half);
                let pairs = low[first..].iter_mut().zip(&mut high[first..]);
                for ((a, b), (sin, cos)) in pairs.zip(sines.iter().zip(&cosines)) {
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
        }
    }
}
