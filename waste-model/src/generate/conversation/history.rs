//! Where a conversation's turns lie among its tokens, and the text of those that it has dropped.

use std::ops::Range;

use serde_json::{Value, json};

use crate::generate::generator::unknown_len;
use crate::{Error, Image, Model, Result};

/// A message and its reply. It lasts until the next turn starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Turn {
    /// Where its prompt starts. The first turn's prompt holds the system turn too.
    pub start: usize,
    /// Where its reply starts.
    pub reply: usize,
    /// What the user said, from which the turn can be rendered as the first of a conversation.
    pub message: String,
}

impl Turn {
    /// A turn whose message cannot be told from its reply.
    pub fn undivided(start: usize) -> Self {
        Self { start, reply: start, message: String::new() }
    }

    /// Fails for an [undivided](Self::undivided) turn, which cannot be rendered or answered again.
    pub fn require_divided(&self) -> Result<()> {
        let reason = "that part of the conversation came from a file that does not tell its messages \
                      from its replies";
        if self.start == self.reply { Err(Error::Edit { reason }) } else { Ok(()) }
    }
}

/// What a conversation knows of its turns besides their tokens.
#[derive(Clone, Debug, Default)]
pub(super) struct History {
    /// The turns that the model sees. The first starts at 0, and only it may have unknown tokens.
    pub turns: Vec<Turn>,
    /// The transcript of the turns that the model no longer sees.
    pub dropped: String,
}

impl History {
    pub fn add_to_note(&self, note: &mut Value) {
        let turns = self.turns.iter().map(|turn| json!([turn.start, turn.reply, turn.message]));
        note["turns"] = turns.collect();
        note["dropped"] = self.dropped.as_str().into();
    }

    /// Reads the history of `tokens`. It has no turns unless the note lists some that suit them.
    pub fn from_note(note: &Value, tokens: &[u32]) -> Self {
        let listed: Vec<_> = serde_json::from_value(note["turns"].clone()).unwrap_or_default();
        let turns =
            listed.into_iter().map(|(start, reply, message)| Turn { start, reply, message });
        let turns: Vec<_> = turns.collect();
        let bounds = turns.iter().flat_map(|turn| [turn.start, turn.reply]);
        let suits = bounds.chain([tokens.len()]).is_sorted()
            && turns.first().is_some_and(|turn| turn.start == 0)
            && turns.get(1).is_none_or(|turn| turn.start >= unknown_len(tokens));
        let dropped = note["dropped"].as_str().unwrap_or_default().into();
        Self { turns: if suits { turns } else { Vec::new() }, dropped }
    }
}

/// A conversation apart from the model's state. It may be longer than the context.
#[derive(Clone, Debug)]
pub(super) struct Contents {
    pub tokens: Vec<u32>,
    /// The images in order, each with its first position.
    pub images: Vec<(usize, Image)>,
    pub history: History,
}

impl Contents {
    /// The images that start at one of `positions`.
    pub fn images_in(&self, positions: Range<usize>) -> impl Iterator<Item = &(usize, Image)> {
        self.images.iter().filter(move |(start, _)| positions.contains(start))
    }

    /// The tokens of the prompt in turn `number`.
    pub fn prompt(&self, number: usize) -> &[u32] {
        let Turn { start, reply, .. } = self.history.turns[number];
        &self.tokens[start..reply]
    }

    /// The tokens of the reply in turn `number`.
    pub fn reply(&self, number: usize) -> &[u32] {
        let turns = &self.history.turns;
        let end = turns.get(number + 1).map_or(self.tokens.len(), |next| next.start);
        &self.tokens[turns[number].reply..end]
    }

    /// Adds a turn that has no reply yet.
    pub fn push(&mut self, message: &str, prompt: Prompt) {
        let start = self.tokens.len();
        self.tokens.extend(prompt.tokens);
        self.images.extend(prompt.images.into_iter().map(|(at, image)| (start + at, image)));
        self.history.turns.push(Turn { start, reply: self.tokens.len(), message: message.into() });
    }

    /// Removes the last turn, and returns its tokens and images.
    pub fn pop(&mut self) -> Prompt {
        let start = self.history.turns.pop().map_or(0, |turn| turn.start);
        let images = self.images.extract_if(.., |(at, _)| *at >= start);
        let images = images.map(|(at, image)| (at - start, image)).collect();
        Prompt { tokens: self.tokens.split_off(start), images }
    }
}

/// The tokens that add a message and open its reply.
#[derive(Clone, Debug)]
pub(super) struct Prompt {
    pub tokens: Vec<u32>,
    /// The images in order, each with its first position in `tokens`.
    pub images: Vec<(usize, Image)>,
}

impl Prompt {
    /// Gives each of `images` the positions of one placeholder in `tokens`.
    pub fn new(tokens: Vec<u32>, images: &[Image]) -> Result<Self> {
        let Some(Image(first)) = images.first() else {
            return Ok(Self { tokens, images: Vec::new() });
        };
        let positions: Vec<_> = images.iter().map(Image::positions).collect();
        let (tokens, starts) = Model::expand_placeholders(&tokens, first.placeholder, &positions)?;
        Ok(Self { tokens, images: starts.into_iter().zip(images.iter().cloned()).collect() })
    }
}
