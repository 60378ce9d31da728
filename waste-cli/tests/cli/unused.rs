//! Nothing that is typed or piped is dropped in silence. A random container has one token per byte.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::process::Command;

use serde_json::Value;

use crate::checkpoint;
use crate::conversations::chat;
use crate::support::{CommandExt, Sandbox};

const NOTE: &str = "The meeting moved to Thursday at nine.";
const UNUSED: &str = "standard input is not used";

fn desk_with_note() -> Sandbox {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("note"), format!("{NOTE}\r\n")).unwrap();
    sandbox
}

fn waste(sandbox: &Sandbox, line: &str) -> Command {
    sandbox.waste(&Vec::from_iter(line.split(' ')))
}

fn notices(command: &mut Command) -> String {
    String::from_utf8(command.exits(0).stderr).unwrap()
}

#[test]
fn a_prompt_and_a_file_are_both_used() {
    let sandbox = desk_with_note();
    fs::write(sandbox.path("question"), "Summarise:\n").unwrap();
    let essence = |reply: Value| ["prompt_tokens", "ids", "top"].map(|key| reply[key].clone());
    for command in ["run m --json -n=3", "eval m --json"] {
        let expected =
            essence(waste(&sandbox, command).arg(format!("Summarise:\n\n{NOTE}")).json());
        for (args, stdin) in [
            (["Summarise:", "--file=note"], "question"),
            (["Summarise:", "--file=-"], "note"),
            (["-", "--file=note"], "question"),
        ] {
            let stdin = File::open(sandbox.path(stdin)).unwrap();
            assert_eq!(essence(waste(&sandbox, command).args(args).stdin(stdin).json()), expected);
        }
    }
    waste(&sandbox, "run m Summarise: --file=-").fails(2, "standard input is empty");
}

#[test]
fn chat_adds_a_file_to_its_first_message() {
    let sandbox = desk_with_note();
    let tokens = |text: &str| {
        waste(&sandbox, "run m --json -n=1").arg(text).json()["prompt_tokens"].as_u64().unwrap()
    };
    let (turns, _) = chat(&sandbox, b"/stats\nWhen?\nWhy?\n", &["--file=note"]);
    assert_eq!(turns.len(), 2);
    assert_eq!(turns[0]["prompt_tokens"], tokens(&format!("When?\n\n{NOTE}")));
    assert!(turns[1]["prompt_tokens"].as_u64() < Some(tokens(NOTE)));

    // With no message to go with it, the text is the message.
    for (input, file) in [("", "--file=note"), (NOTE, "--file=-")] {
        let (turns, _) = chat(&sandbox, input.as_bytes(), &[file]);
        assert!(turns.len() == 1 && turns[0]["prompt_tokens"] == tokens(NOTE), "{turns:?}");
    }
    let (turns, notices) = chat(&sandbox, b"/exit\n", &["--file=note"]);
    assert!(turns.is_empty() && notices.contains("--file was not sent"), "{notices}");

    let (turns, notices) = chat(&sandbox, b"A\nB\n", &["--file=note", "--raw", "--ctx=20"]);
    assert!(turns.len() == 1 && notices.contains("--file is dropped"), "{notices}");
    waste(&sandbox, "chat m --file=absent").fails(2, "absent");
}

#[test]
fn unused_standard_input_is_reported_and_left_unread() {
    let sandbox = desk_with_note();
    for line in [
        "run m Summarise: -n=1 --json",
        "run m --file=note -n=1",
        "eval m --ids=1,2",
        "tokenize m text",
        "detokenize m 1,2",
        "perplexity m --file=note --ctx=8 --chunks=1",
    ] {
        // The pipe stays open, as that of a script does.
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        let run = || notices(waste(&sandbox, line).stdin(reader.try_clone().unwrap()));
        assert!(!run().contains(UNUSED), "{line}");
        writer.write_all(NOTE.as_bytes()).unwrap();
        assert_eq!(run().matches(UNUSED).count(), 1, "{line}");
        reader.read_exact(&mut [0; NOTE.len()]).unwrap();
    }

    let mut file = File::open(sandbox.path("note")).unwrap();
    assert!(
        notices(waste(&sandbox, "tokenize m a").stdin(file.try_clone().unwrap())).contains(UNUSED)
    );
    assert_eq!(file.stream_position().unwrap(), 0);
    let device = cfg!(unix).then_some("tokenize m --file=/dev/stdin");
    for line in ["tokenize m", "tokenize m -", "tokenize m --file=-"].into_iter().chain(device) {
        assert_eq!(
            notices(waste(&sandbox, line).stdin(File::open(sandbox.path("note")).unwrap())),
            ""
        );
    }
}

#[test]
fn an_option_that_a_command_passes_over_gets_a_warning() {
    let sandbox = desk_with_note();
    checkpoint::write(&sandbox.path("src"));
    for (command, unused) in [
        ("run m a -n=1 --no-thinking --seed=1", "--max-patches=4"),
        ("eval m a --top-k=2", "--system=x --temp=0 --session=s --learn --max-tokens=2"),
        ("bench m -n=1 --top-k=2", "--file=note --stop=x --raw --image=x --no-drafts"),
        ("perplexity m --file=note --ctx=8 --chunks=1", "--system=x --top-k=2"),
        ("tokenize m a", "--budget=1G --threads=1 --system=x --verify"),
        ("detokenize m 1", "--ctx=9"),
        ("plan m --ctx=9 --no-drafts --mirror=x", "--no-verify --learn --file=note --yes"),
        ("info m --budget=1G -q", "--usage=x --thinking"),
        (
            "serve m --plan --json -n=9 --temp=1 --system=x",
            "--stop=x --state-limit=1G --allow-local-images --learn",
        ),
        ("convert src out --lossless", "--effort=fast"),
    ] {
        assert!(!notices(&mut waste(&sandbox, command)).contains("no effect"), "{command}");
        let notices = notices(waste(&sandbox, command).args(unused.split(' ')));
        assert_eq!(notices.matches("no effect").count(), unused.split(' ').count(), "{notices}");
        for option in unused.split(' ').filter_map(|option| option.split('=').next()) {
            assert!(notices.contains(&format!("warning: {option} has no effect")), "{notices}");
        }
    }
    waste(&sandbox, "tokenize m a --file=note")
        .fails(0, "argument has no effect together with --file");
}
