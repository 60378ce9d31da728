//! The three forms in which a chat's response has calls: of functions, of custom tools, and the one
//! `function_call` of a request that has the older field `functions`.

use serde_json::{Value, json};
use waste_model::ToolCall;

use crate::api::{FieldNames, Result, invalid};
use crate::protocols::custom_tools::{custom_input, custom_parameters};
use crate::protocols::fields::Fields;
use crate::protocols::stamps::unique_id;

/// How the client of one request expects calls.
#[derive(Default)]
pub(super) struct CallFormat {
    /// Whether the request has declared `functions`, and not `tools`.
    pub is_legacy: bool,
    /// The names of the custom tools, which take a text and not JSON.
    custom: Vec<String>,
}

impl CallFormat {
    /// Reads a chat's request, and rewrites the other two forms as tools that are functions.
    pub fn read(json: &mut Value, names: &mut FieldNames) -> Result<Self> {
        let functions = Fields(json).get("functions", "a list", Value::as_array)?;
        let is_legacy = functions.is_some_and(|functions| !functions.is_empty());
        if is_legacy {
            declare_as_tools(json, names)?;
        } else if json["function_call"].is_object() {
            return Err(invalid("function_call", "names a function, and there are no `functions`"));
        }
        respell_choice(&mut json["tool_choice"]);
        Ok(Self { is_legacy, custom: declare_as_functions(json, names) })
    }

    /// The member that a whole message has for its calls, of which there is at least one.
    pub fn member(&self, calls: &[ToolCall]) -> (&'static str, Value) {
        if self.is_legacy {
            return ("function_call", function(&calls[0], &calls[0].arguments));
        }
        let item = |call| self.custom_item(call).unwrap_or_else(|| item(call, &call.arguments));
        ("tool_calls", calls.iter().map(item).collect())
    }

    /// The deltas of a stream for the call with this `index` in its message.
    pub fn deltas(&self, call: &ToolCall, index: usize) -> Vec<Value> {
        let arguments = json!({"arguments": call.arguments});
        if self.is_legacy {
            return [function(call, ""), arguments]
                .map(|part| json!({"function_call": part}))
                .into();
        }
        let parts = match self.custom_item(call) {
            Some(item) => vec![item],
            None => vec![item(call, ""), json!({"function": arguments})],
        };
        let delta = |mut part: Value| {
            part["index"] = index.into();
            json!({"tool_calls": [part]})
        };
        parts.into_iter().map(delta).collect()
    }

    /// An item of `tool_calls`, if the tool is a custom one.
    fn custom_item(&self, call: &ToolCall) -> Option<Value> {
        self.custom.contains(&call.name).then(|| {
            let input = custom_input(call.arguments.clone());
            json!({"id": id(call), "type": "custom", "custom": {"name": call.name, "input": input}})
        })
    }
}

fn declare_as_tools(json: &mut Value, names: &mut FieldNames) -> Result<()> {
    if json["tools"].as_array().is_some_and(|tools| !tools.is_empty()) {
        return Err(invalid("functions", "cannot go with `tools`"));
    }
    let functions = json["functions"].as_array_mut().map(std::mem::take).unwrap_or_default();
    for index in 0..functions.len() {
        names.add(format!("tools[{index}].function"), format!("functions[{index}]"));
    }
    names.add("tools", "functions");
    names.add("tool_choice", "function_call");
    names.add("tool_choice.function", "function_call");

    json["tools"] = functions.into_iter().map(function_tool).collect();
    let choice = json["function_call"].take();
    json["tool_choice"] = if choice.is_object() { function_tool(choice) } else { choice };
    // The response has room for one call.
    json["parallel_tool_calls"] = false.into();
    Ok(())
}

/// Rewrites a `tool_choice` that is spelled as in Mistral's, Anthropic's or the Responses protocol.
fn respell_choice(choice: &mut Value) {
    *choice = match (choice.as_str().or(choice["type"].as_str()), choice["name"].as_str()) {
        (Some("any"), _) => "required".into(),
        (Some(mode @ ("auto" | "none" | "required")), _) => mode.into(),
        (Some("function" | "tool"), Some(name)) => function_tool(json!({"name": name})),
        _ => return,
    };
}

/// Rewrites each custom tool, and each mention of one in `tool_choice`. Returns their names.
fn declare_as_functions(json: &mut Value, names: &mut FieldNames) -> Vec<String> {
    let is_custom = |tool: &Value| tool["type"] == "custom" && tool["custom"].is_object();
    let mut custom = Vec::new();
    let tools = json.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten();
    for (index, tool) in tools.enumerate().filter(|(_, tool)| is_custom(tool)) {
        let mut function = tool["custom"].take();
        let format = function.as_object_mut().and_then(|members| members.remove("format"));
        function["parameters"] = custom_parameters(&format.unwrap_or_default()["grammar"]);
        custom.extend(function["name"].as_str().map(str::to_owned));
        names.add(format!("tools[{index}].function"), format!("tools[{index}].custom"));
        *tool = function_tool(function);
    }

    let allowed = json.pointer_mut("/tool_choice/allowed_tools/tools");
    for tool in allowed.and_then(Value::as_array_mut).into_iter().flatten() {
        if is_custom(tool) {
            *tool = function_tool(tool["custom"].take());
        }
    }
    if is_custom(&json["tool_choice"]) {
        json["tool_choice"] = function_tool(json["tool_choice"]["custom"].take());
        names.add("tool_choice.function", "tool_choice.custom");
    }
    custom
}

/// Wraps a function as a tool, without the copy that `json!` would make.
fn function_tool(function: Value) -> Value {
    Value::from_iter([("type", "function".into()), ("function", function)])
}

/// An item of `tool_calls` for a function.
fn item(call: &ToolCall, arguments: &str) -> Value {
    json!({"id": id(call), "type": "function", "function": function(call, arguments)})
}

fn function(call: &ToolCall, arguments: &str) -> Value {
    json!({"name": call.name, "arguments": arguments})
}

/// A new id, unless the model has given the call one.
fn id(call: &ToolCall) -> String {
    call.id.clone().unwrap_or_else(|| unique_id("call_"))
}
