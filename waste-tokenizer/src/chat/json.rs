//! JSON text as Python's `json.dumps` writes it, which is what models saw in training.

use minijinja::value::Kwargs;
use serde_json::Value;

use super::jinja::invalid;

const MAX_INDENT: usize = 64;

/// The `tojson` filter of `transformers`. Jinja's own escapes `<` and `'`, and sorts keys.
pub(super) fn tojson(value: &minijinja::Value, args: Kwargs) -> Result<String, minijinja::Error> {
    let indent: Option<usize> = args.get("indent")?;
    if indent.is_some_and(|indent| indent > MAX_INDENT) {
        return Err(invalid(format!("tojson indents by at most {MAX_INDENT}")));
    }
    let [comma, colon] = match args.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| invalid("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ascii = args.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let mut value = serde_json::to_value(value).map_err(invalid)?;
    if args.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        value.sort_all_objects();
    }
    args.assert_all_used()?;
    let mut writer = Writer { out: String::new(), indent, comma, colon, ascii };
    writer.value(&value, 0);
    Ok(writer.out)
}

struct Writer {
    out: String,
    indent: Option<usize>,
    comma: String,
    colon: String,
    ascii: bool,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) {
        match value {
            Value::Array(items) => self.items(['[', ']'], items.iter().map(|v| (None, v)), depth),
            Value::Object(map) => {
                self.items(['{', '}'], map.iter().map(|(key, v)| (Some(key.as_str()), v)), depth);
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
        [open, close]: [char; 2],
        items: impl ExactSizeIterator<Item = (Option<&'a str>, &'a Value)>,
        depth: usize,
    ) {
        let count = items.len();
        self.out.push(open);
        for (index, (key, value)) in items.enumerate() {
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(key);
                self.out += &self.colon;
            }
            self.value(value, depth + 1);
            if index + 1 < count { self.out += &self.comma } else { self.new_line(depth) }
        }
        self.out.push(close);
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.out.push('\n');
            self.out.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn string(&mut self, text: &str) {
        for character in Value::from(text).to_string().chars() {
            if self.ascii && character > '~' {
                let mut units = [0; 2];
                let units = character.encode_utf16(&mut units).iter();
                self.out.extend(units.map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.out.push(character);
            }
        }
    }
}

/// Python's `repr`. Rust's `Debug` has the same digits and turns to exponents at the same sizes,
/// but writes them without a plus sign or padding.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, e)| Some((digits, e.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
