//! RoPE and YaRN as a config describes them. The expected values are those of transformers 5.27.1.

use serde_json::{Value, json};
use waste_format::model::{Attention, Rope};
use waste_format::{FieldError, Model};

fn describe(model_type: &str, mut config: Value) -> Result<Model, FieldError> {
    config["model_type"] = model_type.into();
    Model::from_config(&config)
}

/// The first layer's RoPE, and the extra factor of its scores.
fn rope(model_type: &str, config: Value) -> (Rope, f32) {
    match &describe(model_type, config).unwrap().layers[0].attention {
        Attention::Gqa(gqa) => (gqa.rope, 1.0),
        Attention::Mla(mla) => (mla.rope.unwrap(), mla.score_factor),
        other => panic!("{other:?} has no RoPE"),
    }
}

#[test]
fn each_family_rotates_its_own_span() {
    for (model_type, config, expected) in [
        ("glm4_moe", json!({ "head_dim": 128 }), (64, 1e4, false)),
        (
            "glm4_moe",
            json!({ "head_dim": 128, "rope_parameters": { "partial_rotary_factor": 0.25 } }),
            (32, 1e4, false),
        ),
        ("minimax_m2", json!({}), (128, 5e6, false)),
        (
            "minimax_m2",
            json!({ "rotary_dim": 64, "rope_parameters": { "rope_theta": 7 } }),
            (64, 7.0, false),
        ),
        ("deepseek_v3", json!({ "rope_scaling": {} }), (64, 1e4, true)),
        ("glm4_moe_lite", json!({ "rope_interleave": false }), (64, 1e4, false)),
    ] {
        let (Rope { dim, theta, interleaved, yarn, .. }, _) = rope(model_type, config);
        assert_eq!(((dim, theta, interleaved), yarn), (expected, None), "{model_type}");
    }
}

#[test]
fn yarn_scales_the_channels_of_gqa_and_the_scores_of_mla() {
    for (model_type, mut scaling, magnitude, score_factor) in [
        ("qwen3_moe", json!({ "factor": 4 }), 1.138_629_4, 1.0),
        ("qwen3_moe", json!({ "factor": 4, "attention_factor": 1.5 }), 1.5, 1.0),
        ("deepseek_v3", json!({ "factor": 40, "mscale": 1, "mscale_all_dim": 1 }), 1.0, 1.873_854),
        ("deepseek_v3", json!({ "factor": 40, "mscale": 2, "mscale_all_dim": 0 }), 1.368_888, 1.0),
    ] {
        scaling["type"] = "yarn".into();
        let (rope, found) = rope(model_type, json!({ "rope_scaling": scaling }));
        let errors = [rope.yarn.unwrap().magnitude - magnitude, found - score_factor];
        assert!(errors.iter().all(|error| error.abs() < 1e-6), "{scaling}: {errors:?}");
    }
}

#[test]
fn yarn_that_a_user_adds_lengthens_the_context() {
    let yarn =
        json!({ "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32_768 });
    let config = json!({ "max_position_embeddings": 40_960, "rope_scaling": yarn });
    assert_eq!(describe("qwen3_moe", config).unwrap().max_context, Some(131_072));
}

#[test]
fn what_cannot_be_rotated_is_refused_by_name() {
    let yarn = json!({ "type": "yarn", "factor": 4 });
    for (model_type, config, key) in [
        ("glm4_moe", json!({ "head_dim": 6 }), "partial_rotary_factor"),
        ("glm4_moe", json!({ "partial_rotary_factor": 2 }), "partial_rotary_factor"),
        ("deepseek_v3", json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        ("deepseek_v3", json!({ "qk_rope_head_dim": 7 }), "qk_rope_head_dim"),
        ("deepseek_v3", json!({ "rope_scaling": { "type": "dynamic" } }), "rope_scaling"),
        ("deepseek_v3", json!({ "rope_scaling": { "type": "yarn", "factor": -1 } }), "factor"),
        ("qwen3_moe", json!({ "rope_scaling": yarn, "rope_theta": 1 }), "rope_theta"),
        (
            "qwen3_moe",
            json!({ "rope_scaling": yarn, "rope_parameters": { "rope_theta": 1e6 } }),
            "rope_theta",
        ),
    ] {
        let message = describe(model_type, config).unwrap_err().to_string();
        assert!(message.contains(key), "{key}: {message}");
    }
}
