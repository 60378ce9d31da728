//! GLM-5 to GLM-5.3: DeepSeek V3.2, whose indexers pair their channels as MLA does. From GLM-5.2 on, most
//! layers have no indexer and take the choice of the last one that has.

use serde_json::{Map, Value, json};

use super::config::fill;
use super::{Config, Family, SliceSize, deepseek_v3, deepseek_v32, slices};
use crate::blocks::model::Model;
use crate::files::fields::{MAX_DIM, Result};

pub(super) const FAMILY: Family = Family {
    model_types: &["glm_moe_dsa"],
    fill_defaults,
    describe,
    shrink,
    ..deepseek_v32::FAMILY
};

/// The key that says of each layer whether it has an indexer, and its two values.
pub(super) const INDEXER_TYPES: &str = "indexer_types";
const KINDS: [&str; 2] = ["full", "shared"];
const PATTERN: &str = "index_topk_pattern";

fn fill_defaults(config: &mut Map<String, Value>) {
    let defaults = json!({
        "vocab_size": 154_880, "hidden_size": 6144, "num_hidden_layers": 78, "rms_norm_eps": 1e-5,
        "intermediate_size": 12_288, "num_attention_heads": 64, "q_lora_rank": 2048,
        "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32,
        "n_group": 1, "topk_group": 1, "max_position_embeddings": 202_752,
    });
    fill(config, defaults);
    deepseek_v32::fill_defaults(config);
}

fn describe(config: &Config, model: &mut Model) -> Result<()> {
    config.text.require("indexer_rope_interleave", true)?;
    deepseek_v32::add_layers(config, model, true, &sharing_layers(config, 0)?)
}

/// Whether each layer takes an earlier one's choice. `first` is the first layer with sparse attention.
pub(super) fn sharing_layers(config: &Config, first: usize) -> Result<Vec<bool>> {
    let (text, layers) = (&config.text, config.layers()?);
    let mut key = text.either(INDEXER_TYPES, PATTERN);
    let shares: Vec<_> = if let (PATTERN, Some(Value::String(letters))) = (key, text.get(key)) {
        if letters.len() < layers || letters.contains(|letter| !matches!(letter, 'F' | 'S')) {
            return Err(text.invalid(key, format!("must have F or S for all {layers} layers")));
        }
        letters.bytes().take(layers).map(|letter| letter == b'S').collect()
    } else if let Some(kinds) = config.layer_kinds(key, &KINDS)? {
        kinds.into_iter().map(|kind| kind == KINDS[1]).collect()
    } else {
        key = "index_skip_topk_offset";
        let offset = text.int(key, 0..=MAX_DIM)?.unwrap_or(2);
        let period = text.optional_dim("index_topk_freq")?.unwrap_or(1);
        (1..=layers).map(|count| !count.saturating_sub(offset).is_multiple_of(period)).collect()
    };
    match shares.get(first) {
        Some(true) => Err(text.invalid(key, format!("leaves layer {first} no choice to share"))),
        _ => Ok(shares),
    }
}

fn shrink(config: &mut Map<String, Value>, size: SliceSize) {
    let shares = slices::read_whole(config, |config| sharing_layers(config, 0));
    deepseek_v3::shrink(config, size);
    let kinds = shares[slices::most_varied_run(&shares, size.layers)..].iter().take(size.layers);
    config.insert(INDEXER_TYPES.into(), kinds.map(|&shares| KINDS[usize::from(shares)]).collect());
}
