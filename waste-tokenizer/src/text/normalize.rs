//! Unicode normalization of text before it is split.

use std::borrow::Cow;

use unicode_normalization_alignments::{IsNormalized, UnicodeNormalization, is_nfc_quick};

/// The form that a tokenizer brings its text into.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Normalizer {
    /// The text stays as it is.
    #[default]
    None,
    /// Letters and their combining marks are composed.
    Nfc,
}

impl Normalizer {
    /// Most text is in the form already, and is not copied.
    pub fn apply(self, text: &str) -> Cow<'_, str> {
        if self == Self::None || text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes
        {
            return text.into();
        }
        let mut composed = String::with_capacity(text.len());
        composed.extend(text.nfc().map(|(character, _)| character));
        composed.into()
    }
}
