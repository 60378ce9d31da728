//! A template's source, rewritten where minijinja's syntax or operators differ from Python's Jinja.
//!
//! | The template has | minijinja is given | Because |
//! |---|---|---|
//! | `{% generation %}` | `{% with %}` | The block only renders its body, in a scope of its own |
//! | `a ~ b` | `(a)\|string ~ (b)\|string` | Python prints numbers and containers differently |
//! | `a in b` | `a in (b)\|_searchable` | A marker must be found in text, though it is masked |
//! | `'%s' % a` | `'%s'\|_interpolate(a)` | minijinja's `%` takes only numbers |
//! | `a.items()` | `a._items()` | A dict's method wins over its key of the same name |

use std::collections::HashSet;

use super::lexer::{Kind, Token, statement};
use super::mask::ControlMask;
use super::python::{DICT_METHODS, INTERPOLATE, SEARCHABLE};
use crate::text::Encoder;

/// The words and symbols that bind less tightly than `in`, or as tightly.
const LOOSE: [&str; 13] =
    ["and", "or", "not", "in", "if", "else", "recursive", ",", ":", "=", "!", "<", ">"];

/// A rewritten source.
pub(super) struct Source {
    /// The stretches of the source, and whether each may spell control tokens. Code never does.
    stretches: Vec<(String, bool)>,
    /// The names in its tags, other than those of attributes.
    names: HashSet<String>,
    /// Its string literals that are one word, without their quotes.
    quoted_words: HashSet<String>,
}

impl Source {
    pub fn new(tokens: &[Token]) -> Self {
        let (names, quoted_words) = Default::default();
        let mut source = Self { stretches: Vec::new(), names, quoted_words };
        let mut code = String::new();
        for (at, (token, around)) in tokens.iter().zip(insertions(tokens)).enumerate() {
            code.extend([token.space, &around.before]);
            match token.kind {
                Kind::Text | Kind::Literal => {
                    source.stretches.push((std::mem::take(&mut code), false));
                    source.stretches.push((token.text.into(), true));
                    let word = token.text.trim_matches(['"', '\'']);
                    if token.kind == Kind::Literal && word.chars().all(char::is_alphabetic) {
                        source.quoted_words.insert(word.into());
                    }
                }
                Kind::Word if is_attribute(tokens, at) => {
                    let is_called = tokens.get(at + 1).is_some_and(|next| next.text == "(");
                    let is_method = tokens[at - 1].text == "." && is_called;
                    code.extend((is_method && DICT_METHODS.contains(&token.text)).then_some('_'));
                    code.push_str(token.text);
                }
                Kind::Word => {
                    source.names.insert(token.text.into());
                    code.push_str(match statement(tokens, at - 1) {
                        Some("generation") => "with",
                        Some("endgeneration") => "endwith",
                        _ => token.text,
                    });
                }
                _ if is_interpolation(tokens, at) => code.extend(["|", INTERPOLATE]),
                _ => code.push_str(token.text),
            }
            code.push_str(&around.after);
        }
        source.stretches.push((code, false));
        source
    }

    /// Returns the text to compile, with a stand-in for each control token.
    pub fn masked(&self, mask: &ControlMask, encoder: &Encoder) -> String {
        let stretches = self.stretches.iter().map(|(text, is_markup)| match is_markup {
            true => mask.apply(encoder, text),
            false => text.clone(),
        });
        stretches.collect()
    }

    /// Whether the template has a variable of this name.
    pub fn has_name(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// Whether the template has `word` as a string literal.
    pub fn quotes(&self, word: &str) -> bool {
        self.quoted_words.contains(word)
    }
}

/// Whether the word `tokens[at]` names an attribute or a filter, and so is no keyword or variable.
fn is_attribute(tokens: &[Token], at: usize) -> bool {
    matches!(tokens[at - 1].text, "." | "|")
}

/// Whether `tokens[at]` is a `%` that follows a string literal.
fn is_interpolation(tokens: &[Token], at: usize) -> bool {
    tokens[at].kind == Kind::Symbol
        && tokens[at].text == "%"
        && tokens[at - 1].kind == Kind::Literal
}

/// The code to put around one token.
#[derive(Clone, Default)]
struct Insertion {
    before: String,
    after: String,
}

/// Returns, for each token, the code that passes the operands of `~`, `in` and `%` to filters.
fn insertions(tokens: &[Token]) -> Vec<Insertion> {
    let mut all = vec![Insertion::default(); tokens.len()];
    let mut filter = |first: usize, len: usize, name: &str| {
        let is_text = len == 1 && tokens[first].kind == Kind::Literal;
        if len > 0 && !(is_text && name == "string") {
            all[first].before.push('(');
            let end = if name.is_empty() { ")".into() } else { format!(")|{name} ") };
            all[first + len - 1].after.insert_str(0, &end);
        }
    };
    let mut is_in_loop_target = false;
    for (at, token) in tokens.iter().enumerate() {
        match (token.kind, token.text) {
            (Kind::Open, _) => is_in_loop_target = statement(tokens, at) == Some("for"),
            (Kind::Word, "in") if is_attribute(tokens, at) || is_test(tokens, at) => {}
            (Kind::Word, "in") if is_in_loop_target => is_in_loop_target = false,
            (Kind::Word, "in") => {
                let len = operand_len(tokens, at + 1..tokens.len(), 1, &[]);
                // In a chain of comparisons the operand is also compared with what follows.
                let next = tokens.get(at + 1 + len).map_or("", |next| next.text);
                if !["=", "!", "<", ">", "in", "not"].contains(&next) {
                    filter(at + 1, len, SEARCHABLE);
                }
            }
            _ if is_interpolation(tokens, at) => {
                let stops = ["~", "+", "-", "*", "/", "%"];
                filter(at + 1, operand_len(tokens, at + 1..tokens.len(), 1, &stops), "");
            }
            (Kind::Symbol, "~") => {
                let stops = ["~", "+", "-"];
                let len = operand_len(tokens, (0..at).rev(), -1, &stops);
                // After another `~` it is filtered already. A sign may belong to the operand.
                if !matches!(tokens[at - len - 1].text, "~" | "-") && !is_test(tokens, at - len) {
                    filter(at - len, len, "string");
                }
                let len = operand_len(tokens, at + 1..tokens.len(), 1, &stops);
                if tokens.get(at + 1 + len).is_some_and(|next| next.text != "-") {
                    filter(at + 1, len, "string");
                }
            }
            _ => {}
        }
    }
    all
}

/// Whether `tokens[at]` follows `is` or `is not`.
fn is_test(tokens: &[Token], at: usize) -> bool {
    tokens[at - 1].text == "is" || (tokens[at - 1].text == "not" && tokens[at - 2].text == "is")
}

/// Counts the tokens of an operand. `places` lead away from its operator, in the `direction` 1 or
/// -1. It ends at what is [`LOOSE`] or one of `stops`, at a bracket around it, or with its tag.
fn operand_len(
    tokens: &[Token],
    places: impl Iterator<Item = usize>,
    direction: isize,
    stops: &[&str],
) -> usize {
    let mut depth = 0;
    let belongs = |&at: &usize| {
        let token = tokens[at];
        depth += direction * token.nesting();
        if matches!(token.kind, Kind::Open | Kind::Close) || statement(tokens, at - 1).is_some() {
            return false;
        }
        let is_name = token.kind == Kind::Word && is_attribute(tokens, at);
        let negates_test = token.text == "not" && is_test(tokens, at);
        let is_operator = !is_name && !negates_test;
        let is_stop = is_operator && (LOOSE.contains(&token.text) || stops.contains(&token.text));
        depth > 0 || (depth == 0 && !is_stop)
    };
    places.take_while(belongs).count()
}
