//! Session files with several writers, and the temporary files that killed processes leave.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::UNIX_EPOCH;

use crate::checkpoint;
use crate::support::{CommandExt, Sandbox};

fn files(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Whether a session file has `text` among its tokens. A random container has one token per byte.
fn holds(path: &Path, text: &str) -> bool {
    let ids: Vec<u8> = text.bytes().flat_map(|byte| u32::from(byte).to_le_bytes()).collect();
    fs::read(path).unwrap().windows(ids.len()).any(|window| window == ids)
}

/// Writes a file that has not changed for a long time.
fn plant(path: &Path, bytes: &[u8]) {
    fs::write(path, bytes).unwrap();
    File::options().write(true).open(path).unwrap().set_modified(UNIX_EPOCH).unwrap();
}

/// A chat that has loaded the session `s`, and waits for input.
fn waiting_chat(sandbox: &Sandbox) -> Child {
    let mut chat = sandbox.waste(&["chat", "m", "-n=1", "--session=s"]);
    chat.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut chat = chat.spawn().unwrap();
    BufReader::new(chat.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    chat
}

/// Gives a chat its input, and returns its notices.
fn finish(mut chat: Child, input: &str) -> String {
    chat.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = chat.wait_with_output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_hundred_rounds_of_two_writers_lose_no_turn() {
    let sandbox = Sandbox::new();
    let run = |text: &str, file: &str| {
        let mut run = sandbox.waste(&["run", "m", text, "--raw", "-n=1", "-q", "--session", file]);
        run.args(["--ctx=64"]).stderr(Stdio::piped()).spawn().unwrap()
    };
    assert!(run("one", "start").wait().unwrap().success());
    for round in 0..100 {
        let (dir, file) = (sandbox.path(&format!("d{round}")), format!("d{round}/s"));
        fs::create_dir(&dir).unwrap();
        // In the other rounds, both writers find that there is no file yet.
        if round % 4 > 0 {
            fs::copy(sandbox.path("start"), sandbox.path(&file)).unwrap();
        }
        for (text, child) in ["abc", "xyz"].map(|text| (text, run(text, &file))) {
            let aside = format!("{file}.{}", child.id());
            let output = child.wait_with_output().unwrap();
            let notices = String::from_utf8(output.stderr).unwrap();
            assert!(output.status.success(), "round {round}: {notices}");
            let place = if notices.contains(&aside) { &aside } else { &file };
            assert!(holds(&sandbox.path(place), text), "round {round} lost {text}");
        }
        assert!(files(&dir).len() <= 2, "round {round} left {:?}", files(&dir));
    }
}

#[test]
fn a_turn_that_moves_aside_replaces_no_earlier_one() {
    let sandbox = Sandbox::new();
    let chat = waiting_chat(&sandbox);
    // Process ids come round again, and in a container they are often the same.
    let aside = format!("s.{}", chat.id());
    sandbox.waste(&["run", "m", "earlier", "-n=1", "--session", &aside]).succeeds();
    sandbox.waste(&["run", "m", "other", "-n=1", "--session=s"]).succeeds();
    let ours = format!("{aside}-2");
    assert!(finish(chat, "ours\n").contains(&format!("saving to {ours}")));
    for (file, text) in [("s", "other"), (&aside, "earlier"), (&ours, "ours")] {
        assert!(holds(&sandbox.path(file), text), "{file}");
    }
}

#[test]
fn the_save_command_keeps_another_writers_turn_in_the_session_file() {
    let sandbox = Sandbox::new();
    sandbox.waste(&["run", "m", "first", "-n=1", "--session=s"]).succeeds();
    let chat = waiting_chat(&sandbox);
    let aside = format!("s.{}", chat.id());
    sandbox.waste(&["run", "m", "other", "-n=1", "--session=s"]).succeeds();
    assert!(finish(chat, "/save ./s\n").contains(&format!("saved to {aside}")));
    assert!(holds(&sandbox.path("s"), "other") && holds(&sandbox.path(&aside), "first"));
}

#[test]
fn what_an_earlier_release_left_is_removed_and_the_users_files_stay() {
    let sandbox = Sandbox::new();
    let left = ["s.4321-0.tmp", "other.77.77-12.tmp", "m/usage.waste.9f3c0a1b2d4e5f60.tmp"];
    let users = ["s.tmp", "s.2024-01.tmp", "report.2024-11.tmp", "m/usage.waste.2024.tmp"];
    left.iter().for_each(|name| plant(&sandbox.path(name), b"WASTESES"));
    users.iter().for_each(|name| plant(&sandbox.path(name), b"my own notes"));
    // That release takes no lock, so a file that has just been written may be a live writer's.
    fs::write(sandbox.path("s.4322-0.tmp"), "WASTESES").unwrap();

    sandbox.waste(&["run", "m", "Hi", "-n=1", "--session=s", "--learn"]).succeeds();
    left.iter().for_each(|name| assert!(!sandbox.path(name).exists(), "{name}"));
    for name in users.iter().chain(&["s.4322-0.tmp"]) {
        assert!(sandbox.path(name).exists(), "{name}");
    }
}

#[test]
fn dumping_logits_leaves_a_file_of_a_like_name_alone() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("logits.tmp"), "mine").unwrap();
    sandbox.waste(&["eval", "m", "Hi", "--dump-logits", "logits"]).succeeds();
    assert_eq!(fs::read(sandbox.path("logits.tmp")).unwrap(), b"mine");
}

#[test]
fn a_conversion_removes_leftovers_that_it_does_not_write_again() {
    let sandbox = Sandbox::new();
    checkpoint::write(&sandbox.path("src"));
    let convert = ["convert", "src", "out", "--lossless", "--layers", "0", "--skip-trunk"];
    sandbox.waste(&convert).exits(3);
    let left = ["experts-L1.bin.tmp", "manifest.json.tmp", "tokenizer.json.tmp"];
    let path = |name| sandbox.path("out").join(name);
    left.into_iter().chain(["notes.tmp"]).for_each(|name| fs::write(path(name), "half").unwrap());
    sandbox.waste(&convert).exits(3);
    assert!(!left.into_iter().any(|name| path(name).exists()) && path("notes.tmp").exists());
}

#[test]
#[cfg(target_os = "linux")]
fn a_failed_write_leaves_nothing_and_the_next_run_removes_what_a_killed_one_left() {
    let sandbox = Sandbox::new();
    let leftovers = || {
        let all = [files(&sandbox.path("")), files(&sandbox.path("m"))].concat();
        all.iter().filter(|path| path.extension().is_some_and(|end| end == "tmp")).count()
    };
    for (limited, left, next) in [
        ("run m Hi -n=1 --session=a", "a", "run m Hi -n=1 --session=b"),
        ("run m Hi -n=1 --learn", "m/hot", "run m Hi -n=1 --learn"),
        ("eval m Hi --dump-logits=c", "c", "eval m Hi --dump-logits=d"),
    ] {
        let line = format!("ulimit -f 0; exec \"$0\" {limited} --threads=1");
        let mut shell = std::process::Command::new("/bin/sh");
        shell.env_clear().current_dir(sandbox.path(""));
        shell.args(["-c", &line, env!("CARGO_BIN_EXE_waste")]).fails(1, "too large");
        assert_eq!(leftovers(), 0, "{limited}");
        // A killed writer leaves such a file, with no lock on it.
        fs::write(sandbox.path(&format!("{left}.waste-0123456789ab.tmp")), "half").unwrap();
        assert_eq!(leftovers(), 1);
        sandbox.waste(&Vec::from_iter(next.split(' '))).succeeds();
        assert_eq!(leftovers(), 0, "{next}");
    }
}
