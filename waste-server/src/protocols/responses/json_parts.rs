//! Putting JSON text together from parts that are written only when they are about to be sent.

use std::iter::once;

use serde_json::Value;

use crate::protocols::protocol::JsonParts;

pub(super) fn whole(json: &Value) -> JsonParts {
    Box::new(once(json.to_string()))
}

/// The text of an object's members, without its braces.
pub(super) fn members(object: &Value) -> String {
    let text = object.to_string();
    text[1..text.len() - 1].to_owned()
}

/// An object of `members`, which must not be empty, and of one more.
pub(super) fn object(members: &str, key: &str, value: JsonParts) -> JsonParts {
    Box::new(once(format!(r#"{{{members},"{key}":"#)).chain(value).chain(["}".into()]))
}

pub(super) fn list(items: impl IntoIterator<Item = JsonParts>) -> JsonParts {
    let items: Vec<_> = items.into_iter().collect();
    let comma = |(number, item)| (number > 0).then(|| ",".into()).into_iter().chain(item);
    let items = items.into_iter().enumerate().flat_map(comma);
    Box::new(once("[".into()).chain(items).chain(["]".into()]))
}
