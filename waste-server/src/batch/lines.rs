//! Reading the input line by line, in whichever encoding it was saved, and in bounded memory.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::{Encoding, UTF_8};
use sha2::{Digest as _, Sha256};

use super::digest::Digest;
use super::utf16::Utf16Reader;

/// A byte order mark. Files that were joined have one at the start of each part.
pub(super) const BOM: &[u8] = "\u{feff}".as_bytes();
/// The room for that mark and for the line's ending, which do not count towards its length.
const FRAME_BYTES: usize = 8;
/// The rest of a line that is too long is read in pieces of this size.
const PIECE_BYTES: u64 = 64 << 10;
/// How much of the first line is searched for the kind of ending that the input has.
const ENDING_SEARCH_BYTES: u64 = 1 << 20;

/// A line that is not blank, without the blanks around it.
pub(super) struct Line<'a> {
    /// It is counted from 1, and blank lines count.
    pub number: u64,
    /// Only its start, if it is too long. It need not be valid UTF-8.
    pub text: &'a [u8],
    pub is_too_long: bool,
    /// The digest of all its text, which no encoding or line ending changes.
    pub digest: Digest,
}

/// The lines of an input.
pub(super) struct Lines {
    reader: Box<dyn BufRead>,
    /// The byte that ends a line.
    ending: u8,
    /// The most bytes in a line.
    limit: usize,
    number: u64,
    buffer: Vec<u8>,
}

impl Lines {
    /// Reads UTF-8, or UTF-16 with a byte order mark.
    pub fn new(mut reader: impl Read + 'static, limit: usize) -> io::Result<Self> {
        let mut start = Vec::new();
        reader.by_ref().take(4).read_to_end(&mut start)?;
        let utf16 = Encoding::for_bom(&start).filter(|(encoding, _)| *encoding != UTF_8);
        // Every line of UTF-32, of UTF-16 without a mark or of an archive would get an error row.
        if start.starts_with(b"\x1f\x8b") {
            return Err(io::Error::other("is compressed; pipe it through `gzip -dc`"));
        } else if start == b"\xff\xfe\0\0" || (utf16.is_none() && start.contains(&0)) {
            let reason = "holds a NUL byte; save it as UTF-8, or as UTF-16 with a byte order mark";
            return Err(io::Error::other(reason));
        }
        let bytes = BufReader::new(Cursor::new(start).chain(reader));
        let mut reader: Box<dyn BufRead> = match utf16 {
            Some((encoding, _)) => Box::new(BufReader::new(Utf16Reader::new(bytes, encoding))),
            None => Box::new(bytes),
        };
        let mut first = Vec::new();
        (&mut reader).take(ENDING_SEARCH_BYTES).read_until(b'\n', &mut first)?;
        let ending = if has_bare_returns(&first) { b'\r' } else { b'\n' };
        let reader = Box::new(Cursor::new(first).chain(reader));
        Ok(Self { reader, ending, limit, number: 0, buffer: Vec::new() })
    }

    /// The next line that is not blank.
    pub fn next(&mut self) -> io::Result<Option<Line<'_>>> {
        let (most, ending) = (self.limit + FRAME_BYTES, self.ending);
        let is_cut = loop {
            self.buffer.clear();
            let len = (&mut self.reader).take(most as u64).read_until(ending, &mut self.buffer)?;
            if len == 0 {
                return Ok(None);
            }
            self.number += 1;
            let is_cut = len == most && !self.buffer.ends_with(&[ending]);
            if is_cut || !trim_start(&self.buffer).is_empty() {
                break is_cut;
            }
        };
        let (text, mut hasher) = (trim_start(&self.buffer), TrimmingHasher::default());
        hasher.update(text);
        let mut piece = Vec::new();
        while is_cut && !piece.ends_with(&[ending]) {
            piece.clear();
            if (&mut self.reader).take(PIECE_BYTES).read_until(ending, &mut piece)? == 0 {
                break;
            }
            hasher.update(&piece);
        }
        let (text, digest) = (text.trim_ascii_end(), Digest::finish(hasher.trimmed));
        let is_too_long = is_cut || text.len() > self.limit;
        Ok(Some(Line { number: self.number, text, is_too_long, digest }))
    }
}

/// Whether the text before an input's first line feed has objects with only a carriage return between
/// them. A stray one elsewhere ends no line, so that the numbers are those of `sed` and `grep`.
fn has_bare_returns(first: &[u8]) -> bool {
    let first = trim_start(first);
    let Some(at) = first.iter().position(|&byte| byte == b'\r') else { return false };
    let (before, after) = first.split_at(at);
    before.trim_ascii_end().ends_with(b"}") && after.trim_ascii_start().starts_with(b"{")
}

fn trim_start(line: &[u8]) -> &[u8] {
    line.strip_prefix(BOM).unwrap_or(line).trim_ascii_start()
}

/// Hashes a text that comes in pieces, and leaves out the blanks at its end.
#[derive(Default)]
struct TrimmingHasher {
    whole: Sha256,
    /// The state after the last byte that was not blank.
    trimmed: Sha256,
}

impl TrimmingHasher {
    fn update(&mut self, piece: &[u8]) {
        let (text, blanks) = piece.split_at(piece.trim_ascii_end().len());
        if !text.is_empty() {
            self.whole.update(text);
            self.trimmed = self.whole.clone();
        }
        self.whole.update(blanks);
    }
}
