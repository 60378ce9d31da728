//! Schemas and tool calls. A random model knows no format, so any structure in its replies comes from
//! the grammar.

use std::fs;
use std::ops::ControlFlow;

use serde_json::{Value, json};
use tempfile::TempDir;
use waste_model::format::synth::Shape;
use waste_model::format::{Container, Manifest};
use waste_server::Settings;

use crate::support::*;
use crate::{cached, tiny};

const KIMI: &str = "im_system im_user im_end im_assistant im_middle tool_calls_section_begin \
    tool_calls_section_end tool_call_begin tool_call_argument_begin tool_call_end";
const GRANITE: &str = "start_of_role end_of_role end_of_text tool_call";
const TEMPLATE: &str = "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>\
    {{ m.content }}<|end_of_text|>{% endfor %}<|start_of_role|>assistant<|end_of_role|>";

/// A model whose tokens are the bytes and then `controls`, of which the third ends a turn.
fn dialect(controls: &str, template: Option<&str>) -> TempDir {
    let dir = container(Shape::TinyGranite);
    let path = |name| dir.path().join(name);
    let ranks = fs::read_to_string(path("tokenizer.model")).unwrap();
    fs::write(path("tokenizer.model"), ranks.split_inclusive('\n').take(256).collect::<String>())
        .unwrap();
    let special = |(name, id): (&str, u32)| json!({"id": id, "text": if name.starts_with('<') { name.into() } else { format!("<|{name}|>") }});
    let specials: Value = controls.split_whitespace().zip(256..).map(special).collect();
    fs::write(path("specials.json"), specials.to_string()).unwrap();
    fs::remove_file(path("chat.json")).unwrap();
    template.iter().for_each(|text| fs::write(path("chat_template.jinja"), text).unwrap());

    let mut json = Manifest::load(&dir).unwrap().to_json();
    json["config"]["eos_token_id"] = 258.into();
    let mut manifest = Manifest::from_json(&json).unwrap();
    manifest.record_checksums(&dir, || ControlFlow::Continue(())).unwrap();
    Container::publish(&dir, manifest).unwrap();
    dir
}

/// A model with Granite's chat format, which cannot think.
pub fn granite() -> TempDir {
    dialect(GRANITE, Some(TEMPLATE))
}

/// Runs `check` for each format, with a request that ends free text and lists soon.
fn for_dialects(check: impl Fn(Client, Value)) {
    let all = [
        (container(Shape::Tiny), 316),
        (dialect(KIMI, None), 258),
        (dialect(GRANITE, Some(TEMPLATE)), 258),
    ];
    for (dir, end) in all {
        let server = Running::start(&dir, &exact(), Settings::default());
        let mut bias = json!({"34": 7, "93": 7, "125": 7, "262": 7});
        (end..end + 4).for_each(|id| bias[id.to_string()] = 7.into());
        let fields =
            json!({"logit_bias": bias, "temperature": 1, "seed": 1, "n": 4, "thinking": null});
        check(server.client, with(chat("Hi", 2000), fields));
    }
}

fn choices(client: Client, request: &Value) -> Vec<Value> {
    serde_json::from_value(client.ask(CHAT, request)["choices"].take()).unwrap()
}

fn parsed(text: &Value) -> Value {
    serde_json::from_str(text.as_str().unwrap()).unwrap()
}

fn tools() -> Value {
    let tide = json!({
        "properties": {
            "port": {"$ref": "#/$defs/port"},
            "days": {"type": "integer", "minimum": 1, "maximum": 7},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "also": {"type": "array", "items": {"$ref": "#/$defs/port"}, "maxItems": 2},
        },
        "required": ["port", "days", "also"], "additionalProperties": false,
        "$defs": {"port": {"enum": ["Brest", "St \"Malo\" é"]}},
    });
    // A pattern has no place in Kimi K3's typed arguments.
    let code = json!({"properties": {"code": {"type": "string", "pattern": "^[A-C]{3}$"}},
        "required": ["code"], "additionalProperties": false});
    let tool = |name, parameters| json!({"type": "function", "function": {"name": name, "parameters": parameters}});
    json!([tool("tide", tide), tool("air&port", code), tool("now", Value::Null)])
}

/// The names of the calls, whose arguments must fit [`tools`].
fn checked_calls(choice: &Value) -> Vec<&str> {
    let calls = choice["message"]["tool_calls"].as_array().into_iter().flatten();
    let calls = calls.map(|call| &call["function"]).inspect(|call| {
        let given = parsed(&call["arguments"]);
        let is_port = |port: &Value| port == "Brest" || port == "St \"Malo\" é";
        let fits = match call["name"].as_str().unwrap() {
            "tide" => {
                let ports = given["also"].as_array().unwrap().iter().chain([&given["port"]]);
                (1..=7).contains(&given["days"].as_u64().unwrap())
                    && (given["note"].is_null() || given["note"].is_string())
                    && ports.into_iter().all(is_port)
            }
            "air&port" => given["code"].as_str().unwrap().matches(['A', 'B', 'C']).count() == 3,
            name => name == "now" && given == json!({}),
        };
        assert!(fits, "{call}");
    });
    calls.map(|call| call["name"].as_str().unwrap()).collect()
}

#[test]
fn an_answer_fits_its_schema_after_free_thoughts() {
    let schema = json!({"type": "object", "required": ["n", "word"], "additionalProperties": false,
        "properties": {"n": {"type": "integer", "minimum": 10, "maximum": 20},
                       "word": {"type": "string", "maxLength": 5}}});
    let format = json!({"type": "json_schema", "json_schema": {"name": "x", "schema": schema}});
    for_dialects(|client, request| {
        for choice in choices(client, &with(request.clone(), json!({"response_format": format}))) {
            let answer = parsed(&choice["message"]["content"]);
            assert!((10..=20).contains(&answer["n"].as_u64().unwrap()), "{choice}");
            assert!(answer["word"].as_str().unwrap().chars().count() <= 5);
            assert_eq!(choice["finish_reason"], "stop");
        }
        let object = with(request, json!({"response_format": {"type": "json_object"}}));
        assert!(
            choices(client, &object).iter().all(|c| parsed(&c["message"]["content"]).is_object())
        );
    });
}

#[test]
fn a_required_or_named_tool_is_called_as_its_schema_says() {
    for_dialects(|client, request| {
        let request = with(request, json!({"tools": tools(), "tool_choice": "required"}));
        for choice in choices(client, &request) {
            assert!(!checked_calls(&choice).is_empty() && choice["message"]["content"].is_null());
            assert_eq!(choice["finish_reason"], "tool_calls");
        }
        for name in ["tide", "air&port", "now"] {
            let named = json!({"tool_choice": {"type": "function", "function": {"name": name}}});
            for choice in choices(client, &with(request.clone(), named)) {
                assert_eq!(checked_calls(&choice), [name], "{choice}");
            }
        }
    });
}

#[test]
fn a_free_choice_keeps_to_one_call_or_to_none() {
    for_dialects(|client, request| {
        let request = with(request, json!({"tools": tools(), "parallel_tool_calls": false}));
        // Of these tokens each format has one that begins a call, and one that ends the reply.
        let (calling, ending) = (["259", "261", "263", "317"], ["258", "318"]);
        for (favoured, choice, calls) in
            [(&calling[..], "auto", 1), (&calling, "none", 0), (&ending, "auto", 0)]
        {
            let mut request = with(request.clone(), json!({"tool_choice": choice}));
            let is_large = request["logit_bias"].get("317").is_some();
            for id in favoured.iter().filter(|id| id.starts_with('3') == is_large) {
                request["logit_bias"][id] = 100.into();
            }
            assert!(choices(client, &request).iter().all(|c| checked_calls(c).len() == calls));
        }
    });
}

#[test]
fn a_call_streams_whole_or_not_at_all() {
    for_dialects(|client, request| {
        let named = json!({"tools": tools(), "tool_choice": {"function": {"name": "tide"}}, "n": 1, "thinking": false});
        let request = with(request, named);
        let whole = client.ask(CHAT, &request);
        let events = client.post(CHAT, &with(request.clone(), json!({"stream": true}))).events();
        let call = &whole["choices"][0]["message"]["tool_calls"][0];
        for key in ["name", "arguments"] {
            assert_eq!(
                call["function"][key],
                joined(&events, &format!("/delta/tool_calls/0/function/{key}"))
            );
        }
        // Only an id that the model wrote itself is the same each time.
        let id = joined(&events, "/delta/tool_calls/0/id");
        assert_eq!(call["id"] == id, id.starts_with("functions.tide:"));

        let half = whole["usage"]["completion_tokens"].as_u64().unwrap() / 2;
        let cut = &choices(client, &with(request, json!({"max_tokens": half})))[0];
        assert_eq!(cut["message"], json!({"role": "assistant", "content": "", "refusal": null}));
        assert_eq!(cut["finish_reason"], "length");
    });
}

#[test]
fn a_template_gives_the_first_state_and_the_schema_the_types_and_kimi_keeps_its_ids() {
    let parameters = json!({"properties": {"a": {"const": "3"}, "b": {"const": 3}},
        "required": ["a", "b"], "additionalProperties": false});
    let fields = json!({"tools": [{"name": "f", "parameters": parameters}], "thinking": null,
        "tool_choice": {"function": {"name": "f"}}, "temperature": 1, "seed": 1,
        "logit_bias": {"72": 100, "257": 60}, "frequency_penalty": 2});
    let dialects =
        [("<tool_call><function=", "call_"), ("<|tool_calls_section_begin|>", "functions.f:")];
    for (markers, id) in dialects {
        let template = format!(
            "{{# {markers} #}}{{{{ tools | tojson }}}}{{% for m in messages %}}{{{{ m.content }}}}\
             <|end|>{{% endfor %}}{{% if add_generation_prompt %}}<think>{{% endif %}}"
        );
        let dir = dialect("<think> </think> end", Some(&template));
        let server = Running::start(&dir, &exact(), Settings::default());
        let message =
            &choices(server.client, &with(chat("Hi", 2000), fields.clone()))[0]["message"];
        let call = &message["tool_calls"][0];
        assert!(message["reasoning_content"].as_str().unwrap().contains('H'), "{message}");
        assert!(message["content"].is_null(), "{message}");
        assert!(call["id"].as_str().unwrap().starts_with(id), "{message}");
        assert_eq!(parsed(&call["function"]["arguments"]), json!({"a": "3", "b": 3}));
    }
}

#[test]
fn forced_tokens_take_no_pass_of_their_own_and_change_nothing() {
    let server = tiny(Settings::default());
    let key = "a_key_that_is_long_enough_to_be_more_than_one_short_pass";
    let schema = json!({"type": "object", "required": ["a", key], "additionalProperties": false,
        "properties": {"a": {"type": "boolean"}, key: {"type": "boolean"}}});
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    let request =
        with(chat("Hi", 200), json!({"response_format": format, "temperature": 2, "seed": 1}));
    let batched = server.client.ask(CHAT, &request);
    assert_eq!(server.client.metric("passes_total"), 2.0);

    let scored = server.client.ask(CHAT, &with(request, json!({"logprobs": true})));
    let (choice, content) = (&scored["choices"][0], &batched["choices"][0]["message"]["content"]);
    assert!(&choice["message"]["content"] == content && cached(&scored) > 0);
    let tokens = choice["logprobs"]["content"].as_array().unwrap().iter();
    assert_eq!(*content, tokens.map(|entry| entry["token"].as_str().unwrap()).collect::<String>());
}

#[test]
fn a_model_with_no_chat_format_still_completes() {
    let dir = dialect("a b c", None);
    let server = Running::start(&dir, &exact(), Settings::default());
    server.client.ask(TEXT, &completion("Hi", 1));
    let refusal = server.client.post(CHAT, &chat("Hi", 1));
    assert_eq!(
        (refusal.status, &refusal.json()["error"]["code"]),
        (400, &json!("unsupported_chat_format"))
    );
}

#[test]
fn other_ways_to_give_a_schema_are_enforced_and_a_loose_one_may_look_ahead() {
    let (server, schema) = (tiny(Settings::default()), json!({"const": [7]}));
    let ask = |fields| server.client.post(CHAT, &with(chat("Hi", 9), fields)).json();
    let ways = [
        json!({"response_schema": schema}),
        json!({"response_format": {"type": "json_object", "schema": schema}}),
    ];
    assert!(ways.map(ask).iter().all(|reply| reply["choices"][0]["message"]["content"] == "[7]"));

    let format = |strict, schema| json!({"response_format": {"type": "json_schema", "json_schema": {"strict": strict, "schema": schema}}});
    let picky = json!({"type": "string", "pattern": "^(?!x)a+$"});
    assert!(ask(format(false, picky.clone()))["error"].is_null());
    assert!(ask(format(true, picky))["error"]["message"].as_str().unwrap().contains("look-around"));
    let long = json!({"type": "array", "items": {"const": 1}, "minItems": 1000});
    assert_eq!(ask(format(true, long))["choices"][0]["message"]["content"], "[1, 1, 1,");
}

fn answering(schema: Value) -> Value {
    let format = json!({"type": "json_schema", "json_schema": {"strict": true, "schema": schema}});
    with(chat("Hi", 4), json!({"response_format": format}))
}

fn wide(properties: usize) -> Value {
    let each = (0..properties).map(|n| (format!("p{n}"), json!({"type": "string"})));
    json!({"type": "object", "properties": each.collect::<Value>()})
}

#[test]
fn a_deep_or_wide_schema_is_refused_by_its_limit_and_an_ordinary_one_is_served() {
    let dir = dialect(GRANITE, Some(TEMPLATE));
    let server = Running::start(&dir, &exact(), Settings::default());
    let link = |n| json!({"type": "array", "items": {"$ref": format!("#/$defs/d{}", n + 1)}});
    let mut links: Value = (0..3000).map(|n| (format!("d{n}"), link(n))).collect();
    links["d3000"] = json!({"type": "string"});
    let deep = json!({"properties": {"k": {"$ref": "#/$defs/d0"}}, "$defs": links});

    for (schema, limit) in [(deep, "limit of 256 levels"), (wide(7000), "limit of")] {
        let tool = json!({"name": "f", "strict": true, "parameters": schema});
        let calling = with(chat("Hi", 4), json!({"tools": [tool], "tool_choice": "required"}));
        let response = server.client.post(CHAT, &answering(schema));
        assert_eq!(response.status, 400);
        let error = &response.json()["error"];
        assert!(error["message"].as_str().unwrap().contains(limit), "{error}");
        assert_eq!(error["param"], "response_format");
        assert_eq!(server.client.post(CHAT, &calling).status, 400);
    }
    assert_eq!(server.client.metric("passes_total"), 0.0);

    let several = with(answering(wide(600)), json!({"n": 3}));
    for choice in choices(server.client, &several) {
        assert!(choice["message"]["content"].as_str().unwrap().starts_with('{'), "{choice}");
    }
}

#[test]
fn only_what_is_strict_can_fail_a_request_and_its_error_names_the_tool() {
    let server = tiny(Settings::default());
    let post = |fields| server.client.post(CHAT, &with(chat("Say hello.", 8), fields));
    let tool = |name, strict: Option<bool>, id| {
        let parameters = json!({"type": "object", "properties": {"id": id}, "required": ["id"]});
        json!({"type": "function", "function": {"name": name, "strict": strict, "parameters": parameters}})
    };
    let long = json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX});
    let fetch = tool("fetch_row", None, long);
    let odd = |strict| tool("odd", strict, json!({"type": "string", "pattern": "a^b"}));
    let response = post(json!({"tools": [fetch, odd(None)], "parallel_tool_calls": false}));
    assert_eq!(response.json()["error"], Value::Null);
    let error = post(json!({"tools": [fetch, odd(Some(true))]})).json()["error"].take();
    assert!(error["message"].as_str().unwrap().contains("the tool `odd`"), "{error}");
    assert_eq!(error["param"], "tools");
    let legacy = post(json!({"functions": [odd(Some(true))["function"]]})).json();
    assert_eq!(legacy["error"]["param"], "functions");

    let tags = json!({"type": "array", "items": {"type": "string"}, "uniqueItems": true});
    let schema = json!({"type": "object", "properties": {"tags": tags}, "required": ["tags"]});
    let format = json!({"type": "json_schema", "json_schema": {"name": "tags", "schema": schema}});
    let reply = post(json!({"response_format": format})).json();
    let answer = reply["choices"][0]["message"]["content"].as_str();
    assert!(answer.is_some_and(|answer| answer.starts_with(r#"{"tags":"#)), "{reply}");
}

#[test]
fn a_call_that_the_model_opens_by_itself_fits_one_of_the_allowed_tools() {
    let dir = dialect(GRANITE, Some(TEMPLATE));
    let server = Running::start(&dir, &exact(), Settings::default());
    // The model is made to open a call, and to close its list at once.
    let bias = json!({"259": 100, "93": 20, "125": 20});
    let tools = json!([tools()[1], tools()[2]]);
    let fields = json!({"tools": tools, "logit_bias": bias, "temperature": 1, "seed": 1, "n": 2});
    let request = with(chat("Hi", 200), fields);
    assert!(choices(server.client, &request).iter().all(|c| !checked_calls(c).is_empty()));
    for name in ["air&port", "now"] {
        let allowed =
            json!({"mode": "auto", "tools": [{"type": "function", "function": {"name": name}}]});
        let choice = json!({"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}});
        for choice in choices(server.client, &with(request.clone(), choice)) {
            let calls = checked_calls(&choice);
            assert!(!calls.is_empty() && calls.iter().all(|call| *call == name), "{choice}");
        }
    }
}
