//! Errors of grammars, in words that make sense without knowing llguidance.

use std::fmt::Display;

use super::budget::{MAX_ROW_ITEMS, MAX_SYMBOLS};

/// A grammar is malformed, is over a limit, or has no way to go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the grammar cannot be enforced: {reason}")]
#[non_exhaustive]
pub struct GrammarError {
    /// What is wrong with the grammar.
    pub reason: String,
}

impl GrammarError {
    /// Whether one of the limits is the cause, as opposed to a token that the grammar forbids.
    pub(super) fn is_over_limit(&self) -> bool {
        self.reason.contains("it is over the limit")
    }
}

pub(super) type Result<T> = std::result::Result<T, GrammarError>;

/// Shortens a message to its cause, and names the limit behind it if there is one.
pub(super) fn explain(cause: impl Display) -> GrammarError {
    let reason = cause.to_string();
    // The other lines only quote the grammar.
    let lines =
        reason.lines().enumerate().filter(|(n, line)| *n == 0 || line.starts_with("error: "));
    let lines: Vec<_> = lines.map(|(_, line)| line.trim_start_matches("error: ")).collect();
    let reason: String = lines.join(" ").chars().take(500).collect();
    match limit_behind(&reason) {
        Some(limit) => GrammarError { reason: format!("it is over {limit} ({reason})") },
        None => GrammarError { reason },
    }
}

/// The limit that one of llguidance's messages is about.
fn limit_behind(message: &str) -> Option<String> {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
    if says(&["Current row has"]) {
        Some(format!("the limit of {MAX_ROW_ITEMS} ways to continue at one place"))
    } else if says(&["number of symbols"]) {
        Some(format!("the limit of {MAX_SYMBOLS} symbols"))
    } else if says(&["lark grammar too deeply nested"]) {
        Some("the limit of 30 levels of groups".into())
    } else if says(&["too many states"]) {
        Some("the limit of memory for a grammar".into())
    } else if says(&["Too many items"]) {
        Some("the limit of work for one token".into())
    } else if says(&["schema too large", "intersection stack level"]) {
        Some("the limit of work for combining schemas".into())
    } else if says(&[
        "too many expressions",
        "fuel exhausted",
        "initial lexer configuration",
        "lexer precomputation",
        "Unable to determine if regex",
        "can't determine if patternProperty",
    ]) {
        Some("the limit of work for patterns and strings".into())
    } else {
        None
    }
}
