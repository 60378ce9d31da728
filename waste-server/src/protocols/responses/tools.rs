//! Presenting a request's tools to the model as plain functions, and telling its calls apart again.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use crate::api::{FieldNames, Result, invalid, unsupported};
use crate::protocols::custom_tools::custom_parameters;

/// The name under which the model knows a tool.
pub(super) fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace.map(|namespace| namespace.trim_end_matches('_')) {
        // `functions` is the namespace of the tools that are in no other.
        None | Some("" | "functions") => name.into(),
        Some(namespace) => format!("{namespace}__{name}"),
    }
}

/// How a client knows a tool.
#[derive(Clone, PartialEq)]
pub(super) struct ToolName {
    pub name: String,
    pub namespace: Option<String>,
    /// Whether it takes free text instead of JSON.
    pub is_custom: bool,
}

/// The client's name for each tool, by the model's.
pub(super) type ToolNames = HashMap<String, ToolName>;

/// The tools of a request that the model can call.
#[derive(Default)]
pub(super) struct Tools {
    /// Each tool in the library's JSON, with the path of its declaration.
    functions: Vec<(String, Value)>,
    names: ToolNames,
}

/// Whether the model is shown a tool. The others are run by OpenAI's servers, or have formats that
/// only OpenAI's models know.
pub(super) fn is_shown(tool: &Value) -> bool {
    matches!(tool["type"].as_str(), None | Some("function" | "custom" | "namespace"))
}

impl Tools {
    /// Adds the list of tools at `path`. Of two declarations of one tool, the first holds.
    pub fn declare(&mut self, tools: Value, path: &str) -> Result<()> {
        for (path, mut tool) in shown_tools(tools, path)? {
            if tool["type"] != "namespace" {
                self.add(path, tool, None, None)?;
                continue;
            }
            let namespace = name(&tool, &path)?.to_owned();
            // The first tool describes the namespace, so that the prompt has that text only once.
            let mut about = tool["description"].as_str().map(str::to_owned);
            for (path, tool) in shown_tools(tool["tools"].take(), &format!("{path}.tools"))? {
                self.add(path, tool, Some(&namespace), about.take())?;
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        mut path: String,
        mut tool: Value,
        namespace: Option<&str>,
        about_namespace: Option<String>,
    ) -> Result<()> {
        let is_custom = tool["type"] == "custom";
        // Chat completions have these members one level down.
        if let Some(key) = ["function", "custom"].into_iter().find(|&key| tool[key].is_object()) {
            (path, tool) = (format!("{path}.{key}"), tool[key].take());
        }
        let name = name(&tool, &path)?.to_owned();
        let flat = flat_name(namespace, &name);
        let known = ToolName { name, namespace: namespace.map(str::to_owned), is_custom };
        match self.names.get(&flat) {
            Some(other) if *other == known => return Ok(()),
            Some(_) => {
                let reason = format!("the model would know two tools as `{flat:.64}`");
                return Err(invalid(path + ".name", reason));
            }
            None => {}
        }

        let mut function = json!({"name": flat});
        let texts = [about_namespace.as_deref(), tool["description"].as_str()];
        let texts: Vec<_> = texts.into_iter().flatten().filter(|text| !text.is_empty()).collect();
        if !texts.is_empty() {
            function["description"] = texts.join("\n\n").into();
        }
        if is_custom {
            function["parameters"] = custom_parameters(&tool["format"]);
        } else if !tool["parameters"].is_null() {
            function["parameters"] = tool["parameters"].take();
        }
        // Many templates print all of a tool, so what says nothing is left out.
        if !matches!(tool["strict"], Value::Null | Value::Bool(false)) {
            function["strict"] = tool["strict"].take();
        }
        let mut declaration = json!({"type": "function"});
        declaration["function"] = function;
        self.functions.push((path, declaration));
        self.names.insert(flat, known);
        Ok(())
    }

    /// Writes `tools` and `tool_choice` into a request, in the library's form. Returns the names
    /// under which calls go back to the client.
    pub fn finish(self, json: &mut Value, names: &mut FieldNames) -> Result<ToolNames> {
        let choice = json["tool_choice"].take();
        json["tool_choice"] = match choice["type"].as_str() {
            None if choice.is_null() => choice,
            None | Some("auto" | "none" | "required") => {
                mode(choice.get("type").unwrap_or(&choice), "tool_choice")?
            }
            Some("function" | "custom") => {
                json!({"type": "function", "function": {"name": self.chosen(&choice)?}})
            }
            Some("allowed_tools") => {
                let tools = self.allowed(&choice["tools"])?;
                names.add("tool_choice.allowed_tools", "tool_choice");
                match mode(choice.get("mode").unwrap_or(&"auto".into()), "tool_choice.mode")? {
                    mode if mode == "none" => mode,
                    mode => json!({
                        "type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools},
                    }),
                }
            }
            Some(kind) => {
                let reason = format!("this server cannot run the tool `{kind:.64}`");
                return Err(unsupported("tool_choice.type", reason));
            }
        };
        if self.functions.is_empty() && json["tool_choice"] == "required" {
            return Err(invalid("tool_choice", "needs at least one function or custom tool"));
        }
        let mut tools = Vec::new();
        for (path, tool) in self.functions {
            names.add(format!("tools[{}]", tools.len()), &path);
            names.add(format!("tools[{}].function", tools.len()), &path);
            tools.push(tool);
        }
        json["tools"] = Some(tools).filter(|tools| !tools.is_empty()).into();
        Ok(self.names)
    }

    /// The model's name for the tool that `tool_choice` forces.
    fn chosen(&self, choice: &Value) -> Result<String> {
        let name = choice["name"].as_str().or(choice["function"]["name"].as_str());
        let flat = flat_name(choice["namespace"].as_str(), name.unwrap_or_default());
        if self.names.contains_key(&flat) {
            return Ok(flat);
        }
        // The protocol's `tool_choice` has no member for a namespace.
        let mut alike = self.names.iter().filter(|(_, known)| known.name == flat);
        match (alike.next(), alike.next()) {
            (Some((flat, _)), None) => Ok(flat.clone()),
            _ => Err(invalid("tool_choice.name", "must name exactly one of `tools`")),
        }
    }

    /// The tools that the list `allowed` covers, under the model's names for them.
    fn allowed(&self, allowed: &Value) -> Result<Vec<Value>> {
        let allowed =
            allowed.as_array().ok_or_else(|| invalid("tool_choice.tools", "must be a list"))?;
        // Each entry becomes a namespace and a name, either of which it may leave open.
        let allowed: HashSet<_> = allowed
            .iter()
            .filter_map(|entry| match (entry["type"] == "namespace", entry["name"].as_str()?) {
                (true, namespace) => Some((Some(namespace), None)),
                (false, name) => Some((entry["namespace"].as_str(), Some(name))),
            })
            .collect();
        let is_allowed = |flat: &&str| {
            let tool = &self.names[*flat];
            let (namespace, name) = (tool.namespace.as_deref(), Some(&*tool.name));
            [(namespace, name), (None, name), (namespace, None)]
                .iter()
                .any(|key| allowed.contains(key))
        };
        let all = self.functions.iter().filter_map(|(_, tool)| tool["function"]["name"].as_str());
        Ok(all.filter(is_allowed).map(|name| json!({"function": {"name": name}})).collect())
    }
}

/// The tools of the list at `path` that the model is shown, each with its own path.
fn shown_tools(tools: Value, path: &str) -> Result<Vec<(String, Value)>> {
    let tools = match tools {
        Value::Null => Vec::new(),
        Value::Array(tools) => tools,
        _ => return Err(invalid(path, "must be a list")),
    };
    let read = |(number, tool): (usize, Value)| match format!("{path}[{number}]") {
        path if tool.is_object() => Ok((path, tool)),
        path => Err(invalid(path, "must be an object")),
    };
    tools.into_iter().enumerate().filter(|(_, tool)| is_shown(tool)).map(read).collect()
}

fn name<'a>(tool: &'a Value, path: &str) -> Result<&'a str> {
    const MAX_BYTES: usize = 256;
    let name = tool["name"].as_str().filter(|name| (1..=MAX_BYTES).contains(&name.len()));
    let reason = || format!("must be a string of 1 to {MAX_BYTES} bytes");
    name.ok_or_else(|| invalid(format!("{path}.name"), reason()))
}

fn mode(given: &Value, path: &str) -> Result<Value> {
    match given.as_str() {
        Some("auto" | "none" | "required") => Ok(given.clone()),
        _ => Err(invalid(path, "must be auto, none or required")),
    }
}
