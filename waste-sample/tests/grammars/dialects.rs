//! Whatever a dialect's grammar allows, its parser reads back as a reply that fits the request.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use waste_sample::{Grammars, Sampler, Sampling};
use waste_tokenizer::{Event, Request, Tokenizer};

const GLM: &str = "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>";
const DEEPSEEK: &str = "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>";
/// Each dialect's markers, and other text that identifies its template.
const DIALECTS: [(&str, &str); 12] = [
    ("<tool_call> </tool_call>", ""),
    ("<tool_call> </tool_call>", "<function="),
    (GLM, ""),
    (GLM, "</arg_key><arg_value>"),
    ("<minimax:tool_call> </minimax:tool_call>", ""),
    (
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> \
         <|tool_call_argument_begin|> <|tool_call_end|>",
        "",
    ),
    (DEEPSEEK, "```json"),
    (DEEPSEEK, ""),
    ("｜DSML｜", "tool_calls>"),
    ("｜DSML｜", "function_calls>"),
    ("｜DSML｜", " calls>"),
    ("<|start|> <|channel|> <|message|> <|constrain|> <|end|>", ""),
];
/// Ordinary tokens that let a random model end its free text, and that look like other types.
const WORDS: [&str; 5] = ["</parameter>", "</", "null", "12", "None"];
/// The same for DSML, whose markers have text around its one token.
const DSML_WORDS: [&str; 5] = [
    "</｜DSML｜parameter>",
    "</｜DSML｜ parameter>",
    "<｜DSML｜tool_calls>",
    "<｜DSML｜function_calls>",
    "<｜DSML｜ calls>",
];
const END: u32 = 256;

struct Model {
    tokenizer: Arc<Tokenizer>,
    grammars: Grammars,
    logits: Vec<f32>,
}

impl Model {
    /// The tokens are the bytes, the end of text, [`WORDS`] and the markers. Markers that are not
    /// special stand for plain text too, since a grammar sees only the bytes of an ordinary token.
    fn new((markers, hint): (&str, &str), is_special: bool) -> Self {
        let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
        let letter = |byte: u8| match is_printable(&byte) {
            true => u32::from(byte),
            false => 256 + (0..byte).filter(|other| !is_printable(other)).count() as u32,
        };
        let spell = |bytes: &[u8]| -> String {
            bytes.iter().map(|&byte| char::from_u32(letter(byte)).unwrap()).collect()
        };
        let names = markers.split_whitespace().chain(["<think>", "</think>"]);
        let (mut controls, mut words) = (vec!["<|eos|>"], WORDS.to_vec());
        words.extend(DSML_WORDS.iter().filter(|word| !is_special && word.contains(markers)));
        if is_special {
            controls.extend(names)
        } else {
            words.extend(names)
        }
        let control = |(name, id)| json!({"id": id, "content": name, "special": true});
        let added: Vec<_> = controls.iter().zip(END..).map(control).collect();
        let bytes = (0..=255).map(|byte| (spell(&[byte]), json!(byte)));
        let words = words.iter().zip(END as usize + controls.len()..);
        let words = words.map(|(word, id)| (spell(word.as_bytes()), json!(id)));
        let level = json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": true});
        let vocab: Map<_, _> = bytes.chain(words).collect();
        let json = json!({"added_tokens": added, "pre_tokenizer": level, "decoder": level,
            "model": {"type": "BPE", "vocab": vocab, "merges": []}});
        let template = format!(
            "{{# <think> {markers} {hint} #}}\
             {{% for m in messages %}}{{{{ m.content }}}}<|eos|>{{% endfor %}}"
        );
        let dir = tempfile::tempdir().unwrap();
        let write = |name, text: String| std::fs::write(dir.path().join(name), text).unwrap();
        write("tokenizer.json", json.to_string());
        write("tokenizer_config.json", json!({"eos_token": "<|eos|>"}).to_string());
        write("chat_template.jinja", template);

        let tokenizer = Arc::new(Tokenizer::open(&dir).unwrap());
        let logit = |id: usize| match u8::try_from(id) {
            Ok(b'"' | b']' | b'}' | b'\n' | b'<' | b',') | Err(_) => 5.0,
            Ok(_) => 0.0,
        };
        let logits: Vec<_> = (0..tokenizer.vocab_size()).map(logit).collect();
        let grammars = Grammars::new(tokenizer.clone(), logits.len(), &[END]).unwrap();
        Self { tokenizer, grammars, logits }
    }

    /// Samples replies after prompts that leave a thought open, closed and to the model. `check` gets
    /// the answer and the names of the calls of each, and says whether they fit the request.
    fn sample(&self, json: &Value, mut check: impl FnMut(&str, &[&str]) -> bool) {
        for (opening, seed) in ["<think>", "</think>", "?"].into_iter().zip(0..) {
            let prompt = self.tokenizer.encode(opening, waste_tokenizer::Mode::Markup).unwrap();
            let request = Request::new(json).prompt(&prompt);
            let grammar = self.tokenizer.reply_grammar(&request).unwrap().unwrap();
            let constraint = match json["grammar"].as_str() {
                Some(gbnf) => self.grammars.gbnf_within(gbnf, Some(&grammar)),
                None => self.grammars.lark(&grammar),
            };
            let mut constraint = constraint.unwrap_or_else(|e| panic!("{e}\n{grammar}"));
            let sampling = Sampling::new().temperature(1.0).seed(seed);
            let mut sampler = Sampler::new(&sampling, self.logits.len()).unwrap();
            let mut ids = Vec::new();
            while ids.last() != Some(&END) {
                let id = constraint.sample(&mut sampler, &self.logits);
                let text = || self.tokenizer.decode(&ids);
                assert!(ids.len() < 20_000, "{}", text());
                ids.push(id.unwrap_or_else(|e| panic!("{e}\n{grammar}\n{}", text())));
            }
            let mut parser = self.tokenizer.reply_parser(&request);
            let events: Vec<_> = ids.iter().flat_map(|&id| parser.push(id)).collect();
            let (text, mut answer, mut names) =
                (self.tokenizer.decode(&ids), String::new(), vec![]);
            for event in &events {
                match event {
                    Event::Content(more) => answer += more,
                    Event::Call { name, arguments, .. } => {
                        assert!(fits(name, arguments), "{name} {arguments} from {text:?}");
                        names.push(name.as_str());
                    }
                    _ => {}
                }
            }
            assert!(check(&answer, &names), "{answer:?} and {names:?} from {text:?}");
        }
    }
}

fn for_models(check: impl Fn(&Model)) {
    for dialect in DIALECTS {
        [true, false].into_iter().for_each(|is_special| check(&Model::new(dialect, is_special)));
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
fn a_required_or_named_tool_is_called_as_its_schema_says() {
    for_models(|model| {
        let required = request(json!({"tool_choice": "required"}));
        model.sample(&required, |answer, calls| answer.is_empty() && !calls.is_empty());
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
