//! The families with indexers, compressed attention and hyper-connections: what their configs mean, what
//! they refuse, and what their slices keep.

use std::path::Path;

use serde_json::{Value, json};
use waste_format::model::{
    Activation, Attention, Compressed, EntryChoice, EntrySource, HyperConnection, Indexer,
    IndexerKind, StreamMerge,
};
use waste_format::synth::{self, Shape};
use waste_format::{Container, ExpertFormat, FieldError, Manifest, Model, Settings, Storage};

use crate::{assert_refused, set};

const FAMILIES: [&str; 7] = [
    "deepseek_v32",
    "glm_moe_dsa",
    "kimi_k31",
    "glm5_next",
    "qwen4_exp",
    "deepseek_v4",
    "deepseek_v41",
];

/// A config of `family` with the keys that have no default, and with few layers.
fn config(family: &str) -> Value {
    match family {
        "kimi_k31" => {
            let mut text = Shape::Tiny.config();
            text["dsa_config"] = json!({
                "dsa_layers": [4], "index_num_heads": 2, "index_head_dim": 16, "index_topk": 8,
            });
            json!({ "model_type": family, "text_config": text })
        }
        "qwen4_exp" => json!({
            "model_type": family, "num_hidden_layers": 8, "partial_rotary_factor": 0.25,
            "indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 2048,
            "indexer_compress_ratio": 4, "ple_layer_ids": [2], "eos_token_id": 7,
            "ngram_vocab_size_base": 5000,
        }),
        "deepseek_v41" => json!({
            "model_type": family, "vocab_size": 2000, "hidden_size": 64, "num_hidden_layers": 8,
            "rms_norm_eps": 1e-20, "swiglu_limit": 10, "num_attention_heads": 4, "head_dim": 32,
            "qk_rope_head_dim": 8, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16,
            "sliding_window": 8, "compress_rope_theta": 160_000,
            "compress_ratios": [0, 0, 2, 2, 1, 1, 1, 1, 0], "kv_source_layer_ids": [2, 4],
            "index_source_layer_ids": [2, 4, 6], "index_n_heads": 2, "index_head_dim": 16,
            "index_topk": 4, "candidate_source_layer_id": 4, "candidate_topk_blocks": 3,
            "candidate_block_size": 4, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
            "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
            "routed_scaling_factor": 1.5, "engram_layer_ids": [1, 5], "engram_max_ngram_size": 3,
            "engram_vocab_size": 5000, "engram_n_heads": 2, "engram_head_dim": 32,
            "engram_pad_token_id": 2, "engram_compressed_vocab_size": 1500,
        }),
        _ => json!({ "model_type": family, "num_hidden_layers": 8 }),
    }
}

/// The model of [`config`], with the values of `changes` at the paths that are its keys.
fn with(family: &str, changes: Value) -> Result<Model, FieldError> {
    let mut config = config(family);
    for (path, value) in changes.as_object().unwrap() {
        set(&mut config, path, value.clone());
    }
    Model::from_config(&config)
}

fn predict(family: &str, changes: Value) -> Manifest {
    Manifest::predict(&with(family, changes).unwrap(), &Settings::default()).unwrap()
}

fn indexer(model: &Model, layer: usize) -> Option<&Indexer> {
    match &model.layers[layer].attention {
        Attention::Mla(mla) => mla.indexer.as_ref(),
        Attention::Gqa(gqa) => gqa.indexer.as_ref(),
        _ => None,
    }
}

fn compressed(model: &Model, layer: usize) -> &Compressed {
    let Attention::Compressed(attention) = &model.layers[layer].attention else { panic!() };
    attention
}

/// A word for each layer. Its attention is `-` if it is not sparse, `I` with an indexer, `S` with a shared
/// choice, and `W` with a window alone. Entries are their ratio, `+` if the layer makes them, and then `A`
/// for all, `I`, `S`, `C` where candidates are kept and `c` where they are used. `#` is hash routing, and
/// `n` an n-gram table.
fn kinds(model: &Model) -> String {
    let word = |number: usize| {
        let layer = &model.layers[number];
        let attention = match (&layer.attention, indexer(model, number)) {
            (Attention::Compressed(own), _) => own.entries.as_ref().map_or("W".into(), |entries| {
                let source = if let EntrySource::Own { .. } = entries.source { "+" } else { "" };
                let choice = match entries.choice {
                    EntryChoice::Indexed { candidates: Some(kept), .. } if kept.is_source => 'C',
                    EntryChoice::Indexed { candidates: Some(_), .. } => 'c',
                    EntryChoice::Indexed { .. } => 'I',
                    EntryChoice::Shared { .. } => 'S',
                    _ => 'A',
                };
                format!("{}{source}{choice}", entries.ratio)
            }),
            (_, Some(Indexer { kind: IndexerKind::Shared, .. })) => "S".into(),
            (_, Some(_)) => "I".into(),
            (_, None) => "-".into(),
        };
        let is_hashed = layer.tensors().iter().any(|tensor| tensor.name.ends_with("tid2eid"));
        let marks = [(is_hashed, "#"), (layer.ngram.is_some(), "n")];
        marks.iter().filter(|mark| mark.0).fold(attention, |word, mark| word + mark.1)
    };
    Vec::from_iter((0..model.layers.len()).map(word)).join(" ")
}

#[test]
fn each_way_of_listing_the_layers_is_followed() {
    let (window, sparse) = ("sliding_attention", "compressed_sparse_attention");
    let saved = json!({
        "num_hidden_layers": 3, "layer_types": [window, sparse, "heavily_compressed_attention"],
        "compress_rates": { sparse: 8 }, "mlp_layer_types": ["moe", "hash_moe", "moe"],
    });
    let every_fourth = json!({ "index_topk_freq": 4, "index_skip_topk_offset": 3 });
    let listed = json!({
        "num_hidden_layers": 2, "first_k_dense_replace": 0, "index_topk_pattern": "FF",
        "indexer_types": ["full", "shared"],
    });
    for (family, changes, expected) in [
        ("deepseek_v32", json!({}), "I I I I I I I I"),
        ("glm_moe_dsa", json!({}), "I I I I I I I I"),
        ("glm_moe_dsa", json!({ "index_topk_freq": 3 }), "I I S S I S S I"),
        ("glm_moe_dsa", every_fourth, "I I I S S S I S"),
        ("glm_moe_dsa", json!({ "index_topk_pattern": "FSFSSFFSF" }), "I S I S S I I S"),
        ("glm_moe_dsa", listed, "I S"),
        ("kimi_k31", json!({}), "- - - I"),
        ("glm5_next", json!({}), "- - - I - - - I"),
        ("qwen4_exp", json!({}), "- -n - I - - - I"),
        ("deepseek_v4", json!({}), "128+A# 128+A# 128+A# 4+I 128+A 4+I 128+A 4+I"),
        (
            "deepseek_v4",
            json!({ "num_hidden_layers": 3, "compress_ratios": [0, 4, 16, 0], "num_hash_layers": 1 }),
            "W# 4+I 16+A",
        ),
        ("deepseek_v4", saved, "W 8+I# 128+A"),
        ("deepseek_v41", json!({}), "W Wn 2+I 2S 1+C 1Sn 1c 1S"),
        ("deepseek_v41", json!({ "candidate_source_layer_id": -1 }), "W Wn 2+I 2S 1+I 1Sn 1I 1S"),
    ] {
        assert_eq!(kinds(&with(family, changes.clone()).unwrap()), expected, "{family} {changes}");
    }
}

#[test]
fn indexers_have_their_familys_sizes_rotation_and_epsilon() {
    for (family, expected) in [
        ("deepseek_v32", (1, 2048, 64, Some((64, false)), 1e-6)),
        ("glm_moe_dsa", (1, 2048, 32, Some((64, true)), 1e-6)),
        ("glm5_next", (16, 128, 32, None, 1e-6)),
        ("kimi_k31", (1, 8, 2, None, 1e-5)),
    ] {
        let model = with(family, json!({})).unwrap();
        let Indexer { block, top_k, kind: IndexerKind::Latent(own), .. } =
            indexer(&model, 3).unwrap()
        else {
            panic!("{family} has a latent indexer")
        };
        let rope = own.rope.map(|rope| (rope.dim, rope.interleaved));
        assert_eq!((*block, *top_k, own.queries.heads, rope, own.norm_eps), expected, "{family}");
    }
}

#[test]
fn glm5_next_takes_kda_from_either_spelling() {
    for (changes, expected) in [
        (json!({}), (64, Some(-5.0))),
        (json!({ "linear_num_heads": 8, "linear_lower_bound": null }), (8, None)),
        (json!({ "linear_num_heads": 8, "linear_attn_config/num_heads": 4 }), (4, Some(-5.0))),
        (json!({ "linear_attn_config/gate_lower_bound": null }), (64, Some(-5.0))),
    ] {
        let model = with("glm5_next", changes).unwrap();
        let Attention::Kda(kda) = &model.layers[0].attention else { panic!("it starts with KDA") };
        assert_eq!((kda.heads, kda.gate_lower_bound), expected);
        assert!(Model::from_config(model.config()).unwrap() == model);
        let Attention::Mla(mla) = &model.layers[3].attention else { panic!("the fourth is MLA") };
        assert_eq!((mla.rope, mla.norm_eps), (None, 1e-5));
        assert_eq!(model.activation, Activation::ClampedSilu { limit: 10.0 });
    }
}

#[test]
fn only_layers_with_entries_are_stretched_by_yarn_and_it_keeps_their_magnitude() {
    let yarn = json!({ "type": "yarn", "factor": 16, "original_max_position_embeddings": 65_536 });
    let mut saved =
        json!({ "main": { "rope_type": "default", "rope_theta": 1e4 }, "compress": yarn });
    saved["compress"]["rope_theta"] = 160_000.into();
    for (key, value) in [("rope_scaling", yarn), ("rope_parameters", saved)] {
        let changes = json!({ "num_hidden_layers": 2, "compress_ratios": [0, 4], key: value });
        let model = with("deepseek_v4", changes).unwrap();
        let ropes = [0, 1].map(|layer| compressed(&model, layer).rope);
        let found = ropes.map(|rope| (rope.dim, rope.theta, rope.yarn.map(|yarn| yarn.magnitude)));
        assert_eq!(found, [(64, 1e4, None), (64, 160_000.0, Some(1.0))], "{key}");
    }
}

#[test]
fn gated_hyper_connections_hold_the_norms_of_their_sites() {
    let model = with("qwen4_exp", json!({})).unwrap();
    let layer = &model.layers[0];
    assert!(matches!(layer.attention_hyper, Some(HyperConnection::Gated(_))));
    assert!(matches!(model.stream_merge, Some(StreamMerge::Gated(_))));
    for norm in [&layer.attention_norm, &layer.feed_forward_norm, &model.final_norm] {
        assert!(norm.name.ends_with(".hc_norm.weight") && norm.shape == [4 * 2048], "{norm:?}");
    }
}

#[test]
fn what_is_not_implemented_or_makes_no_model_is_refused_by_name() {
    let (v4, v41, k31) = ("deepseek_v4", "deepseek_v41", "kimi_k31");
    for (family, path, value) in [
        ("deepseek_v32", "indexer_rope_interleave", json!(true)),
        ("deepseek_v32", "index_topk_freq", json!(4)),
        ("deepseek_v32", "index_head_dim", json!(32)),
        ("deepseek_v32", "q_lora_rank", json!(null)),
        ("deepseek_v32", "rope_interleave", json!(false)),
        ("deepseek_v32", "index_init_tokens", json!(16)),
        ("glm_moe_dsa", "index_local_tokens", json!(1024)),
        ("glm5_next", "index_k_norm_type", json!("rms")),
        ("glm_moe_dsa", "indexer_rope_interleave", json!(false)),
        ("glm_moe_dsa", "index_topk_pattern", json!("SFFFFFFF")),
        ("glm_moe_dsa", "index_topk_pattern", json!("FS")),
        ("glm_moe_dsa", "indexer_types", json!(vec!["pooled"; 8])),
        ("glm_moe_dsa", "swiglu_limit", json!(10)),
        ("glm5_next", "index_kpool_always_select_tail", json!(false)),
        ("glm5_next", "index_topk", json!(100)),
        ("glm5_next", "mhc", json!(false)),
        ("glm5_next", "qk_rope_head_dim", json!(64)),
        ("glm5_next", "linear_attn_config/full_attn_layers", json!([4, 8])),
        ("qwen4_exp", "indexer_kv_heads", json!(2)),
        ("qwen4_exp", "indexer_budget", json!(null)),
        ("qwen4_exp", "indexer_head_dim", json!(32)),
        ("qwen4_exp", "output_gate_type", json!("tanh")),
        ("qwen4_exp", "hc_count", json!(1)),
        ("qwen3_5_moe", "output_gate_type", json!("sigmoid")),
        (v4, "scoring_func", json!("sigmoid")),
        (v4, "norm_topk_prob", json!(false)),
        (v4, "n_shared_experts", json!(2)),
        (v4, "num_key_value_heads", json!(2)),
        (v4, "o_groups", json!(3)),
        (v4, "swiglu_limit", json!(0)),
        (v4, "compress_ratios", json!([0, 4])),
        (v4, "compress_ratios", json!(vec![1; 8])),
        (v4, "rope_scaling/type", json!("linear")),
        (v4, "engram_layer_ids", json!([1])),
        (v4, "q_head_norm", json!(false)),
        (v4, "hc_pre_from_prev_sublayer", json!(true)),
        (v41, "q_head_norm", json!(true)),
        (v41, "hc_pre_from_prev_sublayer", json!(false)),
        (v41, "compress_ratios", json!(vec![4; 8])),
        (v41, "kv_source_layer_ids", json!([2])),
        (v41, "kv_source_layer_ids", json!([0, 2, 4])),
        (v41, "index_source_layer_ids", json!([4, 6])),
        (v41, "candidate_source_layer_id", json!(2)),
        (v41, "rms_norm_eps", json!(null)),
        (v41, "num_hash_layers", json!(3)),
        (v41, "uses_something_new", json!(false)),
        (v41, "rope_scaling/mscale", json!(1.0)),
        (k31, "text_config/dsa_config", json!(null)),
        (k31, "text_config/dsa_config/dsa_layers", json!([1])),
        (k31, "text_config/dsa_config/index_rope_dim", json!(64)),
        (k31, "text_config/dsa_config/index_k_norm_type", json!("rmsnorm")),
        (k31, "text_config/dsa_config/index_topk_freq", json!(2)),
        (k31, "text_config/dsa_config/index_kpool", json!(4)),
        (k31, "text_config/linear_attn_config/use_beta_bias", json!(true)),
        (k31, "text_config/logit_scale", json!(0.5)),
        (k31, "logit_scale", json!(0.5)),
    ] {
        assert_refused(
            with(family, json!({ path: value })),
            &format!("`{}`", path.replace('/', ".")),
        );
    }
    assert_refused(with(k31, json!({ "model_type": "kimi_k3" })), "`text_config.dsa_config`");
}

#[test]
fn keys_that_change_no_logit_are_taken() {
    let harmless = json!({
        "auto_map": {}, "attention_dropout": 0.1, "temperature": 0.6, "image_token_id": 9,
        "dspark_block_size": 5, "_name_or_path": "x", "not_set": null,
    });
    for (family, keys) in [
        ("deepseek_v41", harmless.clone()),
        ("kimi_k31", harmless),
        ("deepseek_v32", json!({ "index_k_norm_type": "layer", "index_init_tokens": 0 })),
        ("deepseek_v4", json!({ "q_head_norm": true, "hc_pre_from_prev_sublayer": false })),
        ("deepseek_v41", json!({ "q_head_norm": false, "hc_pre_from_prev_sublayer": true })),
    ] {
        let [plain, more] = [json!({}), keys].map(|keys| with(family, keys).unwrap());
        assert!(plain.layers == more.layers, "{family}");
    }
}

#[test]
fn draft_heads_and_vision_towers_are_ignored_and_an_indexer_never_is() {
    for (family, name, is_ignored) in [
        ("deepseek_v32", "model.layers.8.self_attn.indexer.wk.weight", true),
        ("deepseek_v32", "model.layers.7.self_attn.indexer.wk.weight", false),
        ("glm5_next", "model.language_model.layers.8.eh_proj.weight", true),
        ("glm5_next", "model.visual.blocks.0.attn.qkv.weight", true),
        ("qwen4_exp", "mtp.hyper_connection_mixer.hc_norm.weight", true),
        ("deepseek_v4", "mtp.0.main_proj.weight", true),
        ("deepseek_v41", "aligner.w1.weight", true),
        ("deepseek_v41", "layers.3.ffn.gate.bias_vl", true),
        ("deepseek_v41", "layers.3.attn.compressor.ape", false),
    ] {
        assert_eq!(with(family, json!({})).unwrap().ignores_tensor(name), is_ignored, "{name}");
    }
}

#[test]
fn deepseek_v4_is_found_under_the_names_that_transformers_saves() {
    let model = with("deepseek_v4", json!({})).unwrap();
    for (ours, theirs) in [
        ("embed.weight", "model.embed_tokens.weight"),
        ("head.weight", "lm_head.weight"),
        ("hc_head_fn", "model.hc_head.hc_fn"),
        ("layers.3.attn.kv_norm.weight", "model.layers.3.attn.norm.weight"),
        ("layers.3.ffn.gate.bias", "model.layers.3.mlp.gate.e_score_correction_bias"),
        (
            "layers.3.attn.indexer.compressor.norm.weight",
            "model.layers.3.self_attn.compressor.indexer.kv_norm.weight",
        ),
    ] {
        assert!(model.tensor_sources(ours).any(|source| source.name == theirs), "{theirs}");
    }
}

/// The C engine would run some of these as an older family, and reads only version 0.
#[test]
fn their_containers_are_of_version_3_and_keep_their_meaning() {
    for family in FAMILIES {
        let manifest = predict(family, json!({}));
        assert_eq!(manifest.format_version(), 3, "{family}");
        let read = Manifest::from_json(&manifest.to_json()).unwrap();
        assert!(read.model() == manifest.model(), "{family}");
    }
}

/// The sample must never be rewritten.
#[test]
fn a_stored_container_with_an_indexer_and_a_hash_router_keeps_opening() {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/v3-sparse");
    let container = Container::open(dir).unwrap();
    let (manifest, model) = (container.manifest(), container.model());
    assert_eq!((manifest.format_version(), &*kinds(model), model.streams), (3, "4+I#", 2));
    assert_eq!(model.tensors().len(), manifest.trunk().len());
}

#[test]
fn slices_keep_as_many_kinds_of_layer_as_they_have_room_for() {
    let shared = json!({ "index_topk_pattern": "FFFSSSFS" });
    let flash = json!({ "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128, 0] });
    for (family, changes, layers, expected) in [
        ("glm_moe_dsa", &shared, 1, "I"),
        ("glm_moe_dsa", &shared, 2, "I S"),
        ("kimi_k31", &json!({}), 2, "- I"),
        ("glm5_next", &json!({}), 2, "- I"),
        ("glm5_next", &json!({}), 4, "- - - I"),
        ("qwen4_exp", &json!({}), 2, "- In"),
        ("deepseek_v4", &json!({}), 2, "128+A# 4+I"),
        ("deepseek_v4", &flash, 2, "4+I# 128+A"),
        ("deepseek_v4", &flash, 4, "W# 4+I 128+A 4+I"),
        ("deepseek_v41", &json!({}), 2, "1+C 1cn"),
        ("deepseek_v41", &json!({}), 5, "W 2+In 2S 1+C 1c"),
        ("deepseek_v41", &json!({}), 8, "W Wn 2+I 2S 1+C 1Sn 1c 1S"),
    ] {
        let slice = synth::slice(&predict(family, changes.clone()), layers, 12).unwrap();
        assert_eq!(kinds(slice.model()), expected, "{family} in {layers} layers");
        assert_eq!((slice.banks().len(), slice.model().moe().experts), (layers, 12));
    }
    for family in FAMILIES {
        let stand_in = synth::stand_in(&predict(family, json!({})), 0).unwrap();
        assert!(stand_in.model().ngram_layers().all(|(_, table)| table.rows < 20_000), "{family}");
    }
}

#[test]
fn what_steers_keeps_eight_bits_in_a_four_bit_trunk() {
    let model = with("deepseek_v4", json!({})).unwrap();
    let manifest = Manifest::predict(&model, &Settings::default().with_trunk(Storage::T4)).unwrap();
    for (name, storage) in [
        ("layers.3.hc_attn_fn", Storage::Q8G),
        ("layers.3.attn.compressor.wgate.weight", Storage::Q8G),
        ("layers.3.attn.indexer.weights_proj.weight", Storage::Q8G),
        ("layers.3.attn.wq_b.weight", Storage::T4),
        ("layers.0.ffn.gate.tid2eid", Storage::F32),
    ] {
        assert_eq!(manifest.find(name).unwrap().storage, storage, "{name}");
    }
}

#[test]
fn experts_may_be_released_narrower_than_the_trunk() {
    let fp8 = json!({ "quant_method": "fp8", "weight_block_size": [128, 128] });
    for (key, experts) in [
        ("expert_dtype", ExpertFormat::Mxfp4),
        ("quantization_config/expert_dtype", ExpertFormat::Mxfp4),
        ("other", ExpertFormat::F32),
    ] {
        let model = with("deepseek_v4", json!({ "quantization_config": fp8, key: "fp4" })).unwrap();
        assert_eq!(model.released_experts(), experts, "{key}");
    }
}

#[test]
fn a_hash_router_takes_only_experts_that_exist() {
    let model = with("deepseek_v4", json!({ "num_experts_per_tok": 2 })).unwrap();
    let check = |last: f32| model.moe().router.check_expert_ids(&[0.0, 255.0, 255.0, last]);
    check(0.0).and(check(255.0)).unwrap();
    for id in [256.0, -1.0, 0.5, f32::NAN] {
        assert_refused(check(id), "the experts are 0 to 255");
    }
}

#[test]
fn no_value_of_any_key_makes_describing_or_slicing_panic() {
    let values = [json!(0), json!(1), json!(1 << 20), json!(null), json!([]), json!({})];
    let mut refused = 0;
    for family in FAMILIES {
        let whole =
            synth::slice(&predict(family, json!({})), 2, 12).unwrap().model().config().clone();
        let nested = whole.as_object().unwrap().iter().flat_map(|(key, value)| {
            let inner = value.as_object().into_iter().flat_map(|object| object.keys());
            inner.map(move |inner| format!("{key}/{inner}")).chain([key.clone()])
        });
        for (path, value) in nested.flat_map(|path| values.iter().map(move |v| (path.clone(), v))) {
            let mut config = whole.clone();
            set(&mut config, &path, value.clone());
            let manifest = Model::from_config(&config)
                .and_then(|model| Manifest::predict(&model, &Settings::default()))
                .and_then(|manifest| synth::slice(&manifest, 1, 12));
            refused += usize::from(manifest.is_err());
        }
    }
    assert!(refused > 500, "{refused}");
}
