//! Releases whose experts are in FP8, int4 or MXFP4.

use half::bf16;
use safetensors::Dtype;
use serde_json::{Value, json};
use waste_format::Part;

use crate::release::Release;

pub const EXPERTS: &str = "model.layers.0.mlp.experts";
const PARTS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// How one matrix is stored. The names are what follows the name of its module.
#[derive(Clone, Copy, Debug)]
pub struct Encoding {
    pub values: (&'static str, Dtype),
    pub scales: (&'static str, Dtype),
    /// The rows and the columns that share a scale.
    pub block: [usize; 2],
}

pub const FP8: Encoding = Encoding {
    values: ("weight", Dtype::F8_E4M3),
    scales: ("weight_scale_inv", Dtype::F32),
    block: [128, 128],
};
pub const INT4: Encoding = Encoding {
    values: ("weight_packed", Dtype::I32),
    scales: ("weight_scale", Dtype::BF16),
    block: [1, 32],
};
pub const MXFP4: Encoding = Encoding {
    values: ("weight_packed", Dtype::U8),
    scales: ("weight_scale", Dtype::U8),
    block: [1, 32],
};

/// Two experts in each of two layers, whose sides are no multiples of 128.
pub fn config(quantization: Value) -> Value {
    json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 2, "hidden_size": 288, "vocab_size": 8,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "num_experts": 2,
        "num_experts_per_tok": 1, "moe_intermediate_size": 160, "quantization_config": quantization,
    })
}

/// Bytes that are easy to make in another language too.
fn noise(count: usize, seed: usize) -> impl Iterator<Item = u8> {
    let numbers = (0..count).map(move |i| i + seed * 1_000_003);
    numbers.map(|i| ((i * 2_654_435_761 % (1 << 32) * (i % 251 + 1)) >> 13) as u8)
}

impl Release {
    /// A bfloat16 trunk, and a tensor for each matrix of each expert.
    pub fn quantized(encoding: Encoding, quantization: Value) -> Self {
        let mut release = Self::new(config(quantization), Dtype::BF16, Dtype::BF16);
        for (layer, number) in (0..2).flat_map(|layer| (0..6).map(move |number| (layer, number))) {
            let (expert, part) = (number / 3, PARTS[number % 3]);
            let module = format!("model.layers.{layer}.mlp.experts.{expert}.{part}");
            release.quantize(&module, encoding, number);
        }
        release
    }

    /// Replaces the weight of `module` with noise in this encoding.
    pub fn quantize(&mut self, module: &str, encoding: Encoding, seed: usize) {
        let (_, shape, _) = self.tensors.remove(&format!("{module}.weight")).unwrap();
        let (rows, cols) = (shape[0], shape[1]);
        let mut add = |(name, dtype), shape, bytes| {
            self.tensors.insert(format!("{module}.{name}"), (dtype, shape, bytes));
        };
        let nibbles = || noise(rows * cols / 2, seed).collect();
        match encoding.values.1 {
            Dtype::F8_E4M3 => {
                let codes = noise(rows * cols, seed).map(|code| code - u8::from(code % 128 == 127));
                add(encoding.values, shape, codes.collect());
            }
            Dtype::I32 => {
                add(encoding.values, vec![rows, cols / 8], nibbles());
                let sides = [rows, cols].map(|side| (side as i32).to_le_bytes());
                add(("weight_shape", Dtype::I32), vec![2], sides.concat());
            }
            _ => add(encoding.values, vec![rows, cols / 2], nibbles()),
        }
        let grid = vec![rows.div_ceil(encoding.block[0]), cols.div_ceil(encoding.block[1])];
        let scales = noise(grid[0] * grid[1], seed + 10).flat_map(|byte| {
            let scale = (f32::from(byte) + 1.0) / 7001.0;
            match encoding.scales.1 {
                Dtype::F32 => scale.to_le_bytes().to_vec(),
                Dtype::BF16 => bf16::from_f32(scale).to_le_bytes().to_vec(),
                _ => vec![112 + byte % 16],
            }
        });
        add(encoding.scales, grid, scales.collect());
    }

    /// Stacks the experts, and their scales, as transformers does.
    pub fn fuse(&mut self) {
        let mut fused = std::collections::BTreeMap::<_, (Dtype, Vec<usize>, Vec<u8>)>::new();
        let model = waste_format::Model::from_config(&self.config).unwrap();
        for (_, moe) in model.moe_layers() {
            for (expert, part) in (0..moe.experts).flat_map(|e| Part::ALL.map(|part| (e, part))) {
                let name = moe.source(expert, part).name;
                let prefix = &name[..name.find(".experts.").unwrap()];
                let (stack, count) = if part == Part::Down { ("down", 1) } else { ("gate_up", 2) };
                for end in ["", "_scale_inv", "_scale", "_packed"] {
                    if let Some((dtype, shape, bytes)) =
                        self.tensors.remove(&format!("{name}{end}"))
                    {
                        let entry = fused.entry(format!("{prefix}.experts.{stack}_proj{end}"));
                        let shape = vec![moe.experts, count * shape[0], shape[1]];
                        entry.or_insert((dtype, shape, Vec::new())).2.extend(bytes);
                    }
                }
            }
        }
        self.tensors.extend(fused);
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        let tensors = std::mem::take(&mut self.tensors).into_iter();
        self.tensors = tensors.map(|(name, tensor)| (name.replace(from, to), tensor)).collect();
    }
}
