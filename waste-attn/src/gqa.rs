//! Grouped-query attention with rotary positions.

use waste_kernels::{Engine, GridMut};

use crate::History;
use crate::softmax::{QUERIES, Tile};

/// Grouped-query attention. Channel `i` of a head rotates with channel `i + head_dim / 2`.
#[derive(Clone, Debug)]
pub struct Gqa {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    theta: f32,
    scale: f32,
}

impl Gqa {
    /// `theta` is the base of the rotary frequencies, and `scale` the factor of every score.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize, theta: f32, scale: f32) -> Self {
        assert!(heads.is_multiple_of(kv_heads) && head_dim.is_multiple_of(2));
        Self { heads, kv_heads, head_dim, theta, scale }
    }

    /// An empty history with room for `context` positions.
    pub fn history(&self, context: usize) -> History {
        History::new(2 * self.kv_heads, self.head_dim, context)
    }

    /// The floats that the history holds for each position.
    pub fn position_floats(&self) -> usize {
        2 * self.kv_heads * self.head_dim
    }

    /// The floats that each worker of the engine needs.
    pub fn worker_floats(&self) -> usize {
        Tile::floats(QUERIES.max(self.heads / self.kv_heads), self.head_dim, self.head_dim)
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
        for ((q, k), v) in q.chunks_mut(width).zip(k.chunks_mut(kv_width)).zip(v.chunks(kv_width)) {
            self.rotate(history.positions(), q, k);
            for (row, head) in history.push().zip(k.chunks(d).chain(v.chunks(d))) {
                row.copy_from_slice(head);
            }
        }

        let (backend, history) = (engine.backend(), &*history);
        let tiles = GridMut::new(q, width).split_cols(group * d).enumerate().flat_map(|head| {
            let (head, (_, grid)) = head;
            grid.split_rows((QUERIES / group).max(1)).map(move |(first, q)| (head, past + first, q))
        });
        engine.for_each(tiles, |worker, (head, first, mut q)| {
            let mut tile = Tile::new(backend, &mut worker.floats, q.rows() * group, [d, d]);
            for token in 0..q.rows() {
                for (member, query) in q.row(token).chunks(d).enumerate() {
                    tile.set(token * group + member, query, self.scale, first + token);
                }
            }
            let outputs = tile.attend(history.plane(head), history.plane(self.kv_heads + head));
            for (lane, output) in outputs.enumerate() {
                q.row(lane / group)[lane % group * d..][..d].copy_from_slice(output);
            }
        });
    }

    fn rotate(&self, position: usize, q: &mut [f32], k: &mut [f32]) {
        const RUN: usize = 32;
        let half = self.head_dim / 2;
        for first in (0..half).step_by(RUN) {
            let (mut sines, mut cosines) = ([0.0; RUN], [0.0; RUN]);
            for i in first..half.min(first + RUN) {
                // The models are trained with this angle rounded to f32.
                let angle = position as f32 * self.theta.powf(i as f32 / half as f32).recip();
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
