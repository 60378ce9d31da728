use std::fs;
use std::ops::ControlFlow;

use serde_json::json;
use waste_format::{Container, Manifest, Part};

use crate::{VQ3R, assert_refused, set, tiny};

#[test]
fn a_vocabulary_may_be_saved_again_but_not_changed() {
    let (dir, _) = tiny(VQ3R);
    fs::write(dir.path().join("chat.json"), "{}").unwrap();
    for name in ["tokenizer.model", "specials.json"] {
        let (path, capitals) = (dir.path().join(name), dir.path().join(name.to_uppercase()));
        let text = fs::read_to_string(&path).unwrap();
        let saved = format!("\u{FEFF}{text}\n").replace('\n', "\r\n");
        let utf16 = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [saved.into_bytes(), utf16] {
            fs::write(&path, bytes).unwrap();
            Container::open(&dir).unwrap();
        }
        fs::write(&path, text.replacen('1', "2", 1)).unwrap();
        assert_refused(Container::open(&dir), &format!("{name}: the checksum"));
        fs::rename(&path, &capitals).unwrap();
        assert_refused(Container::open(&dir), "the checksum of its text");
        fs::write(capitals, text).unwrap();
    }
}

#[test]
fn a_bank_is_tied_to_the_manifest_by_its_ends_and_its_headers() {
    let (dir, container) = tiny(VQ3R);
    let (manifest, path) = (container.manifest(), container.bank_path(2).unwrap());
    let (sound, layout) = (fs::read(&path).unwrap(), manifest.record_layout());
    let end = sound.len() - layout.record_bytes() + layout.scales(Part::Down).end;
    fs::write(&path, [&sound[..end - 2], &vec![0; sound.len() - end + 2]].concat()).unwrap();
    assert_refused(Container::open(&dir), "experts-L2.bin: the checksum");

    // Nothing else notices this bit: both values of the format code are read.
    let mut flipped = sound;
    flipped[5 * layout.record_bytes() + 8] ^= 1;
    fs::write(&path, flipped).unwrap();
    assert_eq!(manifest.damaged_files(&dir, || ControlFlow::Continue(())).unwrap(), [path]);
}

#[test]
fn a_checksum_that_is_no_crc_is_named() {
    let sound = tiny(VQ3R).1.manifest().to_json();
    for path in ["trunk/3/crc32", "layers/1/ends_crc32", "checksums/side_files/specials.json"] {
        let mut json = sound.clone();
        set(&mut json, path, json!(1u64 << 32));
        assert_refused(Manifest::from_json(&json), path.rsplit('/').next().unwrap());
    }
}

#[test]
fn a_manifest_may_be_saved_again_by_any_tool() {
    let (dir, container) = tiny(VQ3R);
    let mut json = container.manifest().to_json();
    json.sort_all_objects();
    let text = json.to_string().replace(".0,", ",");
    assert!(text.contains("\"bits_per_weight\":3,"), "{text}");
    fs::write(dir.path().join("manifest.json"), text.replace("e-", "E-0")).unwrap();
    Container::open(&dir).unwrap();
}

#[test]
fn the_special_tokens_of_a_tokenizer_config_are_checked_and_its_template_is_not() {
    let (dir, _) = tiny(VQ3R);
    let path = dir.path().join("tokenizer_config.json");
    let write = |eos, template| {
        fs::write(&path, json!({ "eos_token": eos, "chat_template": template }).to_string())
    };
    write("[EOS]", "one").unwrap();
    Container::seal(&dir).unwrap();
    write("[EOS]", "another").unwrap();
    Container::open(&dir).unwrap();
    write("[BOS]", "one").unwrap();
    assert_refused(Container::open(&dir), "tokenizer_config.json: the checksum of its special");
    fs::remove_file(&path).unwrap();
    assert_refused(Container::open(&dir), "tokenizer_config.json: missing");
    Container::seal(&dir).unwrap();
    Container::open(&dir).unwrap();
}
