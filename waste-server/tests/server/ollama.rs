//! Ollama's protocol. Its requests are held to the chat completions that mean the same.

use std::fs;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use waste_model::format::synth::Shape;
use waste_model::testing;
use waste_server::Settings;

use crate::completions::with_markers;
use crate::support::*;
use crate::tiny;

const API_CHAT: &str = "/api/chat";
const GENERATE: &str = "/api/generate";

/// A request for four letters, without thoughts and not streamed.
fn short(fields: Value) -> Value {
    let options = fields.get("options").cloned().unwrap_or(json!({}));
    let request = with(json!({"model": "m", "stream": false, "think": false}), fields);
    with(
        request,
        json!({"options": with(json!({"num_predict": 4, "logit_bias": letters()}), options)}),
    )
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn lines(response: Response) -> Vec<Value> {
    assert!(response.head.contains("content-type: application/x-ndjson"), "{}", response.head);
    let text = response.text();
    assert!(text.ends_with('\n'));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The lines of the response to `request` when it leaves `stream` out.
fn stream(client: Client, path: &str, request: &Value) -> Vec<Value> {
    lines(client.post(path, &with(request.clone(), json!({"stream": null}))))
}

fn text_at(lines: &[Value], pointer: &str) -> String {
    lines.iter().filter_map(|line| line.pointer(pointer)?.as_str()).collect()
}

/// Asserts that `request` has the very prompt of `twin`, a request in OpenAI's protocol, since all of it
/// is then reused. Returns the response and the twin's choice.
#[track_caller]
fn same_prompt(client: Client, path: &str, request: &Value, twin: Value) -> (Value, Value) {
    let (twin_path, base) = match twin.get("prompt") {
        Some(_) => (TEXT, completion("", 4)),
        None => (CHAT, chat("", 4)),
    };
    let mut expected = client.ask(twin_path, &with(base, twin));
    let response = client.ask(path, request);
    let counts = [&response["prompt_eval_count"], &response["prompt_eval_cached_count"]];
    assert_eq!(counts, [&expected["usage"]["prompt_tokens"]; 2], "{request}");
    (response, expected["choices"][0].take())
}

#[track_caller]
fn assert_refused(response: Response, status: u16, start: &str) {
    let (found, body) = (response.status, response.json());
    assert!(found == status && body["error"].as_str().unwrap().starts_with(start), "{body}");
}

#[test]
fn a_chat_is_streamed_by_default_and_ends_with_its_counts() {
    let server = tiny(Settings::default());
    let client = server.client;
    let fields = json!({"messages": [user("Hi")], "logprobs": true, "top_logprobs": 2});
    let request = short(fields.clone());
    let parts = stream(client, API_CHAT, &request);
    let (whole, twin) = same_prompt(client, API_CHAT, &request, fields);
    let content = &twin["message"]["content"];
    assert_eq!(whole["message"], json!({"role": "assistant", "content": content}));
    assert_eq!(whole["logprobs"], twin["logprobs"]["content"]);
    assert_eq!(text_at(&parts, "/message/content"), *content);
    let scores = parts.iter().filter_map(|line| line["logprobs"].as_array()).flatten();
    assert_eq!(scores.cloned().collect::<Value>(), whole["logprobs"]);

    let (last, earlier) = parts.split_last().unwrap();
    assert!(earlier.iter().all(|line| line["done"] == false && line["model"] == "m"));
    assert_eq!(last["prompt_eval_cached_count"], 0);
    for end in [last, &whole] {
        let ending = json!([end["done"], end["done_reason"], end["eval_count"]]);
        assert_eq!(ending, json!([true, "length", 4]));
        let time = |name: &str| end[format!("{name}_duration")].as_u64().unwrap();
        assert!(time("total").abs_diff(time("load") + time("prompt_eval") + time("eval")) <= 2);
    }
}

#[test]
fn options_choose_the_tokens_and_the_end_of_a_reply() {
    let dir = container(Shape::TinyGranite);
    let server = Running::start(&dir, &exact().context(40), Settings::default().max_tokens(6));
    let ask = |options: Value| {
        let request = short(json!({"prompt": "Once upon a time", "raw": true, "options": options}));
        server.client.ask(GENERATE, &request)
    };
    let sampling = json!({"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9,
        "repeat_penalty": 1.1, "repeat_last_n": 64, "seed": 7});
    let twin = server.client.ask(TEXT, &with(completion("Once upon a time", 4), sampling.clone()));
    let runner = json!({"num_ctx": 8, "num_gpu": 99, "num_keep": 4, "use_mmap": false, "mirostat": 0,
        "mirostat_tau": 5, "tfs_z": 1, "penalize_newline": true});
    let sampled = ask(with(sampling, runner));
    assert_eq!(sampled["response"], twin["choices"][0]["text"]);
    let greedy = ask(json!({}));
    assert_ne!(sampled["response"], greedy["response"]);

    for (limit, tokens) in [(json!(-1), 24), (json!(-2), 24), (json!(0), 6), (Value::Null, 6)] {
        assert_eq!(ask(json!({"num_predict": limit}))["eval_count"], tokens, "{limit}");
    }
    let stopped = ask(json!({"stop": [&greedy["response"].as_str().unwrap()[..2]]}));
    assert_eq!([&stopped["response"], &stopped["done_reason"]], ["", "stop"]);
}

#[test]
fn thoughts_are_kept_apart_and_taken_back() {
    let server = tiny(Settings::default());
    let request = short(json!({"messages": [user("Hi")], "think": "low"}));
    let twin = json!({"messages": [user("Hi")], "thinking": null, "reasoning_effort": "low"});
    let (whole, twin) = same_prompt(server.client, API_CHAT, &request, twin);
    let thoughts = twin["message"]["reasoning_content"].as_str().unwrap();
    assert_eq!([&whole["message"]["thinking"], &whole["message"]["content"]], [thoughts, ""]);
    assert_eq!(text_at(&stream(server.client, API_CHAT, &request), "/message/thinking"), thoughts);

    let reply = |key: &str| json!({"role": "assistant", "content": "Yes.", key: "Hm."});
    let history = |middle: &[Value]| [&[user("Hi")], middle, &[user("So?")]].concat();
    let twin = json!({"messages": history(&[reply("reasoning_content")]), "thinking": true});
    let apart = json!({"role": "thinking", "content": "Hm."});
    for middle in [&[reply("thinking")][..], &[apart, reply("unknown")]] {
        let request = short(json!({"messages": history(middle), "think": true}));
        same_prompt(server.client, API_CHAT, &request, twin.clone());
    }
}

fn light() -> Value {
    let parameters = json!({"type": "object", "properties": {"on": {"type": "boolean"}},
        "required": ["on"], "additionalProperties": false});
    json!({"type": "function", "function": {"name": "light", "parameters": parameters}})
}

#[test]
fn a_call_has_an_object_of_arguments_and_can_be_sent_back() {
    let server = tiny(Settings::default());
    let request = short(json!({"messages": [user("Hi")], "tools": [light()],
        "tool_choice": {"function": {"name": "light"}}, "options": {"num_predict": 400}}));
    let whole = server.client.ask(API_CHAT, &request);
    let function = &whole["message"]["tool_calls"][0]["function"];
    assert!(function["name"] == "light" && function["arguments"]["on"].is_boolean(), "{whole}");
    assert_eq!([&whole["done_reason"], &whole["message"]["content"]], ["stop", ""]);
    let parts = stream(server.client, API_CHAT, &request);
    let streamed = parts.iter().filter_map(|line| line.pointer("/message/tool_calls/0/function"));
    assert_eq!(streamed.collect::<Vec<_>>(), [function]);

    let messages = json!([user("Hi"), whole["message"], {"role": "tool", "content": "Done."}]);
    let next = server.client.ask(API_CHAT, &short(json!({"messages": messages})));
    assert_eq!(next["eval_count"], 4);
}

#[test]
fn results_find_their_calls_by_id_by_name_or_by_order() {
    let server = tiny(Settings::default());
    let history = |ids: [&str; 3], results: &[(&str, &str, &str)]| {
        let call =
            |(n, (id, name))| json!({"id": id, "function": {"name": name, "arguments": {"n": n}}});
        let calls: Value = ids.into_iter().zip(["f", "g", "f"]).enumerate().map(call).collect();
        let result = |&(key, value, text): &(&str, &str, &str)| json!({"role": "tool", key: value, "content": text});
        let start = [user("Hi"), json!({"role": "assistant", "tool_calls": calls})];
        json!({"messages": start.into_iter().chain(results.iter().map(result)).collect::<Value>()})
    };
    let (id, name) = ("tool_call_id", "tool_name");
    let twin = history(["a", "b", "c"], &[(id, "a", "1"), (id, "b", "2"), (id, "c", "3")]);
    for (ids, results) in [
        (["", "", ""], [(name, "", "1"), (name, "", "2"), (name, "", "3")]),
        (["", "", ""], [(name, "g", "2"), (name, "f", "1"), (name, "f", "3")]),
        (["", "", ""], [(name, "", "1"), (name, "", "3"), (name, "g", "2")]),
        (["a", "b", "c"], [(id, "c", "3"), (name, "f", "1"), (id, "unknown", "2")]),
        (["x", "x", "x"], [(id, "x", "1"), (id, "x", "2"), (id, "x", "3")]),
    ] {
        same_prompt(server.client, API_CHAT, &short(history(ids, &results)), twin.clone());
    }
}

#[test]
fn what_ollama_s_clients_write_loosely_is_repaired() {
    let server = tiny(Settings::default());
    let tool = |kind: &str, parameters: Value| json!([{"type": kind, "function": {"name": "f", "parameters": parameters}}]);
    let union = |names: Value| json!({"x": {"type": names}});
    let request = short(json!({
        "messages": [{"role": "USER", "content": "Hi", "images": null}, {"role": "assistant"}],
        "tools": tool("", json!({"properties": union(json!("string, integer")), "required": null})),
        "format": "", "keep_alive": "5m",
    }));
    let tools = tool("function", json!({"properties": union(json!(["integer", "string"]))}));
    same_prompt(
        server.client,
        API_CHAT,
        &request,
        json!({"messages": [user("Hi")], "tools": tools}),
    );
}

#[test]
fn a_format_is_json_or_a_schema() {
    let server = tiny(Settings::default());
    let options = json!({"num_predict": 200, "logit_bias": {"34": 50, "125": 100}});
    let schema = json!({"type": "object", "required": ["n"], "additionalProperties": false,
        "properties": {"n": {"enum": [7]}, "unenforced": {"type": "array", "uniqueItems": true}}});
    for (format, expected) in [(json!("json"), json!({})), (schema, json!({"n": 7}))] {
        let fields = json!({"format": format, "options": options});
        let chat = short(with(fields.clone(), json!({"messages": [user("Hi")]})));
        let prompt = short(with(fields, json!({"prompt": "Hi"})));
        let texts = [
            server.client.ask(API_CHAT, &chat)["message"]["content"].take(),
            server.client.ask(GENERATE, &prompt)["response"].take(),
        ];
        for text in texts {
            assert_eq!(serde_json::from_str::<Value>(text.as_str().unwrap()).unwrap(), expected);
        }
    }
}

#[test]
fn a_prompt_is_a_turn_and_its_context_carries_the_conversation_on() {
    let server = tiny(Settings::default());
    let system = |text: &str| json!({"role": "system", "content": text});
    let request = short(json!({"prompt": "Héllo", "system": "Be brief.", "think": true}));
    let mut messages = vec![system("Be brief."), user("Héllo")];
    let twin = |messages: &[Value]| json!({"messages": messages, "thinking": true});
    let (first, choice) = same_prompt(server.client, GENERATE, &request, twin(&messages));
    assert_eq!(first["thinking"], choice["message"]["reasoning_content"]);
    let parts = stream(server.client, GENERATE, &request);
    assert_eq!(parts.last().unwrap()["context"], first["context"]);

    messages.extend([choice["message"].clone(), user("So?")]);
    let next = json!({"prompt": "So?", "context": first["context"], "think": true});
    same_prompt(server.client, GENERATE, &short(next.clone()), twin(&messages));
    messages[0] = system("Be long.");
    let next = short(with(next, json!({"system": "Be long."})));
    let (second, choice) = same_prompt(server.client, GENERATE, &next, twin(&messages));

    messages.extend([choice["message"].clone(), user("And?")]);
    let last = short(json!({"prompt": "And?", "context": second["context"], "think": true}));
    same_prompt(server.client, GENERATE, &last, twin(&messages));
}

#[test]
fn a_raw_prompt_is_continued_with_its_control_tokens() {
    let server = tiny(Settings::default());
    for fields in [json!({"raw": true}), json!({"template": "{{ .Prompt }}"})] {
        let request = short(with(fields, json!({"prompt": "<|open|>Once"})));
        let twin = json!({"prompt": "<|open|>Once", "parse_special": true});
        let (response, twin) = same_prompt(server.client, GENERATE, &request, twin);
        assert_eq!((&response["response"], response.get("context")), (&twin["text"], None));
    }
}

#[test]
fn a_base_model_continues_a_prompt_or_fills_in_the_middle() {
    let dir = with_markers(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]);
    let server = Running::start(&dir, &exact(), Settings::default());
    for fields in [
        json!({"prompt": "Once <fim_middle>"}),
        json!({"prompt": "def f(", "suffix": "):", "system": "Be brief."}),
        json!({"prompt": "", "suffix": "):"}),
    ] {
        let (response, twin) = same_prompt(server.client, GENERATE, &short(fields.clone()), fields);
        assert_eq!(response["response"], twin["text"]);
    }
    let shown = server.client.ask("/api/show", &json!({"model": "m"}));
    assert_eq!(shown["capabilities"], json!(["completion", "insert"]));
    let template = shown["template"].as_str().unwrap();
    assert!(template.contains(".Suffix") && !template.contains(".Messages"));
}

#[test]
fn a_last_message_of_the_model_is_continued() {
    let server = tiny(Settings::default());
    let fields = json!({"messages": [user("Hi"), {"role": "assistant", "content": "One, two,"}]});
    let twin = with(fields.clone(), json!({"continue_final_message": true}));
    same_prompt(server.client, API_CHAT, &short(fields), twin);
}

#[test]
fn an_image_is_bare_base64_and_never_a_path() {
    let (dir, file) = (testing::vision_container(), testing::bitmap([30, 30], 1));
    let settings = Settings::default().allow_local_images(true);
    let server = Running::start(&dir, &exact().vision(true), settings);
    let image = BASE64_STANDARD.encode(&file);
    let url = format!("data:image/x-tga;base64,{image}");
    let parts = json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]);
    let twin = json!({"messages": [{"role": "user", "content": parts}]});
    let requests = |images: Value| {
        let message = with(user("What?"), json!({"images": images}));
        [
            (API_CHAT, short(json!({"messages": [message]})), "messages[0].images[1]: "),
            (GENERATE, short(json!({"prompt": "What?", "images": images})), "images[1]: "),
        ]
    };
    for (path, request, _) in [&image, &url].into_iter().flat_map(|one| requests(json!([one]))) {
        same_prompt(server.client, path, &request, twin.clone());
    }
    let photo = dir.path().join("photo.tga");
    fs::write(&photo, file).unwrap();
    for (path, request, field) in requests(json!([image, photo])) {
        assert_refused(server.client.post(path, &request), 400, field);
    }
    let shown = server.client.ask("/api/show", &json!({"model": "m"}));
    assert!(shown["capabilities"].as_array().unwrap().contains(&json!("vision")));
}

#[test]
fn the_model_is_listed_and_shown_and_loading_it_takes_no_work() {
    let dir = container(Shape::Tiny);
    let settings = Settings::default().model_id("tiny");
    let server = Running::start(&dir, &exact().context(32), settings);
    let client = server.client;
    let [listed, running] =
        ["/api/tags", "/api/ps"].map(|path| client.get(path).json()["models"][0].take());
    assert_eq!([&listed["name"], &listed["model"], &running["model"]], ["tiny:latest"; 3]);
    assert_eq!(running["context_length"], 32);
    let shown = client.ask("/api/show", &json!({"name": listed["name"]}));
    let family = shown["model_info"]["general.architecture"].as_str().unwrap();
    assert_eq!(shown["model_info"][format!("{family}.context_length")], 32);
    assert_eq!([&shown["parameters"], &shown["details"]["family"]], ["num_ctx 32", family]);
    assert_eq!(shown["capabilities"], json!(["completion", "tools", "thinking"]));
    assert!(shown["template"].as_str().unwrap().contains(".Tools"));
    assert_eq!(
        client.get("/api/version").json()["version"].as_str().unwrap().split('.').count(),
        3
    );
    assert_eq!(client.get("/").text(), "Ollama is running");
    assert_eq!(Response::of(client.send("HEAD /", "", b"")).status, 200);

    for (path, text) in [(API_CHAT, "/message/content"), (GENERATE, "/response")] {
        for (fields, reason) in [
            (json!({}), "load"),
            (json!({"messages": [], "prompt": "", "keep_alive": "10m"}), "load"),
            (json!({"keep_alive": -1}), "load"),
            (json!({"keep_alive": 0}), "unload"),
            (json!({"keep_alive": "0s"}), "unload"),
        ] {
            let response = client.ask(path, &fields);
            let found = json!([response["done"], response["done_reason"], response.pointer(text)]);
            assert_eq!(found, json!([true, reason, ""]));
        }
    }
    assert_eq!(client.metric("passes_total"), 0.0);
}

#[test]
fn a_refusal_names_the_field_as_ollama_spells_it() {
    let server = crate::tiny_with_fixed_context();
    let thought = json!({"role": "thinking", "content": "Hm."});
    let shared = [
        (json!({"stream": "yes"}), "stream"),
        (json!({"think": 3}), "think"),
        (json!({"format": "yaml"}), "format"),
        (json!({"top_logprobs": 21}), "top_logprobs"),
        (json!({"options": []}), "options"),
        (json!({"options": {"temperature": "hot"}}), "options.temperature"),
        (json!({"options": {"num_predict": 1.5}}), "options.num_predict"),
        (json!({"options": {"stop": [1]}}), "options.stop"),
        (json!({"options": {"stop": "x".repeat(70_000)}}), "options.stop"),
        (json!({"options": {"grammar": "root ::= ("}}), "options.grammar"),
        (json!({"options": {"mirostat": 2}}), "options.mirostat"),
        (json!({"options": {"tfs_z": 0.9, "temperature": 1}}), "options.tfs_z"),
        (
            json!({"options": {"repeat_penalty": 1.1, "penalize_newline": false}}),
            "options.penalize_newline",
        ),
    ];
    let of_chat = [
        (json!({"messages": "Hi"}), "messages"),
        (json!({"messages": [1]}), "messages[0]"),
        (json!({"messages": [thought, {"role": "king"}]}), "messages[1].role"),
        (json!({"messages": [{"role": "user", "images": [1]}]}), "messages[0].images[0]"),
        (json!({"messages": [{"role": "user", "images": ["AA"]}]}), "messages[0].images[0]"),
        (json!({"messages": [user(&prose(4090, 1))]}), "messages"),
        (json!({"tools": {}}), "tools"),
    ];
    let of_generate = [
        (json!({"prompt": 1}), "prompt"),
        (json!({"prompt": prose(4090, 1)}), "prompt"),
        (json!({"template": "Q: {{ .Prompt }}"}), "template"),
        (json!({"suffix": "this model has no tokens for it"}), "suffix"),
        (json!({"width": 512}), "width"),
        (json!({"raw": true, "system": "Be brief."}), "system"),
        (json!({"context": [1, 2, 3]}), "context"),
        (json!({"context": [321, 9999]}), "context"),
        (json!({"context": vec![321; 5000]}), "context"),
    ];
    for (path, own) in [(API_CHAT, &of_chat[..]), (GENERATE, &of_generate)] {
        for (fields, field) in shared.iter().chain(own) {
            let request = with(json!({"messages": [user("Hi")], "prompt": "Hi"}), fields.clone());
            assert_refused(server.client.post(path, &request), 400, &format!("{field}: "));
        }
    }
    assert_eq!(server.client.metric("passes_total"), 0.0);

    let send = |line| Response::of(server.client.send(line, "Content-Length: 2\r\n", b"\xff\xfe"));
    for line in ["POST /api/pull", "POST /api/embed", "DELETE /api/delete", "POST /api/blobs/x"] {
        assert_refused(send(line), 404, &format!("there is no route {line}: "));
    }
    assert_refused(send("GET /api/chat"), 405, "/api/chat does not take GET");
}

#[test]
fn curl_needs_no_content_type_and_web_pages_need_an_allowed_origin() {
    let server = tiny(Settings::default().api_key("secret"));
    let body = short(json!({"prompt": "Hi"})).to_string();
    let send = |headers: &str| {
        let form = "Content-Type: application/x-www-form-urlencoded";
        let headers = format!("{form}\r\nContent-Length: {}\r\n{headers}", body.len());
        Response::of(server.client.send("POST /api/generate", &headers, body.as_bytes()))
    };
    let key = "Authorization: Bearer secret\r\n";
    assert_eq!(send(key).json()["eval_count"], 4);
    assert_refused(send(""), 401, "the API key");
    assert_refused(send(&format!("{key}Origin: null\r\n")), 403, "requests from web pages");
    assert_refused(server.client.get("/api/tags"), 401, "the API key");
}

#[test]
fn a_waiting_stream_gets_empty_lines_of_its_own_shape_and_a_failed_one_an_error() {
    let server = tiny(Settings::default().parallel(1).keep_alive(Duration::from_millis(5)));
    let endless = json!({"stream": true, "n": 100, "temperature": 1});
    let _blocker = server.client.post(TEXT, &with(completion("x", 4000), endless));
    let request = short(json!({"messages": [user("Hi")], "stream": true}));
    let mut waiting = server.client.post(API_CHAT, &request);
    let line = waiting.chunk().unwrap();
    let idle: Value = serde_json::from_str(line.strip_suffix('\n').unwrap()).unwrap();
    assert_eq!(idle["message"], json!({"role": "assistant", "content": ""}));
    assert_eq!(idle["done"], false);
    drop(server.running);
    assert_eq!(lines(waiting).pop().unwrap(), json!({"error": "the server is shutting down"}));
}

#[test]
fn the_switch_among_the_template_variables_turns_thinking_off() {
    let server = tiny(Settings::default());
    for (path, pointer, input) in [
        (API_CHAT, "/message/thinking", json!({"messages": [user("Hi")]})),
        (GENERATE, "/thinking", json!({"prompt": "Hi"})),
    ] {
        for is_on in [true, false] {
            let fields = json!({"think": null, "chat_template_kwargs": {"enable_thinking": is_on}});
            let response = server.client.ask(path, &short(with(input.clone(), fields)));
            assert_eq!(response.pointer(pointer).is_some(), is_on, "{response}");
        }
    }
}
