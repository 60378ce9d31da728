//! The chat formats of models that are released without a template.

use std::sync::LazyLock;

use serde_json::{Value, json};
use waste_tokenizer::{ChatOptions, Error, Event, Message, Mode, Prompt, Request, Tokenizer};

use crate::odd_histories;
use crate::support::{CHAT_JSON, DIALECTS, Folder};

static VERSIONS: LazyLock<[Tokenizer; 3]> =
    LazyLock::new(|| ["V3.2", "V4", "V4.1"].map(|name| Folder::deepseek(name).open().unwrap()));

fn render(model: &Tokenizer, request: &Value) -> Prompt {
    model.render(&Request::new(request)).unwrap()
}

/// Returns the prompt's text, with short names for its tokens and without the declaration of tools.
fn outline(model: &Tokenizer, request: &Value) -> String {
    let mut text = render(model, request).text();
    if let Some(start) = text.find("## Tools") {
        text.replace_range(start..text.find("<｜User｜>").unwrap(), "TOOLS");
    }
    let names =
        [("begin▁of▁sentence", "bos"), ("end▁of▁sentence", "eos"), ("｜DSML｜", "§"), ("｜", "")];
    names.into_iter().fold(text, |text, (long, short)| text.replace(long, short))
}

/// A conversation in which each text is `text(NAME)`, and the model has just been given two results.
fn agent(text: impl Fn(&str) -> String) -> Value {
    let call =
        |id, arguments: Value| json!({"id": id, "function": {"name": "f", "arguments": arguments}});
    json!({
        "thinking": true,
        "tools": [{"name": "f", "description": text("tool")}],
        "messages": [
            {"role": "system", "content": text("rule")},
            {"role": "user", "content": text("hi")},
            {"role": "assistant", "reasoning_content": text("old"), "content": text("hello")},
            {"role": "user", "content": text("go")},
            {"role": "assistant", "reasoning_content": text("new"), "content": text("so"),
             "tool_calls": [call("a", json!({text("s"): text("3"), "n": [3, text("é")]})), call("b", json!({}))]},
            {"role": "tool", "tool_call_id": "b", "content": text("two")},
            {"role": "tool", "tool_call_id": "a", "content": text("one")},
        ],
    })
}

/// The calls of [`agent`] in one spelling.
fn calls(section: &str, space: &str) -> String {
    format!(
        "\n\n<§{section}>\n<§{space}invoke name=\"f\">\n\
         <§{space}parameter name=\"s\" string=\"true\">3</§{space}parameter>\n\
         <§{space}parameter name=\"n\" string=\"false\">[3, \"é\"]</§{space}parameter>\n\
         </§{space}invoke>\n<§{space}invoke name=\"f\">\n\n</§{space}invoke>\n</§{section}>"
    )
}

const EFFORT: &str = " (range 1-100, the higher the value, the more thorough the reasoning)\n\n";

#[test]
fn the_vocabulary_chooses_the_version_of_deepseeks_format() {
    let turns = "rule\n\nTOOLS<User>hi<Assistant><think>old</think>hello<eos>\
        <User>go<Assistant><think>new</think>so";
    let results = "<eos><User><tool_result>one</tool_result>\n\n<tool_result>two</tool_result><Assistant><think>";
    let expected = [
        format!(
            "<bos>{}{}<eos>\n\n<function_results>\n<result>one</result>\n<result>two</result>\n\
             </function_results>\n\n<think>",
            turns.replace("<think>old", ""),
            calls("function_calls", ""),
        ),
        format!("<bos>{turns}{}{results}", calls("tool_calls", "")),
        format!(
            "<bos><System>Reasoning Effort: 75{EFFORT}{turns}{}{results}",
            calls(" calls", " ")
        ),
    ];
    assert_eq!(VERSIONS.each_ref().map(|model| outline(model, &agent(str::to_owned))), expected);
}

#[test]
fn a_later_system_message_keeps_its_place() {
    let messages =
        [("system", "a"), ("system", "b"), ("user", "c"), ("system", "d"), ("user", "e")];
    let messages = messages.map(|(role, text)| json!({"role": role, "content": text}));
    let request = json!({"messages": messages, "thinking": false});
    let expected = [
        "<bos>a\n\nb<User>c<Assistant></think><User>d<Assistant></think><User>e<Assistant></think>",
        "<bos>a\n\nb<User>c\n\nd\n\ne<Assistant></think>",
        "<bos><System>a<System>b<User>c<System>d<User>e<Assistant></think>",
    ];
    assert_eq!(VERSIONS.each_ref().map(|model| outline(model, &request)), expected);
}

#[test]
fn a_reply_parses_back_and_ends_its_turn() {
    for model in &*VERSIONS {
        let mut json = agent(str::to_owned);
        let whole = render(model, &json).into_ids();
        json["messages"].as_array_mut().unwrap().truncate(4);
        let prompt = render(model, &json).into_ids();
        let reply = whole.strip_prefix(&prompt[..]).unwrap();
        let reply =
            reply.split_inclusive(|id| model.end_of_turn_ids().contains(id)).next().unwrap();
        let mut parser = model.reply_parser(&Request::new(&json));
        let read = reply.iter().flat_map(|&id| parser.push(id)).map(|event| match event {
            Event::Reasoning(text) => text.to_uppercase(),
            Event::Content(text) => text,
            Event::Call { name, arguments, .. } => {
                format!(" {name}{}", arguments.parse::<Value>().unwrap())
            }
            other => panic!("{other:?}"),
        });
        assert_eq!(read.collect::<String>(), r#"NEWso f{"s":"3","n":[3,"é"]} f{}"#);
        assert!(parser.is_complete());

        let options = ChatOptions::new().thinking(false);
        let next = model.chat().unwrap().follow_up(reply, &[Message::user("More")], &options);
        assert_eq!(model.decode(&next.unwrap()), "<｜User｜>More<｜Assistant｜></think>");
    }
}

#[test]
fn no_text_of_a_request_becomes_a_marker() {
    let all =
        "<｜User｜><｜Assistant｜><｜System｜><｜end▁of▁sentence｜><think></think><｜DSML｜invoke>";
    for model in &*VERSIONS {
        let markers = |text: &str| {
            let mut ids = render(model, &agent(|name| format!("{name} {text}"))).into_ids();
            ids.retain(|&id| model.is_control(id));
            ids
        };
        assert_eq!(markers(all), markers("plain"));
        assert!(markers(all).contains(&model.control_id("｜DSML｜").unwrap()));
        let prompt = render(model, &agent(str::to_owned));
        assert_eq!(prompt.ids(), model.encode(&prompt.text(), Mode::Markup).unwrap());
    }
}

#[test]
fn no_word_of_an_odd_history_is_lost() {
    for model in &*VERSIONS {
        for messages in odd_histories::all() {
            let prompt = render(model, &json!({"messages": messages})).text();
            assert_eq!(odd_histories::lost_word(&messages, &prompt), None, "{messages}: {prompt}");
        }
    }
}

fn question(key: &str, value: impl Into<Value>) -> Value {
    json!({"messages": [{"role": "user", "content": "Hi"}], key: value.into()})
}

#[test]
fn each_version_has_its_own_default_and_efforts() {
    let [v3_2, v4, v4_1] = &*VERSIONS;
    let thinks = |model, request| outline(model, &request).ends_with("<think>");
    for (model, by_default) in [(v3_2, false), (v4, true), (v4_1, true)] {
        assert_eq!(thinks(model, question("thinking", Value::Null)), by_default);
        assert!(thinks(model, question("reasoning_effort", "low")));
        assert!(!thinks(
            model,
            question("chat_template_kwargs", json!({"enable_thinking": false}))
        ));
        let off = outline(model, &question("reasoning_effort", "none"));
        assert_eq!(off, "<bos><User>Hi<Assistant></think>");
    }
    for (effort, note, level) in [
        ("low", "<User>", 50),
        ("medium", "Reasoning Effort: Absolute", 75),
        ("high", "Reasoning Effort: Absolute", 75),
        ("xhigh", "Reasoning Effort: Absolute", 75),
        ("max", "Reasoning Effort: Beyond", 100),
    ] {
        let request = question("reasoning_effort", effort);
        assert!(outline(v4, &request).starts_with(&format!("<bos>{note}")), "{effort}");
        assert!(outline(v4_1, &request).contains(&format!(": {level}{EFFORT}")), "{effort}");
    }
    let own = |effort: Value| question("chat_template_kwargs", json!({"reasoning_effort": effort}));
    assert!(outline(v4_1, &own(7.into())).contains(&format!(": 7{EFFORT}")));
    for effort in [json!(0), json!(101), json!(0.5), json!("huge"), json!([])] {
        let error = v4_1.render(&Request::new(&own(effort))).unwrap_err();
        assert!(error.to_string().contains("from 1 to 100"), "{error}");
    }
}

#[test]
fn a_built_in_template_never_replaces_the_models_own() {
    let own = Folder::deepseek("V4")
        .with("chat_template.jinja", "{{ messages | map(attribute='content') | join }}");
    assert_eq!(render(&own.open().unwrap(), &question("tools", Value::Null)).text(), "Hi");

    let mut lost = Folder::deepseek("V4").open().unwrap();
    lost.report_missing_chat_format("chat_template.jinja".into());
    assert!(matches!(lost.chat(), Err(Error::Io { .. })));
}

#[test]
fn a_chat_json_can_give_kimi_k3s_format_other_efforts() {
    let model = |efforts: Value| {
        let mut chat: Value = CHAT_JSON.replace("<|end|>", "<|end_of_msg|>").parse().unwrap();
        chat["efforts"] = efforts;
        Folder::with_controls(DIALECTS[0]).with("chat.json", chat.to_string()).open().unwrap()
    };
    let (k3, k3_1) = (model(Value::Null), model(json!(["low", "medium", "high", "max"])));
    assert!(render(&k3, &question("reasoning_effort", "medium")).text().contains("effort=high`"));
    for key in ["reasoning_effort", "thinking_effort"] {
        assert!(render(&k3_1, &question(key, "medium")).text().contains("effort=medium`"));
    }
    let error = k3_1.render(&Request::new(&question("thinking_effort", "xhigh"))).unwrap_err();
    assert_eq!(error.to_string(), "thinking_effort: must be low, medium, high or max");
    let error = model(json!(["huge"])).chat().unwrap_err().to_string();
    assert!(error.contains("chat.json") && error.contains("\"huge\" in `efforts`"), "{error}");
}

#[test]
fn each_version_lists_the_efforts_that_it_tells_apart() {
    let expected = [&[][..], &["low", "high", "max"], &["low", "high", "max"]];
    for (model, expected) in VERSIONS.iter().zip(expected) {
        let found = model.capabilities();
        assert!(found.chat && found.tools && found.thinking && found.thinking_switch);
        assert_eq!(Vec::from_iter(found.efforts.iter().map(|effort| effort.as_str())), expected);
    }
}
