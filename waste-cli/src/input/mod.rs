//! Reads text from the command line, a file or standard input, and no more of it than is needed.

mod attachment;
mod encoding;
pub mod history;
pub mod paths;
mod prompt;

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::ops::ControlFlow;
use std::path::Path;

use anyhow::Result;
use waste_model::tokenizer::{Mode, Tokenizer};

pub use self::attachment::read_attachment;
use self::encoding::{as_utf8, not_utf8};
pub use self::prompt::{borrow_for, max_bytes};
use crate::failure::usage;
use crate::output::notice;

const MAX_BYTES: usize = 64 << 20;
/// Every memory plan already has room for this much text.
pub const PLANNED_BYTES: usize = 2 << 20;
/// No word is longer than this, so text this far after a token cannot change the token.
const LOOKAHEAD_BYTES: usize = 1 << 20;
const BLOCK: usize = 64 << 10;
/// What stands between a typed prompt and the text of `--file`.
pub const SEPARATOR: &str = "\n\n";

/// How the line endings inside a file are treated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Newlines {
    Exact,
    /// CRLF and CR become LF, so that a prompt means the same from any editor.
    Unix,
}

/// A command's input text, which is read on demand.
pub struct Text {
    name: String,
    text: String,
    /// Whether trailing line endings are dropped, as they are for a file.
    trims: bool,
    rest: Option<Unread>,
}

/// The part of a file that has not been read yet.
struct Unread {
    reader: Box<dyn BufRead>,
    newlines: Newlines,
    /// The start of a character or of a line ending, which the next block completes.
    pending: Vec<u8>,
    offset: usize,
}

impl Text {
    /// Opens `file` if there is one, or else takes `positional`, or else a redirected standard input.
    /// The start is read at once, so that most mistakes show before a model loads.
    pub fn open(
        what: &str,
        positional: Option<&str>,
        file: Option<&Path>,
        newlines: Newlines,
    ) -> Result<Self> {
        let given =
            |text: &str| Self { name: what.into(), text: text.into(), trims: false, rest: None };
        let text = match (file, positional) {
            (Some(path), _) => Self::from_file(path, newlines)?,
            (None, Some(text)) if text != "-" => given(text),
            (None, None) if io::stdin().is_terminal() => given(""),
            (None, _) => Self::from_file(Path::new("-"), newlines)?,
        };
        if text.as_str().is_empty() && text.rest.is_none() {
            let source = match file {
                Some(_) => format!("{} is empty", text.name),
                None => "give it as an argument, with --file or on standard input".to_owned(),
            };
            return Err(usage(format_args!("no {what}: {source}")));
        }
        Ok(text)
    }

    /// Like [`open`](Self::open), but given both an argument and a file, it joins them.
    pub fn open_prompt(argument: Option<&str>, file: Option<&Path>) -> Result<Self> {
        let mut prompt = Self::open("prompt", argument, file, Newlines::Unix)?;
        let start = match (argument, file) {
            (None | Some(""), _) | (_, None) => return Ok(prompt),
            (Some("-"), Some(file)) if is_stdin(file) => return Ok(prompt),
            _ => Self::open("prompt", argument, None, Newlines::Unix)?.into_whole()?,
        };
        prompt.text.insert_str(0, &(start + SEPARATOR));
        Ok(prompt)
    }

    fn from_file(path: &Path, newlines: Newlines) -> Result<Self> {
        let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
        let reader = open(path).map_err(|cause| usage(format_args!("{name}: {cause}")))?;
        let rest = Some(Unread { reader, newlines, pending: Vec::new(), offset: 0 });
        let mut text = Self { name, text: String::new(), trims: true, rest };
        text.read(LOOKAHEAD_BYTES)?;
        Ok(text)
    }

    pub fn as_str(&self) -> &str {
        if self.trims { self.text.trim_end_matches(['\r', '\n']) } else { &self.text }
    }

    /// Returns the number of bytes that have been read.
    pub fn held(&self) -> usize {
        self.text.len()
    }

    /// Reads until the text holds at least `bytes`, or the input ends.
    pub fn read(&mut self, bytes: usize) -> Result<()> {
        while let Some(rest) = self.rest.as_mut().filter(|_| self.text.len() < bytes) {
            let more = rest.append_to(&mut self.text);
            if !more.map_err(|cause| usage(format_args!("{}: {cause}", self.name)))? {
                self.rest = None;
            }
        }
        Ok(())
    }

    /// Reads on until its first `tokens` ids are those of the whole text, or it holds more than
    /// `max_bytes`. Returns whether it has that many ids.
    pub fn read_tokens(
        &mut self,
        tokenizer: &Tokenizer,
        mode: Mode,
        tokens: usize,
        max_bytes: usize,
    ) -> Result<bool> {
        loop {
            let (mut count, mut bytes) = (0, 0);
            tokenizer.encode_each(self.as_str(), mode, |id| {
                count += 1;
                bytes += tokenizer.token_bytes(id).map_or(0, <[u8]>::len);
                if count == tokens { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
            let is_settled = count == tokens && self.as_str().len() > bytes + LOOKAHEAD_BYTES;
            if is_settled || self.rest.is_none() || self.held() > max_bytes {
                return Ok(count == tokens);
            }
            self.read((self.held() / 2 * 3).min(max_bytes.saturating_add(1)))?;
        }
    }

    pub fn into_whole(mut self) -> Result<String> {
        self.read(usize::MAX)?;
        self.text.truncate(self.as_str().len());
        Ok(self.text)
    }
}

impl Unread {
    /// Adds a block to `text`, and returns whether more may follow.
    fn append_to(&mut self, text: &mut String) -> io::Result<bool> {
        let more = self.reader.by_ref().take(BLOCK as u64).read_to_end(&mut self.pending)? == BLOCK;
        if self.offset + self.pending.len() > MAX_BYTES {
            return Err(over_limit());
        }
        let mut block = match str::from_utf8(&self.pending) {
            Ok(block) => block,
            Err(error) if more && error.error_len().is_none() => {
                self.pending.utf8_chunks().next().map_or("", |chunk| chunk.valid())
            }
            Err(error) => return Err(not_utf8(self.offset + error.valid_up_to())),
        };
        block = block.strip_suffix('\r').filter(|_| more).unwrap_or(block);
        let used = block.len();
        block = block.strip_prefix('\u{feff}').filter(|_| self.offset == 0).unwrap_or(block);
        match self.newlines {
            Newlines::Exact => text.push_str(block),
            Newlines::Unix => text.push_str(&block.replace("\r\n", "\n").replace('\r', "\n")),
        }
        self.pending.drain(..used);
        self.offset += used;
        Ok(more)
    }
}

fn open(path: &Path) -> io::Result<Box<dyn BufRead>> {
    let mut reader: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        let file = File::open(path)?;
        if file.metadata()?.len() > MAX_BYTES as u64 {
            return Err(over_limit());
        }
        Box::new(file)
    };
    // A pipe may give only part of a byte order mark at first.
    let mut head = Vec::new();
    reader.by_ref().take(BLOCK as u64).read_to_end(&mut head)?;
    as_utf8(io::Cursor::new(head).chain(BufReader::new(reader)))
}

/// Whether `path` is a name for standard input.
pub fn is_stdin(path: &Path) -> bool {
    ["-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"].into_iter().any(|name| path == name)
}

/// Warns if text is waiting on standard input, and returns whether it is.
pub fn warn_of_unused_stdin() -> bool {
    let has_data = waste_model::io::stdin_has_data();
    if has_data {
        notice("warning: the text on standard input is not used; `--file -` reads it");
    }
    has_data
}

fn over_limit() -> io::Error {
    io::Error::other(format!("over the limit of {} MiB", MAX_BYTES >> 20))
}

/// The lines of a redirected standard input, each as soon as it arrives.
pub struct Lines(Box<dyn BufRead>);

impl Lines {
    pub fn new() -> io::Result<Self> {
        as_utf8(io::stdin().lock()).map(Self)
    }

    /// Reads a line. After an error of kind `InvalidData`, the following lines can still be read.
    pub fn next(&mut self, max_bytes: usize) -> io::Result<Option<String>> {
        let mut bytes = Vec::new();
        while bytes.len() <= max_bytes && !bytes.ends_with(b"\n") {
            // Left to itself, the buffer would double.
            let block = BLOCK.min(max_bytes + 1 - bytes.len());
            bytes.try_reserve_exact(block)?;
            if self.0.by_ref().take(block as u64).read_until(b'\n', &mut bytes)? < block {
                break;
            }
        }
        if bytes.is_empty() {
            return Ok(None);
        }
        if bytes.len() > max_bytes && !bytes.ends_with(b"\n") {
            if self.0.by_ref().take(MAX_BYTES as u64).skip_until(b'\n')? == MAX_BYTES {
                return Err(over_limit());
            }
            return Err(io::Error::new(io::ErrorKind::InvalidData, "far too long for the context"));
        }
        let line = str::from_utf8(&bytes).map_err(|error| not_utf8(error.valid_up_to()))?;
        let line = line.strip_prefix('\u{feff}').unwrap_or(line);
        Ok(Some(line.trim_end_matches(['\r', '\n']).to_owned()))
    }
}

/// The one of `names` that `typed` is the start of, or else the one that it most likely stands for.
pub fn nearest<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let most = (typed.len() / 3).clamp(1, 2);
    let rank = |name: &str| match typed.len() {
        2.. if name.starts_with(typed) => Some(0),
        _ if name.len() > 3 && typed.starts_with(name) => Some(most),
        len if len.abs_diff(name.len()) > most => None,
        _ => Some(strsim::osa_distance(typed, name)).filter(|&edits| edits <= most),
    };
    let ranked = names.filter_map(|name| Some((rank(name)?, name)));
    ranked.min_by_key(|&(rank, _)| rank).map(|(_, name)| name)
}

/// Parses token ids that are separated by blanks or commas.
pub fn ids(text: &str) -> Result<Vec<u32>> {
    let words =
        text.split(|c: char| c.is_whitespace() || c == ',').filter(|observer| !observer.is_empty());
    let parse = |word: &str| {
        word.parse().map_err(|_| usage(format_args!("\"{word:.40}\" is not a token id")))
    };
    let ids = words.map(parse).collect::<Result<Vec<_>>>()?;
    if ids.is_empty() { Err(usage("no token ids")) } else { Ok(ids) }
}
