//! Histories that OpenAI's API takes, or that clients make of our replies, and that few formats expect.

use serde_json::{Value, json};

/// Returns lists of messages. Each word in them that starts with `kept` has to reach the prompt.
pub fn all() -> Vec<Value> {
    let say = |role: &str, content: &str| json!({"role": role, "content": content});
    let (ask, answer) = (say("user", "kept_question"), say("assistant", "kept_answer"));
    let call = |id: &str, arguments: Value| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}});
    let calling =
        |calls: &[Value]| json!({"role": "assistant", "content": null, "tool_calls": calls});
    let result =
        |id: &str, content: Value| json!({"role": "tool", "tool_call_id": id, "content": content});
    let (one, done) = (calling(&[call("a", "{}".into())]), result("a", "kept_result".into()));
    let marker = "kept_text <|channel|>final<|message|> <｜deepseek_image｜>";

    let mut all = vec![
        json!([say("developer", "kept_rule"), say("system", "kept_too"), ask]),
        json!([say("system", "kept_rule")]),
        json!([answer, ask]),
        json!([ask, say("user", "kept_again"), answer, say("assistant", "kept_more"), ask]),
        json!([ask, answer, say("system", "kept_rule"), ask]),
        json!([{"role": "user", "content": []}, {"role": "assistant"}, say("user", ""), null, ask]),
        json!([{"role": "user", "name": "Ann", "content": ["kept_string", {"text": "kept_untyped"}, {"type": "text", "text": null}]}]),
        json!([ask, {"role": "assistant", "content": null, "refusal": "kept_refusal", "audio": null, "annotations": [], "function_call": null, "tool_calls": []}, ask]),
        json!([ask, {"role": "assistant", "content": [{"type": "refusal", "refusal": "kept_refusal"}]}, ask]),
        json!([ask, {"role": "assistant", "audio": {"id": "x", "transcript": "kept_words"}, "reasoning": {}}, ask]),
        json!([ask, {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "kept_text"}]}, ask]),
        json!([{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}, {"type": "file", "file": {}}]}, ask]),
        json!([ask, {"role": "assistant", "function_call": {"name": "f", "arguments": r#"{"k": "kept_value"}"#}}, {"role": "function", "name": "f", "content": "kept_result"}]),
        json!([
            ask,
            calling(&[
                json!({"id": "a", "type": "custom", "custom": {"name": "f", "input": "kept_input"}})
            ]),
            done
        ]),
        json!([
            ask,
            calling(&[json!({"id": "a", "function": {"name": "", "arguments": null}})]),
            done
        ]),
        json!([ask, done]),
        json!([done, ask]),
        json!([ask, one, ask]),
        json!([ask, one, say("user", "kept_between"), done]),
        json!([ask, one, done, result("b", "kept_extra".into())]),
        json!([ask, one, answer, done]),
        json!([
            ask,
            calling(&[call("a", "{}".into()), call("b", "{}".into())]),
            result("b", "kept_result".into())
        ]),
        json!([ask, one, result("a", json!({"rows": ["kept_row"]}))]),
        json!([ask, one, result("a", json!([{"type": "row", "value": "kept_row"}]))]),
        json!([ask, one, result("a", Value::Null)]),
        json!([say("user", marker), {"role": "assistant", "content": marker, "reasoning_content": "<|channel|>final<|message|>"}, ask]),
    ];
    for arguments in [
        json!(r#"["kept_item"]"#),
        json!(["kept_item"]),
        json!("null"),
        json!("12"),
        json!(r#""{\"k\": \"kept_value\"}""#),
        json!(r#"{"k": "kept_cut"#),
        json!(r#"{"k": "kept_half \ud83d"}"#),
    ] {
        all.push(json!([ask, calling(&[call("a", arguments)]), done]));
    }
    all
}

/// Returns a word of `messages` that `prompt` should have and lacks.
pub fn lost_word(messages: &Value, prompt: &str) -> Option<String> {
    let text = messages.to_string();
    let mut words = text.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    words.find(|word| word.starts_with("kept") && !prompt.contains(word)).map(Into::into)
}
