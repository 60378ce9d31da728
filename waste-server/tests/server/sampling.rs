//! The fields that say how tokens are chosen and whether the model thinks, and the server's defaults
//! for them.

use std::ops::ControlFlow;

use serde_json::{Value, json};
use waste_model::tokenizer::Effort;
use waste_model::{Generation, Generator, Model, Sampling};
use waste_server::Settings;

use crate::support::*;
use crate::tiny;

/// A server of a model that cannot think, with a context of 160 positions.
fn plain(settings: Settings) -> (Running, tempfile::TempDir) {
    let dir = crate::grammars::granite();
    (Running::start(&dir, &exact().context(160), settings), dir)
}

fn hello(fields: Value) -> Value {
    with(with(chat("Hi", 2), json!({"thinking": null})), fields)
}

fn text(client: Client, fields: Value) -> Value {
    client.ask(TEXT, &with(completion("abcabc", 12), fields))["choices"][0]["text"].take()
}

fn refusal(client: Client, request: &Value) -> Value {
    let response = client.post(CHAT, request);
    assert_eq!(response.status, 400, "{request}");
    response.json()["error"].take()
}

fn thinks(client: Client, fields: Value) -> bool {
    client.ask(CHAT, &hello(fields))["choices"][0]["message"]["reasoning_content"].is_string()
}

#[test]
fn each_field_samples_as_the_library_does_and_overrides_one_default() {
    let defaults = |sampling: Sampling| sampling.temperature(2.0).seed(5).repeat_last_n(2);
    let (server, dir) = plain(Settings::default().sampling(defaults));
    let model = Model::open(&dir, &exact()).unwrap();
    let base = || (97..123).fold(defaults(Sampling::new()), |all, id| all.bias(id, 100.0));
    let mut seen = Vec::new();
    for (fields, sampling) in [
        (json!({}), base()),
        (json!({"min_p": 0.9}), base().min_p(0.9)),
        (json!({"typical_p": 0.3}), base().typical_p(0.3)),
        (json!({"repeat_penalty": 1.5}), base().repeat_penalty(1.5)),
        (json!({"repetition_penalty": 1.5}), base().repeat_penalty(1.5).repeat_last_n(99)),
    ] {
        let generation = Generation::new().sampling(sampling).max_tokens(12);
        let (prompt, go_on) = (b"abcabc".map(u32::from), ControlFlow::Continue(()));
        let reply =
            Generator::new(&model).unwrap().generate(&prompt, &generation, &mut (), |_| go_on);
        let expected = reply.unwrap().text;
        assert_eq!(text(server.client, fields.clone()), expected, "{fields}");
        assert!(!seen.contains(&expected), "{fields} has no effect");
        seen.push(expected);
    }
    let off = json!({"top_k": -1, "top_p": -1, "min_p": -1, "typical_p": -1, "repeat_penalty": -1,
        "mirostat": 0, "top_n_sigma": -1});
    assert_eq!(text(server.client, off), seen[0]);
    assert_eq!(text(server.client, json!({"repeat_penalty": 1.5, "repeat_last_n": 0})), seen[0]);
    assert_eq!(text(server.client, json!({"repeat_penalty": 1.5, "repeat_last_n": -1})), seen[4]);
    assert_ne!(text(server.client, json!({"seed": -1})), text(server.client, json!({"seed": -1})));
    server.client.ask(CHAT, &hello(json!({"min_p": 0.05, "repeat_penalty": 1.1})));

    for (name, value) in [
        ("min_p", json!(1.5)),
        ("typical_p", json!(-2)),
        ("repetition_penalty", json!("1")),
        ("repeat_last_n", json!(0.5)),
        ("logit_bias", json!([["a", 1]])),
        ("dry_multiplier", json!(0.8)),
    ] {
        assert_eq!(refusal(server.client, &hello(json!({name: value})))["param"], name);
    }
}

#[test]
fn a_field_of_another_server_is_refused_only_if_it_could_change_the_reply() {
    let server = tiny(Settings::default());
    let plain = server.client.ask(CHAT, &chat("Hi", 2));
    for (name, idle, change) in [
        ("top_a", json!({"top_a": 0.2}), json!({"temperature": 1})),
        ("top_n_sigma", json!({"top_n_sigma": 1}), json!({"temperature": 1})),
        ("tfs_z", json!({"tfs_z": 0.9}), json!({"temperature": 1})),
        ("mirostat", json!({"mirostat": false}), json!({"mirostat": true})),
        (
            "xtc_probability",
            json!({"xtc_probability": 0.5, "xtc_threshold": 1}),
            json!({"xtc_threshold": 0.1}),
        ),
        (
            "dry_multiplier",
            json!({"dry_multiplier": 0.8, "dry_penalty_last_n": 0}),
            json!({"dry_penalty_last_n": -1}),
        ),
        (
            "include_stop_str_in_output",
            json!({"include_stop_str_in_output": true, "prompt_logprobs": 0, "chat_template": ""}),
            json!({"stop": "x"}),
        ),
        (
            "truncate_prompt_tokens",
            json!({"truncate_prompt_tokens": -1}),
            json!({"truncate_prompt_tokens": 2}),
        ),
    ] {
        let request = with(chat("Hi", 2), idle);
        assert_eq!(server.client.ask(CHAT, &request)["choices"], plain["choices"], "{name}");
        assert_eq!(refusal(server.client, &with(request, change))["param"], name);
    }
}

#[test]
fn only_the_context_ends_a_reply_without_a_limit_that_ignores_the_end_of_text() {
    let (server, dir) = plain(Settings::default().max_tokens(3));
    let model = Model::open(&dir, &exact()).unwrap();
    let eos = (0..).find(|&id| model.is_eos(id)).unwrap();
    let request =
        with(chat(&prose(100, 1), 1), json!({"max_tokens": -1, "logit_bias": [[eos, 100]]}));
    assert_eq!(server.client.ask(CHAT, &request)["usage"]["completion_tokens"], 1);
    let reply = server.client.ask(CHAT, &with(request, json!({"ignore_eos": true})));
    assert_eq!(reply["usage"]["total_tokens"], 160);
    assert!(reply["usage"]["completion_tokens"].as_u64() > Some(3), "{reply}");
}

#[test]
fn every_spelling_turns_thinking_on_and_off() {
    let (on, off) = (tiny(Settings::default()), tiny(Settings::default().thinking(false)));
    let (plain, _dir) = plain(Settings::default().always_think(Some(Effort::High)));
    for fields in [
        json!({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}),
        json!({"thinking": {"type": "enabled", "budget_tokens": 0}}),
        json!({"enable_thinking": false}),
        json!({"think": false}),
        json!({"reasoning": false}),
        json!({"reasoning": {"enabled": false}}),
        json!({"reasoning": {"effort": "none", "summary": "auto"}}),
        json!({"reasoning_budget": 0}),
        json!({"disable_reasoning": true}),
        json!({"chat_template_kwargs": {"thinking": false}}),
        json!({"chat_template_kwargs": {"enable_thinking": "False"}}),
    ] {
        assert!(!thinks(on.client, fields.clone()) && !thinks(plain.client, fields));
    }
    for (fields, param) in [
        (json!({"thinking": {"type": "enabled", "budget_tokens": 1024}}), Some("thinking.type")),
        (json!({"enable_thinking": true}), None),
        (json!({"think": "low"}), Some("think")),
        (json!({"reasoning": {"enabled": true}}), None),
        (json!({"reasoning_effort": "high"}), Some("reasoning_effort")),
        (json!({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}), None),
    ] {
        assert!(thinks(off.client, fields.clone()), "{fields}");
        match param {
            Some(param) => assert_eq!(refusal(plain.client, &hello(fields))["param"], param),
            None => assert!(!thinks(plain.client, fields)),
        }
    }
    let undecided = json!({"reasoning_effort": "default", "reasoning_budget": -1});
    assert!(thinks(on.client, undecided.clone()) && !thinks(off.client, undecided));
    for wrong in [json!({"type": "maybe"}), json!({"enabled": false})] {
        assert_eq!(
            refusal(on.client, &hello(json!({"thinking": wrong})))["param"],
            "thinking.type"
        );
    }
}

#[test]
fn the_server_s_system_text_and_effort_hold_unless_a_request_has_its_own() {
    let bare = tiny(Settings::default());
    let tuned = tiny(Settings::default().system("Be brief.").always_think(Some(Effort::Low)));
    let ask = |client: Client, fields| {
        let reply = client.ask(CHAT, &hello(fields));
        (reply["usage"]["prompt_tokens"].clone(), reply["choices"].clone())
    };
    let spelled = |system: &str, effort: &str| {
        let messages =
            json!([{"role": "system", "content": system}, {"role": "user", "content": "Hi"}]);
        json!({"messages": messages, "reasoning_effort": effort})
    };
    let expected = ask(bare.client, spelled("Be brief.", "low"));
    assert_eq!(ask(tuned.client, json!({})), expected);
    assert_eq!(ask(tuned.client, json!({"think": true})), expected);
    assert_eq!(ask(tuned.client, spelled("No.", "none")), ask(bare.client, spelled("No.", "none")));
    let error = refusal(tuned.client, &json!({"messages": [{"role": "user", "content": "Hi"}, 7]}));
    assert_eq!(error["param"], "messages[1]");
}

#[test]
fn a_grammar_holds_the_answer_and_not_the_thoughts() {
    let (server, (plain, _dir)) = (tiny(Settings::default()), plain(Settings::default()));
    let grammar = json!({"grammar": "root ::= \"(\" root \")\" | \"ok\"", "max_tokens": 60});
    assert_eq!(text(plain.client, grammar.clone()), "ok");
    for client in [server.client, plain.client] {
        let request = with(with(chat("Hi", 1), grammar.clone()), json!({"ignore_eos": true}));
        let choice = client.ask(CHAT, &request)["choices"][0].take();
        assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], ["ok", "stop"]);
    }
    let free = server.client.ask(CHAT, &hello(json!({"max_tokens": 4})));
    let held = server.client.ask(CHAT, &hello(with(grammar.clone(), json!({"max_tokens": 4}))));
    assert_eq!(held["choices"], free["choices"]);

    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    for (fields, cause) in [
        (json!({"grammar": "root ::= \"a\"\n  b"}), "line 2, column 3: there is no rule `b`"),
        (with(grammar.clone(), json!({"tools": tools})), "`tools`"),
        (with(grammar, json!({"response_format": {"type": "json_object"}})), "`response_format`"),
    ] {
        let error = refusal(server.client, &hello(fields));
        assert!(error["param"] == "grammar" && error["message"].as_str().unwrap().contains(cause));
    }
}
