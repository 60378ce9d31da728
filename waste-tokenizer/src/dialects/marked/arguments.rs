//! The grammar of arguments that each have an element, in which a string is raw text.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::values::PYTHON_WORDS;
use super::{Tags, ValueOpen};
use crate::Result;
use crate::chat::request::{Tool, invalid_field};
use crate::dialects::arguments::{Element, elements};
use crate::dialects::grammar::{ANY_TEXT, GrammarBuilder, json_matching, literal};
use crate::dialects::schema::{Form, Forms, detached, expects_other_properties, strings};
use crate::json;

/// The keywords of an object's schema that a list of elements cannot express.
const OBJECT_CONDITIONS: [&str; 15] = [
    "$ref",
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
/// A key that the schema does not list. It has no character that could start a marker.
const ANY_KEY: &str = r#"/[^<>"\n]+/"#;

/// Returns the expression for the arguments of `tool`.
pub(super) fn tagged_arguments(
    tags: &Tags,
    tool: &Tool,
    grammar: &mut GrammarBuilder,
) -> Result<String> {
    let mut builder = Builder { tags, tool, grammar };
    let object = &tool.parameters.json;
    builder.ignore(OBJECT_CONDITIONS.into_iter().find(|keyword| object.get(keyword).is_some()))?;
    builder.check_name(tool.name)?;

    let listed = object["properties"].as_object().into_iter().flatten();
    let other = &object["additionalProperties"];
    let required = object["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let unlisted = required.clone().filter(|key| object["properties"].get(key).is_none());
    let required: HashSet<_> = required.collect();
    let keys = listed.clone().map(|(key, schema)| (key.as_str(), schema));

    let (open, mut all) = (format!("{}{}", tags.gap, tags.key[0]), Vec::new());
    let is_strict = tool.parameters.is_strict;
    for (key, schema) in keys.chain(unlisted.map(|key| (key, other))) {
        match builder.check_name(key) {
            Err(_) if !is_strict => continue,
            checked => checked?,
        }
        let is_required = required.contains(key);
        match builder.value(schema)? {
            Some(value) => {
                let key = builder.grammar.around(&open, key, tags.key[1]);
                all.push(Element { expression: format!("{key} {value}"), is_required });
            }
            None if is_required => return refuse(format!("no value fits `{key}`")),
            None => {}
        }
    }
    let mut unlisted = None;
    if (listed.count() == 0 || (!is_strict && expects_other_properties(object)))
        && let Some(value) = builder.value(other)?
    {
        let key = grammar.other_key([&open, tags.key[1]], ANY_KEY, object)?;
        unlisted = Some(format!("{key} {value}"));
    }
    elements(grammar, &tool.parameters, all, unlisted)
}

fn refuse<T>(reason: String) -> Result<T> {
    invalid_field("tools", reason)
}

struct Builder<'a, 'g> {
    tags: &'a Tags,
    tool: &'a Tool<'a>,
    grammar: &'a mut GrammarBuilder<'g>,
}

impl Builder<'_, '_> {
    /// Passes over a keyword that cannot be enforced, unless the tool is strict.
    fn ignore(&self, keyword: Option<&str>) -> Result<()> {
        match keyword.filter(|_| self.tool.parameters.is_strict) {
            Some(keyword) => refuse(format!(
                "this use of `{keyword}` cannot be enforced in the model's syntax for calls"
            )),
            None => Ok(()),
        }
    }

    /// Refuses a name or a key that would end its tag early, since the syntax has no escapes.
    fn check_name(&self, name: &str) -> Result<()> {
        let ends = [self.tags.name[1], self.tags.key[0], self.tags.key[1]];
        if ends.iter().any(|end| !end.is_empty() && name.contains(end)) {
            return refuse(format!("the model's syntax for calls cannot spell `{name}`"));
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
            (json_open, self.json_values(schema, &forms, &close)?),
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
    fn json_values(&self, schema: &Value, forms: &Forms, close: &str) -> Result<Vec<String>> {
        let others = forms.all.iter().filter(|form| form.kind != "string");
        // Raw text covers the spellings of every type, and any of them fits.
        if others.clone().count() == 0 || (!self.is_typed() && is_unrestricted(schema)) {
            return Ok(Vec::new());
        }
        let part = |Form { kind, schema, fixed }: &Form| match fixed {
            Some(value) => json::normalize(&value.to_string()).map(|text| Ok(literal(&text))),
            None => {
                let mut typed = if schema.is_object() { (*schema).clone() } else { json!({}) };
                typed["type"] = (*kind).into();
                Some(self.embedded(&typed))
            }
        };
        let mut values: Vec<_> = match forms.has("string") {
            true => others.clone().filter_map(part).collect::<Result<_>>()?,
            false => vec![self.embedded(schema)?],
        };
        if matches!(self.tags.value_open, ValueOpen::LineFeed) && forms.ignored.is_none() {
            let allows =
                |kind| others.clone().any(|form| form.kind == kind && form.fixed.is_none());
            let words = PYTHON_WORDS.into_iter().filter(|&[_, kind, _]| allows(kind));
            values.extend(words.map(|[word, ..]| literal(word)));
        }
        Ok(vec![format!("({}) {}", values.join(" | "), self.grammar.markup(close))])
    }

    fn is_typed(&self) -> bool {
        matches!(self.tags.value_open, ValueOpen::Typed { .. })
    }

    /// Returns the expression for JSON that fits a part of the tool's schema.
    fn embedded(&self, schema: &Value) -> Result<String> {
        // A schema that is absent allows any value.
        let schema = if schema.is_null() { &Value::Bool(true) } else { schema };
        Ok(json_matching(&detached(schema, &self.tool.parameters)?))
    }
}

/// Whether any value fits a rewritten schema.
fn is_unrestricted(schema: &Value) -> bool {
    schema.as_object().is_none_or(|keywords| keywords.is_empty())
}
