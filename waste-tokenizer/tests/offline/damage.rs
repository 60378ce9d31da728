//! Files that are missing, cut, foreign, or saved by an editor.

use std::fs;

use serde_json::json;
use waste_tokenizer::{ChatOptions, Error, Message, Tokenizer};

use crate::support::*;

/// Checks that `folder` is refused as damaged in the file `name`, and gives the reason.
fn damage(folder: &Folder, name: &str) -> String {
    match folder.open() {
        Err(Error::Damaged { path, reason, .. }) if path.ends_with(name) => reason,
        other => panic!("{name}: {other:?}"),
    }
}

/// Each kind of file, in a folder that uses it.
fn every_file() -> impl Iterator<Item = (Folder, &'static str, String)> {
    let kimi = ["tokenizer.model", "specials.json", "chat.json"]
        .map(|name| (Folder::tiktoken().with("chat.json", CHAT_JSON), name));
    let granite = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
        .map(|name| (Folder::hugging_face().with("chat_template.jinja", TEMPLATE), name));
    kimi.into_iter().chain(granite).map(|(folder, name)| {
        let text = fs::read_to_string(folder.0.path().join(name)).unwrap();
        (folder, name, text)
    })
}

#[test]
fn no_tokenizer_is_not_damage() {
    let folder = Folder::empty();
    assert!(matches!(folder.open(), Err(Error::NoTokenizer { .. })));
    assert_eq!(Tokenizer::memory_estimate(folder.0.path()), 0);
    assert!(matches!(Tokenizer::open(folder.0.path().join("absent")), Err(Error::Io { .. })));
}

#[test]
fn a_cut_file_is_named() {
    for (mut folder, name, text) in every_file() {
        for len in [0, 3, text.len() / 2, text.len() - 3] {
            folder = folder.with(name, &text.as_bytes()[..len]);
            let reason = damage(&folder, name);
            assert!(reason.contains(if len == 0 { "empty" } else { "cut" }), "{name}: {reason}");
        }
    }
}

#[test]
fn ranks_cut_at_a_line_end_are_named() {
    let first = |count| ranks().split_inclusive('\n').take(count).collect::<String>();
    let short = first(tokens().len() - 1);
    let container = Folder::tiktoken().with("tokenizer.model", &short);
    assert!(damage(&container, "tokenizer.model").contains("cut short"));

    let config =
        json!({"added_tokens_decoder": {control("[BOS]").to_string(): {"content": "[BOS]"}}});
    let checkpoint = Folder::empty().with("tokenizer_config.json", config.to_string());
    assert!(
        damage(&checkpoint.with("tiktoken.model", &short), "tiktoken.model").contains("cut short")
    );

    let alone = Folder::empty().with("tokenizer.model", first(200));
    assert!(damage(&alone, "tokenizer.model").contains("has no rank"));
}

#[test]
fn missing_specials_are_named_when_the_chat_format_needs_them() {
    let folder = Folder::empty().with("tokenizer.model", ranks());
    assert_eq!(folder.open().unwrap().eos_id(), Some(control("<|end|>")));
    assert!(damage(&folder.with("chat.json", CHAT_JSON), "specials.json").contains("missing"));
}

#[test]
fn files_as_editors_save_them_read_like_clean_ones() {
    let prompt = |folder: &Folder| {
        let messages = [Message::user("the 漢字")];
        folder.open().unwrap().chat().unwrap().render(&messages, &ChatOptions::new()).unwrap()
    };
    for (mut folder, name, text) in every_file() {
        let expected = prompt(&folder);
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let little = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [windows.into_bytes(), little, big] {
            folder = folder.with(name, bytes);
            assert_eq!(prompt(&folder), expected, "{name}");
        }
        let path = |name: &str| folder.0.path().join(name);
        fs::rename(path(name), path(&name.to_uppercase())).unwrap();
        assert_eq!(prompt(&folder), expected, "{name}");
    }
}

#[test]
fn utf16_without_a_byte_order_mark_is_refused() {
    for (mut folder, name, text) in every_file() {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            folder = folder.with(name, text.encode_utf16().flat_map(order).collect::<Vec<_>>());
            let message = folder.open().unwrap_err().to_string();
            assert!(message.contains(name) && message.contains("byte order mark"), "{message}");
        }
    }
}

#[test]
fn escapes_in_specials_are_decoded() {
    let id = control("<|end|>");
    let specials = format!(r#"[{{"text": "\u003c|a\"b|\u003e", "id": {id}}}]"#);
    let tokenizer = Folder::tiktoken().with("specials.json", specials).open().unwrap();
    assert_eq!(tokenizer.control_id("<|a\"b|>"), Some(id));
}

#[test]
fn contradictory_control_tokens_are_refused() {
    let id = control("<|end|>");
    for (specials, name, expected) in [
        (json!([{"id": id, "text": ""}]), "specials.json", "empty name"),
        (json!([{"id": id, "text": "a"}, {"id": id, "text": "b"}]), "specials.json", "two control"),
        (json!([{"id": -1, "text": "a"}]), "specials.json", "-1"),
        (json!([{"id": 5, "text": "a"}]), "tokenizer.model", "specials.json gives a"),
    ] {
        let reason = damage(&Folder::tiktoken().with("specials.json", specials.to_string()), name);
        assert!(reason.contains(expected), "{reason}");
    }
}

#[test]
fn a_tokenizer_json_that_would_be_misread_is_refused_by_name() {
    let split = |pattern| {
        let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"});
        json!({"type": "Sequence", "pretokenizers": [split, byte_level(false)]})
    };
    for (pointer, value, expected) in [
        ("/normalizer", json!({"type": "NFKC"}), "not supported: the normalizer \"NFKC\""),
        (
            "/normalizer",
            json!({"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]}),
            "Lowercase",
        ),
        ("/pre_tokenizer/type", json!("Metaspace"), "Metaspace"),
        ("/decoder/type", json!("Metaspace"), "not supported: the decoder \"Metaspace\""),
        (
            "/model",
            json!({"type": "Unigram", "vocab": []}),
            "not supported: the model type Unigram",
        ),
        ("/pre_tokenizer", json!(null), "does not end with ByteLevel"),
        ("/pre_tokenizer", split("a(?=b)"), "a(?=b)"),
        ("/pre_tokenizer", split("a*"), "a*"),
        ("/pre_tokenizer", split("a++"), "possessive"),
        ("/added_tokens/0/content", json!(""), "empty name"),
        ("/model/vocab/a", json!(u32::MAX), "4294967295 is out of range"),
        ("/model/vocab/a", json!(0), "two tokens have the id 0"),
        ("/model/merges/0", json!(["x", "y"]), "merge 0"),
    ] {
        let mut file = tokenizer_json();
        file["normalizer"] = json!(null);
        *file.pointer_mut(pointer).unwrap() = value;
        let error = Folder::empty().with("tokenizer.json", file.to_string()).open().unwrap_err();
        let message = error.to_string();
        assert!(message.contains("tokenizer.json: ") && message.contains(expected), "{message}");
    }
}
