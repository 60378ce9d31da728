//! Text in any of the encodings that editors save, read as UTF-8 a little at a time.

use std::io::{self, BufRead, BufReader, Read};

const ADVICE: &str = "save the text as UTF-8";

/// The bytes of `reader`, converted if its first ones show UTF-16. A byte-order mark stays.
pub fn as_utf8(mut reader: impl BufRead + 'static) -> io::Result<Box<dyn BufRead>> {
    let head = reader.fill_buf()?;
    if matches!(head, [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..]) {
        return Err(io::Error::other(format!("UTF-32 is not supported; {ADVICE}")));
    }
    Ok(match utf16_unit(head) {
        Some(unit) => Box::new(BufReader::new(Utf16 { reader, unit })),
        None => Box::new(reader),
    })
}

pub fn not_utf8(at: usize) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("not UTF-8 at byte {at}; {ADVICE}"))
}

struct Utf16<R> {
    reader: R,
    unit: fn([u8; 2]) -> u16,
}

impl<R: BufRead> Utf16<R> {
    fn next_unit(&mut self) -> io::Result<u16> {
        let mut pair = [0; 2];
        match self.reader.read_exact(&mut pair) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(damaged()),
            other => other.map(|()| (self.unit)(pair)),
        }
    }
}

impl<R: BufRead> Read for Utf16<R> {
    /// Gives one character, so that a line never waits for the next. `out` is a whole buffer.
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.reader.fill_buf()?.is_empty() {
            return Ok(0);
        }
        let first = self.next_unit()?;
        let character = match char::from_u32(first.into()) {
            None => char::decode_utf16([first, self.next_unit()?]).next().and_then(Result::ok),
            whole => whole,
        };
        Ok(character.ok_or_else(damaged)?.encode_utf8(out).len())
    }
}

fn damaged() -> io::Error {
    io::Error::other(format!("UTF-16 that is cut or damaged; {ADVICE}"))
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
