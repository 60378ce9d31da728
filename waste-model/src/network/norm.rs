//! RMS norms.

use waste_format::Tensor;
use waste_kernels::Backend;

use crate::Result;
use crate::compute::Context;
use crate::weights::trunk::TrunkLoader;

/// `weight ⊙ x / √(mean(x²) + epsilon)`
pub(crate) struct RmsNorm {
    pub weight: Vec<f32>,
    pub epsilon: f32,
}

impl RmsNorm {
    pub fn bind(weight: &Tensor, epsilon: f32, loader: &TrunkLoader) -> Result<Self> {
        let (mut weight, offset) = (loader.vector(weight)?, loader.model().norm_offset);
        weight.iter_mut().for_each(|weight| *weight += offset);
        Ok(Self { weight, epsilon })
    }

    pub fn width(&self) -> usize {
        self.weight.len()
    }

    /// Normalises one vector of its width.
    pub fn apply(&self, backend: Backend, x: &mut [f32]) {
        backend.rms_norm(x, &self.weight, self.epsilon);
    }

    /// Normalises each part of `len` values on its own, with its slice of the weight.
    pub fn apply_in_parts(&self, backend: Backend, x: &mut [f32], len: usize) {
        for (part, weight) in x.chunks_mut(len).zip(self.weight.chunks(len)) {
            backend.rms_norm(part, weight, self.epsilon);
        }
    }

    /// Normalises each run of `x` that is as wide as the norm, such as a head, on its own.
    pub fn apply_to_heads(&self, cx: &mut Context, x: &mut [f32]) {
        let backend = cx.engine.backend();
        cx.engine.for_rows(x, self.width(), |_, head| self.apply(backend, head));
    }

    /// Normalises the start of each token's row of `x`. Any columns past its width stay as they are.
    pub fn apply_to_rows(&self, cx: &mut Context, x: &mut [f32]) {
        let (backend, cols) = (cx.engine.backend(), x.len() / cx.tokens);
        cx.engine.for_rows(x, cols, |_, row| self.apply(backend, &mut row[..self.width()]));
    }
}
