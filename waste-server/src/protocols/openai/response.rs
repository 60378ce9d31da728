//! Writing OpenAI's responses: whole ones, and the parts that they share with a stream's chunks.

use std::iter::once;
use std::sync::Arc;

use serde_json::{Value, json};
use waste_model::ScoredToken;

use super::calls::CallFormat;
use super::logprobs::{self, TextOffsets};
use crate::api::{FinishReason, Reply, ResponseState, Usage};
use crate::protocols::protocol::JsonParts;
use crate::protocols::stamps::{unique_id, unix_time};
use crate::shared::Shared;

/// The two routes that generate. Their responses differ in a few names and shapes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Endpoint {
    Chat,
    Completion,
}

/// The JSON object around the choices of a response, or around those of each of its chunks.
pub(super) struct Envelope {
    shared: Arc<Shared>,
    pub endpoint: Endpoint,
    pub calls: CallFormat,
    id: String,
    created: u64,
    /// The value of `object`.
    object: &'static str,
    /// The key under which a choice has its body.
    body_key: &'static str,
}

/// An item of `choices`.
pub(super) struct Choice {
    pub index: usize,
    /// A chat's message or delta, or a completion's text.
    pub body: Value,
    pub logprobs: Option<JsonParts>,
    pub finish_reason: Option<FinishReason>,
}

impl Choice {
    pub fn new(index: usize, body: Value) -> Self {
        Self { index, body, logprobs: None, finish_reason: None }
    }
}

impl Envelope {
    pub fn new(
        shared: Arc<Shared>,
        endpoint: Endpoint,
        calls: CallFormat,
        is_streamed: bool,
    ) -> Self {
        let (id_prefix, object, body_key) = match endpoint {
            Endpoint::Chat if is_streamed => ("chatcmpl-", "chat.completion.chunk", "delta"),
            Endpoint::Chat => ("chatcmpl-", "chat.completion", "message"),
            Endpoint::Completion => ("cmpl-", "text_completion", "text"),
        };
        let (id, created) = (unique_id(id_prefix), unix_time());
        Self { shared, endpoint, calls, id, created, object, body_key }
    }

    /// A response that is not streamed.
    pub fn whole(&self, state: &ResponseState, replies: Vec<Reply>) -> JsonParts {
        let choice = |(index, mut reply): (usize, Reply)| {
            let tokens = std::mem::take(&mut reply.logprobs);
            let logprobs = self.logprobs(state, tokens, &mut TextOffsets::default());
            let finish_reason = reply.finish_reason;
            let body = match self.endpoint {
                Endpoint::Chat => message(reply, &self.calls),
                Endpoint::Completion => reply.content.into(),
            };
            Choice { index, body, logprobs, finish_reason }
        };
        let members = [("usage", usage(state.usage)), ("waste", self.engine_totals(state))];
        self.write(replies.into_iter().enumerate().map(choice), &members)
    }

    /// A response or a chunk with these `choices`, followed by any further `members`.
    pub fn write(
        &self,
        choices: impl IntoIterator<Item = Choice>,
        members: &[(&str, Value)],
    ) -> JsonParts {
        let Self { id, object, created, .. } = self;
        let model = Value::from(&*self.shared.model_id);
        let head =
            format!(r#"{{"id":"{id}","object":"{object}","created":{created},"model":{model},"#);
        let choices: Vec<_> = choices.into_iter().map(|choice| self.write_choice(choice)).collect();
        let comma = |(number, choice)| (number > 0).then(|| ",".into()).into_iter().chain(choice);
        let choices = choices.into_iter().enumerate().flat_map(comma);
        let members: String =
            members.iter().map(|(key, value)| format!(r#","{key}":{value}"#)).collect();
        Box::new(once(head + r#""choices":["#).chain(choices).chain([format!("]{members}}}")]))
    }

    fn write_choice(&self, Choice { index, body, logprobs, finish_reason }: Choice) -> JsonParts {
        let head = format!(r#"{{"index":{index},"{}":{body},"logprobs":"#, self.body_key);
        let logprobs = logprobs.unwrap_or_else(|| Box::new(once("null".into())));
        let reason = Value::from(finish_reason.map(|reason| match reason {
            FinishReason::Stop => "stop",
            FinishReason::Length => "length",
            FinishReason::ToolCalls if self.calls.is_legacy => "function_call",
            FinishReason::ToolCalls => "tool_calls",
        }));
        Box::new(once(head).chain(logprobs).chain([format!(r#","finish_reason":{reason}}}"#)]))
    }

    /// The `logprobs` of a choice, if the request has asked for them.
    pub fn logprobs(
        &self,
        state: &ResponseState,
        tokens: Vec<ScoredToken>,
        offsets: &mut TextOffsets,
    ) -> Option<JsonParts> {
        state.has_logprobs.then(|| match self.endpoint {
            Endpoint::Chat => logprobs::chat(&self.shared, tokens),
            Endpoint::Completion => logprobs::completion(&self.shared, tokens, offsets),
        })
    }

    /// The `waste` member: what the engine has done since it started, and this request's time.
    pub fn engine_totals(&self, state: &ResponseState) -> Value {
        let (model, stats) = (&self.shared.model, self.shared.model.stats());
        json!({
            "tokens_generated": self.shared.metrics.generated_tokens.get(),
            "experts_hit": stats.hits,
            "experts_missed": stats.misses,
            "expert_hit_rate": stats.hit_rate(),
            "bytes_read": stats.bytes_read,
            "direct_io": model.direct_io(),
            "ms": state.started.elapsed().as_micros() as f64 / 1e3,
        })
    }
}

pub(super) fn usage(Usage { prompt_tokens, completion_tokens, cached_tokens }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    })
}

fn message(Reply { reasoning, content, tool_calls, .. }: Reply, calls: &CallFormat) -> Value {
    // Clients expect a string unless there are calls, even if the reply ended before any text.
    let content = Some(content).filter(|text| !text.is_empty() || tool_calls.is_empty());
    let mut message = json!({"role": "assistant", "content": content, "refusal": null});
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !tool_calls.is_empty() {
        let (key, value) = calls.member(&tool_calls);
        message[key] = value;
    }
    message
}
