//! Keeps a template's control tokens apart from users' text, though both end up in one string.
//!
//! Escaping the users' text would not do, since a template may join or rewrite two harmless strings
//! into a marker. Instead the trusted markers are swapped for stand-ins that hold a random key,
//! fresh for each rendering, and only those turn back into control tokens.

use std::hash::{BuildHasher, RandomState};

use crate::chat::Segment;
use crate::text::{Encoder, Mode};

/// A stand-in is a row of digits between two of these Unicode noncharacters, so it survives
/// trimming, changes of case and escaping for JSON.
const FENCE: char = '\u{fdd0}';

/// Replaces control tokens by stand-ins before a rendering, and restores them after it.
pub(super) struct ControlMask<'a> {
    encoder: &'a Encoder,
    key: String,
}

impl<'a> ControlMask<'a> {
    pub fn new(encoder: &'a Encoder) -> Self {
        Self { encoder, key: format!("{FENCE}{}", random_digits()) }
    }

    /// Returns `markup` with a stand-in for each control token.
    pub fn apply(&self, markup: &str) -> String {
        let mut masked = String::new();
        for (text, control) in self.encoder.controls.split(markup) {
            masked.push_str(text);
            masked.extend(control.map(|id| format!("{}{id}{FENCE}", self.key)));
        }
        masked
    }

    /// Returns a markup segment for each stand-in, and text segments for the stretches between.
    pub fn segments(&self, masked: &str) -> Vec<Segment> {
        let mut stretches = masked.split(&self.key);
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

    /// Returns `masked` with the names of the control tokens back in place.
    pub fn remove(&self, masked: &str) -> String {
        self.segments(masked).into_iter().map(|segment| segment.text).collect()
    }
}

/// Returns 128 bits that nobody can guess, as digits.
///
/// The standard hasher is keyed by the system's random source.
pub(super) fn random_digits() -> String {
    let random = RandomState::new();
    format!("{:020}{:020}", random.hash_one(0), random.hash_one(1))
}
