//! Added tokens, which are found by their names before the rest of a text is split and merged.
//!
//! Each is a control token, which only markup may spell, or an ordinary word, which any text may.

use aho_corasick::AhoCorasick;
use regex_syntax::is_word_character;

use crate::text::Mode;
use crate::text::controls::name_finder;
use crate::text::normalize::Normalizer;

/// A token that is found by its name.
#[derive(Clone, Default)]
pub(crate) struct AddedToken {
    pub id: u32,
    pub name: String,
    pub is_control: bool,
    /// Whether it is looked for after the text has been normalized, instead of before.
    pub normalized: bool,
    /// Whether it counts only where no word character touches it.
    pub single_word: bool,
    /// Whether it swallows the white space before it.
    pub lstrip: bool,
    /// Whether it swallows the white space after it.
    pub rstrip: bool,
}

impl AddedToken {
    /// A control token that counts wherever markup spells it.
    pub fn control(id: u32, name: String) -> Self {
        Self { id, name, is_control: true, ..Self::default() }
    }
}

/// The added tokens of a vocabulary, with the normalizer that runs between their two searches.
pub(crate) struct AddedTokens {
    before_normalizing: Finder,
    normalizer: Normalizer,
    after_normalizing: Finder,
}

impl AddedTokens {
    /// `tokens` are in ascending order of id.
    pub fn new(tokens: Vec<AddedToken>, normalizer: Normalizer) -> Result<Self, String> {
        let (mut after, before): (Vec<_>, _) = tokens.into_iter().partition(|t| t.normalized);
        for token in &mut after {
            token.name = normalizer.apply(&token.name).into_owned();
        }
        let (before_normalizing, after_normalizing) = (Finder::new(before)?, Finder::new(after)?);
        Ok(Self { before_normalizing, normalizer, after_normalizing })
    }

    pub fn get(&self, id: u32) -> Option<&AddedToken> {
        self.before_normalizing.get(id).or_else(|| self.after_normalizing.get(id))
    }

    /// Calls `each` with every stretch of normalized text, and the added token after it, if any.
    pub fn split<E>(
        &self,
        text: &str,
        mode: Mode,
        each: &mut impl FnMut(&str, Option<u32>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.before_normalizing.split(text, mode, &mut |stretch, id| {
            self.after_normalizing.split(&self.normalizer.apply(stretch), mode, each)?;
            each("", id)
        })
    }
}

/// Finds some of the added tokens in a text.
struct Finder {
    /// The tokens, by ascending id and in the order of the automaton's patterns.
    tokens: Vec<AddedToken>,
    automaton: AhoCorasick,
    has_words: bool,
}

impl Finder {
    fn new(tokens: Vec<AddedToken>) -> Result<Self, String> {
        let automaton = name_finder(tokens.iter().map(|token| &*token.name))?;
        Ok(Self { has_words: tokens.iter().any(|token| !token.is_control), tokens, automaton })
    }

    fn get(&self, id: u32) -> Option<&AddedToken> {
        Some(&self.tokens[self.tokens.binary_search_by_key(&id, |token| token.id).ok()?])
    }

    fn split<E>(
        &self,
        text: &str,
        mode: Mode,
        each: &mut impl FnMut(&str, Option<u32>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.tokens.is_empty() || mode == Mode::Text && !self.has_words {
            return each(text, None);
        }
        let mut done = 0;
        for found in self.automaton.find_iter(text) {
            let (token, start, end) = (&self.tokens[found.pattern()], found.start(), found.end());
            let touches_word = || {
                let neighbours = [text[..start].chars().next_back(), text[end..].chars().next()];
                neighbours.into_iter().flatten().any(is_word_character)
            };
            if token.is_control && mode == Mode::Text || token.single_word && touches_word() {
                continue;
            }
            // A token may begin inside the white space that the one before it has swallowed.
            let before = &text[done.min(start)..start];
            each(if token.lstrip { before.trim_end() } else { before }, Some(token.id))?;
            done = match token.rstrip {
                true => text.len() - text[end.max(done)..].trim_start().len(),
                false => end,
            };
        }
        each(&text[done..], None)
    }
}
