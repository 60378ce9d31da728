//! Translating the blocks that the model reads, such as text, images and documents, into the
//! content of one message.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::take;
use crate::api::{FieldNames, Result, invalid, unsupported};

/// A content block, with its place in the request, such as `messages[1].content[0]`.
pub(super) struct Block {
    pub json: Value,
    pub path: String,
}

impl Block {
    /// The blocks of the field at `path`. A value that is not a list counts as one block.
    pub fn list(content: Value, path: &str) -> Vec<Self> {
        let item = |(number, json)| Self { json, path: format!("{path}[{number}]") };
        match content {
            Value::Null => Vec::new(),
            Value::Array(items) => items.into_iter().enumerate().map(item).collect(),
            json => vec![Self { json, path: path.into() }],
        }
    }

    /// The block's type. A bare string is text.
    pub fn kind(&self) -> Option<&str> {
        if self.json.is_string() { Some("text") } else { self.json["type"].as_str() }
    }

    /// Moves the string `key` out of the block. It is empty if there is no such member.
    pub fn take_text(&mut self, key: &str) -> Result<String> {
        let value =
            if self.json.is_string() { self.json.take() } else { take(&mut self.json, key) };
        match value {
            Value::Null => Ok(String::new()),
            Value::String(text) => Ok(text),
            _ => Err(invalid(format!("{}.{key}", self.path), "must be a string")),
        }
    }

    /// As [`take_text`](Self::take_text), but a value that is not a string gives its JSON.
    pub fn take_any_as_text(&mut self, key: &str) -> String {
        match &self.json[key] {
            Value::Null | Value::String(_) => self.take_text(key).unwrap_or_default(),
            other => other.to_string(),
        }
    }

    /// Moves the member `key` out of the block, as a block of its own.
    pub fn take_member(&mut self, key: &str) -> Self {
        Self { json: take(&mut self.json, key), path: format!("{}.{key}", self.path) }
    }

    /// Moves the blocks of the member `content` out of this one.
    pub fn take_content(&mut self) -> Vec<Self> {
        let Self { json, path } = self.take_member("content");
        Self::list(json, &path)
    }
}

/// What becomes of a block that the model cannot read, such as a PDF.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unreadable {
    /// The request is refused, so that whoever has just sent the block learns of it.
    Refuse,
    /// A note tells the model what is missing. Clients send their history again and again, so a
    /// refusal would end the conversation for good.
    Note,
}

enum Part {
    Text(String),
    Image { url: String, path: String },
}

/// The content of one message.
pub(super) struct Content {
    parts: Vec<Part>,
    unreadable: Unreadable,
}

impl Content {
    pub fn new(unreadable: Unreadable) -> Self {
        Self { parts: Vec::new(), unreadable }
    }

    /// Adds text, on a line of its own.
    pub fn push_text(&mut self, text: String) {
        match self.parts.last_mut() {
            _ if text.is_empty() => {}
            Some(Part::Text(earlier)) => earlier.extend(["\n", &text]),
            _ => self.parts.push(Part::Text(text)),
        }
    }

    pub fn push(&mut self, mut block: Block) -> Result<()> {
        match block.kind() {
            Some("text") if self.unreadable == Unreadable::Note => {
                self.push_text(block.take_any_as_text("text"));
            }
            Some("text") => self.push_text(block.take_text("text")?),
            Some("image") => self.push_image(block)?,
            Some("document") => self.push_document(block, "document")?,
            Some("search_result") => self.push_document(block, "search_result")?,
            Some("tool_reference") => {
                self.push_text(format!("The tool {} is available.", block.json["tool_name"]));
            }
            Some(_) => {
                let what = format!("a block of type {}", block.json["type"]);
                self.leave_out(&block.path, &what, "this server does not support it here")?;
            }
            // Some clients put a tool's JSON in its result as it is.
            None if self.unreadable == Unreadable::Note => self.push_text(block.json.to_string()),
            None => return Err(invalid(block.path, "must be a string, or a block with a `type`")),
        }
        Ok(())
    }

    /// Whether the image can be decoded is found out when the request is prepared.
    fn push_image(&mut self, mut block: Block) -> Result<()> {
        let mut source = block.take_member("source");
        if block.json["transformations"]["oversized_image"] == "error" {
            let path = format!("{}.transformations.oversized_image", block.path);
            self.refuse_if_new(&path, "must be downsize, since a large image is always scaled")?;
        }
        let url = match source.kind() {
            Some("base64") => {
                const SCHEME: &str = "data:;base64,";
                let mut data = source.take_text("data")?;
                data.reserve_exact(SCHEME.len());
                data.insert_str(0, SCHEME);
                data
            }
            Some("url") => source.take_text("url")?,
            _ => {
                let reason = "the server stores no files, so it must come as base64";
                return self.leave_out(&source.path, "an image", reason);
            }
        };
        self.parts.push(Part::Image { url, path: source.path });
        Ok(())
    }

    /// Adds a document or a search result between tags of this `name`.
    fn push_document(&mut self, mut block: Block, name: &str) -> Result<()> {
        if block.json["citations"]["enabled"] == true {
            let path = format!("{}.citations.enabled", block.path);
            self.refuse_if_new(&path, "must be false, since replies have no citations")?;
        }
        self.push_text(format!("<{name}>"));
        for key in ["title", "source", "context"] {
            if let Some(text) = block.json[key].as_str().filter(|text| !text.is_empty()) {
                self.push_text(format!("<{key}>{text}</{key}>"));
            }
        }
        let mut source = if name == "document" { block.take_member("source") } else { block };
        let is_text = source.json["media_type"].as_str().is_some_and(|t| t.starts_with("text/"));
        match source.kind() {
            Some("text") => self.push_text(source.take_text("data")?),
            Some("content" | "search_result") => {
                source.take_content().into_iter().try_for_each(|block| self.push(block))?;
            }
            Some("base64") if is_text => match BASE64_STANDARD.decode(source.take_text("data")?) {
                Ok(bytes) => self.push_text(String::from_utf8_lossy(&bytes).into_owned()),
                Err(_) => self.leave_out(&source.path, "a document", "it is not valid base64")?,
            },
            _ => {
                let reason = "the model reads no PDF, URL or stored file, so it must come as text";
                self.leave_out(&source.path, "a document", reason)?;
            }
        }
        self.push_text(format!("</{name}>"));
        Ok(())
    }

    /// Deals with `what` the model cannot read.
    fn leave_out(&mut self, path: &str, what: &str, reason: &str) -> Result<()> {
        self.refuse_if_new(path, &format!("{what} cannot be read: {reason}"))?;
        self.push_text(format!("[Here {what} is left out: {reason}.]"));
        Ok(())
    }

    fn refuse_if_new(&self, path: &str, reason: &str) -> Result<()> {
        match self.unreadable {
            Unreadable::Refuse => Err(unsupported(path, reason)),
            Unreadable::Note => Ok(()),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// The `content` of the translated message at the path `message`: a string, unless it has images.
    pub fn into_json(mut self, message: &str, names: &mut FieldNames) -> Value {
        match &mut self.parts[..] {
            [] => return "".into(),
            [Part::Text(text)] => return std::mem::take(text).into(),
            _ => {}
        }
        let part = |(number, part)| {
            let (kind, value) = match part {
                Part::Text(text) => ("text", Value::String(text)),
                Part::Image { url, path } => {
                    names.add(format!("{message}.content[{number}]"), path);
                    ("image_url", Value::from_iter([("url", url)]))
                }
            };
            Value::from_iter([("type", json!(kind)), (kind, value)])
        };
        self.parts.into_iter().enumerate().map(part).collect()
    }
}
