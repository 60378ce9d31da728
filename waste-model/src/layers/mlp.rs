//! A resident MLP: a dense layer's, or a shared expert.

use waste_format::model as spec;
use waste_kernels::Activation;

use crate::batch::Context;
use crate::scratch::{Arena, Needs};
use crate::supported::refused;
use crate::trunk::{Binder, Weight};

pub(super) struct Mlp {
    gate: Weight,
    up: Weight,
    down: Weight,
    activation: Activation,
}

pub(crate) fn activation(model: &spec::Model) -> Activation {
    match model.activation {
        spec::Activation::Silu => Activation::Silu,
        spec::Activation::Situ { beta, linear_beta } => {
            Activation::Situ { gate_bound: beta, up_bound: linear_beta }
        }
        other => refused(&other),
    }
}

impl Mlp {
    pub fn needs(mlp: &spec::Mlp, needs: &mut Needs) {
        needs.arena([needs.tokens * mlp.inner; 2]);
    }

    pub fn bind(model: &spec::Model, mlp: &spec::Mlp, binder: &mut Binder) -> Self {
        let [gate, up, down] = [&mlp.gate, &mlp.up, &mlp.down].map(|tensor| binder.matrix(tensor));
        Self { gate, up, down, activation: activation(model) }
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
