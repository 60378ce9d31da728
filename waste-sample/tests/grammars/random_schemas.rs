//! Random schemas for the parameters of a tool, and a validator for the keywords that they use.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Map, Value, json};

pub struct Dice(TestRng);

impl Dice {
    pub fn new(seed: u8) -> Self {
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]))
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.0.next_u32() as usize % count
    }

    pub fn pick<'a, T>(&mut self, all: &'a [T]) -> &'a T {
        &all[self.below(all.len())]
    }
}

pub fn parameters(dice: &mut Dice) -> Value {
    let mut root = object(dice, 2);
    let children = json!({"type": "array", "items": {"$ref": "#/$defs/Tree[木]"}, "maxItems": 1});
    root["$defs"] = json!({
        "Tree[木]": {"type": "object", "properties": {"in": children}, "additionalProperties": false},
        "Word": {"enum": ["3", "null", "a \"b\"", ""]},
    });
    root
}

fn object(dice: &mut Dice, depth: usize) -> Value {
    let (mut properties, mut required) = (Map::new(), Vec::new());
    for _ in 0..dice.below(5) {
        let key = *dice.pick(&["a", "ab", "-n", "file path", "名", "name", "pattern", "$ref"]);
        properties.insert(key.into(), value(dice, depth - 1));
        required.extend((dice.below(2) == 0).then_some(key));
    }
    let mut object = json!({"type": "object", "properties": properties, "required": required});
    match dice.below(4) {
        0 => {}
        1 => object["additionalProperties"] = json!({"type": "integer"}),
        _ => object["additionalProperties"] = false.into(),
    }
    object
}

fn value(dice: &mut Dice, depth: usize) -> Value {
    match dice.below(if depth == 0 { 11 } else { 15 }) {
        0 => json!({"type": "string", "description": "Any text."}),
        1 => json!({"type": "string", "minLength": 1, "maxLength": 3}),
        2 => json!({"type": "integer", "minimum": -3, "maximum": 40}),
        3 => json!({"type": "number"}),
        4 => json!({"type": "boolean"}),
        5 => json!({"type": ["string", "null"]}),
        6 => json!({"type": ["integer", "string", "array"]}),
        7 => json!({"enum": [1, "one", null, true, [2]]}),
        8 => json!({"$ref": "#/$defs/Word"}),
        9 => json!({"$ref": "#/$defs/Tree[木]"}),
        10 => json!({}),
        11 => json!({"type": "array", "items": value(dice, depth - 1), "maxItems": 2}),
        12 | 13 => json!({"anyOf": [value(dice, depth - 1), value(dice, depth - 1)]}),
        _ => object(dice, depth),
    }
}

/// Whether the JSON text `arguments` fits `schema`.
pub fn allows(schema: &Value, arguments: &str) -> bool {
    match serde_json::from_str(arguments) {
        Ok(value) => fits(schema, &value, schema),
        Err(error) => error.to_string().starts_with("number out of range"),
    }
}

fn fits(schema: &Value, value: &Value, root: &Value) -> bool {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_else(|| vec![value.clone()]);
    let within = |least: &str, most: &str, number: f64| {
        schema[least].as_f64().is_none_or(|least| least <= number)
            && schema[most].as_f64().is_none_or(|most| number <= most)
    };
    let (kind, meets_own_keywords) = match value {
        Value::Null => ("null", true),
        Value::Bool(_) => ("boolean", true),
        Value::Number(n) => ("number", within("minimum", "maximum", n.as_f64().unwrap())),
        Value::String(s) => ("string", within("minLength", "maxLength", s.chars().count() as f64)),
        Value::Array(items) => {
            let are_fit = items.iter().all(|item| fits(&schema["items"], item, root));
            ("array", are_fit && within("minItems", "maxItems", items.len() as f64))
        }
        Value::Object(members) => {
            let of = |key| schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]);
            let mut required = schema["required"].as_array().into_iter().flatten();
            let is_whole = required.all(|key| members.contains_key(key.as_str().unwrap()));
            ("object", is_whole && members.iter().all(|(key, value)| fits(of(key), value, root)))
        }
    };
    let is_integer = value.as_f64().is_some_and(|number| number.fract() == 0.0);
    let has_type = |name: &Value| name == kind || (name == "integer" && is_integer);
    let target = schema["$ref"].as_str().map(|target| root.pointer(&target[1..]).unwrap());
    (*schema != false && meets_own_keywords)
        && schema.get("type").is_none_or(|names| list(names).iter().any(has_type))
        && schema.get("enum").is_none_or(|values| list(values).contains(value))
        && schema.get("anyOf").is_none_or(|any| list(any).iter().any(|s| fits(s, value, root)))
        && target.is_none_or(|target| fits(target, value, root))
}
