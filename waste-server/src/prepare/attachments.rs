//! The images and files in a conversation.
//!
//! One that cannot be used is refused in the message that the user has just sent. In an earlier message
//! or in a tool's result, a note takes its place, since a client would send it again at every turn.

use serde_json::{Value, json};
use waste_model::tokenizer::Request;
use waste_model::vision::Picture;

use super::images;
use super::tokens::tokenizer_error;
use crate::api::{ErrorKind, Result};
use crate::shared::Shared;

/// Whether `value` is a part of a message whose data never reaches the prompt as text.
pub(super) fn is_attachment(value: &Value) -> bool {
    match value["type"].as_str() {
        Some("image" | "image_url") => true,
        Some("input_audio" | "file") => value["text"].is_null(),
        _ => false,
    }
}

/// Replaces each `file` part that holds text with a part that has its name and that text.
pub(super) fn inline_text_files(conversation: &mut Value) {
    for part in parts(conversation).filter(|part| part["type"] == "file") {
        if let Some(text) = text_of(&part["file"]) {
            let name = part["file"]["filename"].as_str().map(|name| format!("File {name}:\n"));
            *part = json!({"type": "text", "text": name.unwrap_or_default() + &text});
        }
    }
}

fn text_of(file: &Value) -> Option<String> {
    let data = file["file_data"].as_str()?;
    let bytes =
        data.strip_prefix("data:").map_or_else(|| images::base64(data), images::data_url_bytes);
    let text = String::from_utf8(bytes.ok()?).ok()?;
    (!text.starts_with("%PDF-") && !text.contains('\0')).then_some(text)
}

/// Decodes the images of a conversation, in the order of its prompt.
pub(super) fn decode_images(shared: &Shared, conversation: &mut Value) -> Result<Vec<Picture>> {
    let request = Request::new(conversation);
    let newest = request.newest_question().and_then(|message| message["content"].as_array());
    let (mut decoder, mut unusable) = (images::Decoder::new(shared), Vec::new());
    for (path, part) in request.image_parts().map_err(|error| tokenizer_error("messages", error))? {
        let is_new = newest.is_some_and(|parts| parts.as_ptr_range().contains(&(&raw const *part)));
        match decoder.add(path, &part[part["type"].as_str().unwrap_or_default()]) {
            Err(error) if is_new || error.kind == ErrorKind::ContextLengthExceeded => {
                return Err(error);
            }
            Err(_) => unusable.push(&raw const *part),
            Ok(()) => {}
        }
    }
    unusable.sort_unstable();
    for part in parts(conversation) {
        if unusable.binary_search(&(&raw const *part)).is_ok() {
            *part = json!({"type": "text", "text": "[An attachment of type image is left out.]"});
        }
    }
    decoder.finish()
}

/// The parts of all messages.
fn parts(conversation: &mut Value) -> impl Iterator<Item = &mut Value> {
    let messages = conversation["messages"].as_array_mut().into_iter().flatten();
    messages.filter_map(|message| message.get_mut("content")?.as_array_mut()).flatten()
}
