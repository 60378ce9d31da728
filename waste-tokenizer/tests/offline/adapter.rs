//! Requests through templates that write calls and thoughts, and have demands on their messages.

use serde_json::{Value, json};
use waste_tokenizer::{Error, Request, Result};

use crate::support::{Folder, MODELS};

/// Renders `request` with a template that starts with `head` and writes each `message`.
fn render(head: &str, message: &str, request: Value) -> Result<String> {
    let template = format!(
        "{{# <think> #}}{head}{{% for m in messages %}}[{{{{ m.role }}}} {message}]{{% endfor %}}"
    );
    let tokenizer = Folder::with_template(&template, &["<|call|>"]).open()?;
    Ok(tokenizer.render(&Request::new(&request))?.text())
}

fn question(key: &str, value: impl Into<Value>) -> Value {
    json!({"messages": [{"role": "user", "content": "Hi"}], key: value.into()})
}

#[test]
fn calls_and_results_take_the_shape_that_the_template_needs() {
    let call = |id, name| json!({"id": id, "function": {"name": name, "arguments": "{\"k\":1}"}});
    let result = |id, text| json!({"role": "tool", "tool_call_id": id, "content": text});
    let request = json!({"messages": [
        {"role": "assistant", "content": "So", "reasoning": "Hm", "tool_calls": [call("x", "f"), call("y", "g")]},
        result("y", "2"), result("x", "1"),
    ]});
    let each = |body| format!("{{% for c in m.tool_calls %}} {body}{{% endfor %}}");
    for (message, expected) in [
        (
            "{{ m.reasoning_content }}{{ m.content }}".to_owned()
                + &each("{{ c.function.name }}{{ c.function.arguments }}"),
            "[assistant HmSo f{'k': 1} g{'k': 1}][tool 1][tool 2]",
        ),
        (
            "{{ m.content if m.content is not none }}{% if m.content is none %}".to_owned()
                + &each("{{ c.function.name + c.function.arguments }}")
                + "{% endif %}",
            r#"[assistant So][assistant  f{"k":1} g{"k":1}][tool 1][tool 2]"#,
        ),
        (
            "{{ raise_exception('both') if m.content and m.thinking }}{{ m.content or m.thinking }}\
             {{ m.tool_calls[0].function.values() | list if m.tool_calls }}"
                .to_owned(),
            "[assistant Hm\n\nSo['f', {'k': 1}]][tool 1][assistant ['g', {'k': 1}]][tool 2]",
        ),
        (
            "{{ m.content }}{{ m.tool_call_id }}".to_owned()
                + &each("{{ c.id }}{{ c.function.arguments.values() | join }}"),
            "[assistant So functions.f:01 functions.g:11][tool 1functions.f:0][tool 2functions.g:1]",
        ),
    ] {
        assert_eq!(render("", &message, request.clone()).unwrap(), expected);
    }
    assert_eq!(
        render("", "{{ m.content }}", request).unwrap(),
        "[assistant So\nTool call: f {\"k\": 1}\nTool call: g {\"k\": 1}]\
         [user Tool result:\n1][user Tool result:\n2]"
    );
}

#[test]
fn tools_are_mended_or_described() {
    let parameters = json!({"properties": {"k": {"enum": [1], "default": 1}}});
    let request = question("tools", json!([{"name": "f", "parameters": parameters}]));
    let head = "{% for t in tools or [] %}{{ t.function.name + t.function.description }}\
        {% for p in t.function.parameters.get('properties', {}).values() if p.enum %}\
        {{ '=' + p.default }}{% endfor %}{% endfor %}";
    assert_eq!(render(head, "{{ m.content }}", request.clone()).unwrap(), "f=1[user Hi]");

    let calls =
        "{{ m.content }}{% for c in m.tool_calls %}<|call|>{{ c.function | tojson }}{% endfor %}";
    let text = render("", calls, request).unwrap();
    assert!(text.starts_with("[system # Tools") && text.contains("\n{\"name\":\"f\","), "{text}");
    assert!(text.contains("<|call|>{\"name\": \"FIRST_TOOL\""), "{text}");
}

#[test]
fn a_later_system_message_is_not_lost() {
    let messages = [("developer", "a"), ("system", "b"), ("user", "c"), ("system", "d")];
    let request =
        json!({"messages": messages.map(|(role, text)| json!({"role": role, "content": text}))});
    let all = render("", "{{ m.content }}", request.clone()).unwrap();
    assert_eq!(all, "[system a][system b][user c][system d]");
    let first = render("", "{{ m.content if loop.first or m.role != 'system' }}", request).unwrap();
    assert_eq!(first, "[system a\n\nb][user c][user d]");
}

#[test]
fn thinking_and_variables_reach_the_template() {
    let head = "{{ raise_exception('effort') if reasoning_effort | d('low') not in ['low', 'xhigh'] }}\
        {{ thinking }},{{ reasoning_effort }},{{ note }}";
    for (request, expected) in [
        (question("thinking", Value::Null), ",,"),
        (question("thinking", true), "True,,"),
        (question("reasoning_effort", "none"), "False,low,"),
        (question("reasoning_effort", "medium"), "True,low,"),
        (question("thinking_effort", "high"), "True,xhigh,"),
        (
            question("chat_template_kwargs", json!({"enable_thinking": true, "note": [1]})),
            "True,,[1]",
        ),
    ] {
        assert_eq!(
            render(head, "{{ m.content }}", request).unwrap(),
            format!("{expected}[user Hi]")
        );
    }
    for (request, expected) in [
        (question("reasoning_effort", "vast"), "reasoning_effort"),
        (question("chat_template_kwargs", 1), "chat_template_kwargs"),
        (
            question("chat_template_kwargs", json!({"messages": []})),
            "chat_template_kwargs.messages",
        ),
    ] {
        let error = render(head, "{{ m.content }}", request).unwrap_err();
        assert!(matches!(&error, Error::Request { field, .. } if field == expected), "{error}");
    }
}

#[test]
fn a_built_in_format_takes_the_switch_and_refuses_other_variables() {
    let k3 = |request: Value| MODELS[0].render(&Request::new(&request));
    for (one, other) in [
        (
            question("chat_template_kwargs", json!({"enable_thinking": false})),
            question("thinking", false),
        ),
        (question("reasoning_effort", "none"), question("thinking", false)),
        (question("reasoning_effort", "medium"), question("thinking_effort", "high")),
    ] {
        assert_eq!(k3(one).unwrap(), k3(other).unwrap());
    }
    let unused = k3(question("chat_template_kwargs", json!({"note": 1}))).unwrap();
    assert_eq!(unused, k3(question("chat_template_kwargs", json!({}))).unwrap());
}
