//! The residual stream.
//!
//! Usually each block adds to one running sum, which needs no tensors. With attention residuals the
//! sum starts anew every few layers, and each block reads a learned mix of all the sums so far.

use super::tensor::{Role, Scope, Tensor};

/// One site of attention residuals: a softmax over `proj · rms(vᵢ, norm)` weighs the blocks `vᵢ`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Mixer {
    /// `[hidden]`.
    pub norm: Tensor,
    /// `[1, hidden]`.
    pub proj: Tensor,
}

impl Mixer {
    /// The mixer whose tensors are `{site}_res_norm` and `{site}_res_proj` under `at`.
    pub(crate) fn new(at: &Scope, site: &str, hidden: usize) -> Self {
        Self {
            norm: at.norm(&format!("{site}_res_norm"), hidden),
            proj: at.weight(&format!("{site}_res_proj"), &[1, hidden], Role::Mixer),
        }
    }
}

pub(super) fn mixer_tensors(mixer: &Option<Mixer>) -> impl Iterator<Item = &Tensor> {
    mixer.iter().flat_map(|mixer| [&mixer.norm, &mixer.proj])
}
