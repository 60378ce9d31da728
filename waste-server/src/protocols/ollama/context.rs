//! The `context` of `/api/generate`: a conversation as a list of numbers, which the client keeps.
//!
//! Each text is a marker and then its tokens. Markers are the numbers just past the vocabulary. A
//! context that comes back is made into messages again, so the chat format decides what the model
//! sees, and no number of a client's becomes a control token.

use std::ops::ControlFlow;

use serde_json::{Value, json};
use waste_model::tokenizer::Mode;

use crate::api::{ErrorKind, Reply, Result, invalid};
use crate::prepare::remedy;
use crate::shared::Shared;

/// What a text of a context is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    System,
    Prompt,
    Thoughts,
    Response,
}

impl Kind {
    const ALL: [Self; 4] = [Self::System, Self::Prompt, Self::Thoughts, Self::Response];

    fn marker(self, shared: &Shared) -> u32 {
        shared.vocab() as u32 + self as u32
    }

    fn of(shared: &Shared, number: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.marker(shared) == number)
    }
}

/// The turns of a conversation, without its images.
pub(super) struct Context(Vec<u32>);

impl Context {
    /// Reads the field `context`.
    pub fn read(shared: &Shared, list: &[Value]) -> Result<Self> {
        let limit = shared.limits.context;
        if list.len() > limit {
            let remedy = remedy(shared, list.len(), false);
            let reason =
                format!("is longer than the maximum context length of {limit} tokens. {remedy}");
            return Err(invalid("context", reason).with_kind(ErrorKind::ContextLengthExceeded));
        }
        let is_known = |&number: &u32| number <= Kind::Response.marker(shared);
        let number = |value: &Value| u32::try_from(value.as_u64()?).ok().filter(is_known);
        let numbers: Option<Vec<_>> = list.iter().map(number).collect();
        let starts_text =
            |all: &Vec<u32>| all.first().is_none_or(|&first| Kind::of(shared, first).is_some());
        let foreign = || invalid("context", "must be the `context` of a response of this server");
        numbers.filter(starts_text).map(Self).ok_or_else(foreign)
    }

    /// Makes `text` the system text, in place of any earlier one.
    pub fn set_system(&mut self, shared: &Shared, text: &str) {
        let turns = self.without(shared, Kind::System);
        self.0.clear();
        self.push(shared, Kind::System, text);
        self.0.extend(turns);
    }

    /// Appends a text. One that is longer than the model's context is cut, since its request is
    /// refused anyway.
    pub fn push(&mut self, shared: &Shared, kind: Kind, text: &str) {
        self.0.push(kind.marker(shared));
        let end = self.0.len() + shared.limits.context;
        let keep = |id| {
            self.0.push(id);
            if self.0.len() > end { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        // A text that cannot be encoded fails its request when the prompt is rendered.
        let _ = shared.tokenizer().encode_each(text, Mode::Text, keep);
    }

    /// Appends a reply. Most chat formats leave earlier thoughts out, so the conversation may go on
    /// when those no longer fit the model's context. They are dropped then.
    pub fn push_reply(&mut self, shared: &Shared, reply: &Reply) {
        if !reply.reasoning.is_empty() {
            self.push(shared, Kind::Thoughts, &reply.reasoning);
        }
        self.push(shared, Kind::Response, &reply.content);
        if self.0.len() > shared.limits.context {
            self.0 = self.without(shared, Kind::Thoughts);
        }
    }

    /// The conversation as the library's messages.
    pub fn messages(&self, shared: &Shared) -> Vec<Value> {
        let (mut messages, mut thoughts) = (Vec::new(), None);
        for (kind, numbers) in self.texts(shared) {
            let text = shared.tokenizer().decode(&numbers[1..]);
            let mut message = match kind {
                Kind::System => json!({"role": "system"}),
                Kind::Prompt => json!({"role": "user"}),
                Kind::Response => json!({"role": "assistant"}),
                Kind::Thoughts => {
                    thoughts = Some(text);
                    continue;
                }
            };
            message["content"] = text.into();
            if let Some(thoughts) = thoughts.take() {
                message["reasoning_content"] = thoughts.into();
            }
            messages.push(message);
        }
        messages
    }

    pub fn numbers(&self) -> &[u32] {
        &self.0
    }

    /// The numbers of each text, which start with its marker.
    fn texts(&self, shared: &Shared) -> impl Iterator<Item = (Kind, &[u32])> {
        let texts = self.0.chunk_by(|_, &next| Kind::of(shared, next).is_none());
        texts.filter_map(|numbers| Some((Kind::of(shared, numbers[0])?, numbers)))
    }

    fn without(&self, shared: &Shared, unwanted: Kind) -> Vec<u32> {
        let kept = self.texts(shared).filter(|&(kind, _)| kind != unwanted);
        kept.flat_map(|(_, numbers)| numbers).copied().collect()
    }
}
