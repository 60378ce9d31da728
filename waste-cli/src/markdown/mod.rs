//! Styles Markdown for a terminal while it streams.
//!
//! A reply may take seconds for each token, so nothing waits for the end of a line, and nothing is
//! redrawn. [`block`] reads the start of each line, [`inline`] reads the rest, and [`paint`] writes the
//! escape sequences. The first two hold back characters only while their meaning is open.

mod block;
mod inline;
mod paint;
#[cfg(test)]
mod tests;

use self::block::{Blocks, Content};
use self::inline::Inline;
use self::paint::{Painter, Style};
use crate::output::sanitize;

/// How many characters are read past a marker that is often plain text, to find out whether it is markup.
const LOOKAHEAD: usize = 24;
/// No more bytes than this are held back, even of a run of spaces or markers.
const MOST_HELD: usize = 256;

/// Turns the pieces of a reply into styled text. The result does not depend on how the reply is cut.
#[derive(Default)]
pub struct Styler {
    /// The characters of this line whose meaning is still open.
    held: String,
    blocks: Blocks,
    /// What this line holds, once its start has been read.
    content: Option<Content>,
    painter: Painter,
}

impl Styler {
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends to `out` what can be shown now. Its only control characters are line feeds, tabs and those
    /// that set a style. A style may stay set until the end of the line, or until [`finish`](Self::finish).
    pub fn push(&mut self, text: &str, out: &mut String) {
        for character in sanitize(text).chars() {
            if character == '\n' {
                self.end_line(true);
            } else {
                self.held.push(character);
                while self.step(self.held.len() > MOST_HELD) {}
            }
        }
        self.painter.flush(out);
    }

    /// Appends what was held back and resets the terminal's style. The next text starts a new reply.
    pub fn finish(&mut self, out: &mut String) {
        self.end_line(false);
        self.painter.flush(out);
        *self = Self::new();
    }

    fn end_line(&mut self, has_line_feed: bool) {
        while self.step(true) {}
        let content = self.content.take();
        let is_fence = matches!(content, Some(Content::Fence));
        if let Some(Content::Prose(mut inline)) = content {
            inline.end(&mut self.painter);
        }
        let is_left_out = is_fence && self.painter.is_line_empty();
        self.painter.end_line(has_line_feed && !is_left_out);
        self.blocks.end_line();
    }

    /// Shows the start of what is held. It returns false if there is nothing, or if that has to wait.
    fn step(&mut self, is_complete: bool) -> bool {
        let (ahead, painter) = (Ahead { text: &self.held, is_complete }, &mut self.painter);
        let used = match &mut self.content {
            None => self.blocks.read(ahead, painter).map(|(used, content)| {
                self.content = content;
                used
            }),
            Some(_) if ahead.text.is_empty() => None,
            Some(Content::Prose(inline)) => inline.read(ahead, painter),
            Some(Content::Verbatim(style)) => Some(painter.paint(ahead.text, *style)),
            Some(Content::Fence) => Some(painter.paint(ahead.text, Style::DIM)),
        };
        used.map(|used| self.held.replace_range(..used, "")).is_some()
    }
}

/// The part of a line that has arrived and is not shown yet. A function that reads it returns `None` to
/// wait for more, which it never does once the line is complete.
#[derive(Clone, Copy)]
struct Ahead<'a> {
    text: &'a str,
    is_complete: bool,
}

impl Ahead<'_> {
    /// The character at this byte, or a line feed past the end of a complete line.
    fn at(self, offset: usize) -> Option<char> {
        self.text[offset..].chars().next().or(self.is_complete.then_some('\n'))
    }

    fn skip(self, bytes: usize) -> Self {
        Self { text: &self.text[bytes..], ..self }
    }

    /// The length of the run of the ASCII character `marker` at the start, and the character after it.
    fn run(self, marker: char) -> Option<(usize, char)> {
        let length = self.text.len() - self.text.trim_start_matches(marker).len();
        Some((length, self.at(length)?))
    }

    fn is_past_lookahead(self) -> bool {
        self.text.chars().count() > LOOKAHEAD
    }
}
