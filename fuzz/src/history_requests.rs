//! Valid chat requests whose histories need repair, or whose last message is continued.

use serde_json::{Value, json};

/// Each request comes with its route.
pub(crate) fn valid() -> Vec<(&'static str, Value)> {
    let attachments = json!([
        "a",
        {"type": "file", "file": {"filename": "a", "file_data": "data:text/plain;base64,YQ=="}},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        {"type": "image_url", "image_url": {"url": "data:;base64,AAAA"}},
    ]);
    let calls = json!([
        {"id": "1", "type": "custom", "custom": {"name": "f", "input": "a"}},
        {"id": "2", "function": {"name": "f", "arguments": "\"{\\\"k\\\": [1]}\""}},
    ]);
    let odd = json!({"max_tokens": 2, "messages": [
        {"role": "user", "content": attachments},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "a"}], "tool_calls": calls},
        {"role": "developer", "content": "a"},
        {"role": "tool", "tool_call_id": "2", "content": {"k": 1}},
        {"role": "assistant", "function_call": {"name": "f", "arguments": "[1"}},
        {"role": "function", "name": "f", "content": null},
    ]});
    let continued = json!({
        "messages": [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, "{\"k"]},
        ],
        "continue_final_message": true, "response_format": {"type": "json_object"}, "max_tokens": 2,
    });
    [odd, continued].map(|request| ("/v1/chat/completions", request)).into()
}
