//! Conversations through Jinja templates.

use proptest::prelude::*;
use serde_json::json;
use waste_tokenizer::{ChatOptions, Message, Mode, Role, Tokenizer};

use crate::support::*;

fn open(template: &str) -> Tokenizer {
    Folder::hugging_face().with("chat_template.jinja", template).open().unwrap()
}

/// What `source` writes, as the start of a template.
fn output(source: &str, options: ChatOptions) -> waste_tokenizer::Result<String> {
    let tokenizer =
        open(&format!("{source}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}"));
    Ok(tokenizer.chat()?.render(&[Message::user("")], &options)?.text())
}

#[test]
fn a_template_gives_the_ids_of_its_text_as_markup() {
    let config = json!({"bos_token": "[BOS]", "eos_token": "<|end|>",
                        "chat_template": [{"name": "default", "template": TEMPLATE}]});
    let inline = Folder::hugging_face().with("tokenizer_config.json", config.to_string());
    for tokenizer in [open(TEMPLATE), inline.open().unwrap()] {
        let messages = [Message::user("a").text("b"), Message::assistant("c").markup("<|close|>")];
        let options = ChatOptions::new().generation_prompt(false);
        let prompt = tokenizer.chat().unwrap().render(&messages, &options).unwrap();
        let text = "[BOS]<|open|>user<|sep|>ab<|end|>\n<|open|>assistant<|sep|>c<|close|><|end|>\n";
        assert_eq!(prompt.text(), text);
        assert_eq!(prompt.ids(), tokenizer.encode(text, Mode::Markup).unwrap());
    }
}

#[test]
fn users_text_stays_text_whatever_the_template_does_with_it() {
    let tokenizer = open(
        "<|open|>{{ note | tojson }}{% for m in messages %}{{ m.role if m.role != 'user' }}\
         {{ m.content | lower | replace('~', '') | trim }}{% endfor %}<|end|>",
    );
    const BITS: &[&str] = &["<|end|>", "<|END|>", "<|", "end", "|>", "~", " ", "\u{fdd0}", "[BOS]"];
    let text = || prop::collection::vec(prop::sample::select(BITS), 0..5).prop_map(|b| b.concat());
    proptest!(seeded(), |(first in text(), second in text(), role in text(), note in text())| {
        let messages = [Message::user(first), Message::new(Role::Custom(role), second)];
        let options = ChatOptions::new().variable("note", json!({note.clone(): note}));
        let prompt = tokenizer.chat().unwrap().render(&messages, &options).unwrap();
        prop_assert_eq!(tokenizer.decode(prompt.ids()), prompt.text());
        let mut controls = prompt.into_ids();
        controls.retain(|&id| tokenizer.is_control(id));
        prop_assert_eq!(controls, ["<|open|>", "<|end|>"].map(control));
    });
}

#[test]
fn a_follow_up_supplies_what_the_reply_left_open() {
    let tokenizer = open(TEMPLATE);
    let chat = tokenizer.chat().unwrap();
    assert_eq!(chat.stop_ids(), [control("<|end|>")]);
    for (reply, closing) in [("cut", "<|end|>\n"), ("cut\n", "<|end|>\n"), ("done<|end|>", "\n")] {
        let seen = tokenizer.encode(reply, Mode::Markup).unwrap();
        let ids = chat.follow_up(&seen, &[Message::user("More")], &ChatOptions::new()).unwrap();
        let next = "<|open|>user<|sep|>More<|end|>\n<|open|>assistant<|sep|>";
        assert_eq!(tokenizer.decode(&ids), format!("{closing}{next}"));
    }
}

#[test]
fn a_follow_up_keeps_the_next_turn_when_only_that_has_the_stop_token() {
    let tokenizer = open(
        "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'user' else '<|close|>' }}{% endfor %}",
    );
    let (chat, more) = (tokenizer.chat().unwrap(), [Message::user("More")]);
    let ids = chat.follow_up(&[control("<|end|>")], &more, &ChatOptions::new()).unwrap();
    assert_eq!(tokenizer.decode(&ids), "<|close|>More<|end|>");
}

#[test]
fn dates_come_from_the_option_or_the_clock() {
    let dated = |options| output("{{ strftime_now('%B %d, %Y') }}", options);
    assert_eq!(dated(ChatOptions::new().date(2025, 3, 5)).unwrap(), "March 05, 2025");
    let error = dated(ChatOptions::new().date(2025, 2, 30)).unwrap_err();
    assert!(error.to_string().contains("2025-02-30 is not a date"), "{error}");

    let before = jiff::Timestamp::now().as_second();
    let now = output("{{ strftime_now('%s') }}", ChatOptions::new()).unwrap().parse().unwrap();
    assert!((before..=jiff::Timestamp::now().as_second()).contains(&now));
}

/// The expected strings are the output of Python's `json.dumps`.
#[test]
fn tojson_writes_what_python_does() {
    let numbers = json!([1e2, 1e-4, 1e-5, 1e15, 1e16, -2.5e-120, 7, null, true]);
    let object = json!({"z": "<'é🦀\u{1}\n\"", "a": [{}, [], 1]});
    for (value, arguments, expected) in [
        (
            &numbers,
            "",
            "[100.0, 0.0001, 1e-05, 1000000000000000.0, 1e+16, -2.5e-120, 7, null, true]",
        ),
        (&object, "", r#"{"z": "<'é🦀\u0001\n\"", "a": [{}, [], 1]}"#),
        (&object["a"], "indent=2", "[\n  {},\n  [],\n  1\n]"),
        (
            &object,
            "sort_keys=true, separators=(',', ':'), ensure_ascii=true",
            r#"{"a":[{},[],1],"z":"<'\u00e9\ud83e\udd80\u0001\n\""}"#,
        ),
    ] {
        let source = format!("{{{{ value | default(0) | tojson({arguments}) }}}}");
        let options = ChatOptions::new().variable("value", value.clone());
        assert_eq!(output(&source, options).unwrap(), expected);
    }
}

#[test]
fn a_template_may_refuse_a_conversation() {
    let source = "{% if strict %}{{ raise_exception('no <|end|> here') }}{% endif %}";
    let error = output(source, ChatOptions::new().variable("strict", json!(true))).unwrap_err();
    assert!(error.to_string().contains("no <|end|> here"), "{error}");
}

#[test]
fn an_unusable_template_fails_only_chat_and_is_named() {
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    for (source, expected) in [
        ("{% trans %}", "trans"),
        ("{{ '<|' + 'open' + '|>' }}", "assembles <|open|>"),
        (endless, "fuel"),
    ] {
        let message = output(source, ChatOptions::new()).unwrap_err().to_string();
        assert!(message.contains("chat_template.jinja") && message.contains(expected), "{message}");
    }
}

/// `python.json` pairs templates with what Python's Jinja makes of them in the environment of
/// `transformers`, or with null where that fails.
#[test]
fn templates_mean_what_they_do_in_python() {
    let file: serde_json::Value = serde_json::from_str(include_str!("python.json")).unwrap();
    let variables = file["variables"].as_object().unwrap().iter();
    let options = variables.fold(ChatOptions::new(), |all, (k, v)| all.variable(k, v.clone()));
    let differs = |case: &serde_json::Value| {
        // The trial renderings at load have no variables, so they skip the case.
        let source = format!("{{% if words %}}{}{{% endif %}}", case[0].as_str().unwrap());
        let ours = output(&source, options.clone());
        (ours.as_deref().ok() != case[1].as_str()).then(|| format!("{case}: {ours:?}"))
    };
    let differences: Vec<_> =
        file["cases"].as_array().unwrap().iter().filter_map(differs).collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn a_template_finds_its_markers_in_text_which_stays_text() {
    let end = control("<|end|>");
    for (expression, expected, controls) in [
        ("'<|end|>' in note", "True", 0),
        ("eos_token in note and eos_token in '<|end|>'", "True", 0),
        ("note.split('<|end|>')", "['a', 'b', '']", 0),
        ("note.endswith(eos_token) ~ note.count(eos_token)", "True2", 0),
        ("note.partition(eos_token)[1]", "<|end|>", 0),
        ("note | replace('<|end|>', '')", "ab", 0),
        ("note.replace('<|end|>', '<|end|>')", "a<|end|>b<|end|>", 0),
        ("('c' + eos_token).partition(eos_token)[1]", "<|end|>", 1),
    ] {
        let tokenizer = open(&format!("{{{{ ({expression}) if note else messages }}}}"));
        let options = ChatOptions::new().variable("note", json!("a<|end|>b<|end|>"));
        let prompt = tokenizer.chat().unwrap().render(&[Message::user("")], &options).unwrap();
        assert_eq!(prompt.text(), expected);
        assert_eq!(prompt.ids().iter().filter(|&&id| id == end).count(), controls, "{expression}");
    }
}
