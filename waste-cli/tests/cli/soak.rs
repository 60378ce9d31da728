//! `serve` under mixed requests in every protocol, hostile schemas among them, with its memory as Linux
//! reports it.

mod client;
mod protocols;

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::{fs, thread};

use serde_json::{Value, json};

use self::client::{CHAT, Client, Response, TEXT};
use self::protocols::Protocol;
use crate::support::{CommandExt, Sandbox};

const FLAGS: [&str; 4] =
    ["--ctx=1024", "--precision=exact", "--state-memory=12M", "--no-direct-io"];
const ORDINARY_KINDS: usize = 12;

/// A server that is killed when dropped.
struct Server {
    process: Child,
    client: Client,
}

impl Server {
    fn start(sandbox: &Sandbox, more: &[&str]) -> Self {
        Self::with_flags(sandbox, &[&FLAGS, more].concat())
    }

    fn with_flags(sandbox: &Sandbox, flags: &[&str]) -> Self {
        let mut command = sandbox.waste(&["serve", "m", "--port=0", "-q"]);
        let mut process = command.args(flags).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
        let address =
            lines.find_map(|line| line.split_once("http://")?.1.split('/').next()?.parse().ok());
        thread::spawn(move || lines.for_each(|line| eprintln!("{line}")));
        Self { process, client: Client(address.unwrap()) }
    }

    fn peak_resident_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// With the logit bias of this request, a random model writes only letters unless a grammar
/// forces something else.
fn chat(text: &str, fields: Value) -> Value {
    let letters: Value = (b'a'..=b'z').map(|byte| (byte.to_string(), 100)).collect();
    let mut request = fields;
    request["messages"] = json!([{"role": "user", "content": text}]);
    (request["max_tokens"], request["logit_bias"]) = (6.into(), letters);
    request
}

fn format(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}})
}

fn wide(properties: usize) -> Value {
    let each = (0..properties).map(|number| (format!("p{number}"), json!({"type": "string"})));
    json!({"type": "object", "properties": each.collect::<Value>()})
}

/// A chain of definitions, each of which `link` makes from a reference to the next.
fn chain(len: usize, link: fn(Value) -> Value) -> Value {
    let reference = |number: usize| json!({"$ref": format!("#/$defs/d{number}")});
    let mut links: Value = (0..len).map(|n| (format!("d{n}"), link(reference(n + 1)))).collect();
    links[format!("d{len}")] = json!({"type": "string"});
    json!({"type": "object", "properties": {"k": reference(0)}, "required": ["k"], "$defs": links})
}

fn ordinary(kind: usize) -> Value {
    let children = json!({"type": "array", "items": {"$ref": "#"}});
    let fields = match kind % 6 {
        0 => json!({"temperature": 1, "seed": kind}),
        1 => json!({"logprobs": true, "top_logprobs": 20}),
        2 => json!({"padding": " ".repeat(300_000)}),
        3 => format(json!({"type": "object", "properties": {"children": children}})),
        4 => format(json!({"enum": ["yes", "no", "maybe"]})),
        _ => json!({"stop": "e"}),
    };
    chat(&format!("{} Question {kind}?", "A common start.".repeat(kind % 3)), fields)
}

/// Schemas that are deep, wide, or small until their references are followed.
fn hostile() -> Vec<String> {
    let objects = (0..400).map(|n| json!({"type": "object", "required": [format!("p{n}")]}));
    let schemas = [
        chain(3000, |next| json!({"type": "array", "items": next})),
        chain(2500, |next| json!({"type": "object", "properties": {"k": next}})),
        chain(40, |next| json!({"allOf": [next, next]})),
        wide(7000),
        wide(300),
        json!({"anyOf": objects.collect::<Value>()}),
    ];
    schemas.into_iter().map(|schema| chat("Hi", format(schema)).to_string()).collect()
}

/// Asks again while the server says that its queue is full, as clients do.
fn post(client: Client, path: &str, body: &str) -> Response {
    let mut tries = std::iter::repeat_with(|| client.post(path, body));
    tries.find(|response| response.status != 429).unwrap()
}

fn choices(client: Client, kind: usize) -> Value {
    let reply = post(client, CHAT, &ordinary(kind).to_string()).json();
    assert!(reply["choices"].is_array(), "{reply}");
    reply["choices"].clone()
}

fn score_a_prompt(client: Client, number: usize) {
    let ids = Vec::from_iter((0..300).map(|position| (number + position * 7) % 250));
    let request = json!({"prompt": ids, "echo": true, "logprobs": 5, "max_tokens": 0});
    let reply = post(client, TEXT, &request.to_string()).json();
    let scores = reply["choices"][0]["logprobs"]["token_logprobs"].as_array();
    assert_eq!(scores.map(Vec::len), Some(ids.len()), "{reply}");
}

fn act_as_an_ordinary_client(client: Client, number: usize, solo: &[Value]) {
    let kind = number * 5 % ORDINARY_KINDS;
    let content = &solo[kind][0]["message"]["content"];
    let text = content.as_str().unwrap_or_default();
    let protocol = Protocol::ALL[number / ORDINARY_KINDS % Protocol::ALL.len()];
    let translated = |stream| {
        post(client, protocol.path(), &protocol.request(&ordinary(kind), stream).to_string())
    };
    match number % 11 {
        0 => assert_eq!(choices(client, kind), solo[kind]),
        1 => {
            let mut request = ordinary(kind);
            request["stream"] = true.into();
            assert_eq!(post(client, CHAT, &request.to_string()).streamed_content(), *content);
        }
        2..5 => assert_eq!(protocol.text(&translated(false).json()), text, "{protocol:?}"),
        5..8 => assert_eq!(protocol.streamed_text(&translated(true).text()), text, "{protocol:?}"),
        8 => translated(true).leave_early(),
        9 if number < 50 => score_a_prompt(client, number),
        9 => assert_eq!(client.get("/health").status, 200),
        // This client disconnects in mid-reply, and its checkpoint evicts others.
        _ => {
            let prompt = format!("{number} is a prompt that nobody has sent before");
            let request = json!({"prompt": prompt, "max_tokens": 300, "stream": true});
            client.post(TEXT, &request.to_string()).leave_early();
        }
    }
}

fn act_as_a_hostile_client(client: Client, body: &str) {
    let response = post(client, CHAT, body);
    let (status, reply) = (response.status, response.json());
    match reply["error"]["message"].as_str() {
        None => assert!(status == 200 && reply["choices"].is_array(), "{reply}"),
        Some(message) => assert!(
            status == 400 && message.starts_with("response_format") && message.contains("limit"),
            "{status} {reply}"
        ),
    }
}

/// Kimi K3's prompt quotes the schema, so hostile ones would be refused for their length before they
/// were compiled. Under another name for one of its tokens, the format is no longer K3's.
fn desk_with_a_plain_chat_format() -> Sandbox {
    let sandbox = Sandbox::new();
    for path in ["m/specials.json", "m/chat.json"].map(|name| sandbox.path(name)) {
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("<|sep|>", "<|say|>")).unwrap();
    }
    sandbox.waste(&["seal", "m"]).succeeds();
    sandbox
}

#[test]
fn deep_and_wide_schemas_change_no_other_reply_and_stay_within_the_budget() {
    let sandbox = desk_with_a_plain_chat_format();
    let solo: Vec<_> = {
        let server = Server::start(&sandbox, &[]);
        (0..ORDINARY_KINDS).map(|kind| choices(server.client, kind)).collect()
    };
    let plan = sandbox.waste(&["serve", "m", "--plan", "--json"]).args(FLAGS).json();
    let budget = plan["floor_bytes"].as_u64().unwrap();
    let more = [&format!("--budget={budget}"), "--state-dir=state", "--state-limit=4M"];
    let (server, hostile) = (Server::start(&sandbox, &more), hostile());
    let (client, solo, hostile) = (server.client, &solo, &hostile);

    thread::scope(|scope| {
        for first in 0..8 {
            scope.spawn(move || {
                (first..400).step_by(8).for_each(|n| act_as_an_ordinary_client(client, n, solo));
            });
        }
        for first in [0, 2, 4] {
            let bodies = hostile.iter().cycle().skip(first).take(2 * hostile.len());
            scope.spawn(move || bodies.for_each(|body| act_as_a_hostile_client(client, body)));
        }
    });
    assert_eq!(choices(client, 0), solo[0]);
    assert_eq!(client.metric("replies_failed_total"), 0.0);
    let peak = server.peak_resident_bytes();
    assert!(peak <= budget, "{peak} bytes were resident, with a budget of {budget}");
}

#[test]
fn long_requests_at_once_stay_within_the_budget_without_a_context_being_set() {
    let sandbox = Sandbox::new();
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": 32, "vocab_size": 262,
        "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "eos_token_id": 257,
        "num_experts": 4, "num_experts_per_tok": 1, "moe_intermediate_size": 32,
        "max_position_embeddings": 1 << 20,
    });
    fs::write(sandbox.path("config.json"), config.to_string()).unwrap();
    fs::remove_dir_all(sandbox.path("m")).unwrap();
    sandbox.waste(&["synth", "config.json", "m"]).succeeds();
    let plan = |budget: u64| {
        sandbox.waste(&["serve", "m", "--plan", "--json", &format!("--budget={budget}")]).json()
    };
    let budget = plan(0)["floor_bytes"].as_u64().unwrap() + (200 << 20);
    let context = plan(budget)["ctx"].as_u64().unwrap() as usize;
    assert!(context > 30_000, "{context}");

    let server = Server::with_flags(&sandbox, &[&format!("--budget={budget}"), "--no-direct-io"]);
    let client = server.client;
    let ask = move |len: usize, salt: usize| {
        let ids = Vec::from_iter((0..len).map(|position| (salt + position * 7) % 250));
        post(client, TEXT, &json!({"prompt": ids, "max_tokens": 2}).to_string()).status
    };
    thread::scope(|scope| {
        for salt in 0..3 {
            scope.spawn(move || assert_eq!([ask(context, salt), ask(5000, salt)], [400, 200]));
        }
    });
    assert_eq!(client.metric("replies_failed_total"), 0.0);
    let peak = server.peak_resident_bytes();
    assert!(peak <= budget, "{peak} bytes were resident, with a budget of {budget}");
}
