//! The files of a batch: its input, its output and its unfinished replies.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tempfile::TempDir;
use waste_server::Settings;
use waste_server::batch::{Batch, Error, Files, Status};

use crate::edits::Input;
use crate::models::{CONTAINERS, folder, options};

const INPUT: &str = r#"{"custom_id":"a","method":"POST","url":"/v1/completions","body":{"prompt":"a"}}

{"custom_id":2,"prompt":"é"}
{"custom_id":"a","params":{}}
"#;
/// A run is stopped after so many reports, since an edit may have made a reply long.
const MAX_REPORTS: usize = 20;

static MODEL: LazyLock<TempDir> = LazyLock::new(|| folder(&CONTAINERS[0]));
/// The rows that answer [`INPUT`].
static ROWS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let dir = folder([("in", INPUT)]);
    run(open(dir.path()).unwrap());
    fs::read(dir.path().join("out")).unwrap()
});

/// An unfinished reply of the same model.
static PARTIAL: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut rows = serde_json::Deserializer::from_slice(&ROWS).into_iter::<Value>();
    let row = rows.next().unwrap().unwrap();
    let record = json!({"line": 3, "model": row["waste"]["model"], "shard": "1/1",
        "request": "0123456789abcdef", "tokens": [[97]]});
    format!("{{\"waste_partial_replies\":1}}\n{record}\n").into()
});

fn open(dir: &Path) -> Result<Batch, Error> {
    let files = Files::new(dir.join("in"), dir.join("out"))?;
    Batch::open(&*MODEL, &options(), Settings::default().max_tokens(2), files, &mut ())
}

fn run(batch: Batch) -> Status {
    let mut reports = 0..MAX_REPORTS;
    let watch =
        |_: &Status| reports.next().map_or(ControlFlow::Break(()), |_| ControlFlow::Continue(()));
    batch.run(watch).unwrap()
}

/// A batch either refuses its files and leaves the output alone, or writes rows that it reads again.
pub(crate) fn check(mut input: Input) {
    let (mut lines, mut rows, mut partial) = (INPUT.into(), Vec::new(), PARTIAL.clone());
    match input.below(4) {
        0 => lines = input.patch(INPUT.as_bytes()),
        1 => {
            let units = [0xfeff].into_iter().chain(INPUT.encode_utf16());
            lines = input.patch(&Vec::from_iter(units.flat_map(u16::to_le_bytes)));
        }
        2 => rows = input.patch(&ROWS),
        _ => partial = input.patch(&PARTIAL),
    }
    let dir = folder([("in", &lines), ("out", &rows), ("out.partial", &partial)]);
    let Ok(batch) = open(dir.path()) else {
        return assert_eq!(fs::read(dir.path().join("out")).unwrap(), rows);
    };
    let status = run(batch);
    assert_eq!(status.failed, 0);
    assert_eq!(open(dir.path()).unwrap().status().remaining(), status.remaining());
}
