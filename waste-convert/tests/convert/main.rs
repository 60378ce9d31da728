//! Conversions of checkpoints that the tests write themselves.

/// Makes two tests of a function that takes the maker of its options: one for trellis codes, and one for RVQ.
macro_rules! in_both_formats {
    ($name:ident) => {
        mod $name {
            #[test]
            fn t3() {
                super::$name(waste_convert::Options::default);
            }

            #[test]
            fn vq3r() {
                super::$name(crate::fast);
            }
        }
    };
}

mod calibrate;
mod download;
mod earlier;
mod encodings;
mod fit;
mod folder;
mod hash_routing;
mod hub;
mod layouts;
mod mock;
mod names;
mod quantized;
mod reclaim;
mod release;
mod resume;
mod samples;
mod share;
mod side_files;
mod store;
#[path = "../support/mod.rs"]
mod support;
mod tables;
mod trellis;
mod unbound;
mod verify;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use waste_convert::{Effort, Error, Experts, Options};

/// Makes the options of one lossy format.
type Lossy = fn() -> Options;

/// VQ3R, by the greedy encoder.
fn fast() -> Options {
    support::options(|options| (options.experts, options.effort) = (Experts::Vq3r, Effort::Fast))
}

/// Fitting codebooks takes seconds, and this takes none.
fn native() -> Options {
    support::options(|options| options.experts = Experts::Native)
}

/// The least `tokenizer.json` that opens.
const TOKENIZER_JSON: &str =
    r#"{"pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": {"a": 0}, "merges": []}}"#;

/// The least tiktoken file that opens, which has a rank for each byte.
fn ranks() -> String {
    let digits: Vec<_> = ('A'..='Z').chain('a'..='z').chain('0'..='9').chain(['+', '/']).collect();
    (0..256)
        .map(|byte| format!("{}{}== {byte}\n", digits[byte / 4], digits[byte % 4 * 16]))
        .collect()
}

/// Every file of a folder.
fn snapshot(dir: impl AsRef<Path>) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(dir).unwrap().map(Result::unwrap).filter(|e| e.path().is_file());
    entries.map(|e| (e.file_name().into_string().unwrap(), fs::read(e.path()).unwrap())).collect()
}

/// Copies every file of a folder over those of another.
fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    fs::create_dir_all(&to).unwrap();
    for (name, bytes) in snapshot(from) {
        fs::write(to.as_ref().join(name), bytes).unwrap();
    }
}

/// A list of names as Notepad saves it in "Unicode".
fn utf16_lines(names: &[&str]) -> Vec<u8> {
    let text = format!("\u{FEFF}{}\r\n", names.join("\r\n"));
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, words: &str) {
    let message = result.err().unwrap_or_else(|| panic!("accepted despite {words}")).to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}
