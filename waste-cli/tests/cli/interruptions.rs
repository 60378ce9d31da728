//! Conversions that are killed, or whose disk or hub fails.
//!
//! Where a signal lands varies from run to run, and what is asserted holds wherever it does.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use crate::checkpoint::{self, TestRng, count_shards, snapshot};
use crate::support::{CommandExt, Hub, Sandbox};

const FAST: [&str; 2] = ["--expert-format=vq3r", "--effort=fast"];

/// A sandbox with the checkpoint `src`, and its uninterrupted conversion `whole`.
fn setting(options: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    checkpoint::write(&sandbox.path("src"));
    sandbox.waste(&["convert", "src", "whole"]).args(options).succeeds();
    sandbox
}

/// Kills a run some time after one of its first notices. Returns whether it had finished by then.
fn kill(mut command: Command, rng: &mut TestRng) -> bool {
    command.args(["--threads", &(1 + rng.below(4)).to_string()]);
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut notices = BufReader::new(child.stderr.take().unwrap()).lines();
    let seen: Vec<_> = notices.by_ref().take(2 + rng.below(5) as usize).collect();
    let scale = 1 << (6 + rng.below(11));
    std::thread::sleep(Duration::from_micros(rng.below(scale)));
    child.kill().unwrap();
    // Windows gives a killed process the code of a failure, but only a failure says why.
    let code = child.wait().unwrap().code().filter(|&code| !cfg!(windows) || code != 1);
    let seen: Vec<_> = seen.into_iter().chain(notices).flatten().collect();
    let has_failed = seen.iter().any(|line| line.starts_with("waste:"));
    assert!(matches!(code, None | Some(0)) && !has_failed, "{seen:?}");
    code.is_some()
}

/// Kills a conversion into `out` again and again, and then lets it finish.
fn harass(sandbox: &Sandbox, out: &str, convert: impl Fn() -> Command, seed: u64) {
    let mut rng = TestRng(seed);
    for _ in 0..8 {
        let is_finished = kill(convert(), &mut rng);
        if sandbox.path(out).join("manifest.json").exists() {
            sandbox.waste(&["verify", out]).succeeds();
        }
        if is_finished {
            break;
        }
    }
    convert().succeeds();
    assert!(snapshot(&sandbox.path(out)) == snapshot(&sandbox.path("whole")), "seed {seed}");
}

#[test]
fn a_killed_conversion_resumes_to_the_same_bytes_with_or_without_reclaiming() {
    // Without an encoder, most of the time goes to the steps between the files.
    for (options, seeds) in [(&FAST[..], 0..2), (&["--lossless"], 2..10), (&[], 11..15)] {
        let sandbox = setting(options);
        for seed in seeds {
            let (source, out) = (format!("src{seed}"), format!("out{seed}"));
            let (reclaim, left) = if seed % 4 == 0 { ("off", 6) } else { ("on", 0) };
            checkpoint::write(&sandbox.path(&source));
            let convert = || {
                let mut command = sandbox.waste(&["convert", &source, &out, "--reclaim", reclaim]);
                command.args(options);
                command
            };
            harass(&sandbox, &out, convert, seed);
            assert_eq!(count_shards(&sandbox.path(&source)), left);
        }
    }
}

#[test]
fn a_killed_conversion_from_an_unreliable_hub_resumes_to_the_same_bytes() {
    let sandbox = Sandbox::new();
    checkpoint::write(&sandbox.path("src"));
    let convert = |hub: &Hub, out: &str| {
        let mut command = sandbox.waste(&["convert", "a/b", out, "--lossless"]);
        command.env("HF_ENDPOINT", &hub.endpoint).env("HF_HUB_DOWNLOAD_TIMEOUT", "1");
        command
    };
    convert(&Hub::serve(sandbox.path("src")), "whole").succeeds();

    // Each of four shards fails in its own way: once in its header, and once in its weights.
    let failed = Mutex::new(HashSet::new());
    let hub = Hub::relay(sandbox.path("src"), move |head, response, mut stream| {
        let is_shard = |n: &usize| head.iter().any(|line| line.contains(&format!("/s{n}.")));
        let first = head.iter().find_map(|line| line.strip_prefix("range: bytes="));
        let first = first.and_then(|range| range.split('-').next()?.parse::<usize>().ok());
        let is_sample = first.is_some_and(|first| {
            let text = String::from_utf8_lossy(response);
            let size = text.lines().nth(1).and_then(|line| line.rsplit('/').next()?.parse().ok());
            size.is_some_and(|size: usize| first == size / 2)
        });
        let shard = (0..4).find(is_shard).filter(|_| first > Some(0) && !is_sample);
        let cut = &response[..response.len() - 9];
        match shard.filter(|&n| failed.lock().unwrap().insert((n, first == Some(8)))) {
            None => stream.write_all(response),
            Some(0) => Ok(()),
            Some(1) => stream.write_all(cut),
            Some(2) => stream.write_all(cut).and(stream.read_to_end(&mut Vec::new()).map(drop)),
            Some(_) => stream.write_all(
                b"HTTP/1.1 429 Slow\r\nRetry-After: 0\r\nContent-Length: 0\r\nConnection: close\r\n\r\n",
            ),
        }
    });
    harass(&sandbox, "out", || convert(&hub, "out"), 11);
}

#[test]
#[cfg(unix)]
fn a_limit_on_the_size_of_files_costs_nothing_that_was_finished() {
    let sandbox = setting(&["--lossless"]);
    // The first file size limit leaves room only for records.
    for blocks in [8, 200] {
        let line =
            format!("ulimit -f {blocks}; exec \"$0\" convert src out --lossless --reclaim on");
        let mut shell = Command::new("/bin/sh");
        shell.env_clear().current_dir(sandbox.path("")).args([
            "-c",
            &line,
            env!("CARGO_BIN_EXE_waste"),
        ]);
        let output = shell.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && message.contains("too large"), "{message}");
        assert!(blocks > 8 || message.contains("trunk.bin"), "{message}");
        sandbox.waste(&["info", "out"]).fails(1, "unfinished");
        assert_eq!(count_shards(&sandbox.path("src")), 6);
    }
    sandbox.waste(&["convert", "src", "out", "--lossless", "--reclaim", "on"]).succeeds();
    assert!(snapshot(&sandbox.path("out")) == snapshot(&sandbox.path("whole")));
}

#[test]
#[cfg(target_os = "linux")]
fn a_disk_that_is_full_at_any_file_is_named_and_the_conversion_resumes() {
    let sandbox = setting(&FAST);
    let convert = |more: &[&str]| {
        let mut command = sandbox.waste(&["convert", "src", "out", "--reclaim", "on"]);
        command.args(FAST).args(more);
        command
    };
    convert(&["--layers", "0", "--skip-trunk"]).exits(3);
    for (file, left) in [
        ("out/conversion.json", 6),
        ("src/.reclaimed", 6),
        ("out/codebooks-L1.bin", 4),
        ("out/experts-L1.bin", 4),
        ("src/.reclaimed-headers/s3.safetensors", 3),
        ("out/codebooks.bin", 0),
        ("out/manifest.json", 0),
    ] {
        std::os::unix::fs::symlink("/dev/full", sandbox.path(&format!("{file}.tmp"))).unwrap();
        convert(&[]).fails(1, &format!("{file}: No space left"));
        sandbox.waste(&["info", "out"]).fails(1, "unfinished");
        assert_eq!(count_shards(&sandbox.path("src")), left, "{file}");
    }
    convert(&[]).succeeds();
    assert!(snapshot(&sandbox.path("out")) == snapshot(&sandbox.path("whole")));
}
