//! Reads the markup within a line: emphasis, code, links and the cells of tables.
//!
//! Whether a marker is markup depends on a later one that closes it, which may be a minute away.
//!
//! - `**`, `~~` and backticks nearly always are. They are hidden at once, and one that is never closed
//!   is shown at the end of its line.
//! - `*`, `_` and `[` are often plain text, as in `*args`. They are hidden only if they are closed within
//!   the [lookahead](super::LOOKAHEAD). A longer span has its style, and keeps its markers.

use super::{Ahead, Painter, Style};

/// Python's name for keyword arguments, which follows `**` as plain text.
const KEYWORD_ARGUMENTS: &str = "kwargs";

/// A marker that has not been closed yet.
#[derive(Clone, Copy)]
struct Span {
    marker: char,
    length: usize,
    style: Style,
    is_hidden: bool,
}

/// The state of one line of prose. No span outlasts it.
#[derive(Default)]
pub(super) struct Inline {
    style: Style,
    is_table_row: bool,
    previous: Option<char>,
    /// It has at most one span of each kind, and a span of code is the last.
    spans: Vec<Span>,
    /// The parentheses that are open in the address of a link.
    address_depth: usize,
    /// The characters that were hidden in this cell of a table. Spaces make up for them.
    hidden: usize,
}

impl Inline {
    pub fn new(style: Style) -> Self {
        Self { style, ..Self::default() }
    }

    pub fn table_row() -> Self {
        Self { is_table_row: true, ..Self::default() }
    }

    /// Reads and shows a character or a marker, and returns its length in bytes.
    pub fn read(&mut self, ahead: Ahead, painter: &mut Painter) -> Option<usize> {
        let first = ahead.at(0)?;
        let character = &ahead.text[..first.len_utf8()];
        let is_in_code = self.spans.last().is_some_and(|span| span.marker == '`');
        let used = match first {
            _ if self.address_depth > 0 => {
                self.address_depth += usize::from(first == '(');
                self.address_depth -= usize::from(first == ')');
                painter.paint(character, Style::DIM)
            }
            '`' => self.read_backticks(ahead, is_in_code, painter)?,
            _ if is_in_code => self.show(character, painter),
            '*' | '_' | '~' => self.read_emphasis(ahead, first, painter)?,
            '[' => self.read_link_start(ahead, painter)?,
            ']' if self.find('[', 1).is_some() => self.read_link_end(ahead, painter)?,
            // Other backslashes are more often those of TeX or of a path than escapes.
            '\\' if matches!(ahead.at(1)?, '*' | '_' | '`') => {
                self.hidden += 1;
                1 + self.show(&ahead.text[1..2], painter)
            }
            '|' if self.is_table_row && self.previous != Some('\\') => {
                self.end(painter);
                painter.paint(&" ".repeat(std::mem::take(&mut self.hidden)), Style::PLAIN);
                painter.paint(character, Style::DIM)
            }
            _ => self.show(character, painter),
        };
        self.previous = ahead.text[..used].chars().next_back();
        Some(used)
    }

    /// Ends the line or the cell, and shows the hidden markers that were never closed.
    pub fn end(&mut self, painter: &mut Painter) {
        for span in self.spans.drain(..).filter(|span| span.is_hidden) {
            self.hidden -= painter.paint(&span.marker.to_string().repeat(span.length), Style::DIM);
        }
    }

    fn read_backticks(
        &mut self,
        ahead: Ahead,
        is_in_code: bool,
        painter: &mut Painter,
    ) -> Option<usize> {
        let (length, next) = ahead.run('`')?;
        let is_apostrophe = self.previous.is_some_and(|c| c.is_ascii_alphanumeric());
        let is_alone = next == '\n' || (length == 1 && next.is_whitespace());
        if let Some(index) = self.find('`', length) {
            self.close(index, painter);
        } else if is_in_code || is_apostrophe || is_alone {
            self.show(&ahead.text[..length], painter);
        } else {
            self.open(Span { marker: '`', length, style: Style::CODE, is_hidden: true }, painter);
        }
        Some(length)
    }

    fn read_emphasis(
        &mut self,
        ahead: Ahead,
        marker: char,
        painter: &mut Painter,
    ) -> Option<usize> {
        let (length, next) = ahead.run(marker)?;
        let parts: &[(usize, Style)] = match (marker, length) {
            ('~', 2) => &[(2, Style::STRUCK)],
            ('*' | '_', 1) => &[(1, Style::ITALIC)],
            ('*' | '_', 2) => &[(2, Style::BOLD)],
            ('*' | '_', 3) => &[(2, Style::BOLD), (1, Style::ITALIC)],
            _ => &[],
        };
        let open = parts.iter().filter(|(length, _)| self.find(marker, *length).is_some()).count();
        if open > 0 && open == parts.len() && can_close(marker, self.previous, next) {
            for &(length, _) in parts {
                self.close(self.find(marker, length).expect("it was counted"), painter);
            }
            return Some(length);
        }
        let may_open = !parts.is_empty() && open == 0 && can_open(marker, self.previous, next);
        match if may_open { self.judge(ahead.skip(length), marker, length)? } else { Role::Text } {
            Role::Text => _ = self.show(&ahead.text[..length], painter),
            role => {
                for &(length, style) in parts {
                    let is_hidden = role == Role::Markup;
                    self.open(Span { marker, length, style, is_hidden }, painter);
                }
            }
        }
        Some(length)
    }

    /// Decides on a run of markers that could open emphasis, from the text that follows it.
    fn judge(&self, rest: Ahead, marker: char, length: usize) -> Option<Role> {
        if marker != '_' && length > 1 {
            return match rest.text {
                text if text.starts_with(KEYWORD_ARGUMENTS) => Some(Role::Text),
                text if KEYWORD_ARGUMENTS.starts_with(text) && !rest.is_complete => None,
                _ => Some(Role::Markup),
            };
        } else if marker == '*' && self.previous.is_none() && rest.at(0)?.is_uppercase() {
            // A whole sentence in italics starts like this.
            return Some(Role::Markup);
        }
        let mut previous = None;
        for (offset, character) in rest.text.char_indices() {
            if character == marker && previous != Some(marker) {
                let (run, next) = rest.skip(offset).run(marker)?;
                if (run == length || run == 3) && can_close(marker, previous, next) {
                    // Python has many names such as `__init__`.
                    let is_name = |c: char| c.is_ascii_lowercase() || c == '_';
                    let is_special_name = length == 2 && rest.text[..offset].chars().all(is_name);
                    return Some(if is_special_name { Role::Text } else { Role::Markup });
                }
            }
            previous = Some(character);
        }
        match rest.is_complete {
            true => Some(Role::Text),
            false => rest.is_past_lookahead().then_some(Role::Unknown),
        }
    }

    fn read_link_start(&mut self, ahead: Ahead, painter: &mut Painter) -> Option<usize> {
        let is_index =
            self.previous.is_some_and(|c| c.is_ascii_alphanumeric() || "_)]!\\".contains(c));
        let rest = ahead.skip(1);
        let role = match rest.text.find(['[', ']']) {
            _ if is_index || self.find('[', 1).is_some() => Role::Text,
            Some(end) if rest.at(end)? == ']' && rest.at(end + 1)? == '(' => Role::Markup,
            None if !rest.is_complete => rest.is_past_lookahead().then_some(Role::Unknown)?,
            _ => Role::Text,
        };
        let span = |style, is_hidden| Span { marker: '[', length: 1, style, is_hidden };
        match role {
            Role::Markup => self.open(span(Style::UNDERLINE, true), painter),
            Role::Unknown => self.open(span(Style::PLAIN, false), painter),
            Role::Text => _ = self.show("[", painter),
        }
        Some(1)
    }

    /// A link is shown as its text and then its address, so that it cannot pretend to lead elsewhere.
    fn read_link_end(&mut self, ahead: Ahead, painter: &mut Painter) -> Option<usize> {
        let (index, has_address) = (self.find('[', 1)?, ahead.at(1)? == '(');
        let is_hidden = self.spans[index].is_hidden;
        if has_address || !is_hidden {
            self.spans.remove(index);
        }
        self.show(if has_address && is_hidden { " " } else { "]" }, painter);
        self.address_depth = usize::from(has_address);
        Some(1 + painter.paint(if has_address { "(" } else { "" }, Style::DIM))
    }

    fn find(&self, marker: char, length: usize) -> Option<usize> {
        self.spans.iter().position(|span| (span.marker, span.length) == (marker, length))
    }

    fn open(&mut self, span: Span, painter: &mut Painter) {
        self.show_marker(span, painter);
        self.spans.push(span);
    }

    fn close(&mut self, index: usize, painter: &mut Painter) {
        let span = self.spans.remove(index);
        self.show_marker(span, painter);
    }

    fn show_marker(&mut self, span: Span, painter: &mut Painter) {
        if span.is_hidden {
            self.hidden += span.length;
        } else {
            self.show(&span.marker.to_string().repeat(span.length), painter);
        }
    }

    fn show(&self, text: &str, painter: &mut Painter) -> usize {
        painter.paint(text, self.spans.iter().fold(self.style, |all, span| all | span.style))
    }
}

/// What an opening marker is taken for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Markup,
    Text,
    /// It was not closed within the lookahead, and the line goes on.
    Unknown,
}

/// Whether markers between these characters can start emphasis. This is stricter than CommonMark, so
/// that `2*3*4`, `(a+b)**2`, `*.rs` and `src/**/lib.rs` stay as they are.
fn can_open(marker: char, previous: Option<char>, next: char) -> bool {
    let follows_gap = previous.is_none_or(|previous| {
        // Chinese and Japanese have no spaces between words.
        let is_unspaced = !previous.is_ascii() && (marker != '_' || !previous.is_alphanumeric());
        let is_punctuation = "([\"'|:-*_~".contains(previous) && previous != marker;
        previous.is_whitespace() || is_unspaced || is_punctuation
    });
    follows_gap && !next.is_whitespace() && !"./,;:)]}=|".contains(next)
}

fn can_close(marker: char, previous: Option<char>, next: char) -> bool {
    previous.is_some_and(|c| !c.is_whitespace()) && (marker != '_' || !next.is_alphanumeric())
}
