//! A schema as Kimi K3's typed `argument` elements.
//!
//! They hold strings raw, where a JSON schema's string keywords cannot reach. A call whose schema
//! does not fit them is written as one `json` element, which the format has too.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::demand::Schema;
use super::{Rules, embed, literal};
use crate::{Result, json};

const ANNOTATIONS: [&str; 8] =
    ["description", "title", "default", "examples", "deprecated", "$comment", "$schema", "$id"];
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
/// The most references and choices that are followed for one argument.
const STEPS: usize = 64;
/// The most bytes of forms for one tool. Definitions are copied to each argument that uses them, so
/// their size multiplies.
const FORM_BYTES: usize = super::GRAMMAR_BYTES / 4;
/// The most names in a `type` that repeats none.
const TYPES: usize = 7;

/// The work that is left before a schema is written as a `json` element instead.
struct Allowance {
    steps: usize,
    bytes: usize,
}

impl Allowance {
    fn spend(&mut self, bytes: usize) -> Option<()> {
        self.bytes = self.bytes.checked_sub(bytes)?;
        Some(())
    }

    fn keep(&mut self, form: Form) -> Option<Form> {
        self.spend(form.1.len()).map(|()| form)
    }
}

/// A type attribute, and the grammar of the text that goes with it.
type Form = (&'static str, String);

impl Rules<'_> {
    pub(super) fn arguments(&mut self, schema: &Schema) -> Result<String> {
        let Some(properties) = properties(schema) else {
            let (open, close) = (self.open("json", &[("type", "object")])?, self.close("json")?);
            return Ok(format!("{open} {} {close}", embed(schema)));
        };
        let (mut all, close) = (String::new(), self.close("argument")?);
        for (key, is_required, forms) in properties {
            let mut choices = Vec::new();
            for (kind, value) in forms {
                let open = self.open("argument", &[("key", key), ("type", kind)])?;
                choices.push(self.add(&format!("{open} {value} {close}"))?);
            }
            all += &format!("({}){} ", choices.join(" | "), if is_required { "" } else { "?" });
        }
        Ok(all)
    }
}

/// Each key, whether it is required, and its forms.
fn properties(root: &Schema) -> Option<Vec<(&str, bool, Vec<Form>)>> {
    let keywords = root.json.as_object()?;
    let known = ["type", "properties", "required", "additionalProperties", "$defs", "definitions"];
    let (properties, none) = (root.json["properties"].as_object()?, Vec::new());
    let required = keywords.get("required").map_or(Some(&none), Value::as_array)?;
    let is_listed = |key: &Value| key.as_str().is_some_and(|key| properties.contains_key(key));
    if !has_only(keywords, &known) || !required.iter().all(is_listed) {
        return None;
    }
    let required: HashSet<_> = required.iter().filter_map(Value::as_str).collect();
    let (mut all, mut left) = (Vec::new(), Allowance { steps: STEPS, bytes: FORM_BYTES });
    for (key, schema) in properties {
        left.steps = STEPS;
        let forms = forms(schema, root, &mut left).filter(|forms| !forms.is_empty())?;
        all.push((key.as_str(), required.contains(key.as_str()), forms));
    }
    Some(all)
}

fn has_only(keywords: &Map<String, Value>, known: &[&str]) -> bool {
    keywords.keys().all(|key| known.contains(&key.as_str()) || ANNOTATIONS.contains(&key.as_str()))
}

fn forms(schema: &Value, root: &Schema, left: &mut Allowance) -> Option<Vec<Form>> {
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
        Value::Array(types) if types.len() > TYPES => return None,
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

fn fixed(value: &Value) -> Option<Form> {
    let text = value.as_str().map(str::to_owned).or_else(|| json::respell(&value.to_string()))?;
    Some((kind(value), if text.is_empty() { text } else { literal(&text) }))
}

/// The form of those values of `schema` that have the type `name`.
fn typed(schema: &Value, name: &str, root: &Schema) -> Option<Form> {
    let kind = match name {
        "string" => {
            return has_only(schema.as_object()?, &["type"]).then(|| ("string", "TEXT?".into()));
        }
        "integer" => "number",
        _ => ["null", "boolean", "number", "array", "object"].into_iter().find(|k| *k == name)?,
    };
    let (mut json, text) = (schema.clone(), schema.to_string());
    json["type"] = name.into();
    // A reference would now start from this schema, so only those to definitions can stay.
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
    (references == 0).then(|| (kind, embed(&Schema { json, is_strict: root.is_strict })))
}
