//! While one request's slow step is held still, the other clients are served.
//!
//! The steps announce themselves in the log, and a subscriber keeps the announcing thread there. That
//! subscriber is global, so these tests have a process of their own and take turns in it.

#[path = "support/long.rs"]
mod long;
#[allow(dead_code, reason = "the server's other tests use the rest")]
mod support;

use std::sync::{Condvar, Mutex, MutexGuard, Once, PoisonError};
use std::{fs, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use support::*;
use waste_model::format::synth::Shape;
use waste_model::testing;
use waste_server::{Server, Settings};

const WRITING: &str = "writing the checkpoint";
const COMPILING: &str = "compiling a grammar";
const CHECKING: &str = "checking a request";
const STARTING: &str = "starting a reply";
const ENCODING: &str = "encoding a block of an image";

struct Holds {
    /// The text of the log lines that are counted.
    text: &'static str,
    /// The numbers of the lines, from 1, whose threads are to wait.
    closed: Vec<usize>,
    seen: usize,
}

static HOLDS: Mutex<Holds> = Mutex::new(Holds { text: "", closed: Vec::new(), seen: 0 });
static CHANGED: Condvar = Condvar::new();

struct Log;

impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut holds = HOLDS.lock().unwrap();
        if String::from_utf8_lossy(line).contains(holds.text) {
            holds.seen += 1;
            let number = holds.seen;
            CHANGED.notify_all();
            drop(CHANGED.wait_while(holds, |holds| holds.closed.contains(&number)));
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A test's turn with the subscriber. It is taken before the test starts any server.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    static SUBSCRIBER: Once = Once::new();
    SUBSCRIBER.call_once(|| {
        tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(|| Log).init();
    });
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Holds the threads that log some text. It lets all of them go when dropped, so that a server can
/// stop after a failed assertion.
struct Gate;

impl Gate {
    fn close(text: &'static str, numbers: &[usize]) -> Self {
        *HOLDS.lock().unwrap() = Holds { text, closed: numbers.to_vec(), seen: 0 };
        Self
    }

    fn wait_for(&self, number: usize) {
        drop(CHANGED.wait_while(HOLDS.lock().unwrap(), |holds| holds.seen < number));
    }

    fn open(&self, number: usize) {
        HOLDS.lock().unwrap().closed.retain(|&closed| closed != number);
        CHANGED.notify_all();
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        HOLDS.lock().unwrap().closed.clear();
        CHANGED.notify_all();
    }
}

fn streamed(request: Value) -> Value {
    with(request, json!({"stream": true}))
}

fn text(client: Client, request: &Value) -> Value {
    client.ask(TEXT, request)["choices"][0]["text"].take()
}

fn assert_is_healthy(client: Client) {
    assert_eq!(client.get("/health").json()["status"], "ok");
}

#[test]
fn a_checkpoint_that_is_being_written_holds_up_only_the_end_of_its_own_reply() {
    let (_turn, dir, state) = (take_turn(), container(Shape::Tiny), tempfile::tempdir().unwrap());
    let start = |settings| Running::start(&dir, &exact(), settings);
    let [slow, other] = [1, 2].map(|salt| completion(&prose(60, salt), 5));
    let expected = [&slow, &other].map(|request| text(start(Settings::default()).client, request));

    let server = start(Settings::default().state_dir(state.path()));
    let gate = Gate::close(WRITING, &[1]);
    let mut stream = server.client.post(TEXT, &streamed(slow.clone()));
    gate.wait_for(1);
    assert_eq!(text(server.client, &other), expected[1]);
    assert_is_healthy(server.client);

    // The reply has all of its tokens, and its copy in RAM serves others, but it has not ended.
    let mut events = Vec::new();
    while joined(&events, "/text").len() < 5 {
        let chunk = stream.chunk().unwrap();
        let data = chunk.lines().filter_map(|line| line.strip_prefix("data: "));
        events.extend(data.map(|event| serde_json::from_str::<Value>(event).unwrap()));
    }
    assert_eq!(joined(&events, "/text"), expected[0]);
    assert_eq!(joined(&events, "/finish_reason"), "");
    let again = server.client.ask(TEXT, &slow);
    assert_eq!(again["usage"]["prompt_tokens_details"]["cached_tokens"], 60);

    let files = || fs::read_dir(&state).unwrap().count();
    let before = files();
    gate.open(1);
    assert_eq!(joined(&stream.events(), "/finish_reason"), "length");
    assert!(files() >= before + 2, "the rows and the state of the prompt");
}

#[test]
fn a_long_prompt_starts_no_batch_until_the_last_is_on_disk() {
    let (_turn, dir, state) = (take_turn(), container(Shape::Tiny), tempfile::tempdir().unwrap());
    let start = |settings| Running::start(&dir, &exact().chunk(32), settings);
    let (long, other) = (completion(&prose(160, 1), 2), completion("Once", 9));
    let expected = text(start(Settings::default()).client, &long);

    let server = start(Settings::default().state_dir(state.path()));
    let gate = Gate::close(WRITING, &[1]);
    let waiting = server.client.start(TEXT, long.to_string());
    gate.wait_for(1);
    text(server.client, &other);
    assert_eq!(server.client.metric("pass_tokens_total"), f64::from(32 + 4 + 8));
    gate.open(1);
    assert_eq!(Response::of(waiting).json()["choices"][0]["text"], expected);
}

#[test]
fn with_no_room_for_a_copy_the_session_itself_is_written_and_stays_counted() {
    let (_turn, dir) = (take_turn(), container(Shape::TinyGranite));
    let (state, options) = (tempfile::tempdir().unwrap(), exact().context(2048));
    let settings = || Settings::default().state_dir(state.path());
    let floor = Server::plan(&dir, &options, &settings()).unwrap().floor_bytes;
    // Its grammar makes the request claim nearly all that the floor has.
    let format = json!({"response_format": {"type": "json_object"}});
    let (large, other) = (with(chat(&prose(1700, 1), 2), format), completion("Once", 3));
    let solo = Running::start(&dir, &options, Settings::default());
    let expected = (solo.client.ask(CHAT, &large)["choices"].take(), text(solo.client, &other));
    drop(solo);

    let server = Running::start(&dir, &options.budget(floor), settings());
    let gate = Gate::close(WRITING, &[1]);
    let first = server.client.start(CHAT, large.to_string());
    gate.wait_for(1);
    assert_is_healthy(server.client);
    let second = server.client.post(TEXT, &streamed(other));
    assert!(server.client.metric("state_bytes") > f64::from(8 << 20));
    gate.open(1);
    assert_eq!(Response::of(first).json()["choices"], expected.0);
    assert_eq!(joined(&second.events(), "/text"), expected.1);
    drop((gate, server));

    let server = Running::start(&dir, &exact().context(2048), settings());
    let usage = server.client.ask(CHAT, &large)["usage"].take();
    assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]);
}

#[test]
fn a_grammar_that_is_being_compiled_holds_up_no_request_without_one() {
    let (_turn, dir) = (take_turn(), container(Shape::Tiny));
    let server = Running::start(&dir, &exact(), Settings::default());
    let small = completion("Once", 4);
    let large = with(small.clone(), json!({"padding": " ".repeat(300_000)}));
    let expected = text(server.client, &small);

    let gate = Gate::close(COMPILING, &[1, 2]);
    let slow = with(chat("Hi", 4), json!({"response_format": {"type": "json_object"}}));
    // There are more of them than the server has threads.
    let waiting = [(); 12].map(|()| server.client.start(CHAT, slow.to_string()));
    gate.wait_for(1);
    for request in [&small, &large] {
        assert_eq!(text(server.client, request), expected);
    }
    assert_is_healthy(server.client);
    drop(gate);
    for stream in waiting {
        let content = Response::of(stream).json()["choices"][0]["message"]["content"].take();
        assert!(content.as_str().unwrap().starts_with('{'));
    }
}

#[test]
fn with_room_in_the_budget_it_holds_up_no_other_grammar_either() {
    let (_turn, dir) = (take_turn(), container(Shape::Tiny));
    let server = Running::start(&dir, &exact().budget(512 << 20), Settings::default());
    let request = with(chat("Hi", 4), json!({"response_format": {"type": "json_object"}}));
    let gate = Gate::close(COMPILING, &[1]);
    let slow = server.client.start(CHAT, request.to_string());
    gate.wait_for(1);
    let other = server.client.ask(CHAT, &request);
    gate.open(1);
    assert_eq!(Response::of(slow).json()["choices"], other["choices"]);
}

#[test]
fn a_slow_check_holds_up_no_small_request() {
    let (_turn, dir) = (take_turn(), container(Shape::Tiny));
    let server = Running::start(&dir, &exact(), Settings::default());
    let small = completion("Once", 4);
    let large = with(small.clone(), json!({"padding": " ".repeat(300_000)}));
    let expected = text(server.client, &small);

    let gate = Gate::close(CHECKING, &[1, 2]);
    let slow = [(1, &large), (2, &small)].map(|(number, request)| {
        let stream = server.client.start(TEXT, request.to_string());
        gate.wait_for(number);
        stream
    });
    assert_eq!(text(server.client, &small), expected);
    assert_is_healthy(server.client);
    drop(gate);
    for stream in slow {
        assert_eq!(Response::of(stream).json()["choices"][0]["text"], expected);
    }
}

#[test]
fn a_reply_ends_between_two_blocks_of_another_client_s_image() {
    const BLOCKS: usize = 12;
    let (_turn, dir) = (take_turn(), testing::vision_container_with_blocks(BLOCKS));
    let start = || Running::start(&dir, &exact().vision(true), Settings::default());
    let file = BASE64_STANDARD.encode(testing::bitmap([150, 100], 1));
    let image = json!({"prompt": "What?", "images": [format!("data:image/x-tga;base64,{file}")]});
    let slow = with(with(completion("", 3), image), json!({"logprobs": 3}));
    // How time is shared beyond one pass depends on the clock.
    let other = completion("Once", 1);
    let expected =
        (start().client.ask(TEXT, &slow)["choices"].take(), text(start().client, &other));

    let server = start();
    let gate = Gate::close(ENCODING, &[1, BLOCKS]);
    let with_image = server.client.start(TEXT, slow.to_string());
    gate.wait_for(1);
    assert_is_healthy(server.client);
    // A stream's headers show that its request has reached the scheduler's queue.
    let stream = server.client.post(TEXT, &streamed(other));
    gate.open(1);
    assert_eq!(joined(&stream.events(), "/text"), expected.1);
    assert_eq!(server.client.metric("images_total"), 0.0);
    gate.open(BLOCKS);
    assert_eq!(Response::of(with_image).json()["choices"], expected.0);
}

#[test]
fn a_reply_that_is_set_aside_for_an_older_one_goes_on_with_the_same_tokens() {
    let (_turn, dir) = (take_turn(), long::thin_container());
    let settings = Settings::default().state_memory(300 << 10);
    let (options, context) = long::holding(&dir, &exact().chunk(64), &settings, 4600);
    // With its grammar, the older reply needs all that the context leaves. It goes on for 400 tokens
    // more than is expected of it at first, and the newer one takes that room.
    let endless = json!({"max_tokens": -1, "grammar": "root ::= [a-z]+"});
    let older = with(completion(&prose(context - 1424, 1), 1), endless);
    let sampled = json!({"temperature": 1, "seed": 5, "logprobs": 2, "frequency_penalty": 0.1});
    let newer = with(completion(&prose(300, 2), 400), sampled);
    let alone = Running::start(&dir, &exact(), Settings::default());
    let expected = alone.client.post(TEXT, &streamed(newer.clone())).events();

    let server = Running::start(&dir, &options, settings);
    let gate = Gate::close(STARTING, &[1]);
    let first = server.client.start(TEXT, older.to_string());
    gate.wait_for(1);
    let second = server.client.post(TEXT, &streamed(newer));
    gate.open(1);
    assert_eq!(Response::of(first).json()["usage"]["total_tokens"], context);
    let choices =
        |events: Vec<Value>| Vec::from_iter(events.into_iter().map(|mut e| e["choices"].take()));
    assert_eq!(choices(second.events()), choices(expected));
    assert_eq!(server.client.metric("replies_set_aside_total"), 1.0);
}
