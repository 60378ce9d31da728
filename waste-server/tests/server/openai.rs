//! What each route and each field of OpenAI's protocol does.

use std::collections::HashSet;
use std::ops::ControlFlow;

use serde_json::{Value, json};
use waste_model::tokenizer::Request;
use waste_model::{Distribution, Generation, Generator, Model, Sampling};
use waste_server::Settings;

use crate::support::*;
use crate::{cached, tiny};

fn text(client: Client, request: &Value) -> String {
    client.ask(TEXT, request)["choices"][0]["text"].as_str().unwrap().into()
}

#[test]
fn the_get_routes_describe_the_model() {
    let settings = Settings::default().model_id("owner/my model");
    let server = crate::tiny_with(&exact().context(4096), settings);
    let client = server.client;
    assert_eq!(client.get("/health/?x=1").json()["model"], "owner/my model");
    let model = client.get("/v1/models").json()["data"][0].take();
    assert_eq!((&model["owned_by"], &model["waste"]["ctx_max"]), (&json!("waste"), &json!(4096)));
    assert_eq!(client.get("/v1/models/owner/my%20model/").json(), model);
    for path in ["/nowhere", "/v1/models/other", "/v1/models/%ff"] {
        let response = client.get(path);
        assert_eq!(
            (response.status, &response.json()["error"]["type"]),
            (404, &json!("not_found_error"))
        );
    }
    assert_eq!(client.metric(r#"http_responses_total{status="404"}"#), 3.0);
    for (line, allowed) in [
        ("GET /v1/chat/completions", "post"),
        ("PUT /tokenize/", "post"),
        ("POST /v1/models", "get,head"),
        ("DELETE /health", "get,head"),
    ] {
        let response = Response::of(client.send(line, "", b""));
        assert!(response.head.contains(&format!("\nallow: {allowed}\r")), "{}", response.head);
        assert_eq!(response.status, 405);
        assert_eq!(response.json()["error"]["type"], "invalid_request_error");
    }
}

#[test]
fn options_that_cannot_change_the_answer_are_taken() {
    let server = tiny(Settings::default());
    let harmless = json!({
        "model": "any", "user": "u", "safety_identifier": "s", "metadata": {"k": "v"}, "store": true,
        "service_tier": "flex", "prompt_cache_key": "k", "prompt_cache_retention": "24h",
        "prompt_cache_options": {"mode": "explicit"}, "modalities": ["text"], "verbosity": "medium",
        "prediction": {"type": "content", "content": "Hello"}, "parallel_tool_calls": true,
        "stream_options": {"include_obfuscation": false}, "functions": [], "function_call": "auto",
        "best_of": 1, "logprobs": false, "suffix": "",
    });
    for (path, request) in [(CHAT, chat("Hi", 2)), (TEXT, completion("Hi", 2))] {
        let plain = server.client.ask(path, &request);
        let adorned = server.client.ask(path, &with(request, harmless.clone()));
        assert_eq!(adorned["choices"], plain["choices"]);
    }
}

#[test]
fn a_custom_tool_is_called_with_text() {
    let server = tiny(Settings::default());
    let format = json!({"type": "grammar", "grammar": {"syntax": "regex", "definition": "on"}});
    let tool = json!({"type": "custom", "custom": {"name": "light", "format": format}});
    let choice = json!({"type": "custom", "custom": {"name": "light"}});
    let request = with(chat("Hi", 400), json!({"tools": [tool], "tool_choice": choice}));
    let whole = server.client.ask(CHAT, &request)["choices"][0]["message"]["tool_calls"][0].take();
    let expected = json!({"name": "light", "input": "on"});
    assert_eq!((&whole["type"], &whole["custom"]), (&json!("custom"), &expected));
    let events = server.client.post(CHAT, &with(request, json!({"stream": true}))).events();
    assert_eq!(joined(&events, "/delta/tool_calls/0/custom/input"), "on");
}

#[test]
fn a_request_with_functions_gets_a_function_call() {
    let server = tiny(Settings::default());
    let parameters = json!({"type": "object", "properties": {"on": {"const": true}},
        "required": ["on"], "additionalProperties": false});
    let functions = json!([{"name": "dim"}, {"name": "light", "parameters": parameters}]);
    let fields = json!({"functions": functions, "function_call": {"name": "light"}});
    let request = with(chat("Hi", 400), fields);
    let choice = server.client.ask(CHAT, &request)["choices"][0].take();
    let (message, call) = (&choice["message"], &choice["message"]["function_call"]);
    assert_eq!([&choice["finish_reason"], &call["name"]], ["function_call", "light"]);
    let arguments = call["arguments"].as_str().unwrap();
    assert_eq!(arguments.parse::<Value>().unwrap(), json!({"on": true}));
    assert!(message["content"].is_null() && message.get("tool_calls").is_none());

    let events = server.client.post(CHAT, &with(request, json!({"stream": true}))).events();
    assert_eq!(joined(&events, "/delta/function_call/name"), "light");
    assert_eq!(joined(&events, "/delta/function_call/arguments"), arguments);
    assert_eq!(joined(&events, "/finish_reason"), "function_call");
}

#[test]
fn a_seeded_chat_is_the_library_s_reply_to_the_rendered_prompt() {
    let server = tiny(Settings::default());
    let fields = json!({"temperature": 1.5, "top_k": 9, "top_p": 0.9, "seed": -3,
        "presence_penalty": 0.5, "frequency_penalty": 1});
    let request = with(chat("<|end_of_msg|> stays text", 24), fields);
    let reply = server.client.ask(CHAT, &request);

    let model = Model::open(&server.dir, &exact()).unwrap();
    let prompt = model.tokenizer().unwrap().render(&Request::new(&request)).unwrap().into_ids();
    let sampling = Sampling::new().temperature(1.5).top_k(9).top_p(0.9).seed(u64::MAX - 2);
    let sampling = (97..=122).fold(sampling.penalties(0.5, 1.0), |all, id| all.bias(id, 100.0));
    let generation = Generation::new().sampling(sampling).max_tokens(24);
    let go_on = |_: waste_model::ReplyDelta| ControlFlow::Continue(());
    let expected = Generator::new(&model).unwrap().generate(&prompt, &generation, &mut (), go_on);
    let message = json!({"role": "assistant", "content": expected.unwrap().text, "refusal": null});
    let choice =
        json!({"index": 0, "message": message, "logprobs": null, "finish_reason": "length"});
    assert_eq!(reply["choices"], json!([choice]));
    assert_eq!(reply["usage"]["total_tokens"], prompt.len() + 24);
    assert_eq!(reply["id"].as_str().unwrap().len(), "chatcmpl-".len() + 24);
}

#[test]
fn a_stream_has_the_same_text_in_whole_characters_and_then_its_totals() {
    let server = tiny(Settings::default());
    // Bytes that make up two-byte characters, or fail to.
    let bytes = json!({"logit_bias": {"195": 100, "169": 100}, "temperature": 2, "seed": 1});
    let request = with(chat("Hi", 30), bytes);
    let whole = server.client.ask(CHAT, &request);
    let streaming = json!({"stream": true, "stream_options": {"include_usage": true}});
    let events = server.client.post(CHAT, &with(request, streaming)).events();
    let text = joined(&events, "/delta/content");
    assert!(text.contains('é') && text == whole["choices"][0]["message"]["content"]);

    let [first, .., end, usage] = &events[..] else { panic!("{events:?}") };
    assert_eq!(first["choices"][0]["delta"], json!({"role": "assistant", "content": ""}));
    assert_eq!(end["choices"][0]["finish_reason"], "length");
    assert_eq!(usage["usage"]["prompt_tokens"], cached(usage));
    assert_eq!((&usage["choices"], &usage["waste"]["tokens_generated"]), (&json!([]), &json!(60)));
    let has_null_usage = |event: &Value| event.get("usage") == Some(&Value::Null);
    assert!(events[..events.len() - 1].iter().all(has_null_usage));
    assert!(
        events.iter().all(|e| e["id"] == first["id"] && e["object"] == "chat.completion.chunk")
    );
}

#[test]
fn every_chunk_has_a_choice_unless_usage_is_asked_for() {
    let server = tiny(Settings::default());
    for (path, request) in [(CHAT, chat("Say hello.", 3)), (TEXT, completion("Hello", 3))] {
        let request = with(request, json!({"stream": true, "n": 2}));
        let events = server.client.post(path, &request).events();
        for (number, event) in (1..).zip(&events) {
            assert!(event["choices"][0].is_object() && event.get("usage").is_none(), "{event}");
            assert_eq!(event.get("waste").is_some(), path == CHAT && number == events.len());
        }
    }
}

#[test]
fn a_reply_that_ends_before_any_text_has_an_empty_string() {
    let server = tiny(Settings::default());
    let request = with(chat("Hi", 2), json!({"thinking": true}));
    let message = server.client.ask(CHAT, &request)["choices"][0]["message"].take();
    assert_eq!((&message["content"], message.get("tool_calls")), (&json!(""), None));
}

#[test]
fn thinking_follows_the_request_and_then_the_server() {
    let (on, off) = (tiny(Settings::default()), tiny(Settings::default().thinking(false)));
    let cases = [
        (&on, json!({}), true),
        (&off, json!({}), false),
        (&on, json!({"reasoning_effort": "None"}), false),
        (&off, json!({"reasoning": {"effort": "MEDIUM"}}), true),
        (&off, json!({"thinking": true}), true),
        (&on, json!({"thinking": {"type": "disabled"}}), false),
        (&on, json!({"enable_thinking": false}), false),
        (&on, json!({"chat_template_kwargs": {"enable_thinking": false}}), false),
        (&off, json!({"chat_template_kwargs": {"thinking": true}}), true),
    ];
    for (server, fields, thinks) in cases {
        // A stop text is looked for in the answer alone.
        let stops: Vec<_> = ('a'..='z').collect();
        let request = with(with(chat("Hi", 3), json!({"thinking": null, "stop": stops})), fields);
        let choice = server.client.ask(CHAT, &request)["choices"][0].take();
        assert_eq!(
            choice["message"]["reasoning_content"].as_str().map(str::len),
            thinks.then_some(3)
        );
        assert_eq!(choice["finish_reason"], if thinks { "length" } else { "stop" });
    }
}

#[test]
fn the_earliest_stop_ends_the_text_and_its_scores() {
    let server = tiny(Settings::default());
    let request = with(completion("Once", 20), json!({"frequency_penalty": 2, "logprobs": 0}));
    let full = text(server.client, &request);
    let (early, late) = (&full[6..9], &full[12..14]);
    let expected = &full[..full.find(early).min(full.find(late)).unwrap()];
    let request = with(request, json!({"stop": ["", late, early]}));
    let choice = server.client.ask(TEXT, &request)["choices"][0].take();
    assert_eq!((&choice["text"], &choice["finish_reason"]), (&json!(expected), &json!("stop")));
    assert_eq!(choice["logprobs"]["text_offset"], json!(Vec::from_iter(0..expected.len())));
    let events = server.client.post(TEXT, &with(request, json!({"stream": true}))).events();
    assert_eq!(joined(&events, "/text"), expected);
}

#[test]
fn logprobs_are_the_model_s_own_before_any_bias() {
    let server = tiny(Settings::default());
    let request = with(chat("Hi", 1), json!({"logprobs": true, "top_logprobs": 3}));
    let entry = server.client.ask(CHAT, &request)["choices"][0]["logprobs"]["content"][0].take();

    let model = Model::open(&server.dir, &exact()).unwrap();
    let (tokenizer, mut session) = (model.tokenizer().unwrap(), model.session().unwrap());
    let prompt = tokenizer.render(&Request::new(&request)).unwrap();
    let distribution = Distribution::new(model.eval(&mut session, prompt.ids(), &mut ()).unwrap());
    let chosen = entry["bytes"][0].as_u64().unwrap() as usize;
    let listed = entry["top_logprobs"].as_array().unwrap();
    assert_eq!(listed.len(), 3);
    for (found, id) in listed.iter().zip(distribution.likeliest(3)).chain([(&entry, chosen)]) {
        assert_eq!(found["bytes"], json!(tokenizer.token_bytes(id as u32).unwrap_or_default()));
        assert!(
            (found["logprob"].as_f64().unwrap() - distribution.log_probability(id)).abs() < 1e-5
        );
    }
}

#[test]
fn several_replies_differ_and_share_one_prompt() {
    let server = tiny(Settings::default().parallel(3));
    let request = with(completion(&prose(50, 1), 8), json!({"temperature": 2, "seed": 5}));
    let reply = server.client.ask(TEXT, &with(request.clone(), json!({"n": 5})));
    assert_eq!(server.client.metric("pass_tokens_total"), 50.0 + 5.0 * 7.0);
    let texts: HashSet<_> =
        reply["choices"].as_array().unwrap().iter().map(|c| &c["text"]).collect();
    assert_eq!(
        (texts.len(), &reply["usage"]["completion_tokens"], cached(&reply)),
        (5, &json!(40), 0)
    );
    assert_eq!(reply["choices"][0]["text"], text(server.client, &request));
}

#[test]
fn a_prompt_may_be_a_list_or_ids_and_be_echoed() {
    let server = tiny(Settings::default());
    let plain = text(server.client, &completion("Hi", 4));
    for prompt in [json!(["Hi"]), json!([72, 105]), json!([[72, 105]])] {
        let request = with(completion("", 4), json!({"prompt": prompt, "echo": true}));
        assert_eq!(text(server.client, &request), format!("Hi{plain}"));
    }
}

#[test]
fn limits_are_lowered_to_the_room_and_the_model_may_end_sooner() {
    let dir = container(waste_model::format::synth::Shape::TinyGranite);
    let server = Running::start(&dir, &exact().context(12), Settings::default().max_tokens(3));
    let cases = [
        (json!({"max_tokens": null}), 3, "length"),
        (json!({"max_tokens": u64::MAX}), 10, "length"),
        (json!({"max_tokens": 2, "max_completion_tokens": null}), 2, "length"),
        (json!({"max_tokens": 2, "max_completion_tokens": 5}), 5, "length"),
        (json!({"logit_bias": {"287": 100}}), 1, "stop"),
    ];
    for (fields, tokens, reason) in cases {
        let reply = server.client.ask(TEXT, &with(completion("Hi", 9), fields));
        assert_eq!(reply["usage"]["completion_tokens"], tokens);
        assert_eq!(reply["choices"][0]["finish_reason"], reason);
    }
}

#[test]
fn a_lone_reply_that_repeats_itself_takes_fewer_passes_and_is_the_same() {
    let dir = container(waste_model::format::synth::Shape::Tiny);
    let request = |prompt: &str| {
        let more = json!({"logit_bias": {"97": 10}, "temperature": 1, "seed": 3, "logprobs": 2});
        with(completion(prompt, 30), more)
    };
    let [(plain, all), (drafted, fewer)] = [false, true].map(|drafts| {
        let running = Running::start(&dir, &exact().drafts(drafts), Settings::default());
        let ask = |prompt: &str| running.client.ask(TEXT, &request(prompt))["choices"].take();
        let (prompt, first) = ("a".repeat(30), ask(&"a".repeat(30)));
        let second = ask(&(prompt + first[0]["text"].as_str().unwrap()));
        ([first, second], running.client.metric("passes_total"))
    });
    assert!(plain == drafted && fewer < all, "{fewer} passes of {all}");
}

#[test]
fn the_generation_config_gives_stops_and_defaults_that_fields_override_singly() {
    let plain = tiny(Settings::default());
    let dir = container(waste_model::format::synth::Shape::Tiny);
    let config = json!({"eos_token_id": [33], "temperature": 1.5, "top_k": 9, "top_p": 0.9});
    std::fs::write(dir.path().join("generation_config.json"), config.to_string()).unwrap();
    let tuned = Running::start(&dir, &exact(), Settings::default());
    let ask = |client: Client, fields| {
        client.ask(CHAT, &with(with(chat("Hi", 16), json!({"seed": 1})), fields))["choices"][0]
            .take()
    };
    let spelled =
        |top_k| ask(plain.client, json!({"temperature": 1.5, "top_k": top_k, "top_p": 0.9}));
    assert_eq!(ask(tuned.client, json!({})), spelled(9));
    assert_eq!(ask(tuned.client, json!({"top_k": 3})), spelled(3));
    assert_eq!(ask(tuned.client, json!({"temperature": 0})), ask(plain.client, json!({})));
    assert_ne!(spelled(9), spelled(3));
    let stopped = ask(tuned.client, json!({"logit_bias": {"33": 100}}));
    assert_eq!(stopped["finish_reason"], "stop");
    assert_eq!(stopped["message"]["content"].as_str().unwrap_or_default(), "");
}
