//! Pre-tokenization: splits text into the pieces that are merged one by one.

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

pub(crate) const KIMI_PATTERN: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

pub(crate) const GPT2_PATTERN: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

/// The ending of the usual patterns, and their only look-ahead. Handling it by hand lets an
/// automaton do the rest, where a backtracking engine overflows on a long run of blanks.
const BLANKS: &str = r"|\s+(?!\S)|\s+";

/// Kimi's tokenizer encodes each window of this many characters separately.
const WINDOW: usize = 400_000;
/// Kimi's tokenizer cuts a run of white space, or of other characters, at this length.
pub(crate) const RUN: usize = 25_000;

/// Cuts text into a pattern's matches and the stretches between them.
pub(crate) struct Splitter(Regex);

impl Splitter {
    pub fn new(pattern: &str) -> Result<Self, String> {
        // Possessive quantifiers would parse, as nested repetitions, and match differently.
        if ["?+", "*+", "++"].iter().any(|quantifier| pattern.contains(quantifier)) {
            return Err(format!("possessive quantifiers in the pattern {pattern:?}"));
        }
        let regex = match pattern.strip_suffix(BLANKS) {
            Some(words) => Regex::new_many(&[words, r"\s+"]),
            None => Regex::new(pattern),
        };
        let usable = regex.ok().filter(|regex| !regex.is_match(""));
        usable.map(Self).ok_or_else(|| format!("the pattern {pattern:?}"))
    }

    pub fn split<E>(
        &self,
        text: &str,
        mut each: impl FnMut(&str) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut start = 0;
        while start < text.len() {
            let end = self.piece_end(text, start);
            each(&text[start..end])?;
            start = end;
        }
        Ok(())
    }

    fn piece_end(&self, text: &str, start: usize) -> usize {
        let here = Input::new(text).range(start..).anchored(Anchored::Yes);
        let Some(found) = self.0.search_half(&here).filter(|found| found.offset() > start) else {
            let later = Input::new(text).range(text.ceil_char_boundary(start + 1)..);
            return self.0.search(&later).map_or(text.len(), |next| next.start());
        };
        let end = found.offset();
        let blanks_before_word = found.pattern().as_usize() == 1 && end < text.len();
        let last = text.floor_char_boundary(end - 1);
        if blanks_before_word && last > start { last } else { end }
    }
}

/// Calls `each` with the parts of `text` that Kimi's tokenizer encodes separately.
pub(crate) fn kimi_parts<E>(
    text: &str,
    mut each: impl FnMut(&str) -> Result<(), E>,
) -> Result<(), E> {
    let (mut start, mut run, mut in_blanks) = (0, 0, false);
    for (count, (at, character)) in text.char_indices().enumerate() {
        // Python's `str.isspace`, which the original uses, includes the four separators.
        let blank = character.is_whitespace() || ('\x1c'..='\x1f').contains(&character);
        if blank != in_blanks {
            (run, in_blanks) = (0, blank);
        }
        if run == RUN || count % WINDOW == 0 {
            each(&text[start..at])?;
            (start, run) = (at, 0);
        }
        run += 1;
    }
    each(&text[start..])
}
