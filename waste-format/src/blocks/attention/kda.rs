//! Kimi Delta Attention (KDA), a gated linear recurrence.

use crate::blocks::tensor::{Role, Scope, Tensor};
use crate::files::fields::{Fields, Result};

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

impl Kda {
    /// Reads the block from a config's `linear_attn_config`. Its tensors are named under `at`.
    pub(crate) fn from_config(linear: &Fields, at: &Scope, hidden: usize) -> Result<Self> {
        let (heads, head_dim) = (linear.dim("num_heads")?, linear.dim("head_dim")?);
        let conv_kernel = linear.required_int("short_conv_kernel_size", 1..=64)?;
        let gate_lower_bound = linear.number("gate_lower_bound")?;
        if gate_lower_bound.is_some_and(|bound| bound >= 0.0) {
            return Err(linear.invalid("gate_lower_bound", "must be negative"));
        }
        let channels = heads * head_dim;
        let conv = |name| at.weight(name, &[channels, 1, conv_kernel], Role::Convolution);
        let (gate_a, gate) = if linear.flag("use_full_rank_gate", false)? {
            (None, at.matrix("g_proj", channels, hidden))
        } else {
            (
                Some(at.matrix("g_a_proj", head_dim, hidden)),
                at.matrix("g_b_proj", channels, head_dim),
            )
        };
        Ok(Self {
            heads,
            head_dim,
            conv_kernel,
            gate_lower_bound,
            q: at.matrix("q_proj", channels, hidden),
            k: at.matrix("k_proj", channels, hidden),
            v: at.matrix("v_proj", channels, hidden),
            q_conv: conv("q_conv1d"),
            k_conv: conv("k_conv1d"),
            v_conv: conv("v_conv1d"),
            decay_a: at.matrix("f_a_proj", head_dim, hidden),
            decay_b: at.matrix("f_b_proj", channels, head_dim),
            dt_bias: at.bare("dt_bias", &[channels], Role::DecayBias),
            a_log: at.bare("A_log", &[heads], Role::DecayLog),
            beta: at.matrix("b_proj", heads, hidden),
            gate_a,
            gate,
            out_norm: at.norm("o_norm", head_dim),
            out: at.matrix("o_proj", hidden, channels),
        })
    }

    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        let mut all = vec![&self.q, &self.k, &self.v, &self.q_conv, &self.k_conv, &self.v_conv];
        all.extend([&self.decay_a, &self.decay_b, &self.dt_bias, &self.a_log, &self.beta]);
        all.extend(&self.gate_a);
        all.extend([&self.gate, &self.out_norm, &self.out]);
        all
    }
}
