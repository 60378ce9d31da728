//! Qwen3 MoE on random weights: its defaults, its options and what it refuses.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use crate::support::{Record, distance, record};
use serde_json::{Value, json};
use waste_model::format::model::{Attention, Gqa};
use waste_model::format::{self, FieldError, Manifest, Settings, Storage, synth};
use waste_model::{Model, Options, Precision};

const IDS: [u32; 9] = [3, 141, 59, 26, 53, 58, 97, 93, 238];

/// A small config with `changes`. As in the releases, its heads together are wider than the model.
fn config(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 64, "vocab_size": 270,
        "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 24,
        "num_experts": 8, "num_experts_per_tok": 2,
        "moe_intermediate_size": 32, "intermediate_size": 80,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn describe(changes: Value) -> Result<format::Model, FieldError> {
    format::Model::from_config(&config(changes))
}

fn gqa(model: &format::Model) -> &Gqa {
    let Attention::Gqa(gqa) = &model.layers[0].attention else { panic!("Qwen3 has GQA") };
    gqa
}

fn moe_layers(model: &format::Model) -> Vec<usize> {
    model.moe_layers().map(|(number, _)| number).collect()
}

/// Runs the container in `dir`, in chunks of this many tokens.
fn run(dir: &Path, chunk: usize) -> Record {
    let options = Options::default().precision(Precision::Exact).chunk(chunk).context(32);
    let model = Model::open(dir, &options).unwrap();
    let record = record(&model, &mut model.session().unwrap(), &IDS);
    assert!(record.logits.iter().all(|logit| logit.is_finite()));
    record
}

#[test]
fn a_model_with_dense_layers_runs_and_so_does_its_slice() {
    for key in ["num_experts", "num_local_experts"] {
        let config = config(json!({ key: 6, "decoder_sparse_step": 2, "mlp_only_layers": [1] }));
        let [dir, slice_dir] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let container = synth::write(&dir, &config, &Settings::default(), 1).unwrap();
        assert_eq!((moe_layers(container.model()), container.model().moe().experts), (vec![3], 6));
        let [whole, stepped] = [IDS.len(), 1].map(|chunk| run(dir.path(), chunk));
        assert!(whole.routes == stepped.routes && distance(&whole.logits, &stepped.logits) < 1e-4);

        let slice = synth::stand_in(container.manifest(), 0).unwrap();
        assert_eq!((moe_layers(slice.model()), slice.model().moe().experts), (vec![0, 1], 4));
        synth::write_manifest(&slice_dir, slice, 1, |_, _| ControlFlow::Continue(())).unwrap();
        assert_eq!(run(slice_dir.path(), 4).routes.len(), 2 * IDS.len());
    }
}

#[test]
fn the_norms_cancel_the_scale_of_a_single_query_or_key_head() {
    let (dir, settings) =
        (tempfile::tempdir().unwrap(), Settings::default().with_trunk(Storage::F32));
    let container = synth::write(&dir, &config(json!({})), &settings, 1).unwrap();
    let (before, gqa) = (run(dir.path(), 4), gqa(container.model()));

    // The checksums would refuse the edited weights.
    let mut manifest = container.manifest().to_json();
    manifest["checksums"] = Value::Null;
    let manifest = manifest.to_string().replace("crc32", "unknown");
    fs::write(dir.path().join(format::MANIFEST_FILE), manifest).unwrap();
    for (tensor, is_normed) in [(&gqa.q, true), (&gqa.k, true), (&gqa.v, false)] {
        let entry = container.manifest().entry(tensor);
        let mut trunk = fs::read(container.trunk_path()).unwrap();
        let head = &mut trunk[entry.values.start as usize..][..gqa.head_dim * entry.row_bytes];
        for bytes in head.as_chunks_mut().0 {
            *bytes = (8.0 * f32::from_le_bytes(*bytes)).to_le_bytes();
        }
        fs::write(container.trunk_path(), trunk).unwrap();
        let moved = distance(&run(dir.path(), 4).logits, &before.logits);
        assert_eq!(moved < 1e-3, is_normed, "{} moves the logits by {moved}", tensor.name);
    }
}

#[test]
fn absent_keys_have_the_defaults_of_transformers() {
    let bare = json!({ "model_type": "qwen3_moe" });
    for config in [bare.clone(), json!({ "text_config": bare })] {
        let model = format::Model::from_config(&config).unwrap();
        let (gqa, moe) = (gqa(&model), model.moe());
        assert_eq!((gqa.heads, gqa.kv_heads, gqa.head_dim, gqa.rope_theta), (32, 4, 64, 1e4));
        assert_eq!(
            (moe.experts, moe.top_k, moe.inner, moe.router.renormalize),
            (128, 8, 768, false)
        );
        assert_eq!((moe_layers(&model).len(), model.max_context), (24, Some(32_768)));
        let manifest = Manifest::predict(&model, &Settings::default()).unwrap().to_json();
        assert_eq!(*Manifest::from_json(&manifest).unwrap().model(), model);
    }
}

#[test]
fn a_config_that_transformers_5_has_saved_is_read() {
    let config = json!({
        "model_type": "qwen3_moe", "num_local_experts": 16, "norm_topk_prob": true,
        "rope_parameters": { "rope_type": "default", "rope_theta": 1e6 },
    });
    let model = format::Model::from_config(&config).unwrap();
    assert_eq!((model.moe().experts, gqa(&model).rope_theta), (16, 1e6));
    assert!(model.moe().router.renormalize && model.config().get("num_experts").is_none());
}

#[test]
fn a_window_acts_only_with_its_flag() {
    let window = |changes| describe(changes).map(|model| gqa(&model).window).ok();
    assert_eq!(window(json!({ "sliding_window": 9, "max_window_layers": 2 })), Some(None));
    assert_eq!(window(json!({ "use_sliding_window": true })), Some(Some(4096)));
    for (size, expected) in [(None, Some(None)), (Some(9), Some(Some(9))), (Some(0), None)] {
        assert_eq!(window(json!({ "use_sliding_window": true, "sliding_window": size })), expected);
    }
}

#[test]
fn what_is_impossible_or_not_implemented_is_refused_by_name() {
    for (key, value) in [
        ("rope_scaling", json!({ "rope_type": "longrope", "factor": 4.0 })),
        ("partial_rotary_factor", json!(0.5)),
        ("qkv_bias", json!(true)),
        ("use_qk_norm", json!(false)),
        ("shared_expert_intermediate_size", json!(64)),
        ("hidden_act", json!("gelu")),
        ("num_experts", json!(0)),
        ("decoder_sparse_step", json!(0)),
        ("decoder_sparse_step", json!(5)),
        ("mlp_only_layers", json!([0, 1, 2, 3])),
    ] {
        let message = describe(json!({ key: value })).unwrap_err().to_string();
        assert!(message.contains(&format!("`{key}`")), "{key}: {message}");
    }
}
