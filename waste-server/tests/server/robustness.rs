//! How the server behaves when work is slow, piles up, fails or must stop.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};
use waste_server::Settings;

use crate::support::*;
use crate::{cached, tiny, wait_for};

/// A reply that outlasts any test.
fn endless() -> Value {
    with(completion("x", 4000), json!({"stream": true, "n": 100, "temperature": 1}))
}

#[test]
fn a_waiting_request_gets_headers_and_keep_alives_and_a_full_queue_says_so() {
    let server =
        tiny(Settings::default().parallel(1).queue(2).keep_alive(Duration::from_millis(5)));
    let blocker = server.client.post(TEXT, &endless());
    let mut streamed = server.client.post(TEXT, &with(completion("a", 2), json!({"stream": true})));
    let mut whole = server.client.post(TEXT, &completion("a", 2));
    for _ in 0..2 {
        assert_eq!([streamed.chunk().unwrap(), whole.chunk().unwrap()], [": keep-alive\n\n", " "]);
    }
    let refusal = server.client.post(TEXT, &completion("a", 2));
    assert!(refusal.status == 429 && refusal.head.contains("retry-after: 5"));
    assert_eq!(server.client.post(TEXT, &completion("", 2)).status, 400);
    assert_eq!(server.client.get("/health").status, 200);
    drop(blocker);
    assert_eq!(whole.json()["choices"][0]["text"], joined(&streamed.events(), "/text"));
}

#[test]
fn a_short_request_is_answered_while_a_long_prompt_runs() {
    let server = tiny(Settings::default());
    let long = server.client.start(TEXT, completion(&prose(4000, 1), 1).to_string());
    wait_for(server.client, "replies_running", |running| running == 1.0);
    server.client.ask(TEXT, &completion(&prose(40, 2), 5));
    assert!(server.client.metric("pass_tokens_total") < 4000.0);
    assert!(Response::of(long).json()["choices"][0]["text"].is_string());
}

#[test]
fn a_read_error_is_reported_and_the_next_request_works() {
    let server = tiny(Settings::default().keep_alive(Duration::from_secs(1000)));
    let (bank, request) = (server.dir.path().join("experts-L2.bin"), completion("Hello", 3));
    let sound = fs::read(&bank).unwrap();
    fs::write(&bank, b"").unwrap();
    let streams =
        [1, 2, 3].map(|salt| with(completion(&prose(9, salt), 3), json!({"stream": true})));
    let streams = streams.map(|request| server.client.post(TEXT, &request));
    let errors = streams.map(|stream| stream.events().pop().unwrap());
    for json in errors.into_iter().chain([server.client.post(TEXT, &request).json()]) {
        assert_eq!(json["error"]["type"], "engine_error");
        assert!(json["error"]["message"].as_str().unwrap().contains("of layer 2"));
    }
    fs::write(&bank, sound).unwrap();
    let expected = tiny(Settings::default()).client.ask(TEXT, &request);
    assert_eq!(server.client.ask(TEXT, &request)["choices"], expected["choices"]);
}

#[test]
fn a_shutdown_tells_each_client_and_saves_their_work() {
    let state = tempfile::tempdir().unwrap();
    let settings = || Settings::default().parallel(1).state_dir(state.path());
    let (server, prompt) = (tiny(settings()), prose(100, 1));
    let mut running = server.client.post(TEXT, &with(endless(), json!({"prompt": prompt})));
    let waiting = server.client.post(TEXT, &endless());
    running.chunk();
    drop(server.running);
    for stream in [running, waiting] {
        assert_eq!(
            stream.events().pop().unwrap()["error"]["message"],
            "the server is shutting down"
        );
    }
    assert_eq!(cached(&tiny(settings()).client.ask(TEXT, &completion(&prompt, 1))), 100);
}

#[test]
fn neither_a_stalled_upload_nor_a_request_for_many_replies_holds_others_up() {
    let server = tiny(Settings::default().parallel(2));
    let _stalled = server.client.send("POST /v1/completions", "Content-Length: 67108864\r\n", b"{");
    let _many = server.client.post(TEXT, &with(endless(), json!({"max_tokens": 200})));
    server.client.ask(TEXT, &with(completion("a", 1), json!({"padding": " ".repeat(99_000)})));
    assert!(server.client.metric("replies_waiting") > 50.0);
}
