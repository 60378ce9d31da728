//! Grouped-query attention with rotary positions.

use std::ops::Range;

use waste_kernels::Engine;

use crate::attention::dense::{DenseAttention, Keys};
use crate::rope::{Heads, Rope};
use crate::state::{KvCache, KvShape, WindowCache};

/// Grouped-query attention with rotary positions.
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

/// The projections of some tokens, each by token and then head.
#[derive(Debug)]
pub struct GqaInputs<'a> {
    /// The queries, which are replaced by the outputs.
    pub q: &'a mut [f32],
    /// The keys, which are rotated in place.
    pub k: &'a mut [f32],
    /// The values.
    pub v: &'a [f32],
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

    /// The layout of its caches.
    pub fn kv_shape(&self) -> KvShape {
        KvShape::keys_and_values(self.kv_heads, self.head_dim)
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
        self.dense().worker_floats().max(self.dense().prefill_floats())
    }

    /// The scratch floats that [`attend`](Self::attend) needs, for any number of tokens.
    pub fn scratch_floats(&self) -> usize {
        self.dense().scratch_floats()
    }

    fn dense(&self) -> DenseAttention<'_> {
        let Self { heads, kv_heads: groups, head_dim: width, scale, ref sinks, .. } = *self;
        DenseAttention { heads, groups, width, value_plane: groups, value_dim: width, scale, sinks }
    }

    /// Adds the tokens to `cache`, and replaces each query head by its output. `scratch` lets the
    /// threads share the history of a few tokens.
    pub fn attend(
        &self,
        engine: &mut Engine,
        cache: &mut KvCache,
        inputs: GqaInputs,
        scratch: &mut [f32],
    ) {
        self.advance(engine, cache, inputs, |engine, keys, first, q| {
            self.dense().attend(engine, keys, first, q, scratch);
        });
    }

    /// Like [`attend`](Self::attend), in a sliding window.
    pub fn attend_window(
        &self,
        engine: &mut Engine,
        cache: &mut WindowCache,
        inputs: GqaInputs,
        scratch: &mut [f32],
    ) {
        self.advance_window(engine, cache, inputs, |engine, keys, first, q| {
            self.dense().attend(engine, keys, first, q, scratch);
        });
    }

    /// Like [`attend`](Self::attend), rounded as a [`QueryTile`](waste_kernels::QueryTile) rounds. It
    /// is faster for a prompt, and slower for a few tokens.
    pub fn prefill(&self, engine: &mut Engine, cache: &mut KvCache, inputs: GqaInputs) {
        self.advance(engine, cache, inputs, |engine, keys, first, q| {
            self.dense().prefill(engine, keys, first, q);
        });
    }

    /// Like [`prefill`](Self::prefill), in a sliding window.
    pub fn prefill_window(&self, engine: &mut Engine, cache: &mut WindowCache, inputs: GqaInputs) {
        self.advance_window(engine, cache, inputs, |engine, keys, first, q| {
            self.dense().prefill(engine, keys, first, q);
        });
    }

    /// Rotates and stores the tokens, and calls `attend` with the first one's position and the queries.
    fn advance(
        &self,
        engine: &mut Engine,
        cache: &mut KvCache,
        inputs: GqaInputs,
        attend: impl FnOnce(&mut Engine, Keys, usize, &mut [f32]),
    ) {
        let (GqaInputs { q, k, v }, past) = (inputs, cache.positions());
        let added = cache.grow(q.len() / (self.heads * self.head_dim));
        self.rotate(engine, past, q, k);
        self.store(engine, cache, added, k, v);
        attend(engine, Keys::all(cache), past, q);
    }

    /// Like [`advance`](Self::advance), for as many tokens at a time as the ring has room for.
    fn advance_window(
        &self,
        engine: &mut Engine,
        cache: &mut WindowCache,
        inputs: GqaInputs,
        mut attend: impl FnMut(&mut Engine, Keys, usize, &mut [f32]),
    ) {
        let (width, kv_width) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let (GqaInputs { q, k, v }, past, window) = (inputs, cache.positions(), cache.window());
        let end = past + q.len() / width;
        self.rotate(engine, past, q, k);
        while cache.positions() < end {
            let (added, ring) = cache.grow(end - cache.positions());
            let rows = |width: usize| (added.start - past) * width..(added.end - past) * width;
            self.store(engine, ring, added.clone(), &k[rows(kv_width)], &v[rows(kv_width)]);
            attend(engine, Keys { cache: ring, window }, added.start, &mut q[rows(width)]);
        }
    }

    /// Calls [`attend`](Self::attend) without scratch. The bits are the same, but one token keeps
    /// only about as many threads busy as there are key heads.
    pub fn forward(
        &self,
        engine: &mut Engine,
        cache: &mut KvCache,
        q: &mut [f32],
        k: &mut [f32],
        v: &[f32],
    ) {
        self.attend(engine, cache, GqaInputs { q, k, v }, &mut []);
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
        self.attend_window(engine, cache, GqaInputs { q, k, v }, &mut []);
    }

    /// Rotates the queries and keys of the tokens from position `past` on.
    pub(super) fn rotate(&self, engine: &mut Engine, past: usize, q: &mut [f32], k: &mut [f32]) {
        let heads = |floats, count| Heads { floats, count, width: self.head_dim, first_channel: 0 };
        self.rope.rotate(engine, past, heads(q, self.heads), heads(k, self.kv_heads));
    }

    /// Puts the keys and values of the tokens at `positions` into their slots.
    fn store(
        &self,
        engine: &mut Engine,
        cache: &mut KvCache,
        positions: Range<usize>,
        k: &[f32],
        v: &[f32],
    ) {
        let (backend, bits, d) = (engine.backend(), cache.shape().bits, self.head_dim);
        let mut stored = 0;
        // In a ring, the tokens may go on from the last slot to the first.
        while stored < positions.len() {
            let slot = (positions.start + stored) % cache.slots();
            let slots = slot..cache.slots().min(slot + positions.len() - stored);
            cache.fill(engine, slots.clone(), |token, plane, row| {
                let (heads, head) = match plane.checked_sub(self.kv_heads) {
                    None => (k, plane),
                    Some(head) => (v, head),
                };
                let at = ((stored + token) * self.kv_heads + head) * d;
                backend.narrow_row(bits, &heads[at..][..d], row);
            });
            stored += slots.len();
        }
    }
}
