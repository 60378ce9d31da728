//! The three kinds of attention.

use super::Tensor;

/// A layer's attention.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attention {
    /// Kimi Delta Attention: a gated linear recurrence.
    Kda(Box<Kda>),
    /// Multi-head latent attention, with no positional encoding.
    Mla(Box<Mla>),
    /// Grouped-query attention with rotary positions.
    Gqa(Box<Gqa>),
}

/// Kimi Delta Attention. Below, `C = heads · head_dim`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Kda {
    /// The number of heads.
    pub heads: usize,
    /// The width of a head's keys and of its values.
    pub head_dim: usize,
    /// The number of taps of the short convolutions.
    pub conv_kernel: usize,
    /// `λ` of the bounded decay `λ · σ(A · z)`. Without it the decay is `−A · softplus(z)`.
    pub gate_lower_bound: Option<f32>,
    /// The query projection, `[C, hidden]`.
    pub q: Tensor,
    /// The key projection, `[C, hidden]`.
    pub k: Tensor,
    /// The value projection, `[C, hidden]`.
    pub v: Tensor,
    /// The query convolution, `[C, 1, conv_kernel]`. The last tap is the current token's.
    pub q_conv: Tensor,
    /// The key convolution.
    pub k_conv: Tensor,
    /// The value convolution.
    pub v_conv: Tensor,
    /// The first factor of the decay projection, `[head_dim, hidden]`.
    pub decay_a: Tensor,
    /// The second factor of the decay projection, `[C, head_dim]`.
    pub decay_b: Tensor,
    /// The bias of the decay projection, `[C]`.
    pub dt_bias: Tensor,
    /// `ln A`, `[heads]`.
    pub a_log: Tensor,
    /// The projection to each head's update strength, `[heads, hidden]`.
    pub beta: Tensor,
    /// The first factor of a low-rank output gate, `[head_dim, hidden]`.
    pub gate_a: Option<Tensor>,
    /// The output gate: `[C, head_dim]` after `gate_a`, else `[C, hidden]`.
    pub gate: Tensor,
    /// The norm that all heads' outputs share, `[head_dim]`.
    pub out_norm: Tensor,
    /// The output projection, `[hidden, C]`.
    pub out: Tensor,
}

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
    /// The part of the key that all heads share. It is never rotated, and may be 0.
    pub rope_dim: usize,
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
}

/// A projection followed by an RMS norm.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct NormedProjection {
    /// `[rank, hidden]`.
    pub proj: Tensor,
    /// `[rank]`.
    pub norm: Tensor,
}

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
}

impl Attention {
    /// Its tensors.
    pub fn tensors(&self) -> Vec<&Tensor> {
        let mut all = Vec::new();
        match self {
            Self::Kda(a) => {
                all.extend([&a.q, &a.k, &a.v, &a.q_conv, &a.k_conv, &a.v_conv]);
                all.extend([&a.decay_a, &a.decay_b, &a.dt_bias, &a.a_log, &a.beta]);
                all.extend(&a.gate_a);
                all.extend([&a.gate, &a.out_norm, &a.out]);
            }
            Self::Mla(a) => {
                all.extend(a.q_a.iter().flat_map(|q_a| [&q_a.proj, &q_a.norm]));
                all.extend([&a.q, &a.kv_a, &a.kv_norm, &a.kv_b]);
                all.extend(&a.gate);
                all.push(&a.out);
            }
            Self::Gqa(a) => all.extend([&a.q, &a.k, &a.v, &a.out]),
        }
        all
    }
}
