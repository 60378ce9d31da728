//! RMS norms.

use waste_format::Tensor;
use waste_kernels::Backend;

use crate::Result;
use crate::compute::Context;
use crate::weights::trunk::TrunkLoader;

/// `weight ⊙ x / √(mean(x²) + epsilon)`
pub(crate) struct RmsNorm {
    weight: Vec<f32>,
    pub epsilon: f32,
}

impl RmsNorm {
    pub fn bind(weight: &Tensor, epsilon: f32, loader: &TrunkLoader) -> Result<Self> {
        Ok(Self { weight: loader.vector(weight)?, epsilon })
    }

    pub fn width(&self) -> usize {
        self.weight.len()
    }

    /// Normalises one vector of its width.
    pub fn apply(&self, backend: Backend, x: &mut [f32]) {
        backend.rms_norm(x, &self.weight, self.epsilon);
    }

    /// Normalises each head of `x` on its own. A head is as wide as the norm.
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
