//! The server through its socket, on tiny random models.

#[path = "../support/agent.rs"]
mod agent;
mod agents;
mod anthropic;
mod batches;
mod bodies;
mod completions;
mod context;
mod dialects;
#[cfg(feature = "gpu")]
mod gpu;
mod grammars;
mod histories;
mod images;
#[path = "../support/long.rs"]
mod long;
mod ollama;
mod openai;
mod origins;
mod page;
mod page_replies;
mod refusals;
mod responses;
mod reuse;
mod robustness;
mod sampling;
mod scoring;
#[path = "../support/mod.rs"]
mod support;
mod tokens;

use tempfile::TempDir;
use waste_model::Options;
use waste_model::format::synth::Shape;
use waste_server::Settings;

use self::support::{Client, Running, container, exact};

/// A server of a model like Kimi K3, at exact precision.
struct Tiny {
    client: Client,
    running: Running,
    dir: TempDir,
}

fn tiny(settings: Settings) -> Tiny {
    tiny_with(&exact(), settings)
}

/// The same with a context of 4,096, and the default settings.
fn tiny_with_fixed_context() -> Tiny {
    tiny_with(&exact().context(4096), Settings::default())
}

fn tiny_with(options: &Options, settings: Settings) -> Tiny {
    let dir = container(Shape::Tiny);
    let running = Running::start(&dir, options, settings);
    Tiny { client: running.client, running, dir }
}

/// The prompt tokens that a response says were reused.
fn cached(reply: &serde_json::Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

/// Polls a metric until it `is_reached`, however long that takes.
fn wait_for(client: Client, metric: &str, is_reached: impl Fn(f64) -> bool) {
    while !is_reached(client.metric(metric)) {
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
}
