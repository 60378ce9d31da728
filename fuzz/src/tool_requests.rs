//! Valid requests whose tools have the odd schemas that clients send.

use serde_json::{Value, json};

/// Each request, with its route.
pub(crate) fn valid() -> Vec<(&'static str, Value)> {
    let pattern = r"^(?!\.)(?<a>[^[\]\0\ud800-\udfff\w-.]){,2}\k<a>\u{41}[[:alpha:]]{x}\p{L}\b$";
    let parameters = json!({
        "$id": "http://schemas.test/a", "required": ["k"],
        "$defs": {"d[é]": {"$anchor": "n", "type": ["INT", "str"], "enum": [1], "nullable": true}},
        "properties": {
            "k": {"oneOf": [{"$ref": "a#/$defs/d%5Bé]"}, {"$ref": "#n"}, {"$ref": "#"}]},
            "p": {"type": "string", "pattern": pattern, "maxLength": 9},
            "m": {"propertyNames": {"enum": ["a"]}, "additionalProperties": {"maximum": 1e300}},
            "x": {"type": "string", "pattern": "a^b"},
        },
    });
    let allowed = json!({"mode": "required", "tools": [{"function": {"name": "a.b-c"}}]});
    let request = json!({
        "messages": [{"role": "user", "content": "a"}], "thinking": false, "max_tokens": 4,
        "tools": [{"name": "a.b-c", "parameters": parameters}, {"name": "g"}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
    });
    vec![("/v1/chat/completions", request)]
}
