//! Long prefills that are killed or stopped.
//!
//! A run writes its routes to a pipe, so it can be only a pipe's length ahead of what the test has read.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output, Stdio};

use crate::support::{CommandExt, Sandbox};

const BATCH: usize = 50;
const TOKENS: usize = 1500;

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

    /// Sends `signal` to a run once it has begun its second batch. It returns the position at which the
    /// run started, and its output.
    fn interrupt(&self, signal: &str) -> (usize, Output) {
        let mut run = self.run(&["--session=s"]);
        run.env("WASTE_DUMP_ROUTE", "/dev/stdout").stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = run.spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut positions =
            lines.map_while(|line| line.ok()?.split(' ').next()?.parse::<usize>().ok());
        let first = positions.next().unwrap();
        positions.find(|&position| position >= first + BATCH).unwrap();
        Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]).exits(0);
        positions.for_each(drop);
        (first, child.wait_with_output().unwrap())
    }
}

#[test]
fn a_prefill_that_is_killed_five_times_gives_the_same_reply() {
    for shape in ["tiny", "tiny-granite"] {
        let (case, mut reached) = (Case::new(shape), 0);
        for _ in 0..5 {
            let (first, output) = case.interrupt("KILL");
            assert!(output.status.signal() == Some(9) && first >= reached, "{shape}: {output:?}");
            reached = first + BATCH;
        }
        let output = case.run(&["--session=s"]).exits(0);
        assert!(String::from_utf8_lossy(&output.stderr).contains("resuming the prompt"));
        let reply: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(reply["prompt_tokens"].as_u64().unwrap() as usize <= TOKENS - reached);
        assert_eq!(reply["ids"], case.run(&[]).json()["ids"], "{shape}");
    }
}

#[test]
fn a_signal_stops_a_prefill_with_its_work_saved() {
    let (case, mut reached) = (Case::new("tiny"), 0);
    for signal in ["INT", "TERM"] {
        let (first, output) = case.interrupt(signal);
        let notices = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(130) && notices.contains("goes on"), "{notices}");
        assert!(first >= reached && notices.contains("resuming") == (reached > 0), "{notices}");
        reached = first + BATCH;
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
    for limit in (old.len()..whole).step_by((whole - old.len()) / 5) {
        fs::write(sandbox.path("s"), &old).unwrap();
        // With this signal ignored, a write past the limit fails. The limit counts blocks of 512 bytes.
        let line = format!("trap '' XFSZ; ulimit -f {}; exec \"$0\" \"$@\"", limit / 512);
        let mut limited = Command::new("sh");
        limited.current_dir(sandbox.path("")).args(["-c", &line, env!("CARGO_BIN_EXE_waste")]);
        let output = limited.args(run()).output().unwrap();
        let reply: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(reply["ids"], expected);
        if !output.status.success() {
            assert_eq!(sandbox.waste(&[]).args(run()).json()["ids"], expected);
            failures += 1;
        }
    }
    assert!(failures > 2);
}
