//! Grouped-query attention over the positions that an indexer has chosen.

use waste_kernels::Engine;

use super::gqa::Gqa;
use crate::sparse::blocks::{Chosen, ChosenRows};
use crate::sparse::gather::GatheredAttention;
use crate::state::{KvCache, KvShape};

/// The most tokens whose queries are copied aside at once.
const TOKENS: usize = 48;

/// Grouped-query attention in which each token reads only the positions that it has chosen.
///
/// Unlike [`Gqa`], it stores a head's key and value as one row, so that a position is cheap to reach.
#[derive(Clone, Debug)]
pub struct SparseGqa(Gqa);

/// The projections of some tokens, each by token and then head.
#[derive(Debug)]
pub struct SparseGqaInputs<'a> {
    /// The queries, which are replaced by the outputs.
    pub q: &'a mut [f32],
    /// The keys, which are rotated in place.
    pub k: &'a mut [f32],
    /// The values.
    pub v: &'a [f32],
}

impl SparseGqa {
    /// It has the heads, the rotation, the scale and the sinks of `dense`.
    pub fn new(dense: Gqa) -> Self {
        Self(dense)
    }

    /// The layout of its cache.
    pub fn kv_shape(&self) -> KvShape {
        KvShape::new(self.0.kv_heads, 2 * self.0.head_dim)
    }

    /// The floats that each worker of the engine needs.
    pub fn worker_floats(&self) -> usize {
        self.gathered().worker_floats()
    }

    /// The scratch floats that [`forward`](Self::forward) needs for this many tokens.
    pub fn scratch_floats(&self, tokens: usize) -> usize {
        self.gathered().scratch_floats() + tokens.min(TOKENS) * self.0.heads * self.0.head_dim
    }

    fn gathered(&self) -> GatheredAttention {
        let Gqa { heads, kv_heads: groups, head_dim: d, scale, .. } = self.0;
        GatheredAttention { heads, groups, key_dim: d, values: d..2 * d, scale }
    }

    /// Adds the tokens to `cache`, and replaces each query head by its output.
    pub fn forward(
        &self,
        engine: &mut Engine,
        cache: &mut KvCache,
        inputs: SparseGqaInputs,
        chosen: Chosen,
        scratch: &mut [f32],
    ) {
        let (SparseGqaInputs { q, k, v }, past) = (inputs, cache.positions());
        self.0.rotate(engine, past, q, k);
        self.store(cache, k, v, scratch);
        let gathered = self.gathered();
        let (scratch, queries) = scratch.split_at_mut(gathered.scratch_floats());
        let runs = q.chunks_mut(TOKENS * self.0.heads * self.0.head_dim);
        for (out, skipped) in runs.zip((0..).step_by(TOKENS)) {
            let queries = &mut queries[..out.len()];
            queries.copy_from_slice(out);
            let lists = ChosenRows { cache, chosen, skipped, first: past + skipped };
            gathered.attend(engine, queries, &lists, &self.0.sinks, scratch, out);
        }
    }

    /// Adds the tokens to `cache`. A row is rounded whole, so each is first joined in `scratch`.
    fn store(&self, cache: &mut KvCache, k: &[f32], v: &[f32], scratch: &mut [f32]) {
        let (d, kv_width) = (self.0.head_dim, self.0.kv_heads * self.0.head_dim);
        let rows = &mut scratch[..2 * kv_width];
        for (k, v) in k.chunks(kv_width).zip(v.chunks(kv_width)) {
            for (row, (k, v)) in rows.chunks_mut(2 * d).zip(k.chunks(d).zip(v.chunks(d))) {
                row[..d].copy_from_slice(k);
                row[d..].copy_from_slice(v);
            }
            cache.push(rows);
        }
    }
}
