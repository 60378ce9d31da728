//! Reading a request, by translating it into one for a chat completion.

use std::sync::Arc;

use serde_json::{Value, json};

use super::history::{History, InputItem};
use super::messages::Messages;
use super::output::ThoughtsForm;
use super::response::{Echo, Response};
use super::store::Store;
use super::stream::EventEncoder;
use super::tools::{ToolNames, Tools};
use crate::api::{FieldNames, Input, Request, Result, Thinking, invalid, unsupported};
use crate::memory::Purpose;
use crate::prepare;
use crate::protocols::fields::Fields;
use crate::protocols::openai;
use crate::protocols::protocol::{Encoder, Generation};
use crate::shared::Shared;

/// The most that `metadata` may have, as JSON text. OpenAI's limits come to about half of this.
const MAX_METADATA_BYTES: usize = 16 << 10;

/// Reads a request for `/v1/responses`.
pub(super) fn create(
    shared: &Arc<Shared>,
    store: &Arc<Store>,
    mut json: Value,
) -> Result<Generation> {
    let fields = Fields(&json);
    let is_streamed = fields.boolean("stream")?.unwrap_or(false);
    let is_stored = fields.boolean("store")?.unwrap_or(true);
    let has_summary = |key| json["reasoning"][key].as_str().is_some_and(|kind| kind != "none");
    let thoughts = ThoughtsForm {
        is_summary: has_summary("summary") || has_summary("generate_summary"),
        has_encrypted_content: includes(fields, "reasoning.encrypted_content")?,
    };
    let metadata =
        fields.get("metadata", "an object", |given| given.is_object().then_some(given))?;
    if metadata.is_some_and(|metadata| metadata.to_string().len() > MAX_METADATA_BYTES) {
        let reason = format!("is over the limit of {} KiB", MAX_METADATA_BYTES >> 10);
        return Err(invalid("metadata", reason));
    }

    let echo = Echo::of(&json);
    let History { items, entries } = History::read(&mut json, store, shared, is_stored)?;
    let (mut request, tools) = translate(shared, json, items)?;
    let storage = entries.map(|entries| (store.clone(), entries));
    let response =
        Response::new(shared.clone(), echo.with_values(&request), thoughts, tools, storage);
    request.encoder_bytes = response.bytes();
    if is_stored {
        // The store has room for the conversation, and for as much again of output and of others.
        shared.request_memory.cover(Purpose::Store, 2 * response.bytes());
    }
    let encoder = match is_streamed {
        true => Encoder::Stream(Box::new(EventEncoder::new(response))),
        false => Encoder::Whole(Box::new(|state, mut replies| {
            response.whole(state, replies.swap_remove(0))
        })),
    };
    Ok(Generation { request, encoder })
}

/// Answers a request for `/v1/responses/input_tokens`.
pub(super) fn count_tokens(shared: &Arc<Shared>, store: &Store, mut json: Value) -> Result<usize> {
    let history = History::read(&mut json, store, shared, false)?;
    let (request, _) = translate(shared, json, history.items)?;
    prepare::count_tokens(shared, request)
}

/// Rewrites a body in the form of a chat completion's, and reads that. So the fields that this
/// protocol lacks, such as `seed` or `stop`, mean what they mean there.
fn translate(
    shared: &Arc<Shared>,
    mut json: Value,
    items: Vec<InputItem>,
) -> Result<(Request, ToolNames)> {
    refuse_unsupported(Fields(&json))?;
    let (mut names, mut tools) = (FieldNames::default(), Tools::default());
    tools.declare(json["tools"].take(), "tools")?;

    let mut messages = Messages::new(&mut tools, &mut names);
    if let Some(text) = instructions(&mut json)? {
        messages.add_system("instructions", text);
    }
    for item in items {
        match item.json["type"] == "configuration_update" {
            true => update_configuration(&mut json, item)?,
            false => messages.add(item)?,
        }
    }
    let messages = messages.finish();
    if messages.is_empty() {
        return Err(invalid("input", "must be a string, or a list with at least one message"));
    }
    json["messages"] = messages.into();
    names.add("messages", "input");

    let tools = tools.finish(&mut json, &mut names)?;
    move_format(&mut json)?;
    if !json["max_output_tokens"].is_null() {
        json["max_completion_tokens"] = json["max_output_tokens"].take();
        names.add("max_completion_tokens", "max_output_tokens");
    }
    let has_alternatives = json["top_logprobs"].as_f64().is_some_and(|count| count > 0.0);
    if has_alternatives || includes(Fields(&json), "message.output_text.logprobs")? {
        json["logprobs"] = true.into();
    }

    let mut request = openai::chat_request(shared, json).map_err(|error| names.restate(error))?;
    // Codex gives an effort whatever the model is, so one that cannot think just answers.
    if let Input::Chat(chat) = &mut request.input
        && let Thinking::Effort { effort, .. } = chat.thinking
    {
        chat.thinking = Thinking::IfAble(Some(effort));
    }
    request.field_names = names;
    Ok((request, tools))
}

fn refuse_unsupported(fields: Fields) -> Result<()> {
    fields.refuse_unsupported(&[
        ("background", json!(false)),
        ("conversation", Value::Null),
        ("prompt", Value::Null),
        ("moderation", Value::Null),
        ("n", json!(1)),
    ])?;
    if fields.0["prompt_cache_options"]["prewarm"] == true {
        let reason = "is not supported; a request with `max_output_tokens: 1` fills the cache";
        return Err(unsupported("prompt_cache_options.prewarm", reason));
    }
    match &fields.0["reasoning"]["mode"] {
        mode if mode.is_null() || mode == "standard" => Ok(()),
        _ => Err(unsupported("reasoning.mode", "the only mode is standard")),
    }
}

fn includes(fields: Fields, name: &str) -> Result<bool> {
    let all = fields.get("include", "a list", Value::as_array)?;
    Ok(all.is_some_and(|all| all.iter().any(|given| given == name)))
}

/// Takes out the text of the first system message. No chat format has a setting for `text.verbosity`,
/// so a sentence asks for that.
fn instructions(json: &mut Value) -> Result<Option<String>> {
    let fields = Fields(json);
    fields.get("instructions", "a string", Value::as_str)?;
    let wish =
        fields.get("text.verbosity", "low, medium or high", |level| match level.as_str()? {
            "low" => Some("Keep your answers short."),
            "medium" => Some(""),
            "high" => Some("Give thorough and detailed answers."),
            _ => None,
        })?;
    let mut text = match json["instructions"].take() {
        Value::String(text) => text,
        _ => String::new(),
    };
    if let Some(wish) = wish.filter(|wish| !wish.is_empty()) {
        text += if text.is_empty() { "" } else { "\n\n" };
        text += wish;
    }
    Ok(Some(text).filter(|text| !text.is_empty()))
}

/// Applies an item that overrides fields of the request.
fn update_configuration(
    request: &mut Value,
    InputItem { path, mut json }: InputItem,
) -> Result<()> {
    if !json["tools"].is_null() {
        return Err(unsupported(path + ".tools", "is not supported; change the request's `tools`"));
    }
    for key in ["reasoning", "text"] {
        if json[key].is_object() {
            request[key] = json[key].take();
        }
    }
    Ok(())
}

/// Turns `text.format` into `response_format`.
fn move_format(json: &mut Value) -> Result<()> {
    if Fields(json).get("text.format", "an object", Value::as_object)?.is_none() {
        return Ok(());
    }
    let mut format = json["text"]["format"].take();
    json["response_format"] = json!({"type": format["type"]});
    if format["type"] == "json_schema" {
        if format["schema"].is_null() {
            return Err(invalid("text.format.schema", "is missing"));
        }
        format.as_object_mut().and_then(|members| members.shift_remove("type"));
        json["response_format"]["json_schema"] = format;
    }
    Ok(())
}
