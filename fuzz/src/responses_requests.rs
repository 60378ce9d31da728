//! Valid requests of OpenAI's Responses protocol, which the target for requests edits.

use serde_json::{Value, json};

const RESPONSES: &str = "/v1/responses";

/// Requests that use most fields between them, each with its route.
pub(crate) fn valid() -> Vec<(&'static str, Value)> {
    let image = "data:;base64,AAADAAAAAAAAAAAAAQABAAgAfw==";
    let schema =
        json!({"type": "object", "properties": {"k": {"enum": [1, "a"]}}, "required": ["k"]});
    let tools = json!({
        "input": [
            {"type": "reasoning", "summary": [{"text": "s"}], "encrypted_content": "waste:YQ=="},
            {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "a"},
            {"type": "function_call_output", "call_id": "1", "output": "3"},
            {"type": "custom_tool_call_output", "call_id": "2", "output": [{"type": "input_text", "text": "4"}]},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "description": "d", "tools": [{"type": "function", "name": "f"}]},
            {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}},
            {"type": "web_search"},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "c"}]},
        "parallel_tool_calls": false, "reasoning": {"effort": "none"}, "max_output_tokens": 40, "stream": true,
    });
    let answer = json!({
        "instructions": "i",
        "input": [
            {"type": "item_reference", "id": "rs_1"},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
            {"role": "user", "content": [{"type": "input_image", "image_url": image}, {"type": "input_text", "text": "b"}]},
        ],
        "text": {"format": {"type": "json_schema", "name": "s", "strict": true, "schema": schema}, "verbosity": "low"},
        "reasoning": {"effort": "low", "summary": "auto"}, "top_logprobs": 2, "max_output_tokens": 4,
        "include": ["reasoning.encrypted_content"], "metadata": {"a": "b"}, "store": true, "previous_response_id": "",
    });
    let count = json!({
        "input": [
            {"type": "additional_tools", "tools": [{"type": "function", "name": "f", "parameters": schema}]},
            {"type": "configuration_update", "reasoning": {"effort": "high"}},
            {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "a"}]},
            {"role": "user", "content": [{"type": "input_file", "filename": "a", "file_data": "YQ=="}]},
        ],
        "tool_choice": {"type": "function", "name": "f"},
    });
    vec![(RESPONSES, tools), (RESPONSES, answer), ("/v1/responses/input_tokens", count)]
}
