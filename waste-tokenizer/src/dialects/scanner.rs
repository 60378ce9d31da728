//! Finds markers in a reply while it grows.
//!
//! A vocabulary may have a marker as a control token, as an ordinary token or only as plain text,
//! and a marker such as `<｜DSML｜invoke` mixes the kinds. So the reply is kept as one string, in
//! which a flag precedes the name of each control token, and a marker is looked for in the same form.
//! Text that merely spells a control token is therefore never taken for it.

use std::ops::Range;

use crate::text::Encoder;

/// A Unicode noncharacter that precedes the name of a control token.
const FLAG: &str = "\u{fdd0}";
/// The form that the same character takes when the model writes it as text.
const ESCAPED_FLAG: &str = "\u{fdd0}\u{fdd1}";

/// Returns `marker` in the form that it has in a [`Scanner`].
pub(super) fn flagged(encoder: &Encoder, marker: &str) -> String {
    let mut flagged = String::new();
    for (text, control) in encoder.controls.split(marker) {
        flagged += text;
        if let Some(name) = control.and_then(|id| encoder.token_bytes(id)) {
            flagged += FLAG;
            flagged += &String::from_utf8_lossy(name);
        }
    }
    flagged
}

/// A marker that has been found and passed.
pub(super) struct Found {
    /// Its place in the list of those that were looked for.
    pub which: usize,
    /// The position at which it starts.
    pub start: usize,
}

/// How far a step of reading has got.
pub(super) enum Progress<T> {
    Done(T),
    /// More of the reply is needed.
    Pending,
    /// The reply does not have the expected form.
    Mismatch,
}

/// The reply so far, and a cursor that moves through it once. An empty marker never matches.
#[derive(Default)]
pub(super) struct Scanner {
    text: String,
    cursor: usize,
}

impl Scanner {
    pub fn push(&mut self, text: &str) {
        self.text += &text.replace(FLAG, ESCAPED_FLAG);
    }

    /// Records that the next text is the name of a control token.
    pub fn push_flag(&mut self) {
        self.text += FLAG;
    }

    pub fn cursor(&self) -> usize {
        self.cursor
    }

    pub fn end(&self) -> usize {
        self.text.len()
    }

    /// Moves the cursor back to the start of the marker that was just found.
    pub fn put_back(&mut self, found: &Found) {
        self.cursor = found.start;
    }

    /// Returns a stretch of the reply as the model wrote it.
    pub fn text(&self, range: Range<usize>) -> String {
        let stretches = self.text[range].split(ESCAPED_FLAG);
        stretches.map(|stretch| stretch.replace(FLAG, "")).collect::<Vec<_>>().join(FLAG)
    }

    /// Returns how many line feeds `range` starts with.
    pub fn leading_line_feeds(&self, range: Range<usize>) -> usize {
        self.text[range].bytes().take_while(|&byte| byte == b'\n').count()
    }

    /// Returns how many line feeds `range` ends with, up to `most`.
    pub fn trailing_line_feeds(&self, range: Range<usize>, most: usize) -> usize {
        self.text[range].bytes().rev().take(most).take_while(|&byte| byte == b'\n').count()
    }

    /// Moves past the next of `markers`. If there is none yet, it stops where one may be starting.
    pub fn seek(&mut self, markers: &[&str]) -> Option<Found> {
        loop {
            match self.take(markers) {
                Progress::Done(found) => return Some(found),
                Progress::Pending => return None,
                Progress::Mismatch => {
                    self.cursor += self.text[self.cursor..].chars().next()?.len_utf8();
                }
            }
        }
    }

    /// Moves past white space, and then past one of `markers`, which has to come next.
    pub fn expect(&mut self, markers: &[&str]) -> Progress<Found> {
        self.cursor = self.text.len() - self.text[self.cursor..].trim_start().len();
        self.take(markers)
    }

    /// Moves past one of `markers`, if it starts at the cursor.
    pub fn take(&mut self, markers: &[&str]) -> Progress<Found> {
        let (start, rest) = (self.cursor, &self.text[self.cursor..]);
        match markers.iter().position(|marker| !marker.is_empty() && rest.starts_with(marker)) {
            Some(which) => {
                self.cursor += markers[which].len();
                Progress::Done(Found { which, start })
            }
            None if markers.iter().any(|marker| marker.starts_with(rest)) => Progress::Pending,
            None => Progress::Mismatch,
        }
    }
}

/// Looks for the marker that ends a JSON text. A marker inside one of its strings does not count.
#[derive(Default)]
pub(super) struct JsonEnd {
    is_in_string: bool,
}

impl JsonEnd {
    /// As [`Scanner::seek`].
    pub fn seek(&mut self, scanner: &mut Scanner, markers: &[&str]) -> Option<Found> {
        let outside = [markers, &["\""]].concat();
        loop {
            if self.is_in_string {
                self.is_in_string = scanner.seek(&["\"", "\\\"", "\\\\"])?.which != 0;
                continue;
            }
            match scanner.seek(&outside)? {
                found if found.which < markers.len() => return Some(found),
                _ => self.is_in_string = true,
            }
        }
    }
}
