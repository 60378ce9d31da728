//! The types of untyped values. Some syntaxes write a string raw and anything else as JSON, so only
//! the tool's schema can say what `3` is.

use std::collections::HashMap;

use serde_json::Value;

use crate::chat::request::Request;
use crate::dialects::schema::{Form, Forms, Level, has_type, loosened};
use crate::json;

/// Python's spellings of JSON's constants, each with its type and its JSON.
pub(super) const PYTHON_WORDS: [[&str; 3]; 3] =
    [["True", "boolean", "true"], ["False", "boolean", "false"], ["None", "null", "null"]];

/// The schemas of the tools that a request declares, by name.
pub(super) struct ToolSchemas(HashMap<String, Value>);

impl ToolSchemas {
    pub fn new(request: &Request) -> Self {
        let entry = |tool: &Value| {
            let function = tool.get("function").unwrap_or(tool);
            // A grammar is built from the rewritten schema, so the types have to come from it too.
            let schema = loosened(&function["parameters"], Level::Structure).unwrap_or_default();
            Some((function["name"].as_str()?.to_owned(), schema))
        };
        let read = || {
            Ok(request.json["tools"].as_array().into_iter().flatten().filter_map(entry).collect())
        };
        Self(request.within_limits(read).unwrap_or_default())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `name` is that of a declared tool, or at least looks like a name and not like prose.
    pub fn may_name_tool(&self, name: &str) -> bool {
        let is_word = name.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c));
        !name.is_empty() && (is_word || self.0.contains_key(name))
    }

    pub fn may_be_string(&self, tool: &str, key: &str) -> bool {
        self.forms(tool, key).has("string")
    }

    /// Returns the JSON that `text` stands for as this argument, or `None` if it is a raw string.
    pub fn json_value(&self, tool: &str, key: &str, text: &str) -> Option<String> {
        let forms = self.forms(tool, key);
        if forms.all.iter().any(|form| form.fixed.is_some_and(|fixed| fixed == text)) {
            return None;
        }
        let word = PYTHON_WORDS.iter().find(|[word, ..]| *word == text.trim());
        let json = word.map(|[.., json]| (*json).into()).or_else(|| json::respell(text))?;
        let fits = |form: &Form| form.kind != "string" && has_type(&json, form.kind);
        (!forms.has("string") || forms.all.iter().any(fits)).then_some(json)
    }

    /// An argument that the schema does not describe may have any type.
    fn forms(&self, tool: &str, key: &str) -> Forms<'_> {
        let root = self.0.get(tool).unwrap_or(&Value::Null);
        let other = Some(&root["additionalProperties"]).filter(|schema| schema.is_object());
        Forms::new(root["properties"].get(key).or(other).unwrap_or(&Value::Null), root)
    }
}
