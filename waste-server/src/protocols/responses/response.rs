//! The response object: what it repeats of its request, its output and its usage.

use std::sync::Arc;

use serde_json::{Value, json};

use super::history::PREVIOUS;
use super::json_parts::{list, members, object};
use super::output::{Kind, OutputItem, Status, ThoughtsForm};
use super::store::{Entry, RESPONSE_ID, Record, Store};
use super::tools::{ToolNames, is_shown};
use crate::api::{FinishReason, Reply, Request, ResponseState, Usage};
use crate::memory::Purpose;
use crate::protocols::protocol::JsonParts;
use crate::protocols::stamps::{unique_id, unix_time};
use crate::shared::Shared;

/// The members of a request that its response repeats.
pub(super) struct Echo {
    /// Those that tend to differ between the requests of a conversation.
    own: Value,
    /// The others, as JSON text without braces.
    settings: Arc<Entry>,
}

impl Echo {
    /// Copies them from a request, before anything has been moved out of it.
    pub fn of(json: &Value) -> Self {
        let or = |value: &Value, default| if value.is_null() { default } else { value.clone() };
        let tools = json["tools"].as_array().into_iter().flatten().filter(|tool| is_shown(tool));
        let settings = json!({
            "instructions": json["instructions"],
            "tools": tools.collect::<Vec<_>>(),
            "tool_choice": or(&json["tool_choice"], json!("auto")),
            "parallel_tool_calls": json["parallel_tool_calls"] != false,
            "text": {"format": or(&json["text"]["format"], json!({"type": "text"}))},
            "reasoning": {"effort": json["reasoning"]["effort"], "summary": json["reasoning"]["summary"]},
            "metadata": or(&json["metadata"], json!({})),
            "truncation": "disabled",
        });
        let own = json!({PREVIOUS: json[PREVIOUS]});
        Self { own, settings: Entry::new(None, members(&settings)) }
    }

    /// Adds the values that the request has come to, with the server's defaults.
    pub fn with_values(mut self, request: &Request) -> Self {
        // Through text, so that 0.7 is not written as the 0.699999988 that an `f32` makes of it.
        let short = |number: f32| Value::from(number.to_string().parse::<f64>().ok());
        self.own["temperature"] = short(request.sampling.temperature);
        self.own["top_p"] = short(request.sampling.top_p);
        self.own["max_output_tokens"] = request.max_tokens.filter(|&n| n < usize::MAX).into();
        self.own["top_logprobs"] = request.logprobs.unwrap_or(0).into();
        self
    }
}

/// Where a response is to be stored, and the items of its input.
pub(super) type Storage = (Arc<Store>, Vec<Arc<Entry>>);

/// A response that is being generated.
pub(super) struct Response {
    pub shared: Arc<Shared>,
    pub thoughts: ThoughtsForm,
    pub tools: ToolNames,
    pub output: Vec<OutputItem>,
    /// Its members, apart from `output` and those of `settings`.
    head: Value,
    settings: Arc<Entry>,
    storage: Option<Storage>,
}

impl Response {
    pub fn new(
        shared: Arc<Shared>,
        echo: Echo,
        thoughts: ThoughtsForm,
        tools: ToolNames,
        storage: Option<Storage>,
    ) -> Self {
        let mut head = json!({
            "id": unique_id(RESPONSE_ID), "object": "response", "created_at": unix_time(),
            "model": shared.model_id, "status": Status::InProgress.as_str(),
            "error": null, "incomplete_details": null, "usage": null,
        });
        if let (Value::Object(head), Value::Object(own)) = (&mut head, echo.own) {
            head.extend(own);
        }
        let mut response = Self {
            shared,
            thoughts,
            tools,
            output: Vec::new(),
            head,
            settings: echo.settings,
            storage,
        };
        // Until the response is stored, its input counts towards the queue.
        if response.bytes() > response.shared.limits.bytes(Purpose::Queue) {
            response.storage = None;
        }
        response
    }

    /// The memory that it holds of its request.
    pub fn bytes(&self) -> usize {
        let input = self.storage.iter().flat_map(|(_, input)| input).map(|item| item.bytes());
        self.settings.bytes() + 256 * self.tools.len() + input.sum::<usize>()
    }

    /// The response as it is now.
    pub fn write(&self) -> JsonParts {
        let members = format!("{},{}", members(&self.head), self.settings.text);
        object(&members, "output", list(self.output.iter().map(|item| item.write(&self.shared))))
    }

    /// Writes the response to a request that is not streamed.
    pub fn whole(mut self, state: &ResponseState, reply: Reply) -> JsonParts {
        let Reply { reasoning, content, logprobs, tool_calls, finish_reason, .. } = reply;
        let item =
            |(kind, text)| OutputItem { text, status: Status::Completed, ..OutputItem::new(kind) };
        if !reasoning.is_empty() {
            self.output.push(item((Kind::Reasoning(self.thoughts), reasoning)));
        }
        let reason = finish_reason.unwrap_or(FinishReason::Stop);
        if !content.is_empty() || (tool_calls.is_empty() && reason != FinishReason::Length) {
            self.output
                .push(OutputItem { logprobs: logprobs.into(), ..item((Kind::Message, content)) });
        }
        if let Some(last) = self.output.last_mut().filter(|_| tool_calls.is_empty()) {
            last.status = final_status(reason);
        }
        let calls = tool_calls.into_iter().map(|call| item(OutputItem::call(call, &self.tools)));
        self.output.extend(calls);
        self.finish(state, final_status(reason));
        self.write()
    }

    /// Ends the response, and stores it if its request has not declined that.
    pub fn finish(&mut self, state: &ResponseState, status: Status) {
        let Usage { prompt_tokens, completion_tokens, cached_tokens, .. } = state.usage;
        self.head["status"] = status.as_str().into();
        match status {
            Status::Incomplete => {
                self.head["incomplete_details"] = json!({"reason": "max_output_tokens"});
            }
            _ => self.head["completed_at"] = unix_time().into(),
        }
        self.head["usage"] = json!({
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
            "output_tokens": completion_tokens,
            "output_tokens_details": {"reasoning_tokens": state.reasoning_tokens},
            "total_tokens": prompt_tokens + completion_tokens,
        });

        let Some((store, mut items)) = self.storage.take() else { return };
        let input_len = items.len();
        for item in &mut self.output {
            // Log probabilities would take a hundred times the room of their text.
            let logprobs = std::mem::take(&mut item.logprobs);
            items.push(Entry::new(Some(item.id.clone()), item.write(&self.shared).collect()));
            item.logprobs = logprobs;
        }
        let id = self.head["id"].as_str().unwrap_or_default().to_owned();
        let (head, settings) = (members(&self.head), self.settings.clone());
        store.insert(
            Record { id, head, settings, items, input_len },
            self.shared.request_memory.covered(Purpose::Store),
        );
    }

    /// Ends the response with an `error`. It is not stored.
    pub fn fail(&mut self, error: Value) {
        (self.head["status"], self.head["error"]) = ("failed".into(), error);
        for item in self.output.iter_mut().filter(|item| item.status == Status::InProgress) {
            item.status = Status::Incomplete;
        }
    }
}

/// The status of a response that has ended for this reason, and of the item that was then open.
pub(super) fn final_status(reason: FinishReason) -> Status {
    if reason == FinishReason::Length { Status::Incomplete } else { Status::Completed }
}
