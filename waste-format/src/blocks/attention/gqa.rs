//! Grouped-query attention (GQA), in which several query heads share one head of keys and values.

use super::indexer::Indexer;
use crate::blocks::rope::Rope;
use crate::blocks::tensor::{Role, Scope, Tensor};
use crate::files::fields::{Fields, Result};

/// Grouped-query attention with rotary positions.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gqa {
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads, which divides `heads`.
    pub kv_heads: usize,
    /// The width of a head, an even number.
    pub head_dim: usize,
    /// The base of the rotary frequencies, as in [`rope`](Self::rope).
    pub rope_theta: f32,
    /// How the first channels of each head are rotated.
    pub rope: Rope,
    /// The only factor between `q · k` and the score.
    pub scale: f32,
    /// `[heads · head_dim, hidden]`, or twice the rows with an [output gate](Self::has_output_gate).
    pub q: Tensor,
    /// `[kv_heads · head_dim, hidden]`.
    pub k: Tensor,
    /// `[kv_heads · head_dim, hidden]`.
    pub v: Tensor,
    /// `[hidden, heads · head_dim]`.
    pub out: Tensor,
    /// The norms of the queries and the keys, in a model that has them.
    pub qk_norm: Option<QkNorm>,
    /// The biases of `q`, `k` and `v`.
    pub qkv_bias: Option<[Tensor; 3]>,
    /// The bias of `out`.
    pub out_bias: Option<Tensor>,
    /// Whether each head's rows of `q` are followed by as many of a gate, whose sigmoid multiplies
    /// that head's output.
    pub has_output_gate: bool,
    /// How many positions a token sees, its own included, if not all.
    pub window: Option<usize>,
    /// For each head, a score that joins its softmax and has a value of zero: `[heads]`.
    pub sinks: Option<Tensor>,
    /// What chooses the positions that a token sees, if it does not see all.
    pub indexer: Option<Indexer>,
}

/// QK-norm: an RMS norm of the queries and of the keys, before they are rotated. A norm of
/// `[head_dim]` acts on each head alone. One as wide as all heads acts on them together.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QkNorm {
    /// `[head_dim]` or `[heads · head_dim]`.
    pub q: Tensor,
    /// `[head_dim]` or `[kv_heads · head_dim]`.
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
        let rope = Rope::from_config(text, head_dim)?;
        Ok(Self {
            heads,
            kv_heads,
            head_dim,
            rope_theta: rope.theta,
            rope,
            scale: (head_dim as f32).sqrt().recip(),
            q: at.matrix("q_proj", heads * head_dim, hidden),
            k: at.matrix("k_proj", kv_heads * head_dim, hidden),
            v: at.matrix("v_proj", kv_heads * head_dim, hidden),
            out: at.matrix("o_proj", hidden, heads * head_dim),
            qk_norm: None,
            qkv_bias: None,
            out_bias: None,
            has_output_gate: false,
            window: None,
            sinks: None,
            indexer: None,
        })
    }

    /// Adds `q_norm` and `k_norm` under `at`, which act on each head alone.
    pub(crate) fn add_head_norms(&mut self, at: &Scope) {
        let [q, k] = ["q_norm", "k_norm"].map(|name| at.norm(name, self.head_dim));
        self.qk_norm = Some(QkNorm { q, k });
    }

    /// Adds the output gate, which doubles the rows of `q`.
    pub(crate) fn add_output_gate(&mut self) {
        self.has_output_gate = true;
        self.q.shape[0] *= 2;
    }

    /// Adds the biases of `q`, `k` and `v`, whose shapes must be final.
    pub(crate) fn add_qkv_biases(&mut self) {
        self.qkv_bias = Some([&self.q, &self.k, &self.v].map(bias_of));
    }

    /// Adds the bias of `out`.
    pub(crate) fn add_out_bias(&mut self) {
        self.out_bias = Some(bias_of(&self.out));
    }

    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        let mut all = vec![&self.q, &self.k, &self.v];
        all.extend(self.qkv_bias.iter().flatten());
        all.extend(self.qk_norm.iter().flat_map(|norm| [&norm.q, &norm.k]));
        all.extend(&self.sinks);
        all.extend(self.indexer.iter().flat_map(Indexer::tensors));
        all.push(&self.out);
        all.extend(&self.out_bias);
        all
    }
}

/// The tensor `X.bias` of the projection `X.weight`.
fn bias_of(weight: &Tensor) -> Tensor {
    let scope = Scope(weight.name.trim_end_matches("weight").to_owned());
    scope.bare("bias", &[weight.rows()], Role::Bias)
}
