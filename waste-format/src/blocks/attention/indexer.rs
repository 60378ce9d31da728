//! The indexer of sparse attention, which chooses the positions that all heads of a layer attend to.

use super::MAX_RATIO;
use crate::blocks::rope::Rope;
use crate::blocks::tensor::{Role, Scope, Tensor};
use crate::files::fields::{Fields, Result};

/// Cuts the positions into blocks of `block`, and chooses the `top_k` complete blocks with the largest
/// scores. A token attends to their positions, and to those after the last complete block. Of equal
/// scores, the earlier block is chosen.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Indexer {
    /// The number of positions that share a key. It is 1 unless the indexer is pooled.
    pub block: usize,
    /// How many blocks are chosen.
    pub top_k: usize,
    /// Where the scores come from.
    pub kind: IndexerKind,
}

/// Where an [`Indexer`] gets its scores.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum IndexerKind {
    /// From queries that are made of MLA's query latent.
    Latent(Box<LatentIndexer>),
    /// From one projection of the layer's input.
    Fused(Box<FusedIndexer>),
    /// It computes none, and takes the choice of the last layer that made one, which has the same
    /// `block` and `top_k`.
    Shared,
}

/// The queries of an indexer. A key `k` scores `Σₕ (weights · u)ₕ · relu(qₕ · k) / √(heads · head_dim)`,
/// where `u` is the layer's normed input.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct IndexQueries {
    /// The number of queries.
    pub heads: usize,
    /// The width of a query and of a key.
    pub head_dim: usize,
    /// The projection of the normed query latent, `[heads · head_dim, q_rank]`.
    pub q: Tensor,
    /// The projection to each head's weight, `[heads, hidden]`.
    pub weights: Tensor,
}

/// DeepSeek's lightning indexer. A position's key is `LayerNorm(k · u)`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LatentIndexer {
    /// The queries, and how they score a key.
    pub queries: IndexQueries,
    /// `[head_dim, hidden]`.
    pub k: Tensor,
    /// The weight of the LayerNorm, `[head_dim]`.
    pub k_norm: Tensor,
    /// The bias of the LayerNorm, `[head_dim]`.
    pub k_bias: Tensor,
    /// The epsilon of the LayerNorm.
    pub norm_eps: f32,
    /// How the first channels of the queries and keys are rotated, if they are. Never with `pooling`.
    pub rope: Option<Rope>,
    /// How a block's keys become one. It is present whenever a block has several positions.
    pub pooling: Option<KeyPooling>,
}

/// A block's key is `Σᵢ aᵢ ⊙ kᵢ`, with `a = softmaxᵢ(gate · uᵢ + position_bias[i])` for each channel.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct KeyPooling {
    /// `[head_dim, hidden]`.
    pub gate: Tensor,
    /// `[block, head_dim]`.
    pub position_bias: Tensor,
}

/// Qwen's indexer. A block's key is the norm of the mean of its raw keys, rotated to the block's first
/// position, and scores `Σₕ relu(qₕ · k)`. The norms take the model's epsilon and offset.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FusedIndexer {
    /// The number of queries.
    pub heads: usize,
    /// The width of a query and of a key.
    pub head_dim: usize,
    /// The queries and then the raw key, `[(heads + 1) · head_dim, hidden]`.
    pub qk: Tensor,
    /// The norm of each query, `[head_dim]`.
    pub q_norm: Tensor,
    /// The norm of a block's key, `[head_dim]`.
    pub k_norm: Tensor,
    /// How the first channels of the queries and keys are rotated, after the norms.
    pub rope: Rope,
}

impl Indexer {
    /// The most positions that a token attends to.
    pub fn most_positions(&self) -> usize {
        (self.top_k + 1) * self.block - 1
    }

    /// Reads `block` and `top_k` from the keys for a block's size and for the budget in positions.
    pub(crate) fn pooled_sizes(
        text: &Fields,
        block_key: &str,
        budget_key: &str,
    ) -> Result<(usize, usize)> {
        let (block, budget) = (text.required_int(block_key, 1..=MAX_RATIO)?, text.dim(budget_key)?);
        if !budget.is_multiple_of(block) {
            return Err(
                text.invalid(budget_key, format!("must be whole blocks of {block} positions"))
            );
        }
        Ok((block, budget / block))
    }

    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        match &self.kind {
            IndexerKind::Latent(own) => {
                let mut all = own.queries.tensors().to_vec();
                all.extend([&own.k, &own.k_norm, &own.k_bias]);
                all.extend(own.pooling.iter().flat_map(|pool| [&pool.gate, &pool.position_bias]));
                all
            }
            IndexerKind::Fused(own) => vec![&own.qk, &own.q_norm, &own.k_norm],
            IndexerKind::Shared => Vec::new(),
        }
    }
}

impl IndexQueries {
    /// The queries whose tensors are under `at`. `q_a` is the projection to the query latent.
    pub(crate) fn new(at: &Scope, q_a: &Tensor, heads: usize, head_dim: usize) -> Self {
        Self {
            heads,
            head_dim,
            q: at.matrix("wq_b", heads * head_dim, q_a.rows()),
            weights: at.weight("weights_proj", &[heads, q_a.cols()], Role::Steering),
        }
    }

    pub(super) fn tensors(&self) -> [&Tensor; 2] {
        [&self.q, &self.weights]
    }
}

impl LatentIndexer {
    /// The indexer whose tensors are under `at`, without rotation or pooling.
    pub(crate) fn new(at: &Scope, queries: IndexQueries) -> Self {
        let (head_dim, hidden) = (queries.head_dim, queries.weights.cols());
        Self {
            queries,
            k: at.weight("wk", &[head_dim, hidden], Role::Steering),
            k_norm: at.norm("k_norm", head_dim),
            k_bias: at.bare("k_norm.bias", &[head_dim], Role::Bias),
            norm_eps: 1e-6,
            rope: None,
            pooling: None,
        }
    }
}
