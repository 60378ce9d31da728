//! Errors of grammars, in words that make sense without knowing llguidance.

use std::fmt::Display;

use super::budget::{MOST_ROW_ITEMS, MOST_SYMBOLS};
use crate::Error;

pub(super) fn failure(cause: impl Display) -> Error {
    let reason = cause.to_string();
    // The lines between these quote the grammar.
    let lines =
        reason.lines().enumerate().filter(|(n, line)| *n == 0 || line.starts_with("error: "));
    let lines: Vec<_> = lines.map(|(_, line)| line.trim_start_matches("error: ")).collect();
    let reason: String = lines.join(" ").chars().take(500).collect();
    match limit_behind(&reason) {
        Some(limit) => Error::Grammar { reason: format!("it is over {limit} ({reason})") },
        None => Error::Grammar { reason },
    }
}

/// The limit that one of llguidance's messages is about.
fn limit_behind(message: &str) -> Option<String> {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
    if says(&["Current row has"]) {
        Some(format!("the limit of {MOST_ROW_ITEMS} ways to continue at one place"))
    } else if says(&["number of symbols"]) {
        Some(format!("the limit of {MOST_SYMBOLS} symbols"))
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
