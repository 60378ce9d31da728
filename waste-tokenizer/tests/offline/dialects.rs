//! The dialects that a template identifies, with markers of each kind.

use serde_json::{Value, json};
use waste_tokenizer::{Mode, Request, Tokenizer};

use crate::replies::{Reply, parse};
use crate::support::{Folder, spell, tokenizer_json, tokens};

/// A dialect, by what its template has to mention and by a reply with two calls.
struct Sample {
    /// The markers that a vocabulary may have as tokens, separated by spaces.
    tokens: &'static str,
    /// Other text that identifies the template.
    hint: &'static str,
    /// What follows the thought `Hm.`: the answer `So.`, a call of `tide`, and one of `now`.
    reply: &'static str,
}

const ARGUMENTS: &str = r#"{"port": "3 \"é\"\n", "days": 3, "also": ["</tool_call>"]}"#;

const SAMPLES: [Sample; 11] = [
    Sample {
        tokens: "<tool_call> </tool_call>",
        hint: "",
        reply: "\n</think>\n\nSo.\n<tool_call>\n{\"name\": \"tide\", \"arguments\": ARGUMENTS}\n\
                </tool_call>\n<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>",
    },
    Sample {
        tokens: "<tool_call> </tool_call>",
        hint: "<function=",
        reply: "\n</think>\n\nSo.\n\n<tool_call>\n<function=tide>\n<parameter=port>\n3 \"é\"\n\n\
                </parameter>\n<parameter=days>\n3\n</parameter>\n<parameter=also>\n\
                [\"</tool_call>\"]\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n\
                <function=now>\n</function>\n</tool_call>",
    },
    Sample {
        tokens: "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        hint: "",
        reply: "</think>\nSo.\n<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>3 \"é\"\n\
                </arg_value>\n<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n\
                <arg_key>also</arg_key>\n<arg_value>[\"</tool_call>\"]</arg_value>\n</tool_call>\n\
                <tool_call>now\n</tool_call>",
    },
    Sample {
        tokens: "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        hint: "</arg_key><arg_value>",
        reply: "</think>So.<tool_call>tide<arg_key>port</arg_key><arg_value>3 \"é\"\n</arg_value>\
                <arg_key>days</arg_key><arg_value>3</arg_value><arg_key>also</arg_key>\
                <arg_value>[\"</tool_call>\"]</arg_value></tool_call><tool_call>now</tool_call>",
    },
    Sample {
        tokens: "<minimax:tool_call> </minimax:tool_call>",
        hint: "",
        reply: "\n</think>\n\nSo.\n<minimax:tool_call>\n<invoke name=\"tide\">\n\
                <parameter name=\"port\">3 \"é\"\n</parameter>\n<parameter name=\"days\">3\
                </parameter>\n<parameter name=\"also\">[\"</tool_call>\"]</parameter>\n</invoke>\n\
                <invoke name=\"now\">\n</invoke>\n</minimax:tool_call>",
    },
    Sample {
        tokens: "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> \
                 <|tool_call_argument_begin|> <|tool_call_end|>",
        hint: "",
        reply: "</think>So.<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:7\
                <|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|><|tool_call_begin|>\
                functions.now:8<|tool_call_argument_begin|>{}<|tool_call_end|>\
                <|tool_calls_section_end|>",
    },
    Sample {
        tokens: DEEPSEEK,
        hint: "```json",
        reply: "\n</think>\nSo.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n\
                ```json\nARGUMENTS\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function\
                <｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    },
    Sample {
        tokens: DEEPSEEK,
        hint: "",
        reply: "</think>So.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tide<｜tool▁sep｜>ARGUMENTS\
                <｜tool▁call▁end｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜>\
                <｜tool▁calls▁end｜>",
    },
    Sample { tokens: "｜DSML｜", hint: "tool_calls>", reply: DSML },
    Sample { tokens: "｜DSML｜", hint: "function_calls>", reply: DSML },
    Sample { tokens: "｜DSML｜", hint: " calls>", reply: DSML },
];
const DEEPSEEK: &str = "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>";
/// `~` stands for the start of an element's name, and `HINT` for the section's name.
const DSML: &str = "</think>So.\n\n<｜DSML｜HINT\n<~invoke name=\"tide\">\n\
    <~parameter name=\"port\" string=\"true\">3 \"é\"\n</~parameter>\n\
    <~parameter name=\"days\" string=\"false\">3</~parameter>\n\
    <~parameter name=\"also\" string=\"false\">[\"</tool_call>\"]</~parameter>\n</~invoke>\n\
    <~invoke name=\"now\">\n\n</~invoke>\n</｜DSML｜HINT";

const HERMES: &Sample = &SAMPLES[0];
const QWEN_XML: &Sample = &SAMPLES[1];
const HARMONY: &Sample = &Sample {
    tokens: "<|start|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>",
    hint: "",
    reply: "",
};

/// What the markers are in a vocabulary.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Special,
    /// Added tokens that are not marked as special, as Qwen's are.
    Added,
    Ordinary,
    Text,
}

const KINDS: [Kind; 4] = [Kind::Special, Kind::Added, Kind::Ordinary, Kind::Text];

impl Sample {
    fn reply(&self) -> String {
        let prefix = if self.hint.starts_with(' ') { "｜DSML｜ " } else { "｜DSML｜" };
        self.reply.replace("ARGUMENTS", ARGUMENTS).replace("HINT", self.hint).replace('~', prefix)
    }

    /// A model whose prompts end with `opening`, and whose turns end with `<|end|>`.
    fn model(&self, kind: Kind, opening: &str) -> Tokenizer {
        let mut json = tokenizer_json();
        let next = json["added_tokens"].as_array().unwrap().last().unwrap()["id"].as_u64().unwrap();
        let names = self.tokens.split_whitespace().chain(["<think>", "</think>"]);
        for (name, id) in names.zip(next + 1..) {
            let added = json!({"id": id, "content": name, "special": kind == Kind::Special});
            match kind {
                Kind::Special | Kind::Added => {
                    json["added_tokens"].as_array_mut().unwrap().push(added)
                }
                Kind::Ordinary => json["model"]["vocab"][spell(name.as_bytes())] = id.into(),
                Kind::Text => {}
            }
        }
        let template = format!(
            "{{# <think> {} {} #}}{{% for m in messages %}}{{{{ m.content }}}}<|end|>{{% endfor %}}\
             {{% if add_generation_prompt %}}{{{{ {} }}}}{{% endif %}}",
            self.tokens,
            self.hint,
            Value::from(opening),
        );
        let eos = if self.reply.is_empty() { "[EOS]" } else { "<|end|>" };
        let folder = Folder::empty()
            .with("tokenizer.json", json.to_string())
            .with("tokenizer_config.json", json!({"eos_token": eos}).to_string());
        folder.with("chat_template.jinja", template).open().unwrap()
    }
}

fn request(properties: Value) -> Value {
    let tide = json!({"name": "tide", "parameters": {"properties": properties, "$defs": {"n": {"type": "integer"}}}});
    json!({"messages": [{"role": "user", "content": "When?"}], "tools": [{"function": tide}, {"name": "now"}]})
}

fn tides() -> Value {
    request(
        json!({"port": {"type": "string"}, "days": {"$ref": "#/$defs/n"}, "also": {"type": "array"}}),
    )
}

fn read(model: &Tokenizer, request: &Value, markup: &str) -> Reply {
    parse(model, request, &encode(model, markup))
}

/// Encodes markup, with one token for each marker that has one, though no merge leads to it.
fn encode(model: &Tokenizer, markup: &str) -> Vec<u32> {
    let markers = tokens().len() as u32..model.vocab_size() as u32;
    let mut ids = model.encode(markup, Mode::Markup).unwrap();
    for marker in markers.filter(|&id| !model.is_control(id)) {
        let spelled = model.encode(&model.decode(&[marker]), Mode::Text).unwrap();
        while let Some(at) = ids.windows(spelled.len()).position(|window| window == spelled) {
            ids.splice(at..at + spelled.len(), [marker]);
        }
    }
    ids
}

fn reply(reasoning: &str, content: &str, calls: &[(&str, &str)]) -> Reply {
    let calls = calls.iter().map(|&(name, arguments)| (name.into(), arguments.into())).collect();
    Reply { reasoning: reasoning.into(), content: content.into(), calls, is_complete: true }
}

#[test]
fn every_syntax_is_read_with_every_kind_of_marker_and_a_cut_call_is_text() {
    let expected = reply("Hm.", "So.", &[("tide", ARGUMENTS), ("now", "{}")]);
    for (sample, kind) in SAMPLES.iter().flat_map(|sample| KINDS.map(|kind| (sample, kind))) {
        let (model, request) = (sample.model(kind, "<think>"), tides());
        let written = format!("Hm.{}", sample.reply());
        assert_eq!(read(&model, &request, &format!("{written}<|end|>")), expected, "{kind:?}");

        let ids = encode(&model, &written);
        let prompt = encode(&model, "<think>");
        for end in 0..ids.len() {
            let parser = model.reply_parser(&Request::new(&request).prompt(&prompt));
            let (part, text) = (Reply::read(parser, &ids[..end]), model.decode(&ids[..end]));
            assert!(expected.calls.starts_with(&part.calls), "{text}");
            if let (Some((_, tail)), true) = (text.split_once("So."), part.calls.is_empty()) {
                assert_eq!(part.content, format!("So.{tail}"));
            }
        }
    }
}

#[test]
fn a_malformed_call_is_text_and_the_next_one_is_still_read() {
    for (sample, kind) in SAMPLES.iter().flat_map(|sample| KINDS.map(|kind| (sample, kind))) {
        let written = sample.reply().replacen("tide", "t i d e", 1);
        let found = read(&sample.model(kind, "<think>"), &tides(), &format!("{written}<|end|>"));
        assert_eq!(found.calls, [("now".into(), "{}".into())], "{written}");
        assert!(written.contains(&found.content) && found.content.contains("[\"</tool_call>\"]"));
    }
}

#[test]
fn the_end_of_the_prompt_says_whether_a_thought_is_open() {
    for kind in KINDS {
        for (opening, written, reasoning, content) in [
            ("<think>\n", "a\n\nb\n</think>\n\nc\n", "a\n\nb", "c\n"),
            ("", "\n<think>\na\n</think>\n\nb <think> c", "a", "b <think> c"),
            ("", "a</think>b", "", "a</think>b"),
            ("", "<thin", "", "<thin"),
            ("<think>\n\n</think>\n\n", "<think>a", "", "<think>a"),
            ("<think>", "a \u{fdd0}</thi", "a \u{fdd0}</thi", ""),
        ] {
            // A template that has no tools still gets its thoughts apart.
            let model = Sample { tokens: "", hint: "", reply: "-" }.model(kind, opening);
            let expected = reply(reasoning, content, &[]);
            for request in
                [json!({}), json!({"messages": [{"role": "user", "content": "<think>"}]})]
            {
                assert_eq!(read(&model, &request, &format!("{written}<|end|>")), expected);
            }
        }
    }
}

#[test]
fn text_that_spells_a_control_token_is_not_a_marker() {
    let model = HERMES.model(Kind::Special, "<think>");
    let written = format!("\u{fdd0}</think>{}", HERMES.reply());
    let found = parse(&model, &tides(), &model.encode(&written, Mode::Text).unwrap());
    assert_eq!((found.reasoning, found.calls.len()), (written, 0));
}

#[test]
fn no_call_is_read_where_none_can_come() {
    let (model, call) =
        (HERMES.model(Kind::Text, ""), "<tool_call>{\"name\": \"now\"}</tool_call>");
    let mut forbidding = tides();
    forbidding["tool_choice"] = "none".into();
    for request in [forbidding, json!({})] {
        assert_eq!(read(&model, &request, &format!("{call}<|end|>")), reply("", call, &[]));
    }
    let (mut request, answer) = (tides(), r#"{"a": "<tool_call>now</tool_call>"}"#);
    request["response_format"] = json!({"type": "json_object"});
    let found = read(&SAMPLES[3].model(Kind::Text, ""), &request, &format!("{answer}<|end|>"));
    assert_eq!(found, reply("", answer, &[]));
}

#[test]
fn the_schema_decides_what_an_untyped_value_is() {
    let model = QWEN_XML.model(Kind::Text, "");
    let nullable = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    for (schema, written, expected) in [
        (json!({"type": "string"}), "3", r#""3""#),
        (json!({"type": "string"}), "None", r#""None""#),
        (json!({"type": "string"}), "\n\"a\" ", r#""\n\"a\" ""#),
        (json!({"type": "string"}), "a</parameter> b", r#""a</parameter> b""#),
        (json!({"type": "boolean"}), "True", "true"),
        (json!({"type": "boolean"}), "false", "false"),
        (json!({"type": "integer"}), "many", r#""many""#),
        (json!({"type": "integer"}), "12345678901234567890123", "12345678901234567890123"),
        (json!({"type": ["integer", "string"]}), "1.5", r#""1.5""#),
        (
            json!({"type": "array"}),
            r#"["\n</parameter></function>"]"#,
            r#"["\n</parameter></function>"]"#,
        ),
        (json!({"enum": ["1", 2]}), "1", r#""1""#),
        (json!({"enum": ["1", 2]}), "2", "2"),
        (nullable.clone(), "None", "null"),
        (nullable, "3", r#""3""#),
        (json!({}), "[1,2]", "[1, 2]"),
        (json!({}), "[1,", r#""[1,""#),
    ] {
        let call = format!(
            "<tool_call>\n<function=tide>\n<parameter=k>\n{written}\n</parameter>\n</function>\n<|end|>"
        );
        let expected = reply("", "", &[("tide", &format!("{{\"k\": {expected}}}"))]);
        assert_eq!(read(&model, &request(json!({"k": schema})), &call), expected);
    }
}

#[test]
fn harmonys_channels_are_read_wherever_the_recipient_stands() {
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let call = [("tide", ARGUMENTS)];
    for kind in KINDS {
        let model = HARMONY.model(kind, "<|start|>assistant");
        for (written, content, calls) in [
            ("<|channel|>final<|message|>So.\n<|return|>", "So.\n", &[][..]),
            (
                "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>~<|call|>",
                "",
                &call,
            ),
            (" to=functions.tide<|channel|>commentary json<|message|>~<|call|>", "", &call),
            (
                "<|channel|>commentary<|message|>So.<|end|><|start|>assistant\
                 <|channel|>commentary to=functions.tide<|message|>~<|call|>",
                "So.",
                &call,
            ),
            (" to=functions.tide<|message|>{1<|call|>", " to=functions.tide<|message|>{1", &[]),
            ("<|channel|>fin", "", &[]),
        ] {
            let written = format!("{thought}{}[EOS]", written.replace('~', ARGUMENTS));
            assert_eq!(read(&model, &tides(), &written), reply("Hm.", content, calls), "{kind:?}");
        }
        let stops = model.decode(model.end_of_turn_ids());
        assert_eq!(
            stops,
            if matches!(kind, Kind::Special | Kind::Added) { "<|return|><|call|>" } else { "" }
        );
    }
}

/// Parsing that went back over what it holds would take hours for these.
#[test]
fn long_unfinished_parts_are_read_in_one_pass() {
    for (sample, start, repeated) in [
        (HERMES, "<think>a", "\n"),
        (HERMES, "<tool_call>{\"name\": \"", "</tool_call>"),
        (HERMES, "", "<tool_call>"),
        (QWEN_XML, "<tool_call>", " "),
        (QWEN_XML, "<tool_call><function=tide><parameter=port>", "</parameter>a"),
        (&SAMPLES[4], "<minimax:tool_call>", "\n"),
        (HARMONY, "", "<|channel|>"),
    ] {
        let model = sample.model(Kind::Text, "");
        let [start, repeated] =
            [start, repeated].map(|text| model.encode(text, Mode::Text).unwrap());
        let ids = [start, repeated.repeat(200_000 / repeated.len())].concat();
        let found = parse(&model, &tides(), &ids);
        assert!(found.reasoning.len() + found.content.len() > 190_000);
    }
}
