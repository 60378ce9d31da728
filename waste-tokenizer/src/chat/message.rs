//! The messages and options that go into a chat format, and the prompt that comes out.

use serde_json::{Map, Value};

use super::Effort;
use crate::text::{Encoder, Mode};
use crate::{Error, Result};

/// Who wrote a message.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Instructions that frame the conversation.
    System,
    /// The person talking to the model.
    User,
    /// The model.
    Assistant,
    /// A role of one model's own, handed to its Jinja template under this name.
    Custom(String),
}

impl Role {
    /// The name that templates see.
    pub fn as_str(&self) -> &str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Custom(name) => name,
        }
    }
}

/// A string and the mode to encode it in.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// The string.
    pub text: String,
    /// Whether it may spell control tokens.
    pub mode: Mode,
}

impl Segment {
    pub(crate) fn new(text: impl Into<String>, mode: Mode) -> Self {
        Self { text: text.into(), mode }
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    role: Role,
    pub(super) parts: Vec<Segment>,
    pub(super) fields: Map<String, Value>,
}

impl Message {
    /// A message whose text stays text, whatever it spells.
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self { role, parts: Vec::new(), fields: Map::new() }.text(text)
    }

    /// A message of [`Role::System`].
    pub fn system(text: impl Into<String>) -> Self {
        Self::new(Role::System, text)
    }

    /// A message of [`Role::User`].
    pub fn user(text: impl Into<String>) -> Self {
        Self::new(Role::User, text)
    }

    /// A message of [`Role::Assistant`].
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new(Role::Assistant, text)
    }

    /// Appends more text.
    #[must_use]
    pub fn text(mut self, text: impl Into<String>) -> Self {
        self.push_text(text);
        self
    }

    pub(super) fn push_text(&mut self, text: impl Into<String>) {
        self.parts.push(Segment::new(text, Mode::Text));
    }

    /// Appends markup, whose control tokens reach the model. Never pass it a user's text.
    #[must_use]
    pub fn markup(mut self, markup: impl Into<String>) -> Self {
        self.parts.push(Segment::new(markup, Mode::Markup));
        self
    }

    /// Sets a key of the message that a Jinja template sees, such as `tool_calls`. It may replace
    /// `content`. Its strings stay text. A `chat.json` has no such keys and refuses them.
    #[must_use]
    pub fn field(mut self, name: impl Into<String>, value: Value) -> Self {
        self.fields.insert(name.into(), value);
        self
    }

    /// Returns who wrote the message.
    pub fn role(&self) -> &Role {
        &self.role
    }
}

/// How to render a conversation.
#[derive(Clone, Debug)]
#[must_use]
pub struct ChatOptions {
    pub(super) generation_prompt: bool,
    pub(super) date: Option<Day>,
    pub(super) variables: Map<String, Value>,
    pub(super) thinking: Option<bool>,
    pub(super) effort: Option<Effort>,
}

/// A date as the caller gave it. It is checked when a template is rendered.
#[derive(Clone, Copy, Debug)]
pub(super) struct Day {
    pub year: i16,
    pub month: i8,
    pub day: i8,
}

impl Default for ChatOptions {
    fn default() -> Self {
        Self {
            generation_prompt: true,
            date: None,
            variables: Map::new(),
            thinking: None,
            effort: None,
        }
    }
}

impl ChatOptions {
    /// Returns the defaults: the prompt opens the model's turn, and templates see the current time.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the prompt ends by opening the model's turn.
    pub fn generation_prompt(mut self, add: bool) -> Self {
        self.generation_prompt = add;
        self
    }

    /// Templates see the start of this day instead of the system's local time. Months and days
    /// count from 1.
    pub fn date(mut self, year: i16, month: i8, day: i8) -> Self {
        self.date = Some(Day { year, month, day });
        self
    }

    /// Whether a [date](Self::date) has been set.
    pub fn has_date(&self) -> bool {
        self.date.is_some()
    }

    /// Hands a Jinja template a variable, such as Granite's `documents`. Its strings stay text.
    /// A `chat.json` has no variables and refuses them.
    pub fn variable(mut self, name: impl Into<String>, value: Value) -> Self {
        self.variables.insert(name.into(), value);
        self
    }

    /// Sets a Jinja template's thinking switch, under whichever name it has one. Without this, the
    /// template's default holds. A [variable](Self::variable) of that name takes precedence.
    pub fn thinking(mut self, is_on: bool) -> Self {
        self.thinking = Some(is_on);
        self
    }

    /// Gives a Jinja template the nearest effort that it accepts. Unless [`thinking`](Self::thinking)
    /// is set, this also sets the switch.
    pub fn effort(mut self, effort: Effort) -> Self {
        self.effort = Some(effort);
        self
    }
}

/// A rendered conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt {
    pub(super) segments: Vec<Segment>,
    pub(super) ids: Vec<u32>,
}

impl Prompt {
    pub(crate) fn encode(mut segments: Vec<Segment>, encoder: &Encoder) -> Result<Self> {
        segments.retain(|segment| !segment.text.is_empty());
        let encode =
            |all: &[Segment]| encoder.encode_segments(all.iter().map(|s| (&*s.text, s.mode)));
        let ids = match encode(&segments) {
            // One rare character in a tool's result must not block a conversation.
            Err(Error::Unspellable(_)) => {
                let can_spell =
                    |c: char| encoder.encode(&c.to_string(), Mode::Text, &mut Vec::new()).is_ok();
                for Segment { text, .. } in segments.iter_mut().filter(|s| s.mode == Mode::Text) {
                    *text = text.replace(|c| !can_spell(c), "\u{fffd}");
                }
                encode(&segments)?
            }
            other => other?,
        };
        Ok(Self { segments, ids })
    }

    /// The segments of the prompt. Each was encoded separately, and none is empty.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// The ids to feed the model.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// Returns the ids without copying them.
    pub fn into_ids(self) -> Vec<u32> {
        self.ids
    }

    /// Joins all segments, for display. Do not encode the result, since it no longer tells text
    /// from markup.
    pub fn text(&self) -> String {
        self.segments.iter().map(|segment| segment.text.as_str()).collect()
    }
}
