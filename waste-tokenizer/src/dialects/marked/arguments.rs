//! The grammar of arguments that each have an element, in which a string is raw text.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::values::{Form, Forms, PYTHON_WORDS, object_schema};
use super::{Tags, ValueOpen, strings};
use crate::Result;
use crate::chat::request::{Schema, Tool, invalid_field};
use crate::dialects::grammar::{ANY_TEXT, GrammarBuilder, json_matching, literal};
use crate::json;

/// The keywords of an object's schema that a list of elements cannot express.
const OBJECT_CONDITIONS: [&str; 14] = [
    "anyOf",
    "oneOf",
    "allOf",
    "not",
    "if",
    "enum",
    "const",
    "minProperties",
    "maxProperties",
    "patternProperties",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
];
/// The keys of a tool whose schema lists none.
const ANY_KEY: &str = "/[A-Za-z0-9_.-]{1,64}/";

/// Returns the expression for the arguments of `tool`, in the order of its schema.
pub(super) fn tagged_arguments(
    tags: &Tags,
    tool: &Tool,
    grammar: &mut GrammarBuilder,
) -> Result<String> {
    let mut builder = Builder { tags, tool, grammar };
    let object = object_schema(&tool.parameters.json);
    builder.ignore(OBJECT_CONDITIONS.into_iter().find(|keyword| object.get(keyword).is_some()))?;
    builder.check_name(tool.name)?;

    let listed = object["properties"].as_object().into_iter().flatten();
    let other = &object["additionalProperties"];
    let required = object["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let unlisted = required.clone().filter(|key| object["properties"].get(key).is_none());
    let required: HashSet<_> = required.collect();
    let keys = listed.clone().map(|(key, schema)| (key.as_str(), schema));

    let (open, mut all) = (format!("{}{}", tags.gap, tags.key[0]), String::new());
    for (key, schema) in keys.chain(unlisted.map(|key| (key, other))) {
        builder.check_name(key)?;
        let is_required = required.contains(key);
        match builder.value(schema)? {
            Some(value) => {
                let key = builder.grammar.around(&open, key, tags.key[1]);
                let element = builder.grammar.add(&format!("{key} {value}"))?;
                all += &format!("{element}{} ", if is_required { "" } else { "?" });
            }
            None if is_required => return builder.refuse(format!("no value fits `{key}`")),
            None => {}
        }
    }
    if listed.count() == 0
        && let Some(value) = builder.value(other)?
    {
        let [open, close] = [&open, tags.key[1]].map(|marker| builder.grammar.markup(marker));
        all += &format!("({open} {ANY_KEY} {close} {value})*");
    }
    Ok(all)
}

struct Builder<'a, 'g> {
    tags: &'a Tags,
    tool: &'a Tool<'a>,
    grammar: &'a mut GrammarBuilder<'g>,
}

impl Builder<'_, '_> {
    fn refuse<T>(&self, reason: String) -> Result<T> {
        invalid_field("tools", format!("in the tool `{}`, {reason}", self.tool.name))
    }

    /// Passes over a keyword that cannot be enforced, unless the tool is strict.
    fn ignore(&self, keyword: Option<&str>) -> Result<()> {
        match keyword.filter(|_| self.tool.parameters.is_strict) {
            Some(keyword) => self.refuse(format!(
                "this use of `{keyword}` cannot be enforced in the model's syntax for calls"
            )),
            None => Ok(()),
        }
    }

    /// Refuses a name or a key that would end its tag early, since the syntax has no escapes.
    fn check_name(&self, name: &str) -> Result<()> {
        let ends = [self.tags.name[1], self.tags.key[0], self.tags.key[1]];
        if ends.iter().any(|end| !end.is_empty() && name.contains(end)) {
            return self.refuse(format!("the model's syntax for calls cannot spell `{name}`"));
        }
        Ok(())
    }

    /// Returns the expression for what follows a key, or `None` if no value fits `schema`.
    fn value(&mut self, schema: &Value) -> Result<Option<String>> {
        let forms = Forms::new(schema, &self.tool.parameters.json);
        let Tags { value_open, value_close, gap, .. } = *self.tags;
        let (string_open, json_open, padding) = match value_open {
            ValueOpen::Nothing => (String::new(), String::new(), ""),
            ValueOpen::LineFeed => ("\n".into(), "\n".into(), "\n"),
            ValueOpen::Marker(marker) => (format!("{gap}{marker}"), format!("{gap}{marker}"), ""),
            ValueOpen::Typed { string, json } => (string.into(), json.into(), ""),
        };
        let close = format!("{padding}{value_close}");
        let mut choices = Vec::new();
        for (open, values) in [
            (string_open, self.strings(&forms, &close)?),
            (json_open, self.json_values(schema, &forms, &close)),
        ] {
            if !values.is_empty() {
                choices.push(format!("{} ({})", self.grammar.markup(&open), values.join(" | ")));
            }
        }
        (!choices.is_empty()).then(|| self.grammar.add(&choices.join(" | "))).transpose()
    }

    /// Returns an expression for each form of string, followed by `close`.
    fn strings(&mut self, forms: &Forms, close: &str) -> Result<Vec<String>> {
        let mut all = Vec::new();
        for form in forms.all.iter().filter(|form| form.kind == "string") {
            self.ignore(forms.ignored)?;
            if let Some(text) = form.fixed.and_then(Value::as_str) {
                all.push(self.grammar.around("", text, close));
                continue;
            }
            let (mut limits, ignored) = strings::limits(form.schema);
            self.ignore(ignored)?;
            if !self.is_typed() && !is_unrestricted(form.schema) {
                let kinds = forms.all.iter().filter_map(|other| strings::read_as(other.kind));
                let kinds: std::collections::BTreeSet<_> = kinds.collect();
                limits.extend(kinds.into_iter().map(|pattern| format!("~/{pattern}/")));
            }
            limits.extend(self.grammar.lacking(self.tags.value_close));
            limits.insert(0, ANY_TEXT.into());
            all.push(self.grammar.text_until(&format!("({})", limits.join(" & ")), close)?);
        }
        Ok(all)
    }

    /// Returns expressions for the values that are not strings, each followed by `close`.
    fn json_values(&self, schema: &Value, forms: &Forms, close: &str) -> Vec<String> {
        let others = forms.all.iter().filter(|form| form.kind != "string");
        // Raw text covers the spellings of every type, and any of them fits.
        if others.clone().count() == 0 || (!self.is_typed() && is_unrestricted(schema)) {
            return Vec::new();
        }
        let part = |Form { kind, schema, fixed }: &Form| match fixed {
            Some(value) => json::normalize(&value.to_string()).map(|text| literal(&text)),
            None => {
                let mut typed = if schema.is_object() { (*schema).clone() } else { json!({}) };
                typed["type"] = (*kind).into();
                Some(self.embedded(&typed))
            }
        };
        let mut values: Vec<_> = match forms.has("string") {
            true => others.clone().filter_map(part).collect(),
            false => vec![self.embedded(schema)],
        };
        if matches!(self.tags.value_open, ValueOpen::LineFeed) && forms.ignored.is_none() {
            let allows =
                |kind| others.clone().any(|form| form.kind == kind && form.fixed.is_none());
            let words = PYTHON_WORDS.into_iter().filter(|&[_, kind, _]| allows(kind));
            values.extend(words.map(|[word, ..]| literal(word)));
        }
        vec![format!("({}) {}", values.join(" | "), self.grammar.markup(close))]
    }

    fn is_typed(&self) -> bool {
        matches!(self.tags.value_open, ValueOpen::Typed { .. })
    }

    /// Returns the expression for JSON that fits a part of the tool's schema.
    ///
    /// The part becomes the root that references are resolved against. So if it has any, the tool's
    /// schema becomes its one definition, and they are pointed there.
    fn embedded(&self, schema: &Value) -> String {
        let (mut json, root) = (schema.clone(), &self.tool.parameters);
        if redirect_references(&mut json) {
            let mut tool = root.json.clone();
            redirect_references(&mut tool);
            tool.as_object_mut().map(|keywords| keywords.shift_remove("$id"));
            json["$defs"] = json!({"tool": tool});
        }
        json_matching(&Schema { json, is_strict: root.is_strict })
    }
}

/// Whether a schema has nothing but annotations, so that any value fits it.
fn is_unrestricted(schema: &Value) -> bool {
    let is_annotation = |key: &String| ["description", "title", "default"].contains(&key.as_str());
    schema.as_object().is_none_or(|keywords| keywords.keys().all(is_annotation))
}

/// Points each local reference into the definition `tool`, and returns whether there was one.
fn redirect_references(schema: &mut Value) -> bool {
    let mut has_reference = false;
    if let Some(target) = schema["$ref"].as_str().and_then(|target| target.strip_prefix('#')) {
        schema["$ref"] = format!("#/$defs/tool{target}").into();
        has_reference = true;
    }
    let mut visit = |part| has_reference |= redirect_references(part);
    match schema {
        Value::Array(items) => items.iter_mut().for_each(&mut visit),
        Value::Object(members) => members.values_mut().for_each(&mut visit),
        _ => {}
    }
    has_reference
}
