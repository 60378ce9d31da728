//! Gated DeltaNet, a gated linear recurrence with one decay for each head.

use crate::blocks::tensor::{Role, Scope, Tensor};
use crate::files::fields::{Fields, Result};

/// Gated DeltaNet. Below, `K = key_heads · key_dim` and `V = value_heads · value_dim`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeltaNet {
    /// The number of heads of queries and keys, which divides `value_heads`.
    pub key_heads: usize,
    /// The width of a query and of a key.
    pub key_dim: usize,
    /// The number of heads of values. Each key head serves an equal run of them.
    pub value_heads: usize,
    /// The width of a value.
    pub value_dim: usize,
    /// The number of taps of the short convolution.
    pub conv_kernel: usize,
    /// Whether the output is gated by `σ(z)`, and not by `silu(z)`.
    pub has_sigmoid_gate: bool,
    /// How the rows of `projections` are arranged.
    pub layout: DeltaNetLayout,
    /// The projections of the input, as `layout` lists them. Each has `hidden` columns.
    pub projections: Vec<Tensor>,
    /// The convolution of all queries, then all keys, then all values, `[2K + V, 1, conv_kernel]`.
    /// The last tap is the current token's.
    pub conv: Tensor,
    /// The bias of the decay, `[value_heads]`.
    pub dt_bias: Tensor,
    /// `ln A`, `[value_heads]`.
    pub a_log: Tensor,
    /// The norm that all heads' outputs share, `[value_dim]`. Its weight is used as it is stored,
    /// whatever the model's other norms add to theirs.
    pub out_norm: Tensor,
    /// The output projection, `[hidden, V]`.
    pub out: Tensor,
}

/// How a [`DeltaNet`] arranges its queries `q`, keys `k`, values `v`, output gate `z`, update
/// strength `b` and decay `a`. The last two are one number for each value head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeltaNetLayout {
    /// Four projections: `qkv` with all queries, all keys and all values, then `z`, `b` and `a`.
    Separate,
    /// Two projections. For each key head in turn, `qkvz` has its query, its key, and its value
    /// heads' `v` and then their `z`. Likewise `ba` has their `b` and then their `a`.
    ByKeyHead,
}

impl DeltaNet {
    /// Reads the block from a config. Its tensors are named under `at`.
    pub(crate) fn from_config(
        text: &Fields,
        at: &Scope,
        hidden: usize,
        layout: DeltaNetLayout,
    ) -> Result<Self> {
        let key_heads = text.dim("linear_num_key_heads")?;
        let value_heads = text.dim("linear_num_value_heads")?;
        if !value_heads.is_multiple_of(key_heads) {
            let reason = format!("must divide the {value_heads} value heads");
            return Err(text.invalid("linear_num_key_heads", reason));
        }
        let key_dim = text.dim("linear_key_head_dim")?;
        let value_dim = text.dim("linear_value_head_dim")?;
        let conv_kernel = text.required_int("linear_conv_kernel_dim", 1..=64)?;
        // `hidden_act` is also the activation that follows the convolution.
        if !matches!(text.text("hidden_act")?, None | Some("silu" | "swish")) {
            return Err(text.unsupported("hidden_act"));
        }
        let has_sigmoid_gate = match text.text("output_gate_type")? {
            None | Some("silu" | "swish") => false,
            Some("sigmoid") => true,
            Some(_) => return Err(text.unsupported("output_gate_type")),
        };
        let values = value_heads * value_dim;
        let channels = 2 * key_heads * key_dim + values;
        let projections: &[_] = match layout {
            DeltaNetLayout::Separate => {
                &[("qkv", channels), ("z", values), ("b", value_heads), ("a", value_heads)]
            }
            DeltaNetLayout::ByKeyHead => &[("qkvz", channels + values), ("ba", 2 * value_heads)],
        };
        let projection = |&(name, rows)| at.matrix(&format!("in_proj_{name}"), rows, hidden);
        Ok(Self {
            key_heads,
            key_dim,
            value_heads,
            value_dim,
            conv_kernel,
            has_sigmoid_gate,
            layout,
            projections: projections.iter().map(projection).collect(),
            conv: at.weight("conv1d", &[channels, 1, conv_kernel], Role::Convolution),
            dt_bias: at.bare("dt_bias", &[value_heads], Role::DecayBias),
            a_log: at.bare("A_log", &[value_heads], Role::DecayLog),
            out_norm: at.norm("norm", value_dim),
            out: at.matrix("out_proj", hidden, values),
        })
    }

    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        let rest = [&self.conv, &self.dt_bias, &self.a_log, &self.out_norm, &self.out];
        self.projections.iter().chain(rest).collect()
    }
}
