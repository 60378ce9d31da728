//! `waste models`, and the names that every command takes.

use std::fs;
use std::io::Write;
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::checkpoint;
use crate::support::{CommandExt, Hub, Sandbox};

const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

fn row<'a>(listing: &'a Value, name: &str) -> &'a Value {
    listing["models"].as_array().unwrap().iter().find(|model| model["name"] == name).unwrap()
}

#[test]
fn models_are_listed_for_a_budget_with_no_network() {
    let sandbox = Sandbox::new();
    let hub = Hub::serve(sandbox.path("nothing"));
    let waste = |args: &[&str]| {
        let mut command = sandbox.waste(args);
        command.env("HF_ENDPOINT", &hub.endpoint);
        command
    };
    waste(&["synth", "tiny", "store/openai/gpt-oss-120b"]).succeeds();
    let listing = waste(&["models", "--budget", "500M", "--json"]).json();
    let [small, large, stored] =
        ["granite:1b", "kimi-k3", "gpt-oss:120b"].map(|n| row(&listing, n));
    assert_eq!(
        (small["id"].as_str(), small["fit"].as_str()),
        (Some(GRANITE), Some("streams_experts"))
    );
    assert!(small["estimated_tok_per_s"].as_f64() > Some(0.0) && small["state"].is_null());
    assert!(large["fit"] == "no" && large["estimated_tok_per_s"].is_null());
    // Moonshot gives 2.78 trillion parameters.
    assert_eq!((large["params_total"].as_f64().unwrap() / 1e10).round(), 278.0);
    // Z.ai gives 355 billion and 32 active, with its prediction layer and without the embedding and head.
    let glm = ["params_total", "params_active"]
        .map(|key| row(&listing, "glm-4.6")[key].as_f64().unwrap());
    assert!((glm[0] / 355e9 - 1.0).abs() < 0.01 && (glm[1] / 32e9 - 1.0).abs() < 0.04, "{glm:?}");
    // A stored model has the figures of its container.
    let plan = waste(&["plan", "gpt-oss:120b", "--budget", "500M", "--json"]).json();
    assert!(stored["state"] == "ready" && listing["first_to_try"] == "gpt-oss:120b");
    for key in ["disk_bytes", "floor_bytes"] {
        assert_eq!(stored[key], plan[key]);
    }

    waste(&["rm", "gpt-oss:120b"]).succeeds();
    let output = waste(&["models", "--budget", "1030M"]).exits(0);
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        text.contains("estimates") && text.contains("\n    waste chat granite:1b --budget 1030M\n")
    );
    // These are the figures of docs/models.md.
    for (name, sizes) in [("granite:1b ", "2.7 GB 0.6 GB"), ("qwen3-next:80b ", "159 GB 32 GB")] {
        let row = text.lines().find(|line| line.starts_with(name)).unwrap();
        assert!(Vec::from_iter(row.split_whitespace()).join(" ").contains(sizes), "{row}");
    }
    assert!(text.lines().all(|line| line.len() <= 100) && output.stderr.is_empty(), "{text}");
    assert_eq!(hub.requests(), 0);
}

#[test]
fn every_command_takes_a_short_name_or_an_address() {
    let sandbox = Sandbox::new();
    checkpoint::write(&sandbox.path("src"));
    let heads = Arc::new(Mutex::new(Vec::new()));
    let log = heads.clone();
    let hub = Hub::relay(sandbox.path("src"), move |head, response, mut stream| {
        log.lock().unwrap().extend(head.first().cloned());
        stream.write_all(response)
    });
    // Runs a command, and returns the first request that it made.
    let first_request = |line: &str| {
        let mut command = sandbox.waste(&Vec::from_iter(line.split(' ')));
        command.env("HF_ENDPOINT", &hub.endpoint).succeeds();
        std::mem::take(&mut *heads.lock().unwrap()).into_iter().next()
    };
    let page = format!("https://huggingface.co/{GRANITE}/blob/v2/config.json?x=1");
    for (number, (name, expected)) in [("Granite", GRANITE), (&page, "/v2")].into_iter().enumerate()
    {
        for command in
            ["plan @", "info @", "synth @ s#", "convert @ c#", "download @ d#", "eval @ --ids 1"]
        {
            let line = command.replace('#', &number.to_string()).replace('@', name);
            let request = first_request(&line).unwrap();
            assert!(request.contains(GRANITE) && request.contains(expected), "{line}: {request}");
        }
        for command in ["pull @", "verify @", "seal @", "serve @ --plan", "plan @", "rm @"] {
            assert_eq!(first_request(&command.replace('@', name)), None, "{command}");
        }
    }
    assert_eq!(sandbox.waste(&["list"]).succeeds(), "");
}

#[test]
fn a_path_wins_over_a_short_name() {
    let sandbox = Sandbox::new();
    let expected = sandbox.waste(&["plan", "m", "--json"]).json();
    fs::rename(sandbox.path("m"), sandbox.path("kimi-k3")).unwrap();
    let plan = |name| {
        let mut command = sandbox.waste(&["plan", name, "--json"]);
        command.env("HF_HUB_OFFLINE", "1");
        command
    };
    assert_eq!(plan("kimi-k3").json()["disk_bytes"], expected["disk_bytes"]);
    sandbox.waste(&["synth", "tiny", "store/moonshotai/kimi-k3"]).succeeds();
    sandbox.waste(&["rm", "kimi-k3"]).fails(2, "`waste remove moonshotai/Kimi-K3`");
    sandbox.waste(&["rm", "moonshotai/Kimi-K3"]).succeeds();
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("unmounted", sandbox.path("granite")).unwrap();
        plan("granite").fails(1, "granite");
    }
    // Without the hub, a short name is planned from the catalogue. Its id needs the config.
    assert!(plan("granite:1b").json()["disk_bytes"].as_u64() > Some(500 << 20));
    plan(GRANITE).fails(1, "HF_HUB_OFFLINE");
}

#[test]
fn a_wrong_name_gets_a_suggestion() {
    let sandbox = Sandbox::new();
    for (line, code, message) in [
        ("run qwen3-nxt:80b Hi", 1, "did you mean qwen3-next:80b?"),
        ("convert gptoss out", 1, "did you mean gpt-oss:20b?"),
        ("plan openai/gpt-os-20b", 1, "did you mean openai/gpt-oss-20b?"),
        ("info llama3", 1, "no such name in `waste models`"),
        ("verify granite", 1, "`waste pull granite:1b`"),
        ("serve granit", 2, "did you mean granite:1b?"),
        ("pull granit", 2, "did you mean granite:1b?"),
        ("download granit out", 2, "did you mean granite:1b?"),
        ("synth granit out", 2, "did you mean granite:1b?"),
        ("pull m", 2, "`waste convert`"),
        ("rm gpt-oss", 2, "gpt-oss:20b, gpt-oss:120b"),
        ("rm gpt-oss@main", 2, "gpt-oss:20b, gpt-oss:120b"),
        ("chat https://example.com/a/b", 2, "not on the Hugging Face hub"),
    ] {
        let mut command = sandbox.waste(&Vec::from_iter(line.split(' ')));
        command.env("HF_HUB_OFFLINE", "1").fails(code, message);
    }
}
