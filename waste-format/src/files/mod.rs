//! Reading text and JSON as people save them, and writing files that appear whole or not at all.

mod atomic;
pub(crate) mod fields;
mod text;

pub use self::atomic::{AtomicFile, remove_abandoned, sync_file, write_atomic};
pub(crate) use self::text::file_size;
pub use self::text::{decode_text, parse_json, read_json};
