//! Anthropic's protocol.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use waste_model::format::synth::Shape;
use waste_model::testing;
use waste_server::Settings;

use crate::support::*;
use crate::{cached, tiny};

const MESSAGES: &str = "/v1/messages";
const COUNT: &str = "/v1/messages/count_tokens";

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

/// A request whose reply is three letters, with the members of `more` added.
fn request(more: Value) -> Value {
    let base = json!({
        "model": "any", "messages": [user("Hi")], "max_tokens": 3, "logit_bias": letters(),
        "thinking": {"type": "disabled"},
    });
    with(base, more)
}

/// The data of a stream's events, each of which must be named after its type.
fn events(response: Response) -> Vec<Value> {
    let event = |text: &str| {
        let (name, data) = text.split_once("\ndata: ").unwrap();
        let data: Value = serde_json::from_str(data).unwrap();
        assert_eq!(name.strip_prefix("event: "), data["type"].as_str());
        data
    };
    response.text().split_terminator("\n\n").map(event).collect()
}

/// The status, the type and the message of an error.
fn error(response: Response) -> (u16, String, String) {
    let (status, json) = (response.status, response.json());
    assert_eq!(json["type"], "error", "{json}");
    let member = |key: &str| json["error"][key].as_str().unwrap().to_owned();
    (status, member("type"), member("message"))
}

fn prompt_tokens(message: &Value) -> u64 {
    let kinds = ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"];
    kinds.iter().map(|&kind| message["usage"][kind].as_u64().unwrap()).sum()
}

#[test]
fn an_agent_s_history_gives_the_prompt_of_the_same_chat_completion() {
    let dir = testing::vision_container();
    let server = Running::start(&dir, &exact().vision(true), Settings::default());
    let image = BASE64_STANDARD.encode(testing::bitmap([30, 30], 1));
    let schema = json!({"type": "object", "properties": {"x": {"type": "number"}}});
    let text = |text| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});

    let call = |id, x| json!({"id": id, "function": {"name": "f", "arguments": format!(r#"{{"x": {x}}}"#)}});
    let picture =
        json!({"type": "image_url", "image_url": {"url": format!("data:;base64,{image}")}});
    let as_chat = with(
        chat("", 3),
        json!({
            "thinking": true,
            "tools": [{"type": "function", "function": {"name": "f", "description": "F", "parameters": schema}}],
            "messages": [
                {"role": "system", "content": "A\nB"},
                user("C\nD"),
                {"role": "assistant", "reasoning_content": "Hm", "content": "So", "tool_calls": [call("a", 1), call("b", 2)]},
                {"role": "tool", "tool_call_id": "a", "content": [text("E"), picture]},
                {"role": "tool", "tool_call_id": "b", "content": "The tool failed.\nNo"},
                user("G"),
            ],
        }),
    );
    let [_, expected] = [(); 2].map(|()| server.client.ask(CHAT, &as_chat));

    let call = |id, x| json!({"type": "tool_use", "id": id, "name": "f", "input": {"x": x}});
    let picture = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": image}});
    let as_messages = request(json!({
        "thinking": {"type": "adaptive"},
        "metadata": {"user_id": "u"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "system": [text("x-anthropic-billing-header: cc_version=2.1; cch=fa690;"), text("A"), text("B")],
        "tool_choice": {"type": "auto"},
        "tools": [
            {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"},
            {"name": "f", "description": "F", "input_schema": schema, "defer_loading": true},
        ],
        "messages": [
            user("C"),
            user(json!([text("D")])),
            {"role": "assistant", "content": [
                {"type": "redacted_thinking", "data": "zz"},
                {"type": "thinking", "thinking": "Hm", "signature": "another server's"},
                text("S"), call("a", 1), text("o"), call("b", 2),
            ]},
            user(json!([
                {"type": "tool_result", "tool_use_id": "b", "content": "No", "is_error": true},
                text("G"),
                {"type": "tool_result", "tool_use_id": "a", "content": [text("E"), picture]},
            ])),
        ],
    }));
    let reply = server.client.ask("/v1/messages?beta=true", &as_messages);
    let thoughts = &expected["choices"][0]["message"]["reasoning_content"];
    assert_eq!(&reply["content"][0]["thinking"], thoughts);
    assert_eq!(prompt_tokens(&reply), expected["usage"]["prompt_tokens"]);
    // Checkpoints are found by their tokens, so only the same prompt reuses as much.
    assert_eq!(reply["usage"]["cache_read_input_tokens"], cached(&expected));
    assert!(cached(&expected) + 1 >= prompt_tokens(&reply));
    assert_eq!(server.client.ask(COUNT, &as_messages)["input_tokens"], prompt_tokens(&reply));

    let mut damaged = as_messages;
    damaged["messages"][3]["content"][1] =
        json!({"type": "image", "source": {"type": "base64", "data": "$"}});
    let (.., message) = error(server.client.post(MESSAGES, &damaged));
    assert!(message.starts_with("messages[3].content[1].source: "), "{message}");
}

#[test]
fn a_stream_has_the_whole_message_in_named_events() {
    let server = tiny(Settings::default());
    let on = json!({"properties": {"on": {"const": true}}, "required": ["on"], "additionalProperties": false});
    let call = json!({
        "tools": [{"name": "f", "input_schema": on}], "max_tokens": 200,
        "tool_choice": {"type": "any", "disable_parallel_tool_use": true},
    });
    let thoughts = json!({"thinking": {"type": "enabled", "budget_tokens": 1024}});
    let format = json!({"type": "json_schema", "schema": {"const": [1]}});
    let cases = [
        (json!({}), "text", "max_tokens"),
        (thoughts, "thinking", "max_tokens"),
        (call, "tool_use", "tool_use"),
        (json!({"output_config": {"format": format}, "max_tokens": 99}), "text", "end_turn"),
    ];
    for (more, kind, reason) in cases {
        let whole = server.client.ask(MESSAGES, &request(more.clone()));
        let [block] = &whole["content"].as_array().unwrap()[..] else { panic!("{whole}") };
        assert_eq!([&block["type"], &whole["stop_reason"]], [kind, reason]);

        let streamed = request(with(more, json!({"stream": true})));
        let mut events = events(server.client.post(MESSAGES, &streamed));
        events.retain(|event| event["type"] != "ping");
        let [start, opening, deltas @ .., closing, end, stop] = &events[..] else { panic!() };
        assert_eq!(start["message"]["usage"]["input_tokens"], prompt_tokens(&whole));
        assert_eq!(opening["content_block"]["type"], kind);
        assert_eq!(*closing, json!({"type": "content_block_stop", "index": 0}));
        assert_eq!(end["delta"], json!({"stop_reason": reason, "stop_sequence": null}));
        assert_eq!(prompt_tokens(end), prompt_tokens(&whole));
        assert_eq!(end["usage"]["output_tokens"], whole["usage"]["output_tokens"]);
        assert_eq!(stop["type"], "message_stop");
        let joined = |key: &str| -> String {
            deltas.iter().filter_map(|event| event["delta"][key].as_str()).collect()
        };
        for key in ["text", "thinking", "signature"] {
            assert_eq!(joined(key), block[key].as_str().unwrap_or_default());
        }
        if kind == "tool_use" {
            assert_eq!(block["input"], json!({"on": true}));
            assert_eq!(joined("partial_json"), r#"{"on":true}"#);
        }
    }
}

#[test]
fn a_reply_says_what_has_stopped_it_and_an_overflow_has_anthropic_s_words() {
    let dir = container(Shape::Tiny);
    let server = Running::start(&dir, &exact().context(256), Settings::default());
    let ask = |more| server.client.ask(MESSAGES, &request(more));
    let plain = ask(json!({}));
    let text = plain["content"][0]["text"].as_str().unwrap();
    let stopped = ask(json!({"stop_sequences": ["?", text]}));
    assert_eq!([&stopped["stop_reason"], &stopped["stop_sequence"]], ["stop_sequence", text]);
    assert_eq!(stopped["content"], json!([]));

    // Each letter is a token.
    let markup = prompt_tokens(&plain) as usize - "Hi".len();
    let of_length =
        |tokens| json!({"messages": [user(prose(tokens - markup, 1))], "max_tokens": 64_000});
    let cut = ask(of_length(254));
    assert_eq!(cut["stop_reason"], "model_context_window_exceeded");
    assert_eq!(cut["usage"]["output_tokens"], 2);
    assert_eq!(server.client.ask(COUNT, &request(of_length(300)))["input_tokens"], 300);
    for (tokens, counted) in [(256, 256), (9000, 1536)] {
        let (status, _, message) = error(server.client.post(MESSAGES, &request(of_length(tokens))));
        let words = format!("prompt is too long: {counted} tokens > 255 maximum");
        assert!(status == 400 && message.starts_with(&words), "{message}");
    }
}

#[test]
fn a_limit_of_0_computes_the_prompt_for_a_later_request() {
    let server = tiny(Settings::default());
    let warming = server.client.ask(MESSAGES, &request(json!({"max_tokens": 0})));
    assert_eq!((&warming["content"], &warming["stop_reason"]), (&json!([]), &json!("max_tokens")));
    assert_eq!(warming["usage"]["output_tokens"], 0);
    let reply = server.client.ask(MESSAGES, &request(json!({})));
    assert!(reply["usage"]["input_tokens"].as_u64().unwrap() <= 1, "{reply}");
}

#[test]
fn a_last_turn_of_the_assistant_is_continued() {
    let server = tiny(Settings::default());
    let whole = server.client.ask(MESSAGES, &request(json!({"max_tokens": 6})));
    let (start, rest) = whole["content"][0]["text"].as_str().unwrap().split_at(3);
    let messages = json!([user("Hi"), {"role": "assistant", "content": start}]);
    let continued = server.client.ask(MESSAGES, &request(json!({"messages": messages})));
    assert_eq!(continued["content"], json!([{"type": "text", "text": rest}]));
    assert_eq!(prompt_tokens(&continued), prompt_tokens(&whole) + 3);
}

#[test]
fn a_refusal_names_the_field_as_the_client_spells_it() {
    let server = tiny(Settings::default());
    let block = |block| json!({"system": "S", "messages": [user(json!(["a", block]))]});
    let image = |source| block(json!({"type": "image", "source": source}));
    let format =
        |schema| json!({"output_config": {"format": {"type": "json_schema", "schema": schema}}});
    let cases = [
        (json!({"messages": []}), "messages"),
        (json!({"messages": [7]}), "messages[0].role"),
        (json!({"system": [{"type": "text", "text": 1}]}), "system[0].text"),
        (block(json!(7)), "messages[0].content[1]"),
        (image(json!({"type": "base64", "data": "AAAA"})), "messages[0].content[1].source"),
        (image(json!({"type": "file", "file_id": "1"})), "messages[0].content[1].source"),
        (
            block(json!({"type": "document", "citations": {"enabled": true}})),
            "messages[0].content[1].citations.enabled",
        ),
        (json!({"tools": [{"type": "web_search_20250305", "name": "s"}]}), "tools[0].type"),
        (json!({"tools": [{"input_schema": {}}]}), "tools[0].name"),
        (
            json!({"tools": [{"name": "f", "input_schema": 1, "strict": true}]}),
            "tools[0].input_schema",
        ),
        (
            json!({"tools": [{"name": "f"}], "tool_choice": {"type": "tool", "name": "g"}}),
            "tool_choice.name",
        ),
        (json!({"tool_choice": {"type": "required"}}), "tool_choice.type"),
        (json!({"stop_sequences": ["a".repeat(70_000)]}), "stop_sequences"),
        (format(json!(1)), "output_config.format.schema"),
        (json!({"output_config": {"task_budget": {"total": 9}}}), "output_config.task_budget"),
        (json!({"mcp_servers": [{"name": "m"}]}), "mcp_servers"),
        (json!({"thread": {"type": "fork"}}), "thread.type"),
        (json!({"compaction": {"type": "summarize"}}), "compaction"),
        (json!({"response_format": {"type": "json_object"}}), "response_format"),
        (json!({"temperature": 9}), "temperature"),
    ];
    for (more, field) in cases {
        let (status, kind, message) = error(server.client.post(MESSAGES, &request(more)));
        assert_eq!((status, &*kind), (400, "invalid_request_error"));
        assert!(message.starts_with(&format!("{field}: ")), "{field} is not named in {message}");
    }
}

#[test]
fn either_header_may_hold_the_key() {
    let server = tiny(Settings::default().api_key("secret"));
    let body = request(json!({})).to_string();
    let send = |line, headers: &str| {
        let headers = format!("{headers}Content-Length: {}\r\n", body.len());
        Response::of(server.client.send(line, &headers, body.as_bytes()))
    };
    for headers in [
        "x-api-key: secret\r\n",
        "Authorization: Bearer secret\r\n",
        "x-api-key: other\r\nAuthorization: Bearer secret\r\n",
        "x-api-key: secret\r\nAuthorization: Bearer other\r\n",
    ] {
        assert_eq!(send("POST /v1/messages/count_tokens", headers).status, 200);
        let models = Response::of(server.client.send("GET /v1/models", headers, b""));
        assert_eq!(models.json()["data"][0]["type"], "model");
    }
    for headers in ["", "x-api-key: other\r\n"] {
        let (status, kind, message) = error(send("POST /v1/messages", headers));
        assert!(status == 401 && kind == "authentication_error" && message.contains("x-api-key"));
    }
}

#[test]
fn a_silent_stream_gets_pings_and_a_failed_one_ends_with_an_error() {
    let server = tiny(Settings::default().parallel(1).keep_alive(Duration::from_millis(5)));
    let streamed = request(json!({"stream": true}));
    let bank = server.dir.path().join("experts-L2.bin");
    let sound = std::fs::read(&bank).unwrap();
    std::fs::write(&bank, b"").unwrap();
    let last = events(server.client.post(MESSAGES, &streamed)).pop().unwrap();
    assert_eq!([&last["type"], &last["error"]["type"]], ["error", "api_error"]);
    std::fs::write(&bank, sound).unwrap();

    let _blocker = server.client.post(TEXT, &with(completion("a", 4000), json!({"stream": true})));
    let mut waiting = server.client.post(MESSAGES, &streamed);
    assert!(waiting.chunk().unwrap().starts_with("event: message_start\n"));
    assert_eq!(waiting.chunk().unwrap(), "event: ping\ndata: {\"type\":\"ping\"}\n\n");
}
