//! Reads the constraints that a request puts on its reply: a JSON schema, and which tools to call.

use serde_json::{Value, json};

use super::{invalid_field, response_schema};
use crate::Result;

/// The size limit of one schema, written as compact JSON.
const MAX_SCHEMA_BYTES: usize = 256 << 10;

/// What a grammar has to enforce for one request.
pub(crate) struct ReplyConstraints<'a> {
    /// The tools that may be called.
    pub tools: Vec<Tool<'a>>,
    pub must_call: bool,
    /// Whether a reply may make more than one call.
    pub is_parallel: bool,
    /// The schema of an answer, if it is to be JSON.
    pub answer: Option<Schema>,
    /// Whether the model could violate these constraints without a grammar.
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
            Value::Object(_) if json.to_string().len() > MAX_SCHEMA_BYTES => {
                invalid_field(field, format!("is over the limit of {} KiB", MAX_SCHEMA_BYTES >> 10))
            }
            Value::Object(_) => {
                let mut json = json.clone();
                if !is_strict {
                    drop_irregular_patterns(&mut json);
                }
                Ok(Self { json, is_strict })
            }
            _ => invalid_field(field, "must be a JSON schema"),
        }
    }
}

/// Removes patterns with look-around or back-references. A lexer cannot match them, and llguidance
/// refuses them even in its lenient mode.
fn drop_irregular_patterns(schema: &mut Value) {
    const SIGNS: [&str; 8] = ["(?=", "(?!", "(?<=", "(?<!", "\\1", "\\k<", "\\b", "\\B"];
    let is_irregular = |text: &str| SIGNS.iter().any(|sign| text.contains(sign));
    match schema {
        Value::Array(items) => items.iter_mut().for_each(drop_irregular_patterns),
        Value::Object(members) => members.retain(|key, value| {
            drop_irregular_patterns(value);
            key != "pattern" || !value.as_str().is_some_and(is_irregular)
        }),
        _ => {}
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
        let (declared, choice) = (tools.len(), &request["tool_choice"]);
        let named = choice["function"]["name"].as_str();
        match (choice.as_str(), named) {
            (None, None) if choice.is_null() => {}
            (Some("auto"), _) => {}
            (Some("none"), _) => tools.clear(),
            (Some("required"), _) if declared > 0 => {}
            (Some("required"), _) => {
                return invalid_field("tool_choice", "needs at least one of `tools`");
            }
            (_, Some(name)) => {
                tools.retain(|tool| tool.name == name);
                if tools.is_empty() {
                    return invalid_field("tool_choice.function.name", "is not one of `tools`");
                }
            }
            _ => {
                let forms = r#"must be "auto", "none", "required" or {"function": {"name": NAME}}"#;
                return invalid_field("tool_choice", forms);
            }
        }
        let must_call = named.is_some() || choice == "required";
        let is_parallel = optional_bool(&request["parallel_tool_calls"], "parallel_tool_calls")?;
        let is_parallel = is_parallel != Some(false) && named.is_none();
        let answer = answer(request)?;
        let needs_grammar = must_call
            || answer.is_some()
            || (declared > 0 && (tools.is_empty() || !is_parallel))
            || tools.iter().any(|tool| tool.parameters.is_strict);
        Ok(Self { tools, must_call, is_parallel, answer, needs_grammar })
    }
}

fn answer(request: &Value) -> Result<Option<Schema>> {
    let format = &request["response_format"];
    match format.as_str().or(format["type"].as_str()) {
        // These two are other servers' ways to give a schema.
        None | Some("json_object") if !request["response_schema"].is_null() => {
            Schema::new(&request["response_schema"], true, "response_schema").map(Some)
        }
        Some("json_object" | "json_schema") if !format["schema"].is_null() => {
            Schema::new(&format["schema"], true, "response_format.schema").map(Some)
        }
        None if format.is_null() => Ok(None),
        Some("text") => Ok(None),
        Some("json_object") => {
            Ok(Some(Schema { json: json!({"type": "object"}), is_strict: true }))
        }
        Some("json_schema") => {
            let strict = &format["json_schema"]["strict"];
            let is_strict =
                optional_bool(strict, "response_format.json_schema.strict")? != Some(false);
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
        let none = json!({"properties": {}, "additionalProperties": false});
        let given = Some(&function["parameters"]).filter(|schema| !schema.is_null());
        let mut parameters =
            Schema::new(given.unwrap_or(&none), is_strict, &(path + ".parameters"))?;
        parameters.json["type"] = "object".into();
        Ok(Self { name, parameters })
    }
}
