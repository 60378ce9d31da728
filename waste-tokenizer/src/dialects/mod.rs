//! Reply dialects: the ways in which models write their reasoning and their tool calls.
//!
//! Each dialect is one module. Most are only a table of markers for [`marked`], which reads thoughts
//! in `<think>` and calls between markers. Any other implements [`Dialect`], and has a row in
//! [`DIALECTS`]. No other code asks which dialect a model has.
//!
//! All share these modules: [`parser`] drives their parsers, [`scanner`] finds markers, [`grammar`]
//! assembles their grammars, and [`template`] renders a request through the model's own template.
//! [`prompt`] cuts a prompt where the model is to go on with its last turn. For grammars, [`schema`]
//! rewrites schemas, [`arguments`] orders the arguments of a call, and [`loosening`] gives up what does
//! not compile.

mod arguments;
mod grammar;
mod loosening;
mod marked;
mod parser;
mod prompt;
mod scanner;
mod schema;
mod template;

mod deepseek;
mod dsml;
mod glm;
mod granite;
mod harmony;
mod hermes;
mod kimi_k2;
mod kimi_k3;
mod minimax;
mod plain;
mod qwen_xml;

use serde_json::{Value, json};

use self::grammar::{GrammarBuilder, ReplySyntax};
pub(crate) use self::loosening::compile_reply_grammar;
use self::parser::DialectParser;
pub use self::parser::{Event, ReplyParser};
pub(crate) use self::prompt::render;
use crate::chat::request::{Conversation, Request};
use crate::chat::{Chat, ChatFormat, ChatJson, Effort, Prompt};
use crate::text::{Encoder, Mode};
use crate::{Error, Result};

/// Every dialect. A model gets the first that recognises it, and the last recognises any model.
const DIALECTS: &[Entry] = &[
    Entry::of::<kimi_k3::KimiK3>(),
    Entry::of::<granite::Granite>(),
    Entry::of::<harmony::Harmony>(),
    Entry::of::<marked::Marked>(),
    Entry::of::<kimi_k2::KimiK2>(),
    Entry::of::<plain::Plain>(),
];

/// How a model writes reasoning and tool calls. A value holds the ids of that model's markers.
pub(crate) trait Dialect: Send + Sync {
    /// Returns the dialect if the model uses it.
    fn detect(model: ModelText) -> Option<Self>
    where
        Self: Sized;

    /// Returns the chat format that a conversion should write for a model with these control
    /// tokens. Only a dialect whose models are released without a usable template needs one.
    fn default_chat_json(_control_tokens: &[&str]) -> Option<ChatJson>
    where
        Self: Sized,
    {
        None
    }

    /// Whether the model can write reasoning before its answer.
    fn can_think(&self) -> bool {
        false
    }

    /// Returns the efforts at which the model can be asked to think, from the lowest.
    fn efforts(&self, model: ModelText) -> Vec<Effort> {
        model.chat().map_or_else(|_| Vec::new(), |chat| chat.own_efforts())
    }

    /// Renders the prompt for `request`, whose messages have been checked into `conversation`.
    fn render(
        &self,
        model: ModelText,
        request: &Request,
        conversation: &Conversation,
    ) -> Result<Prompt>;

    /// Returns a parser for the reply to `request`.
    fn parser(&self, model: ModelText, request: &Request) -> Box<dyn DialectParser>;

    /// Returns the dialect's parts of the grammar for a reply, adding any rules that they need.
    fn syntax(&self, request: &Request, grammar: &mut GrammarBuilder) -> Result<ReplySyntax>;

    /// Returns the names of the tokens with which the model ends its turn, and which its config may
    /// leave out.
    fn end_of_turn(&self) -> &'static [&'static str] {
        &[]
    }

    /// Returns the ids that end a reply, besides the end-of-text token. The first of them is the
    /// one that closes a reply which is cut short.
    fn stop_ids(&self, model: ModelText) -> Vec<u32> {
        let of_format = model.chat().map_or(&[][..], |chat| chat.stop_ids());
        [of_format, &model.token_ids(self.end_of_turn())].concat()
    }
}

/// What a dialect may know about a model: its vocabulary and its chat format.
#[derive(Clone, Copy)]
pub(crate) struct ModelText<'a> {
    pub encoder: &'a Encoder,
    pub format: Option<&'a ChatFormat>,
}

impl<'a> ModelText<'a> {
    pub fn chat(self) -> Result<Chat<'a>> {
        self.format.ok_or(Error::NoChatFormat)?.bind(self.encoder)
    }

    fn control_id(self, name: &str) -> Option<u32> {
        self.encoder.controls.id(name)
    }

    /// Returns the text of the model's Jinja template, if that is its chat format.
    fn template(self) -> Option<&'a str> {
        self.chat().ok()?.template()
    }

    /// Returns the ids of those `names` that are one token each, of any kind.
    pub fn token_ids(self, names: &[&str]) -> Vec<u32> {
        let id = |name: &&str| {
            let mut ids = Vec::new();
            self.encoder.encode(name, Mode::Markup, &mut ids).ok()?;
            (ids.len() == 1).then(|| ids[0])
        };
        names.iter().filter_map(id).collect()
    }
}

/// Returns the last few words of the prompt that the reply to `request` follows.
///
/// Unless the caller has given the prompt, it is rendered. If the request has no messages that
/// render, the prompt for one question under the same switches takes its place.
fn end_of_prompt(dialect: &dyn Dialect, model: ModelText, request: &Request) -> String {
    let render = |request: &Request| {
        let prompt = prompt::render(dialect, model, request)?;
        Ok(request.clone().prompt(prompt.ids()).end_of_prompt)
    };
    let render_question = |_| {
        let mut json = json!({"messages": [{"role": "user", "content": "Hello"}]});
        for key in ["thinking", "thinking_effort", "reasoning_effort", "chat_template_kwargs"] {
            json[key] = request.json[key].clone();
        }
        render(&Request { json: &json, ..request.clone() })
    };
    let rendered = || request.within_limits(|| render(request).or_else(render_question)).ok()?;
    let ids = request.end_of_prompt.clone().or_else(rendered).unwrap_or_default();
    let bytes = ids.iter().filter_map(|&id| model.encoder.token_bytes(id));
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>().concat()).into_owned()
}

/// A row of [`DIALECTS`]. It holds the functions of a [`Dialect`] that need no value of it.
struct Entry {
    detect: fn(ModelText) -> Option<Box<dyn Dialect>>,
    default_chat_json: fn(&[&str]) -> Option<ChatJson>,
}

impl Entry {
    const fn of<D: Dialect + 'static>() -> Self {
        Self {
            detect: |model| Some(Box::new(D::detect(model)?)),
            default_chat_json: D::default_chat_json,
        }
    }
}

/// Returns the dialect that a model uses.
pub(crate) fn detect(model: ModelText) -> Box<dyn Dialect> {
    let found = DIALECTS.iter().find_map(|entry| (entry.detect)(model));
    found.expect("the last dialect recognises any model")
}

/// Returns the contents of a `chat.json` for a model whose control tokens have these names, or
/// `None` if they include the turn markers of no built-in chat format.
///
/// ```
/// let names = ["<|im_system|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>", "<|im_end|>"];
/// let chat = waste_tokenizer::default_chat_json(&names).unwrap();
/// assert_eq!(chat["open"], "<|im_assistant|>assistant<|im_middle|>");
/// assert_eq!(waste_tokenizer::default_chat_json(&names[1..]), None);
/// ```
pub fn default_chat_json(control_tokens: &[&str]) -> Option<Value> {
    let found = DIALECTS.iter().find_map(|entry| (entry.default_chat_json)(control_tokens));
    found.map(|chat| chat.to_json())
}
