//! The prompts of `/v1/completions`: lists of them, control tokens, and filling in the middle.

use std::fs;
use std::ops::ControlFlow;

use serde_json::{Value, json};
use tempfile::TempDir;
use waste_model::format::synth::Shape;
use waste_model::format::{Container, Manifest};
use waste_server::Settings;

use crate::support::*;
use crate::{cached, tiny};

#[test]
fn each_prompt_of_a_list_gets_the_replies_that_it_gets_alone() {
    let server = tiny(Settings::default().parallel(3));
    let fields = json!({"n": 2, "temperature": 2, "seed": 7, "echo": true});
    let request = |prompt| with(with(completion("", 3), fields.clone()), json!({"prompt": prompt}));
    let texts = |reply: &Value| -> Vec<Value> {
        let choices = reply["choices"].as_array().unwrap().iter().enumerate();
        choices
            .inspect(|(i, c)| assert_eq!(c["index"], *i))
            .map(|(_, c)| c["text"].clone())
            .collect()
    };
    let mut alone = texts(&server.client.ask(TEXT, &request(json!("One, two,"))));
    let list = server.client.ask(TEXT, &request(json!(["One, two,", "Red,"])));
    alone.extend(texts(&server.client.ask(TEXT, &request(json!("Red,")))));
    assert_eq!(texts(&list), alone);
    let usage = &list["usage"];
    assert_eq!([&usage["prompt_tokens"], &usage["completion_tokens"]], [9 + 4, 4 * 3]);
    assert_eq!(cached(&list), 9);

    let as_ids = with(request(json!([b"One, two,", b"Red,"])), json!({"stream": true}));
    let events = server.client.post(TEXT, &as_ids).events();
    for (index, text) in alone.iter().enumerate() {
        let own = events.iter().filter(|event| event["choices"][0]["index"] == index);
        assert_eq!(joined(&Vec::from_iter(own.cloned()), "/text"), *text);
    }
}

#[test]
fn each_prompt_has_its_own_room_and_its_own_errors() {
    let dir = container(Shape::TinyGranite);
    let server = Running::start(&dir, &exact().context(12), Settings::default());
    let request = |fields| with(completion("a", 100), fields);
    let reply = server.client.ask(TEXT, &request(json!({"prompt": ["ab", "abcdefghij"]})));
    assert_eq!([0, 1].map(|i| reply["choices"][i]["text"].as_str().unwrap().len()), [10, 2]);
    for (fields, param) in [
        (json!({"prompt": ["a", ""]}), "prompt[1]"),
        (json!({"prompt": [[1], [2], [9999]]}), "prompt[2]"),
        (json!({"prompt": ["a".repeat(12), "a"]}), "prompt[0]"),
        (json!({"prompt": vec!["a"; 65], "n": 2}), "prompt"),
        (json!({"prompt": ["a", "b"], "images": ["x"]}), "images"),
        (json!({"suffix": "b", "echo": true}), "echo"),
        (json!({"suffix": 1}), "suffix"),
        (json!({"suffix": "this model has no tokens for it"}), "suffix"),
        (json!({"parse_special": "yes"}), "parse_special"),
    ] {
        let response = server.client.post(TEXT, &request(fields));
        assert_eq!((response.status, &response.json()["error"]["param"]), (400, &json!(param)));
    }
}

#[test]
fn names_become_control_tokens_only_if_the_request_or_the_server_says_so() {
    let dir = container(Shape::Tiny);
    for default in [false, true] {
        let server = Running::start(&dir, &exact(), Settings::default().parse_special(default));
        for field in [None, Some(false), Some(true)] {
            let request = with(completion("<|open|>Hi", 1), json!({"parse_special": field}));
            let tokens = if field.unwrap_or(default) { 3 } else { 10 };
            assert_eq!(server.client.ask(TEXT, &request)["usage"]["prompt_tokens"], tokens);
        }
        let count = |text| server.client.ask(CHAT, &chat(text, 1))["usage"]["prompt_tokens"].take();
        assert_eq!(count("<|open|>"), count("12345678"));
    }
}

/// A model whose last three control tokens are `markers`.
pub fn with_markers(markers: [&str; 3]) -> TempDir {
    let dir = container(Shape::TinyGranite);
    let path = dir.path().join("specials.json");
    let mut specials: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
    for (special, text) in specials.as_array_mut().unwrap()[3..].iter_mut().zip(markers) {
        special["text"] = text.into();
    }
    fs::write(path, specials.to_string()).unwrap();
    fs::remove_file(dir.path().join("chat.json")).unwrap();
    let mut manifest = Manifest::load(&dir).unwrap();
    manifest.record_checksums(&dir, || ControlFlow::Continue(())).unwrap();
    Container::publish(&dir, manifest).unwrap();
    dir
}

#[test]
fn a_suffix_is_framed_by_the_model_s_own_tokens() {
    for (start, markers) in [
        ("", ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]),
        ("", ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]),
        ("[BOS]", ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]),
    ] {
        let dir = with_markers(markers);
        let server = Running::start(&dir, &exact(), Settings::default());
        let ask = |prompt: &str, fields| {
            let request = with(completion(prompt, 2), json!({"logprobs": 1}));
            server.client.ask(TEXT, &with(request, fields))
        };
        let [prefix, suffix, middle] = markers;
        let filled = ask("def f(", json!({"suffix": "):"}));
        let spelled = format!("{start}{prefix}def f({suffix}):{middle}");
        let spelled = ask(&spelled, json!({"parse_special": true}));
        assert_eq!(filled["choices"], spelled["choices"]);
        assert_eq!(filled["usage"]["prompt_tokens"], cached(&spelled));

        // The user's text cannot name a marker, and a marker ends the middle.
        let id = server.client.ask("/tokenize", &json!({"prompt": prefix}))["tokens"][0].take();
        let ended = ask("", json!({"suffix": middle, "logit_bias": {id.to_string(): 100}}));
        assert_eq!(ended["usage"]["prompt_tokens"], start.len().min(1) + 3 + middle.len());
        let choice = &ended["choices"][0];
        assert_eq!([&choice["text"], &choice["finish_reason"]], ["", "stop"]);
    }
}
