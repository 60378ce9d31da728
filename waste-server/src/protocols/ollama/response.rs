//! Writing Ollama's responses. A whole one has the same shape as the last line of a stream.

use std::iter::once;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::{Value, json};
use waste_model::ToolCall;

use super::context::Context;
use super::stream::LineEncoder;
use crate::api::{FinishReason, Reply, Request, ResponseState, Result};
use crate::protocols::fields::Fields;
use crate::protocols::openai::scored_tokens;
use crate::protocols::protocol::{Encoder, Generation, JsonParts, Outcome};
use crate::protocols::stamps::unique_id;
use crate::shared::Shared;

/// The longest name of a model that a response repeats.
const MAX_NAME_BYTES: usize = 256;

/// The two routes that generate. A chat's text is in `message`, and a prompt's is at the top.
#[derive(Clone, Copy)]
pub(super) enum Endpoint {
    Chat,
    Generate,
}

/// The JSON object around a reply, or around each part of one.
pub(super) struct Envelope {
    shared: Arc<Shared>,
    endpoint: Endpoint,
    /// The model as the request names it.
    model: String,
    is_streamed: bool,
    /// The conversation up to the reply, if the response has a `context`.
    pub context: Option<Context>,
    /// The number of calls that have been written.
    calls: usize,
}

impl Envelope {
    pub fn new(shared: &Arc<Shared>, fields: Fields, endpoint: Endpoint) -> Result<Self> {
        let named = fields.get("model", "a string", Value::as_str)?;
        let named = named.filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()));
        Ok(Self {
            shared: shared.clone(),
            endpoint,
            model: named.unwrap_or(&shared.model_id).to_owned(),
            is_streamed: fields.boolean("stream")?.unwrap_or(true),
            context: None,
            calls: 0,
        })
    }

    /// Has the model reply to `request`, and writes the response in the form that was asked for.
    pub fn generation(mut self, mut request: Request) -> Outcome {
        request.encoder_bytes = self.context.as_ref().map_or(0, |all| size_of_val(all.numbers()));
        let encoder = match self.is_streamed {
            true => Encoder::Stream(Box::new(LineEncoder::new(self))),
            false => Encoder::Whole(Box::new(move |state, mut replies| {
                let reply = replies.swap_remove(0);
                let ending = self.ending(state, &reply);
                self.write(reply, ending)
            })),
        };
        Outcome::Generate(Generation { request, encoder }.into())
    }

    /// Answers a request without a prompt, with which clients load the model or unload it. The model
    /// is loaded for as long as the server runs, so there is nothing to do.
    pub fn loaded(mut self, fields: Fields) -> Outcome {
        let keep_alive = &fields.0["keep_alive"];
        let of_text = |text: &str| text.trim_end_matches(char::is_alphabetic).parse().ok();
        let is_zero = keep_alive.as_f64().or_else(|| of_text(keep_alive.as_str()?)) == Some(0.0);
        let mut json = self.object(Reply::default());
        json["done"] = true.into();
        json["done_reason"] = if is_zero { "unload" } else { "load" }.into();
        Outcome::Answer(json)
    }

    /// An object with `part` of the reply, and then `ending`, which is the text of its last members.
    pub fn write(&mut self, mut part: Reply, ending: String) -> JsonParts {
        let scores = std::mem::take(&mut part.logprobs);
        let mut head = self.object(part).to_string();
        head.pop();
        let tail = format!(",{ending}}}");
        if scores.is_empty() {
            return Box::new(once(head + &tail));
        }
        let scores = scored_tokens(&self.shared, &scores.into());
        Box::new(once(head + r#","logprobs":"#).chain(scores).chain([tail]))
    }

    /// The members that end a response: why `reply` has ended, its counts, its times and its context.
    pub fn ending(&mut self, state: &ResponseState, reply: &Reply) -> String {
        let (now, usage) = (Instant::now(), state.usage);
        let first_token = state.first_token.get().copied().unwrap_or(now);
        // Clients divide by these, so none is zero.
        let nanoseconds = |time: Duration| time.as_nanos().max(1) as u64;
        let is_cut = reply.finish_reason == Some(FinishReason::Length);
        let members = json!({
            "done": true,
            "done_reason": if is_cut { "length" } else { "stop" },
            "total_duration": nanoseconds(now - state.started),
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": nanoseconds(first_token - state.started),
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(now - first_token),
        });
        let members = members.to_string();
        let members = &members[1..members.len() - 1];
        let Some(mut context) = self.context.take() else { return members.to_owned() };
        context.push_reply(&self.shared, reply);
        // As JSON values, the numbers would take many times the memory of their text.
        format!(r#"{members},"context":{:?}"#, context.numbers())
    }

    /// The members that every object starts with.
    fn object(&mut self, Reply { reasoning, content, tool_calls, .. }: Reply) -> Value {
        let mut json = json!({"model": self.model, "created_at": Timestamp::now().to_string()});
        let holder = match self.endpoint {
            Endpoint::Chat => {
                json["message"] = json!({"role": "assistant", "content": content});
                &mut json["message"]
            }
            Endpoint::Generate => {
                json["response"] = content.into();
                &mut json
            }
        };
        if !reasoning.is_empty() {
            holder["thinking"] = reasoning.into();
        }
        if !tool_calls.is_empty() {
            holder["tool_calls"] = tool_calls.iter().map(|call| self.tool_call(call)).collect();
        }
        json
    }

    fn tool_call(&mut self, call: &ToolCall) -> Value {
        // Clients fail on arguments that are not an object, so any others are passed on inside one.
        let arguments = match serde_json::from_str(&call.arguments) {
            Ok(object @ Value::Object(_)) => object,
            _ => json!({"arguments": call.arguments}),
        };
        let function = json!({"index": self.calls, "name": call.name, "arguments": arguments});
        self.calls += 1;
        json!({"id": call.id.clone().unwrap_or_else(|| unique_id("call_")), "function": function})
    }
}
