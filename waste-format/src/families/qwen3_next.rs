//! Qwen3-Next: Gated DeltaNet in most layers and gated GQA in the others, a gated shared expert, and
//! norms that add 1 to their weights.

use serde_json::{Map, Value, json};

use super::config::fill;
use super::{Config, Family, SliceSize, qwen3_moe};
use crate::blocks::attention::{Attention, DeltaNet, DeltaNetLayout};
use crate::blocks::feed_forward::FeedForward;
use crate::blocks::mlp::Mlp;
use crate::blocks::model::{Layer, Model};
use crate::blocks::moe::Moe;
use crate::blocks::tensor::{Role, Scope};
use crate::files::fields::{Fields, MAX_DIM, Result};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3_next"],
    marker_key: None,
    own_options: &["attention_bias", "partial_rotary_factor", "sliding_window"],
    fill_defaults,
    describe,
    shrink,
};

/// The key that lists each layer's kind of attention, and the two kinds.
pub(super) const LAYER_TYPES: &str = "layer_types";
const LINEAR: &str = "linear_attention";
pub(super) const FULL: &str = "full_attention";
/// Without that list, GQA is in the last of every so many layers.
const INTERVAL: &str = "full_attention_interval";
const DEFAULT_INTERVAL: usize = 4;

fn fill_defaults(config: &mut Map<String, Value>) {
    let defaults = json!({
        "vocab_size": 151_936, "num_hidden_layers": 48, "intermediate_size": 5632,
        "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true,
    });
    fill(config, defaults);
    fill_shared_defaults(config);
}

/// Fills in the defaults that Qwen3.5 has too.
pub(super) fn fill_shared_defaults(config: &mut Map<String, Value>) {
    let defaults = json!({
        "hidden_size": 2048, "max_position_embeddings": 32_768,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 16, "linear_key_head_dim": 128,
        "linear_num_value_heads": 32, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    });
    fill(config, defaults);
}

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    let (text, hidden) = (&config.text, model.hidden);
    refuse_sigmoid_gate(text)?;
    let has_experts = qwen3_moe::layers_with_experts(config)?;
    add_layers(config, model, DeltaNetLayout::ByKeyHead, |number, at| {
        if has_experts[number] {
            Ok(FeedForward::Moe(moe(text, &at.child("mlp"))?.into()))
        } else {
            FeedForward::dense(text, at, hidden)
        }
    })
}

/// In this family and in Qwen3.5, transformers gates Gated DeltaNet by SiLU whatever the config says.
pub(super) fn refuse_sigmoid_gate(text: &Fields) -> Result<()> {
    match text.text("output_gate_type")? {
        Some("sigmoid") => Err(text.unsupported("output_gate_type")),
        _ => Ok(()),
    }
}

/// Describes all that Qwen3.5 has too. `feed_forward` is given each layer's number and scope.
pub(super) fn add_layers(
    config: &Config,
    model: &mut Model,
    layout: DeltaNetLayout,
    feed_forward: impl Fn(usize, &Scope) -> Result<FeedForward>,
) -> Result<()> {
    let (text, hidden) = (&config.text, model.hidden);
    // The releases have these keys, which transformers does not read. Other values than theirs would
    // describe another model.
    text.require("attn_output_gate", true)?;
    text.refuse(&["use_sliding_window"])?;
    let kinds = config.layer_kinds(LAYER_TYPES, &[LINEAR, FULL])?;
    let interval = text.int(INTERVAL, 1..=MAX_DIM)?.unwrap_or(DEFAULT_INTERVAL);
    for number in 0..config.layers()? {
        let at = model.layer_scope(number);
        let kind = kinds.as_ref().map_or(kind_at(number, interval), |kinds| kinds[number]);
        let attention = if kind == FULL {
            let at = at.child("self_attn");
            Attention::Gqa(qwen3_moe::gqa(text, &at, hidden, true)?.into())
        } else {
            let at = at.child("linear_attn");
            Attention::DeltaNet(DeltaNet::from_config(text, &at, hidden, layout)?.into())
        };
        model.layers.push(Layer::new(&at, hidden, attention, feed_forward(number, &at)?));
    }
    model.norm_offset = 1.0;
    model.ignorable_tensors.push("mtp.*".into());
    Ok(())
}

/// Qwen3's routed experts, and a shared expert with a gate.
pub(super) fn moe(text: &Fields, at: &Scope) -> Result<Moe> {
    let mut moe = qwen3_moe::moe(text, at)?;
    let inner = text.dim("shared_expert_intermediate_size")?;
    moe.shared = Some(Mlp::new(&at.child("shared_expert"), moe.width, inner));
    moe.shared_gate = Some(at.weight("shared_expert_gate", &[1, moe.width], Role::Gate));
    Ok(moe)
}

/// The kind of attention in the layer `number`, in a model that does not list them.
fn kind_at(number: usize, interval: usize) -> &'static str {
    if (number + 1).is_multiple_of(interval) { FULL } else { LINEAR }
}

/// Keeps the kinds of the first layers. A slice that ends before the first GQA has one as its last
/// layer, unless that is its only layer.
fn shrink(config: &mut Map<String, Value>, size: SliceSize) {
    qwen3_moe::shrink(config, size);
    let interval = config.get(INTERVAL).and_then(Value::as_u64);
    let interval = interval.map_or(DEFAULT_INTERVAL, |interval| interval as usize);
    let mut kinds: Vec<Value> = match config.get(LAYER_TYPES).and_then(Value::as_array) {
        Some(kinds) => kinds.iter().take(size.layers).cloned().collect(),
        None => (0..size.layers).map(|number| kind_at(number, interval).into()).collect(),
    };
    if !kinds.contains(&FULL.into())
        && let [_, .., last] = &mut kinds[..]
    {
        *last = FULL.into();
    }
    config.insert(LAYER_TYPES.into(), kinds.into());
}
