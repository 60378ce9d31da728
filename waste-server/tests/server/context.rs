//! A context that grows: what the server says of it, refuses for it, and borrows for it.

use serde_json::{Value, json};
use waste_server::{Server, Settings};

use crate::long::{TRAINED, holding, thin_container};
use crate::support::*;
use crate::{cached, wait_for};

/// The message of a request that is refused as too long.
fn refusal(client: Client, path: &str, request: &Value) -> String {
    let response = client.post(path, request);
    assert_eq!(response.status, 400);
    let error = &response.json()["error"];
    error.as_str().or(error["message"].as_str()).unwrap().into()
}

#[test]
fn a_long_context_costs_neither_the_floor_nor_the_cache_anything() {
    let dir = container(waste_model::format::synth::Shape::TinyGranite);
    for settings in [Settings::default(), Settings::default().state_memory(9 << 20)] {
        let plan = |context, budget| {
            Server::plan(&dir, &exact().context(context).budget(budget), &settings).unwrap()
        };
        let floor = plan(4096, 0).floor_bytes;
        let contexts = [0, 100 << 10, 20 << 20, 100 << 20, 2 << 30].map(|spare| {
            let [grown, fixed] = [0, 4096].map(|context| plan(context, floor + spare));
            assert_eq!(grown.floor_bytes, floor);
            assert!(grown.expert_cache().unwrap() >= fixed.expert_cache().unwrap(), "{spare}");
            grown.ctx
        });
        assert!(contexts.is_sorted() && contexts[2] > 4096 && contexts[3] > 20_000, "{contexts:?}");
        assert_eq!([contexts[0], contexts[4]], [4096, 131_072]);
    }
}

#[test]
fn the_context_is_close_to_that_of_a_single_session() {
    // A position takes 48 KiB, as in Granite.
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 24, "hidden_size": 32, "vocab_size": 262,
        "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64, "eos_token_id": 257,
        "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32,
        "max_position_embeddings": 131_072,
    });
    let dir = tempfile::tempdir().unwrap();
    waste_model::format::synth::write(&dir, &config, &Default::default(), 1).unwrap();
    let options = waste_model::Options::default().threads(2);
    for budget in [1000, 1500, 3000, 4000] {
        let options = options.clone().budget(budget << 20);
        let served = Server::plan(&dir, &options, &Settings::default()).unwrap().ctx;
        let alone = waste_model::Plan::for_container(&dir, &options).unwrap().ctx;
        assert!(served > alone / 4 * 3, "{budget}: {served} of {alone}");
    }
}

#[test]
fn token_ids_far_over_the_context_are_refused_as_too_long() {
    let (dir, settings) = (thin_container(), Settings::default());
    let server = Running::start(&dir, &holding(&dir, &exact(), &settings, 6000).0, settings);
    let ids = vec![100; 60_000];
    for prompt in [json!(ids), json!([[1, 2], ids])] {
        let message = refusal(server.client, TEXT, &json!({"user": "prompt", "prompt": prompt}));
        assert!(message.contains("has 60000 tokens") && message.contains("--budget"), "{message}");
    }
    let many = [json!(vec![[1, 2]; 30_000]), json!(vec!["a"; 60_000])];
    let others = many.map(|prompt| json!({"prompt": prompt}));
    for request in others.iter().chain([&json!({"prompt": [1], "other": ids})]) {
        assert_eq!(server.client.post(TEXT, request).status, 413);
    }
}

#[test]
fn every_protocol_gives_the_context_and_a_body_holds_all_of_it() {
    let (dir, settings) = (thin_container(), Settings::default());
    let (options, context) = holding(&dir, &exact(), &settings, 90_000);
    let server = Running::start(&dir, &options, settings);
    let client = server.client;
    let model = client.get("/v1/models").json()["data"][0].take();
    let shown = client.ask("/api/show", &json!({"model": "any"}));
    let key = format!("{}.context_length", shown["details"]["family"].as_str().unwrap());
    let given = [
        &model["max_input_tokens"],
        &model["waste"]["ctx_max"],
        &shown["model_info"][key],
        &client.get("/api/ps").json()["models"][0]["context_length"],
        &client.get("/tokenizer_info").json()["model_max_length"],
    ];
    assert!(context < TRAINED && given == [context; 5], "{context} {given:?}");
    assert_eq!(shown["parameters"], format!("num_ctx {context}"));

    let (idle, short) = (client.metric("borrowed_bytes"), completion("Hi", 1));
    client.ask(TEXT, &short);
    assert!(client.metric("borrowed_bytes") < idle + f64::from(100 << 10));
    client.ask(TEXT, &with(short, json!({"padding": " ".repeat(16 * context)})));
    let message = refusal(client, TEXT, &json!({"prompt": vec![100; context]}));
    assert!(message.contains(&format!("length is {context} tokens")), "{message}");
    assert!(client.metric("borrowed_bytes") > idle + 200.0 * context as f64);
    let message = refusal(client, TEXT, &completion(&prose(TRAINED, 1), 1));
    assert!(message.ends_with("trained for at most 100000 positions."), "{message}");
}

#[test]
fn a_refusal_names_a_budget_that_holds_the_prompt_and_its_next_turn_is_reused() {
    let (dir, settings) = (thin_container(), Settings::default().state_memory(0));
    let floor = Server::plan(&dir, &exact(), &settings).unwrap().floor_bytes;
    let small = Running::start(&dir, &exact().budget(floor), settings.clone());
    let budget_in = |message: &str| {
        let digits = message.split_once("--budget ").unwrap().1.split_once('M').unwrap().0;
        digits.parse::<u64>().unwrap() << 20
    };
    let text = prose(10_000, 1);
    let messages = json!({"messages": [{"role": "user", "content": text}], "max_tokens": 1});
    let openai = "This model's maximum context length is 4096 tokens.";
    let budgets = [
        (TEXT, completion(&text, 1), openai),
        (CHAT, messages.clone(), openai),
        ("/v1/responses", json!({"input": text}), openai),
        ("/v1/messages", messages.clone(), " tokens > 4095 maximum."),
        ("/api/chat", messages, openai),
    ]
    .map(|(path, request, words)| {
        let message = refusal(small.client, path, &request);
        assert!(message.contains(words), "{message}");
        budget_in(&message)
    });
    // This one is too long to be kept, and is still counted.
    let message = refusal(small.client, TEXT, &completion(&prose(80_000, 1), 1));
    let plan = |budget| Server::plan(&dir, &exact().budget(budget), &settings).unwrap();
    assert!(plan(budget_in(&message)).ctx > 81_000, "{message}");
    assert!(budgets.iter().all(|&budget| (11_000..12_000).contains(&plan(budget).ctx)));
    assert_eq!(small.client.metric("passes_total"), 0.0);

    // A reply with a grammar leaves no room for a copy of its session.
    let server = Running::start(&dir, &exact().budget(budgets[0]), settings);
    let grammar = json!({"grammar": "root ::= [a-z]+"});
    let ask = |text: &str| server.client.ask(TEXT, &with(completion(text, 4), grammar.clone()));
    let reply = ask(&text);
    assert!(server.client.metric("checkpoint_bytes") < 256.0 * 5000.0);
    assert!(server.client.metric("borrowed_bytes") > 256.0 * 10_000.0);
    server.client.ask(TEXT, &completion("Something else", 4));
    let next = text + reply["choices"][0]["text"].as_str().unwrap() + "Go on.";
    assert_eq!(cached(&ask(&next)), 10_003);
}

#[test]
fn a_long_session_that_nobody_comes_back_for_gives_its_memory_back() {
    let (dir, settings) = (thin_container(), Settings::default().state_memory(0));
    let server =
        Running::start(&dir, &holding(&dir, &exact(), &settings, 60_000).0.chunk(16), settings);
    let client = server.client;
    client.ask(TEXT, &with(completion(&prose(4500, 1), 2), json!({"grammar": "root ::= [a-z]+"})));
    wait_for(client, "replies_running", |running| running == 0.0);
    let others = (2..).take_while(|_| client.metric("state_bytes") > 0.0).take(20).map(|salt| {
        client.ask(TEXT, &completion(&format!("{salt}{}", prose(500, salt)), 1));
    });
    assert!((8..20).contains(&others.count()));
    assert!(client.metric("borrowed_bytes") < client.metric("checkpoint_bytes") + 100_000.0);
}

#[test]
fn replies_that_could_each_fill_the_context_run_together() {
    let (dir, settings) = (thin_container(), Settings::default());
    let (options, _) = holding(&dir, &exact(), &settings, 8000);
    let server = Running::start(&dir, &options.drafts(false), settings);
    let request = json!({"prompt": ["a", "b", "c", "d"], "max_tokens": -1, "stop": ["e", "f"],
        "temperature": 1, "seed": 1, "logit_bias": letters()});
    let reply = server.client.ask(TEXT, &request);
    let lengths = reply["choices"].as_array().unwrap().iter();
    let longest = lengths.map(|choice| choice["text"].as_str().unwrap().len()).max().unwrap();
    assert_eq!(server.client.metric("passes_total"), longest as f64 + 1.0);
}
