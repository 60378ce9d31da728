//! Token bytes to text that is safe to show.

use waste_tokenizer::Utf8Decoder;

/// Room for the longest tokens, even if each of their bytes becomes U+FFFD.
const TOKEN_BYTES: usize = 4096;

/// Releases whole characters, and holds back any that may begin a stop text.
pub(super) struct TextStream<'a> {
    stops: &'a [String],
    decoder: Utf8Decoder,
    /// The text last released, then what is held back.
    buffer: String,
    held_from: usize,
    released: usize,
    stopped: bool,
}

impl<'a> TextStream<'a> {
    /// `begun` is the start of a character that an earlier stream left.
    pub fn new(stops: &'a [String], begun: &[u8]) -> Self {
        let longest = stops.iter().map(String::len).max().unwrap_or(0);
        let (mut decoder, buffer) =
            (Utf8Decoder::new(), String::with_capacity(longest + TOKEN_BYTES));
        decoder.push(begun);
        Self { stops, decoder, buffer, held_from: 0, released: 0, stopped: false }
    }

    /// The text that `bytes` settle.
    pub fn push(&mut self, bytes: &[u8]) -> &str {
        self.buffer.drain(..self.held_from);
        self.buffer.push_str(self.decoder.push(bytes));
        let matched = self.stops.iter().filter_map(|stop| self.buffer.find(stop)).min();
        self.stopped = matched.is_some();
        self.release(matched.unwrap_or_else(|| self.possible_stop()))
    }

    /// Ends the stream, and gives what was held back in vain. If it is `resumable`, an incomplete
    /// character is left for the next.
    pub fn finish(&mut self, resumable: bool) -> &str {
        if self.stopped {
            return "";
        }
        self.buffer.drain(..self.held_from);
        if !resumable {
            self.buffer.push_str(self.decoder.finish());
        }
        self.release(self.buffer.len())
    }

    /// Whether a stop text has been found.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// The length of all text released.
    pub fn released(&self) -> usize {
        self.released
    }

    /// Where the longest tail that begins a stop text starts.
    fn possible_stop(&self) -> usize {
        let begins = |&at: &usize| self.stops.iter().any(|s| s.starts_with(&self.buffer[at..]));
        self.buffer.char_indices().map(|(at, _)| at).find(begins).unwrap_or(self.buffer.len())
    }

    fn release(&mut self, len: usize) -> &str {
        self.held_from = len;
        self.released += len;
        &self.buffer[..len]
    }
}
