//! Builds JSON schemas that are short to write and costly to compile.
//!
//! Random edits to a valid request would never produce these.

use serde_json::{Map, Value, json};

use crate::edits::Input;

/// Sizes on both sides of each limit. The first ones make an ordinary schema.
const SIZES: [usize; 12] = [1, 2, 3, 9, 30, 127, 129, 257, 500, 1025, 3000, 7000];
const COUNTS: [u64; 7] = [1, 0, 100, 65_536, 1_000_000_000, 1 << 32, u64::MAX];
const PATTERN_PARTS: [&str; 8] =
    ["a", "a?", "[ab]*a", r"\p{L}", r"(?i:[\s\S])", "(a{99}){99}", "a.|", "(a|b?)*"];

/// Builds a chat request with such a schema, as its response format or as the parameters of its tools.
pub(crate) fn request(mut input: Input) -> Value {
    let (tool_count, is_strict) = (input.below(3), *input.pick(&[true, false]));
    let mut builder = Builder { definitions: Map::new() };
    // Each layer is built on the one before, which it names by a reference.
    let mut schema = leaf(&mut input);
    for _ in 0..=input.below(4) {
        let inner = builder.define(schema);
        schema = builder.layer(&mut input, inner);
    }
    let schema =
        json!({"properties": {"k": schema}, "required": ["k"], "$defs": builder.definitions});
    let mut request =
        json!({"messages": [{"role": "user", "content": "a"}], "thinking": false, "max_tokens": 4});
    if tool_count == 0 {
        let format = json!({"strict": is_strict, "schema": schema});
        request["response_format"] = json!({"type": "json_schema", "json_schema": format});
    } else {
        let tool = |n| json!({"name": format!("f{n}"), "strict": is_strict, "parameters": schema});
        request["tools"] = (0..tool_count).map(tool).collect();
        request["tool_choice"] = "required".into();
    }
    request
}

/// Builds the innermost schema.
fn leaf(input: &mut Input) -> Value {
    let (size, count) = (*input.pick(&SIZES), *input.pick(&COUNTS));
    match input.below(8) {
        0 => json!({"type": "null"}),
        1 => json!({"enum": Vec::from_iter((0..size).map(|n| format!("v{n}")))}),
        2 => json!({"enum": Vec::from_iter(0..size)}),
        3 => json!({"const": "x".repeat(size)}),
        4 => json!({"type": "string", "pattern": input.pick(&PATTERN_PARTS).repeat(size)}),
        5 => json!({"type": "string", "minLength": count, "maxLength": input.pick(&COUNTS)}),
        6 => json!({"type": "integer", "maximum": count, "multipleOf": size}),
        _ => json!({"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    }
}

/// Collects the `$defs` of a schema.
struct Builder {
    definitions: Map<String, Value>,
}

impl Builder {
    /// Adds a definition, and gives a reference to it.
    fn define(&mut self, schema: Value) -> Value {
        let name = format!("d{}", self.definitions.len());
        let reference = json!({"$ref": format!("#/$defs/{name}")});
        self.definitions.insert(name, schema);
        reference
    }

    /// Builds a schema that uses `inner` many times, or through a long chain of references.
    fn layer(&mut self, input: &mut Input, inner: Value) -> Value {
        let (size, count) = (*input.pick(&SIZES), *input.pick(&COUNTS));
        let named = |form: fn(usize) -> String| -> Value {
            (0..size).map(|n| (form(n), inner.clone())).collect()
        };
        let object = |n: usize| json!({"type": "object", "properties": {format!("p{n}"): inner}});
        let each = |part: &dyn Fn(usize) -> Value| -> Value { (0..size).map(part).collect() };
        match input.below(9) {
            0 => json!({"type": "object", "properties": named(|n| format!("p{n}"))}),
            1 => json!({"properties": named(|n| format!("p{n}")), "minProperties": count,
                        "additionalProperties": false}),
            2 => json!({"type": "object", "patternProperties": named(|n| format!("^p{n}_"))}),
            3 => json!({"type": "array", "items": inner, "minItems": count}),
            4 => json!({"anyOf": each(&object)}),
            5 => json!({"oneOf": each(&object)}),
            6 => json!({"allOf": each(&|n| json!({"anyOf": [object(2 * n), object(2 * n + 1)]}))}),
            _ => {
                let link = input.below(5);
                (0..size).fold(inner, |inner, _| self.define(chain_link(link, inner)))
            }
        }
    }
}

/// One link of a chain of references. The last three kinds double what is inside them.
fn chain_link(kind: usize, inner: Value) -> Value {
    match kind {
        0 => inner,
        1 => json!({"type": "array", "items": inner}),
        2 => json!({"type": "array", "prefixItems": [inner, inner], "minItems": 2, "items": false}),
        3 => json!({"allOf": [inner, inner]}),
        _ => {
            let copy = json!({"type": "object", "$ref": inner["$ref"]});
            json!({"type": "object", "properties": {"a": copy, "b": copy}})
        }
    }
}
