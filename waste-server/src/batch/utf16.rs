//! Turning UTF-16 into UTF-8 as it is read.

use std::io::{self, BufRead, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding};

/// This byte stands for a damaged character. It is never valid in UTF-8, so only its line is refused.
const DAMAGE: u8 = 0xff;

/// A reader of UTF-8. Each read needs room for a character, so it is used through a buffer.
pub(super) struct Utf16Reader<R> {
    reader: R,
    decoder: Decoder,
    has_ended: bool,
}

impl<R> Utf16Reader<R> {
    pub fn new(reader: R, encoding: &'static Encoding) -> Self {
        Self { reader, decoder: encoding.new_decoder_without_bom_handling(), has_ended: false }
    }
}

impl<R: BufRead> Read for Utf16Reader<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while !self.has_ended {
            let input = self.reader.fill_buf()?;
            let (is_last, room) = (input.is_empty(), out.len() - 1);
            let (result, read, mut written) =
                self.decoder.decode_to_utf8_without_replacement(input, &mut out[..room], is_last);
            self.reader.consume(read);
            match result {
                DecoderResult::Malformed(..) => {
                    out[written] = DAMAGE;
                    written += 1;
                }
                DecoderResult::InputEmpty => self.has_ended = is_last,
                DecoderResult::OutputFull => {}
            }
            if written > 0 {
                return Ok(written);
            }
        }
        Ok(0)
    }
}
