//! Small random releases.

use std::collections::BTreeMap;
use std::fs;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;
use waste_format::synth::Shape;
use waste_format::{Model, Part};

use crate::support::mxfp4;

#[derive(Clone)]
pub struct Release {
    pub config: Value,
    pub tensors: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
    /// What each tensor stands for, by its unpacked name.
    pub values: BTreeMap<String, Vec<f32>>,
    state: u64,
}

impl Release {
    /// A bfloat16 Granite with fused experts.
    pub fn granite() -> Self {
        Self::new(Shape::TinyGranite.config(), Dtype::BF16, Dtype::BF16)
    }

    /// `experts` is `U8` for MXFP4.
    pub fn new(config: Value, trunk: Dtype, experts: Dtype) -> Self {
        let model = Model::from_config(&config).unwrap();
        let mut release =
            Self { config, tensors: BTreeMap::new(), values: BTreeMap::new(), state: 1 };
        for tensor in model.tensors() {
            release.add(&tensor.name, &tensor.shape, trunk);
        }
        for (_, moe) in model.moe_layers() {
            for source in (0..moe.experts).flat_map(|e| Part::ALL.map(|part| moe.source(e, part))) {
                if !release.values.contains_key(&source.name) {
                    release.add(&source.name, &source.shape, experts);
                }
            }
        }
        release
    }

    fn random(&mut self) -> [u8; 8] {
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        self.state.to_be_bytes()
    }

    pub fn add(&mut self, name: &str, shape: &[usize], dtype: Dtype) {
        let count: usize = shape.iter().product();
        if dtype == Dtype::U8 {
            let nibbles: Vec<u8> = (0..count / 2).map(|_| self.random()[0]).collect();
            let scales: Vec<u8> = (0..count / 32).map(|_| 120 + self.random()[0] % 2).collect();
            self.values
                .insert(name.into(), (0..count).map(|i| mxfp4(&nibbles, &scales, i)).collect());
            self.tensors
                .insert(format!("{name}_packed"), (dtype, vec![shape[0], shape[1] / 2], nibbles));
            self.tensors
                .insert(format!("{name}_scale"), (dtype, vec![shape[0], shape[1] / 32], scales));
            return;
        }
        let (mut values, mut bytes) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let [a, b, c, d, ..] = self.random().map(f32::from);
            let value = (a + b + c + d - 510.0) / 7001.0;
            let (brain, half) = (bf16::from_f32(value), f16::from_f32(value));
            let (value, stored): (f32, &[u8]) = match dtype {
                Dtype::BF16 => (brain.to_f32(), &brain.to_le_bytes()),
                Dtype::F16 => (half.to_f32(), &half.to_le_bytes()),
                _ => (value, &value.to_le_bytes()),
            };
            values.push(value);
            bytes.extend(stored);
        }
        self.values.insert(name.into(), values);
        self.tensors.insert(name.into(), (dtype, shape.to_vec(), bytes));
    }

    /// Tensors are dealt out in turn, so every layer spans all shards.
    pub fn write(&self, shards: usize) -> TempDir {
        self.deal(shards, |number, _| number % shards)
    }

    /// Shard `n` holds the experts of layer `n`, and the next one the whole trunk.
    pub fn write_by_layer(&self) -> TempDir {
        let layers = self.config["num_hidden_layers"].as_u64().unwrap() as usize;
        self.deal(layers + 1, |_, name| match layer_of(name) {
            Some(layer) if name.contains("put_linear") => layer,
            _ => layers,
        })
    }

    /// `home` gives the shard of a tensor from its number and its name.
    pub fn deal(&self, shards: usize, home: impl Fn(usize, &str) -> usize) -> TempDir {
        let dir = TempDir::new().unwrap();
        let write = |name: &str, bytes: &[u8]| fs::write(dir.path().join(name), bytes).unwrap();
        write("config.json", self.config.to_string().as_bytes());
        let mut index = json!({ "weight_map": {} });
        for shard in 0..shards {
            let file = if shards == 1 {
                "model.safetensors".into()
            } else {
                format!("part-{shard}.safetensors")
            };
            let mut views = Vec::new();
            let tensors = self.tensors.iter().enumerate();
            let tensors = tensors.filter(|(number, (name, _))| home(*number, name) == shard);
            for (_, (name, (dtype, shape, bytes))) in tensors {
                index["weight_map"][name] = file.as_str().into();
                views.push((name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
            }
            write(&file, &safetensors::serialize(views, None).unwrap());
        }
        if shards > 1 {
            write("model.safetensors.index.json", format!("\u{FEFF}{index}").as_bytes());
        }
        dir
    }
}

pub fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("model.layers.")?.split('.').next()?.parse().ok()
}
