//! A gated MLP, which serves as a dense feed-forward block and as a shared expert.

use super::tensor::{Scope, Tensor};
use crate::files::fields::{Fields, Result};

/// How an MLP combines its gate `g` and its up projection `p`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `g · σ(g) · p`
    Silu,
    /// `β₁ · tanh(g / β₁) · σ(g) · β₂ · tanh(p / β₂)`
    Situ {
        /// `β₁`.
        beta: f32,
        /// `β₂`. Without it the last factor is `p`.
        linear_beta: Option<f32>,
    },
    /// `ĝ · σ(α·ĝ) · (clamp(p, −λ, λ) + 1)`, where `ĝ = min(g, λ)`
    ClampedSwiglu {
        /// `α`.
        alpha: f32,
        /// `λ`.
        limit: f32,
    },
    /// `ĝ · σ(ĝ) · clamp(p, −λ, λ)`, where `ĝ = min(g, λ)`
    ClampedSilu {
        /// `λ`.
        limit: f32,
    },
}

/// `down · activation(gate · x, up · x)`
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Mlp {
    /// The inner width.
    pub inner: usize,
    /// `[inner, hidden]`.
    pub gate: Tensor,
    /// `[inner, hidden]`.
    pub up: Tensor,
    /// `[hidden, inner]`.
    pub down: Tensor,
}

impl Activation {
    pub(crate) fn from_config(text: &Fields) -> Result<Self> {
        match text.text("hidden_act")? {
            None | Some("silu" | "swish") => Ok(Self::Silu),
            Some("situ") => Ok(Self::Situ {
                beta: text.positive("activation_situ_beta")?.unwrap_or(1.0),
                linear_beta: text.positive("activation_situ_linear_beta")?,
            }),
            Some(_) => Err(text.unsupported("hidden_act")),
        }
    }

    /// SiLU, clamped at the config's `swiglu_limit`.
    pub(crate) fn clamped_silu(text: &Fields) -> Result<Self> {
        if Self::from_config(text)? != Self::Silu {
            return Err(text.unsupported("hidden_act"));
        }
        Ok(Self::ClampedSilu {
            limit: text.required("swiglu_limit", text.positive("swiglu_limit")?)?,
        })
    }
}

impl Mlp {
    /// The MLP whose tensors are `gate_proj`, `up_proj` and `down_proj` under `at`.
    pub(crate) fn new(at: &Scope, hidden: usize, inner: usize) -> Self {
        Self::named(at, ["gate_proj", "up_proj", "down_proj"], hidden, inner)
    }

    /// The same with other names for the three.
    pub(crate) fn named(
        at: &Scope,
        [gate, up, down]: [&str; 3],
        hidden: usize,
        inner: usize,
    ) -> Self {
        Self {
            inner,
            gate: at.matrix(gate, inner, hidden),
            up: at.matrix(up, inner, hidden),
            down: at.matrix(down, hidden, inner),
        }
    }

    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        vec![&self.gate, &self.up, &self.down]
    }
}
