//! No prompt is computed twice, and what is reused changes no answer.

use std::ops::ControlFlow;
use std::{fs, thread};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use waste_model::format::synth::{self, Shape};
use waste_model::format::{Container, Manifest};
use waste_server::{Server, Settings};

use crate::support::*;
use crate::{cached, tiny, wait_for};

/// A chat in which the user and the model take turns, and the reply is scored.
fn history(turns: &[String]) -> Value {
    let role = |number: usize| ["user", "assistant"][number % 2];
    let messages =
        turns.iter().enumerate().map(|(i, text)| json!({"role": role(i), "content": text}));
    let fields =
        json!({"messages": messages.collect::<Value>(), "logprobs": true, "top_logprobs": 5});
    with(chat("", 6), fields)
}

fn share(reply: &Value) -> f64 {
    cached(reply) as f64 / reply["usage"]["prompt_tokens"].as_f64().unwrap()
}

#[test]
fn the_next_turn_and_an_edit_reuse_nine_tenths_also_after_a_restart() {
    for shape in [Shape::Tiny, Shape::TinyGranite] {
        let (dir, state) = (container(shape), tempdir().unwrap());
        let start = |settings| Running::start(&dir, &exact(), settings);
        let saving = || start(Settings::default().state_dir(state.path()));
        let mut turns: Vec<_> =
            (1..=4).map(|salt| prose(430, salt)).chain([prose(40, 5)]).collect();

        let server = saving();
        let first = server.client.ask(CHAT, &history(&turns));
        assert!(first["usage"]["prompt_tokens"].as_u64().unwrap() >= 2000);
        assert_eq!(server.client.metric("passes_total"), 6.0);
        let edit =
            |turns: &[String], salt| [&turns[..turns.len() - 1], &[prose(40, salt)]].concat();
        let mut later = vec![history(&edit(&turns, 6))];
        turns.extend([
            first["choices"][0]["message"]["content"].as_str().unwrap().into(),
            prose(30, 7),
        ]);
        later.push(history(&turns));
        let mut replies: Vec<_> =
            later.iter().map(|request| server.client.ask(CHAT, request)).collect();
        // The reply that came back as text is reused too, all but its last token.
        assert!(cached(&replies[1]) + 1 >= first["usage"]["total_tokens"].as_u64().unwrap());

        drop(server);
        later.extend([
            history(&edit(&turns, 8)),
            history(&[&turns[..], &[prose(6, 9), prose(9, 10)]].concat()),
        ]);
        replies.extend(later[2..].iter().map(|request| saving().client.ask(CHAT, request)));
        for (request, reply) in later.iter().zip(replies) {
            let cold = start(Settings::default()).client.ask(CHAT, request);
            assert!(share(&reply) >= 0.9 && cached(&cold) == 0, "{shape:?}: {}", reply["usage"]);
            assert_eq!(reply["choices"], cold["choices"]);
        }
    }
}

#[test]
fn dropped_reasoning_a_vanished_note_and_a_changed_ending_still_hit() {
    let server = tiny(Settings::default());
    let ask = |request: &Value| server.client.ask(CHAT, request);
    let thinks = json!({"thinking": true, "logprobs": false, "top_logprobs": null});
    let first = ask(&with(history(&[prose(300, 1)]), thinks.clone()));
    let next = ask(&with(history(&[prose(300, 1), "Yes.".into(), "So?".into()]), thinks));
    assert_eq!(first["usage"]["prompt_tokens"], cached(&next));

    ask(&with(history(&[prose(300, 2)]), json!({"tool_choice": "none"})));
    assert!(cached(&ask(&history(&[prose(300, 2), "Yes.".into(), "So?".into()]))) > 300);

    server.client.ask(TEXT, &completion(&(prose(600, 3) + "Who?"), 1));
    assert_eq!(cached(&server.client.ask(TEXT, &completion(&(prose(600, 3) + "Why?"), 1))), 512);
}

/// A model with sliding windows. As in gpt-oss, the turns of its prompts end with another token than
/// its replies do. Its template opens a reply with `opening`, and leaves that out of earlier replies.
fn windowed(opening: &str) -> TempDir {
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 2, "hidden_size": 32, "vocab_size": 262,
        "num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 257,
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "use_sliding_window": true, "sliding_window": 50,
    });
    let dir = tempdir().unwrap();
    synth::write(&dir, &config, &Default::default(), 1).unwrap();
    let special = |(text, id)| json!({"id": id, "text": text});
    let specials: Value =
        ["[BOS]", "[EOS]", "<|go|>", "<|stop|>"].into_iter().zip(256..).map(special).collect();
    let template = "{% for m in messages %}<|go|>{{ m.role[0] }}{{ m.content }}<|stop|>{% endfor %}\
                    {% if add_generation_prompt %}<|go|>aOPENING{% endif %}";
    let path = |name| dir.path().join(name);
    fs::write(path("specials.json"), specials.to_string()).unwrap();
    fs::write(path("chat_template.jinja"), template.replace("OPENING", opening)).unwrap();
    fs::remove_file(path("chat.json")).unwrap();
    let mut manifest = Manifest::load(&dir).unwrap();
    manifest.record_checksums(&dir, || ControlFlow::Continue(())).unwrap();
    Container::publish(&dir, manifest).unwrap();
    dir
}

#[test]
fn a_sliding_window_goes_on_after_a_rewritten_reply_or_an_edit_also_after_a_restart() {
    // A turn has three tokens besides its text, and two open a reply.
    for (opening, kept) in [("", 305), ("Hmm", 304)] {
        let (dir, state) = (windowed(opening), tempdir().unwrap());
        let start = |settings| Running::start(&dir, &exact(), settings);
        let reused = |turns: &[String]| {
            let saving = start(Settings::default().state_dir(state.path()));
            let [reply, cold] = [saving, start(Settings::default())]
                .map(|server| server.client.ask(CHAT, &history(turns)));
            assert_eq!(reply["choices"], cold["choices"]);
            cached(&reply)
        };
        assert_eq!(reused(&[prose(300, 1)]), 0);
        // The reply comes back as other tokens, as it does when a template drops its reasoning.
        let chat = |salt| [prose(300, 1), prose(200, 2).to_uppercase(), prose(20, salt)];
        assert_eq!([3, 4].map(|salt| reused(&chat(salt))), [kept, 303 + 203]);
    }
}

#[test]
fn at_the_floor_of_the_budget_a_full_context_is_still_reused() {
    for shape in [Shape::Tiny, Shape::TinyGranite] {
        let (dir, options) = (container(shape), exact().context(256));
        let floor = Server::plan(&dir, &options, &Settings::default()).unwrap().floor_bytes;
        let server = Running::start(&dir, &options.budget(floor), Settings::default());
        let reply = server.client.ask(TEXT, &completion(&prose(230, 1), 5));
        let longer = prose(230, 1) + reply["choices"][0]["text"].as_str().unwrap() + "more";
        assert_eq!(cached(&server.client.ask(TEXT, &completion(&longer, 5))), 234);
    }
}

#[test]
fn eight_clients_share_passes_and_each_gets_its_own_answer() {
    let request = |salt| with(completion(&prose(5 + 9 * salt, salt), 150), json!({"logprobs": 2}));
    let ask = move |client: Client, salt| client.ask(TEXT, &request(salt))["choices"].take();
    let alone = tiny(Settings::default());
    let expected: Vec<_> = (0..8).map(|salt| ask(alone.client, salt)).collect();
    // With too little memory for all, the younger ones wait with their state whole.
    // With a folder as well, the writers borrow their sessions.
    let (state, tight) = (tempdir().unwrap(), Settings::default().state_memory(0));
    for settings in [Settings::default(), tight.clone(), tight.state_dir(state.path())] {
        let server = tiny(settings);
        let clients: Vec<_> =
            (0..8).map(|salt| thread::spawn(move || ask(server.client, salt))).collect();
        assert!(
            clients.into_iter().map(|client| client.join().unwrap()).eq(expected.iter().cloned())
        );
        let counts =
            |client: Client| ["passes_total", "pass_tokens_total"].map(|name| client.metric(name));
        let ([passes, tokens], [passes_alone, tokens_alone]) =
            (counts(server.client), counts(alone.client));
        assert!(passes < passes_alone && tokens == tokens_alone);
    }
}

#[test]
fn a_prompt_that_is_being_computed_is_waited_for() {
    let server = tiny(Settings::default());
    let request = completion(&prose(900, 1), 1).to_string();
    let streams = [(); 3].map(|()| server.client.start(TEXT, &request));
    assert_eq!(
        streams.map(|stream| Response::of(stream).json()).iter().map(cached).sum::<u64>(),
        1800
    );
}

#[test]
fn a_retry_goes_on_from_the_layer_where_its_client_left() {
    for stream in [true, false] {
        let server = tiny(Settings::default());
        let client = server.client;
        // A running reply makes the prompt pause, which shows that it has begun.
        let rival = client.post(TEXT, &with(completion("x", 4000), json!({"stream": true})));
        let request = with(completion(&prose(2000, 1), 2), json!({"logprobs": 3}));
        let first =
            client.start(TEXT, with(request.clone(), json!({"stream": stream})).to_string());
        wait_for(client, "pauses_total", |pauses| pauses > 0.0);
        drop((first, rival));
        wait_for(client, "replies_running", |running| running == 0.0);
        assert_eq!(client.metric("replies_abandoned_total"), 2.0);

        let retry = client.ask(TEXT, &request);
        assert!(cached(&retry) >= 500, "{}", retry["usage"]);
        assert_eq!(
            retry["choices"],
            tiny(Settings::default()).client.ask(TEXT, &request)["choices"]
        );
    }
}

#[test]
fn the_layers_of_a_batch_outlast_a_shutdown_whether_or_not_the_client_has_left() {
    let dir = container(Shape::Tiny);
    let request = with(completion(&prose(2000, 1), 2), json!({"logprobs": 3}));
    let start = |settings| Running::start(&dir, &exact().chunk(2000), settings);
    let expected = start(Settings::default()).client.ask(TEXT, &request)["choices"].take();
    for has_left in [false, true] {
        let state = tempdir().unwrap();
        let saving = || start(Settings::default().state_dir(state.path()));
        let server = saving();
        // A running reply makes the prompt pause, which shows that it has done a layer.
        let rival = server.client.post(TEXT, &with(completion("x", 4000), json!({"stream": true})));
        let mut first = Some(server.client.start(TEXT, request.to_string()));
        wait_for(server.client, "pauses_total", |pauses| pauses > 0.0);
        drop(rival);
        if first.take_if(|_| has_left).is_some() {
            wait_for(server.client, "replies_running", |running| running == 0.0);
        }
        drop((server, first));

        let retry = saving().client.ask(TEXT, &request);
        assert!(cached(&retry) >= 500, "{}", retry["usage"]);
        assert_eq!(retry["choices"], expected);
    }
}

#[test]
fn a_prompt_that_waits_for_another_goes_on_from_the_batch_where_they_part() {
    let dir = container(Shape::Tiny);
    let server = Running::start(&dir, &exact().chunk(32), Settings::default());
    let prompts = [prose(320, 1), prose(110, 1) + "?"];
    let reply = server.client.ask(TEXT, &with(completion("", 1), json!({"prompt": prompts})));
    assert_eq!(cached(&reply), 96);
}

#[test]
fn a_later_prompt_finds_a_state_in_the_middle_of_a_long_message() {
    let dir = container(Shape::Tiny);
    let server = Running::start(&dir, &exact().chunk(275), Settings::default());
    server.client.ask(TEXT, &completion(&prose(2200, 1), 1));
    let reply = server.client.ask(TEXT, &completion(&(prose(1950, 1) + "?"), 1));
    assert_eq!(cached(&reply), 7 * 275);
}

#[test]
fn a_retry_gets_the_tokens_that_were_generated_already() {
    let server = tiny(Settings::default());
    let client = server.client;
    let request = |tokens| with(completion("Once", tokens), json!({"temperature": 1, "seed": 3}));
    let first = client.start(TEXT, request(4000).to_string());
    wait_for(client, "generated_tokens_total", |tokens| tokens >= 20.0);
    drop(first);
    wait_for(client, "replies_running", |running| running == 0.0);

    let (done, passes) =
        (client.metric("generated_tokens_total") as usize, client.metric("passes_total"));
    let retry = client.ask(TEXT, &request(done + 3));
    assert_eq!(client.metric("passes_total"), passes + 3.0);
    assert_eq!(
        retry["choices"],
        tiny(Settings::default()).client.ask(TEXT, &request(done + 3))["choices"]
    );
}

#[test]
fn a_prompt_that_nobody_comes_back_for_gives_way_to_checkpoints() {
    let (dir, options) = (container(Shape::TinyGranite), exact().context(40_000));
    let floor = Server::plan(&dir, &options, &Settings::default()).unwrap().floor_bytes;
    let server = Running::start(&dir, &options.budget(floor + (8 << 20)), Settings::default());
    let client = server.client;
    let rival = client.post(TEXT, &with(completion("x", 900), json!({"stream": true})));
    let long = client.start(TEXT, completion(&prose(30_000, 1), 1).to_string());
    wait_for(client, "pauses_total", |pauses| pauses > 0.0);
    drop((long, rival));
    wait_for(client, "replies_running", |running| running == 0.0);
    for salt in 2.. {
        if client.metric("state_bytes") == 0.0 {
            break;
        }
        assert!(salt < 40);
        client.ask(TEXT, &completion(&format!("{salt}{}", prose(300, salt)), 1));
    }
}
