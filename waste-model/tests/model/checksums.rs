//! Files that have the right size and the wrong content.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;
use waste_model::format::synth::{self, Shape};
use waste_model::format::{Manifest, read_json};
use waste_model::{Model, Options};

fn container(shape: Shape, config: &Value, seed: u64) -> (TempDir, Manifest) {
    let dir = TempDir::new().unwrap();
    let container = synth::write(&dir, config, &shape.settings(), seed).unwrap();
    (dir, container.manifest().clone())
}

/// The failure to open `dir` while its file `name` is changed.
fn failure(dir: &TempDir, name: &str, change: impl FnOnce(&mut Vec<u8>)) -> String {
    let path = dir.path().join(name);
    let sound = fs::read(&path).unwrap();
    let mut bytes = sound.clone();
    change(&mut bytes);
    fs::write(&path, bytes).unwrap();
    let message = Model::open(dir, &Options::default()).unwrap_err().to_string();
    fs::write(&path, sound).unwrap();
    assert!(message.contains(name), "{message}");
    message
}

#[test]
fn a_file_of_another_container_or_with_a_tail_of_zeros_is_refused() {
    for shape in [Shape::Tiny, Shape::TinyGranite] {
        let [(ours, manifest), (other, _)] = [1, 9].map(|n| container(shape, &shape.config(), n));
        let banks = manifest.banks().iter().map(|bank| bank.file.as_str());
        for name in banks.chain(["trunk.bin", "codebooks.bin"]) {
            let foreign = fs::read(other.path().join(name)).unwrap();
            assert!(failure(&ours, name, |bytes| *bytes = foreign).contains("checksum"));
            let last = |bytes: &[u8]| bytes.iter().rposition(|&byte| byte != 0).unwrap();
            let zero = |bytes: &mut Vec<u8>| {
                let at = last(bytes);
                bytes[at] = 0;
            };
            assert!(failure(&ours, name, zero).contains("checksum"));
        }
        Model::open(&ours, &Options::default()).unwrap();
    }
}

#[test]
fn a_flipped_bit_names_its_tensor() {
    let mut config = Shape::Tiny.config();
    // The head takes more than one read.
    config["vocab_size"] = 17_000.into();
    let (dir, manifest) = container(Shape::Tiny, &config, 1);
    let model = manifest.model();
    Model::open(&dir, &Options::default()).unwrap();
    for tensor in [&model.embedding, &model.final_norm, model.head.as_ref().unwrap()] {
        let entry = manifest.entry(tensor);
        for part in [&entry.values, &entry.scales].into_iter().filter(|part| !part.is_empty()) {
            let message = failure(&dir, "trunk.bin", |bytes| bytes[part.end as usize - 2] ^= 1);
            assert!(message.contains(&tensor.name), "{message}");
        }
    }
}

#[test]
fn a_container_without_checksums_gives_the_same_logits() {
    let (dir, _) = container(Shape::Tiny, &Shape::Tiny.config(), 1);
    let logits = || {
        let model = Model::open(&dir, &Options::default()).unwrap();
        model.eval(&mut model.session().unwrap(), &[1, 2], &mut ()).unwrap().to_vec()
    };
    let (expected, path) = (logits(), dir.path().join("manifest.json"));
    let mut json = read_json(&path).unwrap();
    json["checksums"] = Value::Null;
    fs::write(&path, json.to_string().replace("crc32", "unknown")).unwrap();
    assert_eq!(logits(), expected);
}
