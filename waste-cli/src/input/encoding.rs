//! Reads UTF-8, or UTF-16 with a byte order mark, as a stream of UTF-8.
//!
//! The rules are those of [`decode_text`](waste_model::format::decode_text). That function needs
//! the whole text, while a prompt file is read only as far as needed, and a chat line by line.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

const ADVICE: &str = "save the text as UTF-8";

/// Converts `reader` if it starts with UTF-16's byte order mark. Any other bytes pass unchanged,
/// and the caller validates them. In both cases a mark comes out as U+FEFF.
pub fn as_utf8(mut reader: impl BufRead + 'static) -> io::Result<Box<dyn BufRead>> {
    let reader: Box<dyn Read> = match Encoding::for_bom(reader.fill_buf()?) {
        Some((encoding, _)) if encoding != UTF_8 => {
            let decoder = encoding.new_decoder_without_bom_handling();
            Box::new(Utf16Reader { reader, decoder, state: State::Reading })
        }
        _ => Box::new(reader),
    };
    Ok(Box::new(BufReader::new(RefuseNul(reader))))
}

pub fn not_utf8(at: usize) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("not UTF-8 at byte {at}; {ADVICE}"))
}

/// Fails on a NUL byte. UTF-16 without a mark, and UTF-32, are full of them, and would otherwise be
/// misread. The check is on each block, because the NUL of a line feed follows its line.
struct RefuseNul<R>(R);

impl<R: Read> Read for RefuseNul<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(out)?;
        if out[..len].contains(&0) {
            let reason = format!("holds a NUL byte; {ADVICE}, or as UTF-16 with a byte order mark");
            return Err(io::Error::other(reason));
        }
        Ok(len)
    }
}

struct Utf16Reader<R> {
    reader: R,
    decoder: Decoder,
    state: State,
}

enum State {
    Reading,
    Ended,
    Malformed,
}

impl<R: BufRead> Read for Utf16Reader<R> {
    /// Returns as soon as it has any text, so that a line never waits for the next. `out` comes
    /// from a [`BufReader`], so it always has room for a character.
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while let State::Reading = self.state {
            let input = self.reader.fill_buf()?;
            let is_last = input.is_empty();
            let (result, read, written) =
                self.decoder.decode_to_utf8_without_replacement(input, out, is_last);
            self.reader.consume(read);
            match result {
                DecoderResult::Malformed(..) => self.state = State::Malformed,
                DecoderResult::InputEmpty if is_last => self.state = State::Ended,
                _ => {}
            }
            if written > 0 {
                return Ok(written);
            }
        }
        match self.state {
            State::Malformed => {
                Err(io::Error::other(format!("UTF-16 that is cut or damaged; {ADVICE}")))
            }
            _ => Ok(0),
        }
    }
}
