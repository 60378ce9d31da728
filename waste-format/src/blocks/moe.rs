//! A mixture of experts (MoE).

pub(crate) use super::expert_source::ExpertNaming;
use super::mlp::Mlp;
use super::router::Router;
use super::tensor::Tensor;
use crate::files::fields::{Fields, MAX_DIM, Result};
use crate::formats::VECTOR;

/// A mixture of experts. All such layers of a model have the same dimensions.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Moe {
    /// The number of routed experts.
    pub experts: usize,
    /// How many of them a token uses.
    pub top_k: usize,
    /// The width of an expert's input and output: the latent's, else the model's.
    pub width: usize,
    /// An expert's inner width.
    pub inner: usize,
    /// What chooses and weighs the experts.
    pub router: Router,
    /// The biases of the routed experts.
    pub biases: Option<ExpertBiases>,
    /// The projections around the routed experts.
    pub latent: Option<Latent>,
    /// The expert that every token uses.
    pub shared: Option<Mlp>,
    /// The shared expert's output is multiplied by `σ(shared_gate · x)`: `[1, hidden]`.
    pub shared_gate: Option<Tensor>,
    pub(crate) naming: ExpertNaming,
}

/// What each routed expert adds to its three products. They are kept in the trunk.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ExpertBiases {
    /// `[experts, 2 · inner]`. The even columns are the gate's, and the odd ones the up projection's.
    pub gate_up: Tensor,
    /// `[experts, width]`. It is added before the routing weight is applied.
    pub down: Tensor,
}

/// `up · norm(Σ wₑ · expertₑ(down · x))`
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Latent {
    /// `[width, hidden]`.
    pub down: Tensor,
    /// `[width]`.
    pub norm: Option<Tensor>,
    /// `[hidden, width]`.
    pub up: Tensor,
}

impl Moe {
    /// Routed experts alone, with no shared expert and no latent projections.
    pub(crate) fn new(sizes: MoeSizes<usize>, router: Router, naming: ExpertNaming) -> Self {
        let MoeSizes { experts, top_k, width, inner } = sizes;
        Self {
            experts,
            top_k,
            width,
            inner,
            router,
            biases: None,
            latent: None,
            shared: None,
            shared_gate: None,
            naming,
        }
    }

    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        let mut all = vec![&self.router.weight];
        all.extend(&self.router.logit_bias);
        all.extend(&self.router.bias);
        all.extend(&self.router.expert_ids);
        all.extend(self.biases.iter().flat_map(|biases| [&biases.gate_up, &biases.down]));
        all.extend(self.shared.iter().flat_map(Mlp::tensors));
        all.extend(&self.shared_gate);
        if let Some(latent) = &self.latent {
            all.push(&latent.down);
            all.extend(&latent.norm);
            all.push(&latent.up);
        }
        all
    }
}

/// The sizes of a mixture of experts, or the config keys that hold them.
pub(crate) struct MoeSizes<T> {
    pub experts: T,
    pub top_k: T,
    pub width: T,
    pub inner: T,
}

impl MoeSizes<&str> {
    /// Reads the sizes under these keys.
    pub fn read(&self, text: &Fields) -> Result<MoeSizes<usize>> {
        // An expert's matrices are cut into whole vectors.
        let side = |key| match text.required_int(key, 1..=MAX_DIM)? {
            side if side % VECTOR == 0 => Ok(side),
            side => Err(text.invalid(key, format!("must be a multiple of {VECTOR}, not {side}"))),
        };
        let experts = text.required_int(self.experts, 1..=1 << 16)?;
        let top_k = text.required_int(self.top_k, 1..=experts)?;
        Ok(MoeSizes { experts, top_k, width: side(self.width)?, inner: side(self.inner)? })
    }
}
