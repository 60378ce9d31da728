//! Gathering the items of a conversation: those in a request's body, and those that it names by id.

use std::sync::Arc;

use serde_json::{Value, json};

use super::store::{Entry, REASONING_ID, Store};
use crate::api::{ErrorKind, Result, invalid};
use crate::protocols::fields::Fields;
use crate::shared::Shared;

pub(super) const PREVIOUS: &str = "previous_response_id";

const GONE: &str = "is not stored. The server keeps only its latest responses, until it stops. \
                    Send the items themselves, with `store: false`";

/// An item of the conversation, which is a JSON object.
pub(super) struct InputItem {
    /// The field of the request that it came from.
    pub path: String,
    pub json: Value,
}

/// All items of a conversation, in order.
pub(super) struct History {
    pub items: Vec<InputItem>,
    /// The same items as the store keeps them, if the response is to be stored.
    pub entries: Option<Vec<Arc<Entry>>>,
}

impl History {
    /// Takes `input` out of a request, and looks up what the request refers to.
    pub fn read(json: &mut Value, store: &Store, shared: &Shared, is_stored: bool) -> Result<Self> {
        let mut history = Self { items: Vec::new(), entries: is_stored.then(Vec::new) };
        let mut size = Size::default();
        size.add(json);
        let mut add_stored = |history: &mut Self, path: &str, entry: &Arc<Entry>| {
            let json = entry.to_json();
            size.add(&json);
            size.check(path, shared)?;
            history.items.push(InputItem { path: path.into(), json });
            history.entries.iter_mut().for_each(|entries| entries.push(entry.clone()));
            Ok(())
        };

        let previous = Fields(json).get(PREVIOUS, "a string", Value::as_str)?;
        if let Some(id) = previous.filter(|id| !id.is_empty()) {
            for entry in &store.get(id).ok_or_else(|| invalid(PREVIOUS, GONE))?.items {
                add_stored(&mut history, PREVIOUS, entry)?;
            }
        }
        for InputItem { path, json } in given_items(json["input"].take())? {
            let Some(id) = referenced_id(&json) else {
                let entry = || Entry::new(None, json.to_string());
                history.entries.iter_mut().for_each(|entries| entries.push(entry()));
                history.items.push(InputItem { path, json });
                continue;
            };
            match store.item(id) {
                Some(entry) => add_stored(&mut history, &path, &entry)?,
                // A conversation means the same without its thoughts, which many clients drop.
                None if id.starts_with(REASONING_ID) || json["type"] == "reasoning" => {}
                None => return Err(invalid(path + ".id", GONE).with_kind(ErrorKind::NotFound)),
            }
        }
        Ok(history)
    }
}

fn given_items(input: Value) -> Result<Vec<InputItem>> {
    let item = |(number, json): (usize, Value)| match format!("input[{number}]") {
        path if json.is_object() => Ok(InputItem { path, json }),
        path => Err(invalid(path, "must be an object")),
    };
    match input {
        Value::Null => Ok(Vec::new()),
        Value::String(_) => {
            let mut json = json!({"role": "user"});
            json["content"] = input;
            Ok(vec![InputItem { path: "input".into(), json }])
        }
        Value::Array(items) => items.into_iter().enumerate().map(item).collect(),
        _ => Err(invalid("input", "must be a string or a list of items")),
    }
}

/// The id of the stored item that `item` stands for, if it has no content of its own.
fn referenced_id(item: &Value) -> Option<&str> {
    let is_empty = |key: &str| item[key].as_array().is_none_or(Vec::is_empty);
    let is_reference = match item["type"].as_str() {
        Some("item_reference") => true,
        Some("reasoning") => {
            is_empty("content") && is_empty("summary") && item["encrypted_content"].is_null()
        }
        Some(_) => false,
        None => item["role"].is_null() && item["id"].is_string(),
    };
    is_reference.then(|| item["id"].as_str().unwrap_or_default())
}

/// The size of a request with all that it refers to. The budget holds that to the limits of a body.
#[derive(Default)]
struct Size {
    bytes: usize,
    values: usize,
}

impl Size {
    fn add(&mut self, json: &Value) {
        self.values += 1;
        match json {
            Value::String(text) => self.bytes += text.len(),
            Value::Array(items) => items.iter().for_each(|item| self.add(item)),
            Value::Object(members) => {
                for (key, member) in members {
                    self.bytes += key.len();
                    self.add(member);
                }
            }
            _ => {}
        }
    }

    fn check(&self, path: &str, shared: &Shared) -> Result<()> {
        let (body_bytes, json_values) = (shared.limits.body_bytes(), shared.limits.json_values());
        if self.bytes <= body_bytes && self.values <= json_values {
            shared.request_memory.cover_body(self.bytes, self.values);
            return Ok(());
        }
        let reason = format!(
            "with the stored items, the request is over the limit of {body_bytes} bytes or \
             {json_values} JSON values"
        );
        Err(invalid(path, reason).with_kind(ErrorKind::BodyTooLarge))
    }
}
