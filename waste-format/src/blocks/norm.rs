//! RMS norms. A norm is described by its weight, a [`Tensor`], and uses the model's epsilon.

use super::tensor::Tensor;
use crate::files::fields::{Fields, Result};

/// A projection followed by an RMS norm.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct NormedProjection {
    /// `[rank, hidden]`.
    pub proj: Tensor,
    /// `[rank]`.
    pub norm: Tensor,
}

/// The epsilon that a config gives to its norms.
pub(crate) fn epsilon(text: &Fields) -> Result<f32> {
    match text.positive("rms_norm_eps")?.unwrap_or(1e-6) {
        1.0.. => Err(text.invalid("rms_norm_eps", "must be below 1")),
        epsilon => Ok(epsilon),
    }
}
