//! Grouped-query attention with rotary positions.

use waste_kernels::{Backend, Engine, Grid, GridMut};

use crate::attention::span::{self, SPAN, partial_floats};
use crate::rope::{Heads, Rope};
use crate::state::{BLOCK, KvCache, KvShape};

/// How many queries pass over the keys together.
const QUERIES: usize = 24;
/// The floats from one row of scores to the next. The extra cache line keeps the rows from evicting
/// each other.
const PITCH: usize = SPAN + 16;

/// Grouped-query attention with rotary positions.
///
/// Only a few queries share a key head, which is too few to fill a vector. The keys are therefore
/// stored transposed, so that consecutive positions fill the vector lanes.
#[derive(Clone, Debug)]
pub struct Gqa {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    rope: Rope,
    scale: f32,
}

impl Gqa {
    /// Whole heads are rotated by [`Rope::new`] with the base `theta`. `scale` is the factor of every
    /// score.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize, theta: f32, scale: f32) -> Self {
        assert!(heads.is_multiple_of(kv_heads));
        Self { heads, kv_heads, head_dim, rope: Rope::new(head_dim, theta), scale }
    }

    /// Rotates the first channels of each head by `rope` instead.
    pub fn with_rope(self, rope: Rope) -> Self {
        assert!(rope.dim() <= self.head_dim);
        Self { rope, ..self }
    }

    /// An empty KV cache with room for `context` positions, unless the system refuses the memory.
    pub fn kv_cache(&self, context: usize) -> Option<KvCache> {
        // The keys come first, and are transposed.
        let shape =
            KvShape { planes: 2 * self.kv_heads, transposed: self.kv_heads, width: self.head_dim };
        KvCache::new(shape, context)
    }

    /// Another name for [`kv_cache`](Self::kv_cache).
    #[deprecated = "use `kv_cache`"]
    pub fn history(&self, context: usize) -> Option<KvCache> {
        self.kv_cache(context)
    }

    /// The floats that the KV cache holds for each position.
    pub fn position_floats(&self) -> usize {
        2 * self.kv_heads * self.head_dim
    }

    /// The floats that each worker of the engine needs.
    pub fn worker_floats(&self) -> usize {
        let each = PITCH + 2 * partial_floats(self.head_dim) + self.head_dim;
        QUERIES.max(self.heads / self.kv_heads) * each
    }

    /// Adds the tokens to `cache`, and replaces each query head in `q` by its output.
    /// `k` is rotated in place.
    pub fn forward(
        &self,
        engine: &mut Engine,
        cache: &mut KvCache,
        q: &mut [f32],
        k: &mut [f32],
        v: &[f32],
    ) {
        let (d, group, past) = (self.head_dim, self.heads / self.kv_heads, cache.positions());
        let (width, kv_width) = (self.heads * d, self.kv_heads * d);
        let heads = |floats, count| Heads { floats, count, width: d, first_channel: 0 };
        self.rope.rotate(engine, past, heads(q, self.heads), heads(k, self.kv_heads));

        let plane = cache.plane_floats();
        let (keys, values) = cache.grow(q.len() / width).split_at_mut(self.kv_heads * plane);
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

        let (backend, cache) = (engine.backend(), &*cache);
        let tiles = GridMut::new(q, width).split_cols(group * d).enumerate().flat_map(|head| {
            let (head, (_, grid)) = head;
            grid.split_rows((QUERIES / group).max(1)).map(move |(first, q)| (head, past + first, q))
        });
        engine.for_each(tiles, |worker, (head, first, q)| {
            self.attend(backend, cache, head, first, q, &mut worker.floats);
        });
    }

    /// Replaces one key head's queries, from position `first` on, by their outputs.
    fn attend(
        &self,
        backend: Backend,
        cache: &KvCache,
        head: usize,
        first: usize,
        mut q: GridMut,
        mut scratch: &mut [f32],
    ) {
        let (d, group, size) =
            (self.head_dim, self.heads / self.kv_heads, partial_floats(self.head_dim));
        let (count, end) = (q.rows() * group, first + q.rows());
        let [scores, totals, partials, queries] = [PITCH, size, size, d]
            .map(|len| scratch.split_off_mut(..count * len).expect("counted by `worker_floats`"));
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
                    cache.block(head, start + column),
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
                cache.rows(self.kv_heads + head).slice_rows(start..start + len),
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
}
