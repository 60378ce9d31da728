//! Ending a streamed text at a stop text.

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
    /// The text that was last released, followed by the text that is held back.
    buffer: String,
    held_from: usize,
    released: usize,
    /// The index of the stop text that has been found.
    found: Option<usize>,
}

impl StopFilter {
    /// A filter for these stop texts. An empty one never matches.
    pub fn new(stops: &[String]) -> Self {
        let stops: Vec<_> = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        let longest = stops.iter().map(String::len).max().unwrap_or(0);
        let buffer = String::with_capacity(longest + TOKEN_BYTES);
        Self { stops, buffer, held_from: 0, released: 0, found: None }
    }

    /// Appends `more`, and returns the text that can no longer be part of a stop text. Once a stop text
    /// has been found, it returns nothing.
    pub fn push(&mut self, more: &str) -> &str {
        if self.stopped() {
            return "";
        }
        self.append(more);
        let stops = self.stops.iter().enumerate();
        let first = stops.filter_map(|(index, stop)| Some((self.buffer.find(stop)?, index))).min();
        self.found = first.map(|(_, index)| index);
        self.release(first.map_or_else(|| self.possible_stop(), |(start, _)| start))
    }

    /// Ends the text, and returns the part that was held back but did not become a stop text.
    pub fn finish(&mut self) -> &str {
        if self.stopped() {
            return "";
        }
        self.append("");
        self.release(self.buffer.len())
    }

    /// Whether a stop text has been found.
    pub fn stopped(&self) -> bool {
        self.found.is_some()
    }

    /// The stop text that has been found.
    pub(super) fn found(&self) -> Option<&str> {
        self.found.map(|index| self.stops[index].as_str())
    }

    /// The number of bytes that have been released so far.
    pub fn released(&self) -> usize {
        self.released
    }

    /// The most text that one token of ordinary length can release.
    pub(super) fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    fn append(&mut self, more: &str) {
        self.buffer.drain(..self.held_from);
        self.buffer.push_str(more);
    }

    /// The offset of the longest tail of the buffer that is the start of a stop text.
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
