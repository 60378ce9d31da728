//! The target for the bodies of HTTP requests, and for the files of a batch.

use std::net::{SocketAddr, TcpListener};
use std::sync::LazyLock;

use serde_json::{Value, json};
use waste_server::{Server, Settings};

use crate::client::{Wait, post};
use crate::edits::Input;
use crate::models::{CONTAINERS, folder, options};
use crate::schemas;

const CHAT: &str = "/v1/chat/completions";

/// The fields that make a reply long, each with the largest value whose reply is waited for.
const LENGTH_LIMITS: &[(&str, u64)] = &[
    ("/max_tokens", 40),
    ("/max_completion_tokens", 40),
    ("/max_output_tokens", 40),
    ("/n", 3),
    ("/options/num_predict", 40),
];

/// Valid requests that use most fields between them, each with its route.
fn valid_requests() -> Vec<(&'static str, Value)> {
    let image = "data:;base64,AAADAAAAAAAAAAAAAQABAAgAfw==";
    let schema = json!({"type": "object", "required": ["k"], "$defs": {"d": {"enum": [1, "a"]}},
        "properties": {"k": {"anyOf": [{"$ref": "#/$defs/d"}, {"type": "string", "maxLength": 2}]}}});
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{\"k\": 1}"}});
    let tools = json!({
        "messages": [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "2"}],
        "tools": [{"type": "function", "function": {"name": "f", "strict": true, "parameters": schema}}],
        "tool_choice": {"function": {"name": "f"}}, "parallel_tool_calls": false, "thinking": {"type": "disabled", "budget_tokens": 0}, "max_tokens": 40,
    });
    let chat = json!({
        "messages": [{"role": "user", "name": "n", "content": [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": "a"}]}],
        "response_format": {"type": "json_schema", "json_schema": {"strict": false, "schema": schema}},
        "reasoning_effort": "none", "logprobs": true, "top_logprobs": 2, "stream": true, "max_tokens": 4,
    });
    let text = json!({
        "prompt": [1, 2], "images": [], "n": 2, "stop": ["ab"], "echo": true, "max_tokens": 3, "seed": 1,
        "temperature": 1, "top_p": 0.5, "top_k": 9, "presence_penalty": 1, "logit_bias": {"97": 9},
        "min_p": 0.1, "typical_p": 0.9, "repeat_penalty": 1.1, "repeat_last_n": -1, "ignore_eos": true,
        "grammar": "root ::= [a-z]{2} root?",
    });
    let mut all = vec![(CHAT, tools), (CHAT, chat), ("/v1/completions", text)];
    all.extend(crate::anthropic_requests::valid());
    all.extend(crate::completion_requests::valid());
    all.extend(crate::history_requests::valid());
    all.extend(crate::ollama_requests::valid());
    all.extend(crate::responses_requests::valid());
    all.extend(crate::tool_requests::valid());
    all
}

/// Every request gets a whole reply or a refusal in time, and never makes the engine fail.
pub fn request(data: &[u8]) {
    static SERVER: LazyLock<SocketAddr> = LazyLock::new(|| {
        let (dir, listener) = (folder(&CONTAINERS[0]), TcpListener::bind("127.0.0.1:0").unwrap());
        let settings = Settings::default().max_tokens(4);
        let server = Server::open(&dir, &options().context(1024), settings, &mut ()).unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || (server.run(listener, || false), dir));
        address
    });
    let (mut input, requests) = (Input(data), valid_requests());
    let choice = input.below(requests.len() + 2);
    let (path, body) = match requests.get(choice) {
        None if choice > requests.len() => return crate::batches::check(input),
        Some((path, valid)) => (*path, input.edit(valid)),
        None => (CHAT, schemas::request(input).to_string().into_bytes()),
    };
    let send = |body: &[u8], wait| {
        let response = post(*SERVER, path, body, wait);
        let has_failed = response.starts_with("HTTP/1.1 5")
            || ["engine_error", "api_error"].iter().any(|kind| response.contains(kind));
        assert!(!has_failed, "{response}");
        // An input of one byte only chooses a request, which must not be refused.
        assert!(data.len() > 1 || !response.starts_with("HTTP/1.1 4"), "{response}");
    };
    match shortened(&body) {
        // A long reply would look like a hang. The client leaves it, and asks for a short one.
        Some(short) => {
            send(&body, Wait::Headers);
            send(&short, Wait::WholeResponse);
        }
        None => send(&body, Wait::WholeResponse),
    }
}

/// Lowers a request's fields to [`LENGTH_LIMITS`]. Returns `None` if none is above its limit.
fn shortened(body: &[u8]) -> Option<Vec<u8>> {
    let mut request: Value = serde_json::from_slice(body).ok()?;
    let mut is_changed = false;
    for &(pointer, limit) in LENGTH_LIMITS {
        // A negative number lifts the limit.
        if let Some(field) = request.pointer_mut(pointer)
            && field.as_f64().is_some_and(|value| value < 0.0 || value > limit as f64)
        {
            *field = limit.into();
            is_changed = true;
        }
    }
    is_changed.then(|| request.to_string().into_bytes())
}
