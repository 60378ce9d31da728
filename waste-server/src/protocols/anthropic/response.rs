//! Writing Anthropic's `Message`, and the parts that a stream shares with it.

use serde_json::{Value, json};
use waste_model::ToolCall;

use super::call_ids;
use crate::api::{FinishReason, Reply, Usage};
use crate::protocols::stamps::unique_id;
use crate::shared::Shared;

/// The signature of every thinking block. It proves nothing and is never checked, but clients send
/// back only the thoughts that have one.
pub(super) const SIGNATURE: &str = "d2FzdGU=";

/// What a response says besides its content.
pub(super) struct Envelope {
    id: String,
    model: String,
    context: usize,
    /// The limit that the request has set.
    max_tokens: usize,
}

impl Envelope {
    pub fn new(shared: &Shared, max_tokens: Option<usize>) -> Self {
        Self {
            id: unique_id("msg_"),
            model: shared.model_id.clone(),
            context: shared.limits.context,
            max_tokens: max_tokens.unwrap_or(shared.settings.max_tokens),
        }
    }

    /// A message that has no content yet, and has not stopped.
    pub fn empty_message(&self, counts: Usage) -> Value {
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model,
            "content": [], "stop_reason": null, "stop_sequence": null, "usage": usage(counts),
        })
    }

    /// The JSON text of a finished message.
    pub fn whole(&self, counts: Usage, reply: Reply) -> String {
        let mut blocks = Vec::new();
        if !reply.reasoning.is_empty() {
            let thoughts = reply.reasoning;
            blocks.push(json!({"type": "thinking", "thinking": thoughts, "signature": SIGNATURE}));
        }
        if !reply.content.is_empty() {
            blocks.push(json!({"type": "text", "text": reply.content}));
        }
        blocks.extend(reply.tool_calls.iter().map(|call| tool_use(call, input(call))));
        let mut message = self.empty_message(counts);
        message["content"] = blocks.into();
        let reason = reply.finish_reason.expect("the reply has finished");
        for (key, value) in self.stop(counts, reason, reply.stop_text) {
            message[key] = value;
        }
        message.to_string()
    }

    /// The members that say why a reply has ended.
    pub fn stop(
        &self,
        counts: Usage,
        reason: FinishReason,
        stop_text: Option<String>,
    ) -> [(&'static str, Value); 2] {
        let room = self.context.saturating_sub(counts.prompt_tokens);
        let (reason, sequence) = match reason {
            FinishReason::ToolCalls => ("tool_use", None),
            FinishReason::Length if room < self.max_tokens => {
                ("model_context_window_exceeded", None)
            }
            FinishReason::Length => ("max_tokens", None),
            FinishReason::Stop if stop_text.is_some() => ("stop_sequence", stop_text),
            FinishReason::Stop => ("end_turn", None),
        };
        [("stop_reason", reason.into()), ("stop_sequence", sequence.into())]
    }
}

/// A `tool_use` block with a new id.
pub(super) fn tool_use(call: &ToolCall, input: Value) -> Value {
    let id = call_ids::for_client(call.id.as_deref());
    json!({"type": "tool_use", "id": id, "name": call.name, "input": input})
}

/// A call's arguments as an object, which is all that clients take. If the model has written
/// anything else, the object holds that text, so that the tool can say what is wrong with it.
pub(super) fn input(call: &ToolCall) -> Value {
    let arguments = serde_json::from_str(&call.arguments).ok().filter(Value::is_object);
    arguments.unwrap_or_else(|| json!({"INVALID_JSON": call.arguments}))
}

/// In Anthropic's accounting, the three kinds of input tokens add up to the prompt.
pub(super) fn usage(counts: Usage) -> Value {
    json!({
        "input_tokens": counts.prompt_tokens.saturating_sub(counts.cached_tokens),
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": counts.cached_tokens,
        "output_tokens": counts.completion_tokens,
    })
}
