//! Qwen3.5 MoE and its successors: Qwen3-Next with four projections in Gated DeltaNet, and fused
//! experts in every layer. Most releases wrap it with a vision tower, which is left out.

use serde_json::{Map, Value, json};

use super::config::fill;
use super::{Config, Family, qwen3_next};
use crate::blocks::attention::DeltaNetLayout;
use crate::blocks::feed_forward::FeedForward;
use crate::blocks::model::Model;
use crate::blocks::moe::ExpertNaming;
use crate::files::fields::Result;

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
    fill_defaults,
    describe,
    ..qwen3_next::FAMILY
};

fn fill_defaults(config: &mut Map<String, Value>) {
    let defaults = json!({
        "vocab_size": 248_320, "num_hidden_layers": 40,
        "num_experts": 256, "num_experts_per_tok": 8,
    });
    fill(config, defaults);
    qwen3_next::fill_shared_defaults(config);
}

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    qwen3_next::refuse_sigmoid_gate(&config.text)?;
    add_layers(config, model, true)
}

/// Describes all that Qwen3.8-Flash-Next has too.
pub(super) fn add_layers(config: &Config, model: &mut Model, renormalize: bool) -> Result<()> {
    // A checkpoint may have `model.language_model.` for `model.`, whether or not its config is wrapped.
    // `saved_names` finds either.
    config.unwrap_text_model(model)?;
    model.ignorable_tensors.push("model.visual.*".into());
    qwen3_next::add_layers(config, model, DeltaNetLayout::Separate, |_, at| {
        let at = at.child("mlp");
        let mut moe = qwen3_next::moe(&config.text, &at)?;
        moe.router.renormalize = renormalize;
        let [gate_up, down] =
            ["gate_up", "down"].map(|part| format!("{}experts.{part}_proj", at.0));
        moe.naming = ExpertNaming::Fused { gate_up, down };
        Ok(FeedForward::Moe(moe.into()))
    })
}
