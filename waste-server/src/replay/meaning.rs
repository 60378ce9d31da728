//! What a turn of the model says, apart from how it is spelled.

use serde_json::Value;
use waste_model::tokenizer::{Event, ReplyParser};

/// Stands for the thoughts of a message that has come back without any. A prompt has it wherever the
/// chat format would have kept them.
pub(crate) const DROPPED_THOUGHT: &str = "\u{fdd2}";

/// The thoughts, the answer and the calls that the dialect's parser finds in a turn.
#[derive(Default)]
pub(super) struct Meaning {
    thoughts: String,
    answer: String,
    calls: Vec<Call>,
    /// The tokens that would close the markup which the turn leaves open.
    pub closing: Vec<u32>,
    /// Whether the turn's last token gave some text, and so was not part of any markup.
    pub ends_in_text: bool,
}

struct Call {
    name: String,
    /// The id, if the prompt has it.
    id: Option<String>,
    arguments: Value,
}

impl Meaning {
    /// Reads the `tokens` of a turn, without the one that ends it. There is no meaning if they end it.
    pub fn read(mut parser: ReplyParser, tokens: &[u32]) -> Option<Self> {
        let mut meaning = Self::default();
        for &token in tokens {
            let events = parser.push(token);
            meaning.ends_in_text =
                matches!(events.last(), Some(Event::Content(_) | Event::Reasoning(_)));
            meaning.add(events);
        }
        meaning.closing = parser.closing().ok()?;
        let stop = meaning.closing.pop()?;
        meaning.add(parser.push(stop));
        Some(meaning)
    }

    fn add(&mut self, events: Vec<Event>) {
        for event in events {
            match event {
                Event::Reasoning(text) => self.thoughts += &text,
                Event::Content(text) => self.answer += &text,
                Event::Call { name, arguments, id, .. } => {
                    let arguments = serde_json::from_str(&arguments).unwrap_or(arguments.into());
                    self.calls.push(Call { name, id, arguments });
                }
                _ => {}
            }
        }
    }

    /// Whether this turn of a prompt is the reply that the model has `written`.
    pub fn is_copy_of(&self, written: &Self) -> bool {
        let [thoughts, answer] = [&self.thoughts, &self.answer].map(|text| text.trim());
        let expected = match thoughts.starts_with(DROPPED_THOUGHT) {
            true => DROPPED_THOUGHT,
            false => written.thoughts.trim(),
        };
        let is_same_call = |(one, other): (&Call, &Call)| {
            (&one.name, &one.id) == (&other.name, &other.id)
                && is_same(&one.arguments, &other.arguments)
        };
        // Some templates make the text before a call the end of the thought.
        let rest = thoughts.strip_prefix(expected).map(str::trim_start);
        let answer = match rest {
            Some("") => answer,
            Some(rest) if answer.is_empty() && !self.calls.is_empty() => rest,
            _ => return false,
        };
        answer == written.answer.trim()
            && self.calls.len() == written.calls.len()
            && self.calls.iter().zip(&written.calls).all(is_same_call)
    }
}

/// Whether two values are equal, whatever the order of their keys and the spelling of their numbers.
fn is_same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(one), Value::Number(other)) if one.is_f64() || other.is_f64() => {
            one.as_f64() == other.as_f64()
        }
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(a, b)| is_same(a, b))
        }
        (Value::Object(one), Value::Object(other)) => {
            let has_member = |(key, a)| other.get::<String>(key).is_some_and(|b| is_same(a, b));
            one.len() == other.len() && one.iter().all(has_member)
        }
        _ => one == other,
    }
}
