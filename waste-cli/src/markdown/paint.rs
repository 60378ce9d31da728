//! Writes text with the escape sequences of its style.

use std::ops::BitOr;

/// A set of a terminal's attributes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Style(u8);

impl Style {
    pub const PLAIN: Self = Self(0);
    pub const BOLD: Self = Self(1);
    pub const DIM: Self = Self(1 << 1);
    pub const ITALIC: Self = Self(1 << 2);
    pub const UNDERLINE: Self = Self(1 << 3);
    pub const STRUCK: Self = Self(1 << 4);
    /// Magenta. The colours are of the terminal's own palette, so they suit a light or a dark one.
    pub const HEADING: Self = Self(1 << 5);
    /// Cyan.
    pub const CODE: Self = Self(1 << 6);

    /// The parameter of "select graphic rendition" for each bit.
    const PARAMETERS: [&str; 7] = [";1", ";2", ";3", ";4", ";9", ";35", ";36"];
}

impl BitOr for Style {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Collects styled text. Every line ends in the plain style.
#[derive(Default)]
pub(super) struct Painter {
    text: String,
    style: Style,
    has_text_in_line: bool,
}

impl Painter {
    /// Writes `text`, and returns its length in bytes.
    pub fn paint(&mut self, text: &str, style: Style) -> usize {
        if !text.is_empty() {
            self.set(style);
            self.text += text;
            self.has_text_in_line = true;
        }
        text.len()
    }

    pub fn is_line_empty(&self) -> bool {
        !self.has_text_in_line
    }

    pub fn end_line(&mut self, has_line_feed: bool) {
        self.set(Style::PLAIN);
        self.text.extend(has_line_feed.then_some('\n'));
        self.has_text_in_line = false;
    }

    /// Moves what has been written to the end of `out`.
    pub fn flush(&mut self, out: &mut String) {
        out.push_str(&self.text);
        self.text.clear();
    }

    fn set(&mut self, style: Style) {
        if std::mem::replace(&mut self.style, style) != style {
            let bits = (0..Style::PARAMETERS.len()).filter(|bit| (style.0 >> bit) & 1 == 1);
            self.text += "\x1b[0";
            self.text.extend(bits.map(|bit| Style::PARAMETERS[bit]));
            self.text.push('m');
        }
    }
}
