//! Declares a request's tools to a template, or to the model if its template leaves them out.

use serde_json::{Value, json};

use super::Demands;
use crate::chat::{Message, Segment};
use crate::json;

/// Returns the tools in OpenAI's nested form, mended where the template would fail on them.
pub(super) fn declarations(tools: &Value, demands: &Demands) -> Value {
    let declare = |tool: &Value| {
        let mut tool = tool.clone();
        if !tool["function"].is_object() {
            tool.as_object_mut().and_then(|members| members.shift_remove("type"));
            tool = json!({"type": "function", "function": tool});
        }
        let function = &mut tool["function"];
        if demands.needs_descriptions && function["description"].is_null() {
            function["description"] = "".into();
        }
        // A template that needs descriptions takes a tool apart, and does not just print it.
        if let Some(schema) = function.get_mut("parameters").filter(|_| demands.needs_descriptions)
        {
            drop_malformed_keywords(schema);
        }
        let properties = function.pointer_mut("/parameters/properties");
        if let Some(Value::Object(properties)) = properties.filter(|_| demands.needs_text_defaults)
        {
            properties.values_mut().for_each(write_default_as_text);
        }
        tool
    };
    tools.as_array().into_iter().flatten().map(declare).collect()
}

/// Removes the keywords whose values have the wrong type, from `schema` and those inside it.
fn drop_malformed_keywords(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords.retain(|key, value| {
        match (key.as_str(), &mut *value) {
            ("properties", Value::Object(all)) => {
                all.values_mut().for_each(drop_malformed_keywords)
            }
            ("oneOf" | "anyOf", Value::Array(all)) => {
                all.iter_mut().for_each(drop_malformed_keywords)
            }
            ("items", items) => drop_malformed_keywords(items),
            _ => {}
        }
        match key.as_str() {
            "required" | "enum" | "oneOf" | "anyOf" => value.is_array(),
            "properties" => value.is_object(),
            "description" => value.is_string(),
            _ => true,
        }
    });
}

fn write_default_as_text(property: &mut Value) {
    let is_choice = ["enum", "oneOf"].iter().any(|keyword| property.get(keyword).is_some());
    if let Some(default) = property.get_mut("default").filter(|d| is_choice && !d.is_string()) {
        *default = default.to_string().into();
    }
}

/// Appends to a system message a list of the `tools`, and the `example` of how they are called.
pub(super) fn describe(system: &mut Message, tools: &Value, example: Vec<Segment>) {
    let is_empty = system.parts.iter().all(|part| part.text.is_empty());
    let tools = tools.as_array().into_iter().flatten();
    let list: String = tools.map(|tool| json::compact(&tool["function"], false) + "\n").collect();
    system.push_text(format!(
        "{}# Tools\n\nYou can call the tools below. Each line has the name of one, what it does, \
         and the JSON schema of its arguments.\n\n{list}\nTo call tools, end your message with one \
         or more calls in exactly this form, each with its arguments as one JSON object:\n\n",
        if is_empty { "" } else { "\n\n" },
    ));
    system.parts.extend(example);
    system.push_text("\n\nYou are then given the results. If you need no tool, just answer.");
}
