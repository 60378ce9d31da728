use serde_json::{Value, json};
use waste_tokenizer::{Error, Request, Tokenizer};

use crate::support::{CHAT_JSON, DIALECTS, Folder, MODELS};

fn text(model: &Tokenizer, request: Value) -> String {
    model.render(&Request::new(&request)).unwrap().text()
}

/// A request with `text` wherever a client can put one.
fn everywhere(text: &str) -> Value {
    let call =
        json!({"id": text, "function": {"name": text, "arguments": {text: text, "n": [text]}}});
    json!({
        "tools": [{"function": {"name": text, "description": text}}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"title": text}}},
        "image_prompts": [text],
        "messages": [
            {"role": "system", "content": text},
            {"role": "user", "name": text, "content": [{"type": "text", "text": text}]},
            {"role": "assistant", "content": text, "reasoning": text,
             "tool_calls": [call, {"name": text, "arguments": text}]},
            {"role": "tool", "tool_call_id": text, "content": text},
        ],
    })
}

#[test]
fn no_text_of_a_request_becomes_a_control_token_or_an_image() {
    for (model, markers) in MODELS.iter().zip(DIALECTS) {
        let controls = |text: &str| -> Vec<u32> {
            let json = everywhere(text);
            let ids = model.render(&Request::new(&json).images([""; 0])).unwrap().into_ids();
            ids.into_iter().filter(|&id| model.is_control(id)).collect()
        };
        for marker in markers.iter().chain(&["<|kimi_image_placeholder|>"]) {
            assert_eq!(controls(marker), controls("plain"), "{marker}");
        }
    }
}

#[test]
fn numbers_are_written_as_python_writes_them() {
    let arguments =
        r#"{"a":1,"b":[1e2,1.50,1e-4,1e-5,1e16,-0,123456789012345678901234567890],"a":"\u00e9\/"}"#;
    let call = json!({"name": "f", "arguments": arguments});
    let prompt =
        text(&MODELS[1], json!({"messages": [{"role": "assistant", "tool_calls": [call]}]}));
    let numbers = "100.0, 1.5, 0.0001, 1e-05, 1e+16, 0, 123456789012345678901234567890";
    assert!(prompt.contains(&format!(r#"{{"a": "é/", "b": [{numbers}]}}"#)), "{prompt}");
}

#[test]
fn kimi_linear_names_results_by_their_calls() {
    let call = |id, name| json!({"id": id, "function": {"name": name, "arguments": "{}"}});
    let result = |id, content| json!({"role": "tool", "tool_call_id": id, "content": content});
    let messages = json!([
        {"role": "assistant", "tool_calls": [call("x", "tide"), call("y", "wind")]},
        result("y", "calm"),
        result("x", "high"),
    ]);
    let expected = "<|im_system|>tool_declare<|im_middle|>[{\"name\":\"tide\"}]<|im_end|>\
        <|im_assistant|>assistant<|im_middle|><|tool_calls_section_begin|>\
        <|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>{}<|tool_call_end|>\
        <|tool_call_begin|>functions.wind:1<|tool_call_argument_begin|>{}<|tool_call_end|>\
        <|tool_calls_section_end|><|im_end|>\
        <|im_system|>tool<|im_middle|>## Return of functions.tide:0\nhigh<|im_end|>\
        <|im_system|>tool<|im_middle|>## Return of functions.wind:1\ncalm<|im_end|>\
        <|im_assistant|>assistant<|im_middle|>";
    assert_eq!(
        text(&MODELS[1], json!({"messages": messages, "tools": [{"name": "tide"}]})),
        expected
    );
}

#[test]
fn a_bad_field_is_named() {
    let ([k3, linear, granite], plain) =
        (&*MODELS, Folder::tiktoken().with("chat.json", CHAT_JSON));
    let plain = &plain.open().unwrap();
    let one = |message: Value| json!({"messages": [message]});
    let calling = |call: Value| one(json!({"role": "assistant", "tool_calls": [call]}));
    let with = |key: &str, value: Value| json!({"messages": [{"role": "user"}], key: value});
    for (model, request, expected) in [
        (k3, json!([]), "messages"),
        (k3, one(json!("hello")), "messages[0]"),
        (k3, one(json!({"role": "judge"})), "messages[0].role"),
        (k3, one(json!({"role": "user", "content": 1})), "messages[0].content"),
        (k3, one(json!({"role": "user", "content": [{}]})), "messages[0].content[0].type"),
        (
            k3,
            one(json!({"role": "user", "content": [{"type": "text", "text": 1}]})),
            "messages[0].content[0].text",
        ),
        (k3, one(json!({"role": "user", "tool_calls": [{"name": "f"}]})), "messages[0].tool_calls"),
        (k3, calling(json!("f")), "messages[0].tool_calls[0]"),
        (k3, one(json!({"role": "user", "content": [{"type": "file"}]})), "messages[0].content[0]"),
        (k3, with("continue_final_message", true.into()), "continue_final_message"),
        (k3, with("thinking_effort", "medium".into()), "thinking_effort"),
        (k3, with("tools", json!({})), "tools"),
        (linear, with("thinking", true.into()), "thinking"),
        (
            granite,
            one(json!({"role": "user", "content": [{"type": "image"}]})),
            "messages[0].content",
        ),
        (plain, with("tools", json!([{}])), "tools"),
    ] {
        let error = model.render(&Request::new(&request)).unwrap_err();
        assert!(matches!(&error, Error::Request { field, .. } if field == expected), "{error}");
    }
    let request = with("thinking", false.into());
    let error = k3.render(&Request::new(&request).images(["<|media_pad|>"])).unwrap_err();
    assert!(error.to_string().contains("places for 0 images, but 1 are given"), "{error}");
}

#[test]
fn arguments_nested_too_deeply_stay_a_string() {
    let deep = format!("{{\"a\": {}{}}}", "[".repeat(5000), "]".repeat(5000));
    let call = json!({"name": "f", "arguments": deep});
    let prompt =
        text(&MODELS[0], json!({"messages": [{"role": "assistant", "tool_calls": [call]}]}));
    assert!(prompt.contains(&format!("json type=\"object\"<|sep|>{deep}")));
}

#[test]
fn text_parts_stay_apart_except_for_kimi_k3() {
    let parts = ["12", "", "30"].map(|text| json!({"type": "text", "text": text}));
    let plain = Folder::tiktoken().with("chat.json", CHAT_JSON).open().unwrap();
    let [k3, linear, granite] = &*MODELS;
    for (model, joined) in
        [(k3, "1230"), (linear, "12\n30"), (granite, "12\n30"), (&plain, "12\n30")]
    {
        let prompt = text(model, json!({"messages": [{"role": "user", "content": parts}]}));
        assert!(prompt.contains(joined), "{prompt}");
    }
    let call = json!({"role": "assistant", "tool_calls": [{"name": "f"}]});
    let result = json!({"messages": [call, {"role": "tool", "content": parts}]});
    assert!([linear, granite].iter().all(|model| text(model, result.clone()).contains("12\n30")));
}
