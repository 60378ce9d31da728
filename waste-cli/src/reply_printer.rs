//! Streams a reply: its text to standard output, and its thoughts to standard error.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use console::Term;
use waste_model::ReplyDelta;

use crate::markdown::Styler;
use crate::output::{self, notice, sanitize};
use crate::{environment, progress};

const DIM: &str = "\x1b[2m";
const NORMAL: &str = "\x1b[22m";

pub struct ReplyPrinter<'a> {
    /// What goes before the text. It waits for the first token, since the progress bar needs its line.
    echo: &'a str,
    styler: Option<Styler>,
    dims_thoughts: bool,
    has_started: bool,
    is_thinking: bool,
}

impl<'a> ReplyPrinter<'a> {
    /// A printer that shows a text which `is_markdown` in styles, if it goes to a terminal that takes them.
    pub fn new(echo: &'a str, is_markdown: bool) -> Self {
        let is_styled = is_markdown && takes_styles(io::stdout().is_terminal(), Term::stdout);
        Self {
            echo,
            styler: is_styled.then(Styler::new),
            dims_thoughts: takes_styles(io::stderr().is_terminal(), Term::stderr),
            has_started: false,
            is_thinking: false,
        }
    }

    /// Goes on in any block of code that the `earlier` text of the same reply has left open.
    pub fn go_on_from(&mut self, earlier: &str) {
        let fences = earlier.lines().filter(|line| line.trim_start().starts_with("```"));
        if let Some(styler) = self.styler.as_mut().filter(|_| fences.count() % 2 == 1) {
            styler.push("```\n", &mut String::new());
        }
    }

    pub fn show(&mut self, delta: ReplyDelta) -> Result<()> {
        self.show_thoughts(delta.reasoning);
        if !delta.text.is_empty() {
            self.end_thoughts();
        }
        if !std::mem::replace(&mut self.has_started, true) {
            output::write(self.echo)?;
        }
        let Some(styler) = &mut self.styler else { return output::write(delta.text) };
        let mut styled = String::new();
        styler.push(delta.text, &mut styled);
        output::write_unchanged(styled.as_bytes())
    }

    /// Prints what has been held back, and ends the line if the reply has begun.
    pub fn finish(mut self) -> Result<()> {
        self.end_thoughts();
        if !self.has_started {
            return Ok(());
        }
        let mut rest = String::new();
        self.styler.iter_mut().for_each(|styler| styler.finish(&mut rest));
        output::write_unchanged((rest + "\n").as_bytes())
    }

    fn show_thoughts(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        if !std::mem::replace(&mut self.is_thinking, true) {
            notice("[thinking]");
        }
        progress::clear();
        // Each piece ends its style, so that none is left on if the process is killed.
        let (on, off) = if self.dims_thoughts { (DIM, NORMAL) } else { ("", "") };
        let _ = io::stderr().write_all([on, &sanitize(text), off].concat().as_bytes());
    }

    fn end_thoughts(&mut self) {
        if std::mem::take(&mut self.is_thinking) {
            notice("\n[end of thinking]");
        }
    }
}

/// Prints a notice of our own words, dimmed if the terminal takes styles.
pub fn dim_notice(text: &str) {
    let dims = takes_styles(io::stderr().is_terminal(), Term::stderr);
    let (on, off) = if dims { (DIM, NORMAL) } else { ("", "") };
    progress::clear();
    let _ = io::stderr().write_all([on, text, off, "\n"].concat().as_bytes());
}

fn takes_styles(is_terminal: bool, term: fn() -> Term) -> bool {
    // A console of Windows has to be switched to escape sequences, which asking for its colours does.
    is_terminal
        && environment::allows_styles()
        && (!cfg!(windows) || term().features().colors_supported())
}
