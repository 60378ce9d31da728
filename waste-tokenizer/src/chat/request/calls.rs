//! Reads the tool calls in a history, whatever state their arguments have come back in.

use std::borrow::Cow;

use serde_json::Value;

use super::fields::{Object, id, text};
use crate::Result;
use crate::json::{self, Member};

/// The name that a prompt gives a tool whose own name the history has lost.
pub(crate) const UNKNOWN_TOOL: &str = "unknown";

/// A tool call that the model made in an earlier turn.
pub(crate) struct Call<'a> {
    pub id: Option<String>,
    pub name: &'a str,
    pub arguments: Arguments<'a>,
    /// The arguments as the request spells them, if it gives them as the text of an object.
    pub spelling: Option<&'a str>,
}

pub(crate) enum Arguments<'a> {
    Members(Vec<Member>),
    /// The text of arguments that are not a JSON object, or not JSON at all.
    Broken(Cow<'a, str>),
}

impl<'a> Call<'a> {
    /// Reads a message's `tool_calls`, or else the one `function_call` of OpenAI's older API.
    pub(super) fn list(message: Object<'a, '_>) -> Result<Vec<Self>> {
        // Clients in Lua cannot tell an empty list from an empty object.
        let mut calls = match message.json["tool_calls"].as_object() {
            Some(members) if members.is_empty() => Vec::new(),
            _ => message.objects("tool_calls", |call| Ok(Self::read(call.json)))?,
        };
        let older = &message.json["function_call"];
        if calls.is_empty() && text(&older["name"]).is_some() {
            calls.push(Self::read(older));
        }
        Ok(calls)
    }

    fn read(call: &'a Value) -> Self {
        let nested = [&call["function"], &call["custom"]].into_iter().find(|v| v.is_object());
        let function = nested.unwrap_or(call);
        let given = &function["arguments"];
        let arguments = match &function["input"] {
            // A custom tool takes one string, which a prompt has as the argument `input`.
            input @ Value::String(_) if given.is_null() => {
                Arguments::Members(vec![Member { key: "input".into(), value: input.to_string() }])
            }
            input if given.is_null() => Arguments::read(input),
            _ => Arguments::read(given),
        };
        Self {
            id: id(&call["id"]),
            name: text(&function["name"]).unwrap_or(UNKNOWN_TOOL),
            arguments,
            spelling: given.as_str().filter(|text| text.trim_start().starts_with('{')),
        }
    }
}

impl<'a> Arguments<'a> {
    fn read(given: &'a Value) -> Self {
        let text = given.as_str().map_or_else(|| given.to_string().into(), Cow::Borrowed);
        // Some clients encode the text of the arguments a second time.
        let inner = serde_json::from_str::<String>(&text);
        let members = match inner.as_deref().unwrap_or(&text).trim() {
            "" | "null" => Some(Vec::new()),
            object => json::normalize(object).and_then(|_| json::members(object)),
        };
        members.map_or(Self::Broken(text), Self::Members)
    }

    /// Returns the arguments as one text.
    pub fn text(&self) -> String {
        match self {
            Self::Members(members) => json::object(members),
            Self::Broken(text) => text.to_string(),
        }
    }
}
