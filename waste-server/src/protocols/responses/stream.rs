//! Writing a streamed response, as numbered server-sent events.

use std::collections::VecDeque;
use std::sync::Arc;

use serde_json::{Value, json};
use waste_model::ScoredToken;

use super::error;
use super::json_parts::{members, object, whole};
use super::output::{Kind, OutputItem, Status};
use super::response::{Response, final_status};
use crate::api::{ApiError, FinishReason, ReplyEvent, ResponseState};
use crate::protocols::protocol::{JsonParts, StreamEncoder};
use crate::protocols::{openai, sse};

/// About how much text is written at a time. The events that end an item repeat all of its log
/// probabilities, which is more text than the budget has room for.
const CHUNK_BYTES: usize = 16 << 10;

/// Turns the events of a reply into those of the protocol. One item is open at a time.
pub(super) struct EventEncoder {
    response: Response,
    /// How the reply has ended, once it has.
    status: Status,
    sequence_number: usize,
    /// The events that have not been written to their end.
    backlog: VecDeque<JsonParts>,
}

/// How the events about the text of one kind of item are named.
struct EventNames {
    /// What comes before `.delta` and `.done`.
    text: &'static str,
    /// The member of the `.done` event that has the whole text.
    text_key: &'static str,
    /// If the text is in a part, what comes before `.added` and `.done`, and the key of its index.
    part: Option<(&'static str, &'static str)>,
}

impl EventNames {
    fn of(kind: &Kind) -> Self {
        let content = Some(("content_part", "content_index"));
        let (text, text_key, part) = match kind {
            Kind::Reasoning(form) if form.is_summary => (
                "reasoning_summary_text",
                "text",
                Some(("reasoning_summary_part", "summary_index")),
            ),
            Kind::Reasoning(_) => ("reasoning_text", "text", content),
            Kind::Message => ("output_text", "text", content),
            Kind::Call { tool, .. } if tool.is_custom => ("custom_tool_call_input", "input", None),
            Kind::Call { .. } => ("function_call_arguments", "arguments", None),
        };
        Self { text, text_key, part }
    }
}

/// A member of an event whose value is written in parts.
type LargeMember = Option<(&'static str, JsonParts)>;

impl EventEncoder {
    pub fn new(response: Response) -> Self {
        Self { response, status: Status::InProgress, sequence_number: 0, backlog: VecDeque::new() }
    }

    fn emit(&mut self, name: &str, mut data: Value, large: LargeMember) {
        (data["type"], data["sequence_number"]) = (name.into(), self.sequence_number.into());
        self.sequence_number += 1;
        let data = match large {
            Some((key, value)) => object(&members(&data), key, value),
            None => whole(&data),
        };
        self.backlog.push_back(sse::named_event_in_parts(name, data));
    }

    /// Emits an event that holds the whole response as it is now.
    fn emit_response(&mut self, name: &str) {
        self.emit(
            &format!("response.{name}"),
            json!({}),
            Some(("response", self.response.write())),
        );
    }

    fn emit_item(&mut self, stage: &str) {
        let data = json!({"output_index": self.response.output.len() - 1});
        let item = self.last().write(&self.response.shared);
        self.emit(&format!("response.output_item.{stage}"), data, Some(("item", item)));
    }

    fn emit_part(&mut self, stage: &str) {
        if let Some((name, _)) = EventNames::of(&self.last().kind).part {
            let part = self.last().write_part(&self.response.shared);
            self.emit(&format!("response.{name}.{stage}"), self.place(), Some(("part", part)));
        }
    }

    /// Emits the text of the last item, or a piece of it, as the member `key`.
    fn emit_text(
        &mut self,
        stage: &str,
        key: &str,
        text: String,
        logprobs: &Arc<Vec<ScoredToken>>,
    ) {
        let (mut data, kind) = (self.place(), &self.last().kind);
        data[key] = text.into();
        if let (Kind::Call { tool, .. }, "arguments") = (kind, key) {
            data["name"] = Value::from(&*tool.name);
        }
        let logprobs = matches!(kind, Kind::Message)
            .then(|| ("logprobs", openai::scored_tokens(&self.response.shared, logprobs)));
        self.emit(&format!("response.{}.{stage}", EventNames::of(kind).text), data, logprobs);
    }

    /// The members that say where in the output the text of the last item is.
    fn place(&self) -> Value {
        let (item, index) = (self.last(), self.response.output.len() - 1);
        let mut place = json!({"item_id": item.id, "output_index": index});
        if let Some((_, index_key)) = EventNames::of(&item.kind).part {
            place[index_key] = 0.into();
        }
        place
    }

    fn last(&self) -> &OutputItem {
        self.response.output.last().expect("an item has been opened")
    }

    fn open_item(&mut self) -> Option<&mut OutputItem> {
        self.response.output.last_mut().filter(|item| item.status == Status::InProgress)
    }

    /// Adds text to the open item if that is of the same kind, and else to a new one.
    fn append(&mut self, kind: Kind, text: String, logprobs: Vec<ScoredToken>) {
        let is_same = |item: &mut OutputItem| {
            std::mem::discriminant(&item.kind) == std::mem::discriminant(&kind)
        };
        if !self.open_item().is_some_and(is_same) {
            self.open(kind);
        }
        let item = self.open_item().expect("an item has been opened");
        item.text += &text;
        Arc::make_mut(&mut item.logprobs).extend_from_slice(&logprobs);
        self.emit_text("delta", "delta", text, &logprobs.into());
    }

    fn open(&mut self, kind: Kind) {
        self.close(Status::Completed);
        self.response.output.push(OutputItem::new(kind));
        self.emit_item("added");
        self.emit_part("added");
    }

    /// Ends the open item, if there is one.
    fn close(&mut self, status: Status) {
        let Some(item) = self.open_item() else { return };
        item.status = status;
        let (key, text) = (EventNames::of(&item.kind).text_key, item.text.clone());
        let logprobs = item.logprobs.clone();
        self.emit_text("done", key, text, &logprobs);
        self.emit_part("done");
        self.emit_item("done");
    }

    /// Takes the next text out of the backlog.
    fn chunk(&mut self) -> String {
        let mut text = String::new();
        while let Some(event) = self.backlog.front_mut().filter(|_| text.len() < CHUNK_BYTES) {
            match event.next() {
                Some(part) => text += &part,
                None => drop(self.backlog.pop_front()),
            }
        }
        text
    }
}

impl StreamEncoder for EventEncoder {
    fn content_type(&self) -> &'static str {
        sse::CONTENT_TYPE
    }

    fn start(&mut self, _: &ResponseState) -> String {
        self.emit_response("created");
        self.emit_response("in_progress");
        self.chunk()
    }

    fn event(&mut self, _: &ResponseState, _: usize, event: ReplyEvent) -> String {
        match event {
            ReplyEvent::Reasoning(text) => {
                self.append(Kind::Reasoning(self.response.thoughts), text, Vec::new());
            }
            ReplyEvent::Content { text, logprobs } => self.append(Kind::Message, text, logprobs),
            ReplyEvent::ToolCall(call) => {
                let (kind, text) = OutputItem::call(call, &self.response.tools);
                self.append(kind, text, Vec::new());
                self.close(Status::Completed);
            }
            ReplyEvent::Finished { reason, .. } => {
                // Clients expect a finished turn to have a message or a call, even if it is empty.
                let is_thoughts = |item: &OutputItem| matches!(item.kind, Kind::Reasoning(_));
                if reason != FinishReason::Length && self.response.output.iter().all(is_thoughts) {
                    self.open(Kind::Message);
                }
                self.status = final_status(reason);
                self.close(self.status);
            }
        }
        self.chunk()
    }

    /// It is an event and not a comment, since Codex gives up on a stream that has only comments.
    fn keep_alive(&mut self) -> String {
        self.emit_response("in_progress");
        self.chunk()
    }

    fn finish(&mut self, state: &ResponseState) -> String {
        self.response.finish(state, self.status);
        self.emit_response(self.status.as_str());
        self.chunk()
    }

    /// The `openai` packages raise an exception for the first event, and Codex reads the second.
    fn fail(&mut self, error: &ApiError) -> String {
        let error = error::in_stream(error);
        let event = json!({
            "code": error["code"], "message": error["message"], "param": error["param"], "error": error,
        });
        self.emit("error", event, None);
        self.response.fail(error);
        self.emit_response("failed");
        self.chunk()
    }

    fn backlog(&mut self) -> Option<String> {
        Some(self.chunk()).filter(|text| !text.is_empty())
    }
}
