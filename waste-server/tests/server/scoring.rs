//! The scores of a prompt's tokens, which `echo` with `logprobs` asks for.

use serde_json::{Value, json};
use waste_model::format::synth::Shape;
use waste_model::{Distribution, Model};
use waste_server::{Server, Settings};

use crate::support::*;
use crate::{cached, tiny, wait_for};

fn scoring(prompt: impl Into<Value>) -> Value {
    json!({"prompt": prompt.into(), "echo": true, "logprobs": 2, "max_tokens": 0})
}

fn column<'a>(choice: &'a Value, name: &str) -> &'a [Value] {
    choice["logprobs"][name].as_array().unwrap()
}

/// Checks a choice against the logits that the library gives one token at a time.
fn check(model: &Model, prompt: &str, choice: &Value) {
    let (scores, tops) = (column(choice, "token_logprobs"), column(choice, "top_logprobs"));
    assert_eq!([&choice["text"], &choice["finish_reason"]], [prompt, "length"]);
    assert_eq!((scores.len(), &scores[0], &tops[0]), (prompt.len(), &Value::Null, &Value::Null));
    let mut session = model.session().unwrap();
    for (position, pair) in (1..).zip(prompt.as_bytes().windows(2)) {
        let logits = model.eval(&mut session, &[pair[0].into()], &mut ()).unwrap();
        let expected = Distribution::new(logits);
        let best = tops[position].as_object().unwrap().values().next().unwrap();
        for (found, id) in [(&scores[position], pair[1].into()), (best, expected.best())] {
            let error = found.as_f64().unwrap() - expected.log_probability(id);
            assert!(error.abs() < 1e-4, "{error} at {position}");
        }
    }
}

#[test]
fn every_token_but_the_first_is_scored_however_the_prompts_share_passes() {
    for (shape, chunk) in [(Shape::Tiny, 7), (Shape::TinyGranite, 0)] {
        let dir = container(shape);
        let server = Running::start(&dir, &exact().chunk(chunk).context(40), Settings::default());
        let model = Model::open(&dir, &exact()).unwrap();
        // The first one fills the context, which leaves room for no reply but an empty one.
        let prompts = [prose(40, 1), prose(20, 2), prose(5, 3), "a".into()];
        let reply = server.client.ask(TEXT, &scoring(prompts.to_vec()));
        assert_eq!(reply["usage"]["total_tokens"], 66);
        for (prompt, choice) in prompts.iter().zip(reply["choices"].as_array().unwrap()) {
            check(&model, prompt, choice);
        }
    }
}

#[test]
fn a_question_is_computed_once_for_all_its_choices() {
    // A model that cannot rewind learns from the second choice where to keep a checkpoint.
    for (shape, passes_over_question) in [(Shape::TinyGranite, 1), (Shape::Tiny, 2)] {
        let dir = container(shape);
        let server = Running::start(&dir, &exact(), Settings::default());
        let model = Model::open(&dir, &exact()).unwrap();
        let ask = |request: &Value| server.client.ask(TEXT, request);
        // A prompt that was not scored leaves nothing from which to score it.
        ask(&completion(&(prose(30, 1) + "Ax"), 1));
        for (number, answer) in ["Ax", "By", "Cz", "Dw"].into_iter().enumerate() {
            let prompt = prose(30, 1) + answer;
            let reply = ask(&scoring(&*prompt));
            assert_eq!(cached(&reply), if number < passes_over_question { 0 } else { 29 });
            check(&model, &prompt, &reply["choices"][0]);
        }
        // A longer prompt starts from the logits at the end of a shorter one.
        let prompt = prose(30, 1) + "Dw!?";
        let reply = ask(&with(scoring(&*prompt), json!({"n": 2})));
        assert_eq!(cached(&reply), 32);
        check(&model, &prompt, &reply["choices"][1]);
        assert_eq!(cached(&ask(&with(scoring(&*prompt), json!({"logprobs": 1})))), 34);
        assert_eq!(cached(&ask(&with(scoring(&*prompt), json!({"logprobs": 3})))), 0);
    }
}

#[test]
fn every_token_of_the_reply_is_listed_after_those_of_the_prompt() {
    let dir = container(Shape::TinyGranite);
    let server = Running::start(&dir, &exact(), Settings::default());
    let prompt = "The sky is blue, é";
    for (fields, text, last) in [
        (json!({"logit_bias": {"97": 100}}), "a", "a"),
        (json!({"logit_bias": {"97": 100}, "stop": "a"}), "", "a"),
        (json!({"logit_bias": {"287": 100}}), "", "<|end_of_msg|>"),
    ] {
        let request = with(with(scoring(prompt), json!({"max_tokens": 1})), fields);
        let choice = server.client.ask(TEXT, &request)["choices"][0].take();
        assert_eq!(choice["text"], format!("{prompt}{text}"));
        assert_eq!(column(&choice, "tokens")[17..], ["bytes:\\xc3", "bytes:\\xa9", last]);
        assert_eq!(column(&choice, "text_offset")[17..], [17, 17, 18]);

        let events = server.client.post(TEXT, &with(request, json!({"stream": true}))).events();
        assert_eq!(joined(&events, "/text"), choice["text"]);
        for name in ["tokens", "token_logprobs", "top_logprobs", "text_offset"] {
            let parts = events.iter().filter_map(|e| e["choices"][0]["logprobs"][name].as_array());
            assert_eq!(Vec::from_iter(parts.flatten().cloned()), column(&choice, name));
        }
    }
}

#[test]
fn a_prompt_whose_client_has_left_gets_the_same_scores_when_it_comes_again() {
    let server = tiny(Settings::default());
    let running = Running::start(&server.dir, &exact().chunk(32), Settings::default());
    let request = scoring(prose(300, 1));
    let connection = running.client.start(TEXT, request.to_string());
    wait_for(running.client, "passes_total", |passes| passes >= 2.0);
    drop(connection);
    wait_for(running.client, "replies_running", |replies| replies == 0.0);
    let again = running.client.ask(TEXT, &request);
    assert!(cached(&again) >= 60);
    assert_eq!(again["choices"], server.client.ask(TEXT, &request)["choices"]);
}

#[test]
fn the_least_budget_has_room_for_the_scores_of_a_whole_context() {
    let (dir, options) = (container(Shape::TinyGranite), exact().context(20_000));
    let floor = Server::plan(&dir, &options, &Settings::default()).unwrap().floor_bytes;
    let server = Running::start(&dir, &options.budget(floor), Settings::default());
    let request = with(scoring(prose(20_000, 1)), json!({"logprobs": 20, "stream": true}));
    let twice = server.client.post(TEXT, &with(request.clone(), json!({"n": 2})));
    assert_eq!((twice.status, &twice.json()["error"]["param"]), (400, &json!("prompt")));
    assert_eq!(server.client.post(TEXT, &request).status, 200);
}
