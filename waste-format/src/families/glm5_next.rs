//! GLM-5.3-Flash: KDA in most layers and MLA with a pooled indexer in the others, no RoPE, Sinkhorn
//! hyper-connections and a clamped activation. Its vision tower is left out.

use serde_json::{Map, Value, json};

use super::config::{fill, resolve_alias};
use super::deepseek_v3::{self, EXPERTS};
use super::deepseek_v32::{self, SPARSE};
use super::glm_moe_dsa::{INDEXER_TYPES, sharing_layers};
use super::{Config, Family, SliceSize, slices};
use crate::blocks::attention::{Attention, Indexer, IndexerKind, Kda, KeyPooling, Mla};
use crate::blocks::hyper::StreamMerge;
use crate::blocks::mlp::Activation;
use crate::blocks::model::{Layer, Model};
use crate::blocks::tensor::{Role, Scope};
use crate::files::fields::{Fields, MAX_DIM, Result};

pub(super) const FAMILY: Family = Family {
    model_types: &["glm5_next", "glm5_next_text"],
    marker_key: None,
    own_options: &["index_topk", "swiglu_limit"],
    fill_defaults,
    describe,
    shrink,
};

const LAYER_TYPES: &str = "layer_types";
const LINEAR: &str = "linear_attention";
/// The object with the sizes of KDA, and its two lists of layers, which count from 0.
const KDA: &str = "linear_attn_config";
const LISTS: [&str; 2] = ["kda_layers", "full_attn_layers"];

fn fill_defaults(config: &mut Map<String, Value>) {
    resolve_alias(config, "num_local_experts", EXPERTS);
    let defaults = json!({
        "vocab_size": 154_880, "hidden_size": 4096, "num_hidden_layers": 45, "rms_norm_eps": 1e-5,
        "intermediate_size": 12_288, "swiglu_limit": 10.0, "max_position_embeddings": 1_048_576,
        "num_attention_heads": 64, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "v_head_dim": 256,
        "index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128, "index_kpool": 16,
        "linear_num_heads": 64, "linear_head_dim": 128, "linear_conv_kernel_dim": 4,
        "linear_lower_bound": -5.0, "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20,
        EXPERTS: 288, "n_group": 1, "topk_group": 1,
    });
    fill(config, defaults);
    deepseek_v3::fill_defaults(config);

    // The releases give KDA's sizes in an object, which outranks the keys that transformers saves.
    let sizes = json!({
        "num_heads": config["linear_num_heads"], "head_dim": config["linear_head_dim"],
        "short_conv_kernel_size": config["linear_conv_kernel_dim"],
        "gate_lower_bound": config["linear_lower_bound"],
    });
    let kda = config.entry(KDA).or_insert(Value::Null);
    if kda.is_null() {
        *kda = json!({"safe_gate": false});
    }
    if let Value::Object(kda) = kda {
        fill(kda, sizes);
        if kda["gate_lower_bound"].is_null() && kda.get("safe_gate").is_none_or(|on| on == true) {
            kda["gate_lower_bound"] = (-5.0).into();
        }
    }
}

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    config.unwrap_text_model(model)?;
    let (text, hidden) = (&config.text, model.hidden);
    for key in ["mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"] {
        text.require(key, true)?;
    }
    text.require("qk_rope_head_dim", 0)?;
    text.refuse(&["mla_use_output_gate"])?;
    let (linear, is_kda) = (text.required(KDA, text.object(KDA)?)?, kda_layers(config)?);
    let first_sparse = is_kda.iter().position(|is_kda| !is_kda).unwrap_or(is_kda.len());
    let shares = sharing_layers(config, first_sparse)?;
    for (number, is_dense) in deepseek_v3::dense_layers(config)?.into_iter().enumerate() {
        let at = model.layer_scope(number);
        let attention = match is_kda[number] {
            true => {
                Attention::Kda(Kda::from_config(&linear, &at.child("self_attn"), hidden)?.into())
            }
            false => Attention::Mla(mla(text, &at, model, shares[number])?.into()),
        };
        let feed_forward = deepseek_v3::feed_forward(text, &at, hidden, is_dense)?;
        let mut layer = Layer::new(&at, hidden, attention, feed_forward);
        model.streams = layer.add_sinkhorn_connections(text, &at, false)?;
        model.layers.push(layer);
    }
    model.stream_merge = Some(StreamMerge::Mean);
    model.activation = Activation::clamped_silu(text)?;
    model.name_aliases = &[(".hc_attn_", ".attn_hc."), (".hc_ffn_", ".ffn_hc.")];
    model.ignorable_tensors.push("model.visual.*".into());
    Ok(())
}

/// Whether each layer has KDA. Without `layer_types`, every fourth has not.
fn kda_layers(config: &Config) -> Result<Vec<bool>> {
    let text = &config.text;
    let known = [LINEAR, "full_attention", SPARSE[0], SPARSE[1]];
    let is_kda: Vec<_> = match config.layer_kinds(LAYER_TYPES, &known)? {
        Some(kinds) => kinds.into_iter().map(|kind| kind == LINEAR).collect(),
        None => (0..config.layers()?).map(|number| number % 4 != 3).collect(),
    };
    // transformers does not read the lists, and other engines read nothing else.
    let linear = text.required(KDA, text.object(KDA)?)?;
    for (key, lists_kda) in LISTS.into_iter().zip([true, false]) {
        let Some(list) = linear.ints(key, 0..=MAX_DIM)? else { continue };
        let differs = |number: &usize| list.contains(number) != (is_kda[*number] == lists_kda);
        if let Some(number) = (0..is_kda.len()).find(differs) {
            return Err(linear.invalid(key, format!("contradicts {LAYER_TYPES} in layer {number}")));
        }
    }
    Ok(is_kda)
}

/// The sparse attention of the layer at `at`.
fn mla(text: &Fields, at: &Scope, model: &Model, shares: bool) -> Result<Mla> {
    let mut mla = Mla::from_config(text, &at.child("self_attn"), model.hidden)?;
    mla.norm_eps = model.eps;
    let (block, top_k) = Indexer::pooled_sizes(text, "index_kpool", "index_topk")?;
    let mut own = deepseek_v32::indexer(text, at, &mla, "index_n_heads", text)?;
    let (at, head_dim) = (at.child("self_attn.indexer"), own.queries.head_dim);
    own.pooling = Some(KeyPooling {
        gate: at.bare("index_kpool_compress_gate", &[head_dim, model.hidden], Role::Steering),
        position_bias: at.bare("index_kpool_compress_ape", &[block, head_dim], Role::Bias),
    });
    let kind = if shares { IndexerKind::Shared } else { IndexerKind::Latent(own.into()) };
    mla.indexer = Some(Indexer { block, top_k, kind });
    Ok(mla)
}

fn shrink(config: &mut Map<String, Value>, size: SliceSize) {
    let is_kda = slices::read_whole(config, kda_layers);
    deepseek_v3::shrink(config, size);
    let kinds = is_kda[slices::most_varied_run(&is_kda, size.layers)..].iter().take(size.layers);
    let kinds = kinds.map(|&is_kda| if is_kda { LINEAR } else { SPARSE[0] });
    config.insert(LAYER_TYPES.into(), kinds.collect());
    config.insert(INDEXER_TYPES.into(), vec!["full"; size.layers].into());
    if let Value::Object(kda) = &mut config[KDA] {
        kda.retain(|key, _| !LISTS.contains(&key.as_str()));
    }
}
