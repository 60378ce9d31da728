//! What every family must have, on small models with random weights.

mod singles;
mod sparse;

use std::ops::ControlFlow;

use crate::support::{distance, record};
use serde_json::{Value, json};
use tempfile::TempDir;
use waste_model::format::{self, Settings, Storage, synth};
use waste_model::{Generation, Generator, Logits, Model, Options, Precision, Sampling, Segment};

/// A small config of each family, with the options that its releases use.
fn configs() -> Vec<Value> {
    let yarn = json!({ "type": "yarn", "factor": 8, "mscale": 1, "mscale_all_dim": 1, "original_max_position_embeddings": 16 });
    let families = [
        json!({ "model_type": "qwen3_moe", "num_experts": 8, "attention_bias": true, "rope_scaling": yarn }),
        json!({ "model_type": "glm4_moe", "n_routed_experts": 8, "attention_bias": true, "use_qk_norm": true }),
        json!({ "model_type": "minimax_m2", "num_local_experts": 8, "rotary_dim": 8 }),
        json!({
            "model_type": "deepseek_v3", "n_routed_experts": 8, "n_group": 4, "topk_group": 2,
            "first_k_dense_replace": 1, "num_key_value_heads": 4, "rope_scaling": yarn,
            "q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24,
        }),
    ];
    let with_sizes = |family: Value| {
        let mut config = json!({
            "num_hidden_layers": 3, "hidden_size": 128, "vocab_size": 270, "num_attention_heads": 4,
            "num_key_value_heads": 2, "head_dim": 32, "num_experts_per_tok": 2,
            "moe_intermediate_size": 32, "intermediate_size": 80,
        });
        config.as_object_mut().unwrap().extend(family.as_object().unwrap().clone());
        config
    };
    families.map(with_sizes).into()
}

/// A container of each family, with the name of the family.
fn containers() -> impl Iterator<Item = (Value, TempDir)> {
    let settings = Settings::default().with_trunk(Storage::Q4G).with_small_tensor(4096);
    configs().into_iter().map(move |config| {
        let dir = tempfile::tempdir().unwrap();
        synth::write(&dir, &config, &settings, 1).unwrap();
        (config["model_type"].clone(), dir)
    })
}

fn options() -> Options {
    Options::default().context(100).threads(2)
}

fn ids(count: u32, step: u32) -> Vec<u32> {
    (1..=count).map(|n| n * step % 256).collect()
}

#[test]
fn a_streamed_trunk_changes_no_bit() {
    for (family, dir) in containers() {
        let resident = Model::open(&dir, &options()).unwrap();
        let small = options().stream_trunk(true).budget(resident.plan().streaming_floor_bytes);
        let streamed = Model::open(&dir, &small.threads(1)).unwrap();
        let [a, b] =
            [&resident, &streamed].map(|m| record(m, &mut m.session().unwrap(), &ids(20, 7)));
        assert!(a == b, "{family}");
    }
}

#[test]
fn a_saved_session_goes_on_as_if_it_had_run_in_one_pass() {
    for (family, dir) in containers() {
        let model = Model::open(&dir, &options().precision(Precision::Exact)).unwrap();
        let (ids, path) = (ids(40, 7), dir.path().join("saved"));
        let whole = record(&model, &mut model.session().unwrap(), &ids).logits;

        let [mut first, mut second] = [(); 2].map(|()| model.session().unwrap());
        let start = record(&model, &mut first, &ids[..23]).logits;
        model.save_session(&first, &[], &path, &mut ()).unwrap();
        model.load_session(&mut second, &path, &mut ()).unwrap();
        let rest = record(&model, &mut second, &ids[23..]).logits;
        assert!(distance(&rest, &whole[start.len()..]) < 1e-4, "{family}");
    }
}

#[test]
fn sessions_at_different_positions_share_a_pass() {
    for (family, dir) in containers() {
        let model = Model::open(&dir, &options().precision(Precision::Exact)).unwrap();
        let (long, short) = (ids(30, 7), ids(5, 11));
        let [mut a, mut b] = [(); 2].map(|()| model.session().unwrap());
        model.eval(&mut a, &long[..21], &mut ()).unwrap();
        let segments = [Segment::new(&mut a, &long[21..]), Segment::new(&mut b, &short)];
        model.forward(&mut segments.map(|segment| segment.logits(Logits::Last)), &mut ()).unwrap();
        for (shared, ids) in [(&a, &long), (&b, &short)] {
            let mut alone = model.session().unwrap();
            let expected = model.eval(&mut alone, ids, &mut ()).unwrap();
            assert!(distance(shared.logits().unwrap(), expected) < 1e-4, "{family}");
        }
    }
}

#[test]
fn drafts_change_no_reply() {
    // The bias makes a text that repeats itself, with a slip now and then.
    let sampling = Sampling::new().temperature(1.0).seed(3).bias(7, 8.0);
    let generation = Generation::new().sampling(sampling).max_tokens(40).ignore_eos(true);
    for (family, dir) in containers() {
        let [plain, drafted] = [false, true].map(|drafts| {
            let model = Model::open(&dir, &options().drafts(drafts)).unwrap();
            let mut generator = Generator::new(&model).unwrap();
            generator
                .generate(&[7; 30], &generation, &mut (), |_| ControlFlow::Continue(()))
                .unwrap()
        });
        assert!(plain.tokens == drafted.tokens && drafted.drafted > 0, "{family}");
    }
}

#[test]
fn options_that_would_change_the_result_are_refused_by_name() {
    for (family, key, value) in [
        ("deepseek_v3", "attention_bias", json!(true)),
        ("deepseek_v3", "scoring_func", json!("softmax")),
        ("deepseek_v3", "topk_method", json!("greedy")),
        ("deepseek_v3", "moe_layer_freq", json!(2)),
        ("deepseek_v3", "index_topk", json!(2048)),
        ("glm4_moe_lite", "mlp_layer_types", json!(["dense"])),
        ("glm4_moe", "first_k_dense_replace", json!(46)),
        ("minimax_m2", "attn_type_list", json!([1, 0])),
        ("minimax_m2", "qk_norm_type", json!("per_head")),
        ("minimax_m2", "shared_intermediate_size", json!(64)),
    ] {
        let error =
            format::Model::from_config(&json!({ "model_type": family, key: value })).unwrap_err();
        assert!(error.to_string().contains(&format!("`{key}`")), "{family} {key}: {error}");
    }
}
