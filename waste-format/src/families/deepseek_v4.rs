//! DeepSeek V4: compressed attention, Sinkhorn hyper-connections, a clamped activation, and experts in
//! every layer, which the first layers choose by token id. Its tensors have DeepSeek's own names.

use serde_json::{Map, Value, json};

use super::config::{fill, resolve_alias};
use super::deepseek_v3::EXPERTS;
use super::{Config, Family, Renaming, SliceSize, slices};
use crate::blocks::attention::{
    Attention, Compressed, Compressor, Entries, EntryChoice, EntrySource, IndexKeys, IndexQueries,
    MAX_RATIO,
};
use crate::blocks::feed_forward::FeedForward;
use crate::blocks::hyper::{StreamMerge, StreamWeights};
use crate::blocks::mlp::{Activation, Mlp};
use crate::blocks::model::{Layer, Model};
use crate::blocks::moe::{ExpertNaming, Moe, MoeSizes};
use crate::blocks::router::{Router, RouterKind};
use crate::blocks::tensor::{Role, Scope};
use crate::files::fields::{Fields, MAX_DIM, Result};

pub(super) const FAMILY: Family = Family {
    model_types: &["deepseek_v4"],
    marker_key: None,
    own_options: &["index_topk", "sliding_window", "swiglu_limit", "partial_rotary_factor"],
    fill_defaults,
    describe,
    shrink,
};

/// The releases give each layer's ratio. transformers saves its kind, and a rate for each kind.
pub(super) const RATIOS: &str = "compress_ratios";
const LAYER_TYPES: &str = "layer_types";
const WINDOW: &str = "sliding_attention";
const SPARSE: &str = "compressed_sparse_attention";
const HEAVY: &str = "heavily_compressed_attention";
/// The same goes for the layers with hash routing.
const HASH_LAYERS: &str = "num_hash_layers";
const MLP_TYPES: &str = "mlp_layer_types";

/// The draft heads, the vision tower, and the routers' biases for image tokens.
const IGNORABLE: [&str; 5] = ["mtp.*", "vision.*", "aligner.*", "image_*", "*.gate.bias_vl"];

/// How transformers saves the tensors: by default, and under the names of its own modules.
const SAVED_NAMINGS: &[Renaming] = &[
    &[
        ("^embed.", "^embed_tokens."),
        ("^hc_head_", "^hc_head.hc_"),
        (".attn.kv_norm.", ".attn.norm."),
        ("^", "model."),
    ],
    &[
        ("^head.", "lm_head."),
        ("^", "model."),
        (".attn_norm.", ".input_layernorm."),
        (".ffn_norm.", ".post_attention_layernorm."),
        (".hc_attn_", ".attn_hc."),
        (".hc_ffn_", ".ffn_hc."),
        (".attn.", ".self_attn."),
        (".ffn.", ".mlp."),
        (".compressor.norm.", ".compressor.kv_norm."),
        (".indexer.compressor.", ".indexer."),
        (".indexer.", ".compressor.indexer."),
        (".weights_proj.", ".scorer.weights_proj."),
        (".wq_a.", ".q_a_proj."),
        (".wq_b.", ".q_b_proj."),
        (".q_norm.", ".q_a_norm."),
        (".wkv.", ".kv_proj."),
        (".wgate.", ".gate_proj."),
        (".wo_a.", ".o_a_proj."),
        (".wo_b.", ".o_b_proj."),
        (".ape", ".position_bias"),
        (".attn_sink", ".sinks"),
        (".gate.bias", ".gate.e_score_correction_bias"),
        (".w1.", ".gate_proj."),
        (".w3.", ".up_proj."),
        (".w2.", ".down_proj."),
    ],
];

fn fill_defaults(config: &mut Map<String, Value>) {
    resolve_alias(config, "num_local_experts", EXPERTS);
    resolve_alias(config, "intermediate_size", "moe_intermediate_size");
    let defaults = json!({
        "vocab_size": 129_280, "hidden_size": 4096, "num_hidden_layers": 43, "swiglu_limit": 10.0,
        "num_attention_heads": 64, "head_dim": 512, "q_lora_rank": 1024, "sliding_window": 128,
        "o_groups": 8, "o_lora_rank": 1024, "compress_rope_theta": 160_000.0,
        "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
        "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, HASH_LAYERS: 3,
        EXPERTS: 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048,
        "routed_scaling_factor": 1.5, "max_position_embeddings": 1_048_576,
    });
    fill(config, defaults);
}

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    let text = &config.text;
    // These are DeepSeek V4.1's, whose layers are not this family's.
    text.refuse(&["kv_source_layer_ids", "index_source_layer_ids", "engram_layer_ids"])?;
    start(config, model)?;
    model.saved_namings = SAVED_NAMINGS;
    for (number, (kind, is_hashed)) in kinds(config)?.into_iter().zip(hashed(config)?).enumerate() {
        let at = model.layer_scope(number);
        let attn = at.child("attn");
        let mut attention = Compressed::from_config(text, &attn, model.hidden, kind != WINDOW)?;
        attention.has_query_norm = true;
        if kind != WINDOW {
            let ratio = ratio(text, kind, number)?;
            attention.entries = Some(entries(text, &attn, &attention, ratio, kind == SPARSE)?);
        }
        let mut moe = moe(text, &at.child("ffn"))?;
        if is_hashed {
            let shape = [model.vocab, moe.top_k];
            moe.router.expert_ids = Some(at.bare("ffn.gate.tid2eid", &shape, Role::ExpertIds));
            model.ignorable_tensors.extend(moe.router.bias.take().map(|bias| bias.name));
        }
        push_layer(text, &at, model, attention, moe, false)?;
    }
    let weights =
        StreamWeights::from_config(text, &Scope(String::new()), "head", model.streams, 1)?;
    model.stream_merge = Some(StreamMerge::Weighted(weights.into()));
    Ok(())
}

/// Describes all that lies outside the layers and that V4.1 has too.
pub(super) fn start(config: &Config, model: &mut Model) -> Result<()> {
    config.unwrap_text_model(model)?;
    model.layers_module = "layers";
    model.embedding.name = "embed.weight".into();
    model.final_norm.name = "norm.weight".into();
    if let Some(head) = &mut model.head {
        head.name = "head.weight".into();
    }
    model.activation = Activation::clamped_silu(&config.text)?;
    model.ignorable_tensors.extend(IGNORABLE.map(String::from));
    Ok(())
}

/// Adds the layer at `at`, with its norms and hyper-connections.
pub(super) fn push_layer(
    text: &Fields,
    at: &Scope,
    model: &mut Model,
    attention: Compressed,
    moe: Moe,
    has_late_pre: bool,
) -> Result<()> {
    // SGLang tells V4 from V4.1 by these keys.
    text.require("q_head_norm", attention.has_query_norm)?;
    text.require("hc_pre_from_prev_sublayer", has_late_pre)?;
    let attention = Attention::Compressed(attention.into());
    let mut layer = Layer {
        attention_norm: at.norm("attn_norm", model.hidden),
        feed_forward_norm: at.norm("ffn_norm", model.hidden),
        ..Layer::new(at, model.hidden, attention, FeedForward::Moe(moe.into()))
    };
    model.streams = layer.add_sinkhorn_connections(text, at, has_late_pre)?;
    model.layers.push(layer);
    Ok(())
}

/// The mixture of experts at `at`, with a router that goes by scores.
pub(super) fn moe(text: &Fields, at: &Scope) -> Result<Moe> {
    text.require("scoring_func", "sqrtsoftplus")?;
    text.require("topk_method", "noaux_tc")?;
    text.require("norm_topk_prob", true)?;
    for key in ["n_shared_experts", "n_group", "moe_layer_freq"] {
        text.require(key, 1)?;
    }
    text.refuse(&["first_k_dense_replace"])?;
    let keys = MoeSizes {
        experts: EXPERTS,
        top_k: "num_experts_per_tok",
        width: "hidden_size",
        inner: "moe_intermediate_size",
    };
    let sizes @ MoeSizes { experts, width, inner, .. } = keys.read(text)?;
    let router = Router {
        bias: Some(at.bare("gate.bias", &[experts], Role::RouterBias)),
        renormalize: true,
        scale: text.required("routed_scaling_factor", text.positive("routed_scaling_factor")?)?,
        ..Router::new(RouterKind::SqrtSoftplus, at.weight("gate", &[experts, width], Role::Router))
    };
    let parts = ["w1", "w3", "w2"];
    Ok(Moe {
        shared: Some(Mlp::named(&at.child("shared_experts"), parts, width, inner)),
        ..Moe::new(sizes, router, ExpertNaming::Separate { prefix: at.child("experts").0, parts })
    })
}

/// The queries of the indexer of `attention`, whose tensors are under `at`.
pub(super) fn index_queries(
    text: &Fields,
    at: &Scope,
    attention: &Compressed,
) -> Result<IndexQueries> {
    let (heads, head_dim) = (text.dim("index_n_heads")?, text.dim("index_head_dim")?);
    if head_dim < attention.rope.dim {
        let reason = format!("must hold the {} channels that are rotated", attention.rope.dim);
        return Err(text.invalid("index_head_dim", reason));
    }
    Ok(IndexQueries::new(&at.child("indexer"), &attention.q_a.proj, heads, head_dim))
}

/// The entries of `attention`. In a sparse layer their blocks overlap, and an indexer chooses among them.
fn entries(
    text: &Fields,
    at: &Scope,
    attention: &Compressed,
    ratio: usize,
    is_sparse: bool,
) -> Result<Entries> {
    let compressor = |name, width| {
        let at = at.child(name);
        let mut compressor = Compressor::new(&at, attention.out.rows(), width, ratio, is_sparse);
        compressor.position_bias = Some(at.bare("ape", &[ratio, compressor.kv.rows()], Role::Bias));
        compressor
    };
    let (keys, choice) = if is_sparse {
        let (top_k, queries) = (text.dim("index_topk")?, index_queries(text, at, attention)?);
        let keys = IndexKeys::Compressed(compressor("indexer.compressor", queries.head_dim));
        (
            Some(keys.into()),
            EntryChoice::Indexed { top_k, queries: queries.into(), candidates: None },
        )
    } else {
        (None, EntryChoice::All)
    };
    let compressor = compressor("compressor", attention.head_dim).into();
    Ok(Entries { ratio, source: EntrySource::Own { compressor, keys }, choice })
}

/// The ratios that the config lists, if it does. Those of the draft layers are left out.
pub(super) fn listed_ratios(config: &Config, most: usize) -> Result<Option<Vec<usize>>> {
    let (text, layers) = (&config.text, config.layers()?);
    match text.ints(RATIOS, 0..=most)? {
        Some(list) if list.len() < layers => {
            Err(text.invalid(RATIOS, format!("must list all {layers} layers")))
        }
        list => Ok(list.map(|list| list[..layers].to_vec())),
    }
}

/// Each layer's kind of attention.
fn kinds(config: &Config) -> Result<Vec<&'static str>> {
    let known = [WINDOW, SPARSE, HEAVY];
    let of_ratio = |ratio| match ratio {
        0 => WINDOW,
        4 => SPARSE,
        _ => HEAVY,
    };
    let usual = |number| if number > 2 && number % 2 == 1 { SPARSE } else { HEAVY };
    Ok(match (config.layer_kinds(LAYER_TYPES, &known)?, listed_ratios(config, MAX_RATIO)?) {
        (Some(kinds), _) => kinds,
        (None, Some(ratios)) => ratios.into_iter().map(of_ratio).collect(),
        (None, None) => (0..config.layers()?).map(usual).collect(),
    })
}

/// The ratio of the layer `number`, which is of a `kind` that has entries.
fn ratio(text: &Fields, kind: &str, number: usize) -> Result<usize> {
    let (key, usual) =
        if kind == SPARSE { ("compress_rate_csa", 4) } else { ("compress_rate_hca", 128) };
    let saved = text.object("compress_rates")?.map(|rates| rates.int(kind, 2..=MAX_RATIO));
    if let Some(rate) = text.int(key, 2..=MAX_RATIO)?.or(saved.transpose()?.flatten()) {
        return Ok(rate);
    }
    let listed = text.ints(RATIOS, 0..=MAX_RATIO)?.filter(|_| text.get(LAYER_TYPES).is_none());
    match listed.map_or(usual, |ratios| ratios[number]) {
        1 => {
            Err(text.invalid(RATIOS, format!("has 1 for layer {number}, which compresses nothing")))
        }
        ratio => Ok(ratio),
    }
}

/// Whether each layer chooses its experts by token id.
fn hashed(config: &Config) -> Result<Vec<bool>> {
    let count = config.text.int(HASH_LAYERS, 0..=MAX_DIM)?.unwrap_or(3);
    Ok(match config.layer_kinds(MLP_TYPES, &["hash_moe", "moe"])? {
        Some(kinds) => kinds.into_iter().map(|kind| kind == "hash_moe").collect(),
        None => (0..config.layers()?).map(|number| number < count).collect(),
    })
}

/// Keeps hash routing in the first layer, if the model has any and the slice has other layers.
fn shrink(config: &mut Map<String, Value>, size: SliceSize) {
    let has_hash = slices::read_whole(config, hashed).contains(&true) && size.layers > 1;
    config.shift_remove(MLP_TYPES);
    config.insert(HASH_LAYERS.into(), usize::from(has_hash).into());
    config.insert(EXPERTS.into(), size.experts.into());
    // Few layers lack entries, and they come first. One is kept if there is room for all three kinds.
    let kinds = slices::read_whole(config, kinds);
    let windows = kinds.iter().take_while(|&&kind| kind == WINDOW).count();
    let skipped =
        windows.saturating_sub(usize::from(size.layers > 2)).min(kinds.len() - size.layers);
    let first = skipped + slices::most_varied_run(&kinds[skipped..], size.layers);
    for key in [LAYER_TYPES, RATIOS] {
        if let Some(Value::Array(list)) = config.get_mut(key) {
            list.drain(..first);
        }
    }
    if [LAYER_TYPES, RATIOS].iter().all(|&key| config.get(key).is_none_or(Value::is_null)) {
        config.insert(LAYER_TYPES.into(), kinds[first..].into());
    }
}
