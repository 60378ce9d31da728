//! Translating `tools` and `tool_choice` into the library's JSON.

use std::fmt::Write;

use serde_json::{Value, json};

use super::take;
use crate::api::{FieldNames, Result, invalid, unsupported};
use crate::protocols::fields::Fields;

/// Moves the tools of a request, and its choice among them, into `conversation`.
pub(super) fn translate(
    json: &mut Value,
    conversation: &mut Value,
    names: &mut FieldNames,
) -> Result<()> {
    Fields(json).get("tools", "a list", Value::as_array)?;
    let given = json["tools"].as_array_mut().map(std::mem::take).unwrap_or_default();
    let mut tools = Vec::new();
    for (number, tool) in given.into_iter().enumerate() {
        // The model sees every tool from the start, so it has none to search for.
        if tool["type"].as_str().is_some_and(|kind| kind.starts_with("tool_search_tool")) {
            continue;
        }
        let (translated, path) = (format!("tools[{}]", tools.len()), format!("tools[{number}]"));
        tools.push(function(tool, &path)?);
        names.add(format!("{translated}.function.parameters"), format!("{path}.input_schema"));
        names.add(format!("{translated}.function"), &path);
        names.add(translated, path);
    }
    if !tools.is_empty() {
        conversation["tools"] = tools.into();
    }
    choose(Fields(json), conversation)
}

/// Translates one tool, which must be one that the client defines and runs.
fn function(mut tool: Value, path: &str) -> Result<Value> {
    let refusal = |key, reason: String| Err(unsupported(format!("{path}.{key}"), reason));
    let name = &tool["name"];
    if !tool.is_object() {
        return Err(invalid(path, "must be an object"));
    } else if !tool["type"].is_null() && tool["type"] != "custom" {
        let reason = "is not supported, since this server has no tools of its own; declare a tool \
                      with `name` and `input_schema`, and run it in the client";
        return refusal("type", format!("{} {reason}", tool["type"]));
    } else if tool["allowed_callers"].as_array().is_some_and(|all| !all.contains(&json!("direct")))
    {
        let reason = format!("the tool {name} must allow `direct`, since this server runs no code");
        return refusal("allowed_callers", reason);
    }
    let members = [
        ("name", take(&mut tool, "name")),
        ("description", description(&mut tool)),
        ("parameters", take(&mut tool, "input_schema")),
        ("strict", take(&mut tool, "strict")),
    ];
    let mut translated = json!({"type": "function"});
    translated["function"] = members.into_iter().filter(|(_, value)| !value.is_null()).collect();
    Ok(translated)
}

/// A tool's description, followed by its examples, for which chat formats have no other place.
fn description(tool: &mut Value) -> Value {
    let description = take(tool, "description");
    let Some(examples) = tool["input_examples"].as_array().filter(|all| !all.is_empty()) else {
        return description;
    };
    let mut text = description.as_str().map(|text| format!("{text}\n\n")).unwrap_or_default();
    text += "Examples of input:";
    for example in examples {
        write!(text, "\n{example}").expect("a string takes any text");
    }
    text.into()
}

fn choose(fields: Fields, conversation: &mut Value) -> Result<()> {
    if fields.0["tool_choice"].is_null() {
        return Ok(());
    }
    let kinds = "auto, any, tool or none";
    match fields.get("tool_choice.type", kinds, Value::as_str)? {
        Some("auto") => {}
        Some("any") => conversation["tool_choice"] = "required".into(),
        Some("none") => conversation["tool_choice"] = "none".into(),
        Some("tool") => {
            let name = fields.get("tool_choice.name", "a string", Value::as_str)?;
            let name = name.ok_or_else(|| invalid("tool_choice.name", "is missing"))?;
            conversation["tool_choice"] = json!({"type": "function", "function": {"name": name}});
        }
        _ => return Err(invalid("tool_choice.type", format_args!("must be {kinds}"))),
    }
    if fields.boolean("tool_choice.disable_parallel_tool_use")? == Some(true) {
        conversation["parallel_tool_calls"] = false.into();
    }
    Ok(())
}
