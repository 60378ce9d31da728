//! Reading the top level of Anthropic's requests.

use std::iter::once;
use std::sync::Arc;

use serde_json::{Value, json};

use super::messages::{self, History};
use super::response::Envelope;
use super::stream::EventEncoder;
use super::{take, threads, tools};
use crate::api::{Chat, FieldNames, Input, Request, Result, Thinking, invalid, unsupported};
use crate::prepare;
use crate::protocols::fields::{Fields, take_template_variables};
use crate::protocols::protocol::{Encoder, Generation};
use crate::protocols::{sampling, thinking};
use crate::shared::Shared;

/// Reads a request for `/v1/messages`.
pub(super) fn create(shared: &Arc<Shared>, json: Value) -> Result<Generation> {
    let fields = Fields(&json);
    fields.refuse_unsupported(&[("compaction", Value::Null)])?;
    let max_tokens = match json["max_tokens"].as_f64() {
        // This is how clients have a prompt computed ahead of time.
        Some(0.0) => Some(0),
        _ => sampling::max_tokens(fields, &["max_tokens"])?,
    };
    let stops = fields.get("stop_sequences", "a list of strings", |stops| {
        stops.as_array()?.iter().map(|stop| stop.as_str().map(str::to_owned)).collect()
    })?;
    let envelope = Envelope::new(shared, max_tokens);
    let encoder = match fields.boolean("stream")? {
        Some(true) => Encoder::Stream(Box::new(EventEncoder::new(envelope))),
        _ => Encoder::Whole(Box::new(move |state, mut replies| {
            Box::new(once(envelope.whole(state.usage, replies.remove(0))))
        })),
    };
    let request = Request { max_tokens, stops: stops.unwrap_or_default(), ..chat(shared, json)? };
    Ok(Generation { request, encoder })
}

/// Answers a request for `/v1/messages/count_tokens`.
pub(super) fn count_tokens(shared: &Arc<Shared>, json: Value) -> Result<Value> {
    Ok(json!({"input_tokens": prepare::count_tokens(shared, chat(shared, json)?)?}))
}

/// Reads what both routes have, and translates the conversation into the library's JSON.
fn chat(shared: &Shared, mut json: Value) -> Result<Request> {
    threads::require_whole_history(Fields(&json))?;
    refuse_unsupported(Fields(&json))?;
    let sampling = sampling::read(Fields(&json), shared)?;
    let mut field_names = FieldNames::default();
    let (system, given) = (take(&mut json, "system"), take(&mut json, "messages"));
    let History { messages, is_prefill, effort } = messages::read(system, given, &mut field_names)?;

    let mut conversation = json!({"continue_final_message": is_prefill});
    conversation["messages"] = messages.into();
    conversation["response_format"] = response_format(&mut json)?;
    conversation["chat_template_kwargs"] = take_template_variables(&mut json)?;
    tools::translate(&mut json, &mut conversation, &mut field_names)?;
    if !effort.is_null() {
        json["output_config"] = json!({"effort": effort});
    }
    let input = Input::Chat(Chat { conversation, thinking: read_thinking(json)? });
    Ok(Request { field_names, ..Request::new(input, sampling) })
}

/// Refuses what only Anthropic's own servers can do, and the fields of other protocols that would
/// change the answer.
fn refuse_unsupported(fields: Fields) -> Result<()> {
    fields.refuse_unsupported(&[
        ("container", Value::Null),
        ("mcp_servers", json!([])),
        ("n", json!(1)),
        ("stop", json!([])),
        ("response_format", json!({"type": "text"})),
        ("grammar", json!("")),
    ])?;
    for path in ["resumption.token", "output_config.task_budget"] {
        if fields.get(path, "anything", Some)?.is_some() {
            return Err(unsupported(path, "this route does not support it"));
        }
    }
    Ok(())
}

/// Translates `output_config.format`, or `output_format` as older clients call it.
fn response_format(json: &mut Value) -> Result<Value> {
    let (path, mut format) = match json.pointer_mut("/output_config/format").map(Value::take) {
        None | Some(Value::Null) => ("output_format", take(json, "output_format")),
        Some(format) => ("output_config.format", format),
    };
    if format.is_null() {
        return Ok(format);
    } else if format["type"] != "json_schema" {
        return Err(invalid(format!("{path}.type"), "must be json_schema"));
    } else if !format["schema"].is_object() {
        return Err(invalid(format!("{path}.schema"), "must be a JSON schema"));
    }
    let mut translated = json!({"type": "json_schema", "json_schema": {"strict": false}});
    translated["json_schema"]["schema"] = take(&mut format, "schema");
    Ok(translated)
}

/// Agents ask for thoughts whatever the model is, so one that cannot think simply answers.
fn read_thinking(mut json: Value) -> Result<Thinking> {
    if json["thinking"]["type"] == "between_tools" {
        json["thinking"]["type"] = "adaptive".into();
    }
    Ok(match thinking::read(Fields(&json))? {
        Thinking::On { .. } => Thinking::IfAble(None),
        Thinking::Effort { effort, .. } => Thinking::IfAble(Some(effort)),
        other => other,
    })
}
