//! N-gram tables, as a running model reads them from disk.

use std::fs::{self, File};
use std::ops::ControlFlow;

use serde_json::json;
use tempfile::TempDir;
use waste_model::format::{self, Container, Manifest, Settings, Table, synth};
use waste_model::{Error, Model, Observer, Options, Plan, Progress, Segment};

use super::ids;
use crate::support::record;

/// Three layers, of which the first and the last have a table with 8 columns of about this size.
fn manifest(column_rows: u64) -> Manifest {
    let text = json!({
        "model_type": "qwen4_exp_text", "num_hidden_layers": 3, "hidden_size": 32,
        "layer_types": ["linear_attention", "linear_attention", "linear_attention"],
        "vocab_size": 256, "eos_token_id": 1, "num_attention_heads": 1, "hc_lowrank": 8,
        "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32, "linear_num_key_heads": 1,
        "linear_num_value_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
        "ple_layer_ids": [1, 3], "heads_per_ngram": 4, "ngram_vocab_size_base": column_rows,
    });
    let config = json!({ "model_type": "qwen4_exp", "text_config": text });
    Manifest::predict(&format::Model::from_config(&config).unwrap(), &Settings::default()).unwrap()
}

fn container() -> (TempDir, Container) {
    let (dir, go_on) = (TempDir::new().unwrap(), |_, _| ControlFlow::Continue(()));
    let container = synth::write_manifest(&dir, manifest(5000), 1, go_on).unwrap();
    (dir, container)
}

fn options() -> Options {
    Options::default().context(128).threads(2)
}

/// The rows that the last token of `text` reads.
fn last_rows(table: &Table, text: &[u32]) -> Vec<u64> {
    table.hash().rows(text.iter().rev().copied()).collect()
}

/// Checks that `error` names the file of `table` and one of `rows`, and gives this `cause`.
fn assert_names(error: Error, table: &Table, rows: &[u64], cause: &str) {
    let (message, path) = (error.to_string(), table.path().display());
    let is_named = |row| message.starts_with(&format!("{path}: row {row}: "));
    assert!(rows.iter().any(is_named) && message.contains(cause), "{message}");
}

#[test]
fn the_cache_of_rows_and_the_way_of_reading_change_no_bit() {
    let ((dir, _), text) = (container(), ids(128));
    let floor = Plan::for_container(&dir, &options()).unwrap().floor_bytes;
    let ample = options().budget(1 << 30);
    let [small, large, buffered] = [options().budget(floor), ample.clone(), ample.direct_io(false)]
        .map(|options| {
            let model = Model::open(&dir, &options).unwrap();
            let run = || record(&model, &mut model.session().unwrap(), &text).logits;
            let (first, before) = (run(), model.stats());
            assert!(run() == first);
            (first, model.stats().since(&before).row_misses)
        });
    assert!(small.0 == large.0 && small.0 == buffered.0);
    assert!(small.1 > 0 && large.1 == 0, "{} and {} rows were read again", small.1, large.1);
}

#[test]
fn a_damaged_or_cut_table_fails_the_pass_and_loses_nothing() {
    let ((dir, container), text) = (container(), ids(4));
    let sound = Model::open(&dir, &options()).unwrap();
    let mut expected = sound.session().unwrap();
    for part in [&text[..3], &text[3..]] {
        sound.eval(&mut expected, part, &mut ()).unwrap();
    }

    let table = &container.tables()[1];
    let (entry, rows) = (table.entry(), last_rows(table, &text));
    let model = Model::open(&dir, &options()).unwrap();
    let mut session = model.session().unwrap();
    let before = model.eval(&mut session, &text[..3], &mut ()).unwrap().to_vec();
    let bytes = fs::read(table.path()).unwrap();
    let page = entry.page_offset(entry.page_of(rows[7])) as usize;
    let mut flipped = bytes.clone();
    flipped[page + entry.place_in_page(rows[7]).start] ^= 1;
    for (damaged, cause) in [(&flipped[..], "does not match its checksum"), (&bytes[..page], "cut")]
    {
        fs::write(table.path(), damaged).unwrap();
        let error = model.eval(&mut session, &text[3..], &mut ()).unwrap_err();
        assert_names(error, table, &rows[7..], cause);
        assert_eq!((session.tokens(), session.logits()), (&text[..3], Some(&before[..])));
    }
    fs::write(table.path(), bytes).unwrap();
    assert_eq!(model.eval(&mut session, &text[3..], &mut ()).ok(), expected.logits());
}

#[test]
fn a_model_whose_table_is_short_or_missing_does_not_open() {
    let (dir, container) = container();
    let path = container.tables()[0].path();
    let assert_refused = || {
        let message = Model::open(&dir, &options()).unwrap_err().to_string();
        assert!(message.contains(&*path.to_string_lossy()), "{message}");
    };
    File::options().write(true).open(path).unwrap().set_len(8192).unwrap();
    assert_refused();
    fs::remove_file(path).unwrap();
    assert_refused();
}

/// Lets one more layer run, and stops the pass.
struct OneLayer(bool);

impl Observer for OneLayer {
    fn progress(&mut self, _: Progress) -> ControlFlow<()> {
        match std::mem::replace(&mut self.0, true) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }
}

#[test]
fn a_paused_pass_gets_its_own_rows_although_others_ran_meanwhile() {
    let ((dir, _), text) = (container(), ids(20));
    let model = Model::open(&dir, &options()).unwrap();
    let [mut paused, mut other, mut whole] = [(); 3].map(|()| model.session().unwrap());
    for layer in 0..3 {
        let segment = Segment::new(&mut paused, &text).pausable(true);
        assert_eq!(model.forward(&mut [segment], &mut OneLayer(false)).is_ok(), layer == 2);
        model.eval(&mut other, &[9, layer], &mut ()).unwrap();
    }
    assert_eq!(model.eval(&mut whole, &text, &mut ()).ok(), paused.logits());
}

/// Only the pages that the text needs exist, and any other fails its checksum. Windows would fill
/// the holes, which take 50 GB.
#[cfg(unix)]
#[test]
fn rows_are_found_past_32_bits() {
    let (dir, text) = (TempDir::new().unwrap(), ids(5));
    let container = synth::write_sparse(&dir, manifest(600_000_000), 1, &[&text[..4]]).unwrap();
    let table = &container.tables()[0];
    assert!((1..=4).any(|end| last_rows(table, &text[..end])[7] > 1 << 32));

    let model = Model::open(&dir, &options()).unwrap();
    let mut session = model.session().unwrap();
    model.eval(&mut session, &text[..4], &mut ()).unwrap();
    assert_eq!(model.stats().row_misses, 4 * 2 * 8);
    let error = model.eval(&mut session, &text[4..], &mut ()).unwrap_err();
    let Error::TableRow { path, .. } = &error else { panic!("{error}") };
    let table = container.tables().iter().find(|table| table.path() == path).unwrap();
    assert_names(error, table, &last_rows(table, &text), "does not match its checksum");
}
