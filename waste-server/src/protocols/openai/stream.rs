//! Writing OpenAI's streamed responses, as chunks in server-sent events.

use serde_json::{Value, json};

use super::error;
use super::logprobs::TextOffsets;
use super::response::{Choice, Endpoint, Envelope, usage};
use crate::api::{ApiError, ReplyEvent, ResponseState};
use crate::protocols::protocol::StreamEncoder;
use crate::protocols::sse;

const DONE: &str = "data: [DONE]\n\n";

/// Turns the events of one request into chunks.
pub(super) struct ChunkEncoder {
    envelope: Envelope,
    include_usage: bool,
    replies: Vec<ReplyProgress>,
}

/// What has been sent of one reply.
#[derive(Default)]
struct ReplyProgress {
    tool_calls: usize,
    offsets: TextOffsets,
}

impl ChunkEncoder {
    pub fn new(envelope: Envelope, include_usage: bool) -> Self {
        Self { envelope, include_usage, replies: Vec::new() }
    }

    fn chunk(&self, state: &ResponseState, choice: Choice) -> String {
        let member = match self.include_usage {
            true => Some(("usage", Value::Null)),
            false if state.unfinished == 0 => self.totals(state),
            false => None,
        };
        sse::event(self.envelope.write([choice], member.as_slice()).collect::<String>())
    }

    /// The engine's totals, which go in a chat's last chunk. They get no chunk of their own, since
    /// clients read the first choice of every chunk unless they have asked for `usage`.
    fn totals(&self, state: &ResponseState) -> Option<(&'static str, Value)> {
        let is_chat = self.envelope.endpoint == Endpoint::Chat;
        is_chat.then(|| ("waste", self.envelope.engine_totals(state)))
    }
}

impl StreamEncoder for ChunkEncoder {
    fn content_type(&self) -> &'static str {
        sse::CONTENT_TYPE
    }

    fn start(&mut self, state: &ResponseState) -> String {
        self.replies.resize_with(state.choices, ReplyProgress::default);
        if self.envelope.endpoint == Endpoint::Completion {
            return String::new();
        }
        let body = json!({"role": "assistant", "content": ""});
        (0..state.choices)
            .map(|index| self.chunk(state, Choice::new(index, body.clone())))
            .collect()
    }

    fn event(&mut self, state: &ResponseState, index: usize, event: ReplyEvent) -> String {
        let is_chat = self.envelope.endpoint == Endpoint::Chat;
        let progress = &mut self.replies[index];
        match event {
            ReplyEvent::Reasoning(text) => {
                self.chunk(state, Choice::new(index, json!({"reasoning_content": text})))
            }
            ReplyEvent::Content { text, logprobs } => {
                let logprobs = self.envelope.logprobs(state, logprobs, &mut progress.offsets);
                let body = if is_chat { json!({"content": text}) } else { text.into() };
                self.chunk(state, Choice { logprobs, ..Choice::new(index, body) })
            }
            ReplyEvent::ToolCall(call) => {
                let deltas = self.envelope.calls.deltas(&call, progress.tool_calls);
                progress.tool_calls += 1;
                deltas
                    .into_iter()
                    .map(|delta| self.chunk(state, Choice::new(index, delta)))
                    .collect()
            }
            ReplyEvent::Finished { reason, .. } => {
                let empty = Choice::new(index, if is_chat { json!({}) } else { "".into() });
                self.chunk(state, Choice { finish_reason: Some(reason), ..empty })
            }
        }
    }

    fn keep_alive(&mut self) -> String {
        sse::KEEP_ALIVE.into()
    }

    fn finish(&mut self, state: &ResponseState) -> String {
        if !self.include_usage {
            return DONE.into();
        }
        let mut members = vec![("usage", usage(state.usage))];
        members.extend(self.totals(state));
        sse::event(self.envelope.write([], &members).collect::<String>()) + DONE
    }

    fn fail(&mut self, error: &ApiError) -> String {
        sse::event(error::body(error)) + DONE
    }
}
