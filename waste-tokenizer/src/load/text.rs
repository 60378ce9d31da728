//! Text files as editors save them.

use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, Result};

pub(super) const MAX_BYTES: u64 = 256 << 20;

/// Reads UTF-8 or UTF-16 of either byte order, without the byte-order mark.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let metadata = fs::metadata(path).map_err(|cause| Error::io(path, cause))?;
    if !metadata.is_file() {
        return Err(Error::damaged(path, "not a regular file"));
    }
    if metadata.len() > MAX_BYTES {
        return Err(Error::unsupported(path, format_args!("a file over {} MiB", MAX_BYTES >> 20)));
    }
    let bytes = fs::read(path).map_err(|cause| Error::io(path, cause))?;
    let text = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => from_utf16(&bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => from_utf16(&bytes, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let reason = "not UTF-8 or UTF-16 text; the file is cut, damaged or of another kind";
    let mut text = text.ok_or_else(|| Error::damaged(path, reason))?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    if text.trim_start().is_empty() {
        return Err(Error::damaged(path, "the file is empty"));
    }
    if text.starts_with("version https://git-lfs") {
        return Err(Error::damaged(path, "only a Git LFS pointer; run `git lfs pull`"));
    }
    Ok(text)
}

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect()
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|error| {
        let prefix = if error.is_eof() { "the file is cut short: " } else { "" };
        Error::damaged(path, format_args!("{prefix}{error}"))
    })
}
