//! Kimi K3.1: K3 with an indexer in its MLA layers. Only the wrapper's `model_type` tells them apart.

use serde_json::{Map, Value};

use super::{Config, Family, SliceSize, deepseek_v32, kimi};
use crate::blocks::attention::{Attention, Indexer, IndexerKind};
use crate::blocks::model::Model;
use crate::files::fields::Result;

pub(super) const FAMILY: Family = Family {
    model_types: &[MODEL_TYPE],
    marker_key: None,
    own_options: &[DSA],
    describe,
    shrink,
    ..kimi::FAMILY
};

pub(super) const MODEL_TYPE: &str = "kimi_k31";
/// The object with the indexer's keys, and its list of layers, which counts from 1.
const DSA: &str = "dsa_config";
const LAYERS: &str = "dsa_layers";
const KDA: &str = "linear_attn_config";

/// Every key that the family knows, in the text model and in its two objects.
const KEYS: &str = "dsa_config linear_attn_config attn_res_block_size intermediate_size \
    activation_situ_beta activation_situ_linear_beta num_attention_heads num_key_value_heads head_dim \
    q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim mla_use_nope \
    mla_use_output_gate rope_theta rope_scaling rope_parameters first_k_dense_replace moe_layer_freq \
    moe_intermediate_size routed_expert_hidden_size latent_moe_use_norm num_experts n_routed_experts \
    num_experts_per_token num_experts_per_tok num_shared_experts n_shared_experts moe_renormalize \
    norm_topk_prob moe_router_activation_func scoring_func routed_scaling_factor num_expert_group \
    n_group topk_group topk_method use_grouped_topk";
const KDA_KEYS: &str = "kda_layers full_attn_layers num_heads head_dim short_conv_kernel_size \
    gate_lower_bound use_full_rank_gate";
const DSA_KEYS: &str = "dsa_layers index_num_heads index_head_dim index_topk index_rope_dim \
    index_k_norm_type index_topk_freq index_skip_topk_offset";

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    let text = &config.text;
    config.refuse_unknown_keys(KEYS)?;
    config.refuse_unknown_keys_in(KDA, KDA_KEYS)?;
    config.refuse_unknown_keys_in(DSA, DSA_KEYS)?;
    text.require("topk_method", "noaux_tc")?;
    text.require("use_grouped_topk", true)?;
    let dsa = text.required(DSA, text.object(DSA)?)?;
    dsa.require("index_rope_dim", 0)?;
    dsa.require("index_topk_freq", 1)?;

    kimi::describe(config, model)?;
    for number in dsa.required(LAYERS, dsa.ints(LAYERS, 1..=model.layers.len())?)? {
        let at = model.layer_scope(number - 1);
        let Attention::Mla(mla) = &mut model.layers[number - 1].attention else {
            return Err(dsa.invalid(LAYERS, format!("shares {number} with kda_layers")));
        };
        let mut own = deepseek_v32::indexer(text, &at, mla, "index_num_heads", &dsa)?;
        own.norm_eps = model.eps;
        let (top_k, kind) = (dsa.dim("index_topk")?, IndexerKind::Latent(own.into()));
        mla.indexer = Some(Indexer { block: 1, top_k, kind });
    }
    model.arch = "kimi-k31".into();
    model.reasoning_efforts = &["low", "medium", "high", "max"];
    Ok(())
}

/// Keeps the kinds of the first layers. A slice that ends before the first indexer has one in its last layer.
fn shrink(config: &mut Map<String, Value>, size: SliceSize) {
    kimi::shrink(config, size);
    config.insert("model_type".into(), MODEL_TYPE.into());
    let listed = config[DSA][LAYERS].as_array().into_iter().flatten().filter_map(Value::as_u64);
    let mut layers: Vec<_> = listed.filter(|&number| number <= size.layers as u64).collect();
    if layers.is_empty() {
        layers.push(size.layers as u64);
        if let Value::Array(kda) = &mut config[KDA]["kda_layers"] {
            kda.retain(|number| *number != size.layers);
        }
    }
    config[DSA][LAYERS] = layers.into();
}
