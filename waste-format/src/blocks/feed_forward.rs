//! The kinds of feed-forward block.

use super::mlp::Mlp;
use super::moe::Moe;
use super::tensor::{Scope, Tensor};
use crate::files::fields::{Fields, Result};

/// A layer's feed-forward block.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum FeedForward {
    /// One MLP.
    Dense(Box<Mlp>),
    /// Routed experts.
    Moe(Box<Moe>),
}

impl FeedForward {
    /// The dense block of the layer at `at`, with the usual name and the config's `intermediate_size`.
    pub(crate) fn dense(text: &Fields, at: &Scope, hidden: usize) -> Result<Self> {
        Ok(Self::Dense(Mlp::new(&at.child("mlp"), hidden, text.dim("intermediate_size")?).into()))
    }

    /// Its trunk tensors.
    pub fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Dense(mlp) => mlp.tensors(),
            Self::Moe(moe) => moe.tensors(),
        }
    }

    /// The trunk matrices whose results are added to the residual stream.
    pub(crate) fn outputs(&self) -> Vec<&Tensor> {
        match self {
            Self::Dense(mlp) => vec![&mlp.down],
            Self::Moe(moe) => {
                let shared = moe.shared.iter().map(|mlp| &mlp.down);
                shared.chain(moe.latent.iter().map(|latent| &latent.up)).collect()
            }
        }
    }
}
