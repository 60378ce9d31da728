//! Where a chat's entries come from: a terminal, or the lines of a pipe.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};

use super::PROMPT;
use super::command::Input;
use super::terminal::{Entry, Terminal};
use crate::args::Chat;
use crate::input::Lines;
use crate::output::notice;
use crate::{environment, output};

pub enum Reader {
    Terminal(Box<Terminal>),
    /// `lines` is opened after the first prompt is printed, since opening it waits for input.
    Pipe {
        lines: Option<Lines>,
        prompt: &'static str,
    },
}

impl Reader {
    pub fn new(args: &Chat) -> Result<Self> {
        if !io::stdin().is_terminal() {
            let prompt = if args.shared.json { "" } else { PROMPT };
            return Ok(Self::Pipe { lines: None, prompt });
        }
        let keeps_history = !args.no_history && !environment::no_history();
        Ok(Self::Terminal(Terminal::new(keeps_history)?.into()))
    }

    /// Reads the next input, which is nothing if it was abandoned, unreadable or a mistaken command.
    pub fn next(&mut self, max_bytes: usize) -> Result<Option<Input>> {
        let entry = match self {
            Self::Terminal(terminal) => terminal.read(),
            Self::Pipe { lines, prompt } => {
                output::write(*prompt)?;
                let lines = match lines {
                    Some(lines) => lines,
                    None => lines.insert(Lines::new().context("standard input")?),
                };
                let line = lines.next(max_bytes);
                if matches!(line, Ok(None)) && !prompt.is_empty() {
                    output::write("\n")?;
                }
                line.map(|line| line.map(|text| Entry { text, is_quoted: false }))
            }
        };
        let entry = match entry {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                notice(format_args!("error: {error}; that line is dropped"));
                Some(Entry::default())
            }
            other => other.context("standard input")?,
        };
        Ok(entry.map(|Entry { text, is_quoted }| match is_quoted && !text.trim().is_empty() {
            true => Input::Message(text),
            false => {
                Input::parse(text).inspect_err(|error| notice(error)).unwrap_or(Input::Nothing)
            }
        }))
    }
}
