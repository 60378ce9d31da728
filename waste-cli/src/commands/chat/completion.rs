//! Completes commands and what follows them, when Tab is pressed.

use rustyline::completion::{Completer, Pair};
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::validate::Validator;
use rustyline::{Context, Helper};

use super::command::{COMMANDS, Command, THINKING};
use crate::commands::reply_settings;
use crate::input::paths;

pub struct Completion;

impl Completer for Completion {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        cursor: usize,
        _: &Context<'_>,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        let typed = line[..cursor].trim_start();
        let (start, candidates) = match typed.split_once(' ') {
            None if typed.starts_with('/') => {
                let space = |argument: &str| if argument.is_empty() { "" } else { " " };
                let names =
                    COMMANDS.map(|(_, name, argument, _)| format!("/{name}{}", space(argument)));
                (cursor - typed.len(), words(typed, names))
            }
            None => (cursor, Vec::new()),
            Some((word, rest)) => {
                let rest = rest.trim_start();
                let (start, candidates) = match Command::named(word) {
                    Some(Command::Think) => (0, words(rest, THINKING.map(String::from))),
                    Some(Command::Set) => {
                        (0, words(rest, reply_settings::NAMES.map(|name| format!("{name} "))))
                    }
                    Some(command) if command.takes_file() => paths::complete(rest),
                    _ => (0, Vec::new()),
                };
                (cursor - rest.len() + start, candidates)
            }
        };
        let pair = |(display, replacement)| Pair { display, replacement };
        Ok((start, candidates.into_iter().map(pair).collect()))
    }
}

/// The `known` words that start with `typed`, each as it is shown and as it is put in.
fn words(typed: &str, known: impl IntoIterator<Item = String>) -> Vec<(String, String)> {
    let typed = typed.to_ascii_lowercase();
    let matching = known.into_iter().filter(|word| word.starts_with(&typed));
    matching.map(|word| (word.trim_end().into(), word)).collect()
}

impl Hinter for Completion {
    type Hint = String;
}

impl Highlighter for Completion {}

impl Validator for Completion {}

impl Helper for Completion {}
