//! Dense and mixture-of-experts feed-forward blocks.

use super::Tensor;
use crate::Part;

/// A layer's feed-forward block.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum FeedForward {
    /// One MLP.
    Dense(Box<Mlp>),
    /// Routed experts.
    Moe(Box<Moe>),
}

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
    /// The projections around the routed experts.
    pub latent: Option<Latent>,
    /// The expert that every token uses.
    pub shared: Option<Mlp>,
    pub(super) naming: ExpertNaming,
}

/// Chooses the experts with the largest `score + bias`, and weighs them by score alone.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Router {
    /// How logits become scores.
    pub kind: RouterKind,
    /// `[experts, hidden]`.
    pub weight: Tensor,
    /// `[experts]`.
    pub bias: Option<Tensor>,
    /// Present only where grouping excludes some experts.
    pub groups: Option<Groups>,
    /// Whether the chosen weights are divided by their sum plus 1e-20.
    pub renormalize: bool,
    /// The last factor of every weight.
    pub scale: f32,
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RouterKind {
    /// A sigmoid of each.
    Sigmoid,
    /// A softmax over all experts.
    Softmax,
    /// The largest logits are chosen, and a softmax over those alone weighs them.
    TopKSoftmax,
}

/// Grouped routing: runs of consecutive experts are rated by their two best biased scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Groups {
    /// The number of runs. Each has the same size, at least 2.
    pub count: usize,
    /// How many runs stay eligible. They hold at least `top_k` experts.
    pub keep: usize,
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

/// How a checkpoint names a layer's experts.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum ExpertNaming {
    /// One tensor per expert and part, under this prefix.
    Separate(String),
    /// All experts in two tensors.
    Fused { gate_up: String, down: String },
}

/// Where a checkpoint keeps one matrix of one expert.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertSource {
    /// The tensor that holds it.
    pub name: String,
    /// That tensor's shape.
    pub shape: Vec<usize>,
    /// The matrix's first row, when the tensor is seen as rows of its last dimension.
    pub first_row: usize,
}

impl Moe {
    /// Where a checkpoint keeps `part` of `expert`.
    pub fn source(&self, expert: usize, part: Part) -> ExpertSource {
        let (rows, cols) = part.shape(self.width, self.inner);
        let (name, shape, first_row) = match (&self.naming, part) {
            (ExpertNaming::Separate(prefix), _) => {
                let matrix = ["w1", "w3", "w2"][part as usize];
                (format!("{prefix}{expert}.{matrix}.weight"), vec![rows, cols], 0)
            }
            (ExpertNaming::Fused { down, .. }, Part::Down) => {
                (down.clone(), vec![self.experts, rows, cols], expert * rows)
            }
            (ExpertNaming::Fused { gate_up, .. }, Part::Gate | Part::Up) => {
                let first_row = (2 * expert + part as usize) * rows;
                (gate_up.clone(), vec![self.experts, 2 * rows, cols], first_row)
            }
        };
        ExpertSource { name, shape, first_row }
    }
}

impl FeedForward {
    /// Its trunk tensors.
    pub fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Dense(mlp) => vec![&mlp.gate, &mlp.up, &mlp.down],
            Self::Moe(moe) => {
                let mut all = vec![&moe.router.weight];
                all.extend(&moe.router.bias);
                all.extend(moe.shared.iter().flat_map(|mlp| [&mlp.gate, &mlp.up, &mlp.down]));
                if let Some(latent) = &moe.latent {
                    all.push(&latent.down);
                    all.extend(&latent.norm);
                    all.push(&latent.up);
                }
                all
            }
        }
    }
}
