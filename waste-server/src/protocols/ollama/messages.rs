//! Turning Ollama's messages into the library's.

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem::take;

use serde_json::Value;

use super::error::inside;
use crate::api::{FieldNames, Result, invalid};
use crate::protocols::fields::Fields;

/// Moves the list `key` out of an object. One that is absent is empty.
pub(super) fn take_list(object: &mut Value, key: &str) -> Result<Vec<Value>> {
    Fields(object).get(key, "a list", Value::as_array)?;
    Ok(object.get_mut(key).and_then(Value::as_array_mut).map(take).unwrap_or_default())
}

/// Moves the string `key` out of an object. One that is absent is empty.
pub(super) fn take_text(object: &mut Value, key: &str) -> Result<String> {
    Fields(object).get(key, "a string", Value::as_str)?;
    Ok(if let Some(Value::String(text)) = object.get_mut(key) { take(text) } else { String::new() })
}

/// Moves `images` out of an object, each as a `data:` URL. So none can be taken for a local file.
pub(super) fn take_images(object: &mut Value) -> Result<Vec<Value>> {
    const PREFIX: &str = "data:;base64,";
    let mut images = take_list(object, "images")?;
    for (number, image) in images.iter_mut().enumerate() {
        let Value::String(text) = image else {
            return Err(invalid(format!("images[{number}]"), "must be a string of base64"));
        };
        if !text.starts_with("data:") {
            text.reserve_exact(PREFIX.len());
            text.insert_str(0, PREFIX);
        }
    }
    Ok(images)
}

/// The content of a message. Its images come first, so they keep their numbers.
pub(super) fn content(images: Vec<Value>, text: String) -> Value {
    if images.is_empty() {
        return text.into();
    }
    let part = |kind: &str, value| Value::from_iter([("type", kind.into()), (kind, value)]);
    let text = (!text.is_empty()).then(|| part("text", text.into()));
    images.into_iter().map(|url| part("image_url", url)).chain(text).collect()
}

/// Translates a history, in which each call then has an id and each result names its call.
pub(super) fn translate(given: Vec<Value>, names: &mut FieldNames) -> Result<Vec<Value>> {
    let (mut messages, mut thoughts) = (Vec::with_capacity(given.len()), String::new());
    for (number, mut message) in given.into_iter().enumerate() {
        let path = format!("messages[{number}]");
        if !message.is_object() {
            return Err(invalid(path, "must be an object"));
        }
        let has_images = message["images"].get(0).is_some();
        let kept = translate_message(&mut message, &mut thoughts);
        if !kept.map_err(|error| inside(&path, error))? {
            continue;
        }
        if has_images {
            names.add(format!("messages[{}].content", messages.len()), format!("{path}.images"));
        }
        if messages.len() != number {
            names.add(format!("messages[{}]", messages.len()), path);
        }
        messages.push(message);
    }
    // Some front ends end the history with an empty message, which the reply is to fill.
    if let [_, .., last] = &messages[..]
        && is_unfinished_reply(last)
        && last["content"] == ""
        && last["reasoning_content"].is_null()
    {
        messages.pop();
    }
    for step in messages.chunk_by_mut(|_, next| next["role"] != "assistant") {
        if let [reply, rest @ ..] = step
            && let Some(Value::Array(calls)) = reply.get_mut("tool_calls")
        {
            give_ids(calls);
            match_results(calls, rest);
        }
    }
    Ok(messages)
}

/// Whether the model goes on with this message if it is the last, as it does in Ollama.
pub(super) fn is_unfinished_reply(message: &Value) -> bool {
    message["role"] == "assistant" && message["tool_calls"].as_array().is_none_or(Vec::is_empty)
}

/// Rewrites a message in place, and says whether to keep it. `thoughts` collects the messages of the
/// role `thinking`, in which some editors send the thoughts of the reply that follows.
fn translate_message(message: &mut Value, thoughts: &mut String) -> Result<bool> {
    let role = take_text(message, "role")?.to_ascii_lowercase();
    if role == "thinking" {
        *thoughts += &take_text(message, "content")?;
        return Ok(false);
    }
    let (earlier, own) = (take(thoughts), take_text(message, "thinking")?);
    let thinking = if own.is_empty() { earlier } else { own };
    if role == "assistant" && !thinking.is_empty() {
        message["reasoning_content"] = thinking.into();
    }
    let name = take_text(message, "tool_name")?;
    if role == "tool" && !name.is_empty() {
        message["name"] = name.into();
    }
    let images = take_images(message)?;
    // Without images, the library also takes content that is not a string.
    if !images.is_empty() || message["content"].is_null() {
        message["content"] = content(images, take_text(message, "content")?);
    }
    message["role"] = role.into();
    if let Some(members) = message.as_object_mut() {
        members.retain(|key, _| !["thinking", "tool_name", "images"].contains(&key.as_str()));
    }
    Ok(true)
}

/// Gives an id to each of one reply's calls that has none of its own. The id follows from the call's
/// place, so a history renders alike at every step.
fn give_ids(calls: &mut [Value]) {
    let mut seen = HashSet::new();
    for (place, call) in calls.iter_mut().enumerate().filter(|(_, call)| call.is_object()) {
        if !call["id"].as_str().is_some_and(|id| !id.is_empty() && seen.insert(id.to_owned())) {
            call["id"] = format!("call_at_{place}").into();
        }
    }
}

/// Has each result among `messages` name the call that it answers. That is the call with its id, else
/// the first open call of its tool, else the first open call.
fn match_results(calls: &[Value], messages: &mut [Value]) {
    let mut results: Vec<_> =
        messages.iter_mut().filter(|message| message["role"] == "tool").collect();
    let mut is_open = vec![true; calls.len()];
    // A rule pairs a call with a result if both have the same key.
    type Key = fn(&Value) -> &str;
    let rules: [(Key, Key); 3] = [
        (|call| text(&call["id"]), |result| text(&result["tool_call_id"])),
        (|call| text(&call["function"]["name"]), |result| text(&result["name"])),
        (|_| "", |_| ""),
    ];
    for (of_call, of_result) in rules {
        let mut open: HashMap<_, VecDeque<_>> = HashMap::new();
        for (place, call) in calls.iter().enumerate().filter(|&(place, _)| is_open[place]) {
            open.entry(of_call(call).to_owned()).or_default().push_back(place);
        }
        results.retain_mut(|result| {
            let found = open.get_mut(of_result(result)).and_then(VecDeque::pop_front);
            if let Some(place) = found {
                (result["tool_call_id"], is_open[place]) = (calls[place]["id"].clone(), false);
            }
            found.is_none()
        });
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
