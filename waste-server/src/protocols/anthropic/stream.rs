//! Writing Anthropic's streamed responses, as named server-sent events.

use serde_json::{Value, json};

use super::error;
use super::response::{Envelope, SIGNATURE, input, tool_use, usage};
use crate::api::{ApiError, ReplyEvent, ResponseState, Usage};
use crate::protocols::protocol::StreamEncoder;
use crate::protocols::sse;

/// Turns the events of one reply into content blocks, of which one is open at a time.
pub(super) struct EventEncoder {
    envelope: Envelope,
    open: Option<Kind>,
    /// The index of the open block, or else of the next one.
    index: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Thinking,
    Text,
    ToolUse,
}

impl EventEncoder {
    pub fn new(envelope: Envelope) -> Self {
        Self { envelope, open: None, index: 0 }
    }

    /// Adds `delta` to the open block if that is of this `kind`. Otherwise `empty_block` opens first.
    fn extend(&mut self, kind: Kind, empty_block: Value, delta: &Value) -> String {
        if self.open == Some(kind) {
            return self.delta(delta);
        }
        let closing = self.close();
        self.open = Some(kind);
        let start = json!({"type": "content_block_start", "index": self.index, "content_block": empty_block});
        closing + &frame(&start) + &self.delta(delta)
    }

    fn delta(&self, delta: &Value) -> String {
        frame(&json!({"type": "content_block_delta", "index": self.index, "delta": delta}))
    }

    /// Ends the open block, if there is one.
    fn close(&mut self) -> String {
        let signature = match self.open.take() {
            None => return String::new(),
            Some(Kind::Thinking) => {
                self.delta(&json!({"type": "signature_delta", "signature": SIGNATURE}))
            }
            Some(_) => String::new(),
        };
        let stop = frame(&json!({"type": "content_block_stop", "index": self.index}));
        self.index += 1;
        signature + &stop
    }
}

impl StreamEncoder for EventEncoder {
    fn content_type(&self) -> &'static str {
        sse::CONTENT_TYPE
    }

    fn start(&mut self, state: &ResponseState) -> String {
        // How much is reused is not known yet. The counts in `message_delta` replace these.
        let message = self.envelope.empty_message(Usage { cached_tokens: 0, ..state.usage });
        frame(&json!({"type": "message_start", "message": message}))
    }

    fn event(&mut self, state: &ResponseState, _: usize, event: ReplyEvent) -> String {
        match event {
            ReplyEvent::Reasoning(text) => self.extend(
                Kind::Thinking,
                json!({"type": "thinking", "thinking": "", "signature": ""}),
                &json!({"type": "thinking_delta", "thinking": text}),
            ),
            ReplyEvent::Content { text, .. } => self.extend(
                Kind::Text,
                json!({"type": "text", "text": ""}),
                &json!({"type": "text_delta", "text": text}),
            ),
            ReplyEvent::ToolCall(call) => {
                let delta =
                    json!({"type": "input_json_delta", "partial_json": input(&call).to_string()});
                self.extend(Kind::ToolUse, tool_use(&call, json!({})), &delta) + &self.close()
            }
            ReplyEvent::Finished { reason, stop_text, .. } => {
                let stop = Value::from_iter(self.envelope.stop(state.usage, reason, stop_text));
                let end =
                    json!({"type": "message_delta", "delta": stop, "usage": usage(state.usage)});
                self.close() + &frame(&end)
            }
        }
    }

    fn keep_alive(&mut self) -> String {
        frame(&json!({"type": "ping"}))
    }

    fn finish(&mut self, _: &ResponseState) -> String {
        frame(&json!({"type": "message_stop"}))
    }

    fn fail(&mut self, error: &ApiError) -> String {
        frame(&error::body(error))
    }
}

/// An event is named after the `type` of its data.
fn frame(data: &Value) -> String {
    sse::named_event(data["type"].as_str().expect("every event has a type"), data)
}
