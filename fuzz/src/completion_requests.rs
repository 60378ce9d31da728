//! Requests for scores, tokens and OpenAI's other forms of tools, for the target in `requests`.

use serde_json::{Value, json};

/// Valid requests that use most fields between them, each with its route.
pub(crate) fn valid() -> Vec<(&'static str, Value)> {
    let messages = json!([{"role": "user", "content": "a"}]);
    let scores = json!({
        "prompt": ["<|open|>ab", [97, 195], "é"], "echo": true, "logprobs": 2, "max_tokens": 0,
        "n": 2, "best_of": 2, "parse_special": true, "suffix": "", "stream": true,
    });
    let functions = json!({
        "messages": messages, "functions": [{"name": "f", "parameters": {"type": "object"}}],
        "function_call": {"name": "f"}, "thinking": false, "max_tokens": 4,
    });
    let format = json!({"type": "grammar", "grammar": {"syntax": "regex", "definition": "a+"}});
    let custom = json!({
        "messages": messages, "tools": [{"type": "custom", "custom": {"name": "f", "format": format}}],
        "tool_choice": {"type": "custom", "custom": {"name": "f"}}, "thinking": false, "max_tokens": 4,
    });
    vec![
        ("/v1/completions", scores),
        ("/v1/chat/completions", functions),
        ("/v1/chat/completions", custom),
        ("/tokenize", json!({"content": "é<|sep|>", "with_pieces": true, "parse_special": false})),
        ("/tokenize", json!({"messages": messages, "return_token_strs": true})),
        ("/detokenize", json!({"tokens": [97, 195, 169]})),
    ]
}
