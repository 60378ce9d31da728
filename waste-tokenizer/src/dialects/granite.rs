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

use super::arguments::json_object;
use super::grammar::{ANY_TEXT, GrammarBuilder, ReplySyntax, literal};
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
        let tools = request.callable_tools();
        let state = if tools.is_empty() { State::Content } else { State::Unmarked };
        let is_answer_json = request.wants_json();
        Box::new(Parser { marker: self.marker, tools, is_answer_json, state, held: String::new() })
    }

    fn syntax(&self, _: &Request, grammar: &mut GrammarBuilder) -> Result<ReplySyntax> {
        let [first, next, last] = [r#"[{"name": "#, r#"}, {"name": "#, "}]"].map(literal);
        let mut tools = Vec::new();
        let one = grammar.one_call(|grammar, tool| {
            let name = Value::from(tool.name).to_string();
            let head = literal(&format!(r#"{name}, "arguments": "#));
            let arguments = json_object(grammar, &tool.parameters)?;
            let call = format!("{head} {arguments}");
            tools.push([literal(&name), head, arguments]);
            Ok(call)
        })?;
        let mut syntax = ReplySyntax::default();
        let Some(one) = one else { return Ok(syntax) };
        let rest = format!("{} {last}", grammar.more_calls(&next, &one));
        grammar.define("list", &format!("{first} {one} {rest}"));
        syntax.calls = Some(format!("<[{}]> list", self.marker));

        // The parser accepts calls without the marker, so the grammar has to hold those too.
        let (constraints, tags) = (grammar.constraints, TAGS.map(literal).join(" | "));
        syntax.alternative = match &constraints.answer {
            _ if constraints.must_call => None,
            // The lexer could not tell a bare list from the start of any other kind of answer.
            Some(answer) if answer.json["type"] == "object" => Some(format!("({tags})? list")),
            Some(_) => Some(format!("({tags}) list")),
            None => {
                let (opening, bare) = unmarked_openings(grammar, &tags, &tools)?;
                syntax.forbidden_text = Some(format!("({opening}) {ANY_TEXT}"));
                Some(format!("TAG {} | ({bare}) {rest}", tagged_list(grammar, &tools)?))
            }
        };
        Ok(syntax)
    }
}

/// Returns the expressions for the text that opens calls without the marker, and for the first call of
/// a list that has no tag either. Each of `tools` is the expressions for its name, for that name with
/// what follows it, and for its arguments.
///
/// A bare list opens a call only once it names a tool, since an answer may be a list too. One that
/// starts with the arguments is turned away, which leaves the model to write the name first.
fn unmarked_openings(
    grammar: &mut GrammarBuilder,
    tags: &str,
    tools: &[[String; 3]],
) -> Result<(String, String)> {
    grammar.define("TAG", &format!(r"/\s*/ ({tags})"));
    grammar.define("GAP", r"/[ \t\r\n]*/");
    grammar.define("LIST", r#"GAP "[" GAP "{" GAP"#);
    grammar.define("NAME", r#"LIST "\"name\"" GAP ":" GAP"#);
    let (mut names, mut calls) = (Vec::new(), Vec::new());
    for [name, head, arguments] in tools {
        names.push(name.as_str());
        calls.push(format!("{} {arguments}", grammar.terminal(&format!("NAME {head}"))?));
    }
    let opening = format!(r#"TAG | LIST "\"argument" | NAME ({})"#, names.join(" | "));
    Ok((opening, calls.join(" | ")))
}

/// Returns the expression for the calls after a tag. `tools` is as for [`unmarked_openings`].
///
/// There the model often writes the arguments before the name, and may leave out later calls if it is
/// made to change that order. But with several tools the name must come first, since a slip in the
/// arguments would otherwise choose another tool.
fn tagged_list(grammar: &mut GrammarBuilder, tools: &[[String; 3]]) -> Result<String> {
    let [[name, head, arguments]] = tools else { return Ok("list".into()) };
    let [name_first, arguments_first, name_last, first, next, last] =
        [r#""name": "#, r#""arguments": "#, r#", "name": "#, "[{", "}, {", "}]"].map(literal);
    let one = grammar.add(&format!(
        "{name_first} {head} {arguments} | {arguments_first} {arguments} {name_last} {name}"
    ))?;
    Ok(format!("{first} {one} {} {last}", grammar.more_calls(&next, &one)))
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
    /// The names of the tools that may be called.
    tools: Vec<String>,
    /// Whether an answer is JSON, which may well be a list of things that have names.
    is_answer_json: bool,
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

    /// Whether the held text is a list whose first key is one of those of a call.
    fn starts_like_calls(&self) -> bool {
        let inside = self.held.trim_start().strip_prefix('[').map(str::trim_start);
        let key = inside.and_then(|inside| inside.strip_prefix('{')).map(str::trim_start);
        key.is_some_and(|key| key.starts_with(r#""name""#) || key.starts_with(r#""arguments""#))
    }

    /// Parses the held text as calls, or returns `None` if it is anything else.
    fn calls(&self) -> Option<Vec<Event>> {
        let is_bare = self.state != State::Marked && self.tagged().is_none();
        if is_bare && !self.starts_like_calls() {
            return None;
        }
        let event = |WrittenCall { name, arguments }| {
            if is_bare && self.is_answer_json && arguments.is_none() {
                return None;
            }
            let text = arguments.as_ref().map_or("{}", |raw| raw.get());
            // The model sometimes writes the arguments as a string that holds the JSON object.
            let arguments = serde_json::from_str(text).ok().or_else(|| json::respell(text))?;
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
