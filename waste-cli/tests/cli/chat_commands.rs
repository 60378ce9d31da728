//! The commands of `chat`, given through a pipe.

use std::fs;

use serde_json::Value;

use crate::conversations::chat;
use crate::support::{CommandExt, Sandbox};

/// The ids of each reply to `input` at exact precision, and the notices.
fn replies(sandbox: &Sandbox, input: &str, options: &[&str]) -> (Vec<Value>, String) {
    let options = [&["--precision=exact"], options].concat();
    let (turns, notices) = chat(sandbox, input.as_bytes(), &options);
    (turns.into_iter().map(|mut turn| turn["ids"].take()).collect(), notices)
}

/// The text of the conversation after `input`, and the notices.
fn transcript(sandbox: &Sandbox, input: &str, options: &[&str]) -> (String, String) {
    let _ = fs::remove_file(sandbox.path("text"));
    let notices = replies(sandbox, &format!("{input}/transcript text\n"), options).1;
    (fs::read_to_string(sandbox.path("text")).unwrap(), notices)
}

#[test]
fn edits_reach_the_session_file_at_once_unless_it_holds_another_conversation() {
    let sandbox = Sandbox::new();
    let sampled = ["--temp=2", "--seed=1"];
    let expected = replies(&sandbox, "A\nC\n", &[&sampled[..], &["--system=S"]].concat()).0;
    let session = [&sampled[..], &["--session=s"]].concat();
    assert_eq!(replies(&sandbox, "/system S\nA\nB\n", &session).0[0], expected[0]);
    replies(&sandbox, "/undo\n/reset\n/system Other\n", &session);
    let found = replies(&sandbox, "C\n/retry\n", &session).0;
    assert!(found[0] == expected[1] && found[1] != expected[1]);
    replies(&sandbox, "/system off\n", &session);
    assert!(transcript(&sandbox, "", &session).0.starts_with("[user]\nA\n"));
}

#[test]
fn a_session_file_without_a_turn_keeps_the_system_text_of_an_edit() {
    let sandbox = Sandbox::new();
    let next_start =
        |options: &[&str]| transcript(&sandbox, "", &[&["--session=s"], options].concat()).0;
    assert_eq!([next_start(&["--system=Flag"]), next_start(&[])], ["[system]\nFlag\n\n", ""]);
    for input in ["/system S\n", "A\n/undo\n"] {
        replies(&sandbox, input, &["--session=s"]);
        assert_eq!(next_start(&[]), "[system]\nS\n\n");
    }
    assert_eq!(next_start(&["--system=Flag"]), "[system]\nFlag\n\n");
}

#[test]
fn a_grammar_holds_a_reply_that_is_retried_or_continued() {
    let options = ["--grammar=root::=\"abcdefg\""];
    let (turns, notices) =
        chat(&Sandbox::new(), b"A\n/continue\n/retry\n/continue\n/continue\n/continue\n", &options);
    let texts = Vec::from_iter(turns.iter().map(|turn| turn["text"].as_str().unwrap()));
    assert_eq!(texts, ["abc", "def", "abc", "def", "g"], "{notices}");
    assert!(notices.contains("the last reply is complete"), "{notices}");
}

#[test]
fn set_means_what_the_options_do_and_a_bad_value_changes_nothing() {
    let sandbox = Sandbox::new();
    let expected = replies(&sandbox, "A\n", &["--temp=2", "--seed=7", "--top-k=50", "-n=5"]).0;
    let input = "/set seed=7\n/set parameter temperature 2\n/set TOP_K 50\n/set max-tokens 5\n\
                 /set temp -1\n/set top-p x\n/set n 0\n/set sede 1\n/set a b c\n/think hard\nA\n";
    let (found, notices) = replies(&sandbox, input, &[]);
    assert_eq!(found, expected);
    for part in [
        "0 or more",
        "top-p cannot be `x`: expected a number",
        "above 0",
        "mean seed?",
        "a name and",
        "one of",
    ] {
        assert!(notices.contains(part), "{part}: {notices}");
    }
    // Every setting that is shown can be set, and is then shown with that value.
    let names = ["temp", "top-k", "top-p", "min-p", "typical-p", "repeat-penalty", "repeat-last-n"];
    let names = [&names[..], &["presence-penalty", "frequency-penalty", "seed"]].concat();
    let values = ["0.1", "2", "0.3", "0.4", "0.5", "0.6", "7", "0.8", "0.9", "10"];
    let pairs =
        Vec::from_iter(names.iter().zip(values).map(|(name, value)| format!("{name} {value}\n")));
    let input = String::from_iter(pairs.iter().map(|pair| format!("/set {pair}")));
    let notices = replies(&sandbox, &input, &[]).1;
    assert!(notices.ends_with(&pairs.concat()), "{notices}");
}

#[test]
fn a_file_is_text_however_it_was_saved_and_any_other_is_refused() {
    let sandbox = Sandbox::new();
    let text = "é<|end_of_msg|>\nb";
    let saved = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    fs::write(sandbox.path("a b"), &saved).unwrap();
    fs::write(
        sandbox.path("wide"),
        Vec::from_iter(saved.encode_utf16().flat_map(u16::to_be_bytes)),
    )
    .unwrap();
    let turn = |input: &str| chat(&sandbox, input.as_bytes(), &[]).0.remove(0);
    let same_length = turn(&format!("A{}\n", "x".repeat(2 + text.len())));
    assert_eq!(turn("/file a b\nA\n")["prompt_tokens"], same_length["prompt_tokens"]);
    let both = transcript(&sandbox, "/file a\\ b wide\nA\n", &[]).0;
    assert!(both.starts_with(&format!("[user]\nA\n\na b:\n{text}\n\nwide:\n{text}\n\n")), "{both}");
    let (turns, notices) = replies(&sandbox, "/file wide\nA\n", &["--raw"]);
    assert!(turns.is_empty() && notices.contains("wide spells a control token"), "{notices}");

    let long = [b'x'; 99];
    for (name, bytes) in
        [("png", &b"\x89PNG\0"[..]), ("latin", b"\xe9 "), ("blank", b"\n"), ("long", &long)]
    {
        fs::write(sandbox.path(name), bytes).unwrap();
    }
    fs::write(sandbox.path("huge"), [b'x'; 1 << 16]).unwrap();
    fs::File::options().write(true).open(sandbox.path("huge")).unwrap().set_len(1 << 27).unwrap();
    let refusals = [
        ("png", "not a text file"),
        ("huge", "over the limit of 64 MiB"),
        ("latin", "not UTF-8"),
        ("blank", "it has no text"),
        ("long", "too long for a context of 99"),
        ("m", "a folder"),
        ("absent", ""),
    ];
    let input = refusals.map(|(name, _)| format!("/file {name}\n")).concat();
    let (sent, notices) = transcript(&sandbox, &(input + "/file wide\n/undo\nA\n"), &["--ctx=99"]);
    assert!(sent.starts_with("[user]\nA\n\n[assistant]"), "{sent}");
    for (name, cause) in refusals {
        assert!(notices.contains(&format!("error: {name}: {cause}")), "{name}: {notices}");
    }
}

#[test]
fn a_pipe_has_one_message_on_each_line() {
    let sent = transcript(&Sandbox::new(), "\"\"\"\na\\\n", &[]).0;
    assert!(sent.contains("[user]\n\"\"\"\n") && sent.contains("[user]\na\\\n"), "{sent}");
}

#[test]
fn a_reply_that_is_cut_says_what_to_do() {
    let sandbox = Sandbox::new();
    let run = || sandbox.waste(&["run", "m", "A", "-n=2", "--ignore-eos"]);
    run().fails(0, "cut at the limit of 2 tokens; -n sets another");
    run().args(["--thinking", "--session=s"]).fails(0, "finished thinking; -n -1 lifts");
    let (turns, _) = chat(&sandbox, b"/continue\n", &["--session=s", "--ignore-eos"]);
    assert!(turns[0]["prompt_tokens"] == 1 && turns[0]["text"] == "");
}
