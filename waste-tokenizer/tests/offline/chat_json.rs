//! Conversations through `chat.json`.

use serde_json::json;
use waste_tokenizer::{ChatOptions, Error, Message, Mode, Tokenizer};

use crate::support::*;

fn open(chat_json: &str) -> Tokenizer {
    Folder::tiktoken().with("chat.json", chat_json).open().unwrap()
}

#[test]
fn each_part_is_a_segment_and_only_affixes_are_markup() {
    let tokenizer = open(CHAT_JSON);
    let messages = [Message::user("<|end|>a").text("").text("b")];
    let prompt = tokenizer.chat().unwrap().render(&messages, &ChatOptions::new()).unwrap();
    let segments: Vec<_> = prompt.segments().iter().map(|s| (s.text.as_str(), s.mode)).collect();
    let expected = [
        ("<|open|>user<|sep|>", Mode::Markup),
        ("<|end|>a", Mode::Text),
        ("b", Mode::Text),
        ("<|end|>", Mode::Markup),
        ("<|open|>model<|sep|>", Mode::Markup),
    ];
    assert_eq!(segments, expected);
    let ids = expected.map(|(text, mode)| tokenizer.encode(text, mode).unwrap());
    assert_eq!(prompt.ids(), ids.concat());
}

#[test]
fn a_follow_up_supplies_what_the_reply_left_open() {
    let tokenizer = open(CHAT_JSON);
    let chat = tokenizer.chat().unwrap();
    assert_eq!(chat.stop_ids(), ["<|close|>", "<|end|>"].map(control));
    assert_eq!(chat.stop_text(), None);
    for (reply, closing) in [
        ("", "<|close|>model<|sep|><|end|>"),
        ("cut at the word model", "<|close|>model<|sep|><|end|>"),
        ("cut at <|sep|>", "<|close|>model<|sep|><|end|>"),
        ("stopped<|close|>", "model<|sep|><|end|>"),
        ("went on<|close|>mod", "el<|sep|><|end|>"),
        ("closed<|close|>model<|sep|><|end|>", ""),
        ("ended early<|end|>", ""),
    ] {
        let seen = tokenizer.encode(reply, Mode::Markup).unwrap();
        let ids = chat.follow_up(&seen, &[Message::user("More")], &ChatOptions::new()).unwrap();
        let next = "<|open|>user<|sep|>More<|end|><|open|>model<|sep|>";
        assert_eq!(tokenizer.decode(&ids), format!("{closing}{next}"), "{reply}");
    }
}

#[test]
fn a_format_without_markers_ends_replies_on_text() {
    let tokenizer = open(r#"{"user": ["Q: ", "\n"], "assistant": ["A: ", "\nEND\n"]}"#);
    let chat = tokenizer.chat().unwrap();
    assert_eq!(chat.stop_text(), Some("\nEND\n"));
    assert_eq!(
        chat.render(&[Message::user("x")], &ChatOptions::new()).unwrap().text(),
        "Q: x\nA: "
    );
}

#[test]
fn what_the_format_cannot_say_is_refused() {
    let tokenizer = open(CHAT_JSON);
    let refusal = |messages: &[Message], options| {
        tokenizer.chat().unwrap().render(messages, &options).unwrap_err().to_string()
    };
    assert!(refusal(&[], ChatOptions::new()).contains("no messages"));
    assert!(refusal(&[Message::system("x")], ChatOptions::new()).contains("no role \"system\""));
    let with_tools = ChatOptions::new().variable("tools", json!([]));
    assert!(refusal(&[Message::user("x")], with_tools).contains("no variable \"tools\""));
}

#[test]
fn a_foreign_or_empty_format_fails_only_chat() {
    let foreign = open(&CHAT_JSON.replace("<|open|>", "<|im_start|>"));
    let message = foreign.chat().unwrap_err().to_string();
    assert!(message.contains("chat.json") && message.contains("<|im_start|>"), "{message}");
    assert!(matches!(open("{}").chat(), Err(Error::NoChatFormat)));
}
