//! Requests that are malformed, lack the key, or come from a web page that is not allowed.

use serde_json::{Value, json};
use waste_server::Settings;

use crate::support::*;
use crate::tiny;

fn error(response: Response) -> (u16, Value) {
    (response.status, response.json()["error"].take())
}

#[test]
fn a_bad_field_is_named_before_any_work() {
    let server = crate::tiny_with_fixed_context();
    let tool = json!([{"type": "function", "function": {"name": "f"}}]);
    let schema =
        |schema| json!({"type": "json_schema", "json_schema": {"strict": true, "schema": schema}});
    let user = |content| json!([{"role": "user", "content": content}]);
    let cases = [
        (json!({"messages": []}), "messages"),
        (json!({"messages": [{"role": "king"}]}), "messages[0].role"),
        (json!({"messages": user(json!([{"type": "image_url"}]))}), "messages[0].content[0]"),
        (json!({"max_tokens": -3}), "max_tokens"),
        (json!({"max_completion_tokens": 0}), "max_completion_tokens"),
        (json!({"temperature": 2.5}), "temperature"),
        (json!({"top_p": "1"}), "top_p"),
        (json!({"seed": 1.5}), "seed"),
        (json!({"n": 129}), "n"),
        (json!({"n": 7, "logprobs": true, "top_logprobs": 20}), "n"),
        (json!({"top_logprobs": 2}), "top_logprobs"),
        (json!({"stop": [1]}), "stop"),
        (json!({"stop": "x".repeat(70_000)}), "stop"),
        (json!({"logit_bias": {"320": 1}}), "logit_bias"),
        (json!({"stream_options": 1}), "stream_options"),
        (json!({"reasoning_effort": "highest"}), "reasoning_effort"),
        (json!({"mirostat": 2}), "mirostat"),
        (json!({"functions": [{}]}), "functions[0].name"),
        (json!({"functions": [{"name": "f"}], "tools": tool}), "functions"),
        (
            json!({"functions": [{"name": "f"}], "function_call": {"name": "g"}}),
            "function_call.name",
        ),
        (json!({"function_call": {"name": "f"}}), "function_call"),
        (json!({"moderation": {"model": "m"}}), "moderation"),
        (json!({"verbosity": "low"}), "verbosity"),
        (json!({"modalities": ["text", "audio"]}), "modalities"),
        (json!({"best_of": 2}), "best_of"),
        (json!({"parse_special": true}), "parse_special"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (
            json!({"tools": tool, "tool_choice": {"function": {"name": "g"}}}),
            "tool_choice.function.name",
        ),
        (json!({"tools": [{"type": "function", "function": {}}]}), "tools[0].function.name"),
        (json!({"response_format": {"type": "yaml"}}), "response_format.type"),
        (json!({"response_format": schema(json!({"type": "colour"}))}), "response_format"),
        (json!({"response_format": schema(json!({"uniqueItems": true}))}), "response_format"),
        (json!({"response_format": schema(json!({"$ref": "other.json"}))}), "response_format"),
        (json!({"response_format": schema(json!({"$ref": "#"}))}), "response_format"),
        (
            json!({"response_format": schema(json!({"title": "x".repeat(300_000)}))}),
            "response_format.json_schema.schema",
        ),
    ];
    for (fields, param) in cases {
        let request = with(with(chat("Hi", 1), json!({"stream": true})), fields);
        let response = server.client.post(CHAT, &request);
        assert_eq!(response.status, 400, "{param}");
        let error = error(response).1;
        assert_eq!([&error["param"], &error["type"]], [param, "invalid_request_error"]);
    }
    for (path, request) in
        [(CHAT, chat(&prose(4090, 1), 1)), (TEXT, completion(&prose(900_000, 1), 1))]
    {
        let error = error(server.client.post(path, &request)).1;
        assert_eq!(error["code"], "context_length_exceeded");
        let sentence = "This model's maximum context length is 4096 tokens.";
        assert!(error["message"].as_str().unwrap().contains(sentence), "{error}");
    }
    for prompt in [json!(""), json!([]), json!([1, "b"]), json!([320]), json!(null)] {
        assert_eq!(
            error(server.client.post(TEXT, &json!({"prompt": prompt}))).1["param"],
            "prompt"
        );
    }
    assert_eq!(server.client.metric("passes_total"), 0.0);
    server
        .client
        .ask(CHAT, &with(chat("Hi", 1), json!({"mirostat": 0.0, "user": "u", "unknown": [1]})));
}

#[test]
fn a_body_is_json_as_people_save_it_and_within_limits() {
    let server = crate::tiny_with_fixed_context();
    let status = |body: &[u8]| Response::of(server.client.start(TEXT, body)).status;
    let good = "\u{feff}{\"prompt\": \"é\",\r\n\"max_tokens\": 1}";
    assert_eq!(status(good.as_bytes()), 200);
    assert_eq!(status(&good.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), 200);

    let deep = format!(r#"{{"prompt": "a", "x": {}{}}}"#, "[".repeat(64), "]".repeat(64));
    let latin = [&b"{\"prompt\": \""[..], &b"caf\xe9 ".repeat(300), b"\"}"].concat();
    let bad: [&[u8]; 5] = [b"", b"{", b"[]", &latin, deep.as_bytes()];
    assert_eq!(bad.map(status), [400; 5]);
    assert_eq!(status(format!(r#"{{"x": [{}0]}}"#, "0,".repeat(200_000)).as_bytes()), 413);
    for (headers, expected) in [("Content-Length: 67108865\r\n", 413), ("", 411)] {
        let response = Response::of(server.client.send("POST /v1/completions", headers, b""));
        assert_eq!(error(response).0, expected);
    }
}

#[test]
fn a_body_in_utf16_needs_its_byte_order_mark() {
    let server = tiny(Settings::default());
    let json = completion("café 你好", 2).to_string();
    let expected = server.client.ask(TEXT, &completion("café 你好", 2));
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let marked: Vec<_> = format!("\u{feff}{json}").encode_utf16().flat_map(unit).collect();
        let post = |body: &[u8]| Response::of(server.client.start(TEXT, body));
        let reply = post(&marked).json();
        assert_eq!(reply["choices"], expected["choices"]);
        assert_eq!(reply["usage"]["prompt_tokens"], expected["usage"]["prompt_tokens"]);

        let (unmarked, cut) = (&marked[2..], &marked[..marked.len() - 1]);
        for (body, cause) in [(unmarked, "with a byte order mark"), (cut, "not valid UTF-16")] {
            let (status, error) = error(post(body));
            let message = error["message"].as_str().unwrap();
            assert!(status == 400 && message.starts_with("the body"), "{status} {message}");
            assert!(message.contains(cause), "{message}");
        }
    }
}

#[test]
fn the_key_guards_all_but_health() {
    let server = tiny(Settings::default().api_key("secret"));
    let status = |path, header: &str| Response::of(server.client.send(path, header, b"")).status;
    for header in ["", "Authorization: Bearer secre\r\n", "Authorization: Digest secret\r\n"] {
        let paths = [
            "GET /v1/models",
            "GET /metrics",
            "GET /nowhere",
            "POST /v1/completions",
            "GET /health",
        ];
        assert_eq!(paths.map(|path| status(path, header)), [401, 401, 401, 401, 200]);
    }
    assert_eq!(status("GET /v1/models", "authorization: bearer secret\r\n"), 200);
}

#[test]
fn only_allowed_origins_are_served() {
    let server = tiny(Settings::default().api_key("k").allow_origin("http://app.test/"));
    let from = |line, origin| {
        let headers =
            format!("Origin: {origin}\r\nAccess-Control-Request-Headers: authorization\r\n");
        Response::of(server.client.send(line, &headers, b""))
    };
    for origin in ["http://other.test", "null", "http://test:81", "http://app.test.other.test"] {
        for line in ["POST /v1/completions", "OPTIONS /v1/completions", "GET /health"] {
            let response = from(line, origin);
            assert!(response.status == 403 && !response.head.contains("access-control"));
        }
    }
    let preflight = from("OPTIONS /v1/completions", "http://app.test");
    assert!(preflight.status == 204 && preflight.head.contains("allow-headers: authorization"));
    let refusal = from("POST /v1/completions", "http://app.test");
    assert!(refusal.status == 401 && refusal.head.contains("allow-origin: http://app.test"));
}
