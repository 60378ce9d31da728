//! Translates a tool's schema into Kimi K3's typed `argument` elements.
//!
//! Those elements hold strings unquoted, so a schema's string keywords, such as `pattern`, cannot
//! be enforced in them. If a schema does not fit, the call is written as one `json` element.

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::chat::request::Schema;
use crate::dialects::grammar::{MAX_GRAMMAR_BYTES, json_matching, literal};
use crate::json;

const ANNOTATIONS: [&str; 8] =
    ["description", "title", "default", "examples", "deprecated", "$comment", "$schema", "$id"];
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
/// The most references and choices that are followed for one argument.
const MAX_STEPS: usize = 64;
/// The most bytes of forms for one tool. Definitions are copied to each argument that uses them, so
/// their size multiplies.
const MAX_FORM_BYTES: usize = MAX_GRAMMAR_BYTES / 4;
/// JSON Schema has this many types, so a longer list of them repeats one.
const MAX_TYPES: usize = 7;

/// The work that is left before a schema is written as a `json` element instead.
struct WorkLimit {
    steps: usize,
    bytes: usize,
}

impl WorkLimit {
    fn spend(&mut self, bytes: usize) -> Option<()> {
        self.bytes = self.bytes.checked_sub(bytes)?;
        Some(())
    }

    fn keep(&mut self, form: Form) -> Option<Form> {
        self.spend(form.value.len()).map(|()| form)
    }
}

/// One property of a tool's schema.
pub(super) struct Argument<'a> {
    pub key: &'a str,
    pub is_required: bool,
    pub forms: Vec<Form>,
}

/// One way in which an argument may be written.
#[derive(Clone)]
pub(super) struct Form {
    /// The element's `type` attribute.
    pub kind: &'static str,
    /// The grammar of the element's text.
    pub value: String,
}

/// Returns the arguments of a tool, or `None` if `argument` elements cannot express its schema.
pub(super) fn typed_arguments(root: &Schema) -> Option<Vec<Argument<'_>>> {
    let keywords = root.json.as_object()?;
    let known = ["type", "properties", "required", "additionalProperties", "$defs", "definitions"];
    let (properties, none) = (root.json["properties"].as_object()?, Vec::new());
    let required = keywords.get("required").map_or(Some(&none), Value::as_array)?;
    let is_listed = |key: &Value| key.as_str().is_some_and(|key| properties.contains_key(key));
    if !has_only(keywords, &known) || !required.iter().all(is_listed) {
        return None;
    }
    let required: HashSet<_> = required.iter().filter_map(Value::as_str).collect();
    let (mut all, mut left) = (Vec::new(), WorkLimit { steps: MAX_STEPS, bytes: MAX_FORM_BYTES });
    for (key, schema) in properties {
        left.steps = MAX_STEPS;
        let forms = forms(schema, root, &mut left).filter(|forms| !forms.is_empty())?;
        all.push(Argument { key, is_required: required.contains(key.as_str()), forms });
    }
    Some(all)
}

fn has_only(keywords: &Map<String, Value>, known: &[&str]) -> bool {
    keywords.keys().all(|key| known.contains(&key.as_str()) || ANNOTATIONS.contains(&key.as_str()))
}

fn forms(schema: &Value, root: &Schema, left: &mut WorkLimit) -> Option<Vec<Form>> {
    let keywords = schema.as_object()?;
    left.steps = left.steps.checked_sub(1)?;
    left.spend(keywords.len())?;
    if let (Some(target), true) = (schema["$ref"].as_str(), has_only(keywords, &["$ref"])) {
        left.spend(target.len())?;
        return forms(root.json.pointer(target.strip_prefix('#')?)?, root, left);
    } else if let (Some(any), true) = (schema["anyOf"].as_array(), has_only(keywords, &["anyOf"])) {
        let each = any.iter().map(|schema| forms(schema, root, left));
        return Some(each.collect::<Option<Vec<_>>>()?.concat());
    }
    let types = match &schema["type"] {
        Value::Null => None,
        Value::Array(types) if types.len() > MAX_TYPES => return None,
        Value::Array(types) => Some(&types[..]),
        one => Some(std::slice::from_ref(one)),
    };
    let constant = keywords.get("const").map(std::slice::from_ref);
    match (schema["enum"].as_array().map(Vec::as_slice), constant) {
        (None, None) => {
            types?.iter().map(|name| left.keep(typed(schema, name.as_str()?, root)?)).collect()
        }
        (Some(values), None) | (None, Some(values)) => {
            let has_type = |value: &&Value| {
                let is_whole = value.is_i64() || value.is_u64();
                let fits = |name: &Value| name == kind(value) || (name == "integer" && is_whole);
                types.is_none_or(|types| types.iter().any(fits))
            };
            has_only(keywords, &["type", "enum", "const"]).then_some(())?;
            left.spend(values.len())?;
            values.iter().filter(has_type).map(|value| left.keep(fixed(value)?)).collect()
        }
        _ => None,
    }
}

fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Returns the form that allows exactly `value`.
fn fixed(value: &Value) -> Option<Form> {
    let text = value.as_str().map(str::to_owned).or_else(|| json::normalize(&value.to_string()))?;
    Some(Form { kind: kind(value), value: if text.is_empty() { text } else { literal(&text) } })
}

/// Returns the form for those values of `schema` that have the type `name`.
fn typed(schema: &Value, name: &str, root: &Schema) -> Option<Form> {
    let kind = match name {
        "string" => {
            return has_only(schema.as_object()?, &["type"])
                .then(|| Form { kind: "string", value: "TEXT?".into() });
        }
        "integer" => "number",
        _ => ["null", "boolean", "number", "array", "object"].into_iter().find(|k| *k == name)?,
    };
    let (mut json, text) = (schema.clone(), schema.to_string());
    json["type"] = name.into();
    // This schema becomes the root that each `$ref` is resolved against. So the definitions are
    // copied into it, and a reference to anything else cannot be kept.
    let mut references = text.matches("\"$ref\":").count();
    for key in DEFINITIONS.into_iter().filter(|_| text.contains("\"$ref\":")) {
        if let Some(definitions) = root.json.get(key) {
            let local = format!("\"$ref\":\"#/{key}/");
            let inner = definitions.to_string();
            references += inner.matches("\"$ref\":").count();
            references = references.checked_sub((inner + &text).matches(&local).count())?;
            schema.get(key).is_none().then(|| json[key] = definitions.clone())?;
        }
    }
    (references == 0)
        .then(|| Form { kind, value: json_matching(&Schema { json, is_strict: root.is_strict }) })
}
