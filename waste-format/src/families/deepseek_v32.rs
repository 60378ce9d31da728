//! DeepSeek V3.2: DeepSeek V3 with sparse attention, whose positions each layer's indexer chooses.

use serde_json::{Map, Value, json};

use super::config::{fill, resolve_alias};
use super::deepseek_v3::{self, EXPERTS};
use super::{Config, Family};
use crate::blocks::attention::{Attention, IndexQueries, Indexer, IndexerKind, LatentIndexer, Mla};
use crate::blocks::model::{Layer, Model};
use crate::blocks::rope::Rope;
use crate::blocks::tensor::Scope;
use crate::files::fields::{Fields, Result};

pub(super) const FAMILY: Family = Family {
    model_types: &["deepseek_v32"],
    marker_key: None,
    own_options: &["index_topk"],
    fill_defaults,
    describe,
    shrink: deepseek_v3::shrink,
};

/// The names of sparse attention in `layer_types`: in the releases, and as transformers saves it.
pub(super) const SPARSE: [&str; 2] = ["deepseek_sparse_attention", "indexed_attention"];
const KEY_NORM: &str = "index_k_norm_type";

pub(super) fn fill_defaults(config: &mut Map<String, Value>) {
    resolve_alias(config, "num_experts", EXPERTS);
    let defaults = json!({
        "index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128,
        "max_position_embeddings": 163_840,
    });
    fill(config, defaults);
    deepseek_v3::fill_defaults(config);
}

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    // Other engines read these keys as they do in GLM-5, and transformers does not read them.
    config.text.refuse(&["indexer_rope_interleave", "indexer_types", "index_topk_pattern"])?;
    config.text.require("index_topk_freq", 1)?;
    add_layers(config, model, false, &vec![false; config.layers()?])
}

/// Describes all that GLM-5 has too. `interleaved` says how the indexers pair their channels, and
/// `shares` whether each layer takes an earlier one's choice.
pub(super) fn add_layers(
    config: &Config,
    model: &mut Model,
    interleaved: bool,
    shares: &[bool],
) -> Result<()> {
    let (text, hidden) = (&config.text, model.hidden);
    text.refuse(&["mla_use_nope", "mla_use_output_gate", "index_kpool", "hc_mult"])?;
    text.require("rope_interleave", true)?;
    config.layer_kinds("layer_types", &SPARSE)?;
    for (number, is_dense) in deepseek_v3::dense_layers(config)?.into_iter().enumerate() {
        let at = model.layer_scope(number);
        let mut mla = Mla::from_config(text, &at.child("self_attn"), hidden)?;
        mla.add_rope(text)?;
        let mut own = indexer(text, &at, &mla, "index_n_heads", text)?;
        if own.queries.head_dim < mla.rope_dim {
            let reason = format!("must hold the {} channels that are rotated", mla.rope_dim);
            return Err(text.invalid("index_head_dim", reason));
        }
        own.rope = mla.rope.map(|rope| Rope { interleaved, ..rope });
        let kind =
            if shares[number] { IndexerKind::Shared } else { IndexerKind::Latent(own.into()) };
        mla.indexer = Some(Indexer { block: 1, top_k: text.dim("index_topk")?, kind });
        let feed_forward = deepseek_v3::feed_forward(text, &at, hidden, is_dense)?;
        model.layers.push(Layer::new(&at, hidden, Attention::Mla(mla.into()), feed_forward));
    }
    Ok(())
}

/// The plain indexer of `mla`, in the layer at `at`. `sizes` has `heads_key` and `index_head_dim`.
pub(super) fn indexer(
    text: &Fields,
    at: &Scope,
    mla: &Mla,
    heads_key: &str,
    sizes: &Fields,
) -> Result<LatentIndexer> {
    let Some(q_a) = &mla.q_a else {
        return Err(text.invalid("q_lora_rank", "must be above 0, since the indexer needs it"));
    };
    // Only other engines read these keys: positions that are always chosen, and another norm.
    sizes.refuse(&["index_init_tokens", "index_local_tokens"])?;
    if sizes.text(KEY_NORM)?.is_some_and(|norm| !matches!(norm, "layer" | "layernorm")) {
        return Err(sizes.unsupported(KEY_NORM));
    }
    let at = at.child("self_attn.indexer");
    let (heads, head_dim) = (sizes.dim(heads_key)?, sizes.dim("index_head_dim")?);
    Ok(LatentIndexer::new(&at, IndexQueries::new(&at, &q_a.proj, heads, head_dim)))
}
