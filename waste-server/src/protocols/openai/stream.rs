//! Writing OpenAI's streamed responses, as chunks in server-sent events.

use serde_json::{Value, json};

use super::error;
use super::logprobs::TextOffsets;
use super::response::{Choice, Endpoint, Envelope, tool_call, usage};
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
    pub fn new(envelope: Envelope, choices: usize, include_usage: bool) -> Self {
        let replies = (0..choices).map(|_| ReplyProgress::default()).collect();
        Self { envelope, include_usage, replies }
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
        let body = match self.envelope.endpoint {
            Endpoint::Chat => json!({"role": "assistant", "content": ""}),
            Endpoint::Completion if state.echo.is_empty() => return String::new(),
            Endpoint::Completion => state.echo.as_str().into(),
        };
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
                let number = progress.tool_calls;
                progress.tool_calls += 1;
                let parts =
                    [tool_call(&call, ""), json!({"function": {"arguments": call.arguments}})];
                let chunk = |mut part: Value| {
                    part["index"] = number.into();
                    self.chunk(state, Choice::new(index, json!({"tool_calls": [part]})))
                };
                parts.map(chunk).concat()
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
