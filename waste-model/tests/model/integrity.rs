//! Damage to any file that decides a result gives an error, and never another result.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::Value;
use tempfile::TempDir;
use waste_model::format::synth::{self, Shape};
use waste_model::format::{Container, ExpertFormat, Manifest, Part, read_json};
use waste_model::tokenizer::Mode;
use waste_model::{Conversation, Error, Logits, Model, Options, Plan, Prefixes};

fn container(shape: Shape, seed: u64) -> (TempDir, Manifest) {
    let dir = TempDir::new().unwrap();
    let container = synth::write(&dir, &shape.config(), &shape.settings(), seed).unwrap();
    (dir, container.manifest().clone())
}

/// Options under which the cache is too small to keep experts, and the trunk is streamed.
fn streaming(dir: &TempDir) -> Options {
    let options = Options::default().context(64).threads(1).stream_trunk(true);
    let floor = Plan::for_container(dir, &options).unwrap().streaming_floor_bytes;
    options.budget(floor)
}

/// The ids of a text with ordinary and control tokens, and the logits after it.
fn output(model: &Model) -> Result<(Vec<u32>, Vec<f32>), Error> {
    let ids = model.tokenizer()?.encode("<|open|>Sphinx of 9<|sep|>", Mode::Markup)?;
    let logits = model.eval(&mut model.session()?, &ids, &mut ())?.to_vec();
    Ok((ids, logits))
}

/// Writes over a file without truncating it, as `dd conv=notrunc` and `rsync --inplace` do.
fn overwrite(path: &Path, bytes: &[u8]) {
    let mut file = OpenOptions::new().write(true).open(path).unwrap();
    let before = file.metadata().unwrap().modified().unwrap();
    file.write_all(bytes).unwrap();
    // A test is quicker than the clock of some file systems.
    file.set_modified(before + Duration::from_secs(2)).unwrap();
}

fn edit_manifest(dir: &TempDir, edit: impl FnOnce(&mut Value)) {
    let path = dir.path().join("manifest.json");
    let mut json = read_json(&path).unwrap();
    edit(&mut json);
    fs::write(path, json.to_string()).unwrap();
}

/// Makes the manifest like one of the C engine's, which has no checksums.
fn drop_checksums(dir: &TempDir) {
    edit_manifest(dir, |json| {
        *json = serde_json::from_str(&json.to_string().replace("crc32", "unknown")).unwrap();
        json["checksums"] = Value::Null;
    });
}

#[test]
fn none_of_500_flipped_bits_changes_the_output_without_an_error() {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for shape in [Shape::Tiny, Shape::TinyGranite] {
        let (dir, manifest) = container(shape, 1);
        let run = || output(&Model::open(&dir, &Options::default().context(64).threads(1))?);
        let (expected, mut errors) = (run().unwrap(), 0);
        for flip in 0..250 {
            let bank = &manifest.banks()[flip % manifest.banks().len()].file;
            let small = ["codebooks.bin", "tokenizer.model", "specials.json"][flip % 3];
            let name = ["manifest.json", "trunk.bin", bank, "manifest.json", small][flip % 5];
            let path = dir.path().join(name);
            let sound = fs::read(&path).unwrap();
            let (mut bytes, bit) = (sound.clone(), random.next_u64() as usize % (8 * sound.len()));
            bytes[bit / 8] ^= 1 << (bit % 8);
            fs::write(&path, bytes).unwrap();
            match run() {
                Ok(output) => assert!(output == expected, "bit {bit} of {name} in {shape:?}"),
                Err(_) => errors += 1,
            }
            fs::write(&path, sound).unwrap();
        }
        assert!(errors > 125, "only {errors} flips reached anything that is used");
    }
}

#[test]
fn every_row_of_an_embedding_table_on_disk_is_checked_in_old_containers_too() {
    let (dir, manifest) = container(Shape::Tiny, 1);
    let (table, path) = (manifest.entry(&manifest.model().embedding), dir.path().join("trunk.bin"));
    let mut bytes = fs::read(&path).unwrap();
    // Row 1 is not among those that are sampled when the container opens.
    bytes[table.values.start as usize + table.row_bytes] ^= 1;
    fs::write(&path, bytes).unwrap();
    let model = Model::open(&dir, &Options::default()).unwrap();
    let error = model.eval(&mut model.session().unwrap(), &[1], &mut ()).unwrap_err();
    assert!(error.to_string().contains(&table.name), "{error}");

    edit_manifest(&dir, |json| {
        let checksums = json["checksums"].as_object_mut().unwrap();
        checksums.retain(|key, _| key != "manifest" && key != "embedding_blocks");
    });
    let error = Model::open(&dir, &Options::default()).unwrap_err();
    assert!(error.to_string().contains(&table.name), "{error}");
    assert!(Container::seal(&dir).is_err());
}

#[test]
fn sound_records_of_another_conversion_in_the_middle_of_a_bank_are_refused() {
    let ((dir, manifest), (other, _)) = (container(Shape::Tiny, 1), container(Shape::Tiny, 2));
    let (name, size) = (&manifest.banks()[0].file, manifest.record_layout().record_bytes());
    let [mut ours, theirs] = [&dir, &other].map(|dir| fs::read(dir.path().join(name)).unwrap());
    let middle = size..ours.len() - size;
    ours[middle.clone()].copy_from_slice(&theirs[middle]);
    fs::write(dir.path().join(name), ours).unwrap();
    let failure = |options| output(&Model::open(&dir, &options).unwrap()).unwrap_err().to_string();
    assert!(failure(Options::default()).contains("another conversion"));

    // Containers that list no checksums of records show it when every read is checked.
    edit_manifest(&dir, |json| {
        json["checksums"]
            .as_object_mut()
            .unwrap()
            .retain(|key, _| key != "manifest" && key != "records");
    });
    assert!(failure(Options::default().verify(true)).contains("another conversion"));
    assert!(Container::seal(&dir).is_err());
}

#[test]
fn an_edited_manifest_opens_once_it_is_sealed_and_sealing_hides_no_damage() {
    let (dir, manifest) = container(Shape::Tiny, 1);
    edit_manifest(&dir, |json| json["note"] = "Keys that readers ignore are free.".into());
    let before = output(&Model::open(&dir, &Options::default()).unwrap()).unwrap();
    edit_manifest(&dir, |json| json["config"]["rms_norm_eps"] = 0.01.into());
    let message = Model::open(&dir, &Options::default()).unwrap_err().to_string();
    assert!(message.contains("manifest.json") && message.contains("waste seal"), "{message}");
    assert!(Container::seal(&dir).unwrap().manifest().extra("note").is_some());
    assert!(output(&Model::open(&dir, &Options::default()).unwrap()).unwrap() != before);

    let (norm, path) = (manifest.entry(&manifest.model().final_norm), dir.path().join("trunk.bin"));
    let mut bytes = fs::read(&path).unwrap();
    bytes[norm.values.start as usize] ^= 1;
    fs::write(&path, bytes).unwrap();
    Container::seal(&dir).unwrap();
    assert!(Model::open(&dir, &Options::default()).unwrap_err().to_string().contains(&norm.name));
}

#[test]
fn a_file_that_is_overwritten_while_open_is_noticed_until_it_is_restored() {
    let ((dir, manifest), (other, _)) = (container(Shape::Tiny, 1), container(Shape::Tiny, 2));
    let layout = manifest.record_layout();
    for options in [streaming(&dir), streaming(&dir).skip_checks(true)] {
        let model = Model::open(&dir, &options).unwrap();
        let expected = output(&model).unwrap();
        let bank = &manifest.banks()[0].file;
        let mut flipped = fs::read(dir.path().join(bank)).unwrap();
        for record in flipped.chunks_mut(layout.record_bytes()) {
            record[layout.values(Part::Up).start] ^= 1;
        }
        let foreign = fs::read(other.path().join(bank)).unwrap();
        for bytes in [flipped, foreign] {
            let path = dir.path().join(bank);
            let sound = fs::read(&path).unwrap();
            overwrite(&path, &bytes);
            let message = output(&model).unwrap_err().to_string();
            assert!(message.contains(bank), "{message}");
            overwrite(&path, &sound);
            assert!(output(&model).unwrap() == expected);
        }
    }
}

#[test]
fn an_overwritten_trunk_is_noticed_in_its_streamed_part_and_its_embedding_table() {
    let (dir, manifest) = container(Shape::Tiny, 1);
    let (model, path) = (manifest.model(), dir.path().join("trunk.bin"));
    let last_layer = model.layers.last().unwrap().tensors().into_iter();
    let largest = last_layer.max_by_key(|tensor| manifest.entry(tensor).bytes()).unwrap();
    let opened = Model::open(&dir, &streaming(&dir)).unwrap();
    let (expected, sound) = (output(&opened).unwrap(), fs::read(&path).unwrap());
    for entry in [largest, &model.embedding].map(|tensor| manifest.entry(tensor)) {
        let mut bytes = sound.clone();
        bytes[entry.values.start as usize + usize::from(b'S') % entry.rows * entry.row_bytes] ^= 1;
        overwrite(&path, &bytes);
        let message = output(&opened).unwrap_err().to_string();
        assert!(message.contains(&entry.name), "{message}");
        overwrite(&path, &sound);
        assert!(output(&opened).unwrap() == expected);
    }
}

#[test]
fn without_checksums_any_write_to_an_open_file_is_an_error() {
    let (dir, manifest) = container(Shape::Tiny, 1);
    drop_checksums(&dir);
    for name in ["trunk.bin", &manifest.banks()[0].file] {
        let (model, path) = (Model::open(&dir, &streaming(&dir)).unwrap(), dir.path().join(name));
        output(&model).unwrap();
        let file = OpenOptions::new().write(true).open(path).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let message = output(&model).unwrap_err().to_string();
        assert!(message.contains(name) && message.contains("overwritten"), "{message}");
    }
}

#[test]
fn nothing_is_stored_once_unchecked_weights_have_turned_out_damaged() {
    let (dir, shape) = (TempDir::new().unwrap(), Shape::Tiny);
    let settings = shape.settings().with_experts(ExpertFormat::Bf16);
    let manifest = synth::write(&dir, &shape.config(), &settings, 1).unwrap().manifest().clone();
    let model = Model::open(&dir, &streaming(&dir).skip_checks(true)).unwrap();
    let (mut prefixes, mut session) = (Prefixes::new(&model), model.session().unwrap());
    prefixes.set_memory(1 << 24);
    let mut key = prefixes.key();
    key.extend(&[1, 2, 3]);
    model.eval(&mut session, key.tokens(), &mut ()).unwrap();

    let bank: PathBuf = dir.path().join(&manifest.banks()[0].file);
    overwrite(&bank, &vec![0; manifest.banks()[0].bytes as usize]);
    output(&model).unwrap_err();
    assert!(!prefixes.save(&mut session, &key, Logits::Last) && prefixes.memory_bytes() == 0);
    let path = dir.path().join("session");
    let error = model.save_session(&session, &[], &path, &mut ()).unwrap_err();
    assert!(error.to_string().contains("damaged weights") && !path.exists(), "{error}");
}

#[test]
fn a_chat_format_may_be_edited_but_its_loss_is_an_error() {
    let (dir, _) = container(Shape::Tiny, 1);
    let path = dir.path().join("chat.json");
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("user<", "human<")).unwrap();
    Conversation::new(&Model::open(&dir, &Options::default()).unwrap()).unwrap();

    fs::remove_file(&path).unwrap();
    let model = Model::open(&dir, &Options::default()).unwrap();
    let message = Conversation::new(&model).unwrap_err().to_string();
    assert!(message.contains("chat.json: missing"), "{message}");
    Conversation::raw(&model).unwrap();
}
