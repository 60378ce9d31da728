//! Reads text and JSON files in the encodings that editors save.

use std::fs;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};
use serde::de::DeserializeOwned;

use crate::{Error, Result};

pub(super) const MAX_BYTES: u64 = 256 << 20;

/// Reads a file that is UTF-8, or UTF-16 with a byte order mark. The mark is dropped.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let metadata = fs::metadata(path).map_err(|cause| Error::io(path, cause))?;
    if !metadata.is_file() {
        return Err(Error::damaged(path, "not a regular file"));
    }
    if metadata.len() > MAX_BYTES {
        return Err(Error::unsupported(path, format_args!("a file over {} MiB", MAX_BYTES >> 20)));
    }
    let bytes = fs::read(path).map_err(|cause| Error::io(path, cause))?;
    let text = decode(bytes).map_err(|reason| Error::damaged(path, reason))?;
    if text.trim_start().is_empty() {
        return Err(Error::damaged(path, "the file is empty"));
    }
    if text.starts_with("version https://git-lfs") {
        return Err(Error::damaged(path, "only a Git LFS pointer; run `git lfs pull`"));
    }
    Ok(text)
}

/// UTF-8 is decoded in place, since a vocabulary is large and the memory plan counts it once.
fn decode(mut bytes: Vec<u8>) -> Result<String, &'static str> {
    let (encoding, mark) = Encoding::for_bom(&bytes).unwrap_or((UTF_8, 0));
    bytes.drain(..mark);
    let invalid = "not UTF-8 or UTF-16 text; the file is cut, damaged or of another kind";
    if encoding != UTF_8 {
        let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes);
        bytes = text.ok_or(invalid)?.into_owned().into_bytes();
    }
    // UTF-16 without a mark can be valid UTF-8 that is full of NUL bytes, and would be misread.
    if bytes.contains(&0) {
        return Err("holds a NUL byte; save it as UTF-8, or as UTF-16 with a byte order mark");
    }
    String::from_utf8(bytes).map_err(|_| invalid)
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|error| {
        let prefix = if error.is_eof() { "the file is cut short: " } else { "" };
        Error::damaged(path, format_args!("{prefix}{error}"))
    })
}
