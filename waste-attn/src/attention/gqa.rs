//! Grouped-query attention with rotary positions.

use std::ops::Range;

use waste_kernels::{Backend, Engine, Grid, GridMut};

use crate::attention::span::{self, SPAN, partial_floats};
use crate::rope::{Heads, Rope};
use crate::state::{BLOCK, KvCache, KvShape, WindowCache};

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
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) head_dim: usize,
    rope: Rope,
    pub(super) scale: f32,
    /// The attention sink of each head, if there are any.
    pub(super) sinks: Vec<f32>,
}

/// The keys and values that queries see.
#[derive(Clone, Copy)]
struct Keys<'a> {
    /// Each position is in the slot that is its remainder by the number of slots.
    cache: &'a KvCache,
    /// The most positions that a query sees, its own included.
    window: usize,
}

impl Keys<'_> {
    /// The positions that the query at `position` sees.
    fn seen_from(self, position: usize) -> Range<usize> {
        (position + 1).saturating_sub(self.window)..position + 1
    }
}

impl Gqa {
    /// Whole heads are rotated by [`Rope::new`] with the base `theta`. `scale` is the factor of every
    /// score.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize, theta: f32, scale: f32) -> Self {
        assert!(heads.is_multiple_of(kv_heads));
        Self {
            heads,
            kv_heads,
            head_dim,
            rope: Rope::new(head_dim, theta),
            scale,
            sinks: Vec::new(),
        }
    }

    /// Gives each head an attention sink: one more score in its softmax, which is not scaled, and
    /// whose value is zero.
    #[must_use]
    pub fn with_sinks(self, sinks: Vec<f32>) -> Self {
        assert_eq!(sinks.len(), self.heads);
        Self { sinks, ..self }
    }

    /// Rotates the first channels of each head by `rope` instead.
    pub fn with_rope(self, rope: Rope) -> Self {
        assert!(rope.dim() <= self.head_dim);
        Self { rope, ..self }
    }

    /// An empty KV cache with room for `context` positions, unless the system refuses the memory.
    pub fn kv_cache(&self, context: usize) -> Option<KvCache> {
        KvCache::new(self.kv_shape(), context)
    }

    /// An empty cache for a sequence of up to `context` positions, in which a token sees the last
    /// `window` of them, its own included. It is `None` if the system refuses the memory.
    pub fn window_cache(&self, window: usize, context: usize) -> Option<WindowCache> {
        WindowCache::new(self.kv_shape(), window, context)
    }

    /// The layout of its caches. The keys come first, and are transposed.
    pub fn kv_shape(&self) -> KvShape {
        KvShape { planes: 2 * self.kv_heads, transposed: self.kv_heads, width: self.head_dim }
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
        let past = cache.positions();
        self.rotate(engine, past, q, k);
        cache.grow(q.len() / (self.heads * self.head_dim));
        self.store(engine, cache, past, k, v);
        self.attend_all(engine, Keys { cache, window: usize::MAX }, past, q);
    }

    /// Like [`forward`](Self::forward), in a sliding window.
    pub fn forward_window(
        &self,
        engine: &mut Engine,
        cache: &mut WindowCache,
        q: &mut [f32],
        k: &mut [f32],
        v: &[f32],
    ) {
        let (width, kv_width) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let (past, window) = (cache.positions(), cache.window());
        let end = past + q.len() / width;
        self.rotate(engine, past, q, k);
        while cache.positions() < end {
            let (added, ring) = cache.grow(end - cache.positions());
            let rows = |width: usize| (added.start - past) * width..(added.end - past) * width;
            self.store(engine, ring, added.start, &k[rows(kv_width)], &v[rows(kv_width)]);
            self.attend_all(engine, Keys { cache: ring, window }, added.start, &mut q[rows(width)]);
        }
    }

    /// Rotates the queries and keys of the tokens from position `past` on.
    pub(super) fn rotate(&self, engine: &mut Engine, past: usize, q: &mut [f32], k: &mut [f32]) {
        let heads = |floats, count| Heads { floats, count, width: self.head_dim, first_channel: 0 };
        self.rope.rotate(engine, past, heads(q, self.heads), heads(k, self.kv_heads));
    }

    /// Puts the keys and values of the tokens from position `past` on into their slots.
    fn store(&self, engine: &mut Engine, cache: &mut KvCache, past: usize, k: &[f32], v: &[f32]) {
        let (d, kv_width) = (self.head_dim, self.kv_heads * self.head_dim);
        let (plane, slots) = (cache.plane_floats(), cache.slots());
        let (keys, values) = cache.planes_mut().split_at_mut(self.kv_heads * plane);
        let heads = keys.chunks_mut(plane).zip(values.chunks_mut(plane)).enumerate();
        engine.for_each(heads, |_, (head, (keys, values))| {
            for ((k, v), position) in k.chunks(kv_width).zip(v.chunks(kv_width)).zip(past..) {
                let slot = position % slots;
                let column = &mut keys[slot / BLOCK * BLOCK * d + slot % BLOCK..];
                for (stored, &key) in column.iter_mut().step_by(BLOCK).zip(&k[head * d..][..d]) {
                    *stored = key;
                }
                values[slot * d..][..d].copy_from_slice(&v[head * d..][..d]);
            }
        });
    }

    /// Replaces the queries of the tokens from position `past` on by their outputs.
    fn attend_all(&self, engine: &mut Engine, keys: Keys, past: usize, q: &mut [f32]) {
        let (d, group, backend) = (self.head_dim, self.heads / self.kv_heads, engine.backend());
        let width = self.heads * d;
        let tiles = GridMut::new(q, width).split_cols(group * d).enumerate().flat_map(|head| {
            let (head, (_, grid)) = head;
            grid.split_rows((QUERIES / group).max(1)).map(move |(first, q)| (head, past + first, q))
        });
        engine.for_each(tiles, |worker, (head, first, q)| {
            self.attend(backend, keys, head, first, q, &mut worker.floats);
        });
    }

    /// Replaces one key head's queries, from position `first` on, by their outputs.
    fn attend(
        &self,
        backend: Backend,
        keys: Keys,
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

        let (cache, slots, oldest) = (keys.cache, keys.cache.slots(), keys.seen_from(first).start);
        for start in (oldest / SPAN * SPAN..end).step_by(SPAN) {
            let within_span = |positions: Range<usize>| {
                let [from, to] =
                    [positions.start, positions.end].map(|at| at.saturating_sub(start).min(SPAN));
                from..to
            };
            // These are the columns of scores that any of the queries needs.
            let columns = within_span(oldest..end);
            let blocks = columns.start / BLOCK * BLOCK..columns.end.next_multiple_of(BLOCK);
            scores.chunks_mut(PITCH).for_each(|row| row[blocks.clone()].fill(0.0));
            for column in blocks.step_by(BLOCK) {
                let scores = GridMut::new(scores, PITCH).slice_cols(column..column + BLOCK);
                let block = cache.block(head, (start + column) % slots);
                backend.add_product(Grid::new(queries, d), block, scores);
            }
            let is_first = start <= oldest;
            let out = if is_first { &mut *totals } else { &mut *partials };
            for (query, (row, partial)) in
                scores.chunks_mut(PITCH).zip(out.chunks_mut(size)).enumerate()
            {
                let seen = within_span(keys.seen_from(first + query / group));
                row[columns.start..seen.start].fill(0.0);
                row[seen.end..columns.end].fill(0.0);
                let (top, sum) = backend.exponentials(&mut row[seen]);
                span::start(partial, top, sum);
            }
            // In a ring, the values may go on from the last slot to the first.
            let wrap = columns.end.min(columns.start + slots - (start + columns.start) % slots);
            for run in
                [columns.start..wrap, wrap..columns.end].into_iter().filter(|run| !run.is_empty())
            {
                let slot = (start + run.start) % slots;
                let values = cache.rows(self.kv_heads + head).slice_rows(slot..slot + run.len());
                let out = GridMut::new(out, size).slice_cols(0..d);
                backend.add_product(Grid::new(scores, PITCH).slice_cols(run), values, out);
            }
            if !is_first {
                for (total, partial) in totals.chunks_mut(size).zip(partials.chunks(size)) {
                    span::merge(backend, total, partial);
                }
            }
        }
        for (query, total) in totals.chunks_mut(size).enumerate() {
            if let Some(&sink) = self.sinks.get(head * group + query % group) {
                span::add_sink(backend, total, sink);
            }
            q.row(query / group)[query % group * d..][..d]
                .copy_from_slice(span::finish(backend, total, d));
        }
    }
}
