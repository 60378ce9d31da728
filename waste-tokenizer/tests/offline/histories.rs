//! Odd histories are repaired, and a prompt may end inside the model's last turn.

use serde_json::{Value, json};
use waste_tokenizer::{Request, Tokenizer};

use crate::odd_histories;
use crate::replies::parse;
use crate::support::{CHAT_JSON, Folder, MODELS};

fn text(model: &Tokenizer, request: &Value) -> String {
    model.render(&Request::new(request)).unwrap_or_else(|error| panic!("{request}: {error}")).text()
}

/// A template that takes only turns of the user and the model, in strict alternation.
fn alternating() -> Tokenizer {
    let template = "{% for m in messages %}\
        {{ raise_exception('order') if m.role != ['user', 'assistant'][loop.index0 % 2] }}\
        [{{ m.content }}]<|end|>{% endfor %}";
    Folder::with_template(template, &["<|end|>"]).open().unwrap()
}

#[test]
fn no_odd_history_is_refused_or_loses_a_word() {
    let others = [alternating(), Folder::tiktoken().with("chat.json", CHAT_JSON).open().unwrap()];
    for model in MODELS.iter().chain(&others) {
        for messages in odd_histories::all() {
            let prompt = text(model, &json!({"messages": messages}));
            assert_eq!(odd_histories::lost_word(&messages, &prompt), None, "{prompt}");
        }
    }
}

#[test]
fn turns_are_joined_only_for_a_template_that_needs_it() {
    let turns = [("system", "a"), ("user", "b"), ("assistant", "c"), ("tool", "d"), ("user", "e")];
    let request =
        json!({"messages": turns.map(|(role, text)| json!({"role": role, "content": text}))});
    assert_eq!(
        text(&alternating(), &request),
        "[a\n\nb]<|end|>[c]<|end|>[Tool result:\nd\n\ne]<|end|>"
    );
    assert_eq!(text(&MODELS[2], &request).matches("<|end_of_text|>").count(), 5);
}

#[test]
fn other_spellings_of_a_step_give_the_same_prompt() {
    let step = |arguments: Value| {
        let calls = json!([{"id": "a", "function": {"name": "f", "arguments": arguments}}]);
        json!({"role": "assistant", "tool_calls": calls})
    };
    let (usual, more) =
        (step(r#"{"input": "x"}"#.into()), json!({"role": "user", "content": "More"}));
    let result = json!({"role": "tool", "tool_call_id": "a", "content": "Done"});
    let older = json!({"role": "assistant", "function_call": usual["tool_calls"][0]["function"]});
    let custom = json!([{"id": "a", "type": "custom", "custom": {"name": "f", "input": "x"}}]);
    for model in &*MODELS {
        let prompt = |messages: Value| text(model, &json!({"messages": messages}));
        for messages in [
            json!([step(r#""{\"input\":\"x\"}""#.into()), result, more]),
            json!([older, {"role": "function", "name": "f", "content": "Done"}, more]),
            json!([{"role": "assistant", "tool_calls": custom}, result, more]),
            json!([usual, more, result]),
        ] {
            assert_eq!(prompt(messages), prompt(json!([usual, result, more])));
        }
        assert_eq!(prompt(json!([step("null".into())])), prompt(json!([step("{}".into())])));
    }
}

fn continuing(thought: &str, answer: &str) -> Value {
    let last = json!({"role": "assistant", "reasoning_content": thought, "content": answer});
    json!({"messages": [{"role": "user", "content": "Hi"}, last], "continue_final_message": true})
}

#[test]
fn a_continued_prompt_ends_with_the_last_message() {
    let question = json!({"messages": [{"role": "user", "content": "Hi"}]});
    let [k3, linear, granite] = &*MODELS;
    for model in [linear, granite] {
        let opening = text(model, &question);
        assert_eq!(text(model, &continuing("Hm", "It is ")), opening.clone() + "It is ");
        assert_eq!(text(model, &continuing("Hm", "")), opening);
    }
    let opening = text(k3, &question);
    assert_eq!(text(k3, &continuing("", "")), opening);
    assert_eq!(text(k3, &continuing("Hm", "")), opening.clone() + "Hm");
    let between = "Hm<|close|>think<|sep|><|open|>response<|sep|>";
    assert_eq!(text(k3, &continuing("Hm", "It is")), format!("{opening}{between}It is"));

    let ids = k3.render(&Request::new(&continuing("", "<|sep|>"))).unwrap().into_ids();
    assert!(!k3.is_control(*ids.last().unwrap()));
}

#[test]
fn a_continued_reply_keeps_its_first_line_feeds() {
    let template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}\
        {% if add_generation_prompt %}<think></think>{% endif %}";
    let model =
        Folder::with_template(template, &["<|end|>", "<think>", "</think>"]).open().unwrap();
    let ids = model.encode("\n\nmore", waste_tokenizer::Mode::Text).unwrap();
    assert_eq!(text(&model, &continuing("Hm", "")), "Hi<|end|><think>Hm");
    assert_eq!(parse(&model, &continuing("Hm", ""), &ids).reasoning, "\n\nmore");
    assert_eq!(parse(&model, &continuing("Hm", "So"), &ids).content, "\n\nmore");
}
