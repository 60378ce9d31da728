//! All that a reply has said so far.

use serde_json::{Value, json};

use crate::api::ReplyStage;

/// The most text in one event, which keeps the copy that each follower makes small.
const MAX_EVENT_BYTES: usize = 8 << 10;
/// The memory of a transcript besides its text, with its channel, its last event and its place in the store.
const TRANSCRIPT_BYTES: usize = 2 << 10;

/// Whether some text is thought or answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Channel {
    Thinking,
    Text,
}

impl Channel {
    /// The type of its events.
    pub fn name(self) -> &'static str {
        match self {
            Self::Thinking => "thinking",
            Self::Text => "text",
        }
    }
}

/// The text of a reply, and where the reply stands.
pub(super) struct Transcript {
    /// The thoughts and the answer, in the order in which they were written.
    text: String,
    /// For each stretch of `text` in one channel, that channel and the offset of its end.
    stretches: Vec<(Channel, usize)>,
    /// The length of the text, even once that has been [forgotten](Self::forget).
    len: usize,
    pub stage: ReplyStage,
    /// The JSON of its last event, once it has ended.
    pub ending: Option<String>,
}

impl Transcript {
    pub fn new(stage: ReplyStage) -> Self {
        Self { text: String::new(), stretches: Vec::new(), len: 0, stage, ending: None }
    }

    pub fn push(&mut self, channel: Channel, text: &str) {
        self.text += text;
        self.len = self.text.len();
        self.stretches.pop_if(|(last, _)| *last == channel);
        self.stretches.push((channel, self.len));
    }

    pub fn end(&mut self, event: String) {
        self.text.shrink_to_fit();
        self.stretches.shrink_to_fit();
        self.ending = Some(event);
    }

    /// Frees the text, so that a follower whose client has stalled holds none of it.
    pub fn forget(&mut self) {
        (self.text, self.stretches) = Default::default();
    }

    /// Whether there is or was more text after this `offset`.
    pub fn goes_beyond(&self, offset: usize) -> bool {
        offset < self.len
    }

    /// The event for the next text from `offset`, which it moves on. There is none at the end of the
    /// text, or if that has been forgotten.
    pub fn next_event(&self, offset: &mut usize) -> Option<Value> {
        let stretch = self.stretches.partition_point(|&(_, end)| end <= *offset);
        let &(channel, end) = self.stretches.get(stretch)?;
        let end = self.text.floor_char_boundary(end.min(*offset + MAX_EVENT_BYTES));
        let text = &self.text[std::mem::replace(offset, end)..end];
        Some(json!({"type": channel.name(), "text": text}))
    }

    /// The memory that it holds once it has ended.
    pub fn bytes(&self) -> usize {
        TRANSCRIPT_BYTES + self.text.len() + size_of_val(&self.stretches[..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_text_comes_in_events_of_whole_characters_and_one_channel() {
        let (mut transcript, long) = (Transcript::new(ReplyStage::Generating), "€".repeat(3000));
        transcript.push(Channel::Thinking, "a");
        transcript.push(Channel::Thinking, "b");
        transcript.push(Channel::Text, &long);
        let mut offset = 0;
        let events: Vec<_> = std::iter::from_fn(|| transcript.next_event(&mut offset)).collect();
        let expected = [("thinking", "ab"), ("text", &long[..8190]), ("text", &long[8190..])];
        assert_eq!(events, expected.map(|(kind, text)| json!({"type": kind, "text": text})));
    }
}
