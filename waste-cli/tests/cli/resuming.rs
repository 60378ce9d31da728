//! Long prefills that are killed or stopped.
//!
//! A run writes its routes to a pipe that is full. It blocks as soon as its own buffer is, after about a
//! hundred tokens, so it cannot finish before the signal however the processes are scheduled.

use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{fs, thread};

use crate::support::{CommandExt, Sandbox};

const BATCH: usize = 20;
const TOKENS: usize = 600;
/// No pipe holds more.
const PIPE_BYTES: usize = 1 << 20;

struct Case(Sandbox);

impl Case {
    fn new(shape: &str) -> Self {
        let sandbox = Sandbox::new();
        sandbox.waste(&["synth", shape, "model"]).succeeds();
        let text: String =
            (0..TOKENS).map(|at| char::from(b'a' + (at * at / 7 % 26) as u8)).collect();
        fs::write(sandbox.path("prompt"), text).unwrap();
        Self(sandbox)
    }

    fn run(&self, more: &[&str]) -> Command {
        let mut run = self.0.waste(&["run", "model", "--file=prompt", "--raw", "-n=8", "--json"]);
        run.args(["--precision=exact", "--temp=1", "--seed=1", &format!("--chunk={BATCH}")])
            .args(more);
        run
    }

    /// How many saves the session file has had since its first.
    fn saves(&self) -> u8 {
        fs::read(self.0.path("s")).map_or(0, |file| file[4096])
    }

    /// Sends `signal` to a run once it has saved a batch, and returns how it ends and its notices.
    fn interrupt(&self, signal: &str) -> (ExitStatus, String) {
        self.interrupt_with(signal, &[])
    }

    fn interrupt_with(&self, signal: &str, more: &[&str]) -> (ExitStatus, String) {
        let ((mut reader, mut writer), saves) = (io::pipe().unwrap(), self.saves());
        let mut run = self.run(&["--session=s"]);
        run.args(more).env("WASTE_DUMP_ROUTE", "/dev/stdout").stderr(Stdio::piped());
        run.stdout(writer.try_clone().unwrap());
        thread::spawn(move || writer.write_all(&vec![0; PIPE_BYTES]));
        let mut child = run.spawn().unwrap();
        drop(run);
        while self.saves() == saves && child.try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_millis(2));
        }
        Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]).exits(0);
        io::copy(&mut reader, &mut io::sink()).unwrap();
        let output = child.wait_with_output().unwrap();
        (output.status, String::from_utf8(output.stderr).unwrap())
    }
}

/// The tokens that a run says it has resumed.
fn resumed(notices: &str) -> usize {
    let rest = notices.split_once("resuming the prompt: ").map_or("0", |(_, rest)| rest);
    rest.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_prefill_that_is_killed_five_times_gives_the_same_reply() {
    for shape in ["tiny", "tiny-granite"] {
        let case = Case::new(shape);
        for _ in 0..5 {
            let saved = usize::from(case.saves()) * BATCH;
            let (status, notices) = case.interrupt("KILL");
            assert!(status.signal() == Some(9) && resumed(&notices) >= saved, "{shape}: {notices}");
        }
        let output = case.run(&["--session=s"]).exits(0);
        let done = resumed(&String::from_utf8_lossy(&output.stderr));
        let reply: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(done >= 5 * BATCH && reply["prompt_tokens"] == TOKENS - done, "{shape}: {reply}");
        assert_eq!(reply["ids"], case.run(&[]).json()["ids"], "{shape}");
    }
}

#[test]
fn a_signal_stops_a_prefill_with_its_work_saved() {
    let case = Case::new("tiny-granite");
    for (round, signal) in ["INT", "TERM"].into_iter().enumerate() {
        let (status, notices) = case.interrupt(signal);
        assert!(status.code() == Some(130) && notices.contains("goes on"), "{notices}");
        assert!(resumed(&notices) >= round * BATCH, "{notices}");
    }
}

#[test]
fn work_that_is_not_used_is_named_with_the_cause() {
    let case = Case::new("tiny-granite");
    case.interrupt("KILL");
    let saved = fs::read(case.0.path("s")).unwrap();
    let long = "abab and then a quite different text";
    for (more, cause) in [
        (&[long, "--precision=exact", "--kv-bits=8"][..], "with --kv-bits 32"),
        (&[long], "with --precision exact"),
        (&["aaa and then a quite different text", "--precision=exact"], "for another prompt"),
        (&["Hi", "--precision=exact"], "for another prompt"),
    ] {
        fs::write(case.0.path("s"), &saved).unwrap();
        let mut run = case.0.waste(&["run", "model", "--raw", "-n=1", "--session=s"]);
        let notices = String::from_utf8(run.args(more).exits(0).stderr).unwrap();
        let warning =
            format!("tokens of unfinished work are not used, since they were computed {cause}");
        assert!(notices.contains(&warning), "{notices}");
        assert!(!notices.contains("resuming") && !notices.contains("going on"), "{notices}");
    }
}

#[test]
fn work_with_a_preference_for_cached_experts_goes_on_only_with_the_same() {
    let case = Case::new("tiny-granite");
    case.interrupt_with("KILL", &["--prefer-cached=0.5"]);
    let saved = fs::read(case.0.path("s")).unwrap();
    for (bonus, goes_on) in [("0", false), ("0.5", true)] {
        fs::write(case.0.path("s"), &saved).unwrap();
        let mut run = case.run(&["--session=s", "--prefer-cached", bonus]);
        let notices = String::from_utf8(run.exits(0).stderr).unwrap();
        assert_eq!(notices.contains("resuming"), goes_on, "{notices}");
        assert_eq!(notices.contains("computed with --prefer-cached 0.5"), !goes_on, "{notices}");
    }
}

#[test]
fn a_disk_that_fills_in_any_save_costs_no_reply_and_no_earlier_turn() {
    let sandbox = Sandbox::new();
    let run = "run m Ebb_and_flow_twice_a_day --raw -n=2 --json --threads=1 --session=s";
    let run = || run.split(' ');
    sandbox.waste(&[]).args(run()).succeeds();
    let old = fs::read(sandbox.path("s")).unwrap();
    let expected = sandbox.waste(&[]).args(run()).json()["ids"].take();
    let (whole, mut failures) = (sandbox.path("s").metadata().unwrap().len() as usize, 0);
    for limit in (old.len()..whole).step_by((whole - old.len()).div_ceil(3)) {
        fs::write(sandbox.path("s"), &old).unwrap();
        // A write past the limit fails. The limit counts blocks of 512 bytes.
        let line = format!("ulimit -f {}; exec \"$0\" \"$@\"", limit / 512);
        let mut limited = Command::new("sh");
        limited.current_dir(sandbox.path("")).args(["-c", &line, env!("CARGO_BIN_EXE_waste")]);
        let output = limited.args(run()).output().unwrap();
        let reply: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(reply["ids"], expected);
        if !output.status.success() {
            let notices = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.code() == Some(1) && notices.contains("too large"), "{notices}");
            assert_eq!(sandbox.waste(&[]).args(run()).json()["ids"], expected);
            failures += 1;
        }
    }
    assert!(failures > 1);
}
