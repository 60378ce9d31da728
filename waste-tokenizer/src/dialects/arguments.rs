//! The grammar of a call's arguments, as far as all dialects share it.
//!
//! If arguments had to follow the order of their schema, a model that wrote a later one first could
//! never give an optional one before it. So those of a tool that is not strict come in any order.

use serde_json::{Value, json};

use super::grammar::{GrammarBuilder, json_matching, literal};
use super::schema::detached;
use crate::Result;
use crate::chat::request::Schema;

/// A rule's parameter has this many bits, of which each records that one argument has been written.
const MAX_UNORDERED: usize = 64;
/// The name of a property that its schema does not list.
const JSON_KEY: &str = r#"/[^"\\\x00-\x1f]+/"#;

/// One argument that a schema lists.
pub(super) struct Element {
    /// The expression for its key and its value.
    pub expression: String,
    pub is_required: bool,
}

/// Returns the expression for arguments that have nothing between them. `other` is the expression for
/// one that is not listed, if there may be such.
pub(super) fn elements(
    grammar: &mut GrammarBuilder,
    schema: &Schema,
    listed: Vec<Element>,
    other: Option<String>,
) -> Result<String> {
    if is_unordered(schema, listed.iter().map(|element| element.is_required)) {
        return any_order(grammar, listed, other, "");
    }
    let listed = listed.into_iter().map(|Element { expression, is_required }| {
        let rule = grammar.add(&expression)?;
        Ok(if is_required { rule } else { rule + "?" })
    });
    let all = listed.chain(other.map(|other| Ok(format!("({other})*"))));
    Ok(all.collect::<Result<Vec<_>>>()?.join(" "))
}

/// Returns the expression for arguments that are one JSON object.
pub(super) fn json_object(grammar: &mut GrammarBuilder, schema: &Schema) -> Result<String> {
    let Some(Members { listed, other }) = Members::of(schema) else {
        return grammar.add(&json_matching(schema));
    };
    let mut elements = Vec::new();
    for (key, value, is_required) in listed {
        let key = literal(&format!("{}: ", Value::from(key)));
        let expression = format!("{key} {}", grammar.add(&value)?);
        elements.push(Element { expression, is_required });
    }
    let other = other.map(|value| -> Result<_> {
        let key = grammar.other_key(["\"", "\": "], JSON_KEY, &schema.json)?;
        Ok(format!("{key} {}", grammar.add(&value)?))
    });
    let other = other.transpose()?;
    let members = any_order(grammar, elements, other, &literal(", "))?;
    grammar.add(&format!(r#""{{" {members} "}}""#))
}

/// The members of a JSON object that come in any order, with the expressions for their values.
struct Members<'a> {
    /// Each key, its value, and whether it is required.
    listed: Vec<(&'a str, String, bool)>,
    other: Option<String>,
}

impl<'a> Members<'a> {
    /// Returns `None` if the object has to be matched as a whole, and so in the order of its schema.
    fn of(schema: &'a Schema) -> Option<Self> {
        let plain = ["type", "properties", "required", "additionalProperties", "$defs"];
        let (keywords, any) = (schema.json.as_object()?, json!({}));
        let properties = schema.json["properties"].as_object()?;
        let required = schema.json["required"].as_array().map_or(&[][..], Vec::as_slice);
        let is_required = |key: &str| required.iter().any(|name| name == key);
        let possible = properties.iter().filter(|(_, value)| **value != false);
        let is_possible = |key: &Value| {
            key.as_str().and_then(|key| properties.get(key)).is_some_and(|value| *value != false)
        };
        if !keywords.keys().all(|key| plain.contains(&key.as_str()))
            || !is_unordered(schema, possible.clone().map(|(key, _)| is_required(key)))
            || !required.iter().all(is_possible)
        {
            return None;
        }
        // Each value gets a copy of the definitions that it uses, which must not multiply the cost.
        let mut room = 2 * schema.json.to_string().len() + 256 * (properties.len() + 1);
        let mut matching = |value: &Value| {
            let expression = json_matching(&detached(value, schema).ok()?);
            room = room.checked_sub(expression.len())?;
            Some(expression)
        };
        let member =
            |(key, value): (&'a String, _)| Some((&**key, matching(value)?, is_required(key)));
        let listed = possible.map(member).collect::<Option<_>>()?;
        let other = match keywords.get("additionalProperties").unwrap_or(&any) {
            Value::Bool(false) => None,
            other => Some(matching(other)?),
        };
        Some(Self { listed, other })
    }
}

/// Whether arguments come in any order, given for each whether it is required. If all are, an order
/// loses none of them, and lets the grammar supply their keys.
fn is_unordered(schema: &Schema, required: impl Iterator<Item = bool>) -> bool {
    let required: Vec<_> = required.take(MAX_UNORDERED + 1).collect();
    !schema.is_strict && (2..=MAX_UNORDERED).contains(&required.len()) && required.contains(&false)
}

/// Returns the expression for `listed` in any order and each at most once, joined by `separator`.
fn any_order(
    grammar: &mut GrammarBuilder,
    mut listed: Vec<Element>,
    other: Option<String>,
    separator: &str,
) -> Result<String> {
    // The required ones get the lowest bits, so that one range covers them.
    listed.sort_by_key(|element| !element.is_required);
    let required = listed.iter().filter(|element| element.is_required).count();
    let [next, rest] = ["n", "m"].map(|prefix| grammar.new_name(prefix));
    let choices = listed.iter().enumerate().map(|(bit, Element { expression, .. })| {
        format!("{expression} {rest}::set_bit({bit}) %if bit_clear({bit})")
    });
    let may_end = match required {
        0 => String::new(),
        _ => format!("%if is_ones([0:{required}])"),
    };
    // Until the required ones have come, a key that is not listed is more likely a misspelling.
    let unlisted = other.iter().map(|other| format!("{other} {rest}::_ {may_end}"));
    let choices: Vec<_> = choices.chain(unlisted).collect();
    let may_go_on = match other {
        Some(_) => String::new(),
        None => format!("%if not(is_ones([0:{}]))", listed.len()),
    };
    grammar.define(&format!("{next}::_ "), &choices.join(" | "));
    grammar.define(
        &format!("{rest}::_ "),
        &format!(r#""" {may_end} | {separator} {next}::_ {may_go_on}"#),
    );
    let all = grammar.add(&format!("{next}::0x0"))?;
    Ok(if required == 0 { all + "?" } else { all })
}
