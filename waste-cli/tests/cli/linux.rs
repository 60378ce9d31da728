//! Behaviour that can only be tested with Linux's process statistics, its limits or a terminal.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::support::{CommandExt, Sandbox};

const WASTE: &str = env!("CARGO_BIN_EXE_waste");

/// Runs the binary with a limit on its heap and other private memory.
fn limited(sandbox: &Sandbox, megabytes: usize, args: &str) -> Command {
    let line = format!("ulimit -d {}; exec \"$0\" {args} --threads 1", megabytes << 10);
    let mut command = Command::new("/bin/sh");
    command.env_clear().env("WASTE_IO_THREADS", "0");
    command.current_dir(sandbox.path("")).args(["-c", &line, WASTE]);
    command
}

#[test]
fn a_large_text_is_read_no_further_than_it_is_needed() {
    let sandbox = Sandbox::new();
    let sentence = "The tide comes in twice a day. ";
    fs::write(sandbox.path("small"), sentence.repeat(10)).unwrap();
    fs::write(sandbox.path("big"), sentence.repeat(1_600_000) + "\n/help\n").unwrap();
    for command in ["run", "run --raw", "eval"] {
        limited(&sandbox, 40, &format!("{command} m --file big --ctx 4096"))
            .fails(1, "big: far too long");
    }
    limited(&sandbox, 40, "run m --file big --budget 60M").fails(1, "at most 1048576 positions");
    let chat = limited(&sandbox, 40, "chat m --budget 60M")
        .stdin(File::open(sandbox.path("big")).unwrap())
        .succeeds();
    assert!(chat.contains("/reset"));
    let [small, big] = ["small", "big"].map(|file| {
        limited(&sandbox, 40, &format!("perplexity m --file {file} --ctx 32 --chunks 2 --json"))
            .json()
    });
    assert_eq!(small, big);
    limited(&sandbox, 40, "perplexity m --file big --budget 40M").fails(1, "--chunks");
}

#[test]
fn memory_that_the_system_refuses_is_an_error() {
    let sandbox = Sandbox::new();
    for command in ["run m a", "eval m a", "bench m", "eval m a --chunk 1000000"] {
        let args = format!("{command} --ctx 1000000 --budget 100G");
        limited(&sandbox, 100, &args).fails(1, "refuses the memory");
    }
}

#[test]
fn a_low_soft_limit_on_open_files_is_raised_as_far_as_the_hard_one() {
    let sandbox = Sandbox::new();
    let line = "ulimit -Sn 5; ulimit -Hn 200; exec \"$0\" run m Hi -n 2 --threads 1";
    let mut command = Command::new("/bin/sh");
    command.env_clear().current_dir(sandbox.path("")).args(["-c", line, WASTE]).succeeds();
}

#[test]
fn the_bytes_read_are_those_that_the_kernel_counts() {
    let sandbox = Sandbox::new();
    // This model's output head is tied to its embedding, so a pass reads nothing but experts.
    sandbox.waste(&["synth", "tiny-granite", "g"]).succeeds();
    let mut chat = sandbox.waste(&["chat", "g", "--json", "--raw", "-q", "-n", "4"]);
    chat.env("WASTE_LOOKAHEAD", "0").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut chat = chat.stderr(Stdio::piped()).spawn().unwrap();
    let path = format!("/proc/{}/io", chat.id());
    let counted = || {
        let accounts = fs::read_to_string(&path).unwrap();
        let bytes = accounts.lines().find_map(|line| line.strip_prefix("rchar: "));
        bytes.unwrap().parse::<u64>().unwrap()
    };
    let mut notices = BufReader::new(chat.stderr.take().unwrap()).lines();
    notices.find(|line| line.as_ref().unwrap().contains("/help")).unwrap().unwrap();
    let before = counted();
    chat.stdin.as_mut().unwrap().write_all(b"hello\n").unwrap();
    let reply = BufReader::new(chat.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let reported = serde_json::from_str::<Value>(&reply).unwrap()["bytes_read"].as_u64().unwrap();
    let counted = counted() - before;
    assert!(reported > 0 && counted.abs_diff(reported) < 1024, "{reported} of {counted}");
    assert!(chat.wait().unwrap().success());
}

#[test]
fn lines_typed_ahead_on_a_terminal_all_count() {
    let sandbox = Sandbox::new();
    let mut script = Command::new("script");
    script.env_clear().envs([("TERM", "xterm"), ("WASTE", WASTE)]).current_dir(sandbox.path(""));
    // The limit turns lost lines into a failure instead of a wait without end.
    script.args(["-qec", "timeout --foreground 60 \"$WASTE\" chat m -n 1", "/dev/null"]);
    let mut script = script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut screen, mut shown) = (BufReader::new(script.stdout.take().unwrap()), Vec::new());
    screen.read_until(b'>', &mut shown).unwrap();
    script.stdin.as_mut().unwrap().write_all(b"one\rtwo\r /foo\r/stats\r/exit\r").unwrap();
    screen.read_to_end(&mut shown).unwrap();
    let shown = String::from_utf8_lossy(&shown);
    assert!(shown.contains("decode 2 tokens") && shown.contains("unknown command"), "{shown}");
    assert!(script.wait().unwrap().success());
}

#[test]
fn a_save_past_the_limit_on_files_leaves_the_old_file_whole() {
    let (sandbox, run) = (Sandbox::new(), ["run", "m", "Hi", "-n=2", "-q", "--session=s"]);
    sandbox.waste(&run).succeeds();
    let old = std::fs::read(sandbox.path("s")).unwrap();
    // The save is in place at first, and goes to a copy once the file has a second name.
    for has_link in [false, true] {
        if has_link {
            std::fs::hard_link(sandbox.path("s"), sandbox.path("backup")).unwrap();
        }
        let mut limited = std::process::Command::new("sh");
        limited.current_dir(sandbox.path("")).args(["-c", r#"ulimit -f 20; exec "$0" "$@""#]);
        limited.arg(env!("CARGO_BIN_EXE_waste")).args(run).fails(1, "too large");
        assert!(std::fs::read(sandbox.path("s")).unwrap() == old);
    }
    sandbox.waste(&run).succeeds();
}

#[test]
fn bash_completes_an_option() {
    let script = Sandbox::new().waste(&["completions", "bash"]).succeeds();
    let ask = "COMP_WORDS=(waste serve --state-d); COMP_CWORD=2; _waste waste --state-d serve; echo $COMPREPLY";
    let mut bash = assert_cmd::Command::new("bash");
    bash.write_stdin(format!("{script}\n{ask}\n")).assert().stdout("--state-dir\n");
}
