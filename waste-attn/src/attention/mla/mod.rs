//! Multi-head latent attention, with the key and value projections absorbed.

mod singles;
mod sparse;

use waste_kernels::{Engine, Form, Grid, GridMut, Matrix, Method};

use crate::attention::dense::{DenseAttention, Keys};
use crate::rope::{Heads, Rope};
use crate::state::{KvCache, KvShape};

/// The most tokens whose absorbed queries are held at once.
const TOKENS: usize = 24;
/// How many rows of a key projection are widened to floats at once.
const ROWS: usize = 16;

/// Multi-head latent attention. It has no positional encoding, unless its inputs go through
/// [`rotate`](Self::rotate) first.
///
/// Only each position's latent and shared key are kept. A head's key projection is applied to its
/// query instead of to every key, and its value projection to the weighted mean of the latents.
#[derive(Clone, Copy, Debug)]
pub struct Mla {
    /// The number of heads.
    pub heads: usize,
    /// The width of the latent (`kv_lora_rank`).
    pub rank: usize,
    /// The width of the part of a head's key that comes from the latent (`qk_nope_head_dim`).
    pub own_dim: usize,
    /// The width of the part of the key that all heads share (`qk_rope_head_dim`).
    pub shared_dim: usize,
    /// The width of a head's value.
    pub value_dim: usize,
}

/// The projections of some tokens, and the weights that MLA absorbs.
#[derive(Clone, Copy, Debug)]
pub struct MlaInputs<'a> {
    /// The queries, by token and then head. Each has its own part and then its shared part.
    pub q: &'a [f32],
    /// For each token, the normalised latent and then the shared key.
    pub latents: &'a [f32],
    /// The matrix from a latent to keys and values. Each head has its key rows, then its value rows.
    pub projection: Matrix<'a>,
    /// How the value rows are multiplied.
    pub method: Method,
}

impl Mla {
    /// An empty KV cache with room for `context` positions, unless the system refuses the memory.
    pub fn kv_cache(&self, context: usize) -> Option<KvCache> {
        KvCache::new(self.kv_shape(), context)
    }

    /// The layout of its cache.
    pub fn kv_shape(&self) -> KvShape {
        KvShape::new(1, self.position_floats())
    }

    /// Another name for [`kv_cache`](Self::kv_cache).
    #[deprecated = "use `kv_cache`"]
    pub fn history(&self, context: usize) -> Option<KvCache> {
        self.kv_cache(context)
    }

    /// The floats that the KV cache holds for each position.
    pub fn position_floats(&self) -> usize {
        self.rank + self.shared_dim
    }

    /// The floats that each worker of the engine needs.
    pub fn worker_floats(&self) -> usize {
        self.dense().worker_floats().max(self.dense().prefill_floats()).max(ROWS * self.rank)
    }

    /// The operand bytes that each worker of the engine needs.
    pub fn worker_operand_bytes(&self) -> usize {
        TOKENS * Form::max_bytes(Method::Exact, self.rank, false)
    }

    /// The scratch floats that [`attend`](Self::attend) needs for this many tokens.
    pub fn scratch_floats(&self, tokens: usize) -> usize {
        self.dense().scratch_floats() + tokens.min(TOKENS) * self.heads * self.position_floats()
    }

    /// All heads share each position's row, which is their key, and whose latent is their value.
    fn dense(&self) -> DenseAttention<'static> {
        let (heads, width, value_dim) = (self.heads, self.position_floats(), self.rank);
        let scale = self.scale();
        DenseAttention { heads, groups: 1, width, value_plane: 0, value_dim, scale, sinks: &[] }
    }

    /// Calls [`attend`](Self::attend) with inputs that are given by position.
    #[deprecated = "use `attend`"]
    pub fn forward(
        &self,
        engine: &mut Engine,
        cache: &mut KvCache,
        (projection, method): (Matrix, Method),
        [q, latents]: [&[f32]; 2],
        scratch: &mut [f32],
        out: &mut [f32],
    ) {
        self.attend(engine, cache, MlaInputs { q, latents, projection, method }, scratch, out);
    }

    /// Rotates the shared parts of the queries and keys of the tokens from position `first` on. `q` and
    /// `latents` are laid out as in [`MlaInputs`].
    pub fn rotate(
        &self,
        engine: &mut Engine,
        rope: &Rope,
        first: usize,
        q: &mut [f32],
        latents: &mut [f32],
    ) {
        assert_eq!(rope.dim(), self.shared_dim);
        let heads = |floats, count, first_channel| Heads {
            floats,
            count,
            width: first_channel + self.shared_dim,
            first_channel,
        };
        rope.rotate(
            engine,
            first,
            heads(q, self.heads, self.own_dim),
            heads(latents, 1, self.rank),
        );
    }

    /// Adds the tokens to `cache`, and writes each head's output to `out`.
    pub fn attend(
        &self,
        engine: &mut Engine,
        cache: &mut KvCache,
        inputs: MlaInputs,
        scratch: &mut [f32],
        out: &mut [f32],
    ) {
        let (scratch, absorbed) = scratch.split_at_mut(self.dense().scratch_floats());
        self.advance(engine, cache, inputs, absorbed, out, |engine, keys, first, q| {
            self.dense().attend(engine, keys, first, q, scratch);
        });
    }

    /// Like [`attend`](Self::attend), rounded as a [`QueryTile`](waste_kernels::QueryTile) rounds. It
    /// is faster for a prompt, and slower for a few tokens.
    pub fn prefill(
        &self,
        engine: &mut Engine,
        cache: &mut KvCache,
        inputs: MlaInputs,
        scratch: &mut [f32],
        out: &mut [f32],
    ) {
        self.advance(engine, cache, inputs, scratch, out, |engine, keys, first, q| {
            self.dense().prefill(engine, keys, first, q);
        });
    }

    /// Stores the tokens. For a few of them at a time, it then calls `attend` with the first one's
    /// position and their `absorbed` queries, and projects the results.
    fn advance(
        &self,
        engine: &mut Engine,
        cache: &mut KvCache,
        inputs: MlaInputs,
        absorbed: &mut [f32],
        out: &mut [f32],
        mut attend: impl FnMut(&mut Engine, Keys, usize, &mut [f32]),
    ) {
        let MlaInputs { q, latents, projection, method } = inputs;
        let past = self.store(engine, cache, latents);
        let width = self.heads * self.position_floats();
        let q = q.chunks(TOKENS * self.heads * (self.own_dim + self.shared_dim));
        let out = out.chunks_mut(TOKENS * self.heads * self.value_dim);
        for (first, (q, out)) in (past..).step_by(TOKENS).zip(q.zip(out)) {
            let absorbed = &mut absorbed[..out.len() / (self.heads * self.value_dim) * width];
            self.absorb(engine, projection, q, absorbed);
            attend(engine, Keys::all(cache), first, absorbed);
            self.project(engine, projection, method, Grid::new(absorbed, width), out);
        }
    }

    /// Adds the tokens to `cache`, and returns the position of the first.
    fn store(&self, engine: &mut Engine, cache: &mut KvCache, latents: &[f32]) -> usize {
        let (backend, bits, width) = (engine.backend(), cache.shape().bits, self.position_floats());
        let added = cache.grow(latents.len() / width);
        cache.fill(engine, added.clone(), |token, _, row| {
            backend.narrow_row(bits, &latents[token * width..][..width], row);
        });
        added.start
    }

    /// The factor of every score.
    fn scale(&self) -> f32 {
        ((self.own_dim + self.shared_dim) as f32).sqrt().recip()
    }

    /// `q̂ = (Wkᵀ · own) ‖ shared` for each head.
    fn absorb(&self, engine: &mut Engine, projection: Matrix, q: &[f32], absorbed: &mut [f32]) {
        let (backend, width) = (engine.backend(), self.position_floats());
        let head_dim = self.own_dim + self.shared_dim;
        let q = Grid::new(q, self.heads * head_dim);
        let heads = GridMut::new(absorbed, self.heads * width).split_cols(width).enumerate();
        engine.for_each(heads, |worker, (head, (_, mut absorbed))| {
            let q = q.slice_cols(head * head_dim..(head + 1) * head_dim);
            for token in 0..q.rows() {
                let (own, shared) = absorbed.row(token).split_at_mut(self.rank);
                own.fill(0.0);
                shared.copy_from_slice(&q.row(token)[self.own_dim..]);
            }
            // For a few tokens, widening takes the most time, and fewer rows stay in the nearest cache.
            let height = if q.rows() < 4 { ROWS / 2 } else { ROWS };
            for first in (0..self.own_dim).step_by(height) {
                let rows = first..self.own_dim.min(first + height);
                let weights = &mut worker.floats[..rows.len() * self.rank];
                for (row, floats) in rows.clone().zip(weights.chunks_mut(self.rank)) {
                    let row = head * (self.own_dim + self.value_dim) + row;
                    backend.decode_row(&projection, row, floats);
                }
                let own = absorbed.reborrow().slice_cols(0..self.rank);
                backend.add_product(q.slice_cols(rows), Grid::new(weights, self.rank), own);
            }
        });
    }

    /// `out = Wv · mean` for each head. A row of `means` has an equal part for each head, which
    /// starts with its mean.
    fn project(
        &self,
        engine: &mut Engine,
        projection: Matrix,
        method: Method,
        means: Grid,
        out: &mut [f32],
    ) {
        let (backend, width) = (engine.backend(), means.cols() / self.heads);
        let form = Form::new(backend, method, &projection);
        let heads = GridMut::new(out, self.heads * self.value_dim).split_cols(self.value_dim);
        engine.for_each(heads.enumerate(), |worker, (head, (_, out))| {
            for token in 0..means.rows() {
                let mean = &means.row(token)[head * width..][..self.rank];
                worker.operand.set(backend, &form, token, mean);
            }
            let end = (head + 1) * (self.own_dim + self.value_dim);
            let values = projection.slice_rows(end - self.value_dim..end);
            backend.multiply(&values, worker.operand.all(), out, &mut worker.tile);
        });
    }
}
