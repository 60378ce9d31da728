//! Decodes the bytes of tokens into text as they arrive.

/// Turns a stream of bytes into whole characters.
///
/// Emoji and Hangul often span tokens. The decoder holds back an incomplete character, and writes
/// U+FFFD only for bytes that cannot become valid, so its output joined together equals
/// [`String::from_utf8_lossy`] of its input.
///
/// ```
/// let mut decoder = waste_tokenizer::Utf8Decoder::new();
/// assert_eq!(decoder.push(b"a\xf0\x9f"), "a");
/// assert_eq!(decoder.push(b"\xa6\x80\xe2"), "🦀");
/// assert_eq!(decoder.finish(), "\u{fffd}");
/// ```
#[derive(Clone, Debug, Default)]
pub struct Utf8Decoder {
    pending: Vec<u8>,
    text: String,
}

impl Utf8Decoder {
    /// A decoder at the start of a stream.
    pub fn new() -> Self {
        // With room for the longest tokens, decoding a reply does not allocate.
        Self { pending: Vec::with_capacity(1024), text: String::with_capacity(1024) }
    }

    /// The text that `bytes` complete.
    pub fn push(&mut self, bytes: &[u8]) -> &str {
        self.pending.extend_from_slice(bytes);
        self.text.clear();
        let mut done = 0;
        for chunk in self.pending.utf8_chunks() {
            self.text.push_str(chunk.valid());
            done += chunk.valid().len();
            let rest = str::from_utf8(&self.pending[done..]);
            if rest.is_err_and(|error| error.error_len().is_some()) {
                self.text.push(char::REPLACEMENT_CHARACTER);
                done += chunk.invalid().len();
            }
        }
        self.pending.drain(..done);
        &self.text
    }

    /// Ends the stream: U+FFFD if a character is left incomplete, else nothing. The decoder is then
    /// ready for another.
    pub fn finish(&mut self) -> &'static str {
        let rest = if self.pending.is_empty() { "" } else { "\u{fffd}" };
        self.pending.clear();
        rest
    }
}
