//! Turning the items of a conversation into the messages of the library's JSON.

use std::mem::take;

use serde_json::{Value, json};

use super::content;
use super::history::InputItem;
use super::tools::{Tools, flat_name};
use crate::api::{FieldNames, Result, invalid, unsupported};
use crate::protocols::custom_tools::CUSTOM_INPUT;

/// The types of items that say nothing to the model.
const SILENT_TYPES: [&str; 8] = [
    "mcp_list_tools",
    "mcp_approval_request",
    "mcp_approval_response",
    "program",
    "program_output",
    "reasoning_deadline",
    "ghost_snapshot",
    "other",
];

/// The messages so far.
pub(super) struct Messages<'a> {
    messages: Vec<Value>,
    /// The model's turn that later items may still add to.
    turn: Option<Turn>,
    tools: &'a mut Tools,
    names: &'a mut FieldNames,
}

/// One turn of the model. Its thoughts, its text and each of its calls come as items of their own.
#[derive(Default)]
struct Turn {
    thoughts: String,
    text: String,
    calls: Vec<Value>,
    ends_with_text: bool,
}

impl<'a> Messages<'a> {
    /// The tools that items declare are added to `tools`, and each message's origin to `names`.
    pub fn new(tools: &'a mut Tools, names: &'a mut FieldNames) -> Self {
        Self { messages: Vec::new(), turn: None, tools, names }
    }

    pub fn add_system(&mut self, path: &str, text: String) {
        self.push(path, json!({"role": "system"}), text.into());
    }

    pub fn add(&mut self, InputItem { path, mut json }: InputItem) -> Result<()> {
        let kind = match json["type"].take() {
            Value::Null => "message".into(),
            Value::String(kind) => kind,
            _ => return Err(invalid(path + ".type", "must be a string")),
        };
        let has_call_id = !json["call_id"].is_null();
        match &*kind {
            "message" => self.add_message(&path, json)?,
            "reasoning" => {
                let turn = self.turn(&path);
                turn.thoughts += &content::thoughts(&json);
                turn.ends_with_text = false;
            }
            "function_call" => self.add_call(&path, json, None),
            "custom_tool_call" => {
                let input = Some(json["input"].take()).filter(|input| !input.is_null());
                json["arguments"] = json!({CUSTOM_INPUT: input.unwrap_or("".into())});
                self.add_call(&path, json, None);
            }
            "additional_tools" | "tool_search_output" => {
                self.tools.declare(json["tools"].take(), &format!("{path}.tools"))?;
            }
            "current_time_reminder" => {
                let time = json["current_time"].as_str().unwrap_or_default();
                self.add_system(&path, format!("The current time is {time}."));
            }
            // Only the server that wrote this summary can read it, and the client has nothing else.
            "compaction" => {
                let note = "[An earlier part of this conversation is left out.]";
                self.push(&path, json!({"role": "user"}), note.into());
            }
            // The tools that a search has found are declared, so the search itself says nothing.
            "tool_search_call" => {}
            kind if SILENT_TYPES.contains(&kind) => {}
            kind if kind.ends_with("_call_output") => self.add_result(&path, json),
            // The client has run one of OpenAI's built-in tools, such as `shell`.
            kind if kind.ends_with("_call") && has_call_id => {
                self.add_call(&path, json, kind.strip_suffix("_call"));
            }
            // Another server has run a hosted tool, and the message after it says what it found.
            kind if kind.ends_with("_call") => {}
            kind => {
                let reason = format!("this server does not support items of the type `{kind:.64}`");
                return Err(unsupported(path + ".type", reason));
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Vec<Value> {
        self.end_turn();
        self.messages
    }

    fn add_message(&mut self, path: &str, mut json: Value) -> Result<()> {
        match json["role"].as_str() {
            Some("assistant") => {
                // Two messages in a row are two turns.
                let is_over = |turn: &Turn| turn.ends_with_text && turn.calls.is_empty();
                if self.turn.as_ref().is_some_and(is_over) {
                    self.end_turn();
                }
                let turn = self.turn(path);
                turn.text += &content::text(&json["content"]);
                turn.ends_with_text = true;
                // Some clients send a history that they have kept from chat completions.
                turn.calls.extend(json["tool_calls"].as_array_mut().map(take).unwrap_or_default());
            }
            Some("tool") => {
                let message = json!({"role": "tool", "tool_call_id": json["tool_call_id"]});
                self.push(path, message, content::parts(json["content"].take()));
            }
            Some(role @ ("user" | "system" | "developer")) => {
                let message = json!({"role": role});
                self.push(path, message, content::parts(json["content"].take()));
            }
            _ => {
                let reason = "must be user, assistant, system or developer";
                return Err(invalid(format!("{path}.role"), reason));
            }
        }
        Ok(())
    }

    /// Adds a call of the tool that the item names, or else of the built-in tool `built_in`.
    fn add_call(&mut self, path: &str, mut json: Value, built_in: Option<&str>) {
        let name = json["name"].as_str().or(built_in).unwrap_or_default();
        let name = flat_name(json["namespace"].as_str(), name);
        let mut call =
            json!({"id": json["call_id"], "type": "function", "function": {"name": name}});
        let key =
            ["arguments", "action", "operation"].into_iter().find(|&key| !json[key].is_null());
        call["function"]["arguments"] = key.map_or(json!({}), |key| json[key].take());

        let turn = self.turn(path);
        let number = turn.calls.len();
        turn.calls.push(call);
        turn.ends_with_text = false;
        let place = format!("messages[{}].tool_calls[{number}].function", self.messages.len());
        self.names.add(place, path);
    }

    fn add_result(&mut self, path: &str, mut json: Value) {
        let is_part = |part: &Value| part["type"].is_string();
        let output = match json["output"].take() {
            Value::Null => "".into(),
            text @ Value::String(_) => text,
            Value::Array(parts) if parts.iter().all(is_part) => parts.into(),
            part if part["type"] == "computer_screenshot" => vec![part].into(),
            other => other.to_string().into(),
        };
        // The result of a `local_shell` call has the call's id as its own.
        let id = json.get("call_id").filter(|id| !id.is_null()).unwrap_or(&json["id"]);
        let mut message = json!({"role": "tool", "tool_call_id": id});
        if let Some(name) = json["name"].as_str() {
            message["name"] = flat_name(json["namespace"].as_str(), name).into();
        }
        self.push(path, message, content::parts(output));
        let place = format!("messages[{}].content", self.messages.len() - 1);
        self.names.add(place, format!("{path}.output"));
    }

    /// Adds a message of anyone but the model. `content` is moved into it, since it may be large.
    fn push(&mut self, path: &str, mut message: Value, content: Value) {
        self.end_turn();
        self.name_next(path);
        message["content"] = content;
        self.messages.push(message);
    }

    /// The model's current turn, which starts with the item at `path` if there is none.
    fn turn(&mut self, path: &str) -> &mut Turn {
        if self.turn.is_none() {
            self.name_next(path);
        }
        self.turn.get_or_insert_default()
    }

    fn end_turn(&mut self) {
        let Some(Turn { thoughts, text, calls, .. }) = self.turn.take() else { return };
        let mut message = json!({"role": "assistant"});
        message["content"] = Some(text).filter(|text| !text.is_empty() || calls.is_empty()).into();
        if !thoughts.is_empty() {
            message["reasoning_content"] = thoughts.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        self.messages.push(message);
    }

    fn name_next(&mut self, path: &str) {
        self.names.add(format!("messages[{}]", self.messages.len()), path);
    }
}
