//! The types that a schema allows for one value, found by following its references and choices.

use serde_json::Value;

/// The most references and choices that are followed for one argument.
const MAX_STEPS: usize = 64;
pub(crate) const TYPES: [&str; 6] = ["string", "null", "boolean", "number", "array", "object"];
/// The keywords that make a schema out of others, and that [`Forms`] follows.
const COMBINERS: [&str; 4] = ["$ref", "anyOf", "oneOf", "allOf"];
/// The keywords that restrict a value of any type, and that [`Forms`] does not follow.
const CONDITIONS: [&str; 2] = ["not", "if"];
/// The keywords that restrict a string, apart from those above.
const STRING_KEYWORDS: [&str; 7] =
    ["type", "enum", "const", "minLength", "maxLength", "pattern", "format"];

/// The values of one type that a schema allows.
pub(crate) struct Form<'a> {
    /// The name of the type in JSON Schema.
    pub kind: &'a str,
    pub schema: &'a Value,
    /// The only value, if the form comes from `enum` or `const`.
    pub fixed: Option<&'a Value>,
}

/// The forms that an argument may take.
pub(crate) struct Forms<'a> {
    pub all: Vec<Form<'a>>,
    /// A keyword that the forms do not express, so that they may allow too much.
    pub ignored: Option<&'a str>,
    root: &'a Value,
    steps: usize,
}

impl<'a> Forms<'a> {
    /// `schema` is a part of `root`, against which its references are resolved.
    pub fn new(schema: &'a Value, root: &'a Value) -> Self {
        let mut forms = Self { all: Vec::new(), ignored: None, root, steps: MAX_STEPS };
        forms.add(schema);
        forms
    }

    pub fn has(&self, kind: &str) -> bool {
        self.all.iter().any(|form| form.kind == kind)
    }

    fn add(&mut self, schema: &'a Value) {
        let has = |keyword: &&str| schema.get(keyword).is_some();
        self.ignored = self.ignored.or(CONDITIONS.into_iter().find(has));
        if let Some(combiner) = COMBINERS.into_iter().find(has) {
            let others = COMBINERS.into_iter().chain(STRING_KEYWORDS).filter(has).count() - 1;
            let parts = self.parts(combiner, &schema[combiner]);
            if others > 0 || parts.is_none() || combiner == "oneOf" {
                self.ignored = Some(combiner);
            }
            if let Some(parts) = parts {
                return parts.iter().for_each(|part| self.add(part));
            }
        }
        let named: Vec<_> = match &schema["type"] {
            Value::String(name) => vec![name.as_str()],
            Value::Array(names) => names.iter().take(MAX_STEPS).filter_map(Value::as_str).collect(),
            _ if *schema == false => Vec::new(),
            _ => TYPES.into(),
        };
        let constant = schema.get("const").map(std::slice::from_ref);
        let Some(values) = constant.or(schema["enum"].as_array().map(Vec::as_slice)) else {
            return self.all.extend(named.iter().map(|kind| Form { kind, schema, fixed: None }));
        };
        for value in values {
            let text = value.to_string();
            let kind = named.iter().find(|kind| has_type(&text, kind));
            self.all.extend(kind.map(|kind| Form { kind, schema, fixed: Some(value) }));
        }
    }

    /// Returns the schemas of which a value has to fit one, or `None` if they cannot be followed.
    fn parts(&mut self, combiner: &str, operand: &'a Value) -> Option<&'a [Value]> {
        let parts = match combiner {
            "$ref" => std::slice::from_ref(referent(operand, self.root)?),
            _ => operand.as_array().filter(|parts| combiner != "allOf" || parts.len() == 1)?,
        };
        self.steps = self.steps.checked_sub(parts.len())?;
        Some(parts)
    }
}

fn referent<'a>(reference: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(reference.as_str()?.strip_prefix('#')?)
}

/// Whether a JSON text has the type `kind`.
pub(crate) fn has_type(json: &str, kind: &str) -> bool {
    match json.as_bytes().first() {
        Some(b'"') => kind == "string",
        Some(b'n') => kind == "null",
        Some(b't' | b'f') => kind == "boolean",
        Some(b'[') => kind == "array",
        Some(b'{') => kind == "object",
        _ => kind == "number" || (kind == "integer" && !json.contains(['.', 'e', 'E'])),
    }
}
