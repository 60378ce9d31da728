//! The tables of whole numbers by which hash routers choose experts.

use std::fs;

use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;

use crate::release::Release;
use crate::support::{run, tensor};
use crate::{assert_refused, native};

const TABLE: &str = "layers.0.ffn.gate.tid2eid";

/// Two of six experts for each of 40 tokens.
fn expert_ids() -> Vec<i64> {
    (0..40).flat_map(|token| [token % 6, (token + 1 + token / 8) % 6]).collect()
}

/// A DeepSeek V4 of one layer, whose table has these ids.
fn release(ids: &[i64]) -> Release {
    let config = json!({
        "model_type": "deepseek_v4", "num_hidden_layers": 1, "vocab_size": 40, "hidden_size": 32,
        "num_attention_heads": 2, "head_dim": 16, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8,
        "compress_ratios": [0], "n_routed_experts": 6, "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    });
    let mut release = Release::new(config, Dtype::BF16, Dtype::BF16);
    let bytes = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
    release.tensors.insert(TABLE.into(), (Dtype::I64, vec![40, 2], bytes));
    release
}

#[test]
fn ids_of_either_width_are_stored_exactly() {
    let ids = expert_ids();
    let mut narrow = release(&ids);
    let bytes = ids.iter().flat_map(|&id| (id as i32).to_le_bytes()).collect();
    narrow.tensors.insert(TABLE.into(), (Dtype::I32, vec![40, 2], bytes));
    for release in [release(&ids), narrow] {
        let out = TempDir::new().unwrap();
        let container = run(release.write(1), &out, &native()).unwrap();
        let table = container.model().moe().router.expert_ids.as_ref().unwrap();
        let stored = tensor(&container, &fs::read(container.trunk_path()).unwrap(), table);
        assert_eq!(stored, Vec::from_iter(ids.iter().map(|&id| id as f32)));
    }
}

#[test]
fn an_expert_that_does_not_exist_is_refused() {
    let mut ids = expert_ids();
    for (id, words) in [
        (6, "sends token 39 to expert 6, but the experts are 0 to 5"),
        (-1, "`layers.0.ffn.gate.tid2eid` sends token 39 to expert -1"),
        (1 << 32, "the experts are 0 to 5"),
    ] {
        ids[79] = id;
        assert_refused(run(release(&ids).write(1), TempDir::new().unwrap(), &native()), words);
    }
}

#[test]
fn ids_are_never_floats_and_weights_are_never_integers() {
    for (name, dtype, shape) in
        [(TABLE, Dtype::F32, vec![40, 2]), ("norm.weight", Dtype::I32, vec![32])]
    {
        let mut release = release(&expert_ids());
        let bytes = vec![0; 4 * shape.iter().product::<usize>()];
        release.tensors.insert(name.into(), (dtype, shape, bytes));
        let result = run(release.write(1), TempDir::new().unwrap(), &native());
        assert_refused(result, &format!("{name} is {dtype:?}"));
    }
}
