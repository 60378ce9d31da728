//! The items that a reply consists of, and their JSON.

use std::sync::Arc;

use serde_json::{Value, json};
use waste_model::{ScoredToken, ToolCall};

use super::content::opaque_thoughts;
use super::json_parts::{list, members, object, whole};
use super::store::{CUSTOM_CALL_ID, FUNCTION_CALL_ID, MESSAGE_ID, REASONING_ID};
use super::tools::{ToolName, ToolNames};
use crate::protocols::custom_tools::custom_input;
use crate::protocols::openai;
use crate::protocols::protocol::JsonParts;
use crate::protocols::stamps::unique_id;
use crate::shared::Shared;

/// How far an item or a response has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    InProgress,
    Completed,
    Incomplete,
}

impl Status {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InProgress => "in_progress",
            Self::Completed => "completed",
            Self::Incomplete => "incomplete",
        }
    }
}

/// The forms in which a request wants the model's thoughts.
#[derive(Clone, Copy)]
pub(super) struct ThoughtsForm {
    /// Whether they come as the item's `summary`, which is all that some clients show, instead of as
    /// its `content`.
    pub is_summary: bool,
    pub has_encrypted_content: bool,
}

pub(super) enum Kind {
    Reasoning(ThoughtsForm),
    Message,
    Call { tool: ToolName, call_id: String },
}

/// An item of a response's `output`.
pub(super) struct OutputItem {
    pub id: String,
    pub kind: Kind,
    pub status: Status,
    /// The thoughts, the text of the message, or the arguments or input of the call.
    pub text: String,
    pub logprobs: Arc<Vec<ScoredToken>>,
}

impl OutputItem {
    /// An item that has no text yet.
    pub fn new(kind: Kind) -> Self {
        let id = unique_id(match &kind {
            Kind::Reasoning(_) => REASONING_ID,
            Kind::Message => MESSAGE_ID,
            Kind::Call { tool, .. } if tool.is_custom => CUSTOM_CALL_ID,
            Kind::Call { .. } => FUNCTION_CALL_ID,
        });
        Self { id, kind, status: Status::InProgress, text: String::new(), logprobs: Arc::default() }
    }

    /// The kind and the text of the item for a call. A tool that was not declared keeps its name.
    pub fn call(
        ToolCall { name, arguments, id, .. }: ToolCall,
        tools: &ToolNames,
    ) -> (Kind, String) {
        let tool = tools.get(&name).cloned();
        let tool = tool.unwrap_or(ToolName { name, namespace: None, is_custom: false });
        let text = if tool.is_custom { custom_input(arguments) } else { arguments };
        (Kind::Call { tool, call_id: id.unwrap_or_else(|| unique_id("call_")) }, text)
    }

    pub fn write(&self, shared: &Arc<Shared>) -> JsonParts {
        let Self { id, text, .. } = self;
        let status = self.status.as_str();
        // A stream announces an item before its one part.
        let has_part = self.status != Status::InProgress || !text.is_empty();
        let parts = || list(has_part.then(|| self.write_part(shared)));
        match &self.kind {
            Kind::Reasoning(form) => {
                let mut json = json!({"id": id, "type": "reasoning", "status": status});
                if form.has_encrypted_content && self.status != Status::InProgress {
                    json["encrypted_content"] = opaque_thoughts(text).into();
                }
                if form.is_summary {
                    return object(&members(&json), "summary", parts());
                }
                json["summary"] = json!([]);
                object(&members(&json), "content", parts())
            }
            Kind::Message => {
                let json =
                    json!({"id": id, "type": "message", "status": status, "role": "assistant"});
                object(&members(&json), "content", parts())
            }
            Kind::Call { tool, call_id } => {
                let (kind, key) = match tool.is_custom {
                    true => ("custom_tool_call", "input"),
                    false => ("function_call", "arguments"),
                };
                let mut json = json!({
                    "id": id, "type": kind, "status": status, "call_id": call_id, "name": tool.name,
                    key: text,
                });
                if let Some(namespace) = &tool.namespace {
                    json["namespace"] = Value::from(&**namespace);
                }
                whole(&json)
            }
        }
    }

    /// The one part of a message or of a reasoning item.
    pub fn write_part(&self, shared: &Arc<Shared>) -> JsonParts {
        if let Kind::Reasoning(form) = self.kind {
            let kind = if form.is_summary { "summary_text" } else { "reasoning_text" };
            return whole(&json!({"type": kind, "text": self.text}));
        }
        let json = json!({"type": "output_text", "text": self.text, "annotations": []});
        object(&members(&json), "logprobs", openai::scored_tokens(shared, &self.logprobs))
    }
}
