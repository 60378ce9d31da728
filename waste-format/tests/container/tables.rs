//! N-gram tables: their constants, their pages, and damage to their files.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;
use waste_format::{
    Container, Error, Manifest, Model, NgramHash, PAGE, Settings, Table, TableFormat, read_json,
    synth,
};

use crate::{assert_refused, set};

const PLE: &str = "v3-q8";
const ENGRAM: &str = "v3-fp8";
const FILE: &str = "ngrams-L0.bin";

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(name)
}

/// The config of a sample, with some keys changed.
fn config(name: &str, changes: Value) -> Value {
    let mut config = read_json(&sample(name).join("manifest.json")).unwrap()["config"].take();
    changes.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
    config
}

fn predict(config: &Value) -> Manifest {
    Manifest::predict(&Model::from_config(config).unwrap(), &Settings::default()).unwrap()
}

fn write(manifest: Manifest, seed: u64) -> (TempDir, Container) {
    let dir = TempDir::new().unwrap();
    let container = synth::write_manifest(&dir, manifest, seed, |_, _| ControlFlow::Continue(()));
    (dir, container.unwrap())
}

fn read_row(table: &Table, row: u64) -> Result<Vec<f32>, Error> {
    let (entry, mut file) = (table.entry(), File::open(table.path()).unwrap());
    let (mut page, mut values) = (vec![0; entry.page_bytes()], vec![0.0; entry.width]);
    file.seek(SeekFrom::Start(entry.page_offset(entry.page_of(row)))).unwrap();
    file.read_exact(&mut page).unwrap();
    entry.format.decode(table.row(&page, row)?, &mut values);
    Ok(values)
}

/// The expected values come from a reader that was written from `docs/format.md`, with zlib's CRC.
#[test]
fn the_samples_keep_their_rows() {
    for (name, summary, rows, checksum) in [
        (PLE, "tables Q8", [12, 70, 149, 240], 0x2835_DD1B),
        (ENGRAM, "tables FP8", [16, 54, 91, 156], 0x2AEE_18C3),
    ] {
        let container = Container::open(sample(name)).unwrap();
        let (manifest, table) = (container.manifest(), &container.tables()[0]);
        assert_eq!(manifest.to_json(), read_json(&sample(name).join("manifest.json")).unwrap());
        assert_eq!(manifest.format_version(), 3);
        assert!(manifest.quantization().ends_with(summary));
        assert_eq!(Vec::from_iter(table.hash().rows([13, 5, 7])), rows);
        let values = (0..table.entry().rows).flat_map(|row| read_row(table, row).unwrap());
        let bytes: Vec<u8> = values.flat_map(f32::to_le_bytes).collect();
        assert_eq!(crc32fast::hash(&bytes), checksum, "{name}");
    }
}

#[test]
fn computed_constants_are_those_of_the_releases() {
    let engram = json!({
        "vocab_size": 129_280, "num_hidden_layers": 15, "compress_ratios": vec![0; 15],
        "engram_layer_ids": [1, 14], "engram_num_embeddings": [384_006_168, 384_016_682],
        "engram_max_ngram_size": 4, "engram_vocab_size": 16_000_000, "engram_n_heads": 8,
        "engram_head_dim": 256, "engram_compressed_vocab_size": 99_092,
    });
    let manifest = predict(&config(ENGRAM, engram));
    for (entry, multipliers) in manifest.tables().iter().zip([
        [76_632_096_046_245, 4_839_876_093_313, 35_959_672_319_349, 73_987_337_458_391],
        [67_716_810_739_261, 51_510_806_800_915, 30_921_347_202_721, 82_619_226_485_591],
    ]) {
        let hash = NgramHash::computed(manifest.model(), entry.layer, vec![0; 129_280].into());
        let hash = hash.unwrap();
        let [found, sizes, offsets] = hash.constants();
        assert_eq!((found, offsets[0]), (&multipliers[..], 0));
        assert_eq!(offsets[23] + sizes[23], entry.rows);
    }
    assert_eq!(manifest.table_bytes() / 100_000_000, 2097);

    let ple = json!({
        "ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000,
        "ple_embed_dim": 2560, "make_ngram_vocab_size_divisible_by": 128,
    });
    let manifest = predict(&config(PLE, ple));
    assert_eq!(manifest.tables()[0].rows, 320_001_536);
    assert_eq!(manifest.table_bytes() / 100_000_000, 524);
}

#[test]
fn rows_follow_the_definition_at_the_start_and_after_an_end_of_text() {
    // In both samples the id 1 stands for those before the start.
    let text = [9, 1, 15, 3, 1, 1, 14, 2, 8, 15, 0, 1];
    for name in [PLE, ENGRAM] {
        let container = Container::open(sample(name)).unwrap();
        let hash = container.tables()[0].hash();
        let [multipliers, sizes, offsets] = hash.constants();
        for end in 0..text.len() {
            let id = |back: usize| match end.checked_sub(back) {
                Some(at) if name == ENGRAM || !text[at..end].contains(&1) => text[at],
                _ => 1,
            };
            let class = |id: u32| if name == PLE { id } else { hash.token_map()[id as usize] };
            let row = |column: usize| {
                let terms = (0..2 + column / 2).map(|i| u64::from(class(id(i))) * multipliers[i]);
                offsets[column] + terms.fold(0, |hash, term| hash ^ term) % sizes[column]
            };
            let found = Vec::from_iter(hash.rows(text[..=end].iter().rev().copied()));
            assert_eq!(found, [0, 1, 2, 3].map(row), "{name} at {end}");
        }
        assert!(hash.rows([u32::MAX; 3]).all(|row| row < container.tables()[0].entry().rows));
    }
}

#[test]
fn constants_that_would_leave_the_table_or_overflow_are_refused() {
    let container = Container::open(sample(ENGRAM)).unwrap();
    let (model, hash) = (container.model(), container.tables()[0].hash());
    let with = |list: usize, value: u64| {
        let mut constants = hash.constants().map(Vec::from);
        *constants[list].last_mut().unwrap() = value;
        NgramHash::new(model, 0, constants, hash.token_map().into())
    };
    assert_refused(with(0, 1 << 62), "the multiplier 4611686018427387904 is not from 1 to");
    assert_refused(with(0, -3_i64 as u64), "the multiplier -3 ");
    assert_refused(with(1, 0), "column 3 has 0 rows");
    assert_refused(with(1, hash.constants()[1][3] + 1), "in a table of");
    assert_refused(with(2, u64::MAX), "from row -1 on");
    assert_refused(NgramHash::computed(model, 0, vec![0; 15].into()), "15 tokens in the token map");
    assert_refused(NgramHash::computed(model, 0, vec![12; 16].into()), "the class 12, of only 12");
}

#[test]
fn impossible_configs_are_refused_by_name() {
    for (name, key, value, words) in [
        (PLE, "ple_layer_ids", json!([0]), "must be integers from 1 to 1"),
        (PLE, "ple_layer_ids", json!([1, 1]), "lists 1 twice"),
        (PLE, "ple_embed_dim", json!(30), "must be 4 rows"),
        (PLE, "ngram_size", json!(1), "must be an integer from 2"),
        (PLE, "ngram_vocab_size_base", json!(1_u64 << 60), "must be an integer from 2"),
        (PLE, "eos_token_id", json!(null), "is missing"),
        (ENGRAM, "engram_layer_ids", json!([1]), "must be integers from 0 to 0"),
        (ENGRAM, "engram_num_embeddings", json!([7]), "must be [168]"),
        (ENGRAM, "engram_compressed_vocab_size", json!(17), "must be an integer from 1 to 16"),
    ] {
        let config = config(name, json!({ key: value }));
        assert_refused(Model::from_config(&config), &format!("`{key}` {words}"));
    }
}

#[test]
fn every_fp8_code_decodes_to_its_definition() {
    for (code, scale) in (0..=255_u8).flat_map(|code| [0, 120, 246, 247].map(|s| (code, s))) {
        let (row, mut values) = ([vec![code; 32], vec![scale]].concat(), [0.0; 32]);
        let is_finite = code & 0x7F != 0x7F && scale <= 246;
        assert_eq!(TableFormat::Fp8.is_finite(&row), is_finite);
        let (exponent, fraction) = (i32::from(code >> 3 & 15), f64::from(code & 7) / 8.0);
        let size = match exponent {
            0 => fraction / 64.0,
            _ => 2f64.powi(exponent - 7) * (1.0 + fraction),
        };
        let exact = if code < 128 { size } else { -size } * 2f64.powi(i32::from(scale) - 127);
        TableFormat::Fp8.decode(&row, &mut values);
        assert!(!is_finite || values.iter().all(|&v| f64::from(v) == exact), "{code} {scale}");
    }
}

#[test]
fn random_tables_have_rows_of_unit_size_in_every_format_and_width() {
    use TableFormat::{Bf16, F32, Fp8, Q8};
    for (format, width, page) in [(Q8, 33, 1), (Fp8, 96, 1), (Bf16, 7, 1), (F32, 1024, 2)] {
        let changes = json!({ "ple_embed_dim": 4 * width, "ngram_vocab_size_base": 5 });
        let (_dir, container) =
            write(predict(&config(PLE, changes)).with_table_formats(|_| format), 1);
        let (table, entry) = (&container.tables()[0], &container.manifest().tables()[0]);
        assert_eq!((entry.format, entry.page_bytes()), (format, page * PAGE));
        let values = Vec::from_iter((0..entry.rows).flat_map(|row| read_row(table, row).unwrap()));
        let power = values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32;
        assert!((0.5..2.0).contains(&power), "{format:?}: {power}");
    }
}

/// Other systems may fill the holes of a file.
#[cfg(unix)]
#[test]
fn rows_and_offsets_pass_32_bits() {
    let changes = json!({ "ngram_vocab_size_base": 1 << 30, "heads_per_ngram": 4 });
    let (dir, text) = (TempDir::new().unwrap(), [3, 9, 4, 15]);
    let container = synth::write_sparse(&dir, predict(&config(PLE, changes)), 1, &[&text]).unwrap();
    let table = &container.tables()[0];
    let rows = Vec::from_iter(table.hash().rows(text.into_iter().rev()));
    assert!(rows[4] > 1 << 32 && rows.iter().all(|&row| read_row(table, row).is_ok()));
    assert_refused(read_row(table, rows[7] - (1 << 32)), "does not match its checksum");

    // A page's checksum covers all 64 bits of its number.
    let (entry, mut page) = (table.entry(), vec![0; PAGE]);
    File::open(table.path()).unwrap().read_exact(&mut page).unwrap();
    table.check_page(&page, 0).unwrap();
    assert_refused(table.check_page(&page, 1 << 32), "at byte 17592186044416 does not match");
    assert_eq!(fs::metadata(table.path()).unwrap().len(), entry.bytes());
}

#[test]
fn a_page_that_is_changed_moved_or_foreign_is_never_used() {
    let [(_ours, container), (_theirs, other)] =
        [1, 2].map(|seed| write(predict(&config(PLE, json!({}))), seed));
    let table = &container.tables()[0];
    let [bytes, foreign] = [table, &other.tables()[0]].map(|t| fs::read(t.path()).unwrap());
    table.row(&bytes[..PAGE], 0).unwrap();
    for at in (0..PAGE).step_by(63) {
        let mut page = bytes[..PAGE].to_vec();
        page[at] ^= 1 << (at % 8);
        assert_refused(table.row(&page, 0), "ngrams-L0.bin: the page at byte 0 does not match");
    }
    for page in [&bytes[PAGE..2 * PAGE], &foreign[..PAGE], &[0; PAGE]] {
        assert_refused(table.row(page, 0), "does not match its checksum");
    }
}

#[test]
fn a_file_that_is_cut_swapped_or_changed_at_its_end_does_not_open() {
    let two = json!({
        "num_hidden_layers": 2, "compress_ratios": [0, 0], "engram_layer_ids": [0, 1],
        "engram_num_embeddings": null,
    });
    let manifest = predict(&config(ENGRAM, two));
    let [(dir, container), (other, _)] = [1, 2].map(|seed| write(manifest.clone(), seed));
    let (path, go_on) = (dir.path().join(FILE), || ControlFlow::Continue(()));
    let sound = fs::read(&path).unwrap();
    let mut flipped = sound.clone();
    flipped[sound.len() - PAGE + 130] ^= 1;
    let second = fs::read(dir.path().join("ngrams-L1.bin")).unwrap();
    for (bytes, words) in [
        (&sound[..sound.len() - 1], "rows take"),
        (&flipped, "the trailer does not match its checksum"),
        (&second[second.len() - sound.len()..], "is not the FP8 table of layer 0"),
        (&fs::read(other.path().join(FILE)).unwrap(), "from another container"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_refused(Container::open(&dir), words);
        assert_refused(Container::seal(&dir), words);
        assert_eq!(container.manifest().damaged_files(&dir, go_on).unwrap(), [&*path]);
    }

    // The table alone is enough to make it another model.
    let mut changed = container.manifest().clone();
    changed.record_checksums(&dir, go_on).unwrap();
    let [before, after] =
        [container.manifest(), &changed].map(|m| m.weight_checksums(&dir, go_on).unwrap());
    assert_ne!(before, after);
    fs::remove_file(&path).unwrap();
    assert_refused(Container::open(&dir), FILE);
}

#[test]
fn a_manifest_must_list_exactly_the_models_tables() {
    let sound = read_json(&sample(PLE).join("manifest.json")).unwrap();
    for (path, value, words) in [
        ("format_version", json!(2), "must be at least 3"),
        ("tables", json!(null), "`tables` is missing"),
        ("tables/0", json!(null), "`tables.0` is missing"),
        ("tables/7", json!({}), "`tables.7` is not a layer with an n-gram table"),
        ("tables/0/file", json!("../x"), "must be a bare file name"),
        ("tables/0/fmt", json!("Q4"), "does not support"),
        ("tables/0/fmt", json!("FP8"), "cannot hold rows of 16"),
        ("tables/0/fmt", json!("F32"), "`tables.0.bytes` is"),
        ("tables/0/rows", json!(1), "`tables.0.rows` is 1"),
    ] {
        let mut json = sound.clone();
        set(&mut json, path, value);
        assert_refused(Manifest::from_json(&json), words);
    }
    let (dir, mut json) = (TempDir::new().unwrap(), sound);
    json["tables"]["0"]["crc32"] = 1.into();
    fs::write(dir.path().join("manifest.json"), json.to_string()).unwrap();
    assert_refused(Manifest::load(&dir), "does not match its own checksum");
}
