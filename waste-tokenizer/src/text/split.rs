//! Pre-tokenization: splits text into the pieces that are merged one by one.

use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input};
use regex_syntax::ast::{self, Ast};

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

/// One step of pre-tokenization.
pub(crate) enum PreTokenizer {
    Split(Splitter),
    /// Puts a space before each piece that does not start with one.
    PrefixSpace,
}

impl PreTokenizer {
    /// A step that makes a piece of each match of `pattern`, and of each stretch between them.
    pub fn isolate(pattern: &str) -> Result<Self, String> {
        Splitter::new(pattern, Behavior::Isolated, false).map(Self::Split)
    }

    /// Calls `each` with the pieces of `text`, some of which may be empty.
    pub fn apply<E>(
        &self,
        text: &str,
        mut each: impl FnMut(&str) -> Result<(), E>,
    ) -> Result<(), E> {
        match self {
            Self::Split(splitter) => splitter.split(text, each),
            Self::PrefixSpace if text.starts_with(' ') => each(text),
            Self::PrefixSpace => each(&format!(" {text}")),
        }
    }
}

/// What becomes of the delimiters at which a text is split.
#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
pub(crate) enum Behavior {
    Isolated,
    Removed,
    /// Delimiters in a row form one piece, and so do the other stretches.
    Contiguous,
    MergedWithPrevious,
    MergedWithNext,
}

/// Cuts text into a pattern's matches and the stretches between them.
pub(crate) struct Splitter {
    regex: Regex,
    behavior: Behavior,
    /// Whether the delimiters are the stretches between the matches, instead of the matches.
    invert: bool,
}

impl Splitter {
    pub fn new(pattern: &str, behavior: Behavior, invert: bool) -> Result<Self, String> {
        let patterns = match pattern.strip_suffix(BLANKS) {
            Some(words) => vec![words, r"\s+"],
            None => vec![pattern],
        };
        if has_possessive_quantifier(patterns[0]) {
            return Err(format!("possessive quantifiers in the pattern {pattern:?}"));
        }
        // The patterns are written for Oniguruma, where `^` and `$` match at every line.
        let syntax = syntax::Config::new().multi_line(true);
        let regex = Regex::builder().syntax(syntax).build_many(&patterns);
        let usable = regex.ok().filter(|regex| !regex.is_match(""));
        let regex = usable.ok_or_else(|| format!("the pattern {pattern:?}"))?;
        Ok(Self { regex, behavior, invert })
    }

    fn split<E>(&self, text: &str, mut each: impl FnMut(&str) -> Result<(), E>) -> Result<(), E> {
        // The piece that is still open runs from `start` to `at`.
        let (mut start, mut at, mut after_delimiter) = (0, 0, false);
        while at < text.len() {
            let (end, is_match) = self.stretch(text, at);
            let is_delimiter = is_match != self.invert;
            let joins = match self.behavior {
                Behavior::Isolated | Behavior::Removed => false,
                Behavior::Contiguous => is_delimiter == after_delimiter,
                Behavior::MergedWithPrevious => is_delimiter && !after_delimiter,
                Behavior::MergedWithNext => !is_delimiter && after_delimiter,
            };
            if !joins {
                each(&text[start..at])?;
                start = if is_delimiter && self.behavior == Behavior::Removed { end } else { at };
            }
            (at, after_delimiter) = (end, is_delimiter);
        }
        each(&text[start..])
    }

    /// Returns the end of the stretch that begins at `start`, and whether it is a match.
    fn stretch(&self, text: &str, start: usize) -> (usize, bool) {
        let here = Input::new(text).range(start..).anchored(Anchored::Yes);
        let Some(found) = self.regex.search_half(&here).filter(|found| found.offset() > start)
        else {
            let later = Input::new(text).range(text.ceil_char_boundary(start + 1)..);
            return (self.regex.search(&later).map_or(text.len(), |next| next.start()), false);
        };
        let end = found.offset();
        let blanks_before_word = found.pattern().as_usize() == 1 && end < text.len();
        let last = text.floor_char_boundary(end - 1);
        (if blanks_before_word && last > start { last } else { end }, true)
    }
}

/// A possessive quantifier would parse as a repetition of a repetition, and match differently.
fn has_possessive_quantifier(pattern: &str) -> bool {
    struct Search;

    impl ast::Visitor for Search {
        type Output = ();
        type Err = ();

        fn visit_pre(&mut self, node: &Ast) -> Result<(), ()> {
            match node {
                Ast::Repetition(outer) if matches!(*outer.ast, Ast::Repetition(_)) => Err(()),
                _ => Ok(()),
            }
        }

        fn finish(self) -> Result<(), ()> {
            Ok(())
        }
    }

    ast::parse::Parser::new().parse(pattern).is_ok_and(|tree| ast::visit(&tree, Search).is_err())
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
