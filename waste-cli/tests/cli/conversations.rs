//! `run` and `chat`.

use std::fs;
use std::process::Stdio;

use serde_json::Value;

use crate::support::{CommandExt, Sandbox};

/// The objects that `chat --json` prints for `input`, and its notices.
pub fn chat(sandbox: &Sandbox, input: &[u8], options: &[&str]) -> (Vec<Value>, String) {
    let mut command = sandbox.waste(&["chat", "m", "--json", "-n", "3"]);
    command.args(options);
    let assert = assert_cmd::Command::from_std(command).write_stdin(input).assert().success();
    let output = assert.get_output();
    let lines = str::from_utf8(&output.stdout).unwrap().lines();
    let turns = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    (turns, String::from_utf8(output.stderr.clone()).unwrap())
}

#[test]
fn run_prints_the_reply_and_echoes_only_a_raw_prompt() {
    let sandbox = Sandbox::new();
    for (options, echo) in [(&[][..], ""), (&["--raw"], "Hi")] {
        let run = || {
            let mut command = sandbox.waste(&["run", "-n", "9", "m", "Hi", "-n=5"]);
            command.args(options);
            command
        };
        let reply = run().arg("--json").json();
        assert_eq!(reply["ids"].as_array().unwrap().len(), 5);
        let output = run().exits(0);
        assert_eq!(
            output.stdout,
            format!("{echo}{}\n", reply["text"].as_str().unwrap()).as_bytes()
        );
        let notices = String::from_utf8(output.stderr).unwrap();
        for part in [
            "RAM budget: at most",
            "only as needed",
            "prefill",
            "decode 5 tokens",
            "hit rate",
            "read",
        ] {
            assert!(notices.contains(part), "{notices}");
        }
    }
    let quiet = sandbox.waste(&["run", "m", "Hi", "-n", "2", "-q", "--no-direct-io"]).exits(0);
    assert_eq!((quiet.stdout, quiet.stderr), (vec![], vec![]));
}

#[test]
fn a_seed_repeats_a_reply_and_a_stop_text_cuts_it() {
    let sandbox = Sandbox::new();
    let run = |options: &[&str]| {
        let fixed =
            ["run", "m", "a", "--raw", "-n", "20", "--temp", "1", "--budget", "1G", "--json"];
        sandbox.waste(&fixed).args(options).json()
    };
    let whole = run(&["--seed", "1"]);
    assert_eq!(whole["ids"], run(&["--seed", "1"])["ids"]);
    assert_ne!(run(&[])["ids"], run(&[])["ids"]);

    let text = whole["text"].as_str().unwrap();
    let stop = text.chars().rfind(char::is_ascii_graphic).unwrap().to_string();
    let cut = run(&["--seed", "1", "--stop", &stop]);
    assert_eq!(cut["text"].as_str(), text.split(&stop).next());
    assert_eq!(cut["finish"], "stop_text");
}

#[test]
fn a_full_context_ends_a_reply_with_a_note() {
    Sandbox::new()
        .waste(&["run", "m", "abc", "--raw", "--ctx", "6"])
        .fails(0, "context of 6 is full");
}

#[test]
fn a_model_with_no_chat_format_continues_the_text() {
    let sandbox = Sandbox::new();
    fs::remove_file(sandbox.path("m/chat.json")).unwrap();
    // A format that is lost is an error, until `seal` says that it was removed on purpose.
    sandbox.waste(&["run", "m", "Once", "-n", "2"]).fails(1, "chat.json: missing");
    sandbox.waste(&["seal", "m"]).succeeds();
    let run = || sandbox.waste(&["run", "m", "Once", "-n", "2"]);
    assert!(run().succeeds().starts_with("Once"));
    assert!(String::from_utf8_lossy(&run().output().unwrap().stderr).contains("no chat format"));
}

#[test]
fn learning_writes_a_hotlist_that_spares_the_next_run_its_misses() {
    let sandbox = Sandbox::new();
    let run = || sandbox.waste(&["run", "m", "Hi", "-n", "2", "--json", "--learn"]).json();
    assert!(run()["experts_missed"].as_u64() > Some(0));
    assert!(sandbox.path("m/usage.waste").is_file());
    assert_eq!(run()["experts_missed"], 0);
}

#[test]
fn chat_keeps_its_state_until_a_reset_and_its_system_turn_after() {
    let input = b"A\r\n\n/stats\nA\n/reset\nA\n/exit\nA\n";
    let (turns, notices) = chat(&Sandbox::new(), input, &["--system", "Be brief."]);
    assert_eq!(turns.len(), 3);
    assert_eq!(turns[0]["ids"], turns[2]["ids"]);
    assert_eq!(turns[0]["prompt_tokens"], turns[2]["prompt_tokens"]);
    assert!(turns[1]["prompt_tokens"].as_u64() < turns[0]["prompt_tokens"].as_u64());
    assert!(notices.contains("misses"), "{notices}");
}

#[test]
fn chat_outlives_bad_lines_and_sends_none_to_the_model() {
    let sandbox = Sandbox::new();
    let long = "x".repeat(99);
    let input = [&b"A\n/load f\n/nope\n\xff\n"[..], long.as_bytes(), b"\nB"].concat();
    let (turns, notices) = chat(&sandbox, &input, &["--ctx", "99"]);
    let utf16: Vec<_> = "\u{feff}A\r\nB\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let (clean, _) = chat(&sandbox, &utf16, &["--ctx", "99"]);
    assert_eq!((turns.len(), &turns[1]["ids"]), (2, &clean[1]["ids"]));
    for part in ["f: ", "unknown command `/nope`", "not UTF-8", "context of 99"] {
        assert!(notices.contains(part), "{notices}");
    }
}

#[test]
fn chat_answers_no_line_of_utf16_without_a_byte_order_mark() {
    let sandbox = Sandbox::new();
    // The bytes up to the first line feed are valid ASCII, and none of them is NUL.
    let utf16: Vec<_> = "你好\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    std::fs::write(sandbox.path("input"), utf16).unwrap();
    let input = std::fs::File::open(sandbox.path("input")).unwrap();
    let output = sandbox.waste(&["chat", "m", "--json", "-n", "1"]).stdin(input).exits(1);
    assert_eq!(output.stdout, b"");
    assert!(String::from_utf8_lossy(&output.stderr).contains("UTF-16 with a byte order mark"));
}

#[test]
fn a_closed_pipe_is_a_clean_exit() {
    let sandbox = Sandbox::new();
    for args in [&["run", "m", "Hi", "--budget", "1G", "--no-direct-io"][..], &["plan", "m"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert_eq!(sandbox.waste(args).stdout(writer).stdin(Stdio::null()).exits(0).stderr, b"");
    }
}

#[cfg(unix)]
#[test]
fn ctrl_c_stops_a_reply_and_keeps_the_chat() {
    use std::io::{BufRead, BufReader, Read, Write};

    let sandbox = Sandbox::new();
    let mut chat = sandbox.waste(&["chat", "m", "--raw", "-n", "9999", "--ctx", "20000"]);
    chat.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = chat.spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"Hi\n/stats\n").unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    stdout.read_line(&mut String::new()).unwrap();
    // The prompt, then the first byte of the reply.
    stdout.read_exact(&mut [0; 3]).unwrap();
    let signal = format!("kill -INT {}", child.id());
    std::process::Command::new("sh").args(["-c", &signal]).exits(0);

    let mut rest = Vec::new();
    stdout.read_to_end(&mut rest).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("(stopped)"));
    assert!(String::from_utf8_lossy(&rest).contains("prefill 2 tokens"));
}

#[test]
fn thoughts_go_to_standard_error_and_the_prompt_is_that_of_render() {
    let sandbox = Sandbox::new();
    let run = || sandbox.waste(&["run", "m", "Hi", "-n", "6", "--thinking-effort", "LOW"]);
    let (reply, output) = (run().arg("--json").json(), run().exits(0));
    assert!(reply["text"] == "" && reply["reasoning"] != "" && output.stdout == b"\n");
    assert!(String::from_utf8_lossy(&output.stderr).contains("[thinking]\n"));
    let request = r#"{"messages": [{"role": "user", "content": "Hi"}], "thinking_effort": "low"}"#;
    let prompt = sandbox.waste(&["render", "m", request, "--json"]).json();
    assert_eq!(reply["prompt_tokens"], prompt["ids"].as_array().unwrap().len());
}

#[test]
fn a_session_goes_on_as_if_the_program_had_never_ended() {
    let (sandbox, sampled) = (Sandbox::new(), ["--temp=2", "--seed=1"]);
    let ids = |input: &str, more: &[&str]| {
        let (turns, notices) = chat(&sandbox, input.as_bytes(), &[&sampled, more].concat());
        (Vec::from_iter(turns.iter().map(|turn| turn["ids"].clone())), notices)
    };
    let expected = ids("One\nTwo\n/save my chat\nThree\n", &["--system=Be brief."]).0;
    let run = |text, more: &[&str]| {
        let mut run = sandbox.waste(&["run", "m", text, "-n=3", "--json", "--session=s"]);
        run.args(sampled).args(more).json()["ids"].take()
    };
    assert_eq!(run("One", &["--system=Be brief."]), expected[0]);
    assert_eq!(ids("Two\n", &["--session=s"]).0, expected[1..2]);
    assert_eq!(run("Three", &[]), expected[2]);
    let (turns, notices) = ids("/load my chat\n/load m/chat.json\n/save no/where\nThree\n", &[]);
    assert!(
        turns == expected[2..] && notices.contains("not a session") && notices.contains("no/where")
    );

    sandbox.waste(&["run", "m", "Hi", "--session=no/where"]).fails(1, "no/where");
    let before = fs::read(sandbox.path("m/chat.json")).unwrap();
    sandbox.waste(&["run", "m", "Hi", "--session=m/chat.json"]).fails(1, "not a session");
    assert_eq!(fs::read(sandbox.path("m/chat.json")).unwrap(), before);
}

#[test]
fn saving_destroys_neither_another_file_nor_another_conversation() {
    let sandbox = Sandbox::new();
    sandbox.waste(&["run", "m", "Hi", "-n=2", "--session=s"]).succeeds();
    let read = || ["s", "m/trunk.bin"].map(|name| fs::read(sandbox.path(name)).unwrap());
    let before = read();
    fs::write(sandbox.path("in"), "/save s\nHi\n/save m/trunk.bin\n").unwrap();
    let mut chat = sandbox.waste(&["chat", "m", "-n=2"]);
    let output = chat.stdin(fs::File::open(sandbox.path("in")).unwrap()).exits(0);
    assert_eq!(String::from_utf8_lossy(&output.stderr).matches("not replaced").count(), 2);
    assert!(read() == before);
}

#[test]
fn a_session_file_that_is_taken_or_gone_is_not_passed_over_in_silence() {
    use std::io::{BufRead, BufReader, Write};
    use std::process::Stdio;

    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("d")).unwrap();
    let chat_after = |meanwhile: &dyn Fn()| {
        let mut chat = sandbox.waste(&["chat", "m", "-n=2", "--session=d/s"]);
        chat.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut chat = chat.spawn().unwrap();
        let mut lines = BufReader::new(chat.stdout.take().unwrap());
        lines.read_line(&mut String::new()).unwrap();
        meanwhile();
        chat.stdin.take().unwrap().write_all(b"Hi\n").unwrap();
        chat.wait().unwrap().code()
    };
    let other = || drop(sandbox.waste(&["run", "m", "Ho", "-n=2", "--session=d/s"]).succeeds());
    assert_eq!(chat_after(&other), Some(0));
    assert_eq!(fs::read_dir(sandbox.path("d")).unwrap().count(), 2);
    assert_eq!(chat_after(&|| fs::remove_dir_all(sandbox.path("d")).unwrap()), Some(1));
}

#[test]
fn a_grammar_holds_the_answer() {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.path("g"), "root ::= \"a\" [0-9]{2}\r\n").unwrap();
    let run = |options: &str| {
        let mut command = sandbox.waste(&["run", "m", "hi", "--json", "--top-k", "-1", "-n", "-1"]);
        command.args(options.split(' '));
        command
    };
    for options in ["--grammar-file=g", "--grammar-file=g --raw --ignore-eos --seed -1"] {
        let text = run(options).json()["text"].as_str().unwrap().to_owned();
        assert!(text.len() == 3 && text[1..].parse::<u8>().is_ok(), "{text}");
    }
    let thoughts = |options| run(options).json()["reasoning"].take();
    assert_ne!(thoughts("--thinking -n=6 --grammar=root::=\"\""), "");
    run("--grammar=root::=other").fails(1, "line 1, column 8: there is no rule `other`");
    run("--grammar-file=missing").fails(2, "--grammar-file");
}
