//! Qwen3-Next and Qwen3.5 on random weights: their recurrent state, their defaults and what they
//! refuse.

use std::ops::ControlFlow;

use crate::support::{distance, record};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use waste_model::format::model::Attention;
use waste_model::format::{self, Manifest, Settings, synth};
use waste_model::{
    Generation, Generator, Logits, Model, Options, Precision, Prefixes, Sampling, Segment,
};

const FAMILIES: [&str; 2] = ["qwen3_next", "qwen3_5_moe_text"];

/// A small config with `changes`. Its key and value heads differ in number and in width.
fn config(family: &str, changes: Value) -> Value {
    let mut config = json!({
        "model_type": family, "num_hidden_layers": 4, "hidden_size": 64, "vocab_size": 270,
        "num_attention_heads": 4, "head_dim": 16, "num_experts": 8, "num_experts_per_tok": 2,
        "linear_num_key_heads": 2, "linear_key_head_dim": 24,
        "linear_num_value_heads": 6, "linear_value_head_dim": 32,
        "moe_intermediate_size": 32, "shared_expert_intermediate_size": 40,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn container(family: &str) -> TempDir {
    let dir = tempdir().unwrap();
    synth::write(&dir, &config(family, json!({})), &Settings::default(), 1).unwrap();
    dir
}

fn exact() -> Options {
    Options::default().precision(Precision::Exact).threads(2).context(100)
}

fn ids(count: u32) -> Vec<u32> {
    (0..count).map(|i| (i * i * 7 + i * 13) % 256).collect()
}

/// A `D` for each layer of Gated DeltaNet, and a `G` for each of GQA.
fn kinds(model: &format::Model) -> String {
    let letter = |attention: &Attention| match attention {
        Attention::DeltaNet(_) => 'D',
        Attention::Gqa(_) => 'G',
        other => panic!("{other:?}"),
    };
    model.layers.iter().map(|layer| letter(&layer.attention)).collect()
}

#[test]
fn chunks_threads_a_streamed_trunk_and_a_shared_pass_change_no_bit() {
    for family in FAMILIES {
        let (dir, ids) = (container(family), ids(30));
        let run = |options: Options| {
            let model = Model::open(&dir, &options).unwrap();
            (record(&model, &mut model.session().unwrap(), &ids), model)
        };
        let (whole, model) = run(exact());
        assert!(whole.logits.iter().all(|logit| logit.is_finite()));
        assert!(whole == run(exact().chunk(1)).0 && whole == run(exact().chunk(7).threads(1)).0);
        let floor = model.plan().streaming_floor_bytes;
        let (streamed, small) = run(exact().stream_trunk(true).budget(floor));
        assert!(small.plan().streamed_bytes > 0 && streamed == whole);

        let [mut first, mut second] = [(); 2].map(|()| model.session().unwrap());
        let segments = &mut [Segment::new(&mut first, &ids[5..]), Segment::new(&mut second, &ids)];
        model.forward(segments, &mut ()).unwrap();
        assert!(whole.logits.ends_with(second.logits().unwrap()));

        let fast = run(exact().precision(Precision::Fast)).0;
        assert!(distance(&fast.logits[..270], &whole.logits[..270]) < 0.3);
    }
}

#[test]
fn drafts_and_a_session_file_leave_the_reply_as_it_is() {
    // The bias makes every guess right. The reply is stopped within a draft, so only a part of it stands.
    let generation = Generation::new().sampling(Sampling::new().bias(7, 100.0)).max_tokens(30);
    let extend = |generator: &mut Generator, prompt: &[u32]| {
        let mut left = 5;
        let on_piece = |_: waste_model::ReplyDelta| {
            left -= 1;
            if left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        generator.generate(prompt, &generation, &mut (), on_piece).unwrap().drafted
    };
    for (family, precision) in FAMILIES.into_iter().zip([Precision::Exact, Precision::Fast]) {
        let dir = container(family);
        let [plain, drafted] = [false, true].map(|drafts| {
            let model = Model::open(&dir, &exact().precision(precision).drafts(drafts)).unwrap();
            let mut generator = Generator::new(&model).unwrap();
            assert_eq!(extend(&mut generator, &[7; 30]) > 0, drafts);
            if drafts {
                let path = dir.path().join("saved");
                generator.save(&path, &mut ()).unwrap();
                generator = Generator::new(&model).unwrap();
                generator.load(&path, &mut ()).unwrap();
            }
            extend(&mut generator, &[9, 7]);
            let logits = generator.session(&mut ()).unwrap().logits().unwrap().to_vec();
            (generator.tokens().to_vec(), logits)
        });
        assert!(plain == drafted, "{family}");
    }
}

#[test]
fn a_prompt_branches_at_a_checkpoint_that_was_taken_in_passing() {
    for family in FAMILIES {
        let dir = container(family);
        let model = Model::open(&dir, &exact()).unwrap();
        let mut prefixes = Prefixes::new(&model);
        prefixes.set_memory(1 << 30);
        for (tokens, expected) in [(ids(40), 0), ([ids(17), ids(9)].concat(), 17)] {
            let (mut key, mut session) = (prefixes.key(), model.session().unwrap());
            key.extend(&tokens);
            assert_eq!(prefixes.restore(&mut session, &key).unwrap(), expected);
            session.checkpoint_at(17).unwrap();
            let logits = model.eval(&mut session, &tokens[expected..], &mut ()).unwrap();
            assert!(logits == model.eval(&mut model.session().unwrap(), &tokens, &mut ()).unwrap());
            prefixes.save(&mut session, &key, Logits::Last);
        }
    }
}

#[test]
fn a_slice_has_both_kinds_of_layer_and_runs() {
    let [d, g] = ["linear_attention", "full_attention"];
    for (family, changes, whole, sliced) in [
        (FAMILIES[0], json!({ "mlp_only_layers": [0], "intermediate_size": 48 }), "DDDG", "DG"),
        (FAMILIES[0], json!({ "full_attention_interval": 3 }), "DDGD", "DG"),
        (FAMILIES[1], json!({ "layer_types": [g, d, d, g] }), "GDDG", "GD"),
    ] {
        let model = format::Model::from_config(&config(family, changes)).unwrap();
        let manifest = Manifest::predict(&model, &Settings::default()).unwrap();
        let (slice, dir) = (synth::stand_in(&manifest, 0).unwrap(), tempdir().unwrap());
        assert_eq!([kinds(&model), kinds(slice.model())], [whole, sliced]);
        assert_eq!(slice.model().moe().experts, 4);
        synth::write_manifest(&dir, slice, 1, |_, _| ControlFlow::Continue(())).unwrap();
        let slice = Model::open(&dir, &exact()).unwrap();
        assert_eq!(record(&slice, &mut slice.session().unwrap(), &ids(3)).routes.len(), 2 * 3);
    }
}

#[test]
fn absent_keys_have_the_defaults_of_transformers() {
    for (config, sizes) in [
        (json!({ "model_type": "qwen3_next" }), (48, 151_936, 512, 10)),
        (json!({ "model_type": "qwen3_5_moe_text" }), (40, 248_320, 256, 8)),
        (json!({ "model_type": "qwen3_5_moe", "text_config": {} }), (40, 248_320, 256, 8)),
    ] {
        let model = format::Model::from_config(&config).unwrap();
        let moe = model.moe();
        assert_eq!((model.layers.len(), model.vocab, moe.experts, moe.top_k), sizes);
        assert!(moe.router.renormalize && kinds(&model) == "DDDG".repeat(sizes.0 / 4));
        let (Attention::DeltaNet(net), Attention::Gqa(gqa)) =
            (&model.layers[0].attention, &model.layers[3].attention)
        else {
            unreachable!("the kinds have been checked")
        };
        assert_eq!(
            (net.key_heads, net.key_dim, net.value_heads, net.value_dim),
            (16, 128, 32, 128)
        );
        assert_eq!((gqa.heads, gqa.kv_heads, gqa.head_dim, gqa.rope.dim), (16, 2, 256, 64));
        assert!(model.ignores_tensor("mtp.fc.weight"));
    }
}

#[test]
fn a_wrapper_gives_the_text_model_and_decides_whether_its_head_is_tied() {
    for (outer, inner, is_tied) in
        [(json!(true), false, true), (json!(false), true, false), (Value::Null, true, true)]
    {
        let text = config(FAMILIES[1], json!({ "tie_word_embeddings": inner }));
        let wrapped = json!({
            "model_type": "qwen3_5_moe", "text_config": text, "tie_word_embeddings": outer,
            "vision_config": { "depth": 27 },
        });
        let dir = tempdir().unwrap();
        let written = synth::write(&dir, &wrapped, &Settings::default(), 1).unwrap();
        let model = written.model();
        assert_eq!(format::Container::open(&dir).unwrap().model(), model);
        assert_eq!(model.head.is_none(), is_tied);
        assert!(model.ignores_tensor("model.visual.pos_embed.weight"));
        assert!(!dir.path().join("vision.json").exists());
        assert_eq!(model.final_norm.name, "model.norm.weight");
        assert!(model.head.iter().all(|head| head.name == "lm_head.weight"));
    }
}

#[test]
fn what_is_impossible_or_not_implemented_is_refused_by_name() {
    for (key, value) in [
        ("layer_types", json!(["linear_attention"])),
        ("layer_types", json!(vec!["sliding_attention"; 4])),
        ("full_attention_interval", json!(0)),
        ("linear_num_key_heads", json!(4)),
        ("linear_value_head_dim", json!(0)),
        ("linear_conv_kernel_dim", json!(0)),
        ("output_gate_type", json!("sigmoid")),
        ("attn_output_gate", json!(false)),
        ("hidden_act", json!("situ")),
        ("use_sliding_window", json!(true)),
        ("shared_expert_intermediate_size", json!(0)),
    ] {
        for family in FAMILIES {
            let refusal = format::Model::from_config(&config(family, json!({ key: value })));
            let message = refusal.unwrap_err().to_string();
            assert!(message.contains(&format!("`{key}`")), "{family}, {key}: {message}");
        }
    }
}
