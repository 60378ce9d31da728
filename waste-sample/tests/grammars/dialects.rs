//! Whatever a dialect's grammar allows, its parser reads back as a reply that fits the request.

use serde_json::{Value, json};
use waste_tokenizer::Request;

use crate::models::{DIALECTS, END, GRANITE, Model, for_kinds_of_models, for_models};
use crate::random_schemas::{self, Dice};

impl Model {
    /// Samples replies after prompts that leave a thought open, closed and to the model. `check` gets
    /// the answer and the names of the calls of each, and says whether they fit the request.
    fn sample(&self, json: &Value, mut check: impl FnMut(&str, &[&str]) -> bool) {
        for (opening, seed) in ["<think>", "</think>", "?"].into_iter().zip(0..) {
            let request = self.request(json, opening);
            let start = match json["grammar"].as_str() {
                Some(gbnf) => {
                    let frame = self.tokenizer.reply_grammar(&request).unwrap();
                    self.grammars.gbnf_within(gbnf, frame.as_deref()).unwrap()
                }
                None => self.compile(&request).unwrap().0,
            };
            let reply = self.walk(&request, &start, seed, "");
            assert!(reply.calls.iter().all(|(name, given)| fits(name, given)), "{reply:?}");
            let names: Vec<_> = reply.calls.iter().map(|(name, _)| name.as_str()).collect();
            assert!(check(&reply.answer, &names), "{reply:?}");
        }
    }
}

#[test]
fn a_grammar_in_gbnf_holds_the_answer_after_any_thought() {
    let gbnf = r#"root ::= "(" root ")" | "ok""#;
    let json = json!({"grammar": gbnf, "response_format": {"type": "json_object"}});
    // The first and the last stand for the two ways to mark a thought.
    for dialect in [DIALECTS[0], DIALECTS[DIALECTS.len() - 1]] {
        for is_special in [true, false] {
            let model = Model::new(dialect, is_special);
            model.sample(&json, |answer, _| answer.trim_matches(['(', ')']) == "ok");
        }
    }
}

fn request(fields: Value) -> Value {
    let tide = json!({
        "properties": {
            "port": {"$ref": "#/$defs/port"},
            "days": {"type": "integer", "minimum": 1, "maximum": 7},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "depth": {"type": ["string", "integer"], "minimum": 100, "maximum": 200},
            "spring": {"type": "boolean"},
            "also": {"type": "array", "items": {"$ref": "#/$defs/port"}, "maxItems": 2},
        },
        "required": ["port", "days", "depth", "also"], "additionalProperties": false,
        "$defs": {"port": {"enum": ["3", "St \"Malo\" é"]}},
    });
    let air = json!({
        "properties": {
            "code": {"type": "string", "pattern": r"^[A-C]/\d$"},
            "word": {"type": "string", "minLength": 2, "maxLength": 4},
            "day": {"type": "string", "format": "date"},
        },
        "required": ["code", "word", "day"], "additionalProperties": false,
    });
    let tool =
        |name, schema| json!({"function": {"name": name, "strict": true, "parameters": schema}});
    let mut request = fields;
    request["tools"] = json!([tool("tide", tide), tool("air&port", air), tool("now", Value::Null)]);
    request
}

/// Whether a call fits the tools of [`request`].
fn fits(name: &str, arguments: &str) -> bool {
    let given: Value = serde_json::from_str(arguments).unwrap();
    let is_port = |port: &Value| port == "3" || port == "St \"Malo\" é";
    let is_within = |key, range: std::ops::RangeInclusive<u64>| {
        given[key].as_u64().is_some_and(|number| range.contains(&number))
    };
    let text = |key| given[key].as_str().unwrap_or_default();
    match name {
        "tide" => {
            is_port(&given["port"])
                && is_within("days", 1..=7)
                && (given["note"].is_null() || given["note"].is_string())
                && (given["depth"].is_string() || is_within("depth", 100..=200))
                && given.get("spring").is_none_or(Value::is_boolean)
                && given["also"]
                    .as_array()
                    .is_some_and(|all| all.len() < 3 && all.iter().all(is_port))
        }
        "air&port" => {
            matches!(text("code").as_bytes(), [b'A'..=b'C', b'/', b'0'..=b'9'])
                && (2..=4).contains(&text("word").chars().count())
                && text("day").split('-').map(|part| part.chars().count()).eq([4, 2, 2])
        }
        _ => name == "now" && given == json!({}),
    }
}

#[test]
fn a_named_tool_is_called_as_its_schema_says() {
    for_models(|model| {
        for name in ["tide", "air&port"] {
            let named = request(json!({"tool_choice": {"function": {"name": name}}}));
            model.sample(&named, |answer, calls| answer.is_empty() && calls == [name]);
        }
    });
}

#[test]
fn a_free_choice_keeps_to_one_call_or_to_none() {
    let made = std::cell::Cell::new(0);
    for_models(|model| {
        model.sample(&request(json!({"parallel_tool_calls": false})), |answer, calls| {
            made.set(made.get() + calls.len());
            // A call that the parser could not read would show in the answer.
            calls.len() <= 1 && !["tide", "air&port"].iter().any(|name| answer.contains(name))
        });
        model.sample(&request(json!({"tool_choice": "none"})), |_, calls| calls.is_empty());
    });
    assert!(made.get() > DIALECTS.len() / 2);
}

#[test]
fn an_answer_fits_its_schema_after_free_thoughts() {
    let schema =
        json!({"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 2});
    let request = request(
        json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
    );
    for_models(|model| {
        model.sample(&request, |answer, calls| match calls {
            [] => serde_json::from_str::<Vec<String>>(answer)
                .is_ok_and(|all| (1..=2).contains(&all.len())),
            _ => answer.is_empty(),
        });
    });
}

#[test]
fn every_type_of_a_mixed_argument_can_be_written_and_a_strict_tool_is_never_loosened() {
    let model = Model::new(DIALECTS[1], false);
    let grammar = |is_strict: bool, schema: Value| {
        let parameters = json!({"properties": {"k": schema}});
        let json = json!({"tool_choice": "required", "tools": [{"name": "f", "strict": is_strict, "parameters": parameters}]});
        model.tokenizer.reply_grammar(&Request::new(&json)).map(Option::unwrap)
    };
    let mixed = json!({"type": ["string", "null", "integer", "array"]});
    let mut cases =
        ["12", "12 a", "null", "None", "[1]", "", "a\nb"].map(|v| (mixed.clone(), v)).to_vec();
    for (format, value) in [
        ("date-time", "2024-02-29T23:59:00.5+01:00"),
        ("duration", "P1DT2H"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000"),
        ("email", "a.b@example.org"),
        ("ipv4", "192.0.2.255"),
        ("uri", "https://example.org/a?b=%20#c"),
    ] {
        cases.push((json!({"type": "string", "format": format}), value));
    }
    cases.push((json!({"type": "string", "pattern": "^a$|^b$"}), "b"));
    cases.push((json!({}), "[1, 2"));
    for (schema, value) in cases {
        let mut constraint = model.grammars.lark(&grammar(true, schema).unwrap()).unwrap();
        let call = format!(
            "<tool_call>\n<function=f>\n<parameter=k>\n{value}\n</parameter>\n</function>\n</tool_call>"
        );
        let ids = model.tokenizer.encode(&call, waste_tokenizer::Mode::Text).unwrap();
        for (at, id) in ids.into_iter().chain([END]).enumerate() {
            constraint.accept(id).unwrap_or_else(|error| panic!("{value:?}, token {at}: {error}"));
        }
    }
    let picky = json!({"type": "string", "not": {"const": "a"}});
    assert!(grammar(false, picky.clone()).is_ok());
    assert!(grammar(true, picky).unwrap_err().to_string().contains("`not`"));
}

#[test]
fn random_walks_through_random_schemas_are_read_as_calls_that_fit() {
    // A longer search sets this variable.
    let rounds = std::env::var("WASTE_WALKS").map_or(1, |rounds| rounds.parse().unwrap());
    let (mut dice, mut calls) = (Dice::new(16), 0);
    for_models(|model| {
        for _ in 0..rounds {
            let names = ["mcp.files-read", "mcp.files-read_all", "look up"];
            let schemas = names.map(|_| random_schemas::parameters(&mut dice));
            let tools = names.iter().zip(&schemas).map(|(name, schema)| {
                json!({"name": name, "strict": dice.below(4) == 0, "parameters": schema})
            });
            let tools: Value = tools.collect();
            let (mode, is_parallel) = (*dice.pick(&["required", "auto"]), dice.below(2) == 0);
            let allowed = json!({"mode": mode, "tools": [tools[1], tools[2]]});
            let is_narrowed = dice.below(3) == 0;
            let choice = match is_narrowed {
                true => json!({"type": "allowed_tools", "allowed_tools": allowed}),
                false => mode.into(),
            };
            let json =
                json!({"tools": tools, "tool_choice": choice, "parallel_tool_calls": is_parallel});
            let request = model.request(&json, dice.pick::<&str>(&["<think>", "</think>", "?"]));
            let (start, trials) = model.compile(&request).unwrap_or_else(|e| panic!("{e}: {json}"));
            assert_eq!(trials, 1, "{json}");
            for _ in 0..3 {
                let reply = model.walk(&request, &start, dice.below(1 << 30) as u64, "");
                let context = format!("{json}\n{reply:?}");
                // A call that the parser could not read would show in the answer.
                assert!(!names.iter().any(|name| reply.answer.contains(name)), "{context}");
                let is_only_calls = reply.answer.is_empty() && !reply.calls.is_empty();
                assert!(mode == "auto" || is_only_calls, "{context}");
                assert!(is_parallel || reply.calls.len() < 2, "{context}");
                for (name, arguments) in &reply.calls {
                    let number = names.iter().position(|known| known == name).expect(&context);
                    assert!(number > 0 || !is_narrowed, "{context}");
                    assert!(random_schemas::allows(&schemas[number], arguments), "{context}");
                    calls += 1;
                }
            }
        }
    });
    assert!(calls > 40, "{calls}");
}

/// Has the model give a tool's one argument, of the type `kind`, as `value`.
fn assert_is_read(model: &Model, kind: &str, value: &str) {
    let parameters = json!({"properties": {"Z": {"type": kind}}, "required": ["Z"],
        "additionalProperties": false});
    let json = json!({"tools": [{"name": "c", "parameters": parameters}], "thinking": false,
        "tool_choice": {"function": {"name": "c"}}});
    let request = model.request(&json, "</think>");
    let reply = model.walk(&request, &model.compile(&request).unwrap().0, 1, &format!("cZ{value}"));
    assert!(reply.calls[0].1.contains(value) && reply.answer.is_empty(), "{reply:?}");
}

#[test]
fn a_number_beyond_any_float_and_a_list_of_any_depth_are_read() {
    let deep = "[".repeat(130) + &"]".repeat(130);
    for_kinds_of_models(|model| {
        assert_is_read(model, "number", "1e400");
        assert_is_read(model, "array", &deep);
    });
}

#[test]
fn an_optional_argument_may_follow_one_that_its_schema_lists_later() {
    let parameters = json!({"properties": {"A": {"const": 1}, "Z": {"const": 2}},
        "required": ["Z"], "additionalProperties": false});
    let json = json!({"tools": [{"name": "c", "parameters": parameters}], "thinking": false,
        "tool_choice": {"function": {"name": "c"}}});
    for_kinds_of_models(|model| {
        let request = model.request(&json, "</think>");
        let start = model.compile(&request).unwrap().0;
        let has_both = (0..400).any(|seed| {
            let reply = model.walk(&request, &start, seed, "cZ2");
            let has_both = reply.calls[0].1 == r#"{"Z": 2, "A": 1}"#;
            assert!(has_both || reply.calls[0].1 == r#"{"Z": 2}"#, "{}", reply.text);
            has_both
        });
        assert!(has_both);
    });
}

#[test]
fn granite_is_held_to_a_call_however_it_opens_one_and_may_still_answer_with_a_list() {
    let model = Model::new(GRANITE, true);
    let city = json!({"properties": {"city": {"type": "string"}}, "required": ["city"]});
    let mut json = json!({"tools": [{"name": "get_weather", "parameters": city}]});
    let outcomes = |json: &Value, cases: &[(&str, Option<usize>)]| {
        let request = Request::new(json);
        let start = model.compile(&request).unwrap().0;
        for &(text, calls) in cases {
            let reply = model.follow(&request, &start, text);
            assert_eq!(reply.as_ref().map(|reply| reply.calls.len()), calls, "{text}");
            assert!(calls != Some(0) || reply.unwrap().answer == text);
        }
    };
    let call = r#"{"name": "get_weather", "arguments": {"city": "北京"}}"#;
    let slip = r#"[{"arguments": {"city": "Zürich"}, "label": "get_weather"}]"#;
    let reversed = r#"{"arguments": {"city": "Zürich"}, "name": "get_weather"}"#;
    let reversed = format!("<tool_call>[{reversed}, {call}, {reversed}]");
    let two_tools = json!({"tools": [json["tools"][0], {"name": "clock"}]});
    outcomes(&two_tools, &[(&reversed, None), (&format!("<tool_call>[{call}]"), Some(1))]);
    outcomes(
        &json,
        &[
            (&format!("<tool_call>[{call}, {call}]"), Some(2)),
            (&reversed, Some(3)),
            (&format!("\n<function_call>[{call}]"), Some(1)),
            (&format!("I will look.<|tool_call|>[{call}]"), Some(1)),
            (&format!("[\n  {call}, {call}]"), Some(2)),
            (&format!("<tool_call>{slip}"), None),
            (&format!("<|tool_call|>{slip}"), None),
            (slip, None),
            (r#"[{"name": "get_weather", "arguments": {"city": 1}}]"#, None),
            (r#"[{"name": "Zürich", "degrees": 3}]"#, Some(0)),
            (r#"[{"id": 1, "name": "get_weather"}]"#, Some(0)),
            ("Write <tool_call> first.", Some(0)),
        ],
    );
    let named = json!({"type": "array", "items": {"type": "object"}});
    json["response_format"] = json!({"type": "json_schema", "json_schema": {"schema": named}});
    outcomes(
        &json,
        &[
            (r#"[{"degrees": 3}]"#, Some(0)),
            (r#"[{"name": "get_weather"}]"#, Some(0)),
            (&format!("<tool_call>[{call}]"), Some(1)),
            ("It is cold.", None),
        ],
    );
}

#[test]
fn dsml_allows_an_empty_line_only_in_a_call_without_arguments() {
    let json = request(json!({"tool_choice": "required"}));
    for is_special in [true, false] {
        let model = Model::new(DIALECTS[10], is_special);
        let request = model.request(&json, "</think>");
        let start = model.compile(&request).unwrap().0;
        let calls = |name: &str, gap: &str| {
            let call = format!("<｜DSML｜ invoke name=\"{name}\">{gap}</｜DSML｜ invoke>");
            let reply = format!("\n\n<｜DSML｜ calls>\n{call}\n</｜DSML｜ calls>");
            model.follow(&request, &start, &reply).map(|reply| reply.calls)
        };
        for gap in ["\n", "\n\n"] {
            assert_eq!(calls("now", gap), Some(vec![("now".into(), "{}".into())]));
            assert_eq!(calls("tide", gap), None);
        }
    }
}
