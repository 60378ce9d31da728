//! Checks the messages of a request, and reads them into types that every dialect renders from.

use serde_json::Value;

use super::variables::KWARGS;
use super::{Request, invalid_field, results, unsupported_field};
use crate::Result;
use crate::json::{self, Member};

/// The messages and tools of a request.
pub(crate) struct Conversation<'a> {
    pub turns: Vec<Turn<'a>>,
    /// The list of declared tools, unless it is absent or empty.
    pub tools: Option<&'a Value>,
    pub thinking: Option<bool>,
    pub generation_prompt: bool,
}

/// The role of a message in a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Speaker {
    System,
    User,
    Assistant,
    Tool,
}

/// One message of a request.
pub(crate) struct Turn<'a> {
    /// Its place in the request, such as `messages[2]`.
    pub path: String,
    pub json: &'a Value,
    pub speaker: Speaker,
    pub name: Option<&'a str>,
    pub parts: Vec<Part<'a>>,
    pub reasoning: &'a str,
    pub calls: Vec<Call<'a>>,
    /// The list of tools that a system message adds, unless it is absent or empty.
    pub tools: Option<&'a Value>,
    /// For a tool result that names its call by id, the index of that call in the model's last turn.
    pub answers: Option<usize>,
}

/// One part of a message's content.
pub(crate) enum Part<'a> {
    Text(&'a str),
    Image,
}

/// A tool call that the model made in an earlier turn.
pub(crate) struct Call<'a> {
    pub id: Option<String>,
    pub name: &'a str,
    pub arguments: Arguments<'a>,
}

pub(crate) enum Arguments<'a> {
    Members(Vec<Member>),
    /// The arguments were given as a string that is not valid JSON.
    Broken(&'a str),
}

impl Arguments<'_> {
    /// Returns the arguments as one JSON text.
    pub fn text(&self) -> String {
        match self {
            Self::Members(members) => json::object(members),
            Self::Broken(text) => (*text).to_owned(),
        }
    }
}

/// A JSON object in a request, with the path that errors name it by.
#[derive(Clone, Copy)]
struct Object<'a, 'p> {
    json: &'a Value,
    path: &'p str,
}

/// Reads the field `key`, unless it is absent or null. `kind` says in an error what it must be.
fn field<'a, T>(
    Object { json, path }: Object<'a, '_>,
    key: &str,
    kind: &str,
    read: impl FnOnce(&'a Value) -> Option<T>,
) -> Result<Option<T>> {
    match &json[key] {
        Value::Null => Ok(None),
        value => match read(value) {
            None => invalid_field(child(path, key), format!("must be {kind}")),
            found => Ok(found),
        },
    }
}

fn child(path: &str, key: &str) -> String {
    if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") }
}

/// Reads the string `key`. An empty one counts as absent.
fn text<'a>(at: Object<'a, '_>, key: &str) -> Result<Option<&'a str>> {
    Ok(field(at, key, "a string", Value::as_str)?.filter(|text| !text.is_empty()))
}

/// Reads each object of the list `key`.
fn objects<'a, T>(
    at: Object<'a, '_>,
    key: &str,
    read: impl Fn(Object<'a, '_>) -> Result<T>,
) -> Result<Vec<T>> {
    let items = field(at, key, "a list", Value::as_array)?.into_iter().flatten().enumerate();
    let one =
        |(number, item): (usize, &'a Value)| match format!("{}[{number}]", child(at.path, key)) {
            path if item.is_object() => read(Object { json: item, path: &path }),
            path => invalid_field(path, "must be an object"),
        };
    items.map(one).collect()
}

fn tools<'a>(at: Object<'a, '_>) -> Result<Option<&'a Value>> {
    Ok(objects(at, "tools", |_| Ok(()))?.first().map(|()| &at.json["tools"]))
}

/// Returns an id of any JSON type as a string.
pub(super) fn id(value: &Value) -> Option<String> {
    (!value.is_null()).then(|| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

impl<'a> Conversation<'a> {
    pub fn read(request: &'a Value) -> Result<Self> {
        let top = Object { json: request, path: "" };
        let mut turns = objects(top, "messages", Turn::read)?;
        if turns.is_empty() {
            return invalid_field("messages", "must be a list of at least one message");
        }
        results::order(&mut turns);
        let switch = |key| field(top, key, "true or false", Value::as_bool);
        let variables = Object { json: &request[KWARGS], path: KWARGS };
        let as_variable =
            field(variables, "add_generation_prompt", "true or false", Value::as_bool)?;
        let generation_prompt = as_variable.or(switch("add_generation_prompt")?).unwrap_or(true);
        Ok(Self { turns, tools: tools(top)?, thinking: switch("thinking")?, generation_prompt })
    }

    /// Refuses thinking, images, and tools that are declared in a later message. A dialect that has
    /// none of those calls this first.
    pub fn require_text_only(&self, request: &Request) -> Result<()> {
        if self.thinking == Some(true) {
            return unsupported_field("thinking", "this model has no think channel");
        }
        self.refuse_images_and_late_tools(request)
    }

    /// Refuses images, and tools that are declared in a later message.
    pub fn refuse_images_and_late_tools(&self, request: &Request) -> Result<()> {
        for turn in &self.turns {
            if turn.parts.iter().any(|part| matches!(part, Part::Image)) {
                return unsupported_field(
                    child(&turn.path, "content"),
                    "this model takes no images",
                );
            } else if turn.tools.is_some() {
                return unsupported_field(
                    child(&turn.path, "tools"),
                    "this model takes tools only at the start",
                );
            }
        }
        let has_images = request.images.as_ref().is_some_and(|images| !images.is_empty());
        if has_images {
            unsupported_field("messages", "this model takes no images")
        } else {
            Ok(())
        }
    }
}

impl<'a> Turn<'a> {
    fn read(at @ Object { json, path }: Object<'a, '_>) -> Result<Self> {
        let speaker = match json["role"].as_str() {
            Some("system" | "developer") => Speaker::System,
            Some("user") => Speaker::User,
            Some("assistant") => Speaker::Assistant,
            Some("tool" | "tool_response") => Speaker::Tool,
            _ => {
                return invalid_field(
                    child(path, "role"),
                    "must be system, developer, user, assistant or tool",
                );
            }
        };
        let parts = match &json["content"] {
            Value::Null => Vec::new(),
            Value::String(text) => vec![Part::Text(text)],
            Value::Array(_) => objects(at, "content", Part::read)?,
            _ => {
                return invalid_field(
                    child(path, "content"),
                    "must be a string or a list of parts",
                );
            }
        };
        let calls = objects(at, "tool_calls", Call::read)?;
        if speaker != Speaker::Assistant && !calls.is_empty() {
            return invalid_field(child(path, "tool_calls"), "only the assistant calls tools");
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

    /// Returns the text parts joined by line feeds, since most formats take one string.
    pub fn text(&self) -> String {
        let texts = self.parts.iter().filter_map(|part| match part {
            Part::Text(text) if !text.is_empty() => Some(*text),
            _ => None,
        });
        texts.collect::<Vec<_>>().join("\n")
    }
}

impl<'a> Part<'a> {
    fn read(at @ Object { json, path }: Object<'a, '_>) -> Result<Self> {
        match (text(at, "type")?, json["text"].as_str()) {
            (None, _) => invalid_field(child(path, "type"), "is missing"),
            (Some("image" | "image_url"), _) => Ok(Self::Image),
            (Some(_), Some(text)) => Ok(Self::Text(text)),
            (Some(_), None) => invalid_field(child(path, "text"), "must be a string"),
        }
    }
}

impl<'a> Call<'a> {
    fn read(at @ Object { json: call, path }: Object<'a, '_>) -> Result<Self> {
        let nested =
            field(at, "function", "an object", |value| value.is_object().then_some(value))?;
        let (function, path) = nested.map_or((call, path.into()), |f| (f, child(path, "function")));
        let Some(name) = text(Object { json: function, path: &path }, "name")? else {
            return invalid_field(child(&path, "name"), "is missing");
        };
        let members = match &function["arguments"] {
            Value::Null => Some(Vec::new()),
            Value::String(text) if text.trim().is_empty() => Some(Vec::new()),
            Value::String(text) if json::normalize(text).is_none() => {
                return Ok(Self { id: id(&call["id"]), name, arguments: Arguments::Broken(text) });
            }
            Value::String(text) => json::members(text),
            other => json::members(&other.to_string()),
        };
        match members {
            Some(members) => {
                Ok(Self { id: id(&call["id"]), name, arguments: Arguments::Members(members) })
            }
            None => invalid_field(
                child(&path, "arguments"),
                "must be a JSON object, or a string that holds one",
            ),
        }
    }
}
