//! Grouped-query attention (GQA), in which several query heads share one head of keys and values.

use crate::blocks::rope;
use crate::blocks::tensor::{Scope, Tensor};
use crate::files::fields::{Fields, Result};

/// Grouped-query attention. Channel `i` of a head rotates with channel `i + head_dim / 2`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gqa {
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads, which divides `heads`.
    pub kv_heads: usize,
    /// The width of a head, an even number.
    pub head_dim: usize,
    /// The base of the rotary frequencies.
    pub rope_theta: f32,
    /// The only factor between `q · k` and the score.
    pub scale: f32,
    /// `[heads · head_dim, hidden]`.
    pub q: Tensor,
    /// `[kv_heads · head_dim, hidden]`.
    pub k: Tensor,
    /// `[kv_heads · head_dim, hidden]`.
    pub v: Tensor,
    /// `[hidden, heads · head_dim]`.
    pub out: Tensor,
    /// The norms of the queries and the keys, in a model that has them.
    pub qk_norm: Option<QkNorm>,
}

/// QK-norm: an RMS norm of each head's query and key, before they are rotated. All heads share the
/// same weights.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QkNorm {
    /// `[head_dim]`.
    pub q: Tensor,
    /// `[head_dim]`.
    pub k: Tensor,
}

impl Gqa {
    /// Reads the block from a config, with the usual scale of `1 / √head_dim`. Its tensors are named
    /// under `at`.
    pub(crate) fn from_config(text: &Fields, at: &Scope, hidden: usize) -> Result<Self> {
        let heads = text.dim("num_attention_heads")?;
        let kv_heads = text.optional_dim("num_key_value_heads")?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            return Err(
                text.invalid("num_key_value_heads", format!("must divide the {heads} heads"))
            );
        }
        let head_dim = text.optional_dim("head_dim")?.unwrap_or(hidden / heads);
        if head_dim == 0 || !head_dim.is_multiple_of(2) {
            let reason = format!("gives heads of width {head_dim}, which cannot rotate in pairs");
            return Err(text.invalid(text.either("num_attention_heads", "head_dim"), reason));
        }
        Ok(Self {
            heads,
            kv_heads,
            head_dim,
            rope_theta: rope::theta(text)?,
            scale: (head_dim as f32).sqrt().recip(),
            q: at.matrix("q_proj", heads * head_dim, hidden),
            k: at.matrix("k_proj", kv_heads * head_dim, hidden),
            v: at.matrix("v_proj", kv_heads * head_dim, hidden),
            out: at.matrix("o_proj", hidden, heads * head_dim),
            qk_norm: None,
        })
    }

    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        let mut all = vec![&self.q, &self.k, &self.v];
        all.extend(self.qk_norm.iter().flat_map(|norm| [&norm.q, &norm.k]));
        all.push(&self.out);
        all
    }
}
