//! A `chat` whose context is full.

use std::fs;

use crate::conversations::chat;
use crate::support::{CommandExt, Sandbox};

/// Every reply is the same, whatever goes before it.
const FIXED: [&str; 2] = ["--system=Be brief.", "--grammar=root::=\"yes\""];

fn lines(numbers: std::ops::Range<usize>) -> String {
    numbers.map(|number| format!("Tide {number}?\n")).collect()
}

fn transcript(numbers: std::ops::Range<usize>) -> String {
    let turns = numbers.map(|number| format!("[user]\nTide {number}?\n\n[assistant]\nyes\n\n"));
    format!("[system]\nBe brief.\n\n{}", turns.collect::<String>())
}

/// The notices of a chat with these lines and options.
fn notices(sandbox: &Sandbox, input: &str, options: &[&str]) -> String {
    chat(sandbox, input.as_bytes(), &[&FIXED, options].concat()).1
}

#[test]
fn a_full_chat_goes_on_as_a_new_one_with_the_turns_that_it_keeps() {
    let sandbox = Sandbox::new();
    let said = notices(&sandbox, &lines(0..5), &["--ctx=140", "--session=full", "-q"]);
    assert_eq!(said.matches("context of 140 is full: dropping the oldest 2 turns").count(), 1);
    assert!(!notices(&sandbox, &lines(2..5), &["--session=new"]).contains("dropping"));
    let [full, new] = ["--session=full", "--session=new"].map(|session| {
        let options = [session, "--temp=2", "--seed=1"];
        let (mut turns, said) = chat(&sandbox, b"And?\n/stats\n", &options);
        (turns[0]["ids"].take(), said.rsplit("misses; ").next().unwrap().to_owned())
    });
    assert_eq!(full, new);
}

#[test]
fn a_saved_chat_keeps_its_text_also_in_a_shorter_context() {
    let sandbox = Sandbox::new();
    notices(&sandbox, &lines(0..6), &["--ctx=140", "--session=s"]);
    let before = fs::read(sandbox.path("s")).unwrap();
    for (context, refusal) in
        [("--ctx=140", "`waste chat` would drop"), ("--ctx=90", "context of 90")]
    {
        sandbox.waste(&["run", "m", "Tide?", "--session=s", context]).fails(1, refusal);
    }
    assert_eq!(fs::read(sandbox.path("s")).unwrap(), before);

    let input = lines(6..7) + "/transcript my notes\n/transcript s\n";
    let said = notices(&sandbox, &input, &["--ctx=90", "--session=s"]);
    assert!(said.contains("context of 90 is full") && said.contains("s: exists"), "{said}");
    assert_eq!(fs::read_to_string(sandbox.path("my notes")).unwrap(), transcript(0..7));
    assert!(notices(&sandbox, "/load s\n/transcript\n", &[]).contains(transcript(0..7).trim_end()));
}

#[test]
fn a_message_that_cannot_fit_alone_drops_nothing() {
    let sandbox = Sandbox::new();
    let input = format!("{}{}\n/transcript\n", lines(0..2), "x".repeat(110));
    let said = notices(&sandbox, &input, &["--ctx=140"]);
    assert!(
        said.contains("that message and the system turn need at least 147 positions"),
        "{said}"
    );
    assert!(said.contains("; --ctx sets the context, and 1171 would hold it"), "{said}");
    assert!(!said.contains("dropping") && said.contains(transcript(0..2).trim_end()), "{said}");
}

#[test]
fn a_reply_is_not_cut_short_while_there_are_turns_to_drop() {
    let options = ["--raw", "--ignore-eos", "--ctx=64", "-n=25"];
    let (turns, said) = chat(&Sandbox::new(), b"First of all\nSecond\n", &options);
    assert!(turns[1]["finish"] == "max_tokens" && turns[1]["ids"].as_array().unwrap().len() == 25);
    assert!(said.contains("\n\nthe context of 64 is full: dropping the oldest turn, 37"), "{said}");
}
