//! `waste batch` as a process: its exit codes, and what kills, signals and full disks leave behind.

use std::collections::BTreeMap;
use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{CommandExt, Sandbox};

/// A line whose reply has exactly so many letters, which are drawn with a seed.
fn line(number: usize, tokens: usize) -> String {
    let letters: Value = (b'a'..=b'z').map(|byte| (byte.to_string(), 100)).collect();
    let body = json!({"prompt": format!("{number}."), "max_tokens": tokens, "logit_bias": letters,
        "temperature": 1, "seed": number});
    let id = format!("id-{number}");
    format!(
        "{}\n",
        json!({"custom_id": id, "method": "POST", "url": "/v1/completions", "body": body})
    )
}

fn write_input(sandbox: &Sandbox, lines: usize, tokens: usize) {
    let text: String = (1..=lines).map(|number| line(number, tokens)).collect();
    fs::write(sandbox.path("in"), text).unwrap();
}

fn batch(sandbox: &Sandbox, out: &str, more: &[&str]) -> Command {
    let mut command =
        sandbox.waste(&["batch", "m", "--file=in", "--precision=exact", "--out", out]);
    command.args(more);
    command
}

/// The text that answers each line. No line may have two rows.
fn answers(sandbox: &Sandbox, out: &str) -> BTreeMap<u64, Value> {
    let mut all = BTreeMap::new();
    for row in fs::read_to_string(sandbox.path(out)).unwrap().lines() {
        let row: Value = serde_json::from_str(row).unwrap();
        let text = row["response"]["body"]["choices"][0]["text"].clone();
        assert!(all.insert(row["line"].as_u64().unwrap(), text).is_none(), "{row}");
    }
    all
}

/// A process that is killed when this is dropped, so that no failed test leaves it running.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Starts a command, and lets it run until `is_reached`, however long that takes.
fn start_until(command: &mut Command, is_reached: impl Fn() -> bool) -> Process {
    let mut child = Process(command.stderr(Stdio::null()).spawn().unwrap());
    while !is_reached() {
        assert!(child.0.try_wait().unwrap().is_none(), "it has ended too soon");
        std::thread::sleep(Duration::from_millis(1));
    }
    child
}

fn read(sandbox: &Sandbox, name: &str) -> Vec<u8> {
    fs::read(sandbox.path(name)).unwrap_or_default()
}

#[test]
fn a_batch_that_is_killed_ten_times_has_each_answer_once() {
    let sandbox = Sandbox::new();
    let rows = || read(&sandbox, "out").iter().filter(|&&byte| byte == b'\n').count();
    for kill in 0..10 {
        // The input grows, so that there is work to interrupt however late a kill lands.
        let before = rows();
        write_input(&sandbox, before + 200, 2);
        let mut command = batch(&sandbox, "out", &["--parallel=3"]);
        drop(start_until(&mut command, || rows() > before + kill % 3));
    }
    let lines = *answers_so_far(&sandbox).iter().max().unwrap() + 3;
    write_input(&sandbox, lines, 2);
    let summary = batch(&sandbox, "out", &["--json"]).json();
    assert!(
        summary["earlier"].as_u64().unwrap() >= 10 && summary["answered"] == lines,
        "{summary}"
    );
    batch(&sandbox, "whole", &[]).succeeds();
    assert_eq!(answers(&sandbox, "out"), answers(&sandbox, "whole"));
    assert_eq!(answers(&sandbox, "out").len(), lines);
}

/// The numbers of the lines with whole rows.
fn answers_so_far(sandbox: &Sandbox) -> Vec<usize> {
    let number = |row| serde_json::from_slice::<Value>(row).ok()?["line"].as_u64();
    let out = read(sandbox, "out");
    out.split(|&byte| byte == b'\n').filter_map(number).map(|line| line as usize).collect()
}

#[cfg(unix)]
#[test]
fn unfinished_replies_outlast_a_kill_and_a_signal_and_a_second_process_is_refused() {
    let sandbox = Sandbox::new();
    write_input(&sandbox, 2, 1_000_000);
    let saved = || {
        let file = String::from_utf8(read(&sandbox, "out.partial")).unwrap();
        let first = file.lines().nth(1).map(|line| serde_json::from_str::<Value>(line).unwrap());
        first.map_or(Vec::new(), |record| record["tokens"][0].as_array().unwrap().clone())
    };
    let child = start_until(&mut batch(&sandbox, "out", &[]), || !saved().is_empty());
    batch(&sandbox, "out", &[]).fails(1, "another batch is writing");
    drop(child);

    let before = saved();
    let mut command = batch(&sandbox, "out", &["--json"]);
    let mut child = start_until(command.stdout(Stdio::piped()), || saved().len() > before.len());
    Command::new("sh").arg("-c").arg(format!("kill -INT {}", child.0.id())).succeeds();
    let summary: Value = serde_json::from_reader(child.0.stdout.take().unwrap()).unwrap();
    assert_eq!((child.0.wait().unwrap().code(), &summary["remaining"]), (Some(130), &json!(2)));
    assert!(summary["resumed_tokens"].as_u64().unwrap() >= before.len() as u64);
    assert!(saved().starts_with(&before) && read(&sandbox, "out").is_empty());

    // The notice comes before any work, so the run need not reach its end.
    let mut child = Process(batch(&sandbox, "out", &[]).stderr(Stdio::piped()).spawn().unwrap());
    let notices = std::io::BufReader::new(child.0.stderr.take().unwrap());
    let mut notices = std::io::BufRead::lines(notices).map(Result::unwrap);
    let notice = notices.find(|line| line.starts_with("resuming") || line.contains("running"));
    let expected = "resuming: 0 of 2 lines have their rows, and saved replies go on for 2 lines";
    assert_eq!(notice.unwrap(), expected);
}

#[test]
fn the_exit_code_tells_bad_lines_from_bad_files() {
    let sandbox = Sandbox::new();
    batch(&sandbox, "out", &[]).fails(2, "in: ");
    fs::write(sandbox.path("in"), [0; 8]).unwrap();
    batch(&sandbox, "out", &[]).fails(2, "in: holds a NUL");
    assert!(!sandbox.path("out").exists());
    fs::write(sandbox.path("in"), line(1, 1) + "\n{oops\n").unwrap();
    for shard in ["0/2", "3/2", "1"] {
        batch(&sandbox, "out", &["--shard", shard]).fails(2, "from 1 to N");
    }
    batch(&sandbox, "-", &[]).fails(2, "not standard output");
    batch(&sandbox, "./in", &[]).fails(2, "this is the input");
    batch(&sandbox, "out", &[]).fails(4, "line 3: the line is not valid JSON");
    batch(&sandbox, "out", &[]).fails(4, "2 lines: 1 answered, 1 refused (2 from earlier runs)");
    batch(&sandbox, "out", &["--shard=1/2"]).fails(2, "shard 1/1, and this is shard 1/2");
    fs::write(sandbox.path("in"), line(2, 1)).unwrap();
    batch(&sandbox, "out", &[]).fails(2, "the input has changed: line 1");

    let mut piped = assert_cmd::Command::from_std(batch(&sandbox, "out", &["--file=-", "-q"]));
    piped.write_stdin(line(1, 1) + "\n" + &line(3, 1)).assert().success().stderr("").stdout("");
    assert!(answers(&sandbox, "out").iter().all(|(_, text)| text.is_string()));
}

#[test]
fn each_misspelt_field_gets_one_warning() {
    let sandbox = Sandbox::new();
    let bare = json!({"prompt": "a", "max_token": 9, "min_tokens": 0, "top_a": 0, "colour": 1});
    let wrapped = json!({"customId": "b", "body": {"prompt": "a", "max_token": 9, "Seed": 1}});
    fs::write(sandbox.path("in"), format!("{bare}\n{bare}\n{wrapped}\n")).unwrap();
    let notices = String::from_utf8(batch(&sandbox, "out", &["-n=1"]).exits(0).stderr).unwrap();
    assert_eq!(
        Vec::from_iter(notices.lines().filter(|line| line.contains("the field"))),
        [
            r#"warning: line 1: the field "max_token" is ignored; did you mean "max_tokens"?"#,
            r#"warning: line 3: the field "customId" is ignored; did you mean "custom_id"?"#,
            r#"warning: line 3: the field "Seed" is ignored; did you mean "seed"?"#,
        ]
    );
}

#[test]
fn the_options_are_the_defaults_of_requests() {
    let sandbox = Sandbox::new();
    let request = json!({"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": true});
    fs::write(sandbox.path("in"), request.to_string()).unwrap();
    let plain = batch(&sandbox, "a", &["--json", "-n=1"]).json();
    let more =
        batch(&sandbox, "b", &["--json", "-n=2", "--system=Be brief.", "--model-id=x"]).json();
    assert_eq!([&plain["reply_tokens"], &more["reply_tokens"]], [1, 2]);
    assert!(more["prompt_tokens"].as_u64() > plain["prompt_tokens"].as_u64());
    let row: Value = serde_json::from_slice(&read(&sandbox, "b")).unwrap();
    assert_eq!(row["response"]["body"]["model"], "x");
    batch(&sandbox, "b", &[]).fails(0, "made with other defaults");
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_loses_nothing() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("in"), "{\"prompt\": \"a\", \"max_tokens\": 1}\n".repeat(30)).unwrap();
    let mut limited = Command::new("sh");
    let line = r#"ulimit -f 10; exec "$0" batch m --file in --out out --threads 1"#;
    limited.current_dir(sandbox.path("")).args(["-c", line, env!("CARGO_BIN_EXE_waste")]);
    limited.fails(1, "the rows so far are kept");
    let (before, kept) = (read(&sandbox, "out"), answers_so_far(&sandbox).len());
    assert!(kept > 0 && !before.ends_with(b"\n"));
    let summary = batch(&sandbox, "out", &["--json"]).json();
    assert_eq!([&summary["earlier"], &summary["answered"]], [kept, 30]);
    assert_eq!(answers(&sandbox, "out").len(), 30);
}

#[cfg(target_os = "linux")]
#[test]
fn memory_does_not_grow_with_the_input() {
    let sandbox = Sandbox::new();
    // The peak is read while the last line, which never ends, keeps the process alive.
    let peak = |count: usize| {
        let filler = "x".repeat(2000);
        let bad =
            |id| format!("{{\"custom_id\": {id}, \"url\": \"/\", \"input\": \"{filler}\"}}\n");
        let text: String = (0..count).map(bad).chain([line(0, 1_000_000)]).collect();
        fs::write(sandbox.path("in"), text).unwrap();
        let out = format!("out-{count}");
        let has_begun = || sandbox.path(&format!("{out}.partial")).exists();
        let child = start_until(&mut batch(&sandbox, &out, &[]), has_begun);
        let status = fs::read_to_string(format!("/proc/{}/status", child.0.id())).unwrap();
        drop(child);
        assert_eq!(answers(&sandbox, &out).len(), count);
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim_end_matches("kB").trim().parse::<usize>().unwrap()
    };
    let (few, many) = (peak(30), peak(3000));
    assert!(many < few + 3000, "{few} KiB for 60 KB of input, and {many} KiB for 6 MB");
}
