//! A request's JSON, checked and typed.

use serde_json::Value;

use super::{lacks, refuse, results};
use crate::Result;
use crate::json::{self, Member};

pub(super) struct Conversation<'a> {
    pub turns: Vec<Turn<'a>>,
    /// A list that is not empty.
    pub tools: Option<&'a Value>,
    pub thinking: Option<bool>,
    pub generation_prompt: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Speaker {
    System,
    User,
    Assistant,
    Tool,
}

pub(super) struct Turn<'a> {
    /// Its place in the request, such as `messages[2]`.
    pub path: String,
    pub json: &'a Value,
    pub speaker: Speaker,
    pub name: Option<&'a str>,
    pub parts: Vec<Part<'a>>,
    pub reasoning: &'a str,
    pub calls: Vec<Call<'a>>,
    /// Tools that a system turn adds: a list that is not empty.
    pub tools: Option<&'a Value>,
    /// For a result, the place of its call among those of the model's last turn, if its id says.
    pub answers: Option<usize>,
}

pub(super) enum Part<'a> {
    Text(&'a str),
    Image,
}

pub(super) struct Call<'a> {
    pub id: Option<String>,
    pub name: &'a str,
    pub arguments: Arguments<'a>,
}

pub(super) enum Arguments<'a> {
    Members(Vec<Member>),
    /// A string that is not JSON.
    Broken(&'a str),
}

impl Arguments<'_> {
    /// As one JSON text.
    pub fn text(&self) -> String {
        match self {
            Self::Members(members) => json::object(members),
            Self::Broken(text) => (*text).to_owned(),
        }
    }
}

/// The field `key` of the object at `path`, unless it is absent or null.
fn field<'a, T>(
    (object, path): (&'a Value, &str),
    key: &str,
    kind: &str,
    read: impl FnOnce(&'a Value) -> Option<T>,
) -> Result<Option<T>> {
    match &object[key] {
        Value::Null => Ok(None),
        value => match read(value) {
            None => refuse(child(path, key), format!("must be {kind}")),
            found => Ok(found),
        },
    }
}

fn child(path: &str, key: &str) -> String {
    if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") }
}

/// A string that is not empty.
fn text<'a>(at: (&'a Value, &str), key: &str) -> Result<Option<&'a str>> {
    Ok(field(at, key, "a string", Value::as_str)?.filter(|text| !text.is_empty()))
}

/// Reads each object of the list `key`.
fn objects<'a, T>(
    at: (&'a Value, &str),
    key: &str,
    read: impl Fn((&'a Value, &str)) -> Result<T>,
) -> Result<Vec<T>> {
    let items = field(at, key, "a list", Value::as_array)?.into_iter().flatten().enumerate();
    let one = |(number, item): (usize, &'a Value)| match format!("{}[{number}]", child(at.1, key)) {
        path if item.is_object() => read((item, &path)),
        path => refuse(path, "must be an object"),
    };
    items.map(one).collect()
}

fn tools<'a>(at: (&'a Value, &str)) -> Result<Option<&'a Value>> {
    Ok(objects(at, "tools", |_| Ok(()))?.first().map(|()| &at.0["tools"]))
}

/// An id of any type, as a string.
pub(super) fn id(value: &Value) -> Option<String> {
    (!value.is_null()).then(|| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

impl<'a> Conversation<'a> {
    pub fn read(request: &'a Value) -> Result<Self> {
        let top = (request, "");
        let mut turns = objects(top, "messages", Turn::read)?;
        if turns.is_empty() {
            return refuse("messages", "must be a list of at least one message");
        }
        results::order(&mut turns);
        let switch = |key| field(top, key, "true or false", Value::as_bool);
        let generation_prompt = switch("add_generation_prompt")?.unwrap_or(true);
        Ok(Self { turns, tools: tools(top)?, thinking: switch("thinking")?, generation_prompt })
    }

    /// Refuses what only Kimi K3 can be told.
    pub fn require_text_only(&self, has_images: bool) -> Result<()> {
        if self.thinking == Some(true) {
            return lacks("thinking", "this model has no think channel");
        }
        for turn in &self.turns {
            if turn.parts.iter().any(|part| matches!(part, Part::Image)) {
                return lacks(child(&turn.path, "content"), "this model takes no images");
            } else if turn.tools.is_some() {
                return lacks(
                    child(&turn.path, "tools"),
                    "this model takes tools only at the start",
                );
            }
        }
        if has_images { lacks("messages", "this model takes no images") } else { Ok(()) }
    }
}

impl<'a> Turn<'a> {
    fn read(at @ (json, path): (&'a Value, &str)) -> Result<Self> {
        let speaker = match json["role"].as_str() {
            Some("system" | "developer") => Speaker::System,
            Some("user") => Speaker::User,
            Some("assistant") => Speaker::Assistant,
            Some("tool" | "tool_response") => Speaker::Tool,
            _ => {
                return refuse(
                    child(path, "role"),
                    "must be system, developer, user, assistant or tool",
                );
            }
        };
        let parts = match &json["content"] {
            Value::Null => Vec::new(),
            Value::String(text) => vec![Part::Text(text)],
            Value::Array(_) => objects(at, "content", Part::read)?,
            _ => return refuse(child(path, "content"), "must be a string or a list of parts"),
        };
        let calls = objects(at, "tool_calls", Call::read)?;
        if speaker != Speaker::Assistant && !calls.is_empty() {
            return refuse(child(path, "tool_calls"), "only the assistant calls tools");
        }
        let is_named_by_tool = speaker == Speaker::Tool && json.get("tool").is_some();
        Ok(Self {
            path: path.to_owned(),
            json,
            speaker,
            name: text(at, if is_named_by_tool { "tool" } else { "name" })?,
            parts,
            reasoning: text(at, "reasoning_content")?
                .or(text(at, "reasoning")?)
                .unwrap_or_default(),
            calls,
            tools: tools(at)?.filter(|_| speaker == Speaker::System),
            answers: None,
        })
    }

    /// The text of all parts. A line feed keeps them apart, since most formats take one string.
    pub fn text(&self) -> String {
        let texts = self.parts.iter().filter_map(|part| match part {
            Part::Text(text) if !text.is_empty() => Some(*text),
            _ => None,
        });
        texts.collect::<Vec<_>>().join("\n")
    }
}

impl<'a> Part<'a> {
    fn read(at @ (json, path): (&'a Value, &str)) -> Result<Self> {
        match (text(at, "type")?, json["text"].as_str()) {
            (None, _) => refuse(child(path, "type"), "is missing"),
            (Some("image" | "image_url"), _) => Ok(Self::Image),
            (Some(_), Some(text)) => Ok(Self::Text(text)),
            (Some(_), None) => refuse(child(path, "text"), "must be a string"),
        }
    }
}

impl<'a> Call<'a> {
    fn read(at @ (call, path): (&'a Value, &str)) -> Result<Self> {
        let nested =
            field(at, "function", "an object", |value| value.is_object().then_some(value))?;
        let (function, path) = nested.map_or((call, path.into()), |f| (f, child(path, "function")));
        let Some(name) = text((function, &path), "name")? else {
            return refuse(child(&path, "name"), "is missing");
        };
        let members = match &function["arguments"] {
            Value::Null => Some(Vec::new()),
            Value::String(text) if text.trim().is_empty() => Some(Vec::new()),
            Value::String(text) if json::respell(text).is_none() => {
                return Ok(Self { id: id(&call["id"]), name, arguments: Arguments::Broken(text) });
            }
            Value::String(text) => json::members(text),
            other => json::members(&other.to_string()),
        };
        match members {
            Some(members) => {
                Ok(Self { id: id(&call["id"]), name, arguments: Arguments::Members(members) })
            }
            None => refuse(
                child(&path, "arguments"),
                "must be a JSON object, or a string that holds one",
            ),
        }
    }
}
