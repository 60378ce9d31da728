//! Text from the command line, a file or standard input.

use std::fs::File;
use std::io::{self, BufRead, IsTerminal, Read};
use std::path::Path;

use anyhow::Result;

use crate::failure::usage;

const MAX_BYTES: u64 = 64 << 20;

/// What becomes of the line endings inside a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Newlines {
    Exact,
    /// CRLF and CR become LF, so that a prompt means the same from any editor.
    Unix,
}

/// A command's argument: from `file`, else `positional`, else a standard input that is redirected.
pub fn argument(
    what: &str,
    positional: Option<&str>,
    file: Option<&Path>,
    newlines: Newlines,
) -> Result<String> {
    let text = match (file, positional) {
        (Some(path), _) => read(path, newlines)?,
        (None, Some(text)) if text != "-" => text.to_owned(),
        (None, None) if io::stdin().is_terminal() => String::new(),
        (None, _) => read(Path::new("-"), newlines)?,
    };
    if text.is_empty() {
        let source = match file {
            Some(path) => format!("{} is empty", name(path)),
            None => "give it as an argument, with --file or on standard input".to_owned(),
        };
        return Err(usage(format_args!("no {what}: {source}")));
    }
    Ok(text)
}

fn name(path: &Path) -> String {
    if path == "-" { "standard input".to_owned() } else { path.display().to_string() }
}

fn read(path: &Path, newlines: Newlines) -> Result<String> {
    let bytes = if path == "-" { all(io::stdin()) } else { File::open(path).and_then(all) };
    let text = bytes.and_then(|bytes| decode(&bytes));
    let text = text.map_err(|cause| usage(format_args!("{}: {cause}", name(path))))?;
    let text = text.trim_end_matches(['\r', '\n']);
    Ok(match newlines {
        Newlines::Exact => text.to_owned(),
        Newlines::Unix => text.replace("\r\n", "\n").replace('\r', "\n"),
    })
}

fn all(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    within_limit(bytes)
}

fn within_limit(bytes: Vec<u8>) -> io::Result<Vec<u8>> {
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other(format!("over the limit of {} MB", MAX_BYTES >> 20)));
    }
    Ok(bytes)
}

/// The lines of a redirected standard input, each as soon as it arrives.
pub struct Lines(Box<dyn BufRead>);

impl Lines {
    pub fn new() -> io::Result<Self> {
        let mut stdin = io::stdin().lock();
        if utf16_unit(stdin.fill_buf()?).is_some() {
            return Ok(Self(Box::new(io::Cursor::new(decode(&all(stdin)?)?))));
        }
        Ok(Self(Box::new(stdin)))
    }

    /// An error of kind `InvalidData` concerns one line alone.
    pub fn next(&mut self) -> io::Result<Option<String>> {
        let mut bytes = Vec::new();
        if self.0.by_ref().take(MAX_BYTES + 1).read_until(b'\n', &mut bytes)? == 0 {
            return Ok(None);
        }
        Ok(Some(utf8(&within_limit(bytes)?)?.trim_end_matches(['\r', '\n']).to_owned()))
    }
}

/// UTF-8 or UTF-16, without the byte-order mark.
fn decode(bytes: &[u8]) -> io::Result<String> {
    if matches!(bytes, [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..]) {
        return Err(invalid("UTF-32 is not supported"));
    }
    let Some(unit) = utf16_unit(bytes) else { return utf8(bytes).map(str::to_owned) };
    let (pairs, rest) = bytes.as_chunks();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    let text = text.ok().filter(|_| rest.is_empty());
    let text = text.ok_or_else(|| invalid("UTF-16 that is cut or damaged"))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(&text).to_owned())
}

fn utf8(bytes: &[u8]) -> io::Result<&str> {
    match str::from_utf8(bytes) {
        Ok(text) => Ok(text.strip_prefix('\u{feff}').unwrap_or(text)),
        Err(error) => Err(invalid(&format!("not UTF-8 at byte {}", error.valid_up_to()))),
    }
}

fn invalid(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("{reason}; save the text as UTF-8"))
}

/// The byte order, if a mark says that this is UTF-16, or most pairs are Latin in it. A stray NUL
/// in UTF-8 is an ordinary character.
fn utf16_unit(bytes: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    let (pairs, _) = bytes.as_chunks::<2>();
    let latin = |high: usize| {
        let count = pairs.iter().filter(|pair| pair[high] == 0 && pair[1 - high] != 0).count();
        count > 1 && 2 * count > pairs.len()
    };
    match bytes {
        [0xff, 0xfe, ..] => Some(u16::from_le_bytes),
        [0xfe, 0xff, ..] => Some(u16::from_be_bytes),
        _ if latin(1) => Some(u16::from_le_bytes),
        _ if latin(0) => Some(u16::from_be_bytes),
        _ => None,
    }
}

/// Token ids, separated by blanks or commas.
pub fn ids(text: &str) -> Result<Vec<u32>> {
    let words = text.split(|c: char| c.is_whitespace() || c == ',').filter(|w| !w.is_empty());
    let parse = |word: &str| {
        word.parse().map_err(|_| usage(format_args!("\"{word:.40}\" is not a token id")))
    };
    let ids = words.map(parse).collect::<Result<Vec<_>>>()?;
    if ids.is_empty() { Err(usage("no token ids")) } else { Ok(ids) }
}
