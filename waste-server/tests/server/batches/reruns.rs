//! Running a batch again: after damage, after edits, and on files that are not its own.

use std::fs;
use std::ops::ControlFlow;

use serde_json::json;
use sha2::{Digest, Sha256};
use waste_model::format::synth::{self, Shape};
use waste_server::batch::Shard;

use super::{Job, envelope, line};
use crate::support::*;

#[test]
fn a_row_that_is_torn_anywhere_is_dropped() {
    let job = Job::new(line("é") + &line("b"));
    job.run();
    let (whole, expected) = (job.read("out"), job.results());
    let second = whole.find('\n').unwrap() + 1;
    let hole = |range: std::ops::Range<usize>| {
        let mut bytes = whole.clone().into_bytes();
        bytes[range].fill(0);
        bytes
    };
    let cut = |len: usize| whole.as_bytes()[..len].to_vec();
    // A whole row that lacks only its line feed stands, and so does a file that an editor has saved.
    let cases = [
        (cut(3), 0),
        (cut(second + 1), 1),
        (cut(whole.find('é').unwrap() + 1), whole.find('é').unwrap() / second),
        (cut(whole.rfind(r#""ms":"#).unwrap() + 5), 1),
        (cut(whole.len() - 2), 1),
        (cut(second - 1), 1),
        (hole(second..whole.len()), 1),
        (hole(40..80), 1),
        (format!("\u{feff}{}\r\n", whole.replace('\n', "\r\n")).into_bytes(), 2),
    ];
    for (bytes, kept) in cases {
        job.write("out", bytes);
        let status = job.run();
        assert_eq!((status.earlier, status.answered), (kept.min(2) as u64, 2));
        assert!(kept == 2 || job.results() == expected);
    }
}

#[test]
fn mended_and_added_lines_are_answered_without_repeating_the_rest() {
    let empty = envelope("e", TEXT, completion("", 1));
    let job = Job::new(["{\n", &line("a"), &empty, &line("a"), "?\n", &line("b"), "!\n"].concat());
    assert_eq!(job.run().refused, 5);
    let before = job.rows();
    // The first line now takes an id that has been answered, and the fifth is blank.
    let lines = [line("b"), line("a"), line("e"), line("d"), "\n".into(), line("b"), "!\n".into()];
    job.write("in", lines.concat() + &line("f"));
    let status = job.run();
    assert_eq!((status.earlier, status.answered, status.refused), (3, 5, 2));
    assert_eq!(status.reply_tokens, 6);
    let rows = job.rows();
    assert!(rows.keys().eq(&[1, 2, 3, 4, 6, 7, 8]));
    assert!([2, 6, 7].iter().all(|line| rows[line] == before[line]));
    assert_eq!(rows[&1]["error"]["code"], "duplicate_custom_id");
    assert_eq!(fs::read_dir(&job.folder).unwrap().count(), 2);
}

#[test]
fn an_answered_line_that_changes_moves_or_goes_is_noticed() {
    let [a, b, c] = ["a", "b", "c"].map(line);
    let job = Job::new(format!("{a}{b}?\n"));
    job.run();
    let longer = envelope("b", TEXT, completion("b", 3));
    for (input, words) in [
        (format!("{a}{longer}{c}"), "line 2 is not the one"),
        (format!("{b}{a}"), "(2 lines differ)"),
        (format!("\n{a}{b}"), "line 1 is not the one"),
        (format!("{a}\n{c}"), "line 2 is not the one"),
        (a.clone(), "line 2 is not the one"),
    ] {
        job.write("in", input);
        job.is_refused(words);
    }

    // This is what the message advises.
    let out = job.read("out");
    job.write(
        "out",
        String::from_iter(out.split_inclusive('\n').filter(|row| !row.contains("\"line\":2"))),
    );
    job.write("in", a + &longer);
    assert_eq!((job.run().reply_tokens, job.rows().len()), (3, 2));
}

#[test]
fn an_output_that_is_not_this_batch_s_is_left_as_it_is() {
    let mut job = Job::new(line("a"));
    job.run();
    let ours = job.read("out");
    let open = job.open().unwrap();
    job.is_refused("another batch is writing");
    drop(open);
    job.shard = Shard::new(1, 2).unwrap();
    job.is_refused("shard 1/1, and this is shard 1/2");
    job.shard = Shard::default();

    let openai = r#"{"id":"batch_req_1","custom_id":"a","response":null,"error":null}"#;
    let unmarked_utf16: String = ours.chars().flat_map(|c| [c, '\0']).collect();
    for (text, words) in [
        ("notes".into(), "its line 1 is no row"),
        ("\0\0\0\x18ftyp".into(), "its line 1 is no row"),
        (line("a"), "its line 1 is no row"),
        (openai.into(), "its line 1 is no row"),
        (unmarked_utf16, "its line 1 is no row"),
        (ours.clone() + "notes", "its line 2 is no row"),
        (ours.repeat(2), "two rows"),
        (ours.replace(r#""version":1"#, r#""version":2"#), "a later release"),
    ] {
        job.write("out", text);
        job.is_refused(words);
    }

    job.write("out", ours);
    job.write("out.partial", "notes");
    job.is_refused("move the file away");
    fs::remove_file(job.path("out.partial")).unwrap();
    job.model = tempfile::tempdir().unwrap();
    synth::write(job.model.path(), &Shape::Tiny.config(), &Shape::Tiny.settings(), 2).unwrap();
    job.is_refused("another model");
    job.start_afresh();
    fs::hard_link(job.path("in"), job.path("out")).unwrap();
    job.is_refused("this is the input");
}

#[test]
fn a_line_that_the_engine_fails_on_is_left_for_the_next_run() {
    let job = Job::new(line("a") + "?\n" + &line("b"));
    let (batch, bank) = (job.open().unwrap(), job.model.path().join("experts-L2.bin"));
    let sound = fs::read(&bank).unwrap();
    fs::write(&bank, b"").unwrap();
    let status = batch.run(|_| ControlFlow::Continue(())).unwrap();
    assert_eq!((status.failed, status.remaining(), job.rows().len()), (2, 2, 1));
    fs::write(&bank, sound).unwrap();
    assert_eq!((job.run().answered, job.rows().len()), (2, 3));
}

/// The files are written by hand, as `docs/format.md` describes version 1.
#[test]
fn stored_rows_stand_and_replies_go_on_from_their_stored_tokens() {
    let digest = |text: &str| -> String {
        Sha256::digest(text.trim())[..8].iter().map(|byte| format!("{byte:02x}")).collect()
    };
    let drawn = json!({"temperature": 1, "seed": 3, "n": 2});
    let [a, b, c] =
        ["a", "b", "c"].map(|id| envelope(id, TEXT, with(completion(id, 6), drawn.clone())));
    let job = Job::new([&a, &b, &c].map(String::as_str).concat());
    job.run();
    let expected = job.rows();
    let choices = |row: &serde_json::Value| row["response"]["body"]["choices"].clone();
    let stamp = &expected[&1]["waste"];
    let [model, defaults] = ["model", "defaults"].map(|key| stamp[key].as_str().unwrap());
    let row = json!({"custom_id": "a", "line": 1, "error": null, "waste":
        {"version": 1, "model": model, "shard": "1/1", "defaults": defaults, "input": digest(&a)}});
    job.write("out", format!("{row}\n"));

    // One reply has begun and the other has ended. The tokens for line 3 are those of another request.
    let request = digest(&format!("{} {defaults} {model}", digest(&b)));
    let [begun, ended] = [0, 1].map(|index| choices(&expected[&2])[index]["text"].clone());
    let tokens = [&begun.as_str().unwrap().as_bytes()[..2], ended.as_str().unwrap().as_bytes()];
    let record = json!({"model": model, "shard": "1/1", "request": request, "tokens": tokens});
    let [second, third] = [2, 3].map(|line| with(record.clone(), json!({"line": line})));
    job.write("out.partial", format!("{{\"waste_partial_replies\":1}}\n{second}\n{third}\n"));
    let status = job.run();
    assert_eq!((status.earlier, status.resumed_tokens, status.reply_tokens), (1, 8, 4 + 12));
    let rows = job.rows();
    assert!([2, 3].iter().all(|line| choices(&rows[line]) == choices(&expected[line])));
    assert!(rows[&1] == row && !job.path("out.partial").exists());
}
