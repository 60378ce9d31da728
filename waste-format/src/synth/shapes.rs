//! The configs of ready-made random models.

use serde_json::{Value, json};

use super::vocabulary::specials;
use crate::{Settings, Storage};

/// A ready-made model to synthesize.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shape {
    /// Under 2 MB, with every feature of Kimi K3's text model.
    Tiny,
    /// As small, with the features of Kimi-Linear, and sizes that fit no tile.
    TinyLinear,
    /// As small, a Granite MoE.
    TinyGranite,
    /// Four layers of Kimi K3 at true width, with 128 experts each: 7.6 GB. A token costs 4/92 of
    /// a K3 token.
    K3Slice,
    /// Four layers of Kimi-Linear at true width: 2.9 GB. A token costs 4/26 of a Kimi-Linear token.
    LinearSlice,
    /// Those layers of Kimi K3 with 16 experts each, and its whole vision tower: 2.5 GB.
    K3Vision,
}

impl Shape {
    /// Every shape.
    pub const ALL: &[Self] = &[
        Self::Tiny,
        Self::TinyLinear,
        Self::TinyGranite,
        Self::K3Slice,
        Self::LinearSlice,
        Self::K3Vision,
    ];

    /// Its name on a command line.
    pub fn name(self) -> &'static str {
        ["tiny", "tiny-linear", "tiny-granite", "k3-slice", "linear-slice", "k3-vision"]
            [self as usize]
    }

    /// The shape of that name, in any letter case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|shape| shape.name().eq_ignore_ascii_case(name))
    }

    /// VQ3R experts and a 4-bit trunk. The tiny shapes quantize even their small matrices.
    pub fn settings(self) -> Settings {
        let settings = Settings::default().with_trunk(Storage::Q4G);
        match self {
            Self::K3Slice | Self::LinearSlice | Self::K3Vision => settings,
            Self::Tiny | Self::TinyLinear | Self::TinyGranite => settings.with_small_tensor(4096),
        }
    }

    /// Its `config.json`, with another number of experts in each layer.
    pub fn config_with_experts(self, experts: usize) -> Value {
        let mut config = self.config();
        let key = if self == Self::TinyGranite { "num_local_experts" } else { "num_experts" };
        config[key] = experts.into();
        config
    }

    /// Its `config.json`.
    pub fn config(self) -> Value {
        let layers = match self {
            Self::Tiny => vec![
                kimi(),
                k3(),
                json!({
                    "hidden_size": 128, "vocab_size": 320, "first_k_dense_replace": 1,
                    "intermediate_size": 192, "attn_res_block_size": 2,
                    "num_experts": 16, "num_experts_per_token": 4,
                    "routed_expert_hidden_size": 96, "moe_intermediate_size": 64,
                    "num_attention_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 64,
                    "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32,
                    "linear_attn_config": { "num_heads": 3, "head_dim": 32 },
                }),
            ],
            Self::TinyLinear => vec![
                kimi(),
                json!({
                    "hidden_size": 136, "vocab_size": 301, "first_k_dense_replace": 1,
                    "intermediate_size": 168, "routed_scaling_factor": 2.446,
                    "num_experts": 8, "num_experts_per_token": 3, "moe_intermediate_size": 40,
                    "num_attention_heads": 3, "kv_lora_rank": 56,
                    "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 40,
                    "linear_attn_config": { "num_heads": 5, "head_dim": 24 },
                }),
            ],
            Self::TinyGranite => vec![json!({
                "model_type": "granitemoe", "architectures": ["GraniteMoeForCausalLM"],
                "num_hidden_layers": 3, "hidden_size": 96, "vocab_size": 291,
                "num_attention_heads": 6, "num_key_value_heads": 2, "rope_theta": 1.5e6,
                "num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 64,
                "embedding_multiplier": 12.0, "attention_multiplier": 0.25,
                "residual_multiplier": 0.22, "logits_scaling": 6.0,
                "tie_word_embeddings": true, "max_position_embeddings": 131_072,
            })],
            Self::K3Slice => vec![
                kimi(),
                k3(),
                json!({
                    "hidden_size": 7168, "vocab_size": 7168, "intermediate_size": 33792,
                    // The C engine refuses a block that is longer than the model.
                    "attn_res_block_size": 4,
                    "num_experts": 128, "num_experts_per_token": 16,
                    "routed_expert_hidden_size": 3584, "moe_intermediate_size": 3072,
                    "num_attention_heads": 96, "q_lora_rank": 1536,
                    "linear_attn_config": { "num_heads": 96 },
                }),
            ],
            Self::K3Vision => vec![
                Self::K3Slice.config(),
                json!({"num_experts": 16, "vision_config": {
                    "vt_hidden_size": 1024, "vt_intermediate_size": 4096, "vt_num_hidden_layers": 27,
                    "qkv_hidden_size": 1536, "vt_num_attention_heads": 12, "text_hidden_size": 7168,
                    "init_pos_emb_height": 64, "init_pos_emb_width": 64, "patch_size": 14,
                }}),
            ],
            Self::LinearSlice => vec![
                kimi(),
                json!({
                    "hidden_size": 2304, "vocab_size": 25088, "intermediate_size": 9216,
                    "num_experts": 256, "num_experts_per_token": 8, "moe_intermediate_size": 1024,
                    "routed_scaling_factor": 2.446, "num_attention_heads": 32,
                    "linear_attn_config": { "num_heads": 32 },
                }),
            ],
        };
        let mut config = json!({});
        for layer in layers {
            overlay(&mut config, layer);
        }
        let vocab = config["vocab_size"].as_u64().expect("every shape has a vocabulary");
        let first_special = vocab - specials(self == Self::K3Vision).len() as u64;
        config["bos_token_id"] = first_special.into();
        config["eos_token_id"] = (first_special + 2).into();
        config
    }
}

/// What both Kimi models share, cut to three KDA layers and one MLA layer.
fn kimi() -> Value {
    json!({
        "model_type": "kimi_linear", "architectures": ["KimiLinearForCausalLM"],
        "num_hidden_layers": 4, "first_k_dense_replace": 0, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 1_048_576, "hidden_act": "silu", "num_shared_experts": 1,
        "mla_use_nope": true, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "linear_attn_config": {
            "kda_layers": [1, 2, 3], "full_attn_layers": [4],
            "head_dim": 128, "short_conv_kernel_size": 4,
        },
    })
}

/// The switches that set K3 apart.
fn k3() -> Value {
    json!({
        "architectures": ["KimiK3ForConditionalGeneration"], "hidden_act": "situ",
        "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0,
        "latent_moe_use_norm": true, "mla_use_output_gate": true, "num_shared_experts": 2,
        "linear_attn_config": { "use_full_rank_gate": true, "gate_lower_bound": -5.0 },
    })
}

fn overlay(base: &mut Value, top: Value) {
    match top {
        Value::Object(map) => map.into_iter().for_each(|(key, v)| overlay(&mut base[key], v)),
        value => *base = value,
    }
}
