//! Helpers for files: reading text and JSON in UTF-8 or UTF-16, taking typed fields out of a JSON
//! object, and writing files that appear whole or not at all.

mod atomic;
pub(crate) mod fields;
mod text;

pub use self::atomic::{AtomicFile, remove_abandoned, sync_file, write_atomic};
pub(crate) use self::text::file_size;
pub use self::text::{decode_text, parse_json, read_json};
