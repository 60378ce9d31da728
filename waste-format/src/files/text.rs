//! Reading JSON as people save it.

use std::borrow::Cow;
use std::fs;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};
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

/// Parses JSON in any encoding that [`decode_text`] reads. `origin` names it in errors.
pub fn parse_json(bytes: &[u8], origin: &Path) -> Result<Value, Error> {
    let parsed = serde_json::from_slice(&decode_text(bytes, origin)?);
    parsed.map_err(|error| Error::invalid(origin, format!("not valid JSON: {error}")))
}

/// Drops a byte order mark, and turns the text into UTF-8 if that mark is UTF-16's. Other bytes pass
/// uncopied, and need not be valid UTF-8. `origin` names them in errors.
///
/// Text with a NUL in it is refused, since that is how UTF-16 without a mark would be misread.
pub fn decode_text<'a>(bytes: &'a [u8], origin: &Path) -> Result<Cow<'a, [u8]>, Error> {
    let text: Cow<[u8]> = match Encoding::for_bom(bytes).unwrap_or((UTF_8, 0)) {
        (encoding, mark) if encoding == UTF_8 => bytes[mark..].into(),
        (encoding, mark) => {
            let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]);
            text.ok_or_else(|| Error::invalid(origin, "not valid UTF-16"))?
                .into_owned()
                .into_bytes()
                .into()
        }
    };
    if text.contains(&0) {
        let reason = "holds a NUL byte; save it as UTF-8, or as UTF-16 with a byte order mark";
        return Err(Error::invalid(origin, reason));
    }
    Ok(text)
}
