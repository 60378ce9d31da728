//! Rewrites a schema as clients send it into the plain form that grammars are built from.
//!
//! That form has no annotations, and its patterns are in the lexer's syntax. Each `$ref` points into
//! one flat `$defs`, which holds only what is used.

use std::cell::OnceCell;
use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{TYPES, has_type, pattern};
use crate::chat::request::MAX_SCHEMA_BYTES;

/// The keywords that never constrain a value.
const ANNOTATIONS: [&str; 15] = [
    "$anchor",
    "$comment",
    "$defs",
    "$id",
    "contentEncoding",
    "contentMediaType",
    "default",
    "definitions",
    "deprecated",
    "description",
    "examples",
    "id",
    "readOnly",
    "title",
    "writeOnly",
];
const COUNTS: [[&str; 2]; 3] =
    [["minLength", "maxLength"], ["minItems", "maxItems"], ["minProperties", "maxProperties"]];
/// No reply is long enough to reach this count.
const ENDLESS_COUNT: f64 = 1e8;
/// The lexer needs memory for each character that it counts, so a longer limit could exhaust it.
const MAX_COUNTED_LENGTH: u64 = 2048;
/// From here on a float cannot hold every integer. A bound this large only describes a machine's type.
const HUGE: f64 = 9_007_199_254_740_991.0;
/// The largest bound that llguidance can enforce, which is the last float below 2^63.
const LARGEST_BOUND: i64 = 9_223_372_036_854_774_784;

/// The most schemas inside one that is not strict. The search for a grammar that compiles holds several
/// levels of it at once, so this bounds its memory.
const MAX_LOOSE_SUBSCHEMAS: usize = 2048;

/// What a rewritten schema keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Keep {
    /// What cannot be enforced stays as it is, so that the grammar is refused for it.
    Everything,
    /// What cannot be enforced, or is malformed, is left out.
    Enforceable,
    /// Patterns, formats and bounds are left out too.
    Structure,
}

/// Rewrites `part`, which lies in `root`. Returns `None` if the result is too large.
pub(super) fn rewrite(part: &Value, root: &Value, keep: Keep) -> Option<Value> {
    let mut rewriter = Rewriter {
        keep,
        root,
        named: OnceCell::new(),
        targets: Vec::new(),
        numbers: HashMap::new(),
        subschemas: 0,
    };
    let mut schema = rewriter.schema(part, root);
    // Definitions may lie inside one another, so their copies can outgrow the schema.
    let mut room = (2 * MAX_SCHEMA_BYTES).checked_sub(schema.to_string().len())?;
    let mut definitions = Map::new();
    while let Some(&(target, scope)) = rewriter.targets.get(definitions.len()) {
        let definition = rewriter.schema(target, scope);
        room = room.checked_sub(definition.to_string().len())?;
        definitions.insert(rewriter.name(definitions.len()), definition);
    }
    if rewriter.has_too_many() {
        return None;
    }
    if std::ptr::eq(part, root) {
        inline_reference(&mut schema, &definitions);
    }
    if !definitions.is_empty() {
        schema["$defs"] = definitions.into();
    }
    Some(schema)
}

/// Replaces a root that only names an object's definition by that definition.
fn inline_reference(root: &mut Value, definitions: &Map<String, Value>) {
    let is_bare = root.as_object().is_some_and(|keywords| {
        keywords.keys().all(|key| key == "$ref" || key == "$schema" || key == "type")
    });
    let name = root["$ref"].as_str().and_then(|target| target.strip_prefix("#/$defs/"));
    let may_be_object = |schema: &Value| schema["type"].is_null() || schema["type"] == "object";
    if let Some(target) = name.and_then(|name| definitions.get(name))
        && (is_bare && target["properties"].is_object())
        && (may_be_object(root) && may_be_object(target))
    {
        let kind = root.get("type").cloned();
        *root = target.clone();
        if let Some(kind) = kind {
            root["type"] = kind;
        }
    }
}

/// A schema, and the one around it against which its references are resolved.
type Scoped<'a> = (&'a Value, &'a Value);

struct Rewriter<'a> {
    keep: Keep,
    root: &'a Value,
    /// The schemas that have an `$id` or an anchor, by that name.
    named: OnceCell<HashMap<String, Scoped<'a>>>,
    /// The targets of references, in the order in which they were met.
    targets: Vec<Scoped<'a>>,
    /// The place of each target in that list.
    numbers: HashMap<*const Value, usize>,
    /// How many schemas have been met.
    subschemas: usize,
}

impl<'a> Rewriter<'a> {
    fn is_strict(&self) -> bool {
        self.keep == Keep::Everything
    }

    fn has_too_many(&self) -> bool {
        !self.is_strict() && self.subschemas > MAX_LOOSE_SUBSCHEMAS
    }

    /// The name of a definition. Those of two levels of one schema differ, so they can be mixed.
    fn name(&self, number: usize) -> String {
        format!("{}{number}", if self.keep == Keep::Structure { 's' } else { 'd' })
    }

    fn schema(&mut self, schema: &'a Value, outer: &'a Value) -> Value {
        self.subschemas += 1;
        if self.has_too_many() {
            return true.into();
        }
        let Some(given) = schema.as_object() else {
            return if schema.is_boolean() || self.is_strict() {
                schema.clone()
            } else {
                json!({})
            };
        };
        let scope = if resource_name(schema).is_some() { schema } else { outer };
        let mut out = Map::new();
        for (key, value) in given.iter().filter(|(key, value)| !says_nothing(key, value)) {
            let kept = self.keyword(key, value, scope);
            if let Some(kept) = kept.or_else(|| self.is_strict().then(|| value.clone())) {
                out.insert(key.clone(), kept);
            }
        }
        if self.keep != Keep::Structure {
            names_as_pattern(&schema["propertyNames"], &mut out);
        }
        if !self.is_strict() {
            reconcile(schema, &mut out);
        }
        let is_root = std::ptr::eq(schema, self.root);
        if self.keep == Keep::Structure && !is_root && out.contains_key("$ref") {
            // A recursive reference cannot be combined with other keywords.
            out.retain(|key, _| key == "$ref");
        }
        out.into()
    }

    /// Returns the rewritten value of a keyword, or `None` if it is malformed or is not to be enforced.
    fn keyword(&mut self, key: &str, value: &'a Value, scope: &'a Value) -> Option<Value> {
        match (key, value) {
            ("type", _) => types(value),
            ("$ref", Value::String(reference)) => self.reference(reference, scope),
            ("properties", Value::Object(all)) => {
                Some(all.iter().map(|(name, part)| (name, self.schema(part, scope))).collect())
            }
            ("items" | "prefixItems" | "allOf" | "anyOf" | "oneOf", Value::Array(all)) => {
                let parts = all.iter().map(|part| self.schema(part, scope));
                (!all.is_empty()).then(|| parts.collect())
            }
            ("items" | "additionalItems" | "additionalProperties", _) => {
                Some(self.schema(value, scope))
            }
            ("required", Value::Array(names)) => {
                Some(names.iter().filter(|name| name.is_string()).cloned().collect())
            }
            ("const", _) => (!is_huge(value)).then(|| value.clone()),
            ("enum", Value::Array(all)) => {
                (!all.is_empty() && !all.iter().any(is_huge)).then(|| value.clone())
            }
            _ if self.keep == Keep::Structure => None,
            ("pattern", Value::String(source)) => {
                let translated = pattern::translate(source)?;
                (translated.is_exact || !self.is_strict()).then(|| translated.source.into())
            }
            ("patternProperties", Value::Object(all)) => {
                let entry = |(names, part): (&String, &'a Value)| {
                    let names = pattern::translate(names).filter(|names| names.is_exact)?;
                    Some((names.source, self.schema(part, scope)))
                };
                all.iter().map(entry).collect()
            }
            ("format", Value::String(_))
            | ("exclusiveMinimum" | "exclusiveMaximum", Value::Bool(_)) => Some(value.clone()),
            ("multipleOf", _) => value.as_f64().filter(|step| *step > 0.0).map(|_| value.clone()),
            ("minimum" | "exclusiveMinimum", _) => self.bound(value, -1),
            ("maximum" | "exclusiveMaximum", _) => self.bound(value, 1),
            _ if COUNTS.as_flattened().contains(&key) => {
                let count = value.as_f64().filter(|n| *n >= 0.0 && n.fract() == 0.0)? as u64;
                (key != "maxLength" || count <= MAX_COUNTED_LENGTH).then(|| count.into())
            }
            _ => None,
        }
    }

    /// Rewrites a bound on a number. `outward` is the sign of the direction in which it forbids values.
    fn bound(&self, value: &Value, outward: i64) -> Option<Value> {
        if self.is_strict() && value.as_f64()? * outward as f64 > LARGEST_BOUND as f64 {
            return Some((LARGEST_BOUND * outward).into());
        }
        (value.is_number() && !is_huge(value)).then(|| value.clone())
    }

    fn reference(&mut self, reference: &str, scope: &'a Value) -> Option<Value> {
        let target = self.resolve(reference, scope)?;
        let number = *self.numbers.entry(std::ptr::from_ref(target.0)).or_insert_with(|| {
            self.targets.push(target);
            self.targets.len() - 1
        });
        Some(format!("#/$defs/{}", self.name(number)).into())
    }

    fn resolve(&self, reference: &str, scope: &'a Value) -> Option<Scoped<'a>> {
        let named = |name: &str| {
            let index = || {
                let mut all = HashMap::new();
                index_names(self.root, self.root, &mut all);
                all
            };
            self.named.get_or_init(index).get(name).copied()
        };
        let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let scope = if address.is_empty() { scope } else { named(last_segment(address))?.0 };
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return named(&format!("#{fragment}"));
        }
        // Many clients leave a pointer unescaped, and some ignore the `$id` around it.
        let pointers = [percent_decoded(fragment), fragment.into()];
        [scope, self.root].into_iter().find_map(|scope| {
            pointers.iter().find_map(|pointer| Some((scope.pointer(pointer)?, scope)))
        })
    }
}

/// Whether every value that a reply can hold meets this keyword.
fn says_nothing(key: &str, value: &Value) -> bool {
    match key {
        "const" => false,
        "uniqueItems" if *value == false => true,
        "propertyNames" if *value == json!({"type": "string"}) => true,
        "maxLength" | "maxItems" | "maxProperties" if value.as_f64() > Some(ENDLESS_COUNT) => true,
        _ => value.is_null() || ANNOTATIONS.contains(&key),
    }
}

fn is_huge(value: &Value) -> bool {
    value.as_f64().is_some_and(|number| number.abs() >= HUGE)
}

/// Rewrites `type`, in which clients also use capitals and Python's names.
fn types(value: &Value) -> Option<Value> {
    let mut kinds = Vec::new();
    for name in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
        let kind = match &*name.as_str()?.to_ascii_lowercase() {
            "integer" | "int" => "integer",
            "float" => "number",
            "str" => "string",
            "bool" => "boolean",
            "list" => "array",
            "dict" => "object",
            name => TYPES.into_iter().find(|kind| *kind == name)?,
        };
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    match kinds[..] {
        [] => None,
        [kind] => Some(kind.into()),
        _ => Some(kinds.into()),
    }
}

/// Expresses the `propertyNames` of a map by `patternProperties`, if they are a list or a pattern.
fn names_as_pattern(names: &Value, out: &mut Map<String, Value>) {
    let source = || {
        let mut keywords = names.as_object()?.iter().filter(|(key, value)| {
            !says_nothing(key, value) && (*key != "type" || **value != "string")
        });
        let (key, value) = keywords.next().filter(|_| keywords.next().is_none())?;
        let listed = match key.as_str() {
            "pattern" => {
                return Some(pattern::translate(value.as_str()?).filter(|p| p.is_exact)?.source);
            }
            "const" => std::slice::from_ref(value),
            "enum" => value.as_array().filter(|all| !all.is_empty())?.as_slice(),
            _ => return None,
        };
        let each = listed.iter().map(|name| name.as_str().map(regex_syntax::escape));
        Some(format!("^(?:{})$", each.collect::<Option<Vec<_>>>()?.join("|")))
    };
    if !out.contains_key("properties")
        && !out.contains_key("patternProperties")
        && let Some(source) = source()
    {
        let values = out.insert("additionalProperties".into(), false.into()).unwrap_or(json!({}));
        out.insert("patternProperties".into(), json!({source: values}));
        out.shift_remove("propertyNames");
    }
}

/// Mends what the keywords of a schema that is not strict say together. `out` has those of `given`
/// that are kept.
fn reconcile(given: &Value, out: &mut Map<String, Value>) {
    // The keywords that are left out may have allowed more properties.
    if !given["patternProperties"].is_null() && !out.contains_key("patternProperties") {
        out.insert("additionalProperties".into(), true.into());
    } else if ["if", "dependencies", "dependentSchemas"].iter().any(|key| !given[key].is_null()) {
        out.entry("additionalProperties").or_insert(true.into());
    }
    if !out.contains_key("anyOf")
        && let Some(options) = out.shift_remove("oneOf")
    {
        out.insert("anyOf".into(), options);
    }
    let as_list = |value: &Value| value.as_array().cloned().unwrap_or_else(|| vec![value.clone()]);
    // A contradiction would keep the model from ever giving an optional value.
    if let (Some(kinds), Some(values)) = (out.get("type").map(as_list), out.get("enum")) {
        let fits = |value: &Value| {
            kinds.iter().filter_map(Value::as_str).any(|kind| has_type(&value.to_string(), kind))
        };
        if !values.as_array().into_iter().flatten().any(fits) {
            out.shift_remove("enum");
        }
    }
    for [least, most] in COUNTS.into_iter().chain([["minimum", "maximum"]]) {
        let get = |key| out.get(key).and_then(Value::as_f64);
        if get(least).zip(get(most)).is_some_and(|(least, most)| least > most) {
            out.retain(|key, _| key != least && key != most);
        }
    }
    // This is OpenAPI's way to allow null.
    if given["nullable"] == true {
        for (key, null) in [("type", json!("null")), ("enum", Value::Null)] {
            if let Some(mut all) = out.get(key).map(as_list).filter(|all| !all.contains(&null)) {
                all.push(null);
                out.insert(key.into(), all.into());
            }
        }
    }
}

/// The name by which references reach a schema that has an address of its own.
fn resource_name(schema: &Value) -> Option<&str> {
    let id = schema["$id"].as_str().filter(|id| !id.is_empty() && !id.starts_with('#'))?;
    Some(last_segment(id.trim_end_matches('#')))
}

/// Relative and absolute addresses of one schema end alike.
fn last_segment(address: &str) -> &str {
    address.rsplit('/').next().unwrap_or(address)
}

/// Adds the schemas in `value` that have an address or an anchor to `all`.
fn index_names<'a>(value: &'a Value, outer: &'a Value, all: &mut HashMap<String, Scoped<'a>>) {
    let scope = if resource_name(value).is_some() { value } else { outer };
    let anchor = value["$anchor"].as_str().or_else(|| value["$id"].as_str()?.strip_prefix('#'));
    let names = [resource_name(value).map(str::to_owned), anchor.map(|name| format!("#{name}"))];
    for name in names.into_iter().flatten() {
        all.entry(name).or_insert((value, scope));
    }
    match value {
        Value::Array(items) => items.iter().for_each(|item| index_names(item, scope, all)),
        Value::Object(members) => members.values().for_each(|part| index_names(part, scope, all)),
        _ => {}
    }
}

fn percent_decoded(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        match piece.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([byte].into_iter().chain(piece[2..].bytes())),
            None => bytes.extend([b'%'].into_iter().chain(piece.bytes())),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
