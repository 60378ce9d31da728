//! Schemas as real clients send them. Of one that is not strict, all is enforced that can be.

use serde_json::{Value, json};
use waste_sample::{Sampler, Sampling};
use waste_tokenizer::Request;

use crate::models::{GRANITE, Model, for_kinds_of_models};

fn pattern(source: &str) -> Value {
    json!({"type": "string", "pattern": source})
}

/// Odd schemas that a grammar can enforce in full, each with a value that fits and one that does not.
fn enforceable() -> Vec<(Value, &'static str, &'static str)> {
    let map = |names| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "null"}});
    vec![
        (
            json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}),
            "1234567890123456789",
            "0.5",
        ),
        (json!({"type": "number", "minimum": f64::MIN, "maximum": f64::MAX}), "-2.5", "true"),
        (
            json!({"type": "string", "minLength": 2.0, "maxLength": 9007199254740991_u64}),
            r#""ab""#,
            r#""a""#,
        ),
        (pattern(r"^[^[\]]+$"), r#""a""#, r#""a[""#),
        (pattern("^{[a-z]+}$"), r#""{ab}""#, r#""ab""#),
        (pattern(r"^[^\0]$"), r#""a""#, r#""\u0000""#),
        (pattern("^[^]{2}$"), r#""a\n""#, r#""a""#),
        (pattern(r"^[^\ud800-\udfff]\ud83e\udd80$"), r#""é🦀""#, r#""é""#),
        (pattern(r"\A[\w-.]{,2}\/\<\Z"), r#""-./<""#, r#""abc/<""#),
        (
            json!({"type": "OBJECT", "properties": {"a": {"type": "int"}}, "required": null}),
            r#"{"a": 1}"#,
            r#"{"a": ""}"#,
        ),
        (json!({"$ref": "#/$defs/Page[城市]"}), "true", "1"),
        (json!({"$ref": "#/$defs/Page%5B%E5%9F%8E%E5%B8%82%5D"}), "true", "1"),
        (json!({"$id": "Node", "type": "array", "items": {"$ref": "Node"}}), "[[[]]]", "[1]"),
        (map(json!({"enum": ["a.", "b"]})), r#"{"b": null, "a.": null}"#, r#"{"ab": null}"#),
        (map(json!({"type": "string", "pattern": "^x"})), r#"{"xy": null}"#, r#"{"y": null}"#),
        (map(json!({"type": "string"})), r#"{"y": null}"#, r#"{"y": 1}"#),
    ]
}

/// The same for schemas of which a part has to be passed over.
fn unenforceable() -> Vec<(Value, &'static str, &'static str)> {
    let word = json!({"type": "string"});
    vec![
        (json!({"type": "array", "items": word, "uniqueItems": true}), r#"["a"]"#, "[1]"),
        (pattern(r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\b$"), r#""a.b@c""#, r#""a.b""#),
        (pattern(r"^(a|b)-\1$"), r#""a-a""#, r#""c-c""#),
        (pattern("(a"), r#""b""#, "1"),
        (json!({"type": "string", "format": "path", "minLength": 1}), r#""/""#, r#""""#),
        (json!({"type": "object", "properties": [], "required": true}), r#"{"a": 1}"#, "[]"),
        (json!({"type": "any"}), "[1]", "x"),
        (json!({"$ref": "#/$defs/Missing"}), "[1]", "x"),
        (json!({"type": "integer", "not": {"const": 1}, "maximum": 5}), "2", "6"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "0.5", "null"),
        (json!({"type": "array", "enum": ["a"], "items": word}), r#"["a"]"#, "[1]"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "2", "null"),
    ]
}

/// The same for schemas whose fault only the compiler finds.
fn refused() -> Vec<(Value, &'static str, &'static str)> {
    let either =
        |n| json!({"anyOf": [{"required": [format!("a{n}")]}, {"required": [format!("b{n}")]}]});
    let overlapping = json!({"a": {"type": "null"}, "b": {"type": "null"}});
    vec![
        (pattern("a^b"), r#""b""#, "1"),
        (json!({"type": "object", "patternProperties": overlapping}), r#"{"ab": null}"#, "1"),
        (json!({"type": "object", "allOf": Vec::from_iter((0..30).map(either))}), "{}", "1"),
    ]
}

/// A tool whose parameter `odd` has this schema, beside one that any grammar can enforce.
fn tool(name: &str, is_strict: bool, odd: &Value) -> Value {
    json!({"name": name, "strict": is_strict, "parameters": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"odd": odd, "code": pattern("^[A-C]$")},
        "required": ["odd", "code"],
        "$defs": {"Page[城市]": {"type": "boolean"}},
    }})
}

fn call(name: &str, odd: &str, code: &str) -> String {
    format!(
        r#"<|tool_call|>[{{"name": "{name}", "arguments": {{"odd": {odd}, "code": "{code}"}}}}]"#
    )
}

#[test]
fn a_tool_loses_only_what_cannot_be_enforced() {
    let model = Model::new(GRANITE, true);
    let loose = [enforceable(), unenforceable(), refused()].concat();
    let cases = loose.into_iter().map(|case| (false, case));
    for (is_strict, (odd, fit, unfit)) in cases.chain(enforceable().into_iter().map(|c| (true, c)))
    {
        let json = json!({"tools": [tool("f", is_strict, &odd), tool("g", true, &pattern("^x$"))]});
        let request = Request::new(&json);
        let (start, trials) = model.compile(&request).unwrap_or_else(|e| panic!("{odd}: {e}"));
        assert_eq!(trials > 1, refused().iter().any(|case| case.0 == odd), "{odd}");
        let allows =
            |name, odd, code| model.follow(&request, &start, &call(name, odd, code)).is_some();
        assert!(allows("f", fit, "A") && !allows("f", unfit, "A"), "{odd}");
        assert!(!allows("f", fit, "D") && !allows("g", r#""y""#, "A"), "{odd}");
    }
}

#[test]
fn a_strict_tool_that_cannot_be_enforced_is_named() {
    let model = Model::new(GRANITE, true);
    for (odd, ..) in [&unenforceable()[..3], &refused()].concat() {
        let fine = |name| tool(name, true, &json!({}));
        let json = json!({"tools": [fine("a"), tool("odd.one", true, &odd), fine("b")]});
        let error = model.compile(&Request::new(&json)).unwrap_err().to_string();
        assert!(error.starts_with("tools: in the tool `odd.one`, "), "{error}");
    }
}

#[test]
fn odd_tools_are_called_in_every_way_of_writing_arguments() {
    let odd = [enforceable(), unenforceable()].concat().into_iter().step_by(3);
    let odd = odd.chain(refused().into_iter().take(1));
    let mut tools: Vec<_> =
        odd.zip(0..).map(|(c, n)| tool(&format!("t{n}"), false, &c.0)).collect();
    tools.extend([
        json!({"name": "a>\">b"}),
        json!({"name": "text", "parameters": "none"}),
        json!({"name": "list", "parameters": []}),
        json!({"name": "key", "parameters": {"properties": {"a>\">b": {}}, "required": ["a>\">b"]}}),
        json!({"name": "never", "parameters": {"properties": {"a": false}, "required": ["a"]}}),
    ]);
    let json = json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false});
    for_kinds_of_models(|model| {
        let request = model.request(&json, "</think>");
        let start = model.compile(&request).unwrap().0;
        for seed in 0..2 {
            let reply = model.walk(&request, &start, seed, "");
            assert!(reply.calls.len() == 1 && reply.answer.is_empty(), "{reply:?}");
        }
    });
}

#[test]
fn a_format_is_strict_only_if_it_says_so() {
    let model = Model::new(GRANITE, true);
    let tags = json!({"type": "array", "items": {"type": "string"}, "uniqueItems": true});
    let note = json!({"type": "string", "nullable": true});
    let schema =
        json!({"type": "object", "properties": {"tags": tags, "note": note}, "required": ["tags"]});
    let format = json!({"type": "json_schema", "json_schema": {"name": "tags", "schema": schema}});
    let mut json = json!({"response_format": format});
    let request = Request::new(&json);
    let start = model.compile(&request).unwrap().0;
    assert!(model.follow(&request, &start, r#"{"tags": ["a"], "note": null}"#).is_some());
    assert!(model.follow(&request, &start, r#"{"tags": [1]}"#).is_none());

    json["response_format"]["json_schema"]["strict"] = true.into();
    let error = model.compile(&Request::new(&json)).unwrap_err().to_string();
    assert!(error.starts_with("response_format: ") && error.contains("uniqueItems"), "{error}");
}

#[test]
fn the_forty_tools_of_an_agent_compile_whole_at_the_first_try() {
    let text = json!({"type": "string", "description": "What to look for. ".repeat(40)});
    let count = json!({"type": "integer", "minimum": 0, "maximum": 9007199254740991_u64});
    let tool = |n: usize| {
        let step = json!({"type": "object", "required": ["text"], "additionalProperties": false,
            "properties": {"text": text, "steps": {"type": "array", "items": {"$ref": "#/$defs/Step"}}}});
        let special = [
            json!({"type": "array", "items": {"$ref": "#/$defs/Step"}}),
            json!({"type": "string", "format": "uri"}),
            json!({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}}),
            pattern(r"^(?!-)[\w.-]+$"),
            json!({"anyOf": [{"type": "string", "format": "date-time"}, {"type": "null"}]}),
        ];
        json!({"type": "function", "function": {"name": format!("mcp__server-{n}.run"), "parameters": {
            "$schema": "https://json-schema.org/draft/2020-12/schema", "$defs": {"Step": step},
            "type": "object", "required": [format!("path{n}")],
            "properties": {format!("path{n}"): text, "limit": count, "-i": {"type": "boolean"},
                "mode": {"enum": ["all", format!("only{n}")]}, "special": special[n % special.len()]},
        }}})
    };
    let json = json!({"tools": Vec::from_iter((0..40).map(tool))});
    for_kinds_of_models(|model| {
        assert_eq!(model.compile(&model.request(&json, "</think>")).unwrap().1, 1);
    });
}

#[test]
fn a_reply_that_outgrows_a_grammar_fails_only_if_that_is_strict() {
    let mut model = Model::new(GRANITE, true);
    model.grammars = model.grammars.limit(1 << 20);
    let mut logits = vec![0.0; model.tokenizer.vocab_size()];
    logits[usize::from(b'a')] = 1.0;
    for is_strict in [false, true] {
        let schema = json!({"strict": is_strict, "schema": {"type": "string", "maxLength": 2000}});
        let json = json!({"response_format": {"type": "json_schema", "json_schema": schema}});
        let mut constraint = model.compile(&Request::new(&json)).unwrap().0;
        let mut sampler = Sampler::new(&Sampling::new(), logits.len()).unwrap();
        let mut step =
            |_| constraint.sample(&mut sampler, &logits).and(constraint.forced(9)).map(drop);
        assert_eq!((0..1000).try_for_each(&mut step).is_err(), is_strict);
    }
}
