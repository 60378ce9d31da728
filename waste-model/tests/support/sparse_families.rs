//! Small configs of the families that have indexers, compressed attention or n-gram tables.
//!
//! Their windows, blocks and budgets are so small that all of them act within twenty tokens.

use serde_json::{Value, json};

pub const NAMES: [&str; 7] = [
    "deepseek_v32",
    "glm_moe_dsa",
    "kimi_k31",
    "glm5_next",
    "qwen4_exp",
    "deepseek_v4",
    "deepseek_v41",
];

fn merge<const N: usize>(parts: [&Value; N]) -> Value {
    Value::Object(parts.into_iter().flat_map(|part| part.as_object().unwrap().clone()).collect())
}

pub fn config(family: &str) -> Value {
    let sizes = json!({
        "hidden_size": 32, "vocab_size": 270, "num_attention_heads": 2, "moe_intermediate_size": 32,
        "eos_token_id": 1, "rms_norm_eps": 1e-6,
    });
    let moe = json!({
        "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2,
        "norm_topk_prob": true, "routed_scaling_factor": 1.5,
    });
    let mla = json!({
        "num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8, "v_head_dim": 16, "first_k_dense_replace": 1, "intermediate_size": 32,
        "topk_group": 1,
    });
    let indexer =
        json!({ "index_n_heads": 4, "index_head_dim": 16, "index_topk": 8, "n_group": 1 });
    let hyper =
        json!({ "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 3, "swiglu_limit": 1.5 });
    let compressed = json!({
        "num_key_value_heads": 1, "head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 32,
        "o_groups": 2, "o_lora_rank": 16, "sliding_window": 5, "compress_rope_theta": 160_000,
        "index_n_heads": 4, "index_head_dim": 16, "index_topk": 3, "scoring_func": "sqrtsoftplus",
    });
    let nested = |text: Value| json!({ "model_type": family, "text_config": text });
    match family {
        "deepseek_v32" => {
            let own = json!({ "model_type": family, "num_hidden_layers": 3 });
            merge([&sizes, &moe, &mla, &indexer, &own])
        }
        "glm_moe_dsa" => {
            let own = json!({
                "model_type": family, "num_hidden_layers": 3,
                "indexer_types": ["full", "shared", "shared"],
            });
            merge([&sizes, &moe, &mla, &indexer, &own])
        }
        "kimi_k31" => {
            let own = json!({
                "model_type": "kimi_linear", "num_hidden_layers": 3, "attn_res_block_size": 2,
                "num_experts": 4, "num_experts_per_token": 2, "num_shared_experts": 1,
                "mla_use_nope": true, "mla_use_output_gate": true,
                "linear_attn_config": {
                    "kda_layers": [1], "full_attn_layers": [2, 3], "num_heads": 2, "head_dim": 16,
                    "short_conv_kernel_size": 4,
                },
                "dsa_config": {
                    "dsa_layers": [2, 3], "index_num_heads": 4, "index_head_dim": 16, "index_topk": 8,
                },
            });
            nested(merge([&sizes, &mla, &own]))
        }
        "glm5_next" => {
            let own = json!({
                "model_type": "glm5_next_text", "num_hidden_layers": 4, "mhc": true,
                "layer_types": [
                    "linear_attention", "deepseek_sparse_attention", "linear_attention",
                    "deepseek_sparse_attention",
                ],
                "mla_use_nope": true, "qk_rope_head_dim": 0, "index_kpool": 4,
                "index_kpool_compress": true, "index_kpool_always_select_tail": true,
                "linear_attn_config": {
                    "kda_layers": [0, 2], "full_attn_layers": [1, 3], "num_heads": 2, "head_dim": 16,
                    "short_conv_kernel_size": 4, "gate_lower_bound": -5.0,
                },
            });
            nested(merge([&sizes, &moe, &mla, &indexer, &hyper, &own]))
        }
        "qwen4_exp" => {
            let layers = json!({
                "model_type": "qwen4_exp_text", "num_hidden_layers": 3,
                "layer_types": ["linear_attention", "linear_attention", "full_attention"],
                "num_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 32,
                "num_key_value_heads": 1, "head_dim": 32, "partial_rotary_factor": 0.25,
                "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16,
                "linear_value_head_dim": 16, "linear_conv_kernel_dim": 4,
            });
            let own = json!({
                "hc_count": 4, "hc_lowrank": 16, "indexer_n_heads": 4, "indexer_kv_heads": 1,
                "indexer_head_dim": 16, "indexer_budget": 8, "indexer_compress_ratio": 4,
                "ple_layer_ids": [2], "ple_embed_dim": 64, "ple_conv_kernel_size": 4, "ngram_size": 3,
                "heads_per_ngram": 1, "ngram_vocab_size_base": 60, "split_ngram_parts": 1,
            });
            nested(merge([&sizes, &layers, &own]))
        }
        "deepseek_v4" => {
            let own = json!({
                "model_type": family, "num_hidden_layers": 4, "num_hash_layers": 1,
                "compress_ratios": [0, 4, 8, 4], "compress_rate_hca": 8,
            });
            merge([&sizes, &moe, &hyper, &compressed, &own])
        }
        "deepseek_v41" => {
            let own = json!({
                "model_type": "deepseek_v41_text", "num_hidden_layers": 5,
                "compress_ratios": [2, 2, 1, 1, 1], "kv_source_layer_ids": [0, 2],
                "index_source_layer_ids": [0, 2, 4], "candidate_source_layer_id": 2,
                "candidate_topk_blocks": 2, "candidate_block_size": 4,
                "engram_layer_ids": [1], "engram_num_embeddings": [173], "engram_vocab_size": 50,
                "engram_max_ngram_size": 4, "engram_n_heads": 1, "engram_head_dim": 32,
                "engram_pad_token_id": 2, "engram_compressed_vocab_size": 245,
            });
            nested(merge([&sizes, &moe, &hyper, &compressed, &own]))
        }
        other => panic!("no config for {other}"),
    }
}
