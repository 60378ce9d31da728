//! Conversions of checkpoints that the tests write themselves.

mod folder;
mod hub;
mod mock;
mod release;
mod resume;
#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use waste_convert::{Effort, Error, Options};

fn fast() -> Options {
    support::options(|options| options.effort = Effort::Fast)
}

/// Every file of a folder.
fn snapshot(dir: impl AsRef<Path>) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(dir).unwrap().map(Result::unwrap);
    entries.map(|e| (e.file_name().into_string().unwrap(), fs::read(e.path()).unwrap())).collect()
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, words: &str) {
    let message = result.err().unwrap_or_else(|| panic!("accepted despite {words}")).to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}
