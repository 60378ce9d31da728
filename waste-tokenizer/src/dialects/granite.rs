//! Granite's dialect. A reply is text, or a marker followed by a JSON list of calls:
//!
//! ```text
//! <|tool_call|>[{"name": "NAME", "arguments": {...}}]
//! ```
//!
//! The model often leaves the marker out, or writes a tag of an earlier Granite in its place. So a
//! reply that consists only of calls of declared tools is parsed as calls too.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::grammar::{GrammarBuilder, ReplySyntax, json_matching, literal};
use super::parser::{DialectParser, Event};
use super::{Dialect, ModelText, template};
use crate::chat::request::{Arguments, Call, Conversation, Request, Speaker, Turn};
use crate::chat::{Message, Prompt, Role};
use crate::{Result, json};

const MARKER: &str = "<|tool_call|>";
/// The tags that the model may write, as ordinary text, in place of the marker.
const TAGS: [&str; 2] = ["<function_call>", "<tool_call>"];

pub(super) struct Granite {
    /// The id of [`MARKER`].
    marker: u32,
}

impl Dialect for Granite {
    fn detect(model: ModelText) -> Option<Self> {
        Some(Self { marker: model.control_id(MARKER)? })
    }

    fn render(
        &self,
        model: ModelText,
        request: &Request,
        conversation: &Conversation,
    ) -> Result<Prompt> {
        conversation.require_text_only(request)?;
        template::render(model.chat()?, request, conversation, message)
    }

    fn parser(&self, _: ModelText, request: &Request) -> Box<dyn DialectParser> {
        let tools = request.tool_names();
        let state = if tools.is_empty() { State::Content } else { State::Unmarked };
        Box::new(Parser { marker: self.marker, tools, state, held: String::new() })
    }

    fn syntax(&self, _: &Request, grammar: &mut GrammarBuilder) -> Result<ReplySyntax> {
        let [first, next, last] = [r#"[{"name": "#, r#"}, {"name": "#, "}]"].map(literal);
        let calls = grammar.calls(&next, |_, tool| {
            let name = literal(&format!(r#"{}, "arguments": "#, Value::from(tool.name)));
            Ok(format!("{name} {}", json_matching(&tool.parameters)))
        })?;
        let mut syntax = ReplySyntax::default();
        let Some(calls) = calls else { return Ok(syntax) };
        grammar.define("list", &format!("{first} {calls} {last}"));
        syntax.calls = Some(format!("<[{}]> list", self.marker));
        if !grammar.constraints.must_call {
            // The parser accepts calls without the marker, so a reply that starts like a list of
            // calls has to be a valid one, and cannot pass as free text.
            syntax.forbidden_text = Some(format!(r"\s*(\[\s*\{{|{})(?s:.*)", TAGS.join("|")));
            syntax.alternative = Some(format!("({})? list", TAGS.map(literal).join(" | ")));
        }
        Ok(syntax)
    }
}

/// Converts a turn for the chat template, which does not write tool calls itself.
fn message(turn: &Turn) -> Message {
    if turn.speaker == Speaker::Tool {
        return Message::new(Role::Custom("tool_response".into()), turn.text());
    }
    let message = template::message(turn);
    if turn.calls.is_empty() {
        return message;
    }
    let calls: Vec<_> = turn.calls.iter().map(call_json).collect();
    message.markup(MARKER).text(format!("[{}]", calls.join(", ")))
}

fn call_json(call: &Call) -> String {
    let arguments = match &call.arguments {
        Arguments::Broken(text) => Value::from(&**text).to_string(),
        members => members.text(),
    };
    format!(r#"{{"name": {}, "arguments": {arguments}}}"#, Value::from(call.name))
}

struct Parser {
    marker: u32,
    /// The names of the tools that the request declares.
    tools: Vec<String>,
    state: State,
    /// Text that is held back, because it may turn out to be calls.
    held: String,
}

/// The part of the reply that the parser is in.
#[derive(PartialEq)]
enum State {
    /// No marker has come, but the text so far could still be a list of calls.
    Unmarked,
    /// The marker has come, so calls should follow.
    Marked,
    Content,
}

/// A call as the model writes it.
#[derive(Deserialize)]
struct WrittenCall {
    name: String,
    arguments: Option<Box<RawValue>>,
}

impl Parser {
    /// Returns the held text after its leading tag, if it has one of [`TAGS`].
    fn tagged(&self) -> Option<&str> {
        TAGS.iter().find_map(|tag| self.held.trim_start().strip_prefix(tag))
    }

    /// Parses the held text as calls, or returns `None` if it is anything else.
    fn calls(&self) -> Option<Vec<Event>> {
        let event = |WrittenCall { name, arguments }| {
            let text = arguments.as_ref().map_or("{}", |raw| raw.get());
            // The model sometimes writes the arguments as a string that holds the JSON object.
            let arguments = serde_json::from_str(text).ok().or_else(|| json::normalize(text))?;
            let is_known = self.state == State::Marked || self.tools.contains(&name);
            (is_known && !name.is_empty()).then_some(Event::call(name, arguments))
        };
        let text = self.tagged().unwrap_or(&self.held);
        let one = |_| serde_json::from_str(text).map(|call| vec![call]);
        let calls: Vec<WrittenCall> = serde_json::from_str(text).or_else(one).ok()?;
        calls.into_iter().map(event).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
    }

    /// Reports the held text as content.
    fn release(&mut self, out: &mut Vec<Event>) {
        if !self.held.is_empty() {
            out.push(Event::Content(std::mem::take(&mut self.held)));
        }
    }
}

impl DialectParser for Parser {
    fn text(&mut self, text: &str, out: &mut Vec<Event>) {
        self.held.push_str(text);
        let start = self.held.trim_start();
        let may_be_list =
            start.chars().filter(|c| !c.is_whitespace()).zip(['[', '{']).all(|(a, b)| a == b);
        let may_be_tag = TAGS.iter().any(|tag| tag.starts_with(start) || start.starts_with(tag));
        if self.state == State::Unmarked && !may_be_list && !may_be_tag {
            self.state = State::Content;
        }
        if self.state == State::Content {
            self.release(out);
        }
    }

    fn control(&mut self, id: u32, out: &mut Vec<Event>) -> bool {
        if id == self.marker {
            self.end(true, out);
            self.state = State::Marked;
        }
        id == self.marker
    }

    fn end(&mut self, is_complete: bool, out: &mut Vec<Event>) {
        match self.calls() {
            Some(calls) => out.extend(calls),
            // A call that was cut short is dropped, since it is not an answer either.
            None if !is_complete && (self.state == State::Marked || self.tagged().is_some()) => {}
            None => self.release(out),
        }
        self.held.clear();
    }
}
