//! What the dialects share whose replies are thoughts between `<think>` and `</think>`, an answer,
//! and calls between markers.
//!
//! Such a dialect is a [`Syntax`], which is a table of its markers. The model's own Jinja template
//! writes its prompts, and the text of that template identifies it.

mod arguments;
mod calls;
mod grammar;
mod parser;
mod values;

use super::grammar::{GrammarBuilder, ReplySyntax};
use super::parser::{DialectParser, Event};
use super::{Dialect, ModelText};
use super::{deepseek, dsml, glm, hermes, kimi_k2, minimax, qwen_xml};
use crate::chat::Prompt;
use crate::chat::request::{Continued, Conversation, Request};
use crate::{Result, json};

pub(super) const THINK: &str = "<think>";
pub(super) const END_THINK: &str = "</think>";
/// The most line feeds that may come before a thought, and that a grammar allows between two parts.
const MAX_GAP: usize = 3;
/// The value of [`Calls::lead`] for a template that trims the answer. It is also the most line feeds
/// that are removed from the end of a thought.
pub(super) const ANY_LEAD: usize = 8;

/// For each dialect, the function that returns its syntax if a template has it. The first wins.
const SYNTAXES: [fn(&str) -> Option<Syntax>; 7] = [
    dsml::syntax,
    deepseek::syntax,
    kimi_k2::syntax,
    minimax::syntax,
    glm::syntax,
    qwen_xml::syntax,
    hermes::syntax,
];

/// The markers of a dialect.
#[derive(Clone, Copy)]
pub(super) struct Syntax {
    /// It is `None` for a model that thinks, and has no known way to call tools.
    pub calls: Option<Calls>,
    /// Whether the line feeds around a thought belong to the syntax. If not, the template writes the
    /// thought and the answer back exactly as it is given them.
    pub pads_thoughts: bool,
    /// The tokens that end the model's turn.
    pub stops: &'static [&'static str],
}

/// The markers around tool calls.
#[derive(Clone, Copy)]
pub(super) struct Calls {
    /// The most line feeds before the first call that belong to the syntax, and not to the answer.
    pub lead: usize,
    /// The markers around all the calls of a reply, if there are any.
    pub section: Option<[&'static str; 2]>,
    /// The white space just inside the section's markers.
    pub section_gap: &'static str,
    pub open: &'static str,
    pub close: &'static str,
    /// The white space between two calls.
    pub separator: &'static str,
    pub body: Body,
}

/// What lies between the markers of one call.
#[derive(Clone, Copy)]
pub(super) enum Body {
    Json(JsonBody),
    Tagged(Tags),
}

/// A call whose arguments are one JSON object.
#[derive(Clone, Copy)]
pub(super) struct JsonBody {
    /// Returns the grammar of what precedes the arguments of the tool with this name.
    pub head: fn(&GrammarBuilder, &str) -> String,
    /// What follows the arguments.
    pub tail: &'static str,
    /// Reads the whole body, or returns `None` if it is malformed.
    pub read: fn(&str) -> Option<Event>,
}

/// A call that has an element for each argument. Markers that a dialect lacks are empty.
#[derive(Clone, Copy)]
pub(super) struct Tags {
    /// The markers around the tool's name.
    pub name: [&'static str; 2],
    /// The markers around an argument's key.
    pub key: [&'static str; 2],
    pub value_open: ValueOpen,
    pub value_close: &'static str,
    /// The marker after the last argument.
    pub end: &'static str,
    /// The white space between elements.
    pub gap: &'static str,
    /// Whether a call without arguments may have the gap twice.
    pub pads_empty: bool,
}

/// What comes between a key and its value.
#[derive(Clone, Copy)]
pub(super) enum ValueOpen {
    Nothing,
    /// A line feed, and another one follows the value.
    LineFeed,
    Marker(&'static str),
    /// One of two markers, which say whether the value is a string or JSON.
    Typed {
        string: &'static str,
        json: &'static str,
    },
}

/// Returns the call with these `arguments`, if they are a JSON object or nothing at all.
pub(super) fn json_call(name: &str, arguments: &str) -> Option<Event> {
    // A model sometimes writes the arguments as a string that holds the JSON object.
    let inner = serde_json::from_str::<String>(arguments);
    let arguments = match inner.as_deref().unwrap_or(arguments).trim() {
        "" => "{}".into(),
        text => json::respell(text).filter(|text| text.starts_with('{'))?,
    };
    Some(Event::call(name.trim(), arguments))
}

/// Where the prompt has left the model.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    InThought,
    AfterThought,
    /// The model may open a thought itself.
    MayThink,
    NeverThinks,
}

pub(super) struct Marked {
    syntax: Syntax,
    can_think: bool,
}

impl Marked {
    fn start(&self, model: ModelText, request: &Request) -> Start {
        match request.continued() {
            _ if !self.can_think => return Start::NeverThinks,
            Some(Continued::Thought) => return Start::InThought,
            Some(Continued::Answer) => return Start::NeverThinks,
            None => {}
        }
        match super::end_of_prompt(self, model, request).trim_end() {
            end if end.ends_with(THINK) => Start::InThought,
            end if end.ends_with(END_THINK) => Start::AfterThought,
            _ => Start::MayThink,
        }
    }
}

impl Dialect for Marked {
    fn detect(model: ModelText) -> Option<Self> {
        let template = model.template()?;
        let can_think = template.contains(THINK) || template.contains(END_THINK);
        let thoughts_only = Syntax { calls: None, pads_thoughts: true, stops: &[] };
        let syntax = SYNTAXES.iter().find_map(|syntax| syntax(template));
        Some(Self { syntax: syntax.or(can_think.then_some(thoughts_only))?, can_think })
    }

    fn can_think(&self) -> bool {
        self.can_think
    }

    fn render(
        &self,
        model: ModelText,
        request: &Request,
        conversation: &Conversation,
    ) -> Result<Prompt> {
        model.chat()?.render_request(request, conversation, self.can_think())
    }

    fn parser(&self, model: ModelText, request: &Request) -> Box<dyn DialectParser> {
        let start = self.start(model, request);
        Box::new(parser::Parser::new(&self.syntax, start, model.encoder, request))
    }

    fn syntax(&self, request: &Request, grammar: &mut GrammarBuilder) -> Result<ReplySyntax> {
        grammar::syntax(&self.syntax, self.start(grammar.model, request), grammar)
    }

    fn end_of_turn(&self) -> &'static [&'static str] {
        self.syntax.stops
    }
}
