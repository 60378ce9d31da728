//! Reads the constraints that a request puts on its reply: a JSON schema, and which tools to call.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{ToolChoice, invalid_field, response_schema};
use crate::{Error, Result};

/// The size limit of a strict schema, written as compact JSON.
pub(crate) const MAX_SCHEMA_BYTES: usize = 256 << 10;

/// What a grammar has to enforce for one request.
pub(crate) struct ReplyConstraints<'a> {
    /// The tools that may be called.
    pub tools: Vec<Tool<'a>>,
    pub must_call: bool,
    /// Whether a reply may make more than one call.
    pub is_parallel: bool,
    /// The schema of an answer, if it is to be JSON.
    pub answer: Option<Schema>,
    /// Whether the request demands something that only a grammar can guarantee.
    pub needs_grammar: bool,
}

pub(crate) struct Tool<'a> {
    pub name: &'a str,
    pub parameters: Schema,
}

pub(crate) struct Schema {
    /// The schema, which is always a JSON object.
    pub json: Value,
    /// Whether a keyword that cannot be enforced is an error, instead of being ignored.
    pub is_strict: bool,
}

impl Schema {
    fn new(json: &Value, is_strict: bool, field: &str) -> Result<Self> {
        match json {
            Value::Bool(true) => Ok(Self { json: json!({}), is_strict }),
            Value::Object(_) if is_strict && json.to_string().len() > MAX_SCHEMA_BYTES => {
                invalid_field(field, format!("is over the limit of {} KiB", MAX_SCHEMA_BYTES >> 10))
            }
            Value::Object(_) => Ok(Self { json: json.clone(), is_strict }),
            _ => invalid_field(field, "must be a JSON schema"),
        }
    }
}

fn optional_bool(value: &Value, field: &str) -> Result<Option<bool>> {
    match value {
        Value::Null | Value::Bool(_) => Ok(value.as_bool()),
        _ => invalid_field(field, "must be true or false"),
    }
}

impl<'a> ReplyConstraints<'a> {
    pub fn read(request: &'a Value) -> Result<Self> {
        let mut tools = Tool::list(request, "")?;
        let messages = request["messages"].as_array().into_iter().flatten().enumerate();
        for (number, message) in messages {
            if matches!(message["role"].as_str(), Some("system" | "developer")) {
                tools.extend(Tool::list(message, &format!("messages[{number}]."))?);
            }
        }
        // Of two tools with one name, the later counts.
        let mut declared = HashSet::new();
        tools.reverse();
        tools.retain(|tool| declared.insert(tool.name));
        tools.reverse();
        let choice = ToolChoice::read(&request["tool_choice"])?;
        choice.check(&declared)?;
        tools.retain(|tool| choice.allows(tool.name));
        let must_call = choice.must_call;
        let is_parallel = optional_bool(&request["parallel_tool_calls"], "parallel_tool_calls")?;
        let is_parallel = is_parallel != Some(false) && !choice.is_single;
        let answer = answer(request)?;
        let needs_grammar = must_call
            || answer.is_some()
            || tools.len() < declared.len()
            || (!tools.is_empty() && !is_parallel)
            || tools.iter().any(|tool| tool.parameters.is_strict);
        Ok(Self { tools, must_call, is_parallel, answer, needs_grammar })
    }
}

fn answer(request: &Value) -> Result<Option<Schema>> {
    let format = &request["response_format"];
    let is_strict = |strict, field| optional_bool(strict, field).map(|given| given == Some(true));
    match format.as_str().or(format["type"].as_str()) {
        // These two are other servers' ways to give a schema.
        None | Some("json_object") if !request["response_schema"].is_null() => {
            Schema::new(&request["response_schema"], false, "response_schema").map(Some)
        }
        Some("json_object" | "json_schema") if !format["schema"].is_null() => {
            let is_strict = is_strict(&format["strict"], "response_format.strict")?;
            Schema::new(&format["schema"], is_strict, "response_format.schema").map(Some)
        }
        None if format.is_null() => Ok(None),
        Some("text") => Ok(None),
        Some("json_object") => {
            Ok(Some(Schema { json: json!({"type": "object"}), is_strict: true }))
        }
        Some("json_schema") => {
            let strict = &format["json_schema"]["strict"];
            let is_strict = is_strict(strict, "response_format.json_schema.strict")?;
            let schema = response_schema(request);
            let mut schema = Schema::new(schema, is_strict, "response_format.json_schema.schema")?;
            // If the wrapper has no `schema`, it is itself the schema, apart from these two keys.
            for key in ["name", "strict"] {
                schema.json.as_object_mut().and_then(|keywords| keywords.shift_remove(key));
            }
            Ok(Some(schema))
        }
        _ => invalid_field("response_format.type", "must be text, json_object or json_schema"),
    }
}

impl<'a> Tool<'a> {
    fn list(holder: &'a Value, path: &str) -> Result<Vec<Self>> {
        let tools = holder["tools"].as_array().into_iter().flatten().enumerate();
        tools.map(|(number, tool)| Self::read(tool, format!("{path}tools[{number}]"))).collect()
    }

    fn read(tool: &'a Value, path: String) -> Result<Self> {
        if !tool["type"].is_null() && tool["type"] != "function" {
            return invalid_field(path + ".type", "must be function");
        }
        let (function, path) = match tool.get("function") {
            Some(function) => (function, path + ".function"),
            None => (tool, path),
        };
        let Some(name) = function["name"].as_str().filter(|name| !name.is_empty()) else {
            return invalid_field(path + ".name", "must be a string that is not empty");
        };
        let is_strict =
            optional_bool(&function["strict"], &format!("{path}.strict"))? == Some(true);
        let (none, any) = (json!({"properties": {}, "additionalProperties": false}), json!({}));
        let given = match &function["parameters"] {
            Value::Null => &none,
            given if is_strict || given.is_object() => given,
            _ => &any,
        };
        let mut parameters = Schema::new(given, is_strict, &(path + ".parameters"));
        if let Err(Error::Request { reason, .. }) = &mut parameters {
            *reason += &format!(", in the tool `{name}`");
        }
        let mut parameters = parameters?;
        // Arguments are always an object.
        parameters.json["type"] = "object".into();
        parameters.json.as_object_mut().map(|keywords| keywords.shift_remove("nullable"));
        Ok(Self { name, parameters })
    }
}
