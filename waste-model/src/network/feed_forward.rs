//! The kinds of feed-forward block.

use waste_format::model as spec;

use super::architecture::Architecture;
use super::mlp::Mlp;
use super::moe::Moe;
use super::router::RouterKind;
use crate::compute::ScratchSizes;
use crate::weights::formats::ExpertViewer;
use crate::weights::trunk::TrunkLoader;
use crate::{Error, Result};

/// The description of a layer's feed-forward block, from which its memory is planned.
#[derive(Clone, Copy)]
pub(crate) enum FeedForwardKind<'a> {
    Dense(&'a spec::Mlp),
    Moe(&'a spec::Moe, RouterKind),
}

/// A layer's feed-forward block, bound to its weights.
pub(crate) enum FeedForward {
    Dense(Box<Mlp>),
    Moe(Box<Moe>),
}

impl<'a> FeedForwardKind<'a> {
    pub fn of(block: &'a spec::FeedForward) -> Result<Self> {
        match block {
            spec::FeedForward::Dense(mlp) => Ok(Self::Dense(mlp)),
            spec::FeedForward::Moe(moe) => Ok(Self::Moe(moe, RouterKind::of(&moe.router)?)),
            other => Err(Error::unsupported("feed-forward block", other)),
        }
    }

    pub fn reserve(self, architecture: &Architecture, sizes: &mut ScratchSizes) {
        match self {
            Self::Dense(mlp) => Mlp::reserve(mlp, sizes),
            Self::Moe(moe, _) => Moe::reserve(moe, &*architecture.expert_format, sizes),
        }
    }

    /// `viewer` is called only if the block has experts.
    pub fn bind(
        self,
        architecture: &Architecture,
        layer: usize,
        loader: &mut TrunkLoader,
        viewer: impl FnOnce() -> ExpertViewer,
    ) -> Result<FeedForward> {
        Ok(match self {
            Self::Dense(mlp) => {
                FeedForward::Dense(Mlp::bind(mlp, architecture.activation, loader).into())
            }
            Self::Moe(moe, router) => FeedForward::Moe(
                Moe::bind(architecture, layer, moe, router, loader, viewer())?.into(),
            ),
        })
    }
}
