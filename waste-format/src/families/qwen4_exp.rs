//! Qwen3.8-Flash-Next: Qwen3.5 with gated hyper-connections, a pooled indexer in each GQA layer, and an
//! n-gram table. Its vision tower is left out.

use serde_json::{Map, Value, json};

use super::config::fill;
use super::qwen3_next::{self, FULL, LAYER_TYPES};
use super::{Config, Family, qwen3_5_moe};
use crate::blocks::attention::{Attention, FusedIndexer, Gqa, Indexer, IndexerKind};
use crate::blocks::hyper::{GatedConnection, GatedMix, HyperConnection, MAX_STREAMS, StreamMerge};
use crate::blocks::model::Model;
use crate::blocks::ngram;
use crate::blocks::tensor::{Role, Scope};
use crate::files::fields::{Fields, Result};

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen4_exp", "qwen4_exp_text"],
    fill_defaults,
    describe,
    ..qwen3_next::FAMILY
};

fn fill_defaults(config: &mut Map<String, Value>) {
    let defaults = json!({
        "vocab_size": 248_320, "num_hidden_layers": 40, "partial_rotary_factor": 1.0,
        "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true,
        "hc_count": 4, "hc_lowrank": 320,
    });
    fill(config, defaults);
    qwen3_next::fill_shared_defaults(config);
    // transformers saves the release's `full_attention` under another name.
    let kinds = config.get_mut(LAYER_TYPES).and_then(Value::as_array_mut).into_iter().flatten();
    kinds.filter(|kind| *kind == "indexed_attention").for_each(|kind| *kind = FULL.into());
}

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    let text = &config.text;
    qwen3_5_moe::add_layers(config, model, text.flag("norm_topk_prob", true)?)?;
    model.streams = text.required_int("hc_count", 2..=MAX_STREAMS)?;
    let (streams, rank) = (model.streams, text.dim("hc_lowrank")?);
    let width = streams * model.hidden;
    let site = |at: Scope| {
        let inject = at.weight("block_inject_weight", &[streams, width], Role::Steering);
        let site = GatedConnection { mix: GatedMix::new(&at, width, rank), inject };
        (at.norm("hc_norm", width), Some(HyperConnection::Gated(site.into())))
    };
    for number in 0..model.layers.len() {
        let (at, layer) = (model.layer_scope(number), &mut model.layers[number]);
        (layer.attention_norm, layer.attention_hyper) = site(at.child("attn_hyper_connection"));
        (layer.feed_forward_norm, layer.feed_forward_hyper) =
            site(at.child("mlp_hyper_connection"));
        if let Attention::Gqa(gqa) = &mut layer.attention {
            gqa.indexer = Some(indexer(text, &at.child("self_attn.indexer"), gqa)?);
        }
    }
    let at = Scope(model.tensor_prefix.clone()).child("model.hyper_connection_mixer");
    model.final_norm = at.norm("hc_norm", width);
    model.stream_merge = Some(StreamMerge::Gated(GatedMix::new(&at, width, rank).into()));
    ngram::add_ple(text, model, streams)
}

fn indexer(text: &Fields, at: &Scope, gqa: &Gqa) -> Result<Indexer> {
    text.require("indexer_kv_heads", 1)?;
    let (heads, head_dim) = (text.dim("indexer_n_heads")?, text.dim("indexer_head_dim")?);
    if head_dim < gqa.rope.dim {
        let reason = format!("must hold the {} channels that are rotated", gqa.rope.dim);
        return Err(text.invalid("indexer_head_dim", reason));
    }
    let (block, top_k) = Indexer::pooled_sizes(text, "indexer_compress_ratio", "indexer_budget")?;
    let own = FusedIndexer {
        heads,
        head_dim,
        qk: at.weight("index_qk_proj", &[(heads + 1) * head_dim, gqa.k.cols()], Role::Steering),
        q_norm: at.norm("q_layernorm", head_dim),
        k_norm: at.norm("k_layernorm", head_dim),
        rope: gqa.rope,
    };
    Ok(Indexer { block, top_k, kind: IndexerKind::Fused(own.into()) })
}
