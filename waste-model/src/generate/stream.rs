//! Token bytes to text that is safe to show.

use waste_tokenizer::Utf8Decoder;

/// Room for the longest tokens, even if each of their bytes becomes U+FFFD.
const TOKEN_BYTES: usize = 4096;

/// Passes on a growing text up to its first stop text, and holds back whatever may begin one.
///
/// ```
/// let stops = ["END".to_owned()];
/// let mut filter = waste_model::StopFilter::new(&stops);
/// assert_eq!(filter.push("THE E"), "THE ");
/// assert_eq!(filter.push("ND."), "");
/// assert!(filter.stopped());
/// ```
#[derive(Debug)]
pub struct StopFilter {
    stops: Vec<String>,
    /// The text last released, then what is held back.
    buffer: String,
    held_from: usize,
    released: usize,
    stopped: bool,
}

impl StopFilter {
    /// An empty stop text never matches.
    pub fn new(stops: &[String]) -> Self {
        let stops: Vec<_> = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        let longest = stops.iter().map(String::len).max().unwrap_or(0);
        let buffer = String::with_capacity(longest + TOKEN_BYTES);
        Self { stops, buffer, held_from: 0, released: 0, stopped: false }
    }

    /// The text that `more` settles. After a stop text there is none.
    pub fn push(&mut self, more: &str) -> &str {
        if self.stopped {
            return "";
        }
        self.append(more);
        let matched = self.stops.iter().filter_map(|stop| self.buffer.find(stop)).min();
        self.stopped = matched.is_some();
        self.release(matched.unwrap_or_else(|| self.possible_stop()))
    }

    /// Ends the text, and gives what was held back in vain.
    pub fn finish(&mut self) -> &str {
        self.finish_with("")
    }

    /// Whether a stop text has been found.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// The length of all text released.
    pub fn released(&self) -> usize {
        self.released
    }

    fn finish_with(&mut self, last: &str) -> &str {
        if self.stopped {
            return "";
        }
        self.append(last);
        self.release(self.buffer.len())
    }

    fn append(&mut self, more: &str) {
        self.buffer.drain(..self.held_from);
        self.buffer.push_str(more);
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

/// Releases whole characters, up to a stop text.
pub(super) struct TextStream {
    viewer: Utf8Decoder,
    pub filter: StopFilter,
}

impl TextStream {
    /// `begun` is the start of a character that an earlier stream left.
    pub fn new(stops: &[String], begun: &[u8]) -> Self {
        let mut viewer = Utf8Decoder::new();
        viewer.push(begun);
        Self { viewer, filter: StopFilter::new(stops) }
    }

    /// The text that `bytes` settle.
    pub fn push(&mut self, bytes: &[u8]) -> &str {
        self.filter.push(self.viewer.push(bytes))
    }

    /// Ends the stream, and gives what was held back in vain. If it is `resumable`, an incomplete
    /// character is left for the next.
    pub fn finish(&mut self, resumable: bool) -> &str {
        self.filter.finish_with(if resumable { "" } else { self.viewer.finish() })
    }
}
