//! MiniMax M2: grouped-query attention with one QK-norm over all heads, a sigmoid router, and neither a
//! shared expert nor a dense layer.

use serde_json::{Map, Value, json};

use super::config::{fill, resolve_alias};
use super::{Config, Family, c_engine};
use crate::blocks::attention::{Attention, Gqa, QkNorm};
use crate::blocks::feed_forward::FeedForward;
use crate::blocks::model::{Layer, Model};
use crate::blocks::moe::{Moe, MoeSizes};
use crate::blocks::router::{Router, RouterKind};
use crate::blocks::tensor::{Role, Scope};
use crate::files::fields::{Fields, Result};

pub(super) const FAMILY: Family = Family {
    model_types: &["minimax_m2"],
    marker_key: None,
    own_options: &["partial_rotary_factor"],
    fill_defaults,
    describe,
    shrink: |config, size| config[MOE_KEYS.experts] = size.experts.into(),
};

const MOE_KEYS: MoeSizes<&str> = MoeSizes {
    experts: "num_local_experts",
    top_k: "num_experts_per_tok",
    width: "hidden_size",
    inner: "intermediate_size",
};

fn fill_defaults(config: &mut Map<String, Value>) {
    resolve_alias(config, "num_experts", MOE_KEYS.experts);
    let defaults = json!({
        "vocab_size": 200_064, "hidden_size": 3072, "num_hidden_layers": 62,
        "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6,
        "num_local_experts": 256, "num_experts_per_tok": 8, "intermediate_size": 1536,
        "max_position_embeddings": 196_608,
    });
    fill(config, defaults);
    // The releases count the rotated channels, where transformers keeps their share of a head.
    let rotated = config.get("rotary_dim").and_then(Value::as_f64);
    if let Some((rotated, all)) = rotated.zip(config["head_dim"].as_f64()) {
        fill(config, json!({ "partial_rotary_factor": rotated / all }));
    }
}

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    let (text, hidden) = (&config.text, model.hidden);
    refuse_unimplemented(text)?;
    for number in 0..config.layers()? {
        let at = model.layer_scope(number);
        let attention = Attention::Gqa(gqa(text, &at.child("self_attn"), hidden)?.into());
        let moe = moe(text, &at.child("block_sparse_moe"))?;
        model.layers.push(Layer::new(&at, hidden, attention, FeedForward::Moe(moe.into())));
    }
    model.name_aliases = c_engine::NAME_ALIASES;
    Ok(())
}

/// The releases have these keys, which transformers does not read. Other values than theirs would
/// describe another model.
fn refuse_unimplemented(text: &Fields) -> Result<()> {
    text.optional_dim("rotary_dim")?;
    text.refuse(&["shared_intermediate_size"])?;
    text.require("use_qk_norm", true)?;
    text.require("qk_norm_type", "per_layer")?;
    text.require("use_routing_bias", true)?;
    text.require("scoring_func", "sigmoid")?;
    match text.array("attn_type_list")?.is_none_or(|kinds| kinds.iter().all(|kind| kind == 1)) {
        true => Ok(()),
        false => Err(text.unsupported("attn_type_list")),
    }
}

fn gqa(text: &Fields, at: &Scope, hidden: usize) -> Result<Gqa> {
    let gqa = Gqa::from_config(text, at, hidden)?;
    let (q, k) = (at.norm("q_norm", gqa.q.rows()), at.norm("k_norm", gqa.k.rows()));
    Ok(Gqa { qk_norm: Some(QkNorm { q, k }), ..gqa })
}

fn moe(text: &Fields, at: &Scope) -> Result<Moe> {
    let sizes = MOE_KEYS.read(text)?;
    let weight = at.weight("gate", &[sizes.experts, sizes.width], Role::Router);
    let router = Router {
        bias: Some(at.bare("e_score_correction_bias", &[sizes.experts], Role::RouterBias)),
        renormalize: true,
        ..Router::new(RouterKind::Sigmoid, weight)
    };
    Ok(Moe::new(sizes, router, c_engine::expert_naming(at)))
}
