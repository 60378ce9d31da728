//! Checks the messages of a request, and reads them into types that every dialect renders from.

use std::borrow::Cow;

use serde_json::Value;

use super::calls::Call;
use super::content::{Content, Part};
use super::continued::CONTINUE;
use super::fields::{Object, text};
use super::variables::KWARGS;
use super::{Request, invalid_field, results, unsupported_field};
use crate::Result;

/// The messages and tools of a request.
pub(crate) struct Conversation<'a> {
    pub turns: Vec<Turn<'a>>,
    /// The list of declared tools, unless it is absent or empty.
    pub tools: Option<&'a Value>,
    pub thinking: Option<bool>,
    pub generation_prompt: bool,
    /// Whether the reply goes on with the last turn, which is then the model's and has no calls.
    pub continues: bool,
}

/// The role of a message in a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Speaker {
    System,
    User,
    Assistant,
    Tool,
}

/// One message of a request.
pub(crate) struct Turn<'a> {
    /// Its place in the request, such as `messages[2]`.
    pub path: String,
    pub json: &'a Value,
    pub speaker: Speaker,
    pub name: Option<&'a str>,
    pub parts: Vec<Part<'a>>,
    pub reasoning: Cow<'a, str>,
    pub calls: Vec<Call<'a>>,
    /// The list of tools that a system message adds, unless it is absent or empty.
    pub tools: Option<&'a Value>,
    /// For a tool result that names its call by id, the index of that call in the model's last turn.
    pub answers: Option<usize>,
}

impl<'a> Conversation<'a> {
    pub fn read(request: &'a Value) -> Result<Self> {
        let top = Object { json: request, path: "" };
        let continues = top.switch(CONTINUE)?.unwrap_or(false);
        let newest = newest_question(request);
        let is_new = |message: &Value| newest.is_some_and(|newest| std::ptr::eq(newest, message));
        let turns = top.objects("messages", |at| Turn::read(at, is_new(at.json)))?;
        match turns.last() {
            None => return invalid_field("messages", "must be a list of at least one message"),
            Some(last) if continues && last.speaker != Speaker::Assistant => {
                return invalid_field(CONTINUE, "needs the last message to be the assistant's");
            }
            Some(last) if continues && !last.calls.is_empty() => {
                return invalid_field(CONTINUE, "cannot go on with a message that has tool calls");
            }
            Some(_) => {}
        }
        let variables = Object { json: &request[KWARGS], path: KWARGS };
        let [as_variable, as_field] = [variables, top].map(|at| at.switch("add_generation_prompt"));
        Ok(Self {
            turns: results::order(turns),
            tools: top.tools()?,
            thinking: top.switch("thinking")?,
            generation_prompt: as_variable?.or(as_field?).unwrap_or(true),
            continues,
        })
    }

    /// Refuses thinking, images, and tools that are declared in a later message. A dialect that has
    /// none of those calls this first.
    pub fn require_text_only(&self, request: &Request) -> Result<()> {
        if self.thinking == Some(true) {
            return unsupported_field("thinking", "this model has no think channel");
        }
        self.refuse_images_and_late_tools(request)
    }

    /// Refuses images, and tools that are declared in a later message.
    pub fn refuse_images_and_late_tools(&self, request: &Request) -> Result<()> {
        for turn in &self.turns {
            if turn.parts.iter().any(|part| matches!(part, Part::Image(_))) {
                return unsupported_field(
                    format!("{}.content", turn.path),
                    "this model takes no images",
                );
            } else if turn.tools.is_some() {
                return unsupported_field(
                    format!("{}.tools", turn.path),
                    "this model takes tools only at the start",
                );
            }
        }
        let has_images = request.images.as_ref().is_some_and(|images| !images.is_empty());
        if has_images {
            unsupported_field("messages", "this model takes no images")
        } else {
            Ok(())
        }
    }
}

/// Returns the message that the user has just sent, unless the conversation has gone on since.
pub(super) fn newest_question(request: &Value) -> Option<&Value> {
    let continued = usize::from(request[CONTINUE] == true);
    let mut messages = request["messages"].as_array()?.iter().rev().skip(continued);
    let newest = messages.find(|message| Speaker::of(message) != Some(Speaker::System));
    newest.filter(|message| Speaker::of(message) == Some(Speaker::User))
}

impl Speaker {
    fn of(message: &Value) -> Option<Self> {
        match message["role"].as_str()? {
            "system" | "developer" => Some(Self::System),
            "user" => Some(Self::User),
            "assistant" => Some(Self::Assistant),
            "tool" | "tool_response" | "function" => Some(Self::Tool),
            _ => None,
        }
    }
}

impl<'a> Turn<'a> {
    /// Reads a message. `is_new` says that the user has just sent it.
    pub(super) fn read(at @ Object { json, path }: Object<'a, '_>, is_new: bool) -> Result<Self> {
        let Some(speaker) = Speaker::of(json) else {
            let roles = "must be system, developer, user, assistant, tool or function";
            return invalid_field(at.child("role"), roles);
        };
        let Content { parts, thoughts } = Content::read(at, speaker, is_new)?;
        let calls = Call::list(at)?;
        if speaker != Speaker::Assistant && !calls.is_empty() {
            return invalid_field(at.child("tool_calls"), "only the assistant calls tools");
        }
        let tool = text(&json["tool"]).filter(|_| speaker == Speaker::Tool);
        let reasoning =
            ["reasoning_content", "reasoning", "thinking"].iter().find_map(|key| text(&json[key]));
        Ok(Self {
            path: path.to_owned(),
            json,
            speaker,
            name: tool.or(text(&json["name"])),
            parts,
            reasoning: reasoning.map_or_else(|| thoughts.join("\n").into(), Cow::Borrowed),
            calls,
            tools: at.tools()?.filter(|_| speaker == Speaker::System),
            answers: None,
        })
    }

    /// Returns the text parts joined by line feeds, since most formats take one string.
    pub fn text(&self) -> String {
        let texts = self.parts.iter().filter_map(|part| match part {
            Part::Text(text) if !text.is_empty() => Some(&**text),
            _ => None,
        });
        texts.collect::<Vec<_>>().join("\n")
    }
}
