//! Qwen3 MoE: grouped-query attention with QK-norm, a softmax router and no shared expert.

use serde_json::{Map, Value};

use super::{Config, Family, SliceSize};
use crate::blocks::attention::{Attention, Gqa};
use crate::blocks::feed_forward::FeedForward;
use crate::blocks::model::{Layer, Model};
use crate::blocks::moe::{ExpertNaming, Moe, MoeSizes};
use crate::blocks::router::{Router, RouterKind};
use crate::blocks::tensor::{Role, Scope};
use crate::files::fields::{Fields, MAX_DIM, Result};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3_moe"],
    marker_key: None,
    own_options: &["sliding_window", "attention_bias"],
    fill_defaults,
    describe,
    shrink,
};

/// The releases have the first key, and transformers 5 saves the second, which outranks it.
const EXPERTS: &str = "num_experts";
const SAVED_EXPERTS: &str = "num_local_experts";

/// The sizes that transformers' `Qwen3MoeConfig` assumes.
const DEFAULT_SIZES: &[(&str, usize)] = &[
    ("vocab_size", 151_936),
    ("hidden_size", 2048),
    ("intermediate_size", 6144),
    ("moe_intermediate_size", 768),
    ("num_hidden_layers", 24),
    ("num_attention_heads", 32),
    ("num_key_value_heads", 4),
    ("num_experts_per_tok", 8),
    ("max_position_embeddings", 32_768),
];

const DEFAULT_WINDOW: usize = 4096;

fn fill_defaults(config: &mut Map<String, Value>) {
    let experts = (!config.contains_key(SAVED_EXPERTS)).then_some((EXPERTS, 128));
    for (key, size) in DEFAULT_SIZES.iter().copied().chain(experts) {
        config.entry(key).or_insert(size.into());
    }
}

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    let (text, hidden) = (&config.text, model.hidden);
    refuse_unimplemented(text)?;
    for (number, has_experts) in layers_with_experts(config)?.into_iter().enumerate() {
        let at = model.layer_scope(number);
        let attention = Attention::Gqa(gqa(text, &at.child("self_attn"), hidden, false)?.into());
        let feed_forward = if has_experts {
            FeedForward::Moe(moe(text, &at.child("mlp"))?.into())
        } else {
            FeedForward::dense(text, &at, hidden)?
        };
        model.layers.push(Layer::new(&at, hidden, attention, feed_forward));
    }
    Ok(())
}

/// Whether each layer has experts. The others are dense.
pub(super) fn layers_with_experts(config: &Config) -> Result<Vec<bool>> {
    let (text, layers) = (&config.text, config.layers()?);
    let dense_layers = text.ints("mlp_only_layers", 0..=MAX_DIM)?.unwrap_or_default();
    let moe_period = text.int("decoder_sparse_step", 1..=MAX_DIM)?.unwrap_or(1);
    let has_experts = |number| (number + 1) % moe_period == 0 && !dense_layers.contains(&number);
    if !(0..layers).any(has_experts) {
        let key = if moe_period > layers { "decoder_sparse_step" } else { "mlp_only_layers" };
        return Err(text.invalid(key, "leaves no layer with experts"));
    }
    Ok((0..layers).map(has_experts).collect())
}

pub(super) fn shrink(config: &mut Map<String, Value>, size: SliceSize) {
    config.retain(|key, _| !matches!(key.as_str(), "mlp_only_layers" | "decoder_sparse_step"));
    for key in [EXPERTS, SAVED_EXPERTS] {
        config.entry(key).and_modify(|count| *count = size.experts.into());
    }
}

fn refuse_unimplemented(text: &Fields) -> Result<()> {
    // Qwen3-Coder's config has these three keys, which transformers does not read. Other values than
    // the release's would describe another model.
    text.refuse(&["qkv_bias", "shared_expert_intermediate_size"])?;
    text.require("use_qk_norm", true)
}

/// GQA with a norm of each head's query and key.
pub(super) fn gqa(text: &Fields, at: &Scope, hidden: usize, has_output_gate: bool) -> Result<Gqa> {
    let mut gqa = Gqa::from_config(text, at, hidden)?;
    gqa.add_head_norms(at);
    gqa.window = window(text)?;
    if has_output_gate {
        gqa.add_output_gate();
    }
    if text.flag("attention_bias", false)? {
        gqa.add_qkv_biases();
        gqa.add_out_bias();
    }
    Ok(gqa)
}

/// The window of every layer, whatever `max_window_layers` says: transformers does not read that.
fn window(text: &Fields) -> Result<Option<usize>> {
    // An absent size is the default, and only null is none.
    let is_null = text.map().get("sliding_window") == Some(&Value::Null);
    if is_null || !text.flag("use_sliding_window", false)? {
        return Ok(None);
    }
    Ok(Some(text.int("sliding_window", 1..=MAX_DIM)?.unwrap_or(DEFAULT_WINDOW)))
}

/// Routed experts with a softmax router.
pub(super) fn moe(text: &Fields, at: &Scope) -> Result<Moe> {
    let keys = MoeSizes {
        experts: text.either(SAVED_EXPERTS, EXPERTS),
        top_k: "num_experts_per_tok",
        width: "hidden_size",
        inner: "moe_intermediate_size",
    };
    let sizes = keys.read(text)?;
    let weight = at.weight("gate", &[sizes.experts, sizes.width], Role::Router);
    let router = Router {
        renormalize: text.flag("norm_topk_prob", false)?,
        ..Router::new(RouterKind::Softmax, weight)
    };
    let parts = ["gate_proj", "up_proj", "down_proj"];
    Ok(Moe::new(sizes, router, ExpertNaming::Separate { prefix: at.child("experts").0, parts }))
}
