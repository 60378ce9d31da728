//! Kimi K3's dialect, XTML. Messages, reasoning, calls and arguments are nested elements:
//!
//! ```text
//! <|open|>TAG key="value"<|sep|>CONTENT<|close|>TAG<|sep|>
//! ```

mod arguments;
mod grammar;
mod parser;
mod render;

use super::grammar::{GrammarBuilder, ReplySyntax};
use super::parser::DialectParser;
use super::{Dialect, ModelText};
use crate::Result;
use crate::chat::request::{Continued, Conversation, Request};
use crate::chat::{Affixes, ChatJson, Effort, Prompt, Segment};
use crate::text::Mode;

const OPEN: &str = "<|open|>";
const CLOSE: &str = "<|close|>";
const SEPARATOR: &str = "<|sep|>";
const END_OF_MESSAGE: &str = "<|end_of_msg|>";

/// The ids of the four markers.
#[derive(Clone, Copy)]
pub(super) struct KimiK3 {
    open: u32,
    close: u32,
    separator: u32,
    end_of_message: u32,
}

impl Dialect for KimiK3 {
    fn detect(model: ModelText) -> Option<Self> {
        Some(Self {
            open: model.control_id(OPEN)?,
            close: model.control_id(CLOSE)?,
            separator: model.control_id(SEPARATOR)?,
            end_of_message: model.control_id(END_OF_MESSAGE)?,
        })
    }

    fn default_chat_json(control_tokens: &[&str]) -> Option<ChatJson> {
        let turn = |role: &str| Affixes {
            prefix: format!("{OPEN}message role=\"{role}\"{SEPARATOR}"),
            suffix: format!("{CLOSE}message{SEPARATOR}{END_OF_MESSAGE}"),
        };
        let mut assistant = turn("assistant");
        assistant.prefix += &format!("{OPEN}response{SEPARATOR}");
        assistant.suffix.insert_str(0, &format!("{CLOSE}response{SEPARATOR}"));
        let markers = [OPEN, CLOSE, SEPARATOR, END_OF_MESSAGE];
        let has_markers = markers.iter().all(|name| control_tokens.contains(name));
        has_markers.then(|| ChatJson::new(turn("system"), turn("user"), assistant))
    }

    fn can_think(&self) -> bool {
        true
    }

    /// K3.1 has one more than K3, and lists its own in `chat.json`.
    fn efforts(&self, model: ModelText) -> Vec<Effort> {
        match model.chat().map_or(&[][..], |chat| chat.efforts()) {
            [] => vec![Effort::Low, Effort::High, Effort::Max],
            listed => listed.to_vec(),
        }
    }

    fn render(
        &self,
        model: ModelText,
        request: &Request,
        conversation: &Conversation,
    ) -> Result<Prompt> {
        Prompt::encode(render::render(conversation, request, &self.efforts(model))?, model.encoder)
    }

    fn parser(&self, _: ModelText, request: &Request) -> Box<dyn DialectParser> {
        Box::new(parser::Parser::new(*self, starts_in_thought(request)))
    }

    fn syntax(&self, request: &Request, grammar: &mut GrammarBuilder) -> Result<ReplySyntax> {
        grammar::syntax(grammar, starts_in_thought(request))
    }

    fn stop_ids(&self, _: ModelText) -> Vec<u32> {
        vec![self.end_of_message]
    }
}

fn starts_in_thought(request: &Request) -> bool {
    request.allows_thinking() && request.continued() != Some(Continued::Answer)
}

/// Returns the segments that open an element. `attributes` are pairs of a name and a value.
fn opening(tag: &str, attributes: &[(&str, &str)]) -> Vec<Segment> {
    let mut segments = vec![Segment::new(OPEN, Mode::Markup), Segment::new(tag, Mode::Text)];
    for (key, value) in attributes {
        let escaped = value.replace('&', "&amp;").replace('"', "&quot;");
        let parts = [&format!(" {key}"), "=\"", &escaped, "\""];
        segments.extend(parts.map(|text| Segment::new(text, Mode::Text)));
    }
    segments.push(Segment::new(SEPARATOR, Mode::Markup));
    segments
}

/// Returns the segments that close an element.
fn closing(tag: &str) -> Vec<Segment> {
    let parts = [(CLOSE, Mode::Markup), (tag, Mode::Text), (SEPARATOR, Mode::Markup)];
    parts.map(|(text, mode)| Segment::new(text, mode)).into()
}
