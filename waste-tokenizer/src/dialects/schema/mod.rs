//! JSON schemas, in the forms that grammars are built from.
//!
//! [`rewrite`] puts what a client has sent into one plain form, with [`pattern`] for its regular
//! expressions. [`forms`] and [`strings`] serve the dialects that write each argument as an element.

mod forms;
mod pattern;
mod rewrite;
pub(super) mod strings;

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

pub(super) use self::forms::{Form, Forms, TYPES, has_type};
use self::rewrite::{Keep, rewrite};
use crate::Result;
use crate::chat::request::{MAX_SCHEMA_BYTES, Schema, invalid_field};

/// How much of a schema that is not strict is enforced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Level {
    /// Every keyword that a grammar can express.
    Full,
    /// Types, properties, items and listed values, but no patterns, formats or bounds.
    Structure,
    /// The types of the outermost properties, and which of them are required.
    Outline,
    /// The type of the whole value.
    Type,
}

impl Level {
    /// All levels, from the tightest.
    pub const ALL: [Self; 4] = [Self::Full, Self::Structure, Self::Outline, Self::Type];
}

/// Returns the plain form of a strict schema, which allows no value that `schema` forbids.
pub(super) fn exact(schema: &Value) -> Result<Value> {
    within_limit(rewrite(schema, schema, Keep::Everything))
}

/// Returns as much of `schema` as `level` enforces, or `None` if that is too large.
pub(super) fn loosened(schema: &Value, level: Level) -> Option<Value> {
    let structure = || rewrite(schema, schema, Keep::Structure);
    match level {
        Level::Full => rewrite(schema, schema, Keep::Enforceable),
        Level::Structure => structure(),
        Level::Outline => structure().map(|structure| outline(&structure)),
        Level::Type if schema["type"] == "object" => Some(json!({"type": "object"})),
        Level::Type => Some(structure().map_or(json!({}), |root| types_only(&root, &root))),
    }
}

/// Returns a part of `root` as a schema of its own, with the definitions that it refers to.
pub(super) fn detached(part: &Value, root: &Schema) -> Result<Schema> {
    let json = within_limit(rewrite(part, &root.json, Keep::Everything))?;
    Ok(Schema { json: if json == true { json!({}) } else { json }, is_strict: root.is_strict })
}

/// Returns `loose` with the property `key` as `tight` has it. Both are levels of one schema.
pub(super) fn with_property(loose: &Value, key: &str, tight: &Value) -> Option<Value> {
    let property = tight["properties"].get(key).filter(|&p| *p != loose["properties"][key])?;
    let mut mixed = loose.clone();
    mixed["properties"][key] = property.clone();
    for (name, definition) in tight["$defs"].as_object().into_iter().flatten() {
        mixed["$defs"][name] = definition.clone();
    }
    Some(mixed)
}

/// Whether an object's schema says that it may have properties which it does not list, or has
/// conditions that may name some.
pub(super) fn expects_other_properties(object: &Value) -> bool {
    let conditions = ["anyOf", "oneOf", "allOf", "patternProperties"];
    match object.get("additionalProperties") {
        Some(other) => *other != false,
        None => conditions.iter().any(|keyword| object.get(keyword).is_some()),
    }
}

fn within_limit(rewritten: Option<Value>) -> Result<Value> {
    let limit = MAX_SCHEMA_BYTES >> 10;
    let reason = || format!("with its references, the schema is over the limit of {limit} KiB");
    rewritten.map_or_else(|| invalid_field("tools", reason()), Ok)
}

fn outline(root: &Value) -> Value {
    let Some(properties) = root["properties"].as_object().filter(|_| root["type"] == "object")
    else {
        return match root["type"].as_str() {
            Some(kind) => json!({"type": kind}),
            None => types_only(root, root),
        };
    };
    let each = properties.iter().map(|(key, schema)| (key.clone(), types_only(schema, root)));
    let properties: Map<_, _> = each.collect();
    let can_be_given = |key: &&Value| {
        key.as_str().and_then(|key| properties.get(key)).is_some_and(|schema| *schema != false)
    };
    let required: Vec<_> = root["required"].as_array().into_iter().flatten().collect();
    let kept: Vec<_> = required.iter().copied().filter(can_be_given).collect();
    let other = &root["additionalProperties"];
    let mut outline = json!({"type": "object", "properties": properties, "required": kept});
    if other.is_object() {
        outline["additionalProperties"] = types_only(other, root);
    } else if expects_other_properties(root) || kept.len() < required.len() {
        outline["additionalProperties"] = true.into();
    } else if *other == false {
        outline["additionalProperties"] = false.into();
    }
    outline
}

/// Returns the schema of all values that have one of the types which `schema` allows.
fn types_only(schema: &Value, root: &Value) -> Value {
    let kinds: BTreeSet<_> = Forms::new(schema, root).all.iter().map(|form| form.kind).collect();
    match Vec::from_iter(kinds.iter().copied())[..] {
        [] if !std::ptr::eq(schema, root) => false.into(),
        [kind] => json!({"type": kind}),
        _ if kinds.is_empty() || TYPES.iter().all(|kind| kinds.contains(kind)) => json!({}),
        _ => json!({"type": kinds}),
    }
}
