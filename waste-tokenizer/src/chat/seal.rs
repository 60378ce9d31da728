//! Telling a template's control tokens from users' text after both went through one string.
//!
//! Escaping the users' text would not do, since a template may join or rewrite two harmless strings
//! into a marker. Instead the trusted markers are swapped for stand-ins that hold a random key,
//! fresh for each rendering, and only those turn back into control tokens.

use std::hash::{BuildHasher, RandomState};

use super::Segment;
use crate::encoder::{Encoder, Mode};

/// A noncharacter. With digits alone between two of them, a stand-in survives trimming, changes of
/// case and escaping for JSON.
const FENCE: char = '\u{fdd0}';

pub(super) struct Seal<'a> {
    encoder: &'a Encoder,
    key: String,
}

impl<'a> Seal<'a> {
    pub fn new(encoder: &'a Encoder) -> Self {
        Self { encoder, key: format!("{FENCE}{}", random_digits()) }
    }

    /// `markup` with a stand-in for each control token.
    pub fn apply(&self, markup: &str) -> String {
        let mut sealed = String::new();
        for (text, control) in self.encoder.controls.split(markup) {
            sealed.push_str(text);
            sealed.extend(control.map(|id| format!("{}{id}{FENCE}", self.key)));
        }
        sealed
    }

    /// A markup segment for each stand-in, and text segments for the stretches between.
    pub fn segments(&self, sealed: &str) -> Vec<Segment> {
        let mut stretches = sealed.split(&self.key);
        let mut segments = vec![Segment::new(stretches.next().unwrap_or_default(), Mode::Text)];
        for stretch in stretches {
            let (id, text) = stretch.split_once(FENCE).unwrap_or(("", stretch));
            let id = id.parse().ok().filter(|&id| self.encoder.controls.contains(id));
            let name = id.map(|id| String::from_utf8_lossy(self.encoder.bpe.vocab.bytes(id)));
            segments.extend(name.map(|name| Segment::new(name, Mode::Markup)));
            segments.push(Segment::new(text, Mode::Text));
        }
        segments
    }

    /// `sealed` with the names of the control tokens back in place.
    pub fn remove(&self, sealed: &str) -> String {
        self.segments(sealed).into_iter().map(|segment| segment.text).collect()
    }
}

/// 128 bits that nobody can guess: the standard hasher is keyed by the system's random source.
pub(super) fn random_digits() -> String {
    let random = RandomState::new();
    format!("{:020}{:020}", random.hash_one(0), random.hash_one(1))
}
