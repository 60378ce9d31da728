//! Histories that clients have damaged, and messages that the model is to go on with.

use serde_json::{Value, json};
use waste_server::Settings;

use crate::agent::respelled;
use crate::dialects::all_dialects;
use crate::support::*;
use crate::{cached, tiny};

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

fn request(messages: &[Value]) -> Value {
    with(chat("", 2), json!({"messages": messages}))
}

#[test]
fn odd_arguments_and_cut_characters_are_taken() {
    let server = tiny(Settings::default());
    for arguments in ["[1,2]", "null", r#""{\"a\": 1}""#, r#"{"a": "#] {
        let function = json!({"name": "clock", "arguments": arguments});
        let calls = json!([{"id": "c1", "type": "function", "function": function}]);
        let messages = [
            user("What time is it?"),
            json!({"role": "assistant", "content": null, "tool_calls": calls}),
            json!({"role": "tool", "tool_call_id": "c1", "content": "noon"}),
        ];
        server.client.ask(CHAT, &request(&messages));
    }
    let whole = request(&[user("Cut \u{fffd}")]);
    let prompt_tokens = server.client.ask(CHAT, &whole)["usage"]["prompt_tokens"].take();
    let text = whole.to_string();
    let (before, after) = text.split_once('\u{fffd}').unwrap();
    for cut in [&br"\ud83d"[..], br"\ude00", b"\xf0\x9f"] {
        let body = [before.as_bytes(), cut, after.as_bytes()].concat();
        assert_eq!(cached(&Response::of(server.client.start(CHAT, body)).json()), prompt_tokens);
    }
}

#[test]
fn other_json_in_place_of_an_earlier_text_is_read_as_text() {
    let server = tiny(Settings::default());
    let count = |path, content: &Value| {
        let reply = json!({"role": "assistant", "content": content, "tool_calls": {}});
        let request = request(&[user(content.clone()), reply, user("So?")]);
        server.client.ask(path, &request)
    };
    for path in ["/tokenize", "/v1/messages/count_tokens"] {
        let plain = count(path, &json!("[7]"));
        for odd in [json!([{"type": "text", "text": [7]}]), json!({"type": "text", "text": "[7]"})]
        {
            assert_eq!(count(path, &odd), plain, "{path} {odd}");
        }
    }
}

#[test]
fn a_tool_choice_may_be_spelled_as_in_another_protocol() {
    let server = tiny(Settings::default());
    let prompt = |choice| {
        let tools = json!([{"type": "function", "function": {"name": "f"}}]);
        let fields = json!({"tools": tools, "tool_choice": choice});
        server.client.ask("/tokenize", &with(chat("Hi", 1), fields))
    };
    for (other, own) in [
        (json!("any"), json!("required")),
        (json!({"type": "auto"}), json!("auto")),
        (json!({"type": "none"}), json!("none")),
        (json!({"type": "function", "name": "f"}), json!({"function": {"name": "f"}})),
    ] {
        assert_eq!(prompt(other), prompt(own));
    }
}

#[test]
fn an_attachment_is_refused_when_it_is_new_and_never_after() {
    let server = tiny(Settings::default());
    let file = |data: &str| json!({"type": "file", "file": {"filename": "a", "file_data": data}});
    for part in [
        json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}),
        json!({"type": "input_audio", "input_audio": {"data": prose(20_000, 1), "format": "wav"}}),
        file("data:application/pdf;base64,JVBERi0xLjQK"),
    ] {
        let refusal = server.client.post(CHAT, &request(&[user([part.clone()])])).json();
        assert_eq!(refusal["error"]["param"], "messages[0].content[0]");
        server.client.ask(CHAT, &request(&[user([part.clone()]), user("Never mind.")]));
        server.client.ask(CHAT, &request(&[json!({"role": "tool", "content": [part]})]));
    }
    let typed = server.client.ask(CHAT, &request(&[user("File a:\nHello")]));
    for data in ["data:text/plain;base64,SGVsbG8=", "SGVsbG8="] {
        let attached = server.client.ask(CHAT, &request(&[user([file(data)])]));
        assert_eq!(cached(&attached), typed["usage"]["prompt_tokens"]);
    }
}

fn continuing(request: &Value, message: Value) -> Value {
    let messages = [user("Go"), with(message, json!({"role": "assistant"}))];
    let fields = json!({"messages": messages, "continue_final_message": true, "add_generation_prompt": false});
    with(request.clone(), fields)
}

#[test]
fn a_cut_reply_goes_on_as_if_it_had_not_been_cut() {
    let server = tiny(Settings::default());
    for (thinking, key) in [(false, "content"), (true, "reasoning_content")] {
        let request = |tokens| with(chat("Go", tokens), json!({"thinking": thinking}));
        let text = |reply: &Value| reply["choices"][0]["message"][key].as_str().unwrap().to_owned();
        let start = server.client.ask(CHAT, &request(5));
        let rest = server.client.ask(CHAT, &continuing(&request(7), json!({key: text(&start)})));
        assert_eq!(cached(&rest) + 1, start["usage"]["total_tokens"]);
        assert_eq!(text(&start) + &text(&rest), text(&server.client.ask(CHAT, &request(12))));
    }
}

#[test]
fn each_dialect_goes_on_with_an_answer_or_a_thought_under_a_grammar() {
    let schema = json!({"type": "object", "properties": {"word": {"const": "yes"}},
        "required": ["word"], "additionalProperties": false});
    let format = json!({"type": "json_schema", "json_schema": {"name": "s", "schema": schema}});
    for (name, model) in all_dialects() {
        let server = Running::start(&model.dir, &exact(), Settings::default());
        let answering = with(model.sampling.clone(), json!({"response_format": format}));
        let ask = |request, message| {
            server.client.ask(CHAT, &continuing(request, message))["choices"][0]["message"].take()
        };
        let rest = ask(&answering, json!({"reasoning_content": "Hm", "content": r#"{"word": "y"#}));
        assert_eq!(
            (&rest["content"], rest.get("reasoning_content")),
            (&json!(r#"es"}"#), None),
            "{name}"
        );

        let rest = ask(&answering, json!({"reasoning_content": "Hm"}));
        let thinks = !["Granite", "Kimi-Linear"].contains(&name);
        assert_eq!(rest["reasoning_content"].is_string(), thinks, "{name}: {rest}");
        assert_eq!(rest["content"], r#"{"word": "yes"}"#, "{name}");

        let calling = model.request(&[]);
        respelled(
            &ask(&calling, json!({"content": "So"}))["tool_calls"][0]["function"]["arguments"],
        );

        let refusal = server.client.post(CHAT, &continuing(&answering, json!({"content": "No"})));
        assert_eq!(refusal.json()["error"]["param"], "response_format", "{name}");
    }
}
