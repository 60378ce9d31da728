//! Renders Kimi K3's prompts. Only the four markers and the blocks for images are markup.

use serde_json::Value;

use super::{END_OF_MESSAGE, closing, opening};
use crate::Result;
use crate::chat::request::{
    Arguments, Call, Conversation, Part, Request, Speaker, Turn, UNKNOWN_TOOL, invalid_field,
    response_schema,
};
use crate::chat::{Effort, Segment};
use crate::json::{self, Member};
use crate::text::Mode;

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

/// Returns the model's word for the effort that the request asks for. `efforts` are those that it has.
fn effort(request: &Request, efforts: &[Effort]) -> Result<Option<&'static str>> {
    let words: Vec<_> = efforts.iter().map(|effort| effort.as_str()).collect();
    let own = &request.json["thinking_effort"];
    if !own.is_null() && !words.iter().any(|word| own == word) {
        let choices = words.join(" or ").replacen(" or ", ", ", words.len().saturating_sub(2));
        return invalid_field("thinking_effort", format!("must be {choices}"));
    }
    let effort = request.effort()?.filter(|effort| effort.thinks());
    Ok(effort.and_then(|effort| effort.nearest(efforts)).map(Effort::as_str))
}

pub(super) fn render(
    conversation: &Conversation,
    request: &Request,
    efforts: &[Effort],
) -> Result<Vec<Segment>> {
    let (json, thinking) = (request.json, request.allows_thinking());
    let mut out = Writer { segments: Vec::new(), request, images: 0 };
    if let Some(tools) = conversation.tools {
        out.system_message("tool-declare", &format!("{TOOLS}{}", fenced(tools)));
    }
    if thinking && let Some(effort) = effort(request, efforts)? {
        out.system_message("thinking-effort", &format!("{EFFORT} `thinking_effort={effort}`."));
    }
    let turns = &conversation.turns;
    let (earlier, continued) = turns.split_at(turns.len() - usize::from(conversation.continues));
    out.turns(earlier, thinking);
    out.constraints(json);
    out.turns(continued, thinking);
    if conversation.generation_prompt {
        out.open("message", &[("role", "assistant")]);
        out.open(if thinking { "think" } else { "response" }, &[]);
    }
    match request.images.as_ref().map(Vec::len) {
        Some(given) if given != out.images => invalid_field(
            "messages",
            format!("has places for {} images, but {given} are given", out.images),
        ),
        _ => Ok(out.segments),
    }
}

fn fenced(value: &Value) -> String {
    format!("```json\n{}\n```", json::compact(value, true))
}

/// Collects the segments of a prompt.
struct Writer<'a> {
    segments: Vec<Segment>,
    request: &'a Request<'a>,
    /// The number of image positions that have been written.
    images: usize,
}

impl Writer<'_> {
    fn turns(&mut self, turns: &[Turn], thinking: bool) {
        let (mut calls, mut results) = (&[][..], 0);
        for turn in turns {
            let named = |role| -> Vec<_> {
                [("role", role)].into_iter().chain(turn.name.map(|name| ("name", name))).collect()
            };
            match (turn.speaker, turn.tools) {
                (_, Some(tools)) => {
                    self.system_message("tool-declare", &format!("{MORE_TOOLS}{}", fenced(tools)))
                }
                (Speaker::System, _) => self.message(&named("system"), |out| out.content(turn)),
                (Speaker::User, _) => self.message(&named("user"), |out| out.content(turn)),
                (Speaker::Assistant, _) => {
                    (calls, results) = (&turn.calls[..], 0);
                    self.message(&named("assistant"), |out| out.reply(turn, thinking));
                }
                (Speaker::Tool, _) => {
                    let called = calls.get(results).map(|call| call.name);
                    let name = turn.name.or(called).unwrap_or(UNKNOWN_TOOL);
                    results += 1;
                    let attributes =
                        [("role", "tool"), ("tool", name), ("index", &results.to_string())];
                    self.message(&attributes, |out| out.content(turn));
                }
            }
        }
    }

    /// Writes the system messages that announce `tool_choice` and `response_format`.
    fn constraints(&mut self, request: &Value) {
        let rule = match request["tool_choice"].as_str() {
            Some("required") => Some("`tool_choice=required`.\nYou MUST call tools"),
            Some("none") => Some("`tool_choice=none`.\nYou MUST NOT call any tools"),
            _ => None,
        };
        if let Some(rule) = rule {
            self.system_message("tool-choice", &format!("{INVOKED} {rule} in the next message."));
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
        self.system_message("response-format", &text);
    }

    fn reply(&mut self, turn: &Turn, thinking: bool) {
        if thinking {
            let reasoning = if turn.reasoning.trim().is_empty() { "" } else { &turn.reasoning };
            self.element("think", &[], |out| out.body(reasoning));
        }
        self.element("response", &[], |out| out.content(turn));
        if !turn.calls.is_empty() {
            self.element("tools", &[], |out| {
                (1..).zip(&turn.calls).for_each(|(index, call)| out.call(index, call))
            });
        }
    }

    fn call(&mut self, index: usize, call: &Call) {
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
                Part::Image(_) => self.image(),
            }
        }
    }

    /// Writes a caller's text. If the request allows it, each placeholder in it becomes an image.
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

    fn system_message(&mut self, kind: &str, text: &str) {
        self.message(&[("role", "system"), ("type", kind)], |out| out.text(text));
    }

    fn message(&mut self, attributes: &[(&str, &str)], inside: impl FnOnce(&mut Self)) {
        self.element("message", attributes, inside);
        self.markup(END_OF_MESSAGE);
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
