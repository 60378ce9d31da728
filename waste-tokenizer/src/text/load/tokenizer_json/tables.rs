//! The two large tables of `tokenizer.json`, parsed straight into flat buffers.

use std::fmt;

use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::text::vocab::Strings;

/// A token's name in UTF-8, where each character stands for one byte by GPT-2's table.
pub(super) struct Spelling<'a>(pub &'a [u8]);

impl Spelling<'_> {
    /// Whether all its characters are in the table.
    pub fn is_byte_level(&self) -> bool {
        str::from_utf8(self.0).is_ok_and(|name| name.chars().all(|c| byte_of(c).is_some()))
    }

    /// The bytes it stands for. A name with a character outside the table stands for itself.
    pub fn bytes(&self) -> impl Iterator<Item = u8> {
        let name = str::from_utf8(self.0).unwrap_or_default();
        let (mapped, verbatim) = if self.is_byte_level() { (name, "") } else { ("", name) };
        mapped.chars().filter_map(byte_of).chain(verbatim.bytes())
    }
}

/// Printable Latin-1 stands for itself, and the other 68 bytes follow in order from U+0100.
fn byte_of(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}

/// `model.vocab`: names and their ids, in the file's order.
#[derive(Default)]
pub(super) struct Entries {
    pub names: Strings,
    pub ids: Vec<u32>,
}

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from tokens to ids")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, id)) = map.next_entry::<String, u32>()? {
            self.names.push(name.bytes());
            self.ids.push(id);
        }
        Ok(self)
    }
}

/// `model.merges`: the left and right name of each merge in turn.
#[derive(Default)]
pub(super) struct Pairs(pub Strings);

impl<'de> Deserialize<'de> for Pairs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Pairs {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut merges: A) -> Result<Self, A::Error> {
        while merges.next_element_seed(Pair(&mut self.0))?.is_some() {}
        Ok(self)
    }
}

/// Appends one merge, written as `"left right"` or as `["left", "right"]`.
struct Pair<'a>(&'a mut Strings);

impl<'de> DeserializeSeed<'de> for Pair<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Pair<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a merge of two tokens")
    }

    fn visit_str<E: Error>(self, merge: &str) -> Result<(), E> {
        let (left, right) = merge.split_once(' ').ok_or_else(|| E::invalid_length(1, &self))?;
        self.0.push(left.bytes());
        self.0.push(right.bytes());
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut halves: A) -> Result<(), A::Error> {
        for found in 0..2 {
            let half: Option<String> = halves.next_element()?;
            let half = half.ok_or_else(|| A::Error::invalid_length(found, &self))?;
            self.0.push(half.bytes());
        }
        Ok(())
    }
}
