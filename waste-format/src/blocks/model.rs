//! A whole model and its layers, made of the other blocks.

use serde_json::Value;
use wildmatch::WildMatch;

use super::attention::Attention;
use super::feed_forward::FeedForward;
use super::hyper::{HyperConnection, SinkhornConnection, StreamMerge, sinkhorn_streams};
use super::mlp::Activation;
use super::moe::Moe;
use super::ngram::Ngram;
use super::residual::{Mixer, mixer_tensors};
use super::tensor::{Scope, Tensor};
use crate::families::{Renaming, released_names};
use crate::files::fields::{Fields, Result};

/// The scales with which other engines round the inputs of an FP8 matrix. Ours are not rounded so.
const ACTIVATION_SCALES: &[&str] = &["*.input_scale", "*activation_scale"];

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
    /// What is added to the stored weight of an RMS norm. It is 1 in models that store `w − 1`.
    pub norm_offset: f32,
    /// The activation of every MLP and expert.
    pub activation: Activation,
    /// With attention residuals, the number of layers in a block.
    pub attn_res_block: Option<usize>,
    /// The number of residual streams. It is 1 without hyper-connections.
    pub streams: usize,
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
    /// The reasoning efforts of a model that has other ones than its chat dialect implies. Otherwise
    /// it is empty.
    pub reasoning_efforts: &'static [&'static str],
    /// `[vocab, hidden]`.
    pub embedding: Tensor,
    /// The layers in order. At least one is a mixture of experts.
    pub layers: Vec<Layer>,
    /// With attention residuals, the mix before the final norm.
    pub output_mixer: Option<Mixer>,
    /// With hyper-connections, how the streams become one.
    pub stream_merge: Option<StreamMerge>,
    /// The final norm, `[hidden]`. With gated hyper-connections it is `[streams · hidden]`.
    pub final_norm: Tensor,
    /// The output head, `[vocab, hidden]`. Without one it is tied to `embedding`.
    pub head: Option<Tensor>,
    /// The tensors of the vision tower and projector, matrices flattened to two dimensions. Empty
    /// for a text model. A container need not hold them.
    pub vision: Vec<Tensor>,
    pub(crate) config: Value,
    /// The name of the module that holds the layers.
    pub(crate) layers_module: &'static str,
    /// Patterns for the tensors of a checkpoint that change no result. `*` stands for any text.
    pub(crate) ignorable_tensors: Vec<String>,
    /// Parts of tensor names, each with what some checkpoints have in its place.
    pub(crate) name_aliases: &'static [(&'static str, &'static str)],
    /// The family's own ways in which transformers renames tensors when it saves them.
    pub(crate) saved_namings: &'static [Renaming],
}

/// One layer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Layer {
    /// The n-gram table that adds to the residual streams before all else.
    pub ngram: Option<Box<Ngram>>,
    /// With attention residuals, the mix before attention.
    pub attention_mixer: Option<Mixer>,
    /// With hyper-connections, how attention reads and writes the streams.
    pub attention_hyper: Option<HyperConnection>,
    /// The norm before attention, `[hidden]`. With gated hyper-connections it is `[streams · hidden]`.
    pub attention_norm: Tensor,
    /// The attention.
    pub attention: Attention,
    /// With attention residuals, the mix before the feed-forward block.
    pub feed_forward_mixer: Option<Mixer>,
    /// With hyper-connections, how the feed-forward block reads and writes the streams.
    pub feed_forward_hyper: Option<HyperConnection>,
    /// The norm before the feed-forward block, of the same shape as `attention_norm`.
    pub feed_forward_norm: Tensor,
    /// The feed-forward block.
    pub feed_forward: FeedForward,
}

impl Model {
    /// The config as a manifest stores it: the text model's keys at the top, and those of a
    /// multimodal wrapper under `_outer`.
    pub fn config(&self) -> &Value {
        &self.config
    }

    /// Whether a checkpoint may hold a tensor of this name that the model does not use. That is so
    /// of buffers, and of parts that change no logit, such as multi-token prediction layers.
    pub fn ignores_tensor(&self, name: &str) -> bool {
        let own = self.ignorable_tensors.iter().map(String::as_str);
        let mut patterns = own.chain(ACTIVATION_SCALES.iter().copied()).map(WildMatch::new);
        patterns.any(|pattern| released_names(name).any(|name| pattern.matches(&name)))
    }

    /// The name that a checkpoint may use for a tensor, if it does not have `name` itself.
    pub fn alternative_name(&self, name: &str) -> String {
        self.name_aliases
            .iter()
            .fold(name.to_owned(), |name, (ours, theirs)| name.replace(ours, theirs))
    }

    /// The scope of the tensors of the layer `number`.
    pub(crate) fn layer_scope(&self, number: usize) -> Scope {
        Scope(self.tensor_prefix.clone()).child(self.layers_module).child(number)
    }

    /// The text model's trunk tensors, in the order of the forward pass.
    pub fn tensors(&self) -> Vec<&Tensor> {
        let mut all = vec![&self.embedding];
        all.extend(self.layers.iter().flat_map(Layer::tensors));
        all.extend(mixer_tensors(&self.output_mixer));
        all.extend(self.stream_merge.iter().flat_map(StreamMerge::tensors));
        all.push(&self.final_norm);
        all.extend(&self.head);
        all
    }

    /// The lowest format version that may hold it. Earlier readers know neither indexers nor
    /// hyper-connections, and the C engine would run such a model without them.
    pub(crate) fn least_format_version(&self) -> usize {
        let is_sparse = |layer: &Layer| layer.attention.is_sparse();
        if self.streams > 1 || self.layers.iter().any(is_sparse) { 3 } else { 0 }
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
    /// A layer with a plain residual stream, and the usual names under `at` for its two norms.
    pub(crate) fn new(
        at: &Scope,
        hidden: usize,
        attention: Attention,
        feed_forward: FeedForward,
    ) -> Self {
        Self {
            ngram: None,
            attention_mixer: None,
            attention_hyper: None,
            attention_norm: at.norm("input_layernorm", hidden),
            attention,
            feed_forward_mixer: None,
            feed_forward_hyper: None,
            feed_forward_norm: at.norm("post_attention_layernorm", hidden),
            feed_forward,
        }
    }

    /// Adds the Sinkhorn hyper-connections whose tensors are under `at`, and returns the number of streams.
    pub(crate) fn add_sinkhorn_connections(
        &mut self,
        text: &Fields,
        at: &Scope,
        has_late_pre: bool,
    ) -> Result<usize> {
        let site = |name| {
            let site = SinkhornConnection {
                has_late_pre,
                ..SinkhornConnection::from_config(text, at, name)?
            };
            Ok(Some(HyperConnection::Sinkhorn(site.into())))
        };
        (self.attention_hyper, self.feed_forward_hyper) = (site("attn")?, site("ffn")?);
        sinkhorn_streams(text)
    }

    /// Its trunk tensors.
    pub fn tensors(&self) -> Vec<&Tensor> {
        let mut all: Vec<_> = self.ngram.iter().flat_map(|ngram| ngram.tensors()).collect();
        all.extend(mixer_tensors(&self.attention_mixer));
        all.extend(self.attention_hyper.iter().flat_map(HyperConnection::tensors));
        all.push(&self.attention_norm);
        all.extend(self.attention.tensors());
        all.extend(mixer_tensors(&self.feed_forward_mixer));
        all.extend(self.feed_forward_hyper.iter().flat_map(HyperConnection::tensors));
        all.push(&self.feed_forward_norm);
        all.extend(self.feed_forward.tensors());
        all
    }
}
