use serde_json::{Value, json};
use waste_format::model::{Activation, Attention, FeedForward, Groups, RouterKind};
use waste_format::synth::Shape;
use waste_format::{FieldError, Manifest, Model, Part, Settings, Storage};

use crate::{assert_refused, set};

fn with(shape: Shape, changes: &[(&str, Value)]) -> Result<Model, FieldError> {
    let mut config = shape.config();
    changes.iter().for_each(|(path, value)| set(&mut config, path, value.clone()));
    Model::from_config(&config)
}

#[test]
fn layer_lists_count_from_one_and_tensor_names_from_zero() {
    let model = with(Shape::Tiny, &[("moe_layer_freq", json!(2))]).unwrap();
    let Attention::Mla(mla) = &model.layers[3].attention else { panic!("the fourth is MLA") };
    assert_eq!(mla.q.name, "model.layers.3.self_attn.q_b_proj.weight");
    assert_eq!(mla.q.shape, [4 * (32 + 16), 48]);
    assert!(matches!(model.layers[0].attention, Attention::Kda(_)));
    assert!(matches!(model.layers[0].feed_forward, FeedForward::Dense(_)));
    assert_eq!(model.moe_layers().map(|(layer, _)| layer).collect::<Vec<_>>(), [2]);
    assert_eq!(model.activation, Activation::Situ { beta: 4.0, linear_beta: Some(25.0) });
    let up = model.moe().source(5, Part::Up);
    assert_eq!(up.name, "model.layers.2.block_sparse_moe.experts.5.w3.weight");
}

#[test]
fn granite_fuses_its_experts_and_ties_its_head() {
    let rope = json!({ "rope_type": "default", "rope_theta": 5e5 });
    let model = with(Shape::TinyGranite, &[("rope_parameters", rope)]).unwrap();
    let Attention::Gqa(gqa) = &model.layers[0].attention else { panic!("Granite has GQA") };
    assert_eq!((gqa.head_dim, gqa.kv_heads, gqa.rope_theta), (16, 2, 5e5));
    assert_eq!((model.head.as_ref(), model.logit_multiplier), (None, 1.0 / 6.0));
    assert_eq!(model.moe().router.kind, RouterKind::TopKSoftmax);
    assert_eq!(Part::ALL.map(|part| model.moe().source(2, part).first_row), [256, 320, 192]);
}

#[test]
fn a_wrapped_config_keeps_its_meaning_in_a_manifest() {
    let config = json!({ "text_config": Shape::TinyLinear.config(), "architectures": ["KimiK3X"] });
    let model = Model::from_config(&config).unwrap();
    assert_eq!(model.arch, "kimi-k3");
    assert_eq!(model.embedding.name, "language_model.model.embed_tokens.weight");
    let json = Manifest::predict(&model, &Settings::default()).unwrap().to_json();
    assert_eq!(json["config"]["_outer"], json!({ "architectures": ["KimiK3X"] }));
    assert_eq!(*Manifest::from_json(&json).unwrap().model(), model);
}

#[test]
fn false_flags_are_left_out_and_still_read_as_false() {
    let full_rank = "linear_attn_config/use_full_rank_gate";
    let flags = ["moe_renormalize", "latent_moe_use_norm", "mla_use_output_gate", full_rank];
    let model = with(Shape::Tiny, &flags.map(|flag| (flag, json!(false)))).unwrap();
    assert!(flags.iter().all(|flag| model.config().pointer(&format!("/{flag}")).is_none()));
    assert!(!model.moe().router.renormalize);
    assert_eq!(Model::from_config(model.config()).unwrap(), model);
    // The C engine's default is false, so ours is spelled out.
    assert_eq!(with(Shape::Tiny, &[]).unwrap().config()["moe_renormalize"], true);
}

#[test]
fn token_ids_beyond_the_vocabulary_are_left_out() {
    let ids = [("bos_token_id", json!(200_034)), ("eos_token_id", json!([320, 319]))];
    let model = with(Shape::Tiny, &ids).unwrap();
    assert_eq!((model.bos_id, model.eos_ids), (None, vec![319]));
}

/// The C engine knows only these names, and its containers of DeepSeek V3 and Kimi K2 have them.
#[test]
fn deepseek_is_stored_under_the_c_engines_names_and_without_a_tower() {
    let text = json!({ "model_type": "kimi_k2", "n_routed_experts": 384, "n_group": 1 });
    let tower = json!({ "vt_hidden_size": 1152 });
    let config = json!({ "model_type": "kimi_k25", "text_config": text, "vision_config": tower });
    let model = Model::from_config(&config).unwrap();
    let router = &model.moe().router.weight.name;
    assert_eq!(router, "language_model.model.layers.3.block_sparse_moe.gate.weight");
    let keys = ["num_experts", "num_experts_per_token", "num_shared_experts", "moe_renormalize"];
    assert_eq!(json!(keys.map(|key| &model.config()[key])), json!([384, 8, 1, true]));
    assert!(model.vision.is_empty() && model.config()["_outer"].get("vision_config").is_none());
}

#[test]
fn groups_appear_only_where_they_exclude_experts() {
    let groups = |count: u32, keep: u32| {
        let changes = [("num_expert_group", json!(count)), ("topk_group", json!(keep))];
        with(Shape::Tiny, &changes).map(|model| model.moe().router.groups)
    };
    assert!(matches!(groups(4, 2), Ok(Some(Groups { count: 4, keep: 2, .. }))));
    assert_eq!(groups(4, 4), Ok(None));
    assert_refused(groups(3, 1), "num_expert_group");
    assert_refused(groups(8, 1), "topk_group");
}

#[test]
fn what_is_impossible_or_not_implemented_is_refused_by_name() {
    let (kimi, granite) = (Shape::Tiny, Shape::TinyGranite);
    for (shape, path, value) in [
        (kimi, "dsa_config", json!({})),
        (kimi, "model_type", json!("mixtral")),
        (kimi, "rope_scaling", json!({ "type": "yarn" })),
        (kimi, "mla_use_nope", json!(false)),
        (kimi, "hidden_act", json!("gelu")),
        (kimi, "moe_router_activation_func", json!("tanh")),
        (kimi, "num_key_value_heads", json!(2)),
        (kimi, "hidden_size", json!(0)),
        (kimi, "hidden_size", json!(128.5)),
        (kimi, "hidden_size", json!(u64::MAX)),
        (kimi, "vocab_size", json!(null)),
        (kimi, "eos_token_id", json!([1, -2])),
        (kimi, "num_experts", json!(65_537)),
        (kimi, "num_experts_per_token", json!(17)),
        (kimi, "moe_intermediate_size", json!(60)),
        (kimi, "rms_norm_eps", json!(1)),
        (kimi, "rms_norm_eps", json!(0)),
        (kimi, "first_k_dense_replace", json!(4)),
        (kimi, "mla_use_output_gate", json!("true")),
        (kimi, "linear_attn_config/kda_layers", json!([0, 1])),
        (kimi, "linear_attn_config/full_attn_layers", json!([3])),
        (granite, "attention_bias", json!(true)),
        (granite, "rope_parameters", json!({ "rope_type": "longrope" })),
        (granite, "rope_scaling", json!({ "factor": 2 })),
        (granite, "num_key_value_heads", json!(4)),
        (granite, "logits_scaling", json!(0)),
        (granite, "shared_intermediate_size", json!(64)),
    ] {
        assert_refused(with(shape, &[(path, value)]), &format!("`{}`", path.replace('/', ".")));
    }
    let huge = [("linear_attn_config/num_heads", json!(1 << 20))];
    assert_refused(with(kimi, &huge), "q_proj");
}

#[test]
fn the_trunk_is_eight_bits_while_that_is_under_four_gib() {
    let storages = |layers: usize| {
        let model = with(Shape::K3Slice, &[("num_hidden_layers", json!(layers))]).unwrap();
        let manifest = Manifest::predict(&model, &Settings::default()).unwrap();
        assert_eq!(manifest.record_layout().record_bytes(), 12_406_784);
        let tensors = [&model.moe().latent.as_ref().unwrap().up, &model.moe().router.weight];
        tensors.map(|tensor| manifest.entry(tensor).storage)
    };
    assert_eq!(storages(4), [Storage::Q8G, Storage::F32]);
    assert_eq!(storages(12), [Storage::Q4G, Storage::Q8G]);
}
