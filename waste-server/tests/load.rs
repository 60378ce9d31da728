//! Many clients at once. It is alone in its process, whose memory it measures.

mod support;

use std::io::Write;
use std::thread;

use serde_json::{Value, json};
use support::*;
use waste_model::format::synth::Shape;
use waste_server::{Server, Settings};

const KINDS: usize = 24;

/// One of `KINDS` requests. Some share a prefix, and some are sampled or held to a schema.
fn request(kind: usize) -> Value {
    let text = prose(60, kind % 3) + &prose(kind * 2, kind);
    let schema = json!({"type": "array", "items": {"enum": [kind, "x"]}, "minItems": 2});
    let fields = match kind % 4 {
        0 => json!({"temperature": 1, "seed": kind}),
        1 => json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
        2 => json!({"logprobs": true, "top_logprobs": 20}),
        _ => json!({"stop": "e", "padding": " ".repeat(200_000)}),
    };
    with(chat(&text, 4 + kind % 9), fields)
}

fn answer(client: Client, kind: usize) -> String {
    let reply = client.ask(CHAT, &request(kind));
    reply["choices"][0]["message"]["content"].as_str().unwrap_or_default().into()
}

/// Behaves as one client: it checks its answer, hangs up early, or sends a broken body.
fn act(client: Client, number: usize, expected: &[String]) {
    let kind = number * 7 % KINDS;
    let streamed = || with(request(kind), json!({"stream": true}));
    // A prompt of its own leaves a checkpoint that pushes others out.
    let novel = || completion(&format!("{number}{}", prose(40, number)), 300);
    match number % 11 {
        0..4 => assert_eq!(answer(client, kind), expected[kind]),
        4..7 => assert_eq!(
            joined(&client.post(CHAT, &streamed()).events(), "/delta/content"),
            expected[kind]
        ),
        7 => drop(client.start(TEXT, novel().to_string())),
        8 => assert!(client.post(TEXT, &with(novel(), json!({"stream": true}))).chunk().is_some()),
        9 => assert_eq!(
            Response::of(client.start(CHAT, &request(kind).to_string()[..50])).status,
            400
        ),
        _ => {
            client.send("POST /v1/completions", "Content-Length: 90000\r\n", b"{").flush().unwrap()
        }
    }
}

/// The most memory that this process has had resident. On Linux the kernel's figure is read here, so
/// that none of the server's code has a say.
fn peak_resident_bytes() -> u64 {
    if !cfg!(target_os = "linux") {
        return waste_model::io::Resident::detect().unwrap().peak;
    }
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

#[test]
fn a_thousand_mixed_requests_get_their_own_answers_within_the_budget() {
    let (dir, options) = (container(Shape::Tiny), exact().context(512));
    let settings = Settings::default().state_memory(12 << 20);
    let budget = Server::plan(&dir, &options, &settings).unwrap().floor_bytes + (1 << 20);
    let server = Running::start(&dir, &options.budget(budget), settings);
    let client = server.client;
    let expected: Vec<_> = (0..KINDS).map(|kind| answer(client, kind)).collect();
    thread::scope(|scope| {
        for (first, expected) in (0..16).zip(std::iter::repeat(&expected)) {
            scope.spawn(move || (first..1000).step_by(16).for_each(|n| act(client, n, expected)));
        }
    });
    assert_eq!(
        (answer(client, 0), client.metric("replies_failed_total")),
        (expected[0].clone(), 0.0)
    );
    assert!(client.metric("replies_abandoned_total") > 50.0);
    let peak = peak_resident_bytes();
    assert!(peak <= budget, "{peak} bytes were resident, with a budget of {budget}");
    assert!(client.metric("state_bytes") + client.metric("checkpoint_bytes") < f64::from(24 << 20));
}
