//! Compares patches with the reference's, and decoded pixels with Pillow's reading of its own
//! files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use waste_vision::{Config, Picture, Preparation, Result, dimensions};

fn decode(file: &[u8], preparation: &Preparation) -> Result<Picture> {
    Picture::decode(file, preparation, 1 << 30)
}

#[test]
fn patches_are_the_reference_s() {
    let dir = PathBuf::from(std::env::var_os("WASTE_FIXTURES").unwrap()).join("generated/tiny-k3");
    let read = |name: &str| fs::read(dir.join(name)).unwrap();
    let json = serde_json::from_slice(&read("container-vq3r/vision.json")).unwrap();
    let preparation = Config::from_json(&json, None).unwrap().preparation;
    for name in ["rgb", "rgba", "large", "wide-rgba"] {
        let patches = decode(&read(&format!("vision/{name}.png")), &preparation).unwrap().patches();
        let expected = read(&format!("vision/{name}-patches.f32"));
        assert_eq!(4 * patches.len(), expected.len());
        let expected = expected.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        assert!(patches.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-6), "{name}");
    }
}

#[test]
fn every_format_and_mode_reads_as_in_pillow_and_no_cut_file_passes_for_another_picture() {
    let dir = tempfile::tempdir().unwrap();
    let mut python = Command::new(std::env::var_os("WASTE_PYTHON").unwrap_or("python3".into()));
    assert!(
        python.arg("tests/python/save_pictures.py").arg(dir.path()).status().unwrap().success()
    );
    let (mut count, mut faults) = (0, Vec::new());
    for path in fs::read_dir(&dir).unwrap().map(|item| item.unwrap().path()) {
        let mut preparation = Preparation::default();
        match path.extension().unwrap().to_str().unwrap() {
            "seen" => {}
            "shrunk" => preparation.max_patches = 16,
            _ => continue,
        }
        faults.extend(compare(&path.with_extension(""), &path, &preparation).err());
        count += 1;
    }
    assert!(count > 80 && faults.is_empty(), "{faults:#?}");
}

fn compare(path: &Path, expected: &Path, preparation: &Preparation) -> Result<(), String> {
    let (name, file) = (path.file_name().unwrap().display(), fs::read(path).unwrap());
    let ours = decode(&file, preparation).map_err(|error| format!("{name}: {error}"))?;
    let theirs = decode(&fs::read(expected).unwrap(), preparation).unwrap();
    let gaps = ours.samples().iter().zip(theirs.samples()).map(|(a, b)| f64::from(a.abs_diff(*b)));
    let mean = gaps.sum::<f64>() / ours.samples().len() as f64;
    // Decoders of lossy formats may round and upsample in their own ways.
    let is_lossy = path.extension().is_some_and(|end| end == "jpeg" || end == "webp");
    if ours.grid() != theirs.grid() || mean > if is_lossy { 0.5 } else { 0.0 } {
        return Err(format!("{name}: {ours:?} is {mean} from {theirs:?}"));
    }
    assert_eq!(dimensions(&file).unwrap(), ours.size(), "{name}");
    // A PNG that is cut after its pixels is whole, as far as anyone can tell.
    let end = if path.ends_with("turned-late.png") { file.len() / 2 } else { file.len() };
    for len in (0..end).step_by(file.len().div_ceil(40)) {
        if decode(&file[..len], preparation).is_ok_and(|cut| cut != ours) {
            return Err(format!("{name}: read when cut at {len} of {}", file.len()));
        }
    }
    Ok(())
}
