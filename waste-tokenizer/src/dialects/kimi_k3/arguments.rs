//! Translates a tool's schema into Kimi K3's typed `argument` elements.
//!
//! If a schema does not fit them, the call is written as one `json` element. The model seldom writes
//! that by itself, so a tool that is not strict keeps to `argument` elements wherever it can.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::chat::request::Schema;
use crate::dialects::grammar::{ANY_TEXT, MAX_GRAMMAR_BYTES, json_matching, literal};
use crate::dialects::schema::{TYPES, detached, expects_other_properties, strings};
use crate::json;

/// The keywords that apply other schemas to a value.
const COMBINERS: [&str; 4] = ["$ref", "anyOf", "oneOf", "allOf"];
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
    /// Whether `value` is the expression of a terminal, instead of that of a rule.
    pub is_terminal: bool,
}

/// Returns the arguments of a tool, or `None` if `argument` elements cannot express its schema.
pub(super) fn typed_arguments(root: &Schema) -> Option<Vec<Argument<'_>>> {
    let keywords = root.json.as_object()?;
    let known = ["type", "properties", "required", "additionalProperties", "$defs"];
    let (properties, none) = (root.json["properties"].as_object()?, Vec::new());
    let required = keywords.get("required").map_or(Some(&none), Value::as_array)?;
    let is_listed = |key: &Value| key.as_str().is_some_and(|key| properties.contains_key(key));
    let is_map = properties.is_empty() && expects_other_properties(&root.json);
    if !has_only(keywords, &known) || !required.iter().all(is_listed) || is_map {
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
    keywords.keys().all(|key| known.contains(&key.as_str()) || key == "$schema")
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
            let any = TYPES.map(Value::from);
            let types = types.or((!root.is_strict && keywords.is_empty()).then_some(&any[..]))?;
            types.iter().map(|name| left.keep(typed(schema, name.as_str()?, root)?)).collect()
        }
        (Some(values), None) | (None, Some(values)) => {
            let has_type = |value: &&Value| {
                let is_whole = value.is_i64() || value.is_u64();
                let fits = |name: &Value| name == kind(value) || (name == "integer" && is_whole);
                types.is_none_or(|types| types.iter().any(fits))
            };
            (!root.is_strict || has_only(keywords, &["type", "enum", "const"])).then_some(())?;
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
    let text = if text.is_empty() { text } else { literal(&text) };
    Some(Form { kind: kind(value), value: text, is_terminal: false })
}

/// Returns the form for those values of `schema` that have the type `name`.
fn typed(schema: &Value, name: &str, root: &Schema) -> Option<Form> {
    let kind = match name {
        "string" => return string(schema, root.is_strict),
        "integer" => "number",
        _ => TYPES.into_iter().find(|kind| *kind == name)?,
    };
    let mut json = schema.clone();
    json["type"] = json!(name);
    Some(Form { kind, value: json_matching(&detached(&json, root).ok()?), is_terminal: false })
}

/// Returns the form for the strings of `schema`, which are written without quotes.
fn string(schema: &Value, is_strict: bool) -> Option<Form> {
    let keywords = schema.as_object()?;
    let is_combined = COMBINERS.iter().any(|keyword| keywords.contains_key(*keyword));
    if is_combined || (is_strict && !has_only(keywords, &["type"])) {
        return None;
    }
    let limits = [vec![ANY_TEXT.into()], strings::limits(schema).0].concat();
    Some(Form { kind: "string", value: limits.join(" & "), is_terminal: true })
}
