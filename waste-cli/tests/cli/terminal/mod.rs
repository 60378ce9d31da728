//! `chat` and `run` in a terminal.

mod pty;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use self::pty::Pty;
use crate::support::{CommandExt, Sandbox};

const UP: &str = "\x1b[A";
const ALT_ENTER: &str = "\x1b\r";
const CTRL_C: &str = "\x03";
/// These make a reply random bytes, the same each time.
const NOISE: [&str; 3] = ["--temp=999", "--seed=1", "--ignore-eos"];
const HISTORY: &str = "store/chat-history.jsonl";

/// A sandbox with the smallest model, which is `g`.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.waste(&["synth", "tiny-granite", "g"]).succeeds();
    sandbox
}

fn chat(sandbox: &Sandbox, options: &[&str]) -> Command {
    let mut command = sandbox.waste(&["chat", "g", "-n=1"]);
    command.args(NOISE).args(options).env("HOME", sandbox.path("home"));
    command
}

/// Leaves the chat, and returns the messages that its conversation holds.
fn messages(mut pty: Pty, sandbox: &Sandbox) -> Vec<String> {
    pty.enter(" /transcript text");
    pty.leave();
    let text = fs::read_to_string(sandbox.path("text")).unwrap();
    fs::remove_file(sandbox.path("text")).unwrap();
    let message = |turn: &str| turn.split("\n\n[").next().unwrap().trim_end_matches('\n').into();
    text.split("[user]\n").skip(1).map(message).collect()
}

fn paste(text: &str) -> String {
    format!("\x1b[200~{text}\x1b[201~")
}

#[test]
fn the_history_is_private_and_has_what_every_chat_has_typed() {
    let sandbox = sandbox();
    let [mut one, mut other] = [(); 2].map(|()| Pty::chat(&chat(&sandbox, &[])));
    one.enter(&format!("a{ALT_ENTER}b"));
    other.enter("\"\"\"/c");
    other.enter("d\"\"\"");
    one.enter("e");
    one.enter(" secret");
    [one, other].into_iter().for_each(Pty::leave);
    let saved = fs::read(sandbox.path(HISTORY)).unwrap();
    assert_eq!(fs::metadata(sandbox.path(HISTORY)).unwrap().permissions().mode() & 0o777, 0o600);

    for unrecorded in
        [&mut chat(&sandbox, &["--no-history"]), chat(&sandbox, &[]).env("WASTE_NO_HISTORY", "1")]
    {
        let mut pty = Pty::chat(unrecorded);
        pty.enter(&format!("{UP}f"));
        assert_eq!(messages(pty, &sandbox), ["f"]);
    }
    assert_cmd::Command::from_std(chat(&sandbox, &[])).write_stdin("piped\n").assert().success();
    assert_eq!(fs::read(sandbox.path(HISTORY)).unwrap(), saved);

    // Ctrl-P goes back by whole entries, and each that is sent is the newest.
    let mut pty = Pty::chat(&chat(&sandbox, &[]));
    for keys in [UP, "\x10\x10", "\x10\x10\x10\x10"] {
        pty.enter(keys);
    }
    assert_eq!(messages(pty, &sandbox), ["e", "/c\nd", "a\nb"]);
}

#[test]
fn a_terminal_gets_the_model_s_name_and_a_short_line_and_a_pipe_gets_all_statistics() {
    let sandbox = sandbox();
    let mut pty = Pty::start(chat(&sandbox, &[]).env("NO_COLOR", "1"));
    assert!(pty.until(", context ").ends_with("another\ng"));
    pty.answer("");
    let reply = pty.enter("A");
    assert!(reply.contains("\n1 token\n") && !reply.contains("hit rate"), "{reply:?}");
    pty.expect("/stats", "hit rate");
    pty.leave();

    let mut piped = assert_cmd::Command::from_std(chat(&sandbox, &[]));
    let output = piped.write_stdin("A\n/stats\n").output().unwrap();
    let [text, notices] = [&output.stdout, &output.stderr].map(|out| String::from_utf8_lossy(out));
    assert!(text.starts_with("GraniteMoe") && !text.contains("last reply"), "{text}");
    assert!(notices.contains("hit rate"), "{notices}");
}

#[test]
fn a_message_may_have_several_lines() {
    let sandbox = sandbox();
    let mut pty = Pty::chat(&chat(&sandbox, &[]));
    for keys in ["\"\"\"", "/exit\\", "", " a", "\"\"\"", "b\\", "c", "/system \"\"\"S"] {
        pty.enter(keys);
    }
    pty.expect("T\"\"\"", "system: S\nT\n");
    let pasted = ["// d \\\r\n\te", "\"\"\"f\"\"\"\rg"];
    for text in pasted {
        pty.enter(&paste(text));
    }
    pty.enter("\"\"\"abandoned");
    assert!(pty.answer(CTRL_C).contains("not sent"));
    assert!(pty.answer(&format!("half{CTRL_C}")).contains("Ctrl-D"));
    assert_eq!(
        messages(pty, &sandbox),
        ["/exit\\\n\n a", "b\nc", "// d \\\n\te", "\"\"\"f\"\"\"\ng"]
    );
}

#[test]
fn each_command_works_and_tab_completes_it() {
    let sandbox = sandbox();
    fs::create_dir_all(sandbox.path("home/my notes")).unwrap();
    fs::write(sandbox.path("home/my notes/it's.txt"), "N\r\n").unwrap();
    let mut pty = Pty::chat(&chat(&sandbox, &[]));
    for (keys, expected) in [
        ("/he\t", "/undo "),
        ("/retry", "no reply yet"),
        ("/sytem S", "did you mean /system?"),
        ("/sy\tS", "system: S"),
        ("/set", "max-tokens         1\n"),
        ("/set max\t2", "max-tokens 2\n"),
        ("/think", "thinking is off"),
        ("/fi\t~/m\t\t", "go with the next message"),
        ("A", "cut at the limit of 2 tokens; /continue"),
        ("/continue", "\x1b[2m2 tokens, "),
        ("/stats", "last reply: prefill 1 tokens"),
        ("/retry", " tokens/s\x1b[22m\n"),
        ("/stats", "last reply: prefill 0 tokens"),
        ("/save \"~/my\tsaved\"", "my notes/saved"),
        ("/think on", "thinking is on"),
        ("/set n 9", "max-tokens 9"),
        ("B", "[thinking]\n\x1b[2m"),
        ("/undo", "took back \"B\""),
        ("/image ~/m\ti\t", "error: the model takes no images"),
        ("/reset", "forgotten"),
        ("/stats", " 0 of "),
        ("/load ~/my\ts\t", "going on after"),
    ] {
        pty.expect(keys, expected);
    }
    assert_eq!(messages(pty, &sandbox), ["A\n\nN"]);
}

#[test]
fn ctrl_c_stops_a_reply_or_a_prompt_and_the_commands_know_which() {
    let sandbox = sandbox();
    fs::write(sandbox.path("long"), "x".repeat(30_000)).unwrap();
    let mut pty = Pty::chat(&chat(&sandbox, &["--thinking", "-n=-1", "--ctx=40000", "--chunk=32"]));
    pty.press("A\r");
    pty.until("[thinking]");
    assert!(pty.answer(CTRL_C).contains("/continue goes on"));
    pty.enter("/set n 1");
    pty.enter("/continue");
    pty.expect("/stats", "last reply: prefill 1 tokens");
    pty.enter("/file long");
    for keys in ["B\r", "/retry\r"] {
        pty.press(keys);
        pty.until("prefill [");
        assert!(pty.answer(CTRL_C).contains("that message is dropped"));
    }
    pty.expect("/undo", "\"B\", which had no reply");
    pty.enter("/retry");
    pty.expect("/stats", "last reply: prefill 0 tokens");
    assert_eq!(messages(pty, &sandbox), ["A"]);
}

#[test]
fn only_a_terminal_that_takes_styles_gets_markdown_and_none_gets_control_characters() {
    let sandbox = sandbox();
    let run = || {
        let mut command = sandbox.waste(&["run", "g", "A", "-n=300"]);
        command.args(NOISE);
        command
    };
    let piped = run().succeeds();
    assert!(piped.contains('\x1b') && piped.contains('`'), "{piped:?}");
    let shown = |command: &mut Command| {
        let output = Pty::start(command).finish();
        // The progress bar ends by erasing its line, and the statistics follow the reply.
        let start = output.rfind("\x1b[2K").map_or(0, |at| at + 4);
        output[start..output.rfind("prefill ").unwrap()].to_owned()
    };
    let is_safe = |text: &str| !text.contains(|c: char| c.is_control() && !"\n\t".contains(c));
    let printable = |text: &str| String::from_iter(text.chars().filter(char::is_ascii_graphic));
    for (name, value) in [("NO_COLOR", "1"), ("TERM", "dumb")] {
        let plain = shown(run().env(name, value));
        assert!(is_safe(&plain) && plain.contains('␛'), "{plain:?}");
        assert!(printable(&plain).ends_with(&printable(&piped)), "{plain:?}");
    }
    let styled = shown(run().env("NO_COLOR", ""));
    let is_style = |part: &str| {
        let rest = part.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
        rest.starts_with('m') && is_safe(rest)
    };
    let parts: Vec<_> = styled.split("\x1b[").collect();
    assert!(is_safe(parts[0]) && parts[1..].iter().all(|part| is_style(part)), "{styled:?}");
    assert!(parts.len() > 1, "{styled:?}");

    let mut thinks = run();
    thinks.args(["-n=9", "--thinking"]);
    assert!(shown(&mut thinks).contains("\x1b[2m"));
    assert!(is_safe(&shown(thinks.env("NO_COLOR", "1"))));
}
