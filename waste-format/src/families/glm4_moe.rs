//! GLM-4.5 to GLM-4.7: grouped-query attention that rotates half of each head, and DeepSeek's mixture
//! of experts.

use serde_json::{Map, Value, json};

use super::config::{fill, resolve_alias};
use super::deepseek_v3::{self, EXPERTS};
use super::{Config, Family};
use crate::blocks::attention::{Attention, Gqa};
use crate::blocks::model::{Layer, Model};
use crate::files::fields::Result;

pub(super) const FAMILY: Family = Family {
    model_types: &["glm4_moe"],
    marker_key: None,
    own_options: &["attention_bias", "partial_rotary_factor"],
    fill_defaults,
    describe,
    shrink: deepseek_v3::shrink,
};

fn fill_defaults(config: &mut Map<String, Value>) {
    resolve_alias(config, "num_local_experts", EXPERTS);
    let defaults = json!({
        "vocab_size": 151_552, "hidden_size": 4096, "num_hidden_layers": 46, "rms_norm_eps": 1e-5,
        "intermediate_size": 10_944, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1,
        "num_attention_heads": 96, "num_key_value_heads": 8, "partial_rotary_factor": 0.5,
        EXPERTS: 128, "num_experts_per_tok": 8, "n_shared_experts": 1, "moe_intermediate_size": 1408,
        "max_position_embeddings": 131_072,
    });
    fill(config, defaults);
}

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    let (text, hidden) = (&config.text, model.hidden);
    for (number, is_dense) in deepseek_v3::dense_layers(config)?.into_iter().enumerate() {
        let at = model.layer_scope(number);
        let attention = at.child("self_attn");
        let mut gqa = Gqa::from_config(text, &attention, hidden)?;
        if text.flag("attention_bias", false)? {
            gqa.add_qkv_biases();
        }
        if text.flag("use_qk_norm", false)? {
            gqa.add_head_norms(&attention);
        }
        let feed_forward = deepseek_v3::feed_forward(text, &at, hidden, is_dense)?;
        model.layers.push(Layer::new(&at, hidden, Attention::Gqa(gqa.into()), feed_forward));
    }
    Ok(())
}
