//! Checksums of JSON values that do not depend on how the JSON was saved.

use crc32fast::Hasher;
use serde_json::Value;

use crate::FieldError;
use crate::files::fields::Fields;

/// The key under `checksums` that holds the manifest's own checksum.
pub(super) const MANIFEST_KEY: &str = "manifest";

/// The top-level keys that decide a result. `arch` is only a label.
const DECISIVE_KEYS: [&str; 8] = [
    "format_version",
    "tensor_prefix",
    "config",
    "expert_quant",
    "layers",
    "tables",
    "trunk",
    "checksums",
];

/// The checksum of everything in a manifest that decides a result, except this checksum itself.
fn hash_manifest(manifest: &Value) -> u32 {
    let mut decisive = select(manifest, &DECISIVE_KEYS);
    if let Some(checksums) = decisive.get_mut("checksums").and_then(Value::as_object_mut) {
        checksums.remove(MANIFEST_KEY);
    }
    hash_value(&decisive)
}

/// Records the manifest's own checksum in it. Its `checksums` must be an object.
pub(crate) fn seal_manifest(manifest: &mut Value) {
    manifest["checksums"][MANIFEST_KEY] = hash_manifest(manifest).into();
}

/// Whether a manifest agrees with its own checksum. One that has none always does.
pub(crate) fn is_manifest_intact(manifest: &Value) -> Result<bool, FieldError> {
    let Some(checksums) = Fields::new(manifest, "")?.object("checksums")? else { return Ok(true) };
    Ok(checksums.crc(MANIFEST_KEY)?.is_none_or(|stored| stored == hash_manifest(manifest)))
}

/// An object with those of `keys` that `object` has.
pub(super) fn select(object: &Value, keys: &[&str]) -> Value {
    keys.iter().filter_map(|&key| Some((key, object.get(key)?.clone()))).collect()
}

/// The CRC-32 of a value in the canonical form that `docs/format.md` defines.
pub(super) fn hash_value(value: &Value) -> u32 {
    let mut hasher = Hasher::new();
    feed(&mut hasher, value);
    hasher.finalize()
}

fn feed(hasher: &mut Hasher, value: &Value) {
    match value {
        Value::Null => hasher.update(b"n"),
        Value::Bool(flag) => hasher.update(if *flag { b"t" } else { b"f" }),
        Value::Number(number) => {
            // Tools rewrite 1.0 as 1, and parsers disagree on the last bit of an f64. The engine
            // reads fractions as f32, so that is the precision which counts.
            let float = number.as_f64().unwrap_or_default();
            let whole =
                (float.fract() == 0.0 && float.abs() < 2f64.powi(53)).then_some(float as i64);
            match whole {
                Some(whole) => tagged(hasher, b'i', &whole.to_le_bytes()),
                None => tagged(hasher, b'r', &(float as f32).to_le_bytes()),
            }
        }
        Value::String(text) => feed_text(hasher, text),
        Value::Array(items) => {
            tagged(hasher, b'a', &(items.len() as u64).to_le_bytes());
            items.iter().for_each(|item| feed(hasher, item));
        }
        Value::Object(members) => {
            tagged(hasher, b'o', &(members.len() as u64).to_le_bytes());
            let mut members: Vec<_> = members.iter().collect();
            members.sort_unstable_by_key(|&(key, _)| key);
            for (key, member) in members {
                feed_text(hasher, key);
                feed(hasher, member);
            }
        }
    }
}

fn feed_text(hasher: &mut Hasher, text: &str) {
    tagged(hasher, b's', &(text.len() as u64).to_le_bytes());
    hasher.update(text.as_bytes());
}

fn tagged(hasher: &mut Hasher, tag: u8, bytes: &[u8]) {
    hasher.update(&[tag]);
    hasher.update(bytes);
}
