use std::fs;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use waste_format::synth::Shape;
use waste_format::{Container, Manifest, Model, Storage};

use crate::{T3, VQ3R, assert_refused, set, tiny};

fn manifest(shape: Shape) -> Value {
    let model = Model::from_config(&shape.config()).unwrap();
    Manifest::predict(&model, &shape.settings()).unwrap().to_json()
}

#[test]
fn each_file_missing_or_cut_is_named() {
    let (dir, _) = tiny(VQ3R);
    for name in ["manifest.json", "trunk.bin", "codebooks.bin", "experts-L1.bin", "experts-L3.bin"]
    {
        let path = dir.path().join(name);
        let bytes = fs::read(&path).unwrap();
        for length in [0, bytes.len() / 2, bytes.len() - 2] {
            fs::write(&path, &bytes[..length]).unwrap();
            assert_refused(Container::open(&dir), name);
        }
        fs::remove_file(&path).unwrap();
        assert_refused(Container::open(&dir), name);
        fs::write(&path, bytes).unwrap();
    }
    fs::copy(dir.path().join("experts-L1.bin"), dir.path().join("experts-L2.bin")).unwrap();
    assert_refused(Container::open(&dir), "experts-L2.bin: holds experts of layer 1");
}

#[test]
fn a_damaged_codebook_is_named_unless_no_layer_uses_it() {
    let (dir, container) = tiny(VQ3R);
    let path = dir.path().join("codebooks.bin");
    let sound = fs::read(&path).unwrap();
    for (at, byte) in [(0, 0), (4, 99), (7, 4), (9, 2), (17, 0x7C), (4111, 0xFF)] {
        let mut bytes = sound.clone();
        bytes[10 * 4112 + at] = byte;
        fs::write(&path, bytes).unwrap();
        assert_refused(Container::open(&dir), "codebook 10, of layer 2");
    }
    fs::write(&path, [sound, vec![0; 4112]].concat()).unwrap();
    assert_eq!(Container::open(&dir).unwrap().codebooks().get(26), container.codebooks().get(26));
}

#[test]
fn the_records_codebook_id_outranks_the_manifests() {
    let (dir, container) = tiny(VQ3R);
    let mut json = container.manifest().to_json();
    set(&mut json, "layers/2/codebook_base", json!(0));
    fs::write(dir.path().join("manifest.json"), json.to_string()).unwrap();
    Container::seal(&dir).unwrap();
    assert_eq!(Container::open(&dir).unwrap().manifest().record_layout().codebook_base(2), 9);
}

#[test]
fn a_manifest_reads_however_an_editor_saved_it() {
    let (dir, container) = tiny(VQ3R);
    let text = format!("{:#}", container.manifest().to_json()).replace('\n', "\r\n");
    let marked = format!("\u{FEFF}{text}");
    let utf16 =
        |text: &str, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
    let (little, big) = (u16::to_le_bytes, u16::to_be_bytes);
    for bytes in [utf16(&marked, little), utf16(&marked, big), marked.into_bytes()] {
        fs::write(dir.path().join("manifest.json"), bytes).unwrap();
        assert_eq!(Container::open(&dir).unwrap().model(), container.model());
    }
    fs::write(dir.path().join("manifest.json"), utf16(&text, little)).unwrap();
    assert_refused(Container::open(&dir), "UTF-16 with a byte order mark");
    fs::write(dir.path().join("manifest.json"), "[".repeat(100_000)).unwrap();
    assert_refused(Container::open(&dir), "manifest.json: not valid JSON");
}

#[test]
fn a_faulty_field_is_named() {
    let sound = manifest(Shape::Tiny);
    let bank = sound["layers"]["1"].clone();
    let quantized_norm = json!({
        "name": sound["trunk"][1]["name"], "fmt": 2, "shape": [128], "group": 128,
        "off": 1u64 << 40, "scale_off": 1u64 << 41,
    });
    for (path, value, words) in [
        ("format_version", json!(4), "`format_version` is 4"),
        ("format_version", json!(null), "`format_version` is missing"),
        ("tensor_prefix", json!("x."), "x.model.embed_tokens.weight]` is missing"),
        ("config/model_type", json!("glm5_next_text"), "a C engine later than 0.6.8"),
        ("config/dsa_config", json!({ "topk": 8 }), "config.dsa_config"),
        ("config/vocab_size", json!(321), "calls for [321, 128]"),
        ("expert_quant/fmt", json!("BF16"), "expert_quant.fmt"),
        ("expert_quant/vec_dim", json!(4), "vec_dim"),
        ("expert_quant/index_block", json!(32), "index_block"),
        ("expert_quant/stages", json!(9), "stages"),
        ("expert_quant/entries", json!(257), "entries"),
        ("expert_quant/index_bits", json!(6), "index_bits"),
        ("layers/0", bank, "`layers.0` is not a layer with experts"),
        ("layers/2", json!(null), "`layers.2` is missing"),
        ("layers/2/file", json!("../other.bin"), "bare file name"),
        ("layers/2/experts", json!(15), "layers.2.experts"),
        ("layers/2/bytes", json!(4096), "layers.2.bytes"),
        ("trunk/0/fmt", json!(1), "].fmt` is 1"),
        ("trunk/0/fmt", json!(9), "].fmt` is 9"),
        ("trunk/0/group", json!(0), "].group`"),
        ("trunk/0/shape", json!([]), "].shape`"),
        ("trunk/0/shape", json!([1u64 << 40, 1u64 << 40]), "too large"),
        ("trunk/0/off", json!(-1), "].off`"),
        ("trunk/0/bytes", json!(5), "].bytes`"),
        ("trunk/1/off", json!(64), "overlaps"),
        ("trunk/1/name", sound["trunk"][0]["name"].clone(), "listed twice"),
        ("trunk/1", quantized_norm, "must be stored as F32"),
    ] {
        let mut json = sound.clone();
        set(&mut json, path, value);
        assert_refused(Manifest::from_json(&json), words);
    }
}

#[test]
fn a_faulty_field_of_trellis_codes_is_named() {
    let model = Model::from_config(&Shape::Tiny.config()).unwrap();
    let settings = Shape::Tiny.settings().with_experts(T3).with_trunk(Storage::T4);
    let sound = Manifest::predict(&model, &settings).unwrap().to_json();
    Manifest::from_json(&sound).unwrap();
    let t4 =
        sound["trunk"].as_array().unwrap().iter().position(|entry| entry["fmt"] == 12).unwrap();
    let group = format!("trunk/{t4}/group");
    let t4_embedding = json!({
        "name": model.embedding.name, "fmt": 12, "shape": model.embedding.shape, "group": 128,
        "off": 1u64 << 40, "scale_off": 1u64 << 41,
    });
    for (path, value, words) in [
        ("format_version", json!(1), "expert_quant.fmt"),
        ("expert_quant/bits", json!(null), "`expert_quant.bits` is missing"),
        ("expert_quant/bits", json!(3), "expert_quant.bits"),
        ("expert_quant/bits", json!([3, 3]), "expert_quant.bits"),
        ("expert_quant/bits", json!([3, 3, 3, 3]), "expert_quant.bits"),
        ("expert_quant/bits", json!([3, 1, 3]), "expert_quant.bits"),
        ("expert_quant/bits", json!([3, 3, 5]), "expert_quant.bits"),
        ("expert_quant/bits", json!([4, 4, 4]), "layers.1.bytes"),
        (&group, json!(null), "].group` is missing"),
        (&group, json!(32), "a whole row"),
        ("trunk/0", t4_embedding, "embed_tokens.weight]` cannot be stored as T4"),
    ] {
        let mut json = sound.clone();
        set(&mut json, path, value);
        assert_refused(Manifest::from_json(&json), words);
    }
    let mut json = Manifest::predict(&model, &settings.with_experts(VQ3R)).unwrap().to_json();
    json["format_version"] = 1.into();
    assert_refused(Manifest::from_json(&json), "].fmt` is 12");
}

fn paths(json: &Value, prefix: &str, all: &mut Vec<String>) {
    let children: Vec<(String, &Value)> = match json {
        Value::Object(map) => map.iter().map(|(key, value)| (key.clone(), value)).collect(),
        Value::Array(items) => (0..6).map(|i| i.to_string()).zip(items).collect(),
        _ => Vec::new(),
    };
    for (key, child) in children {
        all.push(format!("{prefix}/{key}"));
        paths(child, &format!("{prefix}/{key}"), all);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(400) })]

    #[test]
    fn a_mutated_manifest_is_refused_or_survives_rewriting(
        shape in select(Shape::ALL),
        place in any::<Index>(),
        value in select(vec![
            json!(null), json!(0), json!(1), json!(-1), json!(1 << 20), json!(1u64 << 44),
            json!(1u64 << 62), json!(u64::MAX), json!(1e300), json!(""), json!([]), json!({}),
            json!(false),
        ]),
    ) {
        let (mut json, mut all) = (manifest(shape), Vec::new());
        paths(&json, "", &mut all);
        *json.pointer_mut(place.get::<String>(&all)).unwrap() = value;
        if let Ok(manifest) = Manifest::from_json(&json) {
            let again = Manifest::from_json(&manifest.to_json()).unwrap();
            prop_assert_eq!(again.model(), manifest.model());
            prop_assert_eq!(again.disk_bytes(), manifest.disk_bytes());
        }
    }
}
