//! Reading a request for `/api/chat`.

use std::sync::Arc;

use serde_json::{Value, json};

use super::response::{Endpoint, Envelope};
use super::{messages, options};
use crate::api::{Chat, FieldNames, Input, Result};
use crate::protocols::fields::{Fields, take_template_variables};
use crate::protocols::protocol::Outcome;
use crate::protocols::thinking;
use crate::shared::Shared;

/// The number of types that JSON Schema has.
const MAX_TYPES: usize = 7;

pub(super) fn read(shared: &Arc<Shared>, mut json: Value) -> Result<Outcome> {
    let envelope = Envelope::new(shared, Fields(&json), Endpoint::Chat)?;
    let mut names = FieldNames::default();
    let messages = messages::translate(messages::take_list(&mut json, "messages")?, &mut names)?;
    if messages.is_empty() {
        return Ok(envelope.loaded(Fields(&json)));
    }
    let mut conversation = json!({});
    if messages.last().is_some_and(messages::is_unfinished_reply) {
        conversation["continue_final_message"] = true.into();
    }
    conversation["messages"] = messages.into();
    let mut tools = messages::take_list(&mut json, "tools")?;
    if !tools.is_empty() {
        tools.iter_mut().for_each(repair_tool);
        conversation["tools"] = tools.into();
        // Ollama has no such field, but some of its clients send OpenAI's.
        conversation["tool_choice"] = json["tool_choice"].take();
    }
    conversation["response_format"] = options::response_format(json["format"].take())?;
    conversation["chat_template_kwargs"] = take_template_variables(&mut json)?;

    let fields = Fields(&json);
    let input = Input::Chat(Chat { conversation, thinking: thinking::read(fields)? });
    Ok(envelope.generation(options::request(shared, fields, input, names)?))
}

/// Makes JSON Schema of the parameters that Ollama's own clients write.
fn repair_tool(tool: &mut Value) {
    // Clients in Go write an empty string or a null for whatever is not set.
    if tool["type"] == "" {
        tool["type"] = "function".into();
    }
    let Some(Value::Object(parameters)) = tool.pointer_mut("/function/parameters") else { return };
    parameters.retain(|_, value| !value.is_null());
    let Some(Value::Object(properties)) = parameters.get_mut("properties") else { return };
    for kind in properties.values_mut().filter_map(|property| property.get_mut("type")) {
        // The Python client writes a union as "integer, string", in an order that differs from one
        // process to the next. Sorting the names keeps the prompt the same.
        if let Some(union) = kind.as_str().filter(|names| names.contains(',')) {
            let mut names: Vec<_> = union.splitn(MAX_TYPES, ',').map(str::trim).collect();
            names.sort_unstable();
            *kind = names.into();
        }
    }
}
