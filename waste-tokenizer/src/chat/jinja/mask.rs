//! Keeps a template's control tokens apart from users' text, though both end up in one string.
//!
//! Escaping the users' text would not do, since a template may join or rewrite two harmless strings
//! into a marker. Instead the trusted markers are swapped for stand-ins that hold a random key,
//! fresh for each rendering, and only those turn back into control tokens.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use crate::chat::Segment;
use crate::text::{Encoder, Mode};

/// A stand-in is a row of digits between two of these Unicode noncharacters, so it survives
/// trimming, changes of case and escaping for JSON.
const FENCE: char = '\u{fdd0}';

/// Replaces control tokens by stand-ins before a rendering, and restores them after it. A stand-in
/// holds the key, and then three digits for each byte of the token's name.
#[derive(Clone)]
pub(super) struct ControlMask {
    key: Arc<str>,
}

impl ControlMask {
    pub fn new() -> Self {
        Self { key: format!("{FENCE}{}", random_digits()).into() }
    }

    /// Returns `markup` with a stand-in for each control token.
    pub fn apply(&self, encoder: &Encoder, markup: &str) -> String {
        let mut masked = String::new();
        for (text, control) in encoder.controls.split(markup) {
            masked.push_str(text);
            if let Some(id) = control {
                masked.push_str(&self.key);
                masked.extend(encoder.bpe.vocab.bytes(id).iter().map(|byte| format!("{byte:03}")));
                masked.push(FENCE);
            }
        }
        masked
    }

    /// Whether `text` has a stand-in.
    pub fn is_in(&self, text: &str) -> bool {
        text.contains(&*self.key)
    }

    /// Returns a markup segment for each stand-in, and text segments for the stretches between.
    pub fn segments(&self, masked: &str) -> Vec<Segment> {
        let mut stretches = masked.split(&*self.key);
        let mut segments = vec![Segment::new(stretches.next().unwrap_or_default(), Mode::Text)];
        for stretch in stretches {
            let (digits, text) = stretch.split_once(FENCE).unwrap_or(("", stretch));
            segments.extend(name(digits).map(|name| Segment::new(name, Mode::Markup)));
            segments.push(Segment::new(text, Mode::Text));
        }
        segments
    }

    /// Returns `masked` with the names of the control tokens back in place.
    pub fn remove(&self, masked: &str) -> String {
        self.segments(masked).into_iter().map(|segment| segment.text).collect()
    }

    /// Returns `needle` as `haystack` would spell it. A template that looks for `</think>` in a
    /// message holds a stand-in, whereas the message has the name as text.
    pub fn spelling<'a>(&self, needle: &'a str, haystack: &str) -> Cow<'a, str> {
        match self.is_in(needle) && !haystack.contains(needle) {
            true => self.remove(needle).into(),
            false => needle.into(),
        }
    }
}

/// Returns the name that the digits of a stand-in spell, unless the template has mangled them.
fn name(digits: &str) -> Option<String> {
    let bytes = digits.as_bytes().chunks(3).map(|byte| str::from_utf8(byte).ok()?.parse().ok());
    String::from_utf8(bytes.collect::<Option<_>>()?).ok()
}

/// Returns 128 bits that nobody can guess, as digits.
///
/// The standard hasher is keyed by the system's random source.
pub(crate) fn random_digits() -> String {
    let random = RandomState::new();
    format!("{:020}{:020}", random.hash_one(0), random.hash_one(1))
}
