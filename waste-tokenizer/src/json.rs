//! JSON text as Python's `json.dumps` writes it, which is what models saw in training.

use std::collections::BTreeMap;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::nesting::{MAX_DEPTH, SHALLOW_DEPTH, with_stack};

/// Writes `value` with no spaces. If `sorted` is set, keys are sorted at every depth.
pub(crate) fn compact(value: &Value, sorted: bool) -> String {
    let mut value = value.clone();
    if sorted {
        value.sort_all_objects();
    }
    write(&value, Style { indent: None, comma: ",".into(), colon: ":".into(), ascii: false })
}

/// The options of `json.dumps`.
pub(crate) struct Style {
    /// The text that each level of nesting adds to the start of a line.
    pub indent: Option<String>,
    pub comma: String,
    pub colon: String,
    /// Whether characters outside ASCII are escaped.
    pub ascii: bool,
}

pub(crate) fn write(value: &Value, style: Style) -> String {
    let mut writer = Writer { out: String::new(), style };
    writer.value(value, 0);
    writer.out
}

/// One key of an object, with its value.
pub(crate) struct Member {
    pub key: String,
    /// The value as JSON text, in the form that [`normalize`] gives it.
    pub value: String,
}

/// Rewrites a JSON text with `, ` and `: ` between its parts, or returns `None` if it is not JSON.
/// It is never parsed into a `Value`, which would round long integers.
pub(crate) fn normalize(text: &str) -> Option<String> {
    with_stack(may_be_deep(text), || normalize_within(serde_json::from_str(text).ok()?, MAX_DEPTH))
}

/// As [`normalize`], for JSON that a model has written. If it is nested too deep for that, it stays
/// as it is.
pub(crate) fn respell(text: &str) -> Option<String> {
    normalize(text).or_else(|| Some(serde_json::from_str::<&RawValue>(text).ok()?.get().into()))
}

fn may_be_deep(text: &str) -> bool {
    text.matches(['[', '{']).nth(SHALLOW_DEPTH).is_some()
}

fn normalize_within(raw: &RawValue, depth: usize) -> Option<String> {
    let (text, depth) = (raw.get(), depth.checked_sub(1)?);
    match text.as_bytes().first()? {
        b'{' => Some(object(&members_within(text, depth)?)),
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
            let items = items.into_iter().map(|item| normalize_within(item, depth));
            Some(format!("[{}]", items.collect::<Option<Vec<_>>>()?.join(", ")))
        }
        _ if text == "-0" => Some("0".into()),
        b'-' | b'0'..=b'9' if !text.contains(['.', 'e', 'E']) => Some(text.into()),
        // JSON has no limit on numbers, so one that a float cannot hold keeps its spelling.
        b'-' | b'0'..=b'9' => {
            text.parse().ok().map(|n: f64| if n.is_finite() { float(n) } else { text.into() })
        }
        _ => serde_json::from_str::<Value>(text).ok().map(|value| value.to_string()),
    }
}

/// Returns the members of a JSON object in order, or `None` if `text` is not one.
pub(crate) fn members(text: &str) -> Option<Vec<Member>> {
    with_stack(may_be_deep(text), || members_within(text, MAX_DEPTH - 1))
}

fn members_within(text: &str, depth: usize) -> Option<Vec<Member>> {
    struct Pairs;

    impl<'a> Visitor<'a> for Pairs {
        type Value = Vec<(String, &'a RawValue)>;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }

    let pairs = serde_json::Deserializer::from_str(text).deserialize_map(Pairs).ok()?;
    let member = |(key, raw): (&str, &RawValue)| {
        Some(Member { key: key.to_owned(), value: normalize_within(raw, depth)? })
    };
    distinct(pairs.iter().map(|(key, raw)| (key.as_str(), *raw))).into_iter().map(member).collect()
}

/// Writes the JSON object that has these members.
pub(crate) fn object(members: &[Member]) -> String {
    let pairs = distinct(members.iter().map(|member| (member.key.as_str(), &member.value)));
    let pairs = pairs.into_iter().map(|(key, value)| format!("{}: {value}", Value::from(key)));
    format!("{{{}}}", pairs.collect::<Vec<_>>().join(", "))
}

/// Merges repeated keys as Python does: a key keeps its first position and its last value.
fn distinct<'a, T>(pairs: impl Iterator<Item = (&'a str, T)>) -> Vec<(&'a str, T)> {
    let (mut kept, mut places) = (Vec::new(), BTreeMap::new());
    for (key, value) in pairs {
        match *places.entry(key).or_insert(kept.len()) {
            place if place == kept.len() => kept.push((key, value)),
            place => kept[place] = (key, value),
        }
    }
    kept
}

struct Writer {
    out: String,
    style: Style,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) {
        match value {
            Value::Array(items) => self.items('[', ']', items.iter().map(|v| (None, v)), depth),
            Value::Object(map) => {
                self.items('{', '}', map.iter().map(|(key, v)| (Some(key.as_str()), v)), depth);
            }
            Value::String(text) => self.string(text),
            other => match other.as_f64().filter(|_| other.is_f64()) {
                Some(number) => self.out += &float(number),
                None => self.out += &other.to_string(),
            },
        }
    }

    fn items<'a>(
        &mut self,
        open: char,
        close: char,
        items: impl ExactSizeIterator<Item = (Option<&'a str>, &'a Value)>,
        depth: usize,
    ) {
        let count = items.len();
        self.out.push(open);
        for (index, (key, value)) in items.enumerate() {
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(key);
                self.out += &self.style.colon;
            }
            self.value(value, depth + 1);
            if index + 1 < count { self.out += &self.style.comma } else { self.new_line(depth) }
        }
        self.out.push(close);
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.style.indent {
            self.out.push('\n');
            self.out.extend(std::iter::repeat_n(&**indent, depth));
        }
    }

    fn string(&mut self, text: &str) {
        for character in Value::from(text).to_string().chars() {
            if self.style.ascii && character > '~' {
                let mut units = [0; 2];
                let units = character.encode_utf16(&mut units).iter();
                self.out.extend(units.map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.out.push(character);
            }
        }
    }
}

/// Writes a number as Python's `repr` does.
///
/// Rust's `Debug` has the same digits and turns to exponents at the same sizes,
/// but writes them without a plus sign or padding.
pub(crate) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, e)| Some((digits, e.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
