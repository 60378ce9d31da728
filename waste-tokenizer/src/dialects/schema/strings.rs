//! Regular expressions for raw strings. llguidance enforces a schema's string keywords only on JSON.

use serde_json::Value;

/// A date. It leaves out 29 February unless the year is a multiple of four but not of a hundred.
const DATE: &str = "([0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)\
                    |(0[13578]|1[02])-31)|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29)";
const TIME: &str =
    r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const LABEL: &str = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";

/// Returns the terminals that a string has to match all of to fit `schema`, and a keyword that they
/// leave out.
pub(crate) fn limits(schema: &Value) -> (Vec<String>, Option<&'static str>) {
    let mut patterns = Vec::new();
    let [least, most] = ["minLength", "maxLength"].map(|keyword| schema[keyword].as_u64());
    if least.or(most).is_some() {
        let most = most.map(|most| most.to_string()).unwrap_or_default();
        patterns.push(format!("(?s:.){{{},{most}}}", least.unwrap_or(0)));
    }
    patterns.extend(schema["pattern"].as_str().map(anchored));
    let format = schema["format"].as_str().map(format_pattern);
    let ignored = matches!(format, Some(None)).then_some("format");
    patterns.extend(format.flatten());
    (patterns.iter().map(|pattern| terminal(pattern)).collect(), ignored)
}

/// Returns a pattern for the raw texts that may be read as a value of this type and not as a string.
///
/// It also covers such a value followed by the start of a closing marker. The lexer takes the longest
/// match and cannot go back, so a string that could still continue there would hide the value.
pub(crate) fn read_as(kind: &str) -> Option<String> {
    let word = match kind {
        "array" => return Some(r"\s*\[(?s:.*)".into()),
        "object" => return Some(r"\s*\{(?s:.*)".into()),
        "null" => "null|None",
        "boolean" => "true|false|True|False",
        "number" | "integer" => r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
        _ => return None,
    };
    Some(format!(r"\s*({word})(\s*|[\n<](?s:.*))"))
}

/// Returns a pattern for whole strings that contain a match of a schema's `pattern`.
fn anchored(pattern: &str) -> String {
    if pattern.contains("$|") || pattern.contains("|^") {
        return pattern.into();
    }
    let (before, pattern) = pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |p| ("", p));
    let (pattern, after) = match pattern.strip_suffix('$') {
        Some(rest) if (rest.len() - rest.trim_end_matches('\\').len()) % 2 == 0 => (rest, ""),
        _ => (pattern, "(?s:.*)"),
    };
    format!("{before}(?:{pattern}){after}")
}

/// Returns a pattern for the usual spellings of a `format`, or `None` if it is not a known one.
fn format_pattern(format: &str) -> Option<String> {
    let host = format!(r"{LABEL}(\.{LABEL})*");
    Some(match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => {
            let time = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
            let date = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)";
            format!("P({date}({time})?|{time}|[0-9]+W)")
        }
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        "hostname" => host,
        "email" => format!(r"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{host}"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "uri" => {
            let part = "([A-Za-z0-9._~:/?@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*";
            format!("[A-Za-z][A-Za-z0-9+.-]*:{part}(#{part})?")
        }
        _ => return None,
    })
}

/// Writes a pattern between slashes. `\d` and `\w` keep to ASCII, as they do in JSON Schema.
fn terminal(pattern: &str) -> String {
    let (mut terminal, mut characters) = (String::from("/"), pattern.chars());
    while let Some(first) = characters.next() {
        let escaped = (first == '\\').then(|| characters.next()).flatten();
        match (first, escaped) {
            ('/', _) | (_, Some('/')) => terminal += r"\x2f",
            ('\n', _) | (_, Some('\n')) => terminal += r"\n",
            (_, Some('d')) => terminal += "[0-9]",
            (_, Some('w')) => terminal += "[0-9A-Za-z_]",
            (_, Some(second)) => terminal.extend([first, second]),
            ('\\', None) => terminal += r"\\",
            (_, None) => terminal.push(first),
        }
    }
    terminal + "/"
}
