//! A small random release, and the comparison of folders.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use waste_model::format::synth::Shape;
use waste_model::format::{Model, Part};

/// A random number generator that gives the same numbers for the same seed.
pub struct TestRng(pub u64);

impl TestRng {
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) % limit
    }
}

/// Writes a Granite of three layers, in the shards `s0` to `s5`. Like a real release, it has the
/// trunk spread over all of them.
pub fn write(dir: &Path) {
    let mut config = Shape::TinyGranite.config();
    (config["num_local_experts"], config["intermediate_size"]) = (4.into(), 16.into());
    write_config(dir, &config);
}

/// Like [`write`], for another Granite of three layers.
pub fn write_config(dir: &Path, config: &Value) {
    let model = Model::from_config(config).unwrap();
    let mut shards = vec![BTreeMap::new(); 6];
    for (number, tensor) in model.tensors().into_iter().enumerate() {
        shards[number % 6].insert(tensor.name.clone(), tensor.shape.clone());
    }
    for (layer, moe) in model.moe_layers() {
        for (half, part) in [Part::Gate, Part::Down].into_iter().enumerate() {
            let source = moe.source(0, part);
            shards[2 * layer + half].insert(source.name, source.shape.to_vec());
        }
    }

    fs::create_dir_all(dir).unwrap();
    let (mut rng, mut index) = (TestRng(1), json!({}));
    for (number, tensors) in shards.into_iter().enumerate() {
        let (file, mut header, mut data) =
            (format!("s{number}.safetensors"), json!({}), Vec::new());
        for (name, shape) in tensors {
            let start = data.len();
            for _ in 0..shape.iter().product() {
                data.extend(&((rng.below(2001) as f32 - 1000.0) / 2e4).to_le_bytes()[2..]);
            }
            header[&name] =
                json!({ "dtype": "BF16", "shape": shape, "data_offsets": [start, data.len()] });
            index["weight_map"][name] = file.as_str().into();
        }
        let header = header.to_string().into_bytes();
        let length = (header.len() as u64).to_le_bytes().to_vec();
        fs::write(dir.join(file), [length, header, data].concat()).unwrap();
    }
    fs::write(dir.join("model.safetensors.index.json"), index.to_string()).unwrap();
    fs::write(dir.join("config.json"), config.to_string()).unwrap();
}

/// Every file of a folder.
pub fn snapshot(dir: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(dir).unwrap().map(Result::unwrap).filter(|e| e.path().is_file());
    entries.map(|e| (e.file_name().into_string().unwrap(), fs::read(e.path()).unwrap())).collect()
}

pub fn count_shards(dir: &Path) -> usize {
    snapshot(dir).keys().filter(|name| name.ends_with(".safetensors")).count()
}
