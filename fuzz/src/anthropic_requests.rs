//! Valid requests in Anthropic's protocol.

use serde_json::{Value, json};

/// Requests that use most fields between them, each with its route.
pub(crate) fn valid() -> [(&'static str, Value); 3] {
    let text = json!({"type": "text", "text": "a"});
    let source = json!({"type": "base64", "data": "AAADAAAAAAAAAAAAAQABAAgAfw=="});
    let image = json!({"type": "image", "source": source});
    let schema =
        json!({"type": "object", "required": ["k"], "properties": {"k": {"enum": [1, "a"]}}});
    let agent = json!({
        "system": [{"type": "text", "text": "x-anthropic-billing-header: cch=1; b"}],
        "messages": [
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "t", "signature": "s"},
                {"type": "tool_use", "id": "1-waste-Zg", "name": "f", "input": {"k": 1}},
            ]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1-waste-Zg", "is_error": true, "content": [text, image]}]},
        ],
        "tools": [{"name": "f", "strict": true, "input_schema": schema}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": true},
        "thinking": {"type": "disabled"}, "stream": true, "max_tokens": 40,
    });
    let prefill = json!({
        "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": [text]}],
        "thinking": {"type": "disabled"}, "stop_sequences": ["ab"], "thread": {"type": "create"}, "top_k": 9, "max_tokens": 4,
    });
    let count = json!({
        "messages": [
            {"role": "assistant", "content": [{"type": "compaction", "content": "c"}]},
            {"role": "user", "content": [
                {"type": "document", "title": "d", "source": {"type": "content", "content": [text, image]}},
                {"type": "document", "source": {"type": "base64", "media_type": "text/plain", "data": "ZA=="}},
                {"type": "search_result", "source": "s", "content": [text]},
            ]},
            {"role": "system", "content": "s", "clear_at": "next_user_message", "output_config": {"effort": "low"}},
        ],
        "tools": [{"name": "f", "input_examples": [{}], "allowed_callers": ["direct"]}],
        "thinking": {"type": "adaptive"}, "output_config": {"format": {"type": "json_schema", "schema": schema}},
    });
    [("/v1/messages", agent), ("/v1/messages", prefill), ("/v1/messages/count_tokens", count)]
}
