use std::fs;
use std::ops::ControlFlow;

use half::{bf16, f16};
use tempfile::TempDir;
use waste_format::synth::{self, Shape};
use waste_format::{Container, Error, Manifest, Model, Storage};

use crate::{VQ3R, assert_refused, tiny};

#[test]
fn matrices_are_centred_and_keep_the_variance_in_every_storage() {
    // The converter's tests have the decoder of T4, and check it.
    for &storage in Storage::ALL.iter().filter(|&&storage| storage != Storage::T4) {
        let (dir, shape) = (TempDir::new().unwrap(), Shape::TinyLinear);
        let settings = shape.settings().with_trunk(storage);
        let container = synth::write(&dir, &shape.config(), &settings, 3).unwrap();
        assert_eq!(container.manifest().format_version(), usize::from(storage == Storage::Bf16));
        let entry = container.manifest().entry(container.model().layers[0].attention.tensors()[0]);
        assert_eq!((entry.storage, entry.cols), (storage, 136));

        let trunk = fs::read(container.trunk_path()).unwrap();
        let bits = storage.bits();
        let weight = |row: usize, col: usize| {
            let values = &trunk[entry.values.start as usize + row * entry.row_bytes..];
            let bit = |b: usize| u32::from(values[b / 8] >> (b % 8) & 1);
            let field: u32 = (0..bits).map(|b| bit(col * bits + b) << b).sum();
            let scales = trunk[entry.scales.start as usize..].as_chunks().0;
            let scale = || f16::from_le_bytes(scales[2 * row + col / 128]).to_f32();
            match storage {
                Storage::F32 => f32::from_bits(field),
                Storage::Bf16 => bf16::from_bits(field as u16).to_f32(),
                Storage::Q8G => f32::from(field as i8) * scale(),
                Storage::Q4G | Storage::Q3G => (field as i32 - (1 << (bits - 1))) as f32 * scale(),
                other => panic!("no decoder for {other:?}"),
            }
        };
        let weights = || (0..entry.elements()).map(|i| weight(i / 136, i % 136));
        let mean = weights().sum::<f32>() / entry.elements() as f32;
        let gain = weights().map(|w| w * w).sum::<f32>() / entry.rows as f32;
        assert!(mean.abs() < 0.003 && (gain - 1.0).abs() < 0.08, "{storage:?}: {mean} {gain}");
        assert!(!storage.is_quantized() || (136..256).all(|col| weight(5, col) == 0.0));
    }
}

#[test]
fn the_predicted_size_is_the_size_on_disk_and_the_seed_decides_the_bytes() {
    let weights = |seed| {
        let (dir, shape) = (TempDir::new().unwrap(), Shape::TinyGranite);
        let container = synth::write(&dir, &shape.config(), &shape.settings(), seed).unwrap();
        let banks = container.manifest().banks().iter().map(|bank| bank.file.as_str());
        let files = banks.chain(["trunk.bin", "codebooks.bin"]);
        let bytes: Vec<u8> =
            files.flat_map(|name| fs::read(dir.path().join(name)).unwrap()).collect();
        assert_eq!(bytes.len() as u64, container.manifest().disk_bytes());
        bytes
    };
    assert!(weights(1) == weights(1) && weights(1) != weights(2));
}

#[test]
fn the_slices_have_their_documented_sizes() {
    for (name, tenths_of_gb) in [("k3-slice", 76), ("Linear-Slice", 29)] {
        let shape = Shape::from_name(name).unwrap();
        let model = Model::from_config(&shape.config()).unwrap();
        let bytes = Manifest::predict(&model, &shape.settings()).unwrap().disk_bytes();
        assert_eq!((bytes as f64 / 1e8).round() as u64, tenths_of_gb);
    }
}

#[test]
fn random_weights_replace_only_random_weights_and_a_cancelled_run_does_not_open() {
    let (dir, container) = tiny(VQ3R);
    let stop = |done, total| {
        if done > total / 2 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let cancelled = synth::write_manifest(&dir, container.manifest().clone(), 2, stop);
    assert!(matches!(cancelled, Err(Error::Cancelled)));
    assert_refused(Container::open(&dir), "unfinished");

    let real = TempDir::new().unwrap();
    fs::write(real.path().join("trunk.bin"), "hours of work").unwrap();
    assert_refused(
        synth::write(&real, &Shape::Tiny.config(), &Shape::Tiny.settings(), 1),
        "not empty",
    );
}
