//! The indexer of sparse MLA and sparse GQA: it keeps a small key for each block of positions, and
//! chooses the blocks that a token attends to.

use waste_kernels::{Backend, Engine};

use super::blocks::Sparsity;
use super::pool::{PoolTerm, softmax_pool};
use super::search::{CandidateBlocks, Candidates, Search, SearchInputs};
use crate::rope::{Heads, Rope};
use crate::state::{RowCache, RowWindow};

/// How many keys one thread makes at a time.
const KEYS: usize = 32;

/// How the raw keys of a block's tokens become its key.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum KeyPooling {
    /// A weighted mean, with a softmax over the tokens' gates for each channel.
    Softmax {
        /// What is added to the gates of each place in a block, `[block, head_dim]`.
        position_bias: Vec<f32>,
    },
    /// The RMS norm of the mean.
    NormedMean {
        /// The weight of the norm.
        weight: Vec<f32>,
        /// The epsilon of the norm.
        epsilon: f32,
    },
}

/// Chooses for each token the blocks whose keys have the largest `Σₕ weightₕ · relu(queryₕ · key)`.
/// Of equal scores, the earlier block wins.
#[derive(Clone, Debug)]
pub struct Indexer {
    search: Search,
    rope: Option<Rope>,
    pooling: Option<KeyPooling>,
}

/// What an [`Indexer`] remembers of a sequence.
#[derive(Debug)]
pub struct IndexerState<'a> {
    /// The key of each complete block.
    pub keys: &'a mut RowCache,
    /// If a block has several positions, the raw key and then any gates of each of the last
    /// `block − 1`, as `f32`.
    pub unfinished: Option<&'a mut RowWindow>,
}

impl Indexer {
    /// An indexer with `heads` queries, which neither rotates nor pools. It needs
    /// [pooling](Self::with_pooling) if a block has several positions.
    pub fn new(heads: usize, head_dim: usize, sparsity: Sparsity) -> Self {
        let (top, stride) = (sparsity.top_k, sparsity.block);
        let search = Search { heads, head_dim, top, stride, candidates: Candidates::None };
        Self { search, rope: None, pooling: None }
    }

    /// Rotates the first channels of each query, and those of a key to its block's first position.
    #[must_use]
    pub fn with_rope(self, rope: Rope) -> Self {
        assert!(rope.dim() <= self.search.head_dim);
        Self { rope: Some(rope), ..self }
    }

    /// Makes one key of those of each block.
    #[must_use]
    pub fn with_pooling(self, pooling: KeyPooling) -> Self {
        Self { pooling: Some(pooling), ..self }
    }

    /// Also cuts the keys into `blocks`, rates each by its best score, and keeps the best as candidates
    /// for later indexers. The block of the newest key is always kept.
    #[must_use]
    pub fn keeping_candidates(mut self, blocks: Sparsity) -> Self {
        self.search.candidates =
            Candidates::Make(CandidateBlocks { size: blocks.block, count: blocks.top_k });
        self
    }

    /// Chooses only inside the `blocks` that an earlier indexer has [kept](Self::keeping_candidates).
    #[must_use]
    pub fn within_candidates(mut self, blocks: Sparsity) -> Self {
        self.search.candidates =
            Candidates::Use(CandidateBlocks { size: blocks.block, count: blocks.top_k });
        self
    }

    /// The floats that each worker of the engine needs.
    pub fn worker_floats(&self) -> usize {
        self.search.worker_floats()
    }

    /// The scratch floats that [`choose`](Self::choose) needs for this many tokens.
    pub fn scratch_floats(&self, tokens: usize) -> usize {
        self.search.scratch_floats(tokens)
    }

    /// How many keys the token at `position` scores. It is 0 as long as every block is chosen, and
    /// then that token's queries and weights do not matter.
    pub fn keys_scored(&self, position: usize) -> usize {
        self.search.keys_scored(position)
    }

    /// Adds tokens to `state`. `raw` has each one's raw key. With [`KeyPooling::Softmax`], `gates`
    /// has its gates, which are overwritten. Otherwise it is not read.
    pub fn add_keys(
        &self,
        engine: &mut Engine,
        state: &mut IndexerState,
        raw: &[f32],
        gates: &mut [f32],
    ) {
        let (backend, d, block) = (engine.backend(), self.search.head_dim, self.search.stride);
        assert!(self.pooling.is_some() || block == 1, "a block of several positions needs pooling");
        let (first, tokens) = (state.keys.positions(), raw.len() / d);
        let mut gate_dim = 0;
        if let Some(KeyPooling::Softmax { position_bias }) = &self.pooling {
            gate_dim = d;
            engine.for_rows(gates, d, |token, gates| {
                backend.add_scaled(gates, 1.0, &position_bias[(first + token) % block * d..][..d]);
            });
        }
        let new_term = |token: usize| PoolTerm {
            values: &raw[token * d..][..d],
            gates: &gates[token * gate_dim..][..gate_dim],
        };
        let term = |position: usize| match position.checked_sub(first) {
            Some(token) => new_term(token),
            None => {
                let earlier = state.unfinished.as_ref().expect("pooling has an unfinished block");
                let (values, gates) = earlier.row(position).split_at(d);
                PoolTerm { values, gates }
            }
        };
        let (bits, size) = (state.keys.bits(), state.keys.row_bytes());
        let runs = state.keys.grow(tokens).chunks_mut(KEYS * size).enumerate();
        engine.for_each(runs, |worker, (run, keys)| {
            for (stored, number) in keys.chunks_mut(size).zip(first / block + run * KEYS..) {
                let (start, key) = (number * block, &mut worker.floats[..d]);
                self.pool(backend, |place| term(start + place), key);
                self.rotate(backend, start, key);
                backend.narrow_row(bits, key, stored);
            }
        });
        if let Some(unfinished) = &mut state.unfinished {
            unfinished.extend_with(tokens, |token, row| {
                row[..d].copy_from_slice(new_term(token).values);
                row[d..].copy_from_slice(new_term(token).gates);
            });
        }
    }

    /// Writes the choice of each of the last tokens of `keys` to `chosen`, in rows of
    /// [`Sparsity::choice_width`]. `queries` is by token and then head, and is rotated in place.
    /// Without `weights`, every head has the same.
    pub fn choose(
        &self,
        engine: &mut Engine,
        keys: &RowCache,
        queries: &mut [f32],
        weights: Option<&[f32]>,
        scratch: &mut [f32],
        chosen: &mut [u32],
    ) {
        let (backend, width) = (engine.backend(), self.search.heads * self.search.head_dim);
        let first = keys.positions() - queries.len() / width;
        if self.rope.is_some() {
            let tokens = queries.chunks_mut(width).zip(first..);
            let scoring = tokens.filter(|(_, position)| self.search.needs_scores(*position));
            engine.for_each(scoring, |_, (queries, position)| {
                self.rotate(backend, position, queries)
            });
        }
        let inputs = SearchInputs { first, queries, weights, keys };
        self.search.choose(engine, inputs, scratch, chosen, &mut []);
    }

    /// As [`choose`](Self::choose), for queries and keys that the caller has made and rotated.
    /// `candidates` has each token's blocks, in rows of their [`Sparsity::choice_width`], if the indexer
    /// keeps them or chooses within them.
    pub fn search(
        &self,
        engine: &mut Engine,
        inputs: SearchInputs,
        scratch: &mut [f32],
        chosen: &mut [u32],
        candidates: &mut [u32],
    ) {
        self.search.choose(engine, inputs, scratch, chosen, candidates);
    }

    /// `term` gives the raw key and the gates of each place in the block.
    fn pool<'a>(&self, backend: Backend, term: impl Fn(usize) -> PoolTerm<'a>, key: &mut [f32]) {
        let block = self.search.stride;
        match &self.pooling {
            None => key.copy_from_slice(term(0).values),
            Some(KeyPooling::Softmax { .. }) => softmax_pool(backend, block, term, key),
            Some(KeyPooling::NormedMean { weight, epsilon }) => {
                key.fill(0.0);
                for place in 0..block {
                    backend.add_scaled(key, (block as f32).recip(), term(place).values);
                }
                backend.rms_norm(key, weight, *epsilon);
            }
        }
    }

    /// Rotates the heads of one token.
    fn rotate(&self, backend: Backend, position: usize, floats: &mut [f32]) {
        if let Some(rope) = &self.rope {
            let (width, count) = (self.search.head_dim, floats.len() / self.search.head_dim);
            rope.rotate_token(backend, position, Heads { floats, count, width, first_channel: 0 });
        }
    }
}
