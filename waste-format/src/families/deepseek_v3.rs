//! DeepSeek V3: MLA with RoPE and YaRN, a grouped sigmoid router and a shared expert. Kimi K2, the
//! text model of Kimi K2.5, and GLM-4.7-Flash are the same model at other sizes.
//!
//! The C engine converts and runs these too, so a container has its names for tensors and keys.

use serde_json::{Map, Value, json};

use super::c_engine::{self, NAME_ALIASES};
use super::config::{fill, resolve_alias};
use super::{Config, Family, SliceSize};
use crate::blocks::attention::{Attention, Mla};
use crate::blocks::feed_forward::FeedForward;
use crate::blocks::mlp::Mlp;
use crate::blocks::model::{Layer, Model};
use crate::blocks::moe::{ExpertNaming, Moe, MoeSizes};
use crate::blocks::router::Router;
use crate::blocks::tensor::Scope;
use crate::files::fields::{Fields, MAX_DIM, Result};

pub(super) const FAMILY: Family = Family {
    model_types: &["deepseek_v3", "kimi_k2", "kimi_k25"],
    marker_key: None,
    own_options: &[],
    fill_defaults,
    describe,
    shrink,
};

/// GLM-4.7-Flash, which differs only in its defaults.
pub(super) const GLM_LITE: Family =
    Family { model_types: &["glm4_moe_lite"], fill_defaults: fill_glm_lite_defaults, ..FAMILY };

pub(super) const EXPERTS: &str = "n_routed_experts";

pub(super) fn fill_defaults(config: &mut Map<String, Value>) {
    resolve_alias(config, "num_local_experts", EXPERTS);
    let defaults = json!({
        "vocab_size": 129_280, "hidden_size": 7168, "num_hidden_layers": 61,
        "intermediate_size": 18_432, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1,
        "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        EXPERTS: 256, "num_experts_per_tok": 8, "n_shared_experts": 1, "moe_intermediate_size": 2048,
        "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "max_position_embeddings": 4096,
    });
    fill(config, defaults);
}

fn fill_glm_lite_defaults(config: &mut Map<String, Value>) {
    let defaults = json!({
        "vocab_size": 154_880, "hidden_size": 2048, "num_hidden_layers": 47, "rms_norm_eps": 1e-5,
        "intermediate_size": 10_240, "first_k_dense_replace": 1,
        "num_attention_heads": 20, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256,
        EXPERTS: 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536,
        "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8, "max_position_embeddings": 202_752,
    });
    fill(config, defaults);
    fill_defaults(config);
}

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    let (text, hidden) = (&config.text, model.hidden);
    text.refuse(&["mla_use_nope", "mla_use_output_gate"])?;
    for (number, is_dense) in dense_layers(config)?.into_iter().enumerate() {
        let at = model.layer_scope(number);
        let mut mla = Mla::from_config(text, &at.child("self_attn"), hidden)?;
        mla.add_rope(text)?;
        let feed_forward = if is_dense {
            FeedForward::dense(text, &at, hidden)?
        } else {
            let at = at.child("block_sparse_moe");
            FeedForward::Moe(moe(text, &at, c_engine::expert_naming(&at))?.into())
        };
        model.layers.push(Layer::new(&at, hidden, Attention::Mla(mla.into()), feed_forward));
    }
    model.name_aliases = NAME_ALIASES;
    model.ignorable_tensors.extend(["*vision_tower.*".into(), "*mm_projector.*".into()]);
    if let Some(Value::Object(wrapper)) = model.config.get_mut("_outer") {
        // Kimi K2.5's tower is not converted, so the container must not describe it.
        wrapper.shift_remove("vision_config");
    }
    c_engine::respell(text, &mut model.config)
}

/// Leaves no dense layer and no groups.
pub(super) fn shrink(config: &mut Map<String, Value>, size: SliceSize) {
    config.shift_remove("mlp_layer_types");
    for (key, value) in
        [(EXPERTS, size.experts), ("first_k_dense_replace", 0), ("n_group", 1), ("topk_group", 1)]
    {
        config.insert(key.to_owned(), value.into());
    }
    config.entry(c_engine::EXPERTS[0]).and_modify(|count| *count = size.experts.into());
}

/// Whether each layer is dense. `mlp_layer_types` outranks `first_k_dense_replace`.
pub(super) fn dense_layers(config: &Config) -> Result<Vec<bool>> {
    let (text, layers) = (&config.text, config.layers()?);
    text.require("moe_layer_freq", 1)?;
    let (key, is_dense): (_, Vec<_>) = match config
        .layer_kinds("mlp_layer_types", &["dense", "sparse"])?
    {
        Some(kinds) => ("mlp_layer_types", kinds.into_iter().map(|kind| kind == "dense").collect()),
        None => {
            let count = text.int("first_k_dense_replace", 0..=MAX_DIM)?.unwrap_or(0);
            ("first_k_dense_replace", (0..layers).map(|number| number < count).collect())
        }
    };
    match is_dense.contains(&false) {
        true => Ok(is_dense),
        false => Err(text.invalid(key, "leaves no layer with experts")),
    }
}

/// The feed-forward block of the layer at `at`, under transformers' names.
pub(super) fn feed_forward(
    text: &Fields,
    at: &Scope,
    hidden: usize,
    is_dense: bool,
) -> Result<FeedForward> {
    if is_dense {
        return FeedForward::dense(text, at, hidden);
    }
    let (at, parts) = (at.child("mlp"), ["gate_proj", "up_proj", "down_proj"]);
    let naming = ExpertNaming::Separate { prefix: at.child("experts").0, parts };
    Ok(FeedForward::Moe(moe(text, &at, naming)?.into()))
}

/// The mixture of experts at `at`, with its shared expert.
fn moe(text: &Fields, at: &Scope, naming: ExpertNaming) -> Result<Moe> {
    text.require("scoring_func", "sigmoid")?;
    text.require("topk_method", "noaux_tc")?;
    let keys = MoeSizes {
        experts: EXPERTS,
        top_k: "num_experts_per_tok",
        width: "hidden_size",
        inner: "moe_intermediate_size",
    };
    let sizes @ MoeSizes { width, inner, .. } = keys.read(text)?;
    let (router, shared) =
        (Router::sigmoid(text, at, width, &sizes)?, text.optional_dim("n_shared_experts")?);
    Ok(Moe {
        shared: shared.map(|count| Mlp::new(&at.child("shared_experts"), width, count * inner)),
        ..Moe::new(sizes, router, naming)
    })
}
