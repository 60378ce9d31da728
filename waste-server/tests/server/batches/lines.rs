//! The forms that a line may take, and the ways in which it may be bad.

use serde_json::{Value, json};

use super::{Job, envelope, line};
use crate::support::*;

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect()
}

#[test]
fn a_line_may_be_a_bare_request_or_another_service_s() {
    let turn = json!([{"role": "user", "content": "Hi"}]);
    let streamed = json!({"stream": true, "stream_options": {"include_usage": true}});
    let lines = [
        with(chat("Hi", 1), streamed),
        with(completion("a", 1), json!({"custom_id": 7})),
        json!({"input": "Hi", "max_output_tokens": 1, "stream": true}),
        json!({"custom_id": "x", "body": completion("a", 1)}),
        json!({"method": "post", "url": "/completions/", "body": completion("a", 1)}),
        json!({"custom_id": "y", "params": {"messages": turn, "max_tokens": 1}}),
    ];
    let job = Job::new(lines.map(|line| line.to_string()).join("\n"));
    job.run();
    let kind = |row: Value| {
        let body = &row["response"]["body"];
        json!([row["custom_id"], body.get("object").unwrap_or(&body["type"])])
    };
    let expected = json!([
        [null, "chat.completion"],
        [7, "text_completion"],
        [null, "response"],
        ["x", "text_completion"],
        [null, "text_completion"],
        ["y", "message"],
    ]);
    assert_eq!(job.rows().into_values().map(kind).collect::<Value>(), expected);
}

#[test]
fn a_bad_line_gets_one_error_row_with_its_number_and_the_rest_go_on() {
    let deep =
        format!(r#"{{"custom_id":"deep","prompt":{}{}}}"#, "[".repeat(9999), "]".repeat(9999));
    let long = format!(r#"{{"custom_id":"long","prompt":"{}"}}"#, "a".repeat(3 << 20));
    let get = r#"{"custom_id":"get","method":"GET","url":"/v1/completions","body":{"prompt":"a"}}"#;
    let cases: [(Vec<u8>, Value, &str); 13] = [
        (br#"{"custom_id":"cut","body":{"#.into(), json!("cut"), "invalid_json_line"),
        (br#"["a"]"#.into(), json!(null), "invalid_json_line"),
        (b"{}\0".into(), json!(null), "invalid_json_line"),
        (b"{\"custom_id\":\"l\",\"prompt\":\"caf\xe9\"}".into(), json!("l"), "invalid_encoding"),
        (deep.into(), json!("deep"), "invalid_json_line"),
        (long.into(), json!("long"), "line_too_long"),
        (
            envelope("url", "/v1/embeddings", json!({"input": "a"})).into(),
            json!("url"),
            "invalid_url",
        ),
        (get.into(), json!("get"), "invalid_method"),
        (br#"{"custom_id":"none"}"#.into(), json!("none"), "missing_required_parameter"),
        (br#"{"custom_id":[1],"prompt":"a"}"#.into(), json!(null), "invalid_custom_id"),
        (line("first").into(), json!("first"), "duplicate_custom_id"),
        (envelope("e", TEXT, completion("", 1)).into(), json!("e"), "invalid_request_error"),
        (
            envelope("f", TEXT, completion(&prose(99, 1), 1)).into(),
            json!("f"),
            "context_length_exceeded",
        ),
    ];
    let mut input = line("first").into_bytes();
    for (text, ..) in &cases {
        input.extend([b" \t\n", text.trim_ascii_end(), b"\n"].concat());
    }
    // An id on a line that is not JSON is still free.
    input.extend(line("cut").bytes());
    let mut job = Job::new(input);
    job.options = exact().budget(100 << 20).context(64);
    let status = job.run();
    assert_eq!((status.lines, status.answered, status.refused), (15, 2, 13));
    let rows = job.rows();
    for (number, (_, id, code)) in (3..).step_by(2).zip(cases) {
        let Value::Object(error) = &rows[&number]["error"] else { panic!("line {number}") };
        assert_eq!((&rows[&number]["custom_id"], &error["code"]), (&id, &json!(code)));
        assert!(error["line"] == number && error["message"].as_str().unwrap().len() < 300);
    }
    assert!(rows[&1]["error"].is_null() && rows[&28]["error"].is_null());

    let before = job.read("out");
    assert!(job.open().unwrap().model().is_none() && job.read("out") == before);
    // A longer context mends one line.
    job.options = exact().budget(100 << 20).context(128);
    assert_eq!((job.run().answered, job.rows().len()), (3, 15));
}

#[test]
fn an_input_gives_the_same_results_however_it_is_saved() {
    // The second line is longer than any buffer, so that some character lies across the end of one.
    let wide = with(completion("é", 2), json!({"user": "😀é".repeat(5000)}));
    let text = line("a") + &envelope("😀", TEXT, wide) + "\n{bad\n" + &line("c");
    let (job, crlf) = (Job::new(&text), text.replace('\n', " \r\n"));
    job.run();
    let expected = job.results();
    let variants = [
        format!("\u{feff}{}", text.trim_end()).into_bytes(),
        crlf.replace("\n{", "\n\u{feff}{").into_bytes(),
        text.replace('\n', "\r").into_bytes(),
        utf16(&crlf, u16::to_le_bytes),
        utf16(&text, u16::to_be_bytes),
    ];
    for variant in variants {
        job.write("in", variant);
        assert_eq!(job.open().unwrap().status().earlier, 4);
        job.start_afresh();
        job.run();
        assert_eq!(job.results(), expected);
    }
    job.start_afresh();
    job.write("in", format!("\u{feff}\n{text}").replace('\n', "\r"));
    assert_eq!(job.open().unwrap().status().lines, 4);
}

#[test]
fn damaged_utf16_costs_only_its_line_and_other_encodings_are_refused_as_a_whole() {
    let mut bytes = utf16(&(line("a") + &line("#") + &line("c") + "{"), u16::to_le_bytes);
    let at = bytes.iter().position(|&byte| byte == b'#').unwrap();
    bytes[at + 1] = 0xd8;
    bytes.pop();
    let job = Job::new(bytes);
    assert_eq!(job.run().answered, 2);
    assert!([2, 4].iter().all(|line| job.results()[line].1 == "invalid_encoding"));

    let utf32 =
        format!("\u{feff}{}", line("a")).chars().flat_map(|c| u32::from(c).to_le_bytes()).collect();
    let unmarked = utf16(&line("a"), u16::to_le_bytes)[2..].to_vec();
    for (bytes, words) in [(utf32, "NUL"), (unmarked, "NUL"), (b"\x1f\x8b\x08\0".into(), "gzip")] {
        job.write("in", bytes);
        job.is_refused(words);
    }
}

#[test]
fn a_message_that_has_lost_its_text_is_refused_though_the_server_takes_it() {
    let question = json!({"role": "user", "content": "Hi"});
    let call = json!({"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let calls = json!({"role": "assistant", "content": null, "tool_calls": [call]});
    let result = json!({"role": "tool", "tool_call_id": "c", "content": "1"});
    let part = |kind: &str| json!([{"role": "user", "content": [{"type": kind, "txt": "Hi"}]}]);
    let cases = [
        (CHAT, json!([{"role": "user", "contents": "Hi"}]), Some("messages[0].content")),
        (CHAT, json!([question, {"role": "user", "content": null}]), Some("messages[1].content")),
        (CHAT, json!([{"role": "system", "Content": "S"}, question]), Some("messages[0].content")),
        (CHAT, part("text"), Some("messages[0].content[0].text")),
        ("/v1/messages", json!([{"role": "user"}]), Some("messages[0].content")),
        ("/v1/responses", json!([{"role": "user"}]), Some("input[0].content")),
        ("/v1/responses", part("input_text"), Some("input[0].content[0].text")),
        (CHAT, json!([question, calls, result]), None),
    ];
    let body = |url: &str, messages: &Value| match url {
        "/v1/responses" => json!({"input": messages, "max_output_tokens": 1}),
        _ => json!({"messages": messages, "max_tokens": 1}),
    };
    let line = |(id, (url, messages, _)): (usize, &(&str, Value, Option<&str>))| {
        envelope(&id.to_string(), url, body(url, messages))
    };
    let job = Job::new(cases.iter().enumerate().map(line).collect::<String>());
    assert_eq!(job.run().answered, 1);
    let rows = job.rows();
    for ((.., param), row) in cases.iter().zip(rows.values()) {
        assert_eq!(row["error"]["param"].as_str(), *param, "{row}");
    }
    let message = rows[&1]["error"]["message"].as_str().unwrap();
    assert!(message.starts_with("messages[0].content: ") && message.contains("\"contents\""));

    let server = Running::start(&job.model, &exact(), waste_server::Settings::default());
    assert_eq!(server.client.post(CHAT, &body(CHAT, &cases[0].1)).status, 200);
}
