//! Finding a line's `custom_id` without building its JSON, and remembering which line has each.

use std::collections::HashMap;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use sha2::{Digest as _, Sha256};

const MAX_ID_BYTES: usize = 1024;

/// Checks that `text` is a JSON object, and gives its id, or null if it has none. An id that comes
/// before a fault is given too.
pub(super) fn find(text: &[u8]) -> (Value, serde_json::Result<()>) {
    let (mut id, mut json) = (Value::Null, serde_json::Deserializer::from_slice(text));
    let checked = json.deserialize_map(LineVisitor(&mut id)).and_then(|()| json.end());
    (id, checked)
}

struct LineVisitor<'a>(&'a mut Value);

impl<'de> Visitor<'de> for LineVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(key) = members.next_key::<String>()? {
            if key == "custom_id" {
                *self.0 = members.next_value_seed(IdVisitor)?;
            } else {
                members.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}

/// Reads an id. OpenAI takes only strings, but scripts often write the number of a table's row.
struct IdVisitor;

impl<'de> DeserializeSeed<'de> for IdVisitor {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl Visitor<'_> for IdVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a string of up to {MAX_ID_BYTES} bytes, or a whole number")
    }

    fn visit_str<E: de::Error>(self, id: &str) -> Result<Value, E> {
        let fits = id.len() <= MAX_ID_BYTES;
        if fits { Ok(id.into()) } else { Err(E::invalid_length(id.len(), &self)) }
    }

    fn visit_u64<E>(self, id: u64) -> Result<Value, E> {
        Ok(id.into())
    }

    fn visit_i64<E>(self, id: i64) -> Result<Value, E> {
        Ok(id.into())
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }
}

/// The line that each id belongs to. Only a hash of an id is kept, so its length does not matter.
#[derive(Default)]
pub(super) struct IdOwners(HashMap<[u8; 16], u64>);

impl IdOwners {
    /// Gives `id` to a line, unless another has it. The number of that other line is returned.
    pub fn claim(&mut self, id: &Value, line: u64) -> Option<u64> {
        if id.is_null() {
            return None;
        }
        let hash = Sha256::digest(id.to_string())[..16].try_into().expect("16 bytes");
        Some(*self.0.entry(hash).or_insert(line)).filter(|&owner| owner != line)
    }
}
