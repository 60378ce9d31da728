//! Reads the start of a line: headings, lists, quotes, rules, tables and blocks of code.

use super::{Ahead, Inline, Painter, Style};

const BLANKS: [char; 2] = [' ', '\t'];
/// Outside a list, a line that is indented by this many columns is code.
const CODE_INDENT: usize = 4;
const RULE_WIDTH: usize = 40;

/// What follows the markers at the start of a line.
pub(super) enum Content {
    Prose(Inline),
    /// Text in which nothing is markup.
    Verbatim(Style),
    /// What follows a fence, such as the name of a language. If that is nothing, the line is left out.
    Fence,
}

/// The bytes that were read, and the line's content unless more markers may come first.
type Step = (usize, Option<Content>);

/// The fence that opened a block of code.
#[derive(Clone, Copy)]
struct Fence {
    marker: char,
    length: usize,
    /// Its column. The lines of the code lose that much indentation, so that they can be copied.
    indent: usize,
    /// The quotes that it is in.
    quotes: usize,
}

/// What earlier lines and markers mean for the start of this line.
#[derive(Default)]
pub(super) struct Blocks {
    fence: Option<Fence>,
    is_in_list: bool,
    /// The markers of quotes in this line so far.
    quotes: usize,
    /// The columns that bullets have taken since the last of them.
    column: usize,
}

impl Blocks {
    pub fn end_line(&mut self) {
        (self.quotes, self.column) = (0, 0);
    }

    /// Reads and shows one marker, or finds where the content starts.
    pub fn read(&mut self, ahead: Ahead, painter: &mut Painter) -> Option<Step> {
        if let Some(fence) = self.fence {
            return self.read_code(fence, ahead, painter);
        }
        let indent = indentation(ahead.text);
        let body = ahead.skip(indent.len());
        let first = body.at(0)?;
        if first == '\n' || (columns(indent) >= CODE_INDENT && !self.is_in_list) {
            return Some((0, Some(Content::Verbatim(Style::PLAIN))));
        }
        let marker = Marker::read(body, first)?;
        let starts_item = matches!(marker, Marker::Bullet) || first.is_ascii_digit();
        self.is_in_list = starts_item || (self.is_in_list && self.column + indent.len() > 0);
        if !matches!(marker, Marker::Fence { .. }) {
            painter.paint(indent, Style::PLAIN);
        }
        let (used, content) = match marker {
            Marker::Fence { length } => {
                let indent = self.column + columns(indent);
                self.fence = Some(Fence { marker: first, length, indent, quotes: self.quotes });
                (length, Some(Content::Fence))
            }
            Marker::Heading { level } => {
                let line = if level == 1 { Style::UNDERLINE } else { Style::PLAIN };
                (level + 1, Some(Content::Prose(Inline::new(Style::BOLD | Style::HEADING | line))))
            }
            Marker::Rule => {
                painter.paint(&"─".repeat(RULE_WIDTH), Style::DIM);
                (body.text.len(), Some(Content::Verbatim(Style::PLAIN)))
            }
            Marker::Bullet => {
                painter.paint("• ", Style::PLAIN);
                self.column += columns(indent) + 2;
                (2, None)
            }
            Marker::Quote => {
                painter.paint("│ ", Style::DIM);
                (self.quotes, self.column) = (self.quotes + 1, 0);
                (body.text.len().min(2), None)
            }
            Marker::None if first == '|' => (0, Some(Content::Prose(Inline::table_row()))),
            Marker::None => (0, Some(Content::Prose(Inline::new(Style::PLAIN)))),
        };
        Some((indent.len() + used, content))
    }

    /// Reads the start of a line in a fenced block, which is code or the closing fence.
    fn read_code(&mut self, fence: Fence, ahead: Ahead, painter: &mut Painter) -> Option<Step> {
        let mut line = ahead;
        for _ in 0..fence.quotes {
            line = line.skip(indentation(line.text).len());
            if line.at(0)? != '>' {
                // The code ends with the quote that it is in.
                self.fence = None;
                return self.read(ahead, painter);
            }
            line = line.skip(if line.at(1)? == ' ' { 2 } else { 1 });
        }
        let indent = indentation(line.text);
        let body = line.skip(indent.len());
        let (length, _) = body.run(fence.marker)?;
        if length >= fence.length && columns(indent) < fence.indent + CODE_INDENT {
            let rest = body.skip(length);
            if rest.at(indentation(rest.text).len())? == '\n' {
                self.fence = None;
                return Some((ahead.text.len(), Some(Content::Fence)));
            }
        }
        let dropped = (0..=indent.len()).rfind(|&end| columns(&indent[..end]) <= fence.indent);
        let used = ahead.text.len() - line.text.len() + dropped.unwrap_or(0);
        Some((used, Some(Content::Verbatim(Style::CODE))))
    }
}

/// What a line starts with, after its indentation.
enum Marker {
    Fence { length: usize },
    Heading { level: usize },
    Rule,
    Bullet,
    Quote,
    None,
}

impl Marker {
    fn read(body: Ahead, first: char) -> Option<Self> {
        let may_be_rule = matches!(first, '-' | '*' | '_')
            && body.text.chars().all(|c| c == first || BLANKS.contains(&c));
        if may_be_rule && !body.is_complete {
            return None;
        } else if may_be_rule && body.text.matches(first).count() >= 3 {
            return Some(Self::Rule);
        }
        Some(match first {
            '-' | '*' | '+' if BLANKS.contains(&body.at(1)?) => Self::Bullet,
            '>' if matches!(body.at(1)?, ' ' | '\n') => Self::Quote,
            '#' => match body.run(first)? {
                (level @ ..=6, ' ') => Self::Heading { level },
                _ => Self::None,
            },
            '`' | '~' => match body.run(first)? {
                (..3, _) => Self::None,
                // With another backtick in the line, this is inline code.
                (length, _) if body.text[length..].contains('`') => Self::None,
                (length, _) if body.is_complete || body.is_past_lookahead() => {
                    Self::Fence { length }
                }
                _ => return None,
            },
            _ => Self::None,
        })
    }
}

fn indentation(text: &str) -> &str {
    &text[..text.len() - text.trim_start_matches(BLANKS).len()]
}

fn columns(indent: &str) -> usize {
    indent.bytes().fold(0, |column, blank| column + if blank == b'\t' { 4 - column % 4 } else { 1 })
}
