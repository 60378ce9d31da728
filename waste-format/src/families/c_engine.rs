//! The spellings of the C engine, for the families that it runs too. It knows Kimi's names for tensors
//! and config keys, and stores a model in DeepSeek's style under those.

use serde_json::Value;

use crate::FieldError;
use crate::blocks::moe::ExpertNaming;
use crate::blocks::tensor::Scope;
use crate::files::fields::{Fields, Result};

/// How checkpoints in DeepSeek's style spell the names of tensors.
pub(super) const NAME_ALIASES: &[(&str, &str)] = &[
    (".block_sparse_moe.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
];

/// Keys, and the names that DeepSeek-style configs give them.
pub(super) const EXPERTS: [&str; 2] = ["num_experts", "n_routed_experts"];
pub(super) const TOP_K: [&str; 2] = ["num_experts_per_token", "num_experts_per_tok"];
pub(super) const SHARED: [&str; 2] = ["num_shared_experts", "n_shared_experts"];
pub(super) const RENORMALIZE: [&str; 2] = ["moe_renormalize", "norm_topk_prob"];

/// The families that the C engine learned after 0.6.8. It still calls their containers version 0, but
/// renames their tensors, renumbers their layers and has its own way to store n-gram tables.
const LATER_FAMILIES: [&str; 3] = ["deepseek_v41", "glm5_next", "qwen4_exp"];

/// Refuses the `config` of a manifest of version 0 if only a later C engine can have written it.
pub(crate) fn refuse_later_container(config: &Value) -> Result<()> {
    let Some(name) = config["model_type"].as_str() else { return Ok(()) };
    if !LATER_FAMILIES.contains(&name.strip_suffix("_text").unwrap_or(name)) {
        return Ok(());
    }
    let reason = format!(
        "is 0 for a {name} model, so a C engine later than 0.6.8 wrote this container in a layout of \
         its own; convert the release with `waste convert`"
    );
    Err(FieldError::invalid("format_version", reason))
}

pub(super) fn spelling(text: &Fields, [key, alias]: [&'static str; 2]) -> &'static str {
    text.either(key, alias)
}

/// The names of the routed experts of the block at `at`.
pub(super) fn expert_naming(at: &Scope) -> ExpertNaming {
    ExpertNaming::Separate { prefix: at.child("experts").0, parts: ["w1", "w3", "w2"] }
}

/// The C engine knows one name for each key, has other defaults, and takes four flags as true
/// whenever they are present. This rewrites `config` to mean the same to both engines.
pub(super) fn respell(text: &Fields, config: &mut Value) -> Result<()> {
    for names in [EXPERTS, TOP_K, SHARED] {
        if let Some(value) = text.get(spelling(text, names)) {
            config[names[0]] = value.clone();
        }
    }
    if text.get("rms_norm_eps").is_none() {
        config["rms_norm_eps"] = 1e-6.into();
    }
    let renormalize = text.flag(spelling(text, RENORMALIZE), true)?;
    config[RENORMALIZE[0]] = renormalize.into();
    if !renormalize {
        // Absence means true to this crate, so the other spelling carries the false.
        config[RENORMALIZE[1]] = false.into();
    }
    let drop_false = |object: &mut Value, flags: &[&str]| {
        if let Value::Object(map) = object {
            map.retain(|key, value| *value == true || !flags.contains(&key.as_str()));
        }
    };
    drop_false(config, &[RENORMALIZE[0], "latent_moe_use_norm", "mla_use_output_gate"]);
    if let Some(linear) = config.get_mut("linear_attn_config") {
        drop_false(linear, &["use_full_rank_gate"]);
    }
    Ok(())
}
