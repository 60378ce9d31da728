//! Reads entries from a terminal, with editing, several lines and a history.

use std::io;

use anyhow::Result;
use rustyline::config::Behavior;
use rustyline::error::ReadlineError;
use rustyline::history::MemHistory;
use rustyline::{Cmd, CompletionType, Config, Editor, KeyCode, KeyEvent, Modifiers};

use super::PROMPT;
use super::command::Command;
use super::completion::Completion;
use crate::environment;
use crate::input::history::{HistoryFile, MAX_ENTRIES, MAX_ENTRY_BYTES};
use crate::output::notice;

/// The prompt for each further line of an entry.
const MORE: &str = "... ";
const QUOTES: &str = "\"\"\"";

/// What has been typed for one message or command.
#[derive(Default)]
pub struct Entry {
    pub text: String,
    /// Whether all of it stood between triple quotes, and so is a message whatever it starts with.
    pub is_quoted: bool,
}

pub struct Terminal {
    editor: Editor<Completion, MemHistory>,
    history: Option<HistoryFile>,
}

impl Terminal {
    pub fn new(keeps_history: bool) -> Result<Self> {
        // Editing stays on the terminal even when the replies go to a file.
        let config = Config::builder().behavior(Behavior::PreferTerm);
        let config = config.completion_type(CompletionType::List).max_history_size(MAX_ENTRIES)?;
        let config = config.build();
        let history = MemHistory::with_config(&config);
        let mut editor = Editor::with_history(config, history)?;
        editor.set_helper(Some(Completion));
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);

        let store = environment::store().ok().filter(|_| keeps_history);
        let history = store.map(|store| HistoryFile::in_folder(store.root()));
        let mut terminal = Self { editor, history };
        for entry in terminal.with_history(HistoryFile::read).unwrap_or_default() {
            terminal.editor.add_history_entry(entry)?;
        }
        Ok(terminal)
    }

    /// Reads the next entry, which is empty if it was abandoned, and `None` after Ctrl-D.
    pub fn read(&mut self) -> io::Result<Option<Entry>> {
        let mut typed = match self.editor.readline(PROMPT) {
            Ok(line) => line,
            Err(ReadlineError::Eof) => return Ok(None),
            Err(ReadlineError::Interrupted) => {
                notice("Ctrl-D or /exit leaves");
                return Ok(Some(Entry::default()));
            }
            Err(error) => return Err(to_io(error)),
        };
        let (command, body) = split_command(&typed);
        let (command, may_go_on) = (command.to_owned(), !body.trim_start().starts_with('/'));
        let mut quoted = body.trim_start().strip_prefix(QUOTES).map(str::to_owned);
        // Text that goes on after its quotes have closed is code, and stays as it is.
        quoted.take_if(|text| closed(text).unwrap_or(text).contains(QUOTES));
        loop {
            match &quoted {
                Some(text) if closed(text).is_none() => {}
                None if may_go_on && typed.ends_with('\\') => typed.truncate(typed.len() - 1),
                _ => break,
            }
            match self.editor.readline(MORE) {
                Ok(line) => {
                    let line = format!("\n{line}");
                    typed += &line;
                    quoted.iter_mut().for_each(|text| *text += &line);
                }
                Err(ReadlineError::Eof | ReadlineError::Interrupted) => {
                    self.remember(&typed);
                    notice("that text is not sent");
                    return Ok(Some(Entry::default()));
                }
                Err(error) => {
                    self.remember(&typed);
                    return Err(to_io(error));
                }
            }
        }
        self.remember(&typed);
        Ok(Some(match quoted.as_deref().and_then(closed) {
            Some(text) => {
                Entry { is_quoted: command.is_empty(), text: command + text.trim_matches('\n') }
            }
            None => Entry { text: typed, is_quoted: false },
        }))
    }

    /// Adds to the history. As in a shell, an entry that starts with a space stays out of the file.
    fn remember(&mut self, typed: &str) {
        if typed.trim().is_empty() || typed.len() > MAX_ENTRY_BYTES {
            return;
        }
        // A history in memory cannot fail.
        let _ = self.editor.add_history_entry(typed);
        if !typed.starts_with(' ') {
            self.with_history(|history| history.add(typed));
        }
    }

    /// Uses the file of the history. After a failure the chat goes on without it.
    fn with_history<T>(&mut self, work: impl FnOnce(&HistoryFile) -> Result<T>) -> Option<T> {
        let history = self.history.take()?;
        let outcome = work(&history).inspect_err(|cause| {
            let path = history.path().display();
            notice(format_args!("warning: {path}: {cause:#}; this chat adds nothing to it"));
        });
        self.history = outcome.is_ok().then_some(history);
        outcome.ok()
    }
}

/// Divides `/system`, which alone among the commands takes several lines, from the text that follows it.
fn split_command(typed: &str) -> (&str, &str) {
    match typed.trim_start().split_once(' ') {
        Some((word, rest)) if Command::named(word) == Some(Command::System) => {
            typed.split_at(typed.len() - rest.len())
        }
        _ => ("", typed),
    }
}

/// The text before the triple quotes that it ends with.
fn closed(text: &str) -> Option<&str> {
    text.trim_end().strip_suffix(QUOTES)
}

fn to_io(error: ReadlineError) -> io::Error {
    match error {
        ReadlineError::Io(error) => error,
        error => io::Error::other(error),
    }
}
