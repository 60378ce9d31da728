//! Requests in Ollama's protocol, for the target in `requests`.

use serde_json::{Value, json};

/// Valid requests that use most fields between them, each with its route.
pub(crate) fn valid() -> Vec<(&'static str, Value)> {
    let image = "AAADAAAAAAAAAAAAAQABAAgAfw==";
    let schema =
        json!({"type": "object", "required": ["k"], "properties": {"k": {"enum": [1, "a"]}}});
    let parameters = json!({"required": null, "properties": {"k": {"type": "integer, string"}}});
    let call =
        |name| json!({"id": "", "function": {"index": 0, "name": name, "arguments": {"k": 1}}});
    let tools = json!({
        "model": "m", "think": "low", "keep_alive": "5m", "options": {"num_predict": 4},
        "tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}],
        "messages": [
            {"role": "thinking", "content": "a"},
            {"role": "assistant", "content": "", "thinking": "b", "tool_calls": [call("f"), call("g")]},
            {"role": "tool", "tool_name": "g", "content": "1"},
            {"role": "tool", "tool_call_id": "x", "content": "2"},
        ],
    });
    let chat = json!({
        "messages": [{"role": "user", "content": "a", "images": [image]}, {"role": "assistant"}],
        "format": schema, "think": false, "stream": false, "logprobs": true, "top_logprobs": 2,
    });
    // The numbers from 320, which is the size of the vocabulary, mark the turns of a context.
    let prompt = json!({
        "prompt": "a", "system": "b", "images": [image], "format": "json", "template": "", "suffix": "",
        "context": [320, 97, 321, 98, 322, 99, 323, 100], "think": true,
    });
    let raw = json!({
        "prompt": "a", "raw": true, "stream": false,
        "options": {"num_predict": 3, "num_ctx": 64, "stop": ["ab"], "seed": 1, "temperature": 1, "top_k": 9},
    });
    vec![
        ("/api/chat", tools),
        ("/api/chat", chat),
        ("/api/generate", prompt),
        ("/api/generate", raw),
        ("/api/generate", json!({"model": "m", "keep_alive": "0s"})),
        ("/api/show", json!({"model": "m", "verbose": true})),
    ]
}
