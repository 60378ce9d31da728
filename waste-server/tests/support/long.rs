//! A model that was trained for a long context, and is thin enough to compute one quickly.

use serde_json::json;
use tempfile::TempDir;
use waste_model::format::synth;
use waste_model::{ContextAdvice, Options};
use waste_server::{Server, Settings};

pub const TRAINED: usize = 100_000;

pub fn thin_container() -> TempDir {
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": 32, "vocab_size": 262,
        "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32, "eos_token_id": 257,
        "num_experts": 4, "num_experts_per_tok": 1, "moe_intermediate_size": 32,
        "max_position_embeddings": TRAINED,
    });
    let dir = tempfile::tempdir().unwrap();
    synth::write(&dir, &config, &Default::default(), 1).unwrap();
    dir
}

/// The `options` with a budget for a context of a little over so many `positions`, and that context.
pub fn holding(
    dir: &TempDir,
    options: &Options,
    settings: &Settings,
    positions: usize,
) -> (Options, usize) {
    let plan = |options: &Options| Server::plan(dir, options, settings).unwrap();
    // The advice adds room for a reply.
    let advice = ContextAdvice::find(positions - 1024, &options.clone().budget(1), |o| Ok(plan(o)));
    let Ok(ContextAdvice::Budget { bytes, .. }) = advice else { panic!("{advice:?}") };
    let options = options.clone().budget(bytes);
    let context = plan(&options).ctx;
    (options, context)
}
