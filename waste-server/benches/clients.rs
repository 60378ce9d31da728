//! The tokens a second that one client gets from a running server, and that eight get together.
//!
//! `cargo bench -p waste-server --bench clients -- 127.0.0.1:8000`

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/support/client.rs"]
mod client;

use std::thread;
use std::time::Instant;

use client::{CHAT, Client};
use serde_json::json;

const TOPICS: [&str; 8] = [
    "Explain how tides work.",
    "Write a Python function that merges two sorted lists.",
    "Raconte l'histoire de la tour Eiffel.",
    "Give a recipe for lentil soup.",
    "Prove that there are infinitely many primes.",
    "Write a story about a lighthouse keeper.",
    "Compare renting and buying a home.",
    "How does a vaccine train the immune system?",
];

/// Each round has prompts of its own, so that all are computed and count towards the time.
fn rate(client: Client, clients: usize, round: usize) -> f64 {
    let ask = |topic: &&str| {
        let messages = json!([{"role": "user", "content": format!("{round}. {topic}")}]);
        let reply = client.ask(CHAT, &json!({"messages": messages, "max_tokens": 64}));
        reply["usage"]["completion_tokens"].as_f64().expect("a count")
    };
    let started = Instant::now();
    let tokens: f64 = thread::scope(|scope| {
        let shares = TOPICS.chunks(TOPICS.len() / clients);
        let threads: Vec<_> =
            shares.map(|share| scope.spawn(move || share.iter().map(ask).sum::<f64>())).collect();
        threads.into_iter().map(|thread| thread.join().expect("a reply")).sum()
    });
    tokens / started.elapsed().as_secs_f64()
}

fn main() {
    let Some(address) = std::env::args().find_map(|argument| argument.parse().ok()) else {
        return println!("give the address of a running `waste serve`");
    };
    let client = Client(address);
    println!("{}", client.get("/health").json()["engine"]);
    rate(client, 8, 0);
    for round in 1..=3 {
        let [one, eight] = [1, 8].map(|clients| rate(client, clients, 10 * round + clients));
        println!("one client {one:.1} tok/s, eight {eight:.1} tok/s, {:.2}x", eight / one);
    }
}
