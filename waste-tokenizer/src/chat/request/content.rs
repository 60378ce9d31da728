//! Reads the content of a message, which is a string or a list of parts.

use std::borrow::Cow;

use serde_json::Value;

use super::fields::{Object, text};
use super::{Speaker, invalid_field, unsupported_field};
use crate::{Result, json};

/// One part of a message's content.
pub(crate) enum Part<'a> {
    Text(Cow<'a, str>),
    /// An image, with its place in the message's list of parts.
    Image(usize),
}

/// What a message says.
#[derive(Default)]
pub(super) struct Content<'a> {
    pub parts: Vec<Part<'a>>,
    /// The thoughts that were given as parts.
    pub thoughts: Vec<&'a str>,
}

impl<'a> Content<'a> {
    /// Reads the content of `message`. A part that no model can take is refused if the message
    /// `is_new`. In any other a note takes its place, so that the conversation can go on.
    pub fn read(message: Object<'a, '_>, speaker: Speaker, is_new: bool) -> Result<Self> {
        let (given, path) = (&message.json["content"], message.child("content"));
        let is_part = |item: &Value| item.is_string() || item["type"].is_string();
        let is_data = speaker == Speaker::Tool
            && !given.as_array().map_or(given.is_string(), |items| items.iter().all(is_part));
        let mut content = Self::default();
        match given {
            Value::Null => {}
            Value::String(text) => content.push(text),
            _ if is_data => content.push(json::compact(given, false)),
            Value::Array(parts) => {
                for (number, json) in parts.iter().enumerate() {
                    let part = Object { json, path: &format!("{path}[{number}]") };
                    content.read_part(part, number, speaker, is_new)?;
                }
            }
            _ if is_new => return invalid_field(path, "must be a string or a list of parts"),
            _ => match text(&given["text"]) {
                Some(text) => content.push(text),
                None => content.push(json::compact(given, false)),
            },
        }
        let is_empty = |part: &Part| matches!(part, Part::Text(text) if text.is_empty());
        if content.parts.iter().all(is_empty) {
            let spoken = text(&message.json["audio"]["transcript"]);
            content.parts.extend(
                text(&message.json["refusal"]).or(spoken).map(|text| Part::Text(text.into())),
            );
        }
        Ok(content)
    }

    fn push(&mut self, text: impl Into<Cow<'a, str>>) {
        self.parts.push(Part::Text(text.into()));
    }

    fn read_part(
        &mut self,
        part @ Object { json, path }: Object<'a, '_>,
        number: usize,
        speaker: Speaker,
        is_new: bool,
    ) -> Result<()> {
        match (text(&json["type"]), json.as_str().or(json["text"].as_str())) {
            (Some("image" | "image_url"), _) => self.parts.push(Part::Image(number)),
            (Some("thinking" | "reasoning" | "redacted_thinking"), given)
                if speaker == Speaker::Assistant =>
            {
                self.thoughts.extend(given.or(json["thinking"].as_str()));
            }
            (_, Some(text)) => self.push(text),
            (Some("refusal"), _) => self.push(json["refusal"].as_str().unwrap_or_default()),
            (Some("text"), _) if !is_new && !json["text"].is_null() => {
                self.push(json::compact(&json["text"], false));
            }
            (Some("text"), _) => drop(part.field("text", "a string", Value::as_str)?),
            (Some(_), _) if speaker == Speaker::Tool && !is_media(json) => {
                self.push(json::compact(json, false));
            }
            (Some(kind), _) if is_new => {
                return unsupported_field(path, &format!("this model takes no `{kind}` parts"));
            }
            (Some(kind), _) => self.push(format!("[An attachment of type {kind} is left out.]")),
            (None, _) if json.is_null() => {}
            (None, _) if is_new => return invalid_field(part.child("type"), "is missing"),
            (None, _) => self.push(json::compact(json, false)),
        }
        Ok(())
    }
}

/// Whether a part holds a recording or a file, whose data would mean nothing to a model as text.
fn is_media(part: &Value) -> bool {
    let kind = part["type"].as_str().unwrap_or_default();
    ["audio", "video", "file", "document", "image"].iter().any(|word| kind.contains(word))
}
