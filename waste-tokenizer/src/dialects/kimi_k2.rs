//! The dialect of Kimi K2, which Kimi-Linear shares. A reply is text, and then a section of calls:
//!
//! ```text
//! <|tool_call_begin|>functions.NAME:NUMBER<|tool_call_argument_begin|>{...}<|tool_call_end|>
//! ```
//!
//! A model whose chat format is a Jinja template gets the [`syntax`] for that. [`KimiK2`] is for one
//! that has a `chat.json` or nothing, and writes the prompt itself.

use super::arguments::json_object;
use super::grammar::{GrammarBuilder, ReplySyntax, literal};
use super::marked::{Body, Calls, JsonBody, Syntax, json_call};
use super::parser::{DialectParser, Event};
use super::{Dialect, ModelText};
use crate::chat::request::{Call, Conversation, Request, Speaker, UNKNOWN_TOOL};
use crate::chat::{Affixes, ChatJson, Prompt, Segment};
use crate::text::Mode;
use crate::{Result, json};

const SYSTEM: &str = "<|im_system|>";
const USER: &str = "<|im_user|>";
const ASSISTANT: &str = "<|im_assistant|>";
const MIDDLE: &str = "<|im_middle|>";
const END: &str = "<|im_end|>";
const TURN_MARKERS: [&str; 5] = [SYSTEM, USER, ASSISTANT, MIDDLE, END];

const SECTION_BEGIN: &str = "<|tool_calls_section_begin|>";
const CALL_BEGIN: &str = "<|tool_call_begin|>";
const ARGUMENTS_BEGIN: &str = "<|tool_call_argument_begin|>";
const CALL_END: &str = "<|tool_call_end|>";
const SECTION_END: &str = "<|tool_calls_section_end|>";

const CALLS: Calls = Calls {
    lead: 0,
    section: Some([SECTION_BEGIN, SECTION_END]),
    section_gap: "",
    open: CALL_BEGIN,
    close: CALL_END,
    separator: "",
    body: Body::Json(JsonBody { head, tail: "", read }),
};

pub(super) fn syntax(template: &str) -> Option<Syntax> {
    let syntax = Syntax { calls: Some(CALLS), pads_thoughts: false, stops: &[END, "[EOS]"] };
    template.contains(SECTION_BEGIN).then_some(syntax)
}

fn head(grammar: &GrammarBuilder, name: &str) -> String {
    let id = literal(&format!("functions.{name}:"));
    format!("{id} /[0-9]{{1,4}}/ {}", grammar.markup(ARGUMENTS_BEGIN))
}

/// Reads a call with its id. The template writes that id back, and the name exists only inside it.
fn read(body: &str) -> Option<Event> {
    let (written, arguments) = body.split_once(ARGUMENTS_BEGIN)?;
    let mut call = json_call(name(written), arguments)?;
    if let Event::Call { id, .. } = &mut call {
        *id = Some(written.trim().into());
    }
    Some(call)
}

/// The ids of the markers around tool calls.
#[derive(Clone, Copy)]
pub(super) struct KimiK2 {
    section_begin: u32,
    call_begin: u32,
    arguments_begin: u32,
    call_end: u32,
    section_end: u32,
}

impl Dialect for KimiK2 {
    fn detect(model: ModelText) -> Option<Self> {
        TURN_MARKERS.iter().try_for_each(|name| model.control_id(name).map(drop))?;
        Some(Self {
            section_begin: model.control_id(SECTION_BEGIN)?,
            call_begin: model.control_id(CALL_BEGIN)?,
            arguments_begin: model.control_id(ARGUMENTS_BEGIN)?,
            call_end: model.control_id(CALL_END)?,
            section_end: model.control_id(SECTION_END)?,
        })
    }

    fn default_chat_json(control_tokens: &[&str]) -> Option<ChatJson> {
        let turn = |marker, role| Affixes {
            prefix: format!("{marker}{role}{MIDDLE}"),
            suffix: END.into(),
        };
        TURN_MARKERS.iter().all(|name| control_tokens.contains(name)).then(|| {
            ChatJson::new(turn(SYSTEM, "system"), turn(USER, "user"), turn(ASSISTANT, "assistant"))
        })
    }

    fn render(
        &self,
        model: ModelText,
        request: &Request,
        conversation: &Conversation,
    ) -> Result<Prompt> {
        conversation.require_text_only(request)?;
        Prompt::encode(render(conversation), model.encoder)
    }

    fn parser(&self, _: ModelText, _: &Request) -> Box<dyn DialectParser> {
        Box::new(Parser { markers: *self, state: State::Content })
    }

    fn syntax(&self, _: &Request, grammar: &mut GrammarBuilder) -> Result<ReplySyntax> {
        let Self { section_begin, call_begin, call_end, section_end, .. } = self;
        let calls = grammar.calls("", |grammar, tool| {
            let head = head(grammar, tool.name);
            let arguments = json_object(grammar, &tool.parameters)?;
            Ok(format!("<[{call_begin}]> {head} {arguments} <[{call_end}]>"))
        })?;
        let calls = calls.map(|calls| format!("<[{section_begin}]> {calls} <[{section_end}]>"));
        Ok(ReplySyntax { calls, ..ReplySyntax::default() })
    }
}

fn render(conversation: &Conversation) -> Vec<Segment> {
    let (markup, text) =
        (|s: &str| Segment::new(s, Mode::Markup), |s: &str| Segment::new(s, Mode::Text));
    let header = |marker, role| markup(&format!("{marker}{role}{MIDDLE}"));

    let mut out = Vec::new();
    if let Some(tools) = conversation.tools {
        out.extend([
            header(SYSTEM, "tool_declare"),
            text(&json::compact(tools, false)),
            markup(END),
        ]);
    }
    let (mut ids, mut calls, mut results) = (Vec::<String>::new(), 0, 0);
    for turn in &conversation.turns {
        match turn.speaker {
            Speaker::System => out.push(header(SYSTEM, "system")),
            Speaker::User => out.push(header(USER, "user")),
            Speaker::Assistant => {
                let numbered = turn.calls.iter().zip(calls..);
                ids = numbered.map(|(call, number)| call_id(call, number)).collect();
                (calls, results) = (calls + ids.len(), 0);
                out.push(header(ASSISTANT, "assistant"));
            }
            Speaker::Tool => {
                let id = ids.get(turn.answers.unwrap_or(results)).map(String::as_str);
                let id = id.or(turn.name).unwrap_or(UNKNOWN_TOOL);
                results += 1;
                let result = format!("## Return of {id}\n{}", turn.text());
                out.extend([header(SYSTEM, "tool"), text(&result), markup(END)]);
                continue;
            }
        }
        out.push(text(&turn.text()));
        if !turn.calls.is_empty() {
            out.push(markup(SECTION_BEGIN));
            for (call, id) in turn.calls.iter().zip(&ids) {
                out.extend([markup(CALL_BEGIN), text(id), markup(ARGUMENTS_BEGIN)]);
                out.extend([text(&call.arguments.text()), markup(CALL_END)]);
            }
            out.push(markup(SECTION_END));
        }
        out.push(markup(END));
    }
    out.extend(conversation.generation_prompt.then(|| header(ASSISTANT, "assistant")));
    out
}

/// A call's name appears only in its id, so an id is replaced unless it has the model's own form.
fn call_id(call: &Call, number: usize) -> String {
    let prefix = format!("functions.{}:", call.name);
    let is_own = |id: &String| id.strip_prefix(&prefix).is_some_and(|n| n.parse::<u64>().is_ok());
    call.id.clone().filter(is_own).unwrap_or_else(|| format!("{prefix}{number}"))
}

struct Parser {
    markers: KimiK2,
    state: State,
}

/// The part of the reply that the parser is in.
enum State {
    Content,
    BetweenCalls,
    Id(String),
    Arguments { id: String, text: String },
}

/// Returns the tool's name from a call's id, which is `functions.NAME:NUMBER`.
fn name(id: &str) -> &str {
    let id = id.trim().strip_prefix("functions.").unwrap_or(id.trim());
    id.rsplit_once(':').filter(|(_, n)| n.parse::<u64>().is_ok()).map_or(id, |(name, _)| name)
}

impl DialectParser for Parser {
    fn text(&mut self, text: &str, out: &mut Vec<Event>) {
        match &mut self.state {
            State::Content => out.push(Event::Content(text.into())),
            State::BetweenCalls => {}
            State::Id(held) | State::Arguments { text: held, .. } => held.push_str(text),
        }
    }

    fn control(&mut self, marker: u32, out: &mut Vec<Event>) -> bool {
        let KimiK2 { section_begin, call_begin, arguments_begin, call_end, section_end } =
            self.markers;
        if ![section_begin, call_begin, arguments_begin, call_end, section_end].contains(&marker) {
            return false;
        }
        self.state = match std::mem::replace(&mut self.state, State::BetweenCalls) {
            _ if marker == call_begin => State::Id(String::new()),
            _ if marker == section_end => State::Content,
            State::Id(id) if marker == arguments_begin => {
                State::Arguments { id, text: String::new() }
            }
            State::Arguments { id, text } if marker == call_end && !name(&id).is_empty() => {
                let arguments = if text.trim().is_empty() { "{}".into() } else { text };
                out.push(Event::Call {
                    name: name(&id).into(),
                    arguments,
                    id: Some(id.trim().into()),
                });
                State::BetweenCalls
            }
            _ => State::BetweenCalls,
        };
        true
    }

    fn end(&mut self, _: bool, _: &mut Vec<Event>) {}
}
