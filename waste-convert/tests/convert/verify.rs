use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use safetensors::Dtype;
use tempfile::TempDir;
use waste_convert::{Experts, Verdict, verify};
use waste_format::synth::{self, Shape};
use waste_format::{Manifest, Part};

use crate::release::Release;
use crate::support::{expert_error, options, run};
use crate::{Lossy, assert_refused};

fn check(dir: &TempDir, source: Option<&Path>) -> Verdict {
    verify(dir, source, |_, _| ControlFlow::Continue(())).unwrap()
}

fn random() -> (TempDir, Manifest) {
    let (dir, shape) = (TempDir::new().unwrap(), Shape::TinyLinear);
    synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
    let manifest = Manifest::load(&dir).unwrap();
    (dir, manifest)
}

/// What `verify` says while the file `name` is changed.
fn damage(dir: &TempDir, name: &str, change: impl FnOnce(&mut Vec<u8>)) -> String {
    let path = dir.path().join(name);
    let sound = fs::read(&path).unwrap();
    let mut bytes = sound.clone();
    change(&mut bytes);
    fs::write(&path, bytes).unwrap();
    let damage = check(dir, None).damage;
    fs::write(&path, sound).unwrap();
    assert!(
        !damage.is_empty() && damage.iter().all(|part| part.path == path),
        "{name}: {damage:?}"
    );
    damage[0].reason.clone()
}

#[test]
fn one_flipped_bit_anywhere_is_named() {
    let (dir, manifest) = random();
    assert_eq!(check(&dir, None).damage, []);
    let flip = |name, at: usize| damage(&dir, name, |bytes| bytes[at] ^= 1 << (at % 8));

    let layout = manifest.record_layout();
    let (record, padding) = (layout.record_bytes(), layout.scales(Part::Down).end);
    // Every byte of a header, then indices, scales and both ends of the padding.
    let places = (0..49).chain([padding - 1, padding, record - 1]);
    for (at, expert) in places.zip([0, 3, 7].into_iter().cycle()) {
        let reason = flip("experts-L2.bin", expert * record + at);
        // Two format codes mean the same, so only the checksum of all headers tells them apart.
        let part = if at == 8 { "headers".into() } else { format!("expert {expert} of layer 2") };
        assert!(reason.contains(&part), "{at}: {reason}");
    }
    for entry in manifest.trunk().iter().step_by(7) {
        assert!(flip("trunk.bin", entry.values.start as usize).contains(&entry.name));
        assert!(flip("trunk.bin", entry.end() as usize - 1).contains(&entry.name));
    }
    let gap = manifest.trunk().iter().find(|entry| entry.end() % 64 != 0).unwrap().end();
    assert!(flip("trunk.bin", gap as usize).contains("padding"));
    for at in (0..17).chain([manifest.codebook_bytes() as usize - 1]) {
        assert!(flip("codebooks.bin", at).contains("codebook"));
    }
}

#[test]
fn cut_long_and_missing_files_are_all_named_in_one_run() {
    let (dir, _) = random();
    for name in ["trunk.bin", "experts-L1.bin", "codebooks.bin", "tokenizer.model"] {
        damage(&dir, name, |bytes| bytes.truncate(bytes.len() / 2));
        damage(&dir, name, |bytes| bytes.push(b'A'));
    }
    fs::write(dir.path().join("chat.json"), "{}").unwrap();
    let verdict = check(&dir, None);
    assert_eq!((verdict.damage, verdict.edited), (vec![], vec![dir.path().join("chat.json")]));
    let missing =
        ["trunk.bin", "experts-L3.bin", "tokenizer.model"].map(|name| dir.path().join(name));
    missing.iter().for_each(|path| fs::remove_file(path).unwrap());
    let named: Vec<_> = check(&dir, None).damage.into_iter().map(|part| part.path).collect();
    assert_eq!(named, missing);
    assert_refused(verify(&dir, None, |_, _| ControlFlow::Break(())), "cancelled");
}

in_both_formats!(the_weight_error_is_a_plain_decoders_and_other_weights_are_refused);
fn the_weight_error_is_a_plain_decoders_and_other_weights_are_refused(lossy: Lossy) {
    let mut config = Shape::Tiny.config();
    config["num_experts"] = 4.into();
    let mut release = Release::new(config, Dtype::BF16, Dtype::U8);
    let (source, exact, rounded) =
        (release.write(2), TempDir::new().unwrap(), TempDir::new().unwrap());
    let native =
        run(&source, &exact, &options(|options| options.experts = Experts::Native)).unwrap();
    let expected = expert_error(&native, &run(&source, &rounded, &lossy()).unwrap(), 1..4);

    let experts = |dir| check(dir, Some(source.path())).comparison.unwrap().experts;
    assert_eq!((experts(&exact).matrices, experts(&exact).worst), (36, 0.0));
    assert!((experts(&rounded).mean - expected).abs() < 1e-4);

    let (name, (_, _, bytes)) =
        release.tensors.iter_mut().find(|(name, _)| name.contains("lm_head")).unwrap();
    bytes.rotate_left(2);
    let name = name.clone();
    let damage = check(&rounded, Some(release.write(1).path())).damage;
    assert!(damage.len() == 1 && damage[0].reason.starts_with(&name), "{damage:?}");
}
