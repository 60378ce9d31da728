//! A model as data: its global values, its layers, and the name and shape of every tensor.
//!
//! Each family has one module that fills in this description. Nothing else knows a family or spells
//! a tensor's name.
//!
//! The enums gain variants as families are added. Code that runs a model must refuse a variant that
//! it does not know, and never treat it as another.
//!
//! Every dimension is bounded, so that sizes computed from them fit in 64 bits: at most 1,024
//! layers, 65,536 experts, 2²⁰ for a width in the config and 2²² for a side of a tensor.

mod attention;
mod config;
mod feed_forward;
mod granite;
mod kimi;
mod tensor;
mod vision;

pub use attention::{Attention, Gqa, Kda, Mla, NormedProjection};
pub use feed_forward::{
    Activation, ExpertSource, FeedForward, Groups, Latent, Mlp, Moe, Router, RouterKind,
};
pub use tensor::{Role, Tensor};

use serde_json::Value;

use crate::{ExpertFormat, FieldError};

/// Everything about a model but its weights.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Model {
    /// `kimi-k3`, `kimi-linear`, or the name of the source's architecture.
    pub arch: String,
    /// What the names of the text model's tensors start with.
    pub tensor_prefix: String,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The number of token ids.
    pub vocab: usize,
    /// The epsilon of RMS norms.
    pub eps: f32,
    /// The activation of every MLP and expert.
    pub activation: Activation,
    /// With attention residuals, the number of layers in a block.
    pub attn_res_block: Option<usize>,
    /// The factor of an embedding row.
    pub embedding_multiplier: f32,
    /// The factor of what attention and feed-forward add to the residual stream.
    pub residual_multiplier: f32,
    /// The factor of the logits.
    pub logit_multiplier: f32,
    /// The id that starts a text, if the config names one.
    pub bos_id: Option<u32>,
    /// The ids that end a reply; none if the config names none.
    pub eos_ids: Vec<u32>,
    /// The longest context the model is made for, if the config says.
    pub max_context: Option<usize>,
    /// `[vocab, hidden]`.
    pub embedding: Tensor,
    /// The layers in order. At least one is a mixture of experts.
    pub layers: Vec<Layer>,
    /// With attention residuals, the mix before the final norm.
    pub output_mixer: Option<Mixer>,
    /// The final norm, `[hidden]`.
    pub final_norm: Tensor,
    /// The output head, `[vocab, hidden]`. Without one it is tied to `embedding`.
    pub head: Option<Tensor>,
    /// The tensors of the vision tower and projector, matrices flattened to two dimensions. Empty
    /// for a text model. A container need not hold them.
    pub vision: Vec<Tensor>,
    config: Value,
    released_experts: ExpertFormat,
}

/// One layer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Layer {
    /// With attention residuals, the mix before attention.
    pub attention_mixer: Option<Mixer>,
    /// The norm before attention, `[hidden]`.
    pub attention_norm: Tensor,
    /// The attention.
    pub attention: Attention,
    /// With attention residuals, the mix before the feed-forward block.
    pub feed_forward_mixer: Option<Mixer>,
    /// The norm before the feed-forward block, `[hidden]`.
    pub feed_forward_norm: Tensor,
    /// The feed-forward block.
    pub feed_forward: FeedForward,
}

/// One site of attention residuals: a softmax over `proj · rms(vᵢ, norm)` weighs the blocks `vᵢ`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Mixer {
    /// `[hidden]`.
    pub norm: Tensor,
    /// `[1, hidden]`.
    pub proj: Tensor,
}

impl Model {
    /// Describes the model of a release's `config.json`, or of a manifest's `config`.
    ///
    /// An option that would change the result and is not implemented is refused by name.
    pub fn from_config(config: &Value) -> Result<Self, FieldError> {
        config::describe(config, "", None)
    }

    pub(crate) fn from_manifest(config: &Value, prefix: Option<&str>) -> Result<Self, FieldError> {
        config::describe(config, "config", prefix)
    }

    /// The config as a manifest stores it: the text model's keys at the top, and those of a
    /// multimodal wrapper under `_outer`.
    pub fn config(&self) -> &Value {
        &self.config
    }

    /// How the release stores its routed experts, going by its config.
    pub fn released_experts(&self) -> ExpertFormat {
        self.released_experts
    }

    /// The text model's trunk tensors, in the order of the forward pass.
    pub fn tensors(&self) -> Vec<&Tensor> {
        let mut all = vec![&self.embedding];
        all.extend(self.layers.iter().flat_map(Layer::tensors));
        all.extend(mixer_tensors(&self.output_mixer));
        all.push(&self.final_norm);
        all.extend(&self.head);
        all
    }

    /// The mixture-of-experts layers with their numbers.
    pub fn moe_layers(&self) -> impl Iterator<Item = (usize, &Moe)> {
        self.layers.iter().enumerate().filter_map(|(number, layer)| match &layer.feed_forward {
            FeedForward::Moe(moe) => Some((number, &**moe)),
            FeedForward::Dense(_) => None,
        })
    }

    /// The first mixture of experts, whose dimensions all the others share.
    pub fn moe(&self) -> &Moe {
        self.moe_layers().next().expect("a config without experts is refused").1
    }
}

impl Layer {
    /// Its trunk tensors.
    pub fn tensors(&self) -> Vec<&Tensor> {
        let mut all: Vec<_> = mixer_tensors(&self.attention_mixer).collect();
        all.push(&self.attention_norm);
        all.extend(self.attention.tensors());
        all.extend(mixer_tensors(&self.feed_forward_mixer));
        all.push(&self.feed_forward_norm);
        all.extend(self.feed_forward.tensors());
        all
    }
}

fn mixer_tensors(mixer: &Option<Mixer>) -> impl Iterator<Item = &Tensor> {
    mixer.iter().flat_map(|mixer| [&mixer.norm, &mixer.proj])
}
