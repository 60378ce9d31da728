//! Measuring a grammar in Lark, and the patterns and schemas in it, before llguidance sees it.

use serde_json::{Deserializer, Value};

use super::budget::{Budget, Result};
use super::pattern::Pattern;
use super::schema;

// Each constant is the estimated memory that compiling takes for the thing that it describes.

/// The lexer for Lark itself, and the terminals that every grammar has.
const FIXED_BYTES: u64 = 256 << 10;
/// The copies of one byte of the text.
const TEXT_BYTES: u64 = 6;
/// One name, string or token id, from the syntax tree to the parser's tables.
const ATOM_BYTES: u64 = 640;
/// A rule. Each may refer to the next, so the compiler's stack may have frames for all at once.
const RULE_BYTES: u64 = 4608;
/// A group or a count, with its frames on that stack.
const GROUP_BYTES: u64 = 2048;
/// One value of embedded JSON.
const VALUE_BYTES: u64 = 160;
/// The tables of one object of embedded JSON.
const OBJECT_BYTES: u64 = 480;

/// What measuring a grammar shows, apart from its cost.
pub(super) struct Findings {
    /// Whether it is safe to look for the bytes that must come next. llguidance finds all of them at
    /// once, and a short schema can force gigabytes.
    pub can_force: bool,
}

/// What a grammar's text says about how to follow it.
pub(super) struct Options {
    /// As in [`Findings`], for all of its schemas.
    pub can_force: bool,
    /// Whether a reply that outgrows the limits goes on without the grammar.
    pub is_best_effort: bool,
}

/// Charges the cost of compiling `grammar` to `budget`. Syntax errors are left to llguidance, which
/// explains them.
pub(super) fn check(grammar: &str, budget: &mut Budget) -> Result<Options> {
    budget.spend(FIXED_BYTES + TEXT_BYTES * grammar.len() as u64)?;
    let (mut rest, mut can_force, mut is_best_effort) = (grammar, true, false);
    while let Some(first) = rest.chars().next() {
        let until = |is_end: fn(char) -> bool| {
            let tail = &rest[first.len_utf8()..];
            first.len_utf8() + tail.find(is_end).unwrap_or(tail.len())
        };
        let (len, bytes) = match first {
            _ if first == '#' || rest.starts_with("//") => (until(|c| c == '\n'), 0),
            '"' => (quoted_len(rest, b'"'), ATOM_BYTES),
            '/' => {
                let (quoted, tail) = rest.split_at(quoted_len(rest, b'/'));
                let source = quoted[1..].strip_suffix('/').unwrap_or_default();
                let mut flags = tail.chars().take_while(|flag| "imslux".contains(*flag));
                let prefix = if flags.any(|flag| flag == 'i') { "(?i)" } else { "" };
                Pattern::measure(&format!("{prefix}{source}"), budget)?;
                (quoted.len(), ATOM_BYTES)
            }
            '<' => (until(|c| c == '>' || c == '<' || c.is_whitespace()), ATOM_BYTES),
            '%' if rest.starts_with("%if ") => (4 + parameter_len(&rest[4..]), ATOM_BYTES),
            ':' if rest.starts_with("::") => (2 + parameter_len(&rest[2..]), ATOM_BYTES),
            '%' => {
                match ["%json", "%regex", "%llguidance"].iter().find(|k| rest.starts_with(**k)) {
                    Some(&keyword) => {
                        let text = &rest[keyword.len()..];
                        let (value, len) = json_prefix(text, budget)?;
                        match keyword {
                            "%json" => can_force &= schema::check(value, budget)?.can_force,
                            // Its automaton has a few states for each byte of its text.
                            "%regex" => budget.spend(ATOM_BYTES * len as u64)?,
                            _ => is_best_effort |= value["best_effort"] == true,
                        }
                        (keyword.len() + len, ATOM_BYTES)
                    }
                    None => (1, ATOM_BYTES),
                }
            }
            ':' => (1, RULE_BYTES),
            '(' | '[' | '{' => (1, GROUP_BYTES),
            _ if is_in_name(first) => (until(|c| !is_in_name(c)), ATOM_BYTES),
            ' ' | '\t' => (1, 0),
            _ => (first.len_utf8(), ATOM_BYTES / 4),
        };
        budget.spend(bytes)?;
        rest = &rest[len..];
    }
    Ok(Options { can_force, is_best_effort })
}

/// The length of a rule's parameter or condition at the start of `text`, as far as it counts as one
/// atom. What is left of a longer one is paid for in pieces.
fn parameter_len(text: &str) -> usize {
    let is_part = |byte: &u8| byte.is_ascii_alphanumeric() || b"_()[]:".contains(byte);
    text.bytes().take(24).take_while(is_part).count()
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_' || character == '-'
}

/// The length of a string or a pattern at the start of `text`, with both of its marks.
fn quoted_len(text: &str, mark: u8) -> usize {
    let mut bytes = text.bytes().enumerate().skip(1);
    while let Some((at, byte)) = bytes.next() {
        if byte == mark {
            return at + 1;
        } else if byte == b'\\' {
            bytes.next();
        }
    }
    text.len()
}

/// The JSON value at the start of `text`, and its length. It is paid for before it is built.
fn json_prefix(text: &str, budget: &mut Budget) -> Result<(Value, usize)> {
    let (mut len, mut depth) = (0, 0_usize);
    while let Some(byte) = text.as_bytes().get(len) {
        len += if *byte == b'"' { quoted_len(&text[len..], b'"') } else { 1 };
        match byte {
            b'{' | b'[' => depth += 1,
            b'}' | b']' if depth <= 1 => break,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        if depth > schema::MAX_NESTING {
            return Err(format!("its JSON is over the limit of {} levels", schema::MAX_NESTING));
        } else if b"{[,".contains(byte) {
            budget.spend(if *byte == b'{' { OBJECT_BYTES } else { VALUE_BYTES })?;
        }
    }
    let mut values = Deserializer::from_str(&text[..len]).into_iter();
    let value = values.next().ok_or("JSON is missing at its end")?;
    let value = value.map_err(|cause| format!("its JSON is malformed: {cause}"))?;
    Ok((value, values.byte_offset()))
}
