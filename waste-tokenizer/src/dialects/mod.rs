//! Reply dialects: the ways in which models write their reasoning and their tool calls.
//!
//! Each dialect is one module that implements [`Dialect`], and one row of [`DIALECTS`]. No other
//! code asks which dialect a model has. The dialects share three modules: [`parser`] drives their
//! parsers, [`grammar`] assembles their grammars, and [`template`] renders a request through the
//! model's own chat template.

mod grammar;
mod parser;
mod template;

mod granite;
mod kimi_k2;
mod kimi_k3;
mod plain;

use serde_json::Value;

pub(crate) use self::grammar::reply_grammar;
use self::grammar::{GrammarBuilder, ReplySyntax};
use self::parser::DialectParser;
pub use self::parser::{Event, ReplyParser};
use crate::chat::request::{Conversation, Request};
use crate::chat::{Chat, ChatFormat, ChatJson, Prompt};
use crate::text::Encoder;
use crate::{Error, Result};

/// Every dialect. A model gets the first that recognises it, and the last recognises any model.
const DIALECTS: &[Entry] = &[
    Entry::of::<kimi_k3::KimiK3>(),
    Entry::of::<kimi_k2::KimiK2>(),
    Entry::of::<granite::Granite>(),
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

    /// Renders the prompt for `request`, whose messages have been checked into `conversation`.
    fn render(
        &self,
        model: ModelText,
        request: &Request,
        conversation: &Conversation,
    ) -> Result<Prompt>;

    /// Returns a parser for the reply to `request`.
    fn parser(&self, request: &Request) -> Box<dyn DialectParser>;

    /// Returns the dialect's parts of the grammar for a reply, adding any rules that they need.
    fn syntax(&self, request: &Request, grammar: &mut GrammarBuilder) -> Result<ReplySyntax>;

    /// Returns the ids that end a reply, besides the end-of-text token. The first of them is the
    /// one that closes a reply which is cut short.
    fn stop_ids(&self, model: ModelText) -> Vec<u32> {
        model.chat().map_or_else(|_| Vec::new(), |chat| chat.stop_ids().to_vec())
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
