//! Grammars that are costly to compile or to follow. Each is used from a thread with a small stack.

use serde_json::{Value, json};
use waste_sample::{Constraint, Grammars};

use crate::{END, grammars};

const MEMORY: &str = "the limit of 7.5 MiB of memory";

/// Runs `check` with the least memory that a server gives a grammar.
fn on_small_stack(check: impl FnOnce(&Grammars) + Send + 'static) {
    let grammars = grammars().limit(7680 << 10);
    let thread = std::thread::Builder::new().stack_size(128 << 10);
    thread.spawn(move || check(&grammars)).unwrap().join().unwrap();
}

fn lark(mut schema: Value) -> String {
    schema["x-guidance"] = json!({"whitespace_flexible": false});
    format!("start: %json {schema}")
}

fn allows(constraint: &Constraint, text: &str) -> bool {
    let mut constraint = constraint.clone();
    text.bytes().map(u32::from).chain([END]).all(|token| constraint.accept(token).is_ok())
}

fn object(prefix: &str, properties: usize) -> Value {
    let each = (0..properties).map(|n| (format!("{prefix}{n}"), json!({"type": "string"})));
    json!({"type": "object", "properties": each.collect::<Value>(), "additionalProperties": false})
}

/// Definitions that each `link` to the next, of which the last is a string.
fn chain(len: usize, link: fn(Value) -> Value) -> Value {
    let reference = |n| json!({"$ref": format!("#/$defs/d{n}")});
    let mut all: Value = (0..len).map(|n| (format!("d{n}"), link(reference(n + 1)))).collect();
    all[format!("d{len}")] = json!({"type": "string"});
    json!({"$ref": "#/$defs/d0", "$defs": all})
}

fn list(len: usize, item: impl Fn(usize) -> Value) -> Value {
    (0..len).map(item).collect()
}

fn pattern(source: String) -> Value {
    json!({"type": "string", "pattern": source})
}

#[test]
fn ordinary_schemas_are_followed() {
    on_small_stack(|grammars| {
        let children = json!({"type": "array", "items": {"$ref": "#"}});
        let tree = json!({"type": "object", "properties": {"in": children}, "additionalProperties": false});
        let base = json!({"type": "object", "properties": {"a": {"enum": list(200, Value::from)}}});
        let extended = json!({"allOf": [{"$ref": "#/$defs/base"}, {"required": ["a"]}], "$defs": {"base": base}});
        let anchored = json!({"$id": "http://schemas.test/a", "type": "array", "items": {"$ref": "#n"},
            "$defs": {"n": {"$anchor": "n", "type": "null"}}});
        let words = list(4000, |n| format!("v{n}").into());
        for (schema, allowed, forbidden) in [
            (object("p", 600), r#"{"p0":"a","p599":""}"#, r#"{"p600":""}"#),
            (
                json!({"anyOf": list(400, |n| object(&format!("k{n}_"), 1))}),
                r#"{"k399_0":""}"#,
                "[]",
            ),
            (tree, r#"{"in":[{"in":[{},{}]}]}"#, r#"{"in":[1]}"#),
            (chain(120, |next| json!({"type": "array", "items": next})), "[[[]],[]]", "[1]"),
            (extended, r#"{"a":199}"#, "{}"),
            (anchored, "[null]", "[1]"),
            (json!({"type": "string", "enum": words}), r#""v3999""#, r#""v4000""#),
            (pattern(r"^\p{L}{1,40}(-\d+)?$".into()), r#""é-1""#, r#""1""#),
        ] {
            let constraint = grammars.lark(&lark(schema)).unwrap();
            assert!(allows(&constraint, allowed) && !allows(&constraint, forbidden), "{allowed}");
        }
    });
}

#[test]
fn a_schema_over_a_limit_is_refused_by_that_limit() {
    on_small_stack(|grammars| {
        let open = |name: String| json!({"type": "object", "properties": {name: {"type": "null"}}});
        let either = |n| json!({"anyOf": [open(format!("a{n}")), open(format!("b{n}"))]});
        let doubling = |next: Value| {
            let copy = json!({"type": "object", "$ref": next["$ref"]});
            json!({"type": "object", "properties": {"a": copy, "b": copy}})
        };
        let anchors = (0..999).map(|n| {
            let next = json!({"$anchor": format!("a{n}"), "$ref": format!("#a{}", n + 1)});
            (format!("d{n}"), next)
        });
        let names: Value = (0..200).map(|n| (format!("^p{n}_"), true)).collect();
        let mut counted = object("p", 200);
        counted["minProperties"] = 1.into();
        let mut copied = object("p", 500);
        copied["anyOf"] = list(5000, |_| false.into());
        for (schema, limit) in [
            (chain(3000, |next| json!({"type": "array", "items": next})), "limit of 256 levels"),
            (chain(3000, |next| next), "limit of 256 levels"),
            (json!({"$ref": "#a0", "$defs": anchors.collect::<Value>()}), "limit of 256 levels"),
            (object("p", 1025), "limit of 1024"),
            (json!({"required": list(2000, |n| n.to_string().into())}), "limit of 1024"),
            (object("p", 7000), "limit of"),
            (json!({"anyOf": list(9, |n| object(&format!("k{n}_"), 300))}), MEMORY),
            (json!({"allOf": list(30, either)}), MEMORY),
            (chain(40, doubling), MEMORY),
            (counted, MEMORY),
            (copied, MEMORY),
            (json!({"patternProperties": names}), MEMORY),
            (json!({"enum": list(30_000, Value::from)}), MEMORY),
            (pattern("[ab].".repeat(9000)), MEMORY),
            (pattern(format!("(?i)[{}]", r"[\s\S]".repeat(2000))), MEMORY),
            (pattern("a?".repeat(129)), "limit of 128 optional parts"),
            (json!({"allOf": list(30, |n| pattern(format!("a{n}")))}), MEMORY),
            (pattern("^a{60000}$".into()), "limit of memory"),
            (json!({"type": "array", "items": {"$ref": "#"}, "minItems": 1}), "finite length"),
        ] {
            let refusal = grammars.lark(&lark(schema)).unwrap_err().to_string();
            assert!(refusal.contains(limit), "{refusal}, instead of {limit}");
        }
    });
}

#[test]
fn a_vast_value_is_not_forced_all_at_once() {
    on_small_stack(|grammars| {
        let items = json!({"const": "x".repeat(2000)});
        let pair = |next| json!({"type": "array", "prefixItems": [next, next], "minItems": 2, "items": false});
        for schema in [
            json!({"type": "array", "items": items, "minItems": 1_000_000_000}),
            pattern("^(a{9999}){9999}$".into()),
            chain(60, pair),
        ] {
            let mut constraint = grammars.lark(&lark(schema)).unwrap();
            assert!(constraint.forced(9).unwrap().is_empty());
            assert!(constraint.memory_estimate() < 2 << 20);
        }
    });
}

#[test]
fn rules_are_bounded_as_schemas_are() {
    on_small_stack(|grammars| {
        let gbnf = |len: usize, body: fn(String) -> String| {
            let rule = |n| format!("r{n} ::= {}\n", body(format!("r{}", n + 1)));
            format!("root ::= r0\n{}r{len} ::= \"a\" root?", String::from_iter((0..len).map(rule)))
        };
        assert!(allows(&grammars.gbnf(&gbnf(500, |next| next)).unwrap(), "aa"));
        let doubling = gbnf(100, |next| format!("{next} {next}")).replace("root?", "[ab]");
        for (grammar, limit) in [
            (doubling, MEMORY),
            (format!("root ::= {}[a]{}", "(".repeat(31), ")".repeat(31)), "limit of 30 levels"),
            (gbnf(500, |next| format!("{}{next}{}", "(".repeat(25), ")".repeat(25))), MEMORY),
            (format!("root ::= {}", ".".repeat(1_000_000)), MEMORY),
            (format!("root ::= [{}]", "a-b".repeat(300_000)), MEMORY),
            (format!("root ::= {}\nr ::= {}", "r ".repeat(12), "[a]? ".repeat(12)), "128 optional"),
        ] {
            let refusal = grammars.gbnf(&grammar).unwrap_err().to_string();
            assert!(refusal.contains(limit), "{refusal}, instead of {limit}");
        }

        let lark = |len| {
            let rules: String = (0..len).map(|n| format!("r{n}: r{}\n", n + 1)).collect();
            grammars
                .lark(&format!("# %json \"\nstart: r0 /%json \\/ #/?\n{rules}r{len}: \"%json\""))
        };
        assert!(allows(&lark(1000).unwrap(), "%json"));
        assert!(lark(50_000).unwrap_err().to_string().contains(MEMORY));
    });
}
