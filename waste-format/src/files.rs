//! Reading JSON as people save it.

use std::borrow::Cow;
use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::Error;

/// The largest JSON file that is read whole. Kimi K3's manifest is under 1 MiB.
const MAX_JSON_BYTES: u64 = 32 << 20;

/// The size of a regular file. Anything else is refused, since opening a pipe would block.
pub(crate) fn file_size(path: &Path) -> Result<u64, Error> {
    let metadata = fs::metadata(path).map_err(Error::io(path))?;
    if metadata.is_file() { Ok(metadata.len()) } else { Err(Error::invalid(path, "not a file")) }
}

/// Reads a JSON file of at most 32 MiB, as [`parse_json`] does.
pub fn read_json(path: &Path) -> Result<Value, Error> {
    if file_size(path)? > MAX_JSON_BYTES {
        return Err(Error::invalid(path, "larger than the 32 MiB allowed for a JSON file"));
    }
    parse_json(&fs::read(path).map_err(Error::io(path))?, path)
}

/// Parses JSON in UTF-8 or UTF-16, with or without a byte order mark. `origin` names it in errors.
pub fn parse_json(bytes: &[u8], origin: &Path) -> Result<Value, Error> {
    let parsed = serde_json::from_slice(&decode_text(bytes, origin)?);
    parsed.map_err(|error| Error::invalid(origin, format!("not valid JSON: {error}")))
}

/// Drops a byte order mark, and turns UTF-16 into UTF-8. Other bytes pass unchecked and uncopied.
/// `origin` names them in errors.
pub fn decode_text<'a>(bytes: &'a [u8], origin: &Path) -> Result<Cow<'a, [u8]>, Error> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
        match text {
            Ok(text) if rest.is_empty() => Ok(text.into_bytes().into()),
            _ => Err(Error::invalid(origin, "not valid UTF-16")),
        }
    };
    match bytes {
        [0xEF, 0xBB, 0xBF, rest @ ..] => Ok(rest.into()),
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [1..=255, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0, 1..=255, ..] => utf16(bytes, u16::from_be_bytes),
        _ => Ok(bytes.into()),
    }
}
