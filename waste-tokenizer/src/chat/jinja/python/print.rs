//! Values as Python's `str` and `json.dumps` write them.

use minijinja::value::{Rest, Tuple, ValueKind, ValueOrKwargs};
use minijinja::{Error, State, Value};

use super::{bind, given, integer, invalid, is_true};
use crate::json;
use crate::nesting::MAX_DEPTH;

const MAX_INDENT: i64 = 64;
/// The most memory for a value that is written.
const MAX_BYTES: usize = 64 << 20;

/// Takes the fuel for making `bytes` of text, at minijinja's own rate.
pub(super) fn charge(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(bytes as u64 / 64)
}

/// The `string` filter, which is Python's `str`.
pub(super) fn string(state: &State, value: &Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::String => Ok(value.clone()),
        ValueKind::Undefined => Ok("".into()),
        _ => {
            check_extent(value, MAX_DEPTH, &mut { MAX_BYTES })?;
            let mut out = String::new();
            repr(value, &mut out)?;
            charge(state, out.len()).map(|()| out.into())
        }
    }
}

fn repr(value: &Value, out: &mut String) -> Result<(), Error> {
    let (open, close) = match value.kind() {
        ValueKind::Map => ("{", "}"),
        _ if value.downcast_object_ref::<Tuple>().is_some() => {
            ("(", if value.len() == Some(1) { ",)" } else { ")" })
        }
        ValueKind::Seq | ValueKind::Iterable => ("[", "]"),
        _ => {
            out.push_str(&scalar_repr(value));
            return Ok(());
        }
    };
    out.push_str(open);
    for (index, item) in value.try_iter()?.enumerate() {
        out.push_str(if index > 0 { ", " } else { "" });
        repr(&item, out)?;
        if value.kind() == ValueKind::Map {
            out.push_str(": ");
            repr(&value.get_item(&item)?, out)?;
        }
    }
    out.push_str(close);
    Ok(())
}

fn scalar_repr(value: &Value) -> String {
    match (value.as_str(), f64::try_from(value.clone())) {
        (Some(text), _) => quoted(text),
        (_, Ok(number)) if value.is_number() && !value.is_integer() => {
            json::float(number).to_ascii_lowercase()
        }
        _ if value.is_undefined() => "Undefined".into(),
        _ => value.to_string(),
    }
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for character in text.chars() {
        match u32::from(character) {
            _ if character == quote || character == '\\' => out.extend(['\\', character]),
            0x9 | 0xa | 0xd => out.extend(character.escape_default()),
            _ if is_printable(character) => out.push(character),
            code @ ..0x100 => out += &format!("\\x{code:02x}"),
            code => out += &format!("\\u{code:04x}"),
        }
    }
    out.push(quote);
    out
}

/// Whether Python's `repr` leaves a character unescaped. Rarer invisible characters than these, and
/// unassigned ones, are taken to be printable.
fn is_printable(character: char) -> bool {
    let is_invisible = matches!(
        u32::from(character),
        0xad | 0x200b..=0x200f | 0x202a..=0x202e | 0x2060..=0x206f | 0xe000..=0xf8ff | 0xfeff
    );
    character == ' ' || !(is_invisible || character.is_control() || character.is_whitespace())
}

/// The `tojson` filter of `transformers`. Jinja's own escapes `<` and `'`, and sorts keys.
pub(super) fn tojson(value: &Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [ascii, indent, separators, sort_keys] =
        bind(&args.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = match given(&indent).and_then(Value::as_str) {
        Some(text) => Some(text.to_owned()),
        None => integer(&indent)?.map(|width| " ".repeat(width.clamp(0, MAX_INDENT + 1) as usize)),
    };
    if indent.as_ref().is_some_and(|indent| indent.len() as i64 > MAX_INDENT) {
        return Err(invalid(format!("tojson indents by at most {MAX_INDENT}")));
    }
    let [comma, colon] = match given(&separators) {
        Some(pair) => {
            let pair: Vec<_> = pair.try_iter()?.take(3).map(|text| text.to_string()).collect();
            pair.try_into().map_err(|_| invalid("tojson takes two separators"))?
        }
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    check_extent(value, MAX_DEPTH, &mut { MAX_BYTES })?;
    let mut value = serde_json::to_value(value).map_err(invalid)?;
    if is_true(&sort_keys) {
        value.sort_all_objects();
    }
    Ok(json::write(&value, json::Style { indent, comma, colon, ascii: is_true(&ascii) }))
}

/// Refuses a value that is too deep or too large to write. The limit on instructions does not
/// cover our own filters, and a template can build a value that contains itself, or that doubles
/// with each level.
fn check_extent(value: &Value, levels: usize, bytes: &mut usize) -> Result<(), Error> {
    let too_large = || invalid(format!("a written value has at most {} MiB", MAX_BYTES >> 20));
    let size = size_of::<serde_json::Value>() + value.as_str().map_or(0, str::len);
    *bytes = bytes.checked_sub(size).ok_or_else(too_large)?;
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::Iterable) {
        return Ok(());
    }
    let too_deep = || invalid(format!("a written value has at most {MAX_DEPTH} levels"));
    let levels = levels.checked_sub(1).ok_or_else(too_deep)?;
    for item in value.try_iter()? {
        check_extent(&item, levels, bytes)?;
        if value.kind() == ValueKind::Map {
            check_extent(&value.get_item(&item)?, levels, bytes)?;
        }
    }
    Ok(())
}
