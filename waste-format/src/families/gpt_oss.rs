//! gpt-oss: grouped-query attention with sinks, a sliding window in every other layer, a clamped
//! activation, and biases throughout.

use serde_json::{Map, Value, json};

use super::config::{fill, resolve_alias};
use super::{Config, Family, SliceSize};
use crate::blocks::attention::{Attention, Gqa};
use crate::blocks::feed_forward::FeedForward;
use crate::blocks::mlp::Activation;
use crate::blocks::model::{Layer, Model};
use crate::blocks::moe::{ExpertBiases, ExpertNaming, Moe, MoeSizes};
use crate::blocks::router::{Router, RouterKind};
use crate::blocks::tensor::{Role, Scope};
use crate::files::fields::{Fields, Result};

pub(super) const FAMILY: Family = Family {
    model_types: &["gpt_oss"],
    marker_key: None,
    own_options: &["attention_bias", "sliding_window", "swiglu_limit"],
    fill_defaults,
    describe,
    shrink,
};

const EXPERTS: &str = "num_local_experts";
const SLIDING: &str = "sliding_attention";

/// The values that transformers' `GptOssConfig` assumes, which are those of gpt-oss-120b.
fn fill_defaults(config: &mut Map<String, Value>) {
    resolve_alias(config, "num_experts", EXPERTS);
    // The activation is always the clamped one, whatever this key says.
    config.shift_remove("hidden_act");
    let defaults = json!({
        "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880,
        "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
        "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150_000,
        "max_position_embeddings": 131_072, EXPERTS: 128, "num_experts_per_tok": 4,
    });
    fill(config, defaults);
    let is_absent = |key| config.get(key).is_none_or(Value::is_null);
    if is_absent("rope_scaling") && is_absent("rope_parameters") {
        let yarn = json!({
            "rope_type": "yarn", "factor": 32.0, "truncate": false,
            "original_max_position_embeddings": 4096,
        });
        config.insert("rope_parameters".into(), yarn);
    }
}

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    let (text, hidden) = (&config.text, model.hidden);
    model.activation = Activation::ClampedSwiglu {
        alpha: text.positive("swiglu_alpha")?.unwrap_or(1.702),
        limit: text.positive("swiglu_limit")?.unwrap_or(7.0),
    };
    let kinds = config.layer_kinds("layer_types", &[SLIDING, "full_attention"])?;
    for number in 0..config.layers()? {
        let at = model.layer_scope(number);
        let slides = kinds.as_ref().map_or(number % 2 == 0, |kinds| kinds[number] == SLIDING);
        let attention = Attention::Gqa(gqa(text, &at.child("self_attn"), hidden, slides)?.into());
        let feed_forward = FeedForward::Moe(moe(text, &at.child("mlp"))?.into());
        model.layers.push(Layer::new(&at, hidden, attention, feed_forward));
    }
    Ok(())
}

fn shrink(config: &mut Map<String, Value>, size: SliceSize) {
    config.insert(EXPERTS.into(), size.experts.into());
    if let Some(Value::Array(kinds)) = config.get_mut("layer_types") {
        kinds.truncate(size.layers);
    }
}

fn gqa(text: &Fields, at: &Scope, hidden: usize, slides: bool) -> Result<Gqa> {
    let mut gqa = Gqa::from_config(text, at, hidden)?;
    if text.flag("attention_bias", true)? {
        gqa.add_qkv_biases();
        gqa.add_out_bias();
    }
    gqa.window = slides.then(|| text.dim("sliding_window")).transpose()?;
    gqa.sinks = Some(at.bare("sinks", &[gqa.heads], Role::Bias));
    Ok(gqa)
}

fn moe(text: &Fields, at: &Scope) -> Result<Moe> {
    let keys = MoeSizes {
        experts: EXPERTS,
        top_k: "num_experts_per_tok",
        width: "hidden_size",
        inner: "intermediate_size",
    };
    let sizes = keys.read(text)?;
    let MoeSizes { experts, width, inner, .. } = sizes;
    let router = Router {
        logit_bias: Some(at.bare("router.bias", &[experts], Role::RouterBias)),
        ..Router::new(RouterKind::TopKSoftmax, at.weight("router", &[experts, width], Role::Router))
    };
    let at = at.child("experts");
    let biases = Some(ExpertBiases {
        gate_up: at.bare("gate_up_proj_bias", &[experts, 2 * inner], Role::ExpertBias),
        down: at.bare("down_proj_bias", &[experts, width], Role::ExpertBias),
    });
    let [gate_up, down] = ["gate_up_proj", "down_proj"].map(|name| format!("{}{name}", at.0));
    Ok(Moe { biases, ..Moe::new(sizes, router, ExpertNaming::Interleaved { gate_up, down }) })
}
