//! Deep requests and templates, used from a thread with a small stack.

use serde_json::{Value, json};
use waste_tokenizer::{ChatOptions, Message, Request, Result};

use crate::support::{Folder, MODELS};

fn on_small_stack<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let thread = std::thread::Builder::new().stack_size(128 << 10);
    std::thread::scope(|scope| thread.spawn_scoped(scope, work).unwrap().join().unwrap())
}

fn nested(levels: usize) -> Value {
    (0..levels).fold(Value::Null, |inner, _| [("items", inner)].into_iter().collect())
}

#[test]
fn a_deep_request_is_rendered_and_a_deeper_one_is_refused() {
    for model in &*MODELS {
        let request = |levels| {
            let call = json!({"name": "f", "arguments": nested(120).to_string()});
            let messages = json!([{"role": "assistant", "tool_calls": [call]}]);
            let mut request =
                json!({"messages": messages, "tools": [{"name": "f", "strict": true}]});
            request["tools"][0]["parameters"] = nested(levels);
            request
        };
        let outcomes = |json: Value| {
            on_small_stack(|| {
                let request = Request::new(&json);
                let (images, grammar) = (request.image_parts(), model.reply_grammar(&request));
                [model.render(&request).map(drop), images.map(drop), grammar.map(drop)]
            })
        };
        for levels in [1, 8, 120] {
            outcomes(request(levels)).into_iter().for_each(Result::unwrap);
        }
        for outcome in outcomes(request(1000)) {
            let refusal = outcome.unwrap_err().to_string();
            assert_eq!(refusal, "tools: is nested over the limit of 128 levels");
        }
    }
}

#[test]
fn an_argument_that_repeats_large_definitions_is_written_as_json() {
    let argument = json!({"type": vec!["array"; 20_000], "items": {"$ref": "#/$defs/d"}});
    let schema =
        json!({"properties": {"k": argument}, "$defs": {"d": {"title": "x".repeat(90_000)}}});
    let request =
        json!({"tools": [{"name": "f", "parameters": schema}], "tool_choice": "required"});
    let grammar = MODELS[0].reply_grammar(&Request::new(&request)).unwrap().unwrap();
    assert_eq!(grammar.matches("%json").count(), 1);
}

/// What `source` writes, as the start of a template.
fn output(source: &str, options: &ChatOptions) -> Result<String> {
    let template = format!("{source}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}");
    let folder = Folder::hugging_face().with("chat_template.jinja", template);
    on_small_stack(|| Ok(folder.open()?.chat()?.render(&[Message::user("")], options)?.text()))
}

#[test]
fn a_deep_template_is_rendered() {
    let recursive = "{% macro f(n) %}{{ f(n - 1) if n else 'end' }}{% endmacro %}{{ f(70) }}";
    let quoted =
        format!("{{% raw %}}{{{{ {0}{{% endraw %}}{{# {0} #}}{{{{ '{0}' }}}}", "+".repeat(2000));
    for (source, len) in [
        (format!("{{{{ 1{} }}}}", " + 1".repeat(400)), 3),
        (format!("{{{{ {}1{} }}}}", "(".repeat(60), ")".repeat(60)), 1),
        (format!("{{{{ [{}] | length }}}}", "1 + 1, ".repeat(2000)), 4),
        (format!("{{% if 0 %}}{}{{% endif %}}", "{% elif 0 %}".repeat(900)), 0),
        (recursive.into(), 3),
        (quoted, 4003),
    ] {
        assert_eq!(output(&source, &ChatOptions::new()).unwrap().len(), len);
    }
}

#[test]
fn a_template_over_a_limit_is_refused_by_that_limit() {
    let sum = " + 1".repeat(200_000);
    let looped = |step| {
        let start = "{% set ns = namespace(x=1) %}{% for i in range(200) %}";
        format!("{start}{{% set ns.x = {step} %}}{{% endfor %}}{{{{ ns.x | tojson }}}}")
    };
    for (source, limit) in [
        (format!("{{{{ 1{sum} }}}}"), "over 1000 words"),
        (format!("{{{{ {{1: {{2: '}}}}'}}}}{sum} }}}}"), "over 1000 words"),
        (format!("{{% raw %}}{{{{ \"{{%- endraw %}}{{{{ 1{sum} }}}}"), "over 1000 words"),
        (format!("{{{{ {}1 }}}}", "not ".repeat(200_000)), "over 1000 words"),
        (format!("{{{{ 1{} }}}}", "|abs".repeat(200_000)), "over 1000 words"),
        (format!("{{% if 0 %}}{}{{% endif %}}", "{% elif 0 %}".repeat(80_000)), "over 1000 `elif`"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "recursion limit"),
        (looped("[ns.x]"), "at most 128 levels"),
        (looped("ns"), "at most 128 levels"),
    ] {
        let refusal = output(&source, &ChatOptions::new()).unwrap_err().to_string();
        assert!(refusal.contains(limit), "{refusal}, instead of {limit}");
    }
    let refusal = output("", &ChatOptions::new().variable("notes", nested(1000))).unwrap_err();
    assert!(refusal.to_string().contains("`notes` is nested over the limit of 128"), "{refusal}");
}
