//! Reading what is inside an item: parts of content, and thoughts.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

/// What this server's `encrypted_content` starts with, to tell it from that of any other.
const OPAQUE_MARK: &str = "waste:";

/// Turns content into that of a message in the library's JSON, part for part.
pub(super) fn parts(content: Value) -> Value {
    match content {
        Value::Array(parts) => parts.into_iter().map(part).collect(),
        other => other,
    }
}

fn part(mut given: Value) -> Value {
    let typed = |kind: &str, value: Value| {
        let mut part = json!({"type": kind});
        part[kind] = value;
        part
    };
    match given["type"].as_str() {
        _ if given.is_string() => typed("text", given),
        Some("input_text" | "output_text") => typed("text", given["text"].take()),
        Some("refusal") => typed("text", given["refusal"].take()),
        Some("input_image" | "computer_screenshot") => match given["file_id"].as_str() {
            // A file on OpenAI's servers is treated as any other image that would have to be fetched.
            Some(id) if given["image_url"].is_null() => {
                typed("image_url", format!("openai:{id}").into())
            }
            _ => typed("image_url", given["image_url"].take()),
        },
        Some("input_file") => {
            given.as_object_mut().and_then(|members| members.shift_remove("type"));
            typed("file", given)
        }
        // The library takes or refuses any other kind of part.
        _ => given,
    }
}

/// The text of the model's own message.
pub(super) fn text(content: &Value) -> String {
    joined(content, "")
}

/// The thoughts in a reasoning item, from the fullest form in which it has them.
pub(super) fn thoughts(item: &Value) -> String {
    let opaque = || {
        let digits = item["encrypted_content"].as_str()?.strip_prefix(OPAQUE_MARK)?;
        String::from_utf8(BASE64_STANDARD.decode(digits).ok()?).ok()
    };
    let content = Some(text(&item["content"])).filter(|text| !text.is_empty());
    content.or_else(opaque).unwrap_or_else(|| joined(&item["summary"], "\n\n"))
}

/// The `encrypted_content` for thoughts. Some clients send back nothing else of a reasoning item. It
/// is only encoded, since the client gets the thoughts anyway.
pub(super) fn opaque_thoughts(thoughts: &str) -> String {
    format!("{OPAQUE_MARK}{}", BASE64_STANDARD.encode(thoughts))
}

/// The text of a string, of a part, or of a list of parts.
fn joined(content: &Value, separator: &str) -> String {
    fn text(part: &Value) -> Option<&str> {
        [part, &part["text"], &part["refusal"]].into_iter().find_map(Value::as_str)
    }
    let parts = content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice);
    parts.iter().filter_map(text).collect::<Vec<_>>().join(separator)
}
