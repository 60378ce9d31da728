//! Agents send their whole history at every step, and only its new tokens are computed.

use serde_json::{Value, json};
use waste_server::Settings;

use crate::agent::*;
use crate::cached;
use crate::dialects::{all_dialects, hermes};
use crate::support::*;

fn question() -> Value {
    json!({"role": "user", "content": "Go"})
}

fn start(model: &Steered) -> Running {
    Running::start(&model.dir, &exact(), Settings::default())
}

fn push(list: &mut Value, items: impl IntoIterator<Item = Value>) {
    list.as_array_mut().unwrap().extend(items);
}

/// Sends a request, and adds the reply and a result to it. The flag drops the thoughts of that reply.
type Step = fn(Client, &mut Value, bool);

fn responses_step(client: Client, request: &mut Value, drops_thoughts: bool) {
    let output = client.ask("/v1/responses", request)["output"].take();
    let [thought, mut call] = serde_json::from_value::<[Value; 2]>(output).unwrap();
    call["arguments"] = respelled(&call["arguments"]);
    let result =
        json!({"type": "function_call_output", "call_id": call["call_id"], "output": "ok"});
    push(&mut request["input"], [thought, call, result].into_iter().skip(drops_thoughts.into()));
}

fn anthropic_step(client: Client, request: &mut Value, drops_thoughts: bool) {
    let content = client.ask("/v1/messages", request)["content"].take();
    let [thought, mut call] = serde_json::from_value::<[Value; 2]>(content).unwrap();
    call["input"] = respelled(&call["input"]);
    let result = json!([{"type": "tool_result", "tool_use_id": call["id"], "content": "ok"}]);
    let blocks = &[thought, call][drops_thoughts.into()..];
    let turns = [
        json!({"role": "assistant", "content": blocks}),
        json!({"role": "user", "content": result}),
    ];
    push(&mut request["messages"], turns);
}

fn ollama_step(client: Client, request: &mut Value, drops_thoughts: bool) {
    let mut message = client.ask("/api/chat", request)["message"].take();
    if drops_thoughts {
        assert!(message["thinking"].take().is_string());
    }
    let arguments = &mut message["tool_calls"][0]["function"]["arguments"];
    *arguments = respelled(arguments);
    let result = json!({"role": "tool", "tool_name": "f", "content": "ok"});
    push(&mut request["messages"], [message, result]);
}

#[test]
fn ten_steps_in_each_protocol_compute_only_their_new_tokens() {
    let model = hermes();
    let (messages, sampling) = (json!([question()]), &model.sampling);
    let responses =
        json!({"input": messages, "tools": [with(tool(), json!({"type": "function"}))]});
    let anthropic = json!({"messages": messages, "max_tokens": 400, "thinking": {"type": "enabled"},
        "tools": [{"name": "f", "input_schema": tool()["parameters"], "strict": true}]});
    let ollama = json!({"model": "any", "messages": messages, "stream": false, "options": sampling,
        "tools": [{"type": "function", "function": tool()}]});
    let protocols: [(Step, _); 4] = [
        (chat_step, model.request(&[question()])),
        (responses_step, with(responses, sampling.clone())),
        (ollama_step, ollama),
        (anthropic_step, with(anthropic, sampling.clone())),
    ];
    for (step, mut request) in protocols {
        let server = start(&model);
        let client = server.client;
        let wasted =
            wasted_tokens(client, 10, |number| step(client, &mut request, number % 2 == 0));
        assert_eq!(wasted, 0.0, "{request}");
    }
}

#[test]
fn each_dialect_reuses_a_reply_that_comes_back_respelled_and_without_thoughts() {
    for (name, model) in all_dialects() {
        let (server, mut request) = (start(&model), model.request(&[question()]));
        if name == "Kimi K3" {
            // Its prompt announces a required call, in a message that the next prompt lacks.
            request["tool_choice"].take();
        }
        let wasted =
            wasted_tokens(server.client, 2, |_| chat_step(server.client, &mut request, true));
        assert_eq!(wasted, 0.0, "{name}");
    }
}

#[test]
fn deepseek_thinks_and_calls_without_a_template_and_its_next_turn_reuses_both() {
    for (name, model) in all_dialects().filter(|(name, _)| name.starts_with("DeepSeek V")) {
        let server = start(&model);
        let mut request = with(model.request(&[question()]), json!({"reasoning_effort": "low"}));
        let wasted =
            wasted_tokens(server.client, 2, |_| chat_step(server.client, &mut request, false));
        let thought = request["messages"][1]["reasoning_content"].as_str().unwrap();
        assert!(thought.starts_with("aa") && wasted == 0.0, "{name}: {thought}, {wasted}");
    }
}

#[test]
fn a_note_about_the_tool_to_call_costs_nothing_before_it() {
    let (_, model) = all_dialects().find(|(name, _)| *name == "Kimi K3").unwrap();
    let floor = waste_server::Server::plan(&model.dir, &exact(), &Settings::default()).unwrap();
    assert!(floor.recurrent_bytes > 0);
    let memory = Settings::default().state_memory(4 * floor.recurrent_bytes);
    let server = Running::start(&model.dir, &exact(), memory);
    let plain = with(model.request(&[question()]), json!({"tool_choice": null, "max_tokens": 1}));
    let mut request =
        with(model.request(&[question()]), json!({"tool_choice": {"function": {"name": "f"}}}));
    chat_step(server.client, &mut request, true);
    let next = server.client.ask(CHAT, &with(request, json!({"max_tokens": 1})));
    let opening = r#"(message role="assistant"|(think|"#.len() as u64;
    let history =
        server.client.ask(CHAT, &plain)["usage"]["prompt_tokens"].as_u64().unwrap() - opening;
    assert!(cached(&next) >= history, "{history} {}", next["usage"]);
}

/// The prompt tokens of a request.
fn prompt_tokens(client: Client, request: &Value) -> u64 {
    let reply = client.ask(CHAT, &with(request.clone(), json!({"max_tokens": 1})));
    reply["usage"]["prompt_tokens"].as_u64().unwrap()
}

#[test]
fn thoughts_return_only_to_the_conversation_that_had_them() {
    let model = hermes();
    let (server, stranger) = (start(&model), start(&model));
    let mut request = model.request(&[question()]);
    chat_step(server.client, &mut request, true);
    assert!(prompt_tokens(server.client, &request) > prompt_tokens(stranger.client, &request));
    for (pointer, value) in [
        ("/messages/0/content", json!("No")),
        ("/messages/1/content", json!("So")),
        ("/messages/1/reasoning_content", json!("Hm")),
        ("/messages/1/tool_calls/0/function/arguments", json!(r#"{"n": 4, "s": "aa"}"#)),
        ("/logit_bias/97", json!(99)),
    ] {
        let mut other = request.clone();
        *other.pointer_mut(pointer).unwrap() = value;
        let [here, there] = [&server, &stranger].map(|server| prompt_tokens(server.client, &other));
        assert_eq!(here, there, "{pointer}");
    }
}

#[test]
fn two_agents_with_the_same_call_keep_their_own_thoughts_also_after_a_restart() {
    let (model, state) = (hermes(), tempfile::tempdir().unwrap());
    let start =
        || Running::start(&model.dir, &exact(), Settings::default().state_dir(state.path()));
    let server = start();
    let first = model.request(&[question()]);
    let mut agents = [first.clone(), with(first, json!({"frequency_penalty": 1}))];
    for request in &mut agents {
        chat_step(server.client, request, true);
        request["messages"][2]["content"] = request["frequency_penalty"].to_string().into();
        chat_step(server.client, request, true);
    }
    let usage = |client: Client, request| {
        let reply = client.ask(CHAT, &with(Value::clone(request), json!({"max_tokens": 1})));
        (reply["usage"]["prompt_tokens"].as_u64().unwrap(), cached(&reply))
    };
    drop(server);
    let server = start();
    let [(short, short_cached), (long, long_cached)] =
        agents.each_ref().map(|r| usage(server.client, r));
    assert!(short < long && short - short_cached == long - long_cached && long - long_cached < 30);
}

#[test]
fn dropped_thoughts_stay_out_where_the_context_has_no_room_for_them() {
    let model = hermes();
    let server = Running::start(&model.dir, &exact().context(256), Settings::default());
    let mut request = with(model.request(&[question()]), json!({"frequency_penalty": 0.2}));
    chat_step(server.client, &mut request, true);
    let with_thoughts = prompt_tokens(server.client, &request);
    request["messages"][2]["content"] = prose(260 - with_thoughts as usize, 1).into();
    assert!(prompt_tokens(server.client, &request) < 230);
}
