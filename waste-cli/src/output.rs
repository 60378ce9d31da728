//! Writes results to standard output, and notices to standard error.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

use crate::failure::EarlyExit;
use crate::progress;

static TO_TERMINAL: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal());

/// Writes and flushes. A file or a pipe gets the exact bytes, and a terminal gets sanitized text.
pub fn write(bytes: impl AsRef<[u8]>) -> Result<()> {
    if *TO_TERMINAL {
        write_unchanged(sanitize(&String::from_utf8_lossy(bytes.as_ref())).as_bytes())
    } else {
        write_unchanged(bytes.as_ref())
    }
}

/// Like [`write()`], for bytes that even a terminal gets as they are.
pub fn write_unchanged(bytes: &[u8]) -> Result<()> {
    progress::clear();
    let mut out = io::stdout().lock();
    let written = out.write_all(bytes);
    written.and_then(|()| out.flush()).map_err(|cause| match cause.kind() {
        io::ErrorKind::BrokenPipe => EarlyExit::ClosedPipe.into(),
        _ => anyhow!("cannot write to standard output: {cause}"),
    })
}

pub fn line(text: impl Display) -> Result<()> {
    write(format!("{text}\n"))
}

/// Prints rows of a name and a value, with the values aligned.
pub fn table(rows: &[(&str, String)]) -> Result<()> {
    let width = rows.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let lines = rows.iter().map(|(name, value)| format!("{name:width$}  {value}\n"));
    write(lines.collect::<String>())
}

pub fn notice(text: impl Display) {
    progress::clear();
    // There is nowhere left to report that standard error is closed.
    let _ = writeln!(io::stderr(), "{}", sanitize(&text.to_string()));
}

/// Prints the libraries' warnings and notes as notices.
pub fn show_warnings() {
    let format = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    format.with_max_level(Level::INFO).with_writer(LogWriter("")).init();
}

/// Prints a `tracing` event as a notice, after the prefix that it holds. Each write is one event.
struct LogWriter(&'static str);

impl MakeWriter<'_> for LogWriter {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self("")
    }

    fn make_writer_for(&self, event: &Metadata) -> Self {
        Self(if *event.level() == Level::INFO { "" } else { "warning: " })
    }
}

impl Write for LogWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        notice(format_args!("{}{}", self.0, String::from_utf8_lossy(event).trim()));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Replaces the control characters that a terminal would act on, except for line feeds and tabs.
pub fn sanitize(text: &str) -> Cow<'_, str> {
    let obeyed = |c: char| c.is_control() && !matches!(c, '\n' | '\t');
    if !text.contains(obeyed) {
        return text.into();
    }
    let picture = |c: char| match c {
        '\r' => None,
        _ if !obeyed(c) => Some(c),
        ..' ' => char::from_u32(u32::from('␀') + u32::from(c)),
        _ => Some(char::REPLACEMENT_CHARACTER),
    };
    text.chars().filter_map(picture).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_become_pictures() {
        assert_eq!(sanitize("a\x1b[2J\x07\r\n\té\u{9b}\x7f"), "a␛[2J␇\n\té\u{fffd}\u{fffd}");
    }
}
