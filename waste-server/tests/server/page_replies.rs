//! The page's replies, which outlive their connections.

use std::fs;

use serde_json::{Value, json};
use waste_model::format::synth::Shape;
use waste_server::Settings;

use crate::support::{CHAT, Client, Response, Running, chat, container, exact, prose, with};
use crate::{cached, tiny, tiny_with, tiny_with_fixed_context, wait_for};

fn path(id: usize) -> String {
    format!("/ui/replies/{id:032x}")
}

fn put(client: Client, id: usize, body: &Value) -> Response {
    let body = body.to_string();
    let length = format!("Content-Length: {}\r\n", body.len());
    Response::of(client.send(&format!("PUT {}", path(id)), &length, body.as_bytes()))
}

fn stop(client: Client, id: usize) -> u16 {
    client.post(&format!("{}/stop", path(id)), &json!({})).status
}

fn delete(client: Client, id: usize) -> u16 {
    Response::of(client.send(&format!("DELETE {}", path(id)), "", b"")).status
}

/// The events of a reply, as they come.
fn follow(client: Client, id: usize) -> impl Iterator<Item = Value> {
    let mut response = client.get(&path(id));
    assert!(response.status == 200 && response.head.contains("text/event-stream"));
    std::iter::from_fn(move || response.chunk())
        .filter_map(|event| Some(serde_json::from_str(event.strip_prefix("data: ")?).unwrap()))
}

/// The text of the events of one `kind`, and the last event.
fn read(events: impl IntoIterator<Item = Value>, kind: &str) -> (String, Value) {
    let mut events = Vec::from_iter(events);
    let texts = events.iter().filter(|event| event["type"] == kind);
    (texts.map(|event| event["text"].as_str().unwrap()).collect(), events.pop().unwrap())
}

/// A request whose reply goes on until it is stopped.
fn endless() -> Value {
    with(chat("Go on", 1), json!({"max_tokens": -1}))
}

#[test]
fn a_reply_is_that_of_a_chat_completion_and_is_reused_by_the_next_turn() {
    let (server, other) = (tiny(Settings::default()), tiny(Settings::default()));
    let client = server.client;
    for (id, thinking, kind, field) in
        [(1, true, "thinking", "reasoning_content"), (2, false, "text", "content")]
    {
        let request = with(chat("Why?", 12), json!({"thinking": thinking}));
        let expected = other.client.ask(CHAT, &request);
        assert_eq!(put(client, id, &request).status, 202);
        let (text, end) = read(follow(client, id), kind);
        assert_eq!(text, expected["choices"][0]["message"][field]);
        assert_eq!([&end["type"], &end["reason"]], ["end", "length"]);
        assert_eq!(end["prompt_tokens"], expected["usage"]["prompt_tokens"]);
        assert!(end["reply_tokens"] == 12 && end["tokens_per_second"].as_f64() > Some(0.0));

        // The same id starts nothing, and a later tab gets the text in one piece.
        assert_eq!(put(client, id, &chat("Something else", 5)).status, 200);
        assert_eq!(Vec::from_iter(follow(client, id)), [json!({"type": kind, "text": text}), end]);
    }
    assert_eq!(client.metric("generated_tokens_total"), 24.0);

    let (text, end) = read(follow(client, 2), "text");
    let turns = [("user", "Why?"), ("assistant", &text), ("user", "So?")];
    let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
    let next = client.ask(CHAT, &with(chat("", 1), json!({"messages": messages})));
    assert_eq!(cached(&next), end["prompt_tokens"].as_u64().unwrap() + 11);
    assert_eq!(
        [delete(client, 2), client.get(&path(2)).status, delete(client, 2)],
        [204, 404, 204]
    );
}

#[test]
fn a_reply_goes_on_without_followers_until_it_is_stopped() {
    let server = tiny(Settings::default());
    let client = server.client;
    put(client, 1, &endless());
    assert!(follow(client, 1).any(|event| event["type"] == "text"));
    let seen = client.metric("generated_tokens_total");
    wait_for(client, "generated_tokens_total", |tokens| tokens > seen + 20.0);

    let tabs = [follow(client, 1), follow(client, 1)];
    assert_eq!(stop(client, 1), 204);
    let (text, end) = read(follow(client, 1), "text");
    assert!(end["reason"] == "stopped" && text.len() as f64 >= seen + 20.0);
    assert!(end["reply_tokens"].as_u64() >= Some(text.len() as u64));
    assert!(tabs.into_iter().all(|tab| read(tab, "text") == (text.clone(), end.clone())));
    wait_for(client, "replies_running", |replies| replies == 0.0);
    assert_eq!([stop(client, 1), stop(client, 2)], [204, 404]);
}

#[test]
fn a_waiting_reply_has_its_place_and_then_its_prompt_s_progress() {
    let server = tiny_with(&exact().context(4096).chunk(64), Settings::default().parallel(1));
    let client = server.client;
    let requests = [endless(), endless(), chat(&prose(3500, 1), 1)];
    (1..).zip(&requests).for_each(|(id, request)| assert_eq!(put(client, id, request).status, 202));
    wait_for(client, "replies_waiting", |replies| replies == 2.0);
    let mut events = follow(client, 3);
    for (ahead, running) in [(1, 1), (0, 2)] {
        assert!(events.any(|event| event == json!({"type": "queued", "ahead": ahead})));
        delete(client, running);
    }
    let mut timed = events.filter(|event| event["seconds_left"].is_number());
    let [first, second] = [(); 2].map(|()| timed.next().unwrap());
    let [done, later, total] =
        [&first["done"], &second["done"], &first["total"]].map(|count| count.as_u64().unwrap());
    assert!(first["cached"].as_u64() < Some(done) && done < later && later < total && total > 3500);
    assert!(first["seconds_left"].as_f64() > Some(0.0));
    assert!(client.get("/ui/engine").json()["running"] == 1);
    stop(client, 3);
    assert_eq!(read(follow(client, 3), "text").1["reply_tokens"], 0);
}

#[test]
fn a_reply_that_fills_the_context_says_so() {
    let server = tiny_with(&exact().context(128), Settings::default());
    put(server.client, 1, &chat("Hi", 1000));
    assert_eq!(read(follow(server.client, 1), "text").1["reason"], "context");
}

#[test]
fn a_bad_request_is_refused_at_once_and_leaves_nothing() {
    let server = tiny_with_fixed_context();
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    for (param, value) in
        [("messages", json!(7)), ("n", json!(2)), ("logprobs", json!(true)), ("tools", tools)]
    {
        let response = put(server.client, 1, &with(chat("Hi", 1), json!({param: value})));
        assert!(response.status == 400 && response.json()["error"]["param"] == param, "{param}");
    }
    let error = put(server.client, 1, &chat(&prose(5000, 1), 1)).json();
    assert_eq!(error["error"]["code"], "context_length_exceeded");
    assert_eq!(server.client.get(&path(1)).status, 404);
    for id in ["1", &format!("+{:031}", 1), &"g".repeat(32), &"0".repeat(33)] {
        assert_eq!(server.client.get(&format!("/ui/replies/{id}")).status, 400, "{id}");
    }
}

#[test]
fn the_oldest_finished_reply_is_forgotten_and_a_running_one_never() {
    let server = tiny(Settings::default());
    let client = server.client;
    let kept = client.get("/ui/info").json()["kept_replies"].as_u64().unwrap() as usize;
    put(client, 0, &endless());
    for id in 1..=kept + 1 {
        assert_eq!([put(client, id, &chat("Hi", 1)).status, stop(client, id)], [202, 204]);
    }
    let known = || [0, 1, 2, 3].map(|id| client.get(&path(id)).status == 200);
    assert_eq!(known(), [true, false, true, true]);
    // Its age counts from its end.
    stop(client, 0);
    assert_eq!(known(), [true, false, false, true]);
}

#[test]
fn a_reply_ends_when_it_fills_the_store_and_is_kept_whole() {
    const TOKEN_BYTES: usize = 48 << 10;
    // The tokenizer's last token becomes a long one, which the request then forces.
    let (dir, state) = (container(Shape::Tiny), tempfile::tempdir().unwrap());
    let [tokens, manifest] = ["tokenizer.model", "manifest.json"].map(|name| dir.path().join(name));
    let text = fs::read_to_string(&tokens).unwrap();
    let (others, last) = text.trim_end().rsplit_once('\n').unwrap();
    let id = last.split_once(' ').unwrap().1;
    fs::write(tokens, format!("{others}\n{} {id}\n", "YWFh".repeat(TOKEN_BYTES / 3))).unwrap();
    let mut json: Value = serde_json::from_slice(&fs::read(&manifest).unwrap()).unwrap();
    json.as_object_mut().unwrap().remove("checksums");
    fs::write(manifest, json.to_string()).unwrap();

    let start = || Running::start(&dir, &exact(), Settings::default().state_dir(state.path()));
    let server = start();
    put(server.client, 1, &with(endless(), json!({"logit_bias": {id: 100}})));
    let (text, end) = read(follow(server.client, 1), "text");
    assert!(end["reason"] == "length" && text == "a".repeat((2 << 20) / TOKEN_BYTES * TOKEN_BYTES));
    wait_for(server.client, "replies_running", |replies| replies == 0.0);
    drop(server);
    let server = start();
    assert!(read(follow(server.client, 1), "text") == (text, end));
}

#[test]
fn with_a_state_folder_replies_outlast_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let settings = Settings::default().state_dir(folder.path());
    let server = tiny(settings.clone());
    for id in [1, 2] {
        put(server.client, id, &chat("Hi", 6));
    }
    let finished = read(follow(server.client, 1), "text");
    delete(server.client, 2);
    put(server.client, 3, &endless());
    let mut tab = follow(server.client, 3);
    let first = tab.find(|event| event["type"] == "text").unwrap();
    drop(server.running);
    let cut_off = read([first].into_iter().chain(tab), "text");
    assert!(cut_off.1["type"] == "error" && cut_off.1["status"] == 503);

    let running = Running::start(&server.dir, &exact(), settings);
    assert_eq!([1, 3].map(|id| read(follow(running.client, id), "text")), [finished, cut_off]);
    assert_eq!(running.client.get(&path(2)).status, 404);
}

#[test]
fn stored_replies_are_read_within_the_bound_and_damaged_ones_are_passed_over() {
    const SAMPLE: &str = r#"{"waste_page_reply":1}
{"type":"thinking","text":"Hm."}
{"type":"text","text":"Grüß\n"}
{"type":"end","reason":"stop","prompt_tokens":9,"reply_tokens":5,"tokens_per_second":0.5}
"#;
    let folder = tempfile::tempdir().unwrap();
    let replies = folder.path().join("page-replies");
    fs::create_dir(&replies).unwrap();
    let file = |id: usize| replies.join(format!("{id:032x}.jsonl"));
    let line = format!("{}\n", json!({"type": "text", "text": "a".repeat(8 << 10)}));
    let of_kib = |kib: usize| SAMPLE.replacen('\n', &format!("\n{}", line.repeat(kib / 8)), 1);
    let (whole, later) = (SAMPLE.to_owned(), SAMPLE.replace(":1}", ":2}"));
    let cut = SAMPLE[..SAMPLE.len() - 9].to_owned();
    for (id, text) in [of_kib(1200), of_kib(1200), whole, later, cut].iter().enumerate() {
        fs::write(file(id), text).unwrap();
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1 << (20 + id));
        fs::File::options().write(true).open(file(id)).unwrap().set_modified(time).unwrap();
    }

    let server = tiny(Settings::default().state_dir(folder.path()));
    assert_eq!([0, 1, 2, 3, 4].map(|id| stop(server.client, id)), [404, 204, 204, 404, 404]);
    assert!(!file(0).exists() && file(3).exists());
    let stored = SAMPLE.lines().skip(1).map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert!(follow(server.client, 2).eq(stored));
}
