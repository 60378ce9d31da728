//! An MLP of the trunk, which serves as a dense feed-forward block or as a shared expert.

use waste_format::model as spec;
use waste_kernels::Activation;

use crate::compute::{Arena, Context, ScratchSizes};
use crate::weights::trunk::{TrunkLoader, Weight};
use crate::{Error, Result};

/// A gated MLP, bound to its weights.
pub(crate) struct Mlp {
    gate: Weight,
    up: Weight,
    down: Weight,
    activation: Activation,
}

/// The activation of a model's MLPs and experts, or an error that names it.
pub(crate) fn activation(model: &spec::Model) -> Result<Activation> {
    match model.activation {
        spec::Activation::Silu => Ok(Activation::Silu),
        spec::Activation::Situ { beta, linear_beta } => {
            Ok(Activation::Situ { gate_bound: beta, up_bound: linear_beta })
        }
        spec::Activation::ClampedSwiglu { alpha, limit } => {
            Ok(Activation::ClampedSwiglu { alpha, limit })
        }
        spec::Activation::ClampedSilu { limit } => Ok(Activation::ClampedSilu { limit }),
        other => Err(Error::unsupported("activation", &other)),
    }
}

impl Mlp {
    pub fn reserve(mlp: &spec::Mlp, sizes: &mut ScratchSizes) {
        sizes.arena([sizes.tokens * mlp.inner; 2]);
    }

    pub fn bind(mlp: &spec::Mlp, activation: Activation, loader: &mut TrunkLoader) -> Self {
        let [gate, up, down] = [&mlp.gate, &mlp.up, &mlp.down].map(|tensor| loader.matrix(tensor));
        Self { gate, up, down, activation }
    }

    /// `out = down · activation(gate · x, up · x)`
    pub fn forward(&self, cx: &mut Context, x: &[f32], arena: &mut Arena, out: &mut [f32]) {
        let backend = cx.engine.backend();
        let [gate, up] = arena.take([cx.tokens * self.gate.rows(); 2]);
        cx.project(x, [(&self.gate, gate), (&self.up, up)]);
        cx.zip_rows(gate, up, |gate, up| backend.activate(self.activation, gate, up));
        cx.project(gate, [(&self.down, out)]);
    }
}
