use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};
use waste_tokenizer::{Event, Mode, ReplyParser, Request, Tokenizer};

use crate::support::{DIALECTS, MODELS, seeded};

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<(String, String)>,
    pub is_complete: bool,
}

impl Reply {
    pub fn read(mut parser: ReplyParser, ids: &[u32]) -> Self {
        let mut events: Vec<_> = ids.iter().flat_map(|&id| parser.push(id)).collect();
        let mut reply = Self { is_complete: parser.is_complete(), ..Self::default() };
        events.extend(parser.finish());
        for event in events {
            match event {
                Event::Reasoning(text) => reply.reasoning += &text,
                Event::Content(text) => reply.content += &text,
                Event::Call { name, arguments, .. } => reply.calls.push((name, arguments)),
                other => panic!("{other:?}"),
            }
        }
        reply
    }
}

pub fn parse(model: &Tokenizer, request: &Value, ids: &[u32]) -> Reply {
    Reply::read(model.reply_parser(&Request::new(request)), ids)
}

fn parse_markup(model: &Tokenizer, request: Value, markup: &str) -> Reply {
    parse(model, &request, &model.encode(markup, Mode::Markup).unwrap())
}

/// Markers of every format, characters that span tokens, and what attributes escape.
fn text() -> impl Strategy<Value = String> {
    let others = ["a", " ", "\n", "\"", "&amp;", "&quot;", "=", ":1", "🦀", "한", "[{", "null"];
    let pieces: Vec<&str> = DIALECTS.concat().into_iter().chain(others).chain(others).collect();
    vec(select(pieces), 0..5).prop_map(|pieces| pieces.concat())
}

fn value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-999..999).prop_map(|n| Value::from(f64::from(n) / 8.0)),
        text().prop_map(Value::from),
    ];
    leaf.prop_recursive(2, 6, 3, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            btree_map(text(), inner, 0..3).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_parser_reads_back_what_the_renderer_writes(
        model in 0..3usize, thinking: bool, reasoning in text(), content in text(), cut: prop::sample::Index,
        calls in vec((text(), btree_map(text(), value(), 0..3)), 0..3),
    ) {
        let (thinking, model) = (thinking && model == 0, &MODELS[model]);
        let calls: Vec<_> = calls.into_iter().map(|(name, map)| (format!("f{name}"), Value::from_iter(map))).collect();
        let listed: Value = calls.iter().map(|(name, arguments)| json!({"name": name, "arguments": arguments})).collect();
        let question = json!({"role": "user", "content": "Hi"});
        let answer = json!({"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": listed});
        let asked = json!({"messages": [question], "thinking": thinking});
        let answered = json!({"messages": [question, answer], "thinking": thinking, "add_generation_prompt": false});
        let [prompt, whole] = [&asked, &answered].map(|json| model.render(&Request::new(json)).unwrap().into_ids());
        let ids = whole.strip_prefix(&prompt[..]).unwrap();

        let reply = parse(model, &asked, ids);
        let kept = if thinking && !reasoning.trim().is_empty() { &*reasoning } else { "" };
        prop_assert_eq!((&*reply.reasoning, &reply.content, reply.is_complete), (kept, &content, true));
        let read = reply.calls.iter().map(|(name, text)| (name.clone(), serde_json::from_str(text).unwrap()));
        prop_assert_eq!(read.collect::<Vec<(String, Value)>>(), calls);

        // A reply that is cut keeps its text, and shows no half call.
        let part = parse(model, &asked, &ids[..cut.index(ids.len())]);
        prop_assert!(!part.is_complete && reply.calls.starts_with(&part.calls));
        prop_assert!(content.starts_with(part.content.trim_end_matches(char::REPLACEMENT_CHARACTER)));
    }

    #[test]
    fn any_tokens_are_accepted_and_no_marker_reaches_the_text(
        words in vec(select(vec![
            "<|open|>", "<|close|>", "<|sep|>", "call", " tool=", "\"", "argument", " key=k", "json", "think",
        ]), 0..40),
    ) {
        let reply = parse_markup(&MODELS[0], json!({}), &words.concat());
        let text = format!("{reply:?}");
        prop_assert!(!text.contains("<|"));
    }
}

#[test]
fn k3s_arguments_take_their_types_however_they_are_spelled() {
    let argument = |header, text| format!("<|open|>argument {header}<|sep|>{text}<|close|><|sep|>");
    let arguments = [
        ("key=a type=boolean", " TRUE "),
        ("key=b type=boolean", "maybe"),
        ("key=c type=null", "x"),
        ("key=d type=\"number", "1e2"),
        ("key=e", "[1,"),
        ("type=string", "no key"),
        ("key=a type=string", " 1 "),
    ];
    let markup = format!(
        "<|sep|>Hm<|close|>nothing<|sep|><|open|>tools<|sep|>x<|open|> call tool=f <|sep|>y{}\
         <|close|>tools<|sep|>.<|open|>unfinished<|end_of_msg|>later",
        arguments.map(|(header, text)| argument(header, text)).concat()
    );
    let reply = parse_markup(&MODELS[0], json!({"thinking": false}), &markup);
    let expected = r#"{"a": " 1 ", "b": "maybe", "c": null, "d": 100.0, "e": "[1,"}"#;
    assert_eq!((&*reply.content, &reply.calls[..]), ("Hm.", &[("f".into(), expected.into())][..]));
}

#[test]
fn granites_list_is_a_call_only_if_it_is_marked_or_names_declared_tools() {
    let list = r#" [{"arguments": {"port":"Brest"}, "name": "tide"}]"#;
    let declare = |name| json!({"tools": [{"function": {"name": name}}]});
    for (request, start, text, is_call) in [
        (json!({}), "<|tool_call|>", list, true),
        (json!({}), "<|tool_call|>", "[{\"name\":", false),
        (declare("tide"), "", list, true),
        (declare("tide"), "<function_call>", list, true),
        (declare("tide"), " <tool_call>", &list[2..list.len() - 1], true),
        (declare("tide"), "", &list[2..list.len() - 1], false),
        (declare("tide"), "", "<tool_call> is a tag", false),
        (declare("wind"), "", list, false),
        (declare("tide"), "", "[1] says so", false),
        (json!({}), "", list, false),
    ] {
        let reply = parse_markup(&MODELS[2], request, &format!("{start}{text}<|end_of_text|>"));
        let call = is_call.then(|| ("tide".into(), r#"{"port": "Brest"}"#.into()));
        assert_eq!(
            (&*reply.content, reply.calls),
            (if is_call { "" } else { text }, Vec::from_iter(call))
        );
    }
}
