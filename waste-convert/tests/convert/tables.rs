//! Conversions of n-gram tables.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::LazyLock;

use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;
use waste_convert::{
    Error, Options, Progress, Reclaim, Source, Stage, Verdict, convert, estimate, verify,
};
use waste_format::{Container, Model, PAGE, Table, TableFormat, TableSealer, read_json};

use crate::calibrate::{calibrated, with_tokenizer};
use crate::hub::{fetch, through};
use crate::mock::{Behaviour, Hub};
use crate::release::Release;
use crate::resume::run_until;
use crate::support::{options, run, table_rows};
use crate::{assert_refused, copy, native, snapshot};

const FILE: &str = "ngrams-L1.bin";
const PLE: &str = "model.layers.1.ple.ple_embedding";
const ENGRAM: &str = "layers.0.engram.embed";
/// A float would round each of them.
const MULTIPLIERS: [i64; 3] = [(1 << 54) + 1, 16_942_886_943_366_549, (1 << 53) + 7];

fn sample_config(name: &str) -> Value {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../waste-format/tests/samples");
    read_json(&samples.join(name).join("manifest.json")).unwrap()["config"].take()
}

fn set_integers(release: &mut Release, name: &str, values: &[i64]) {
    let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    release.tensors.insert(format!("{PLE}.{name}"), (Dtype::I64, vec![values.len()], bytes));
}

fn part(number: usize) -> String {
    format!("{PLE}.ngram_embedding.shard_{number}.weight")
}

/// A Qwen of two layers, and the values of the table in its second: 1,920 rows in 12 parts.
fn ple(dtype: Dtype, width: usize) -> (Release, Vec<f32>) {
    let mut config = sample_config("v3-q8");
    config["num_hidden_layers"] = 2.into();
    config["layer_types"] = ["linear_attention"; 2].into();
    config["ple_layer_ids"] = [2].into();
    config["ple_embed_dim"] = (4 * width).into();
    config["ngram_vocab_size_base"] = 450.into();
    config["make_ngram_vocab_size_divisible_by"] = 128.into();
    config["split_ngram_parts"] = 12.into();
    config["vocab_size"] = 270.into();
    let mut release = Release::new(config, Dtype::BF16, Dtype::BF16);
    (0..12).for_each(|number| release.add(&part(number), &[160, width], dtype));
    set_integers(&mut release, "layer_multipliers", &MULTIPLIERS);
    set_integers(&mut release, "ngram_heads_vocab_sizes", &[457, 461, 463, 467]);
    set_integers(&mut release, "ngram_heads_offsets", &[0, 457, 918, 1381]);
    let values = (0..12).flat_map(|number| release.values[&part(number)].clone()).collect();
    (release, values)
}

fn plain_ple() -> Release {
    static RELEASE: LazyLock<Release> = LazyLock::new(|| ple(Dtype::BF16, 16).0);
    RELEASE.clone()
}

/// A DeepSeek whose table has 168 rows of 64 in FP8, and whose three tokens are of two classes.
fn engram() -> Release {
    let mut config = sample_config("v3-fp8");
    config["engram_head_dim"] = 64.into();
    config["engram_compressed_vocab_size"] = 2.into();
    let mut release = Release::new(config, Dtype::BF16, Dtype::BF16);
    let values = (0..168 * 64).map(|i| (i % 251 % 127 + i % 2 * 128) as u8).collect();
    let scales = (0..168 * 2).map(|i| (115 + i % 11) as u8).collect();
    release.tensors.insert(format!("{ENGRAM}.weight"), (Dtype::F8_E4M3, vec![168, 64], values));
    release.tensors.insert(format!("{ENGRAM}.scale"), (Dtype::F8_E8M0, vec![168, 2], scales));
    release
}

/// The Qwen with its table in FP8 under one scale, and the table's values.
fn fp8_ple() -> (Release, Vec<f32>) {
    let (mut release, codes) = (plain_ple(), [(0x38, 1.0), (0xC4, -3.0), (0x7E, 448.0), (0, 0.0)]);
    release.config["quantization_config"] = json!({
        "quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["model"],
        "modules_to_convert": ["ple.ple_embedding.ngram_embedding"],
    });
    let code = |index: usize| codes[index * index / 7 % 4];
    for number in 0..12 {
        let bytes = (0..160 * 16).map(|i| code(number * 160 * 16 + i).0).collect();
        release.tensors.insert(part(number), (Dtype::F8_E4M3, vec![160, 16], bytes));
    }
    let quarter = (Dtype::BF16, vec![1], vec![0x80, 0x3E]);
    release.tensors.insert(format!("{PLE}.ngram_embedding.weight_scale"), quarter);
    (release, (0..1920 * 16).map(|i| code(i).1 / 4.0).collect())
}

/// The DeepSeek with its table in MXFP4, and the table's values.
fn mxfp4_engram() -> (Release, Vec<f32>) {
    let mut release = engram();
    release.config["quantization_config"] =
        json!({ "quant_method": "fp8", "engram_embed_quant": "mxfp4" });
    let codes = (0..168 * 32).map(|i| [0xA1, 0x07, 0x4D][i % 3]).collect();
    release.tensors.insert(format!("{ENGRAM}.weight"), (Dtype::I8, vec![168, 32], codes));
    let values = [0.5, -1.0, 6.0, 0.0, -3.0, 2.0];
    let value = |i: usize| values[i % 6] * 2_f32.powi((i / 32 % 11) as i32 - 12);
    (release, (0..168 * 64).map(value).collect())
}

fn with_tokens(release: &Release, [first, second, third]: [&str; 3]) -> TempDir {
    let (source, vocab) = (release.write(2), json!({ first: 0, second: 1, third: 2 }));
    let tokenizer =
        json!({"pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": vocab, "merges": []}});
    fs::write(source.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    source
}

fn lossless() -> Options {
    options(|options| options.lossless = true)
}

fn converted(source: &TempDir, options: &Options) -> (TempDir, Container) {
    let out = TempDir::new().unwrap();
    let container = run(source, &out, options).unwrap();
    (out, container)
}

fn verdict(dir: &TempDir, source: Option<&TempDir>) -> Verdict {
    verify(dir, source.map(TempDir::path), |_, _| ControlFlow::Continue(())).unwrap()
}

fn is_in_table(progress: &Progress) -> bool {
    matches!(progress.stage, Stage::Table { layer: 1, layers: 2 })
}

#[test]
fn parts_are_joined_in_numeric_order_exactly_or_within_half_a_step() {
    for (dtype, exact) in [(Dtype::BF16, TableFormat::Bf16), (Dtype::F16, TableFormat::F32)] {
        let (release, values) = ple(dtype, 16);
        let source = release.write(3);
        let (_out, container) = converted(&source, &lossless());
        let table = &container.tables()[0];
        assert!(table.entry().format == exact && table_rows(table) == values);
        assert_eq!(table.hash().constants()[0], MULTIPLIERS.map(|value| value as u64));

        let (_out, container) = converted(&source, &native());
        assert_eq!(container.tables()[0].entry().format, TableFormat::Q8);
        for (stored, exact) in table_rows(&container.tables()[0]).chunks(16).zip(values.chunks(16))
        {
            let step = exact.iter().fold(0.0, |peak: f32, value| peak.max(value.abs())) / 127.0;
            assert!(stored.iter().zip(exact).all(|(a, b)| (a - b).abs() <= 0.505 * step));
        }
    }
}

#[test]
fn a_table_in_one_tensor_may_have_rows_of_any_finite_size() {
    let mut release = plain_ple();
    release.tensors.retain(|name, _| !name.contains("shard_"));
    let sizes = [0.0, 1e-44, -1e-30, 1.0, -3e38];
    let values = Vec::from_iter((0..1920 * 16).map(|i| sizes[i / 16 % 5]));
    let bytes = values.iter().copied().flat_map(f32::to_le_bytes).collect();
    let name = format!("{PLE}.ngram_embedding.weight");
    release.tensors.insert(name, (Dtype::F32, vec![1920, 16], bytes));
    let (_out, container) = converted(&release.write(1), &native());
    let stored = table_rows(&container.tables()[0]);
    assert!(stored.iter().zip(values).all(|(a, b)| (a - b).abs() <= b.abs() / 200.0 + 1e-38));
}

#[test]
fn a_table_in_a_narrower_release_is_decoded_and_predicted() {
    let ((qwen, qwen_values), (deepseek, deepseek_values)) = (fp8_ple(), mxfp4_engram());
    let sources = [qwen.write(3), with_tokens(&deepseek, ["a", "b", "A"])];
    for (source, values) in sources.iter().zip([qwen_values, deepseek_values]) {
        for (options, format) in [(lossless(), TableFormat::F32), (native(), TableFormat::Q8)] {
            let (out, container) = converted(source, &options);
            let (table, sound) = (&container.tables()[0], verdict(&out, Some(source)));
            assert!(format == TableFormat::Q8 || table_rows(table) == values);
            assert!(sound.damage.is_empty() && sound.comparison.unwrap().tables.worst < 0.01);
            let predicted = estimate(&Source::resolve(source).unwrap(), &options).unwrap().manifest;
            assert_eq!([predicted.tables()[0].format, table.entry().format], [format; 2]);
        }
    }
    let download = |release: &Release| Model::from_config(&release.config).unwrap().source_bytes();
    for (mut release, saved) in [(qwen, 1920 * 16 - 4), (deepseek, 168 * 32)] {
        let narrow = download(&release);
        let keys = release.config["quantization_config"].as_object_mut().unwrap();
        keys.retain(|key, _| !matches!(key.as_str(), "modules_to_convert" | "engram_embed_quant"));
        assert_eq!(download(&release) - narrow, saved);
    }
}

#[test]
fn the_config_predicts_the_container_and_the_download() {
    let (qwen, deepseek) = (plain_ple(), engram());
    let sources = [qwen.write(2), with_tokens(&deepseek, ["a", "b", "A"])];
    for (release, source) in [qwen, deepseek].iter().zip(&sources) {
        for options in [native(), lossless()] {
            let estimate = estimate(&Source::resolve(source).unwrap(), &options).unwrap();
            let mut files = snapshot(converted(source, &options).0.path());
            files.retain(|name, _| name.ends_with(".bin"));
            let written: usize = files.values().map(Vec::len).sum();
            assert_eq!(estimate.manifest.disk_bytes(), written as u64);
            let tensors = release.tensors.values().filter(|(dtype, ..)| *dtype != Dtype::I64);
            let read: usize = tensors.map(|(.., bytes)| bytes.len()).sum();
            assert_eq!(estimate.download_bytes, read as u64);
        }
    }
}

#[test]
fn fp8_rows_keep_their_bytes_and_the_token_map_is_the_tokenizers() {
    let mut release = engram();
    let source = with_tokens(&release, ["a", "b", "ĠA"]);
    let (out, container) = converted(&source, &native());
    let (table, file) =
        (&container.tables()[0], fs::read(out.path().join("ngrams-L0.bin")).unwrap());
    let [values, scales] =
        ["weight", "scale"].map(|end| &release.tensors[&format!("{ENGRAM}.{end}")].2);
    for (row, (values, scales)) in values.chunks(64).zip(scales.chunks(2)).enumerate() {
        assert_eq!(file[row / 62 * PAGE + row % 62 * 66..][..66], [values, scales].concat());
    }
    assert_eq!(table.hash().token_map()[..4], [0, 1, 0, 1]);
    let sound = verdict(&out, Some(&source));
    assert!(sound.damage.is_empty() && sound.comparison.unwrap().tables.worst == 0.0);
    let other = verdict(&out, Some(&with_tokens(&release, ["a", "A", "b"])));
    assert!(other.damage[0].reason.contains("its token map are not the source's"));

    let out = TempDir::new().unwrap();
    let refused = run(with_tokens(&release, ["a", "b", "c"]), &out, &native());
    assert_refused(refused, "3 classes, but `engram_compressed_vocab_size` is 2");
    assert_refused(run(release.write(1), &out, &native()), "tokenizer.json: missing");
    assert!(snapshot(&out).is_empty());
    release.tensors.get_mut(&format!("{ENGRAM}.weight")).unwrap().2[9000] = 0xFF;
    let refused = run(with_tokens(&release, ["a", "b", "A"]), &out, &native());
    assert_refused(refused, "engram.embed.weight holds a weight that is NaN");
}

#[test]
fn a_table_at_odds_with_the_config_is_refused_before_anything_is_written() {
    type Change = fn(&mut Release);
    let cases: [(Change, &str); 6] = [
        (|r| drop(r.tensors.remove(&part(10))), "has no tensor model.layers.1.ple"),
        (|r| r.add(&part(3), &[159, 16], Dtype::BF16), "1919 rows, but the config calls for 1920"),
        (|r| r.add(&part(3), &[320, 8], Dtype::BF16), "has shape [320, 8]"),
        (|r| r.add(&format!("{PLE}.layer_multipliers"), &[3], Dtype::F32), "must be I64"),
        (|r| set_integers(r, "layer_multipliers", &[3, -5, 7]), "the multiplier -5"),
        (|r| set_integers(r, "ngram_heads_offsets", &[0, 1, 2, 1454]), "in a table of 1920"),
    ];
    let out = TempDir::new().unwrap();
    for (change, words) in cases {
        let mut release = plain_ple();
        change(&mut release);
        assert_refused(run(release.write(1), &out, &native()), words);
        assert!(snapshot(&out).is_empty());
    }
}

#[test]
fn a_stopped_or_killed_run_resumes_inside_the_table_and_gives_the_same_bytes() {
    let source = ple(Dtype::BF16, 64).0.write(2);
    let [out, killed, cut] = [(); 3].map(|()| TempDir::new().unwrap());
    let (mut reports, mut options) = (Vec::new(), native());
    let whole = TempDir::new().unwrap();
    let watch = |progress: &Progress| {
        if is_in_table(progress) && reports.last() != Some(&progress.done) {
            reports.push(progress.done);
            if reports.len() == 28 {
                // This is what a kill would leave.
                copy(&whole, &killed);
            }
        }
        ControlFlow::Continue(())
    };
    convert(&Source::resolve(&source).unwrap(), &whole, &options, watch).unwrap();
    // A page has 62 rows of the source's 128 bytes.
    let (page, end) = (62 * 128, *reports.last().unwrap());
    let start = end - 1920 * 128;

    copy(&killed, &cut);
    fs::write(cut.path().join("ngrams-L1.bin.part"), [0; PAGE]).unwrap();
    assert_refused(run(&source, &killed, &lossless()), "unfinished conversion of other");
    for (dir, kept) in [(&killed, 23), (&cut, 0)] {
        let resumed = run_until(&source, dir.path(), &options, |_| false).resumed;
        assert!(resumed == start + kept * page && snapshot(dir) == snapshot(&whole), "{kept}");
    }

    let mut resumed = Vec::new();
    for (pages, threads) in [(5, 1), (17, 3), (30, 2), (99, 4)] {
        options.threads = threads;
        let stop = |now: &Progress| is_in_table(now) && now.done >= start + pages * page;
        resumed.push(run_until(&source, out.path(), &options, stop).resumed.saturating_sub(start));
    }
    assert_eq!(resumed, [0, 4, 16, 29].map(|pages| pages * page));
    assert!(snapshot(&out) == snapshot(&whole));
    assert!(!snapshot(&out).keys().any(|name| name.starts_with("ngrams-L1.bin.")));
}

#[test]
fn a_table_goes_with_its_layer_from_the_hub_or_from_shards_that_are_then_deleted() {
    // The table's rows are in the shards 1 and 2, and its constants in 3.
    let home = |number: usize, name: &str| match name {
        _ if name.contains("shard_") => 1 + number % 2,
        _ if name.starts_with(PLE) => 3,
        _ => 0,
    };
    let source = plain_ple().deal(4, home);
    let (whole, _) = converted(&source, &native());
    let [fetched, partial, first, second, out] = [(); 5].map(|()| TempDir::new().unwrap());
    let hub = Hub::start(source.path(), |number, _| match number % 7 {
        6 => Behaviour::Truncate,
        _ => Behaviour::Serve,
    });
    fetch(fetched.path(), &through(&hub)).unwrap();
    assert!(snapshot(&fetched)[FILE] == snapshot(&whole)[FILE]);

    let mut options = native();
    copy(&source, &partial);
    fs::remove_file(partial.path().join("part-2.safetensors")).unwrap();
    options.layers = Some("0,1".parse().unwrap());
    let Err(Error::Unfinished { layers, .. }) = run(&partial, &first, &options) else { panic!() };
    assert_eq!(layers.to_string(), "1");
    (options.layers, options.skip_trunk) = (Some(layers), true);
    assert_refused(run(&source, &second, &options), "it lacks the trunk and layer 0");
    copy(&second, &first);
    assert!(!snapshot(&first).contains_key("manifest.json"));
    let last = run_until(&source, first.path(), &native(), |_| false);
    assert!(last.resumed == last.total && snapshot(&first) == snapshot(&whole));

    let mut options = native();
    options.reclaim = Reclaim::On;
    let shards = || snapshot(&source).keys().filter(|name| name.starts_with("part-")).count();
    run_until(&source, out.path(), &options, is_in_table);
    assert_eq!(shards(), 4);
    run_until(&source, out.path(), &options, |now| {
        now.stage == Stage::Experts { layer: 1, layers: 2 }
    });
    let mut damaged = snapshot(&whole)[FILE].clone();
    damaged[5 * PAGE] ^= 1;
    fs::write(out.path().join(FILE), damaged).unwrap();
    assert_refused(run(&source, &out, &options), "its shards are kept");
    assert_eq!(shards(), 4);
    fs::remove_file(out.path().join(FILE)).unwrap();
    for _ in 0..2 {
        run(&source, &out, &options).unwrap();
        assert!(shards() == 0 && snapshot(&out) == snapshot(&whole));
    }
}

#[test]
fn calibration_reads_the_rows_of_the_table() {
    let mut release = plain_ple();
    let options = calibrated(Options::default());
    let convert = |release: &Release| {
        let source = with_tokenizer(release.write(1), &release.config);
        snapshot(converted(&source, &options).0.path())
    };
    let before = convert(&release);
    let parts = release.tensors.iter_mut().filter(|(name, _)| name.contains("shard_"));
    parts.for_each(|(_, (.., bytes))| *bytes = [0x20, 0x41].repeat(bytes.len() / 2));
    let after = convert(&release);
    let is_same = |name: &str| before[name] == after[name];
    assert!(is_same("experts-L0.bin") && !is_same("experts-L1.bin"));
}

/// The source and the partial table are sparse files of 142 GB, which other systems may fill.
#[cfg(unix)]
#[test]
fn a_table_resumes_at_a_row_past_32_bits() {
    use std::os::unix::fs::FileExt;

    let mut release = engram();
    release.config["engram_head_dim"] = 32.into();
    release.config["engram_vocab_size"] = (1 << 30).into();
    release.config["engram_num_embeddings"].take();
    let release = Release::new(release.config, Dtype::BF16, Dtype::BF16);
    let (source, out) = (with_tokens(&release, ["a", "b", "A"]), TempDir::new().unwrap());
    let manifest = estimate(&Source::resolve(&source).unwrap(), &native()).unwrap().manifest;
    let (entry, rows) = (&manifest.tables()[0], manifest.tables()[0].rows);
    assert!(rows > 1 << 32);

    let [values, scales] = ["weight", "scale"].map(|end| format!("{ENGRAM}.{end}"));
    let header = json!({
        &values: {"dtype": "F8_E4M3", "shape": [rows, 32], "data_offsets": [0, 32 * rows]},
        &scales: {"dtype": "F8_E8M0", "shape": [rows, 1], "data_offsets": [32 * rows, 33 * rows]},
    });
    let header = header.to_string();
    let (shard, start) =
        (fs::File::create(source.path().join("big")).unwrap(), 8 + header.len() as u64);
    shard.write_all_at(&[&(start - 8).to_le_bytes(), header.as_bytes()].concat(), 0).unwrap();
    // The last row is 32 times 1.5, with a scale of 2.
    shard.write_all_at(&[0x3C; 32], start + 32 * (rows - 1)).unwrap();
    shard.write_all_at(&[128], start + 33 * rows - 1).unwrap();
    let path = source.path().join("model.safetensors.index.json");
    let mut index = read_json(&path).unwrap();
    [values, scales].iter().for_each(|name| index["weight_map"][name] = "big".into());
    fs::write(path, index.to_string()).unwrap();

    let mut options = native();
    options.min_free = 1 << 60;
    assert!(matches!(run(&source, &out, &options), Err(Error::NoSpace { .. })));
    let kept = entry.pages() - 3;
    let partial = fs::File::create(out.path().join("ngrams-L0.bin.part")).unwrap();
    partial.set_len(entry.page_offset(kept)).unwrap();
    let mut record = [kept.to_le_bytes(), [0; 8]].concat();
    record.extend(crc32fast::hash(&record).to_le_bytes());
    fs::write(out.path().join("ngrams-L0.bin.progress"), record).unwrap();

    let container = run(&source, &out, &native()).unwrap();
    let (table, mut page, mut last) = (&container.tables()[0], [0; PAGE], [0.0; 32]);
    let file = fs::File::open(table.path()).unwrap();
    file.read_exact_at(&mut page, entry.page_offset(entry.page_of(rows - 1))).unwrap();
    entry.format.decode(table.row(&page, rows - 1).unwrap(), &mut last);
    assert_eq!(last, [3.0; 32]);
}

#[test]
fn verifying_finds_every_kind_of_damage_and_converting_again_mends_it() {
    let mut release = plain_ple();
    let source = release.write(2);
    let (out, container) = converted(&source, &native());
    let sound = verdict(&out, Some(&source));
    let error = sound.comparison.unwrap().tables;
    assert!(sound.damage.is_empty() && error.matrices == 1 && (0.002..0.01).contains(&error.mean));
    (0..12).for_each(|number| release.add(&part(number), &[160, 16], Dtype::BF16));
    let other = verdict(&out, Some(&release.write(2)));
    assert!(other.damage[0].reason.contains("the n-gram table of layer 1 is not the source's"));

    let (whole, path) = (snapshot(&out), out.path().join(FILE));
    type Change = fn(&mut Vec<u8>, &Table);
    let cases: [(Change, &str); 5] = [
        (|file, _| file[7 * PAGE + 9] ^= 4, "the page at byte 28672 does not match"),
        (|file, _| file[PAGE..3 * PAGE].rotate_left(PAGE), "the page at byte 4096 does not match"),
        (|file, table| reseal(file, table, [0, 0]), "some pages are from another conversion"),
        (|file, table| reseal(file, table, [0xC0, 0x7F]), "a value that is not finite"),
        (|file, _| file.truncate(9 * PAGE), "has 36864 bytes, but its 1920 rows take"),
    ];
    for (change, words) in cases {
        let mut file = whole[FILE].clone();
        change(&mut file, &container.tables()[0]);
        fs::write(&path, file).unwrap();
        let damage = verdict(&out, None).damage;
        assert!(damage.len() == 1 && damage[0].path == path, "{damage:?}");
        assert!(damage[0].reason.contains(words), "{damage:?}");
    }
    let last = run_until(&source, out.path(), &native(), |_| false);
    assert!(last.total - last.resumed == 1920 * 32 && snapshot(&out) == whole);
}

/// Gives a row of the second page another scale, and that page the checksum to match.
fn reseal(file: &mut [u8], table: &Table, scale: [u8; 2]) {
    file[PAGE + 16..][..2].copy_from_slice(&scale);
    TableSealer::default().seal(table.entry(), &mut file[..2 * PAGE]);
}
