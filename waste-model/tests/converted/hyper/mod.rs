//! Hyper-connections, hash routers and the clamped activation.

mod definition;

use std::fs;
use std::ops::ControlFlow;
use std::time::Instant;

use serde_json::{Value, json};
use tempfile::TempDir;
use waste_model::format::{MANIFEST_FILE, Settings, TRUNK_FILE, read_json, synth};
use waste_model::{Backend, Model, Observer, Options, Phase, Precision, Progress};

use self::definition::Checkpoint;
use crate::support::{distance, record};

/// More than are decoded together, and more than the head takes at once.
const TOKENS: u32 = 34;

/// A small config of `family`. No width is a multiple of 16, and `hc_eps` is large enough to show.
fn config(family: &str) -> Value {
    let mut config = json!({
        "model_type": family, "num_hidden_layers": 2, "hidden_size": 24, "vocab_size": 270,
        "num_attention_heads": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 8,
        "rms_norm_eps": 1e-3,
    });
    let sinkhorn = json!({
        "hc_mult": 4, "hc_eps": 0.05, "hc_sinkhorn_iters": 3, "swiglu_limit": 0.8,
        "n_routed_experts": 5, "routed_scaling_factor": 1.5, "q_lora_rank": 8,
    });
    let window = json!({
        "head_dim": 16, "qk_rope_head_dim": 8, "o_lora_rank": 8, "o_groups": 1, "sliding_window": 4,
        "compress_ratios": [0, 0], "rope_theta": 10000, "compress_rope_theta": 10000,
    });
    let linear = json!({ "layer_types": ["linear_attention", "linear_attention"] });
    let parts = match family {
        "deepseek_v4" => [sinkhorn, window, json!({ "num_hash_layers": 1 })],
        "deepseek_v41" => {
            [sinkhorn, window, json!({ "kv_source_layer_ids": [], "index_source_layer_ids": [] })]
        }
        "glm5_next" => {
            let own = json!({
                "hc_mult": 3, "linear_num_heads": 1, "linear_head_dim": 16,
                "first_k_dense_replace": 1, "intermediate_size": 24,
            });
            [sinkhorn, linear, own]
        }
        _ => {
            let own = json!({
                "hc_count": 3, "hc_lowrank": 10, "num_experts": 5, "shared_expert_intermediate_size": 8,
                "linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16,
                "linear_value_head_dim": 16,
            });
            [json!({}), linear, own]
        }
    };
    for part in parts {
        config.as_object_mut().unwrap().extend(part.as_object().unwrap().clone());
    }
    config
}

fn ids() -> Vec<u32> {
    (1..=TOKENS).map(|n| n * 7 % 256).collect()
}

fn options() -> Options {
    Options::default().context(64).precision(Precision::Exact)
}

/// Holds `family` to its equations, and to the same bits whatever the threads and the batch.
fn check(family: &str) {
    let checkpoint = Checkpoint::new(&config(family));
    let logits = ids().into_iter().flat_map(|id| checkpoint.logits(id));
    let expected = Vec::from_iter(logits.map(|logit| logit as f32));
    let dir = checkpoint.convert_without_loss();
    for backend in [Backend::best(), Backend::portable()] {
        let [alone, together] = [(1, 1), (64, 3)].map(|(chunk, threads)| {
            let options = options().backend(backend).chunk(chunk).threads(threads);
            let model = Model::open(&dir, &options).unwrap();
            let logits = record(&model, &mut model.session().unwrap(), &ids()).logits;
            assert!(model.profile().get(Phase::Hyper).bytes > 0);
            logits
        });
        let error = distance(&alone, &expected);
        assert!(error < 1e-4, "{family} on {}: off by {error}", backend.name());
        assert!(alone == together, "{family} on {}", backend.name());
    }
}

#[test]
fn the_sinkhorn_form_with_a_weighted_head_and_a_hash_router_follows_its_equations() {
    check("deepseek_v4");
}

#[test]
fn the_sinkhorn_form_with_a_late_pre_follows_its_equations() {
    check("deepseek_v41");
}

#[test]
fn the_sinkhorn_form_with_a_mean_follows_its_equations() {
    check("glm5_next");
}

#[test]
fn the_gated_form_follows_its_equations() {
    check("qwen4_exp");
}

/// A random container in which both layers have a hash router.
fn hashed() -> TempDir {
    let (dir, mut config) = (TempDir::new().unwrap(), config("deepseek_v4"));
    config["num_hash_layers"] = 2.into();
    synth::write(&dir, &config, &Settings::default(), 1).unwrap();
    dir
}

#[test]
fn hashed_experts_are_read_before_the_first_layer_and_are_no_guesses() {
    struct Cancel;
    impl Observer for Cancel {
        fn progress(&mut self, _: Progress) -> ControlFlow<()> {
            ControlFlow::Break(())
        }
    }
    let dir = hashed();
    for (ids, experts) in [(&ids()[..1], 2 * 3), (&ids()[..], 2 * 5)] {
        let model = Model::open(&dir, &options().lookahead(0)).unwrap();
        let mut session = model.session().unwrap();
        assert!(model.eval(&mut session, ids, &mut Cancel).is_err());
        // No layer has run. The readers go on with what was announced to them.
        let start = Instant::now();
        while model.stats().bytes_read < experts * model.plan().record_bytes {
            assert!(start.elapsed().as_secs() < 60, "the experts were not read");
            std::thread::yield_now();
        }
        model.eval(&mut session, ids, &mut ()).unwrap();
        assert_eq!(model.stats().bytes_read, experts * model.plan().record_bytes);

        let model = Model::open(&dir, &options()).unwrap();
        model.eval(&mut model.session().unwrap(), ids, &mut ()).unwrap();
        assert_eq!(model.stats().guesses_made, 0);
    }
}

#[test]
fn a_table_that_names_no_expert_is_refused_at_load() {
    let dir = hashed();
    let path = dir.path().join(TRUNK_FILE);
    let model = Model::open(&dir, &options()).unwrap();
    let start = model.manifest().find("layers.1.ffn.gate.tid2eid").unwrap().values.start as usize;
    drop(model);
    // Checksums would find the change first.
    let manifest_path = dir.path().join(MANIFEST_FILE);
    let mut manifest = read_json(&manifest_path).unwrap();
    manifest.as_object_mut().unwrap().remove("checksums");
    for entry in manifest["trunk"].as_array_mut().unwrap() {
        entry.as_object_mut().unwrap().remove("crc32");
    }
    fs::write(manifest_path, manifest.to_string()).unwrap();
    for expert in [5.0f32, -1.0, 0.5] {
        let mut trunk = fs::read(&path).unwrap();
        trunk[start + 4 * 7..][..4].copy_from_slice(&expert.to_le_bytes());
        fs::write(&path, trunk).unwrap();
        let error = Model::open(&dir, &options()).err().unwrap().to_string();
        let cause = format!("`layers.1.ffn.gate.tid2eid` sends token 2 to expert {expert},");
        assert!(error.contains(TRUNK_FILE) && error.contains(&cause), "{error}");
    }
}
