//! Stored containers of each format version, which every release must go on reading. Never rewrite
//! them.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use waste_format::{Container, ExpertRecord, Part, read_json};

#[test]
fn a_sample_of_every_version_opens_and_verifies() {
    for (name, version, summary, down_bytes) in [
        ("v0-vq4p", 0, "experts VQ4P, trunk Q4G/Q8G/F32", (768, 64)),
        ("v1-mxfp4", 1, "experts MXFP4, trunk BF16/F32", (512, 32)),
        ("v1-bf16", 1, "experts BF16, trunk Q3G/Q8G/F32", (2048, 0)),
        ("v2-f32", 2, "experts F32, trunk Q3G/Q8G/F32", (4096, 0)),
        ("v2-t2", 2, "experts T2, trunk Q8G/F32", (4032, 4032)),
        ("v2-t3", 2, "experts T3, trunk Q8G/F32", (4800, 672)),
        ("v2-t4", 2, "experts T4, trunk T4/Q8G/F32", (1920, 224)),
    ] {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(name);
        let container = Container::open(dir).unwrap();
        let manifest = container.manifest();
        assert_eq!((manifest.format_version(), &*manifest.quantization()), (version, summary));
        let bank = fs::read(container.bank_path(0).unwrap()).unwrap();
        let record = ExpertRecord::parse(&bank, 0, 0, manifest.record_layout()).unwrap();
        record.verify_crc().unwrap();
        let down = record.matrix(Part::Down);
        assert_eq!((down.values.len(), down.scales.len()), down_bytes);
    }
}

/// The samples' checksums come from zlib, by the rules of `docs/format.md`.
#[test]
fn a_sample_of_every_version_keeps_its_checksums() {
    for (name, version) in [("v0-checksums", 0), ("v1-checksums", 1), ("v0-sealed", 0)] {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(name);
        let stored = read_json(&dir.join("manifest.json")).unwrap();
        let mut manifest = Container::open(&dir).unwrap().manifest().clone();
        assert_eq!((manifest.format_version(), manifest.to_json()), (version, stored.clone()));
        manifest.record_checksums(&dir, || ControlFlow::Continue(())).unwrap();
        let mut recorded = manifest.to_json();
        // The earlier samples lack the kinds of checksum that were added after them.
        let checksums = recorded["checksums"].as_object_mut().unwrap();
        checksums.retain(|key, _| name == "v0-sealed" || stored["checksums"].get(key).is_some());
        assert_eq!(recorded, stored);
    }
}
