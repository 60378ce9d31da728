//! Kimi K3's prompts. Only the four structural tokens and image blocks are markup.

use serde_json::Value;

use super::read::{Arguments, Call, Conversation, Part, Speaker, Turn};
use super::{Request, XTML, refuse, response_schema};
use crate::json::{self, Member};
use crate::{Mode, Result, Segment};

const PLACEHOLDER: &str = "<|kimi_image_placeholder|>";

// The model was trained on exactly these words.
const TOOLS: &str = "# Tools\nHere are the available tools, described in JSONSchema.\n\n";
const MORE_TOOLS: &str = "## New Tools Available\nThe system dynamically extends the toolset via \
    lazy-loading.\nYou have access to all existing and extended tools.\nHere are the specs for the \
    extended tools.\n\n";
const EFFORT: &str = "`thinking_effort` guides on how much to think in your thinking channel (not \
    including the response channel), supported values include `low`, `medium`, `high`, and `max`.\n\
    Now the system is invoked with";
const INVOKED: &str = "The system is invoked with";
const RAW_JSON: &str = "Your response must be raw JSON data without markdown code blocks (```json) \
    or any additional formatting.";

pub(super) fn render(conversation: &Conversation, request: &Request) -> Result<Vec<Segment>> {
    let (json, thinking) = (request.json, conversation.thinking.unwrap_or(true));
    let mut out = Writer { segments: Vec::new(), request, images: 0 };
    if let Some(tools) = conversation.tools {
        out.note("tool-declare", &format!("{TOOLS}{}", fenced(tools)));
    }
    if thinking && !json["thinking_effort"].is_null() {
        let Some(effort @ ("low" | "high" | "max")) = json["thinking_effort"].as_str() else {
            return refuse("thinking_effort", "must be low, high or max");
        };
        out.note("thinking-effort", &format!("{EFFORT} `thinking_effort={effort}`."));
    }
    out.turns(&conversation.turns, thinking)?;
    out.demands(json);
    if conversation.generation_prompt {
        out.open("message", &[("role", "assistant")]);
        out.open(if thinking { "think" } else { "response" }, &[]);
    }
    match request.images.as_ref().map(Vec::len) {
        Some(given) if given != out.images => refuse(
            "messages",
            format!("has places for {} images, but {given} are given", out.images),
        ),
        _ => Ok(out.segments),
    }
}

fn fenced(value: &Value) -> String {
    format!("```json\n{}\n```", json::compact(value, true))
}

pub(crate) fn opening(tag: &str, attributes: &[(&str, &str)]) -> Vec<Segment> {
    let [open, _, separator, _] = XTML;
    let mut segments = vec![Segment::new(open, Mode::Markup), Segment::new(tag, Mode::Text)];
    for (key, value) in attributes {
        let escaped = value.replace('&', "&amp;").replace('"', "&quot;");
        let parts = [&format!(" {key}"), "=\"", &escaped, "\""];
        segments.extend(parts.map(|text| Segment::new(text, Mode::Text)));
    }
    segments.push(Segment::new(separator, Mode::Markup));
    segments
}

pub(crate) fn closing(tag: &str) -> Vec<Segment> {
    let [_, close, separator, _] = XTML;
    let parts = [(close, Mode::Markup), (tag, Mode::Text), (separator, Mode::Markup)];
    parts.map(|(text, mode)| Segment::new(text, mode)).into()
}

struct Writer<'a> {
    segments: Vec<Segment>,
    request: &'a Request<'a>,
    /// The places for images so far.
    images: usize,
}

impl Writer<'_> {
    fn turns(&mut self, turns: &[Turn], thinking: bool) -> Result<()> {
        let (mut calls, mut results) = (&[][..], 0);
        for turn in turns {
            let named = |role| -> Vec<_> {
                [("role", role)].into_iter().chain(turn.name.map(|name| ("name", name))).collect()
            };
            match (turn.speaker, turn.tools) {
                (_, Some(tools)) => {
                    self.note("tool-declare", &format!("{MORE_TOOLS}{}", fenced(tools)))
                }
                (Speaker::System, _) => self.message(&named("system"), |out| out.content(turn)),
                (Speaker::User, _) => self.message(&named("user"), |out| out.content(turn)),
                (Speaker::Assistant, _) => {
                    (calls, results) = (&turn.calls[..], 0);
                    self.message(&named("assistant"), |out| out.reply(turn, thinking));
                }
                (Speaker::Tool, _) => {
                    let Some(name) = turn.name.or(calls.get(results).map(|call| call.name)) else {
                        return refuse(&turn.path, "answers no call, and names no tool");
                    };
                    results += 1;
                    let attributes =
                        [("role", "tool"), ("tool", name), ("index", &results.to_string())];
                    self.message(&attributes, |out| out.content(turn));
                }
            }
        }
        Ok(())
    }

    /// The notes for `tool_choice` and `response_format`.
    fn demands(&mut self, request: &Value) {
        let rule = match request["tool_choice"].as_str() {
            Some("required") => Some("`tool_choice=required`.\nYou MUST call tools"),
            Some("none") => Some("`tool_choice=none`.\nYou MUST NOT call any tools"),
            _ => None,
        };
        if let Some(rule) = rule {
            self.note("tool-choice", &format!("{INVOKED} {rule} in the next message."));
        }
        let format = &request["response_format"];
        let Some(kind @ ("json_object" | "json_schema")) =
            format.as_str().or(format["type"].as_str())
        else {
            return;
        };
        let mut text = format!("{INVOKED} `response_format={kind}`.\n{RAW_JSON}");
        if kind == "json_schema" {
            let schema = response_schema(request);
            text +=
                &format!("\nThe JSON data must match the following schema:\n{}", fenced(schema));
        }
        self.note("response-format", &text);
    }

    fn reply(&mut self, turn: &Turn, thinking: bool) {
        if thinking {
            let reasoning = if turn.reasoning.trim().is_empty() { "" } else { turn.reasoning };
            self.element("think", &[], |out| out.body(reasoning));
        }
        self.element("response", &[], |out| out.content(turn));
        if !turn.calls.is_empty() {
            self.element("tools", &[], |out| {
                (1..).zip(&turn.calls).for_each(|call| out.call(call))
            });
        }
    }

    fn call(&mut self, (index, call): (usize, &Call)) {
        let attributes = [("tool", call.name), ("index", &index.to_string())];
        self.element("call", &attributes, |out| match &call.arguments {
            Arguments::Broken(text) => {
                out.element("json", &[("type", "object")], |out| out.body(text))
            }
            Arguments::Members(members) => members.iter().for_each(|member| out.argument(member)),
        });
    }

    fn argument(&mut self, Member { key, value }: &Member) {
        let string = serde_json::from_str::<String>(value).ok();
        let kind = match value.as_bytes()[0] {
            b'"' => "string",
            b'{' => "object",
            b'[' => "array",
            b't' | b'f' => "boolean",
            b'n' => "null",
            _ => "number",
        };
        let attributes = [("key", key.as_str()), ("type", kind)];
        self.element("argument", &attributes, |out| out.body(string.as_ref().unwrap_or(value)));
    }

    fn content(&mut self, turn: &Turn) {
        for part in &turn.parts {
            match part {
                Part::Text(text) => self.body(text),
                Part::Image => self.image(),
            }
        }
    }

    /// A caller's text, in which placeholders may stand for images.
    fn body(&mut self, text: &str) {
        if !self.request.placeholders || self.request.images.is_none() {
            return self.text(text);
        }
        for (number, stretch) in text.split(PLACEHOLDER).enumerate() {
            if number > 0 {
                self.image();
            }
            self.text(stretch);
        }
    }

    fn image(&mut self) {
        let block = self.request.images.as_ref().and_then(|blocks| blocks.get(self.images));
        self.markup(block.map_or(PLACEHOLDER, String::as_str));
        self.images += 1;
    }

    fn note(&mut self, kind: &str, text: &str) {
        self.message(&[("role", "system"), ("type", kind)], |out| out.text(text));
    }

    fn message(&mut self, attributes: &[(&str, &str)], inside: impl FnOnce(&mut Self)) {
        let [.., end] = XTML;
        self.element("message", attributes, inside);
        self.markup(end);
    }

    fn element(&mut self, tag: &str, attributes: &[(&str, &str)], inside: impl FnOnce(&mut Self)) {
        self.open(tag, attributes);
        inside(self);
        self.segments.extend(closing(tag));
    }

    fn open(&mut self, tag: &str, attributes: &[(&str, &str)]) {
        self.segments.extend(opening(tag, attributes));
    }

    fn text(&mut self, text: &str) {
        self.segments.push(Segment::new(text, Mode::Text));
    }

    fn markup(&mut self, markup: &str) {
        self.segments.push(Segment::new(markup, Mode::Markup));
    }
}
