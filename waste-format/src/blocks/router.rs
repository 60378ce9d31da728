//! Routers, which choose a token's experts and weigh them.

use super::moe::MoeSizes;
use super::tensor::{Role, Scope, Tensor};
use crate::FieldError;
use crate::files::fields::{Fields, MAX_DIM, Result};

/// Chooses the experts with the largest `score + bias`, and weighs them by score alone.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Router {
    /// How logits become scores.
    pub kind: RouterKind,
    /// `[experts, hidden]`.
    pub weight: Tensor,
    /// `[experts]`. It is added to the logits, and so changes both the choice and the weights.
    pub logit_bias: Option<Tensor>,
    /// `[experts]`. It is added to the scores, only for the choice.
    pub bias: Option<Tensor>,
    /// With hash routing, the experts of each token id: `[vocab, top_k]`. The scores then only weigh
    /// them. Stored values must pass [`check_expert_ids`](Self::check_expert_ids).
    pub expert_ids: Option<Tensor>,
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
    /// `√softplus` of each.
    SqrtSoftplus,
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

impl Router {
    /// Checks the values of [`expert_ids`](Self::expert_ids): each must name an expert. A row may
    /// name one twice, which then counts twice.
    pub fn check_expert_ids(&self, values: &[f32]) -> std::result::Result<(), FieldError> {
        let Some(table) = &self.expert_ids else { return Ok(()) };
        let experts = self.weight.rows();
        for (place, &id) in values.iter().enumerate() {
            if id.fract() != 0.0 || !(0.0..experts as f32).contains(&id) {
                let (token, last) = (place / table.cols(), experts - 1);
                let reason =
                    format!("sends token {token} to expert {id}, but the experts are 0 to {last}");
                return Err(FieldError::invalid(&table.name, reason));
            }
        }
        Ok(())
    }

    /// A router with no bias, groups or scale, which leaves its weights as `kind` gives them.
    pub(crate) fn new(kind: RouterKind, weight: Tensor) -> Self {
        Self {
            kind,
            weight,
            logit_bias: None,
            bias: None,
            expert_ids: None,
            groups: None,
            renormalize: false,
            scale: 1.0,
        }
    }

    /// DeepSeek's router: a sigmoid, the bias `gate.e_score_correction_bias` under `at`, and the groups
    /// and the scale that the config gives.
    pub(crate) fn sigmoid(
        text: &Fields,
        at: &Scope,
        hidden: usize,
        &MoeSizes { experts, top_k, .. }: &MoeSizes<usize>,
    ) -> Result<Self> {
        Ok(Self {
            kind: RouterKind::Sigmoid,
            weight: at.weight("gate", &[experts, hidden], Role::Router),
            logit_bias: None,
            bias: Some(at.bare("gate.e_score_correction_bias", &[experts], Role::RouterBias)),
            expert_ids: None,
            groups: Groups::from_config(text, experts, top_k)?,
            renormalize: text.flag("norm_topk_prob", true)?,
            scale: text.positive("routed_scaling_factor")?.unwrap_or(1.0),
        })
    }
}

impl Groups {
    /// The groups that a config asks for, unless they would exclude no expert.
    pub(crate) fn from_config(text: &Fields, experts: usize, top_k: usize) -> Result<Option<Self>> {
        let key = text.either("num_expert_group", "n_group");
        let count = text.int(key, 1..=MAX_DIM)?.unwrap_or(1);
        let keep = text.int("topk_group", 1..=MAX_DIM)?.unwrap_or(1);
        if count <= keep {
            Ok(None)
        } else if !experts.is_multiple_of(count) || experts / count < 2 {
            Err(text
                .invalid(key, format!("must split {experts} experts into equal runs of 2 or more")))
        } else if keep * (experts / count) < top_k {
            Err(text
                .invalid("topk_group", format!("leaves fewer than the {top_k} experts to choose")))
        } else {
            Ok(Some(Self { count, keep }))
        }
    }
}
