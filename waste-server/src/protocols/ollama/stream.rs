//! Writing Ollama's streamed responses, as one JSON object on each line.

use super::error;
use super::response::Envelope;
use crate::api::{ApiError, Reply, ReplyEvent, ResponseState};
use crate::protocols::protocol::StreamEncoder;

const UNFINISHED: &str = r#""done":false"#;

/// Turns the events of one reply into lines.
pub(super) struct LineEncoder {
    envelope: Envelope,
    /// What the last line needs of the reply: why it has ended, and its text if there is a context.
    reply: Reply,
}

impl LineEncoder {
    pub fn new(envelope: Envelope) -> Self {
        Self { envelope, reply: Reply::default() }
    }

    fn line(&mut self, part: Reply, ending: String) -> String {
        self.envelope.write(part, ending).collect::<String>() + "\n"
    }
}

impl StreamEncoder for LineEncoder {
    fn content_type(&self) -> &'static str {
        "application/x-ndjson"
    }

    fn start(&mut self, _: &ResponseState) -> String {
        String::new()
    }

    fn event(&mut self, _: &ResponseState, _: usize, event: ReplyEvent) -> String {
        let mut part = Reply::default();
        part.push(event);
        if part.finish_reason.is_some() {
            self.reply.finish_reason = part.finish_reason;
            return String::new();
        }
        if self.envelope.context.is_some() {
            self.reply.reasoning += &part.reasoning;
            self.reply.content += &part.content;
        }
        self.line(part, UNFINISHED.into())
    }

    /// A line with no text. The format has no comments, and the Python client fails on a blank line.
    fn keep_alive(&mut self) -> String {
        self.line(Reply::default(), UNFINISHED.into())
    }

    fn finish(&mut self, state: &ResponseState) -> String {
        let ending = self.envelope.ending(state, &self.reply);
        self.line(Reply::default(), ending)
    }

    fn fail(&mut self, error: &ApiError) -> String {
        format!("{}\n", error::body(error))
    }
}
