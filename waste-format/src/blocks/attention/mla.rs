//! Multi-head latent attention (MLA), whose KV cache holds one narrow latent for each position.

use super::indexer::Indexer;
use crate::blocks::norm::NormedProjection;
use crate::blocks::rope::Rope;
use crate::blocks::tensor::{Scope, Tensor};
use crate::files::fields::{Fields, MAX_DIM, Result};

/// Multi-head latent attention.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Mla {
    /// The number of heads.
    pub heads: usize,
    /// The width of the cached latent.
    pub kv_rank: usize,
    /// The part of a head's key that comes from the latent.
    pub nope_dim: usize,
    /// The part of the key that all heads share. It may be 0.
    pub rope_dim: usize,
    /// How that part of the keys and queries is rotated, if it is.
    pub rope: Option<Rope>,
    /// The factor of every score, beyond the usual `1 / √(nope_dim + rope_dim)`.
    pub score_factor: f32,
    /// The width of a head's values.
    pub v_dim: usize,
    /// The epsilon of the query and latent norms, which is not the model's.
    pub norm_eps: f32,
    /// The first factor of a low-rank query projection.
    pub q_a: Option<NormedProjection>,
    /// The query projection, with `heads · (nope_dim + rope_dim)` rows. It takes the output of
    /// `q_a` if there is one.
    pub q: Tensor,
    /// The projection to the latent and the shared key, `[kv_rank + rope_dim, hidden]`.
    pub kv_a: Tensor,
    /// The norm of the latent, `[kv_rank]`.
    pub kv_norm: Tensor,
    /// Each head's key rows, then its value rows: `[heads · (nope_dim + v_dim), kv_rank]`.
    pub kv_b: Tensor,
    /// The sigmoid output gate, `[heads · v_dim, hidden]`.
    pub gate: Option<Tensor>,
    /// The output projection, `[hidden, heads · v_dim]`.
    pub out: Tensor,
    /// What chooses the positions that a token sees, if it does not see all.
    pub indexer: Option<Indexer>,
}

impl Mla {
    /// Reads the block from a config, without RoPE. Its tensors are named under `at`.
    pub(crate) fn from_config(text: &Fields, at: &Scope, hidden: usize) -> Result<Self> {
        let heads = text.dim("num_attention_heads")?;
        if text.optional_dim("num_key_value_heads")?.is_some_and(|kv_heads| kv_heads != heads) {
            return Err(text.unsupported("num_key_value_heads"));
        }
        let kv_rank = text.dim("kv_lora_rank")?;
        let (nope_dim, v_dim) = (text.dim("qk_nope_head_dim")?, text.dim("v_head_dim")?);
        let rope_dim = text.required_int("qk_rope_head_dim", 0..=MAX_DIM)?;
        let q_rank = text.optional_dim("q_lora_rank")?;
        let q_name = if q_rank.is_some() { "q_b_proj" } else { "q_proj" };
        let gated = text.flag("mla_use_output_gate", false)?;
        Ok(Self {
            heads,
            kv_rank,
            nope_dim,
            rope_dim,
            rope: None,
            score_factor: 1.0,
            v_dim,
            norm_eps: 1e-6,
            q_a: q_rank.map(|rank| NormedProjection {
                proj: at.matrix("q_a_proj", rank, hidden),
                norm: at.norm("q_a_layernorm", rank),
            }),
            q: at.matrix(q_name, heads * (nope_dim + rope_dim), q_rank.unwrap_or(hidden)),
            kv_a: at.matrix("kv_a_proj_with_mqa", kv_rank + rope_dim, hidden),
            kv_norm: at.norm("kv_a_layernorm", kv_rank),
            kv_b: at.matrix("kv_b_proj", heads * (nope_dim + v_dim), kv_rank),
            gate: gated.then(|| at.matrix("g_proj", heads * v_dim, hidden)),
            out: at.matrix("o_proj", hidden, heads * v_dim),
            indexer: None,
        })
    }

    /// Adds the RoPE that a config describes, whose pairs are interleaved unless it says otherwise.
    pub(crate) fn add_rope(&mut self, text: &Fields) -> Result<()> {
        if !self.rope_dim.is_multiple_of(2) {
            return Err(text.invalid("qk_rope_head_dim", "must be even, to rotate in pairs"));
        }
        let interleaved = text.flag("rope_interleave", true)?;
        let rope = Rope { interleaved, ..Rope::from_config(text, self.rope_dim)? };
        self.score_factor = rope.yarn.map_or(1.0, |yarn| yarn.mla_score_factor);
        self.rope = Some(rope);
        Ok(())
    }

    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        let mut all: Vec<_> = self.q_a.iter().flat_map(|q_a| [&q_a.proj, &q_a.norm]).collect();
        all.extend([&self.q, &self.kv_a, &self.kv_norm, &self.kv_b]);
        all.extend(self.indexer.iter().flat_map(Indexer::tensors));
        all.extend(&self.gate);
        all.push(&self.out);
        all
    }
}
