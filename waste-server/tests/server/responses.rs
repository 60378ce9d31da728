//! OpenAI's Responses protocol. The tests in Python hold its JSON to the types of OpenAI's package.

use std::fs;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use waste_model::testing;
use waste_server::Settings;

use crate::support::*;
use crate::tiny;

const RESPONSES: &str = "/v1/responses";

fn request(input: Value, more: Value) -> Value {
    let base = json!({"input": input, "max_output_tokens": 3, "logit_bias": letters(),
        "reasoning": {"effort": "none"}});
    with(base, more)
}

/// The events of a stream, whose names and numbers must be right.
fn events(text: &str) -> Vec<Value> {
    let read = |(number, event): (usize, &str)| {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let data: Value = serde_json::from_str(data).unwrap();
        assert!(data["type"] == name && data["sequence_number"] == number, "{event}");
        data
    };
    text.split_terminator("\n\n").enumerate().map(read).collect()
}

fn stream(client: Client, request: &Value) -> Vec<Value> {
    events(&client.post(RESPONSES, &with(request.clone(), json!({"stream": true}))).text())
}

/// The names of the events without `response.`, each only once where it repeats.
fn names(events: &[Value]) -> String {
    let name = |event: &Value| event["type"].as_str().unwrap().replace("response.", "");
    let mut names: Vec<_> = events.iter().map(name).collect();
    names.dedup();
    names.join(" ")
}

fn ask(client: Client, request: &Value) -> Value {
    let response = client.post(RESPONSES, request);
    let (status, json) = (response.status, response.json());
    assert!(status == 200 && json["error"].is_null(), "{status} {json}");
    json
}

fn refusal(client: Client, request: &Value) -> (u16, Value) {
    let response = client.post(RESPONSES, request);
    (response.status, response.json()["error"].take())
}

/// Asserts that a request has the prompt of the chat completion with these fields. At exact precision
/// only the same prompt gives the same log probabilities.
fn assert_same_prompt(client: Client, request: Value, chat_fields: Value) {
    let scored = json!({"max_output_tokens": 1, "top_logprobs": 2});
    let response = ask(client, &with(request, scored));
    let scored = json!({"logprobs": true, "top_logprobs": 2});
    let reply = client.ask(CHAT, &with(with(chat("", 1), scored), chat_fields));
    assert_eq!(response["usage"]["input_tokens"], reply["usage"]["prompt_tokens"]);
    let expected = &reply["choices"][0]["logprobs"]["content"];
    assert!(expected[0].is_object());
    assert_eq!(&response["output"][0]["content"][0]["logprobs"], expected);
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

#[test]
fn a_request_like_those_of_codex_has_the_prompt_of_the_same_chat() {
    let server = tiny(Settings::default());
    let typed = |role, kind, text| json!({"type": "message", "role": role, "content": [{"type": kind, "text": text}]});
    let input = json!([
        typed("developer", "input_text", "No net."),
        typed("user", "input_text", "Fix it."),
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "item_reference", "id": "rs_gone"},
        typed("assistant", "output_text", "Looking."),
        {"type": "function_call", "call_id": "a", "namespace": "mcp__fs__", "name": "ls", "arguments": "{\"n\":1}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+ \"x\"\n"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "ok"}]},
        {"type": "function_call_output", "call_id": "a", "output": "a.rs"},
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "late"}]},
    ]);
    let fields = json!({
        "model": "gpt", "instructions": "Code.", "tool_choice": "auto", "store": false,
        "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "client_metadata": {"a": "b"},
        "text": {"verbosity": "low"}, "truncation": "auto",
        "tools": [
            {"type": "web_search", "external_web_access": false},
            {"type": "namespace", "name": "mcp__fs__", "description": "Files.",
                "tools": [{"type": "function", "name": "ls", "strict": false, "parameters": {"type": "object"}}]},
            {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}},
        ],
    });

    let tool = |function| json!({"type": "function", "function": function});
    let call =
        |id, name, arguments| json!({"id": id, "function": {"name": name, "arguments": arguments}});
    let result = |id, text| json!({"role": "tool", "tool_call_id": id, "content": text});
    let text =
        json!({"type": "string", "description": "Text that follows this grammar:\nstart: /.+/"});
    let chat = json!({
        "messages": [
            message("system", "Code.\n\nKeep your answers short."),
            message("system", "No net."),
            message("user", "Fix it."),
            {"role": "assistant", "content": "Looking.", "tool_calls": [
                call("a", "mcp__fs__ls", json!({"n": 1})), call("b", "patch", json!({"input": "+ \"x\"\n"}))]},
            result("a", "a.rs"),
            result("b", "ok"),
        ],
        "tools": [
            tool(json!({"name": "mcp__fs__ls", "description": "Files.", "parameters": {"type": "object"}})),
            tool(json!({"name": "patch", "parameters": {"type": "object", "properties": {"input": text},
                "required": ["input"], "additionalProperties": false}})),
            tool(json!({"name": "late"})),
        ],
    });
    assert_same_prompt(server.client, request(input, fields), chat);
}

#[test]
fn thoughts_are_counted_and_come_back_in_each_of_their_forms() {
    let server = tiny(Settings::default());
    let client = server.client;
    let thinking = |input, reasoning| {
        request(input, json!({"reasoning": reasoning, "include": ["reasoning.encrypted_content"]}))
    };
    let low = json!({"effort": "low"});
    let raw = stream(client, &thinking(json!("Hi"), low.clone()));
    assert_eq!(
        names(&raw),
        "created in_progress output_item.added content_part.added reasoning_text.delta \
         reasoning_text.done content_part.done output_item.done incomplete"
    );
    let response = &raw.last().unwrap()["response"];
    assert_eq!(response["usage"]["output_tokens_details"]["reasoning_tokens"], 3);
    let item = &response["output"][0];
    let thoughts = &item["content"][0]["text"];
    assert_eq!(thoughts.as_str().unwrap().len(), 3);

    let summed_up =
        stream(client, &thinking(json!("Hi"), json!({"effort": "low", "summary": "auto"})));
    assert!(
        names(&summed_up).contains("reasoning_summary_part.added reasoning_summary_text.delta")
    );
    let summary = &summed_up.last().unwrap()["response"]["output"][0]["summary"];
    assert_eq!(&summary[0]["text"], thoughts);

    let counts = [
        json!({"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}),
        json!({"type": "reasoning", "summary": [], "content": item["content"]}),
        json!({"type": "reasoning", "summary": summary}),
        json!({"type": "reasoning", "summary": [], "encrypted_content": item["encrypted_content"]}),
        json!({"type": "reasoning", "summary": [], "id": item["id"]}),
        json!({"id": item["id"]}),
    ]
    .map(|item| {
        let input =
            json!([message("user", "Hi"), item, message("assistant", "A"), message("user", "B")]);
        let count = client.ask("/v1/responses/input_tokens", &thinking(input, low.clone()));
        count["input_tokens"].as_u64().unwrap()
    });
    assert_eq!(counts[1..], [counts[0] + 3; 5]);
}

#[test]
fn calls_go_back_under_the_names_and_in_the_forms_that_the_client_declared() {
    let server = tiny(Settings::default());
    let switch = json!({"properties": {"on": {"const": true}}, "required": ["on"], "additionalProperties": false});
    let light = json!({"type": "namespace", "name": "home", "tools": [{"type": "function", "name": "light", "parameters": switch}]});
    let say = json!({"type": "custom", "name": "say", "format": {"type": "grammar", "syntax": "regex", "definition": "yes"}});
    let calling = |tools, choice| {
        request(
            json!("Hi"),
            json!({"tools": tools, "tool_choice": choice, "max_output_tokens": 200, "parallel_tool_calls": false}),
        )
    };

    let named = calling(json!([light]), json!({"type": "function", "name": "light"}));
    let events = stream(server.client, &named);
    assert_eq!(
        names(&events),
        "created in_progress output_item.added function_call_arguments.delta \
         function_call_arguments.done output_item.done completed"
    );
    let call = &events.last().unwrap()["response"]["output"][0];
    assert!(call["name"] == "light" && call["namespace"] == "home", "{call}");
    let arguments: Value = serde_json::from_str(call["arguments"].as_str().unwrap()).unwrap();
    assert_eq!(arguments, json!({"on": true}));

    let allowed = json!({"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "say"}]});
    let response = ask(server.client, &calling(json!([light, say]), allowed.clone()));
    let call = &response["output"][0];
    assert!(call["type"] == "custom_tool_call" && call["name"] == "say", "{call}");
    assert_eq!(call["input"], "yes");

    // The other tool stays in the prompt, so that the start of the conversation is reused.
    let alone = server.client.ask("/v1/responses/input_tokens", &calling(json!([say]), allowed));
    assert!(response["usage"]["input_tokens"].as_u64() > alone["input_tokens"].as_u64());
}

#[test]
fn a_history_that_another_server_has_compacted_goes_on() {
    let server = tiny(Settings::default());
    let count = |first: Value| {
        let request = request(json!([first, message("user", "So?")]), json!({}));
        server.client.ask("/v1/responses/input_tokens", &request)["input_tokens"].take()
    };
    assert_eq!(
        count(json!({"type": "compaction", "encrypted_content": "x"})),
        count(message("user", "[An earlier part of this conversation is left out.]"))
    );
}

#[test]
fn a_stored_response_is_continued_read_and_deleted() {
    let server = tiny(Settings::default());
    let client = server.client;
    let format = json!({"type": "json_schema", "name": "n", "schema": {"const": 7}});
    let first = request(
        json!("One"),
        json!({"instructions": "Old.", "text": {"format": format}, "max_output_tokens": 100}),
    );
    let first = ask(client, &first);
    assert!(first["status"] == "completed" && first["output"][0]["content"][0]["text"] == "7");
    let after = |response: &Value, text| {
        request(json!(text), json!({"previous_response_id": response["id"]}))
    };
    let second = stream(client, &after(&first, "Two")).pop().unwrap()["response"].take();
    let (one, two) = (&first["output"][0], &second["output"][0]);

    let path = format!("{RESPONSES}/{}", first["id"].as_str().unwrap());
    assert_eq!(client.get(&path).json(), first);
    let delete = || Response::of(client.send(&format!("DELETE {path}"), "", b""));
    assert_eq!(delete().json()["deleted"], true);
    assert_eq!((delete().status, client.get(&path).status), (404, 404));
    let unstored = ask(client, &request(json!("One"), json!({"store": false})));
    for gone in [&first, &unstored] {
        let (status, error) = refusal(client, &after(gone, "Two"));
        assert!(status == 400 && error["code"] == "previous_response_not_found", "{error}");
    }

    // The second response keeps the first one's items, but not its instructions.
    let user = |text| message("user", text);
    let answer = |item: &Value| message("assistant", item["content"][0]["text"].as_str().unwrap());
    let history = |form: &dyn Fn(&Value) -> Value| {
        json!([user("One"), form(one), user("Two"), form(two), user("Three")])
    };
    let by_id = history(&|item| json!({"type": "item_reference", "id": item["id"]}));
    for request in [
        after(&second, "Three"),
        request(by_id, json!({})),
        request(history(&Value::clone), json!({})),
    ] {
        assert_same_prompt(client, request, json!({"messages": history(&answer)}));
    }
    let next = ask(client, &after(&second, "Four"));
    let cached = next["usage"]["input_tokens_details"]["cached_tokens"].as_u64();
    assert!(cached >= second["usage"]["input_tokens"].as_u64());
}

#[test]
fn the_store_and_what_a_request_takes_from_it_are_bounded() {
    let dir = container(waste_model::format::synth::Shape::Tiny);
    let (options, settings) = (exact().context(256), Settings::default());
    let floor = waste_server::Server::plan(&dir, &options, &settings).unwrap().floor_bytes;
    let server = Running::start(&dir, &options.budget(floor), settings);
    // The store holds 1 MiB. This item is stored, but says nothing to the model.
    let bulky = |letter: &str| {
        let search =
            json!({"type": "web_search_call", "action": {"query": letter.repeat(400_000)}});
        request(json!([search, message("user", "Hi")]), json!({"max_output_tokens": 1}))
    };
    let ids = ["a", "b", "b", "c"].map(|letter| ask(server.client, &bulky(letter))["id"].take());
    let status =
        |id: &Value| server.client.get(&format!("{RESPONSES}/{}", id.as_str().unwrap())).status;
    assert_eq!(ids.each_ref().map(status), [404, 200, 200, 200]);

    let more = json!({"previous_response_id": ids[3], "user": "u".repeat(300_000)});
    let (status, error) = refusal(server.client, &with(bulky("d"), more));
    assert!(status == 413 && error["param"] == "previous_response_id", "{error}");
}

#[test]
fn a_refusal_names_the_field_as_the_client_wrote_it() {
    let server = crate::tiny_with_fixed_context();
    let after_two = |item| json!({"instructions": "Be.", "input": [{"type": "other"}, message("user", "Hi"), item]});
    let user = |part| after_two(json!({"role": "user", "content": ["Look.", part]}));
    let tools = |tool| json!({"tools": [{"type": "web_search"}, tool]});
    let format = |schema| json!({"text": {"format": {"type": "json_schema", "strict": true, "schema": schema}}});
    let cases = [
        (json!({"input": null}), "input"),
        (json!({"input": 1}), "input"),
        (json!({"input": prose(5000, 1)}), "input"),
        (json!({"instructions": []}), "instructions"),
        (json!({"max_output_tokens": 0.5}), "max_output_tokens"),
        (json!({"top_logprobs": 21}), "top_logprobs"),
        (json!({"temperature": 3}), "temperature"),
        (json!({"background": true}), "background"),
        (json!({"conversation": "conv_1"}), "conversation"),
        (json!({"prompt": {"id": "p"}}), "prompt"),
        (json!({"reasoning": {"mode": "pro"}}), "reasoning.mode"),
        (json!({"reasoning": {"effort": "much"}}), "reasoning.effort"),
        (json!({"metadata": {"a": prose(20_000, 1)}}), "metadata"),
        (json!({"tool_choice": {"type": "web_search_preview"}}), "tool_choice.type"),
        (json!({"tool_choice": {"type": "function", "name": "f"}}), "tool_choice.name"),
        (json!({"tools": [{"type": "web_search"}], "tool_choice": "required"}), "tool_choice"),
        (tools(json!({"type": "function"})), "tools[1].name"),
        (
            tools(json!({"type": "function", "name": "f", "strict": true, "parameters": 1})),
            "tools[1].parameters",
        ),
        (json!({"text": {"format": {"type": "yaml"}}}), "text.format.type"),
        (format(json!(1)), "text.format.schema"),
        (format(json!({"type": "array", "uniqueItems": true})), "text.format"),
        (after_two(json!(1)), "input[2]"),
        (after_two(message("robot", "Hi")), "input[2].role"),
        (after_two(json!({"type": "compaction_trigger"})), "input[2].type"),
        (after_two(json!({"type": "item_reference", "id": "msg_gone"})), "input[2].id"),
        (
            user(json!({"type": "input_image", "image_url": "data:;base64,AA"})),
            "input[2].content[1]",
        ),
    ];
    for (fields, param) in cases {
        let (status, error) = refusal(server.client, &request(json!("Hi"), fields));
        let expected = if param.ends_with(".id") { 404 } else { 400 };
        assert!(status == expected && error["param"] == param, "{param}: {status} {error}");
        assert!(error["message"].as_str().unwrap().starts_with(param), "{error}");
    }
}

#[test]
fn an_image_is_read_as_in_a_chat() {
    let dir = testing::vision_container();
    let server = Running::start(&dir, &exact().vision(true), Settings::default());
    let url = format!("data:;base64,{}", BASE64_STANDARD.encode(testing::bitmap([30, 30], 1)));
    let asking =
        |part| json!([{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]);
    let input = asking(json!({"type": "input_image", "image_url": url, "detail": "auto"}));
    let messages = asking(json!({"type": "image_url", "image_url": {"url": url}}));
    assert_same_prompt(server.client, request(input, json!({})), json!({"messages": messages}));

    let remote = asking(json!({"type": "input_image", "file_id": "file-1"}));
    let (_, error) = refusal(server.client, &request(remote, json!({})));
    assert!(error["message"].as_str().unwrap().contains("fetches nothing"), "{error}");
}

#[test]
fn a_waiting_stream_gets_real_events_and_a_failure_ends_it_with_two() {
    let server = tiny(Settings::default().parallel(1).keep_alive(Duration::from_millis(5)));
    let (client, streamed) = (server.client, json!({"stream": true}));
    let blocker = client.post(TEXT, &with(completion("a", 4000), streamed.clone()));
    let mut waiting = client.post(RESPONSES, &request(json!("Hi"), streamed));
    let start: String = (0..3).map(|_| waiting.chunk().unwrap()).collect();
    assert_eq!((events(&start).len(), &*names(&events(&start))), (4, "created in_progress"));
    drop(blocker);
    assert!(names(&events(&(start + &waiting.text()))).ends_with("output_item.done incomplete"));
    drop(server.running);

    let running = Running::start(&server.dir, &exact(), Settings::default());
    fs::write(server.dir.path().join("experts-L2.bin"), b"").unwrap();
    let events = stream(running.client, &request(json!("Hi"), json!({})));
    assert_eq!(names(&events), "created in_progress error failed");
    let response = &events.last().unwrap()["response"];
    assert!(response["status"] == "failed" && response["error"]["code"] == "server_error");
    assert!(response["error"]["message"].as_str().unwrap().contains("of layer 2"));
}

#[test]
fn log_probabilities_that_outgrow_a_chunk_arrive_whole() {
    let server = tiny(Settings::default());
    let fields = json!({"max_output_tokens": 30, "top_logprobs": 20, "stream": true});
    let mut response = server.client.post(RESPONSES, &request(json!("Hi"), fields));
    let chunks: Vec<_> = std::iter::from_fn(|| response.chunk()).collect();
    assert!(chunks.iter().all(|chunk| chunk.len() < 20_000));
    let events = events(&chunks.concat());
    let deltas = events.iter().filter(|event| event["type"] == "response.output_text.delta");
    let scores: Value = deltas.map(|event| event["logprobs"][0].clone()).collect();
    assert!(scores.to_string().len() > 20_000);
    assert_eq!(events.last().unwrap()["response"]["output"][0]["content"][0]["logprobs"], scores);
}
