//! Quality and memory on a real model, granite-3.1-1b-a400m-instruct. It needs an optimised build.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

fn folder(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

/// Runs a command whose arguments hold no spaces, then `last`.
fn waste(dir: &Path, arguments: &str, last: impl AsRef<std::ffi::OsStr>) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_waste"));
    let start = std::time::Instant::now();
    let output = command.current_dir(dir).args(arguments.split(' ')).arg(last).output().unwrap();
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    println!("{arguments} ({:.0?}): {text}", start.elapsed());
    text
}

fn numbers(json: &str) -> impl Fn(&str) -> f64 + use<> {
    let json: Value = serde_json::from_str(json).unwrap();
    move |key| json[key].as_f64().unwrap()
}

/// A copy of the checkpoint whose template always gives the same date, so that the model's replies do
/// not change from day to day.
fn checkpoint_with_fixed_date(dir: &Path) -> PathBuf {
    let copy = dir.join("dated");
    std::fs::create_dir(&copy).unwrap();
    for file in std::fs::read_dir(folder("WASTE_GRANITE")).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), copy.join(file.file_name())).unwrap();
    }
    let (config, today) = (copy.join("tokenizer_config.json"), "strftime_now('%B %d, %Y')");
    let text = std::fs::read_to_string(&config).unwrap();
    assert!(text.contains(today));
    std::fs::write(config, text.replace(today, "'January 15, 2025'")).unwrap();
    copy
}

/// One test, because the conversion that all its parts need takes minutes.
#[test]
fn granite_converts_and_answers_within_its_bounds() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    let checkpoint = checkpoint_with_fixed_date(dir);
    waste(dir, "convert --lossless --out lossless --src", &checkpoint);
    waste(dir, "convert --out model --src", &checkpoint);
    let text = folder("WASTE_FIXTURES").join("public/wikitext-2/test-head.txt");
    let score = |how| {
        numbers(&waste(dir, &format!("perplexity model --chunks 8 --json {how} --file"), &text))
    };

    // The perplexity is that of the bf16 checkpoint under transformers.
    let default = score("--base lossless");
    assert!((default("base_perplexity") - 9.65).abs() <= 0.05);
    assert!(default("kl") <= 0.115);
    for how in ["--base model", "--base model --chunk 1"] {
        let fast = score(how);
        assert!(fast("kl") <= 0.005, "{how}");
        assert!((fast("perplexity") / fast("base_perplexity") - 1.0).abs() <= 0.005, "{how}");
    }
    let narrow = "perplexity model --base model --kv-bits 8 --ctx 768 --chunks 1 --json --file";
    assert!(numbers(&waste(dir, narrow, &text))("kl") <= 0.01);
    // A software adapter needs half a minute for 256 tokens, so these windows are short.
    if let Some(name) = waste_model::testing::gpu_name(std::env::var("WASTE_TEST_GPU").ok()) {
        std::fs::copy(&text, dir.join("text")).unwrap();
        for (how, has_experts) in [("--ctx 256", true), ("--ctx 64 --chunk 1", false)] {
            let command =
                format!("perplexity model --base model --chunks 1 --json --file text {how} --gpu");
            let report = waste(dir, &command, &name);
            let gpu = &serde_json::from_str::<Value>(&report).unwrap()["gpu"];
            assert!(numbers(&report)("kl") <= 0.005 && gpu["failed"] == false, "{how}");
            assert!(gpu["products"] != 0 && (gpu["experts"] != 0) == has_experts, "{how}");
        }
    }
    for (budget, positions) in [("700M", 7_000.0), ("1500M", 21_000.0)] {
        assert!(numbers(&waste(dir, "plan model --json --budget", budget))("ctx") >= positions);
    }

    let plan = numbers(&waste(dir, "plan --json --ctx 256", "model"));
    let all_experts = plan("working_set_bytes") * 4.0;
    let budget = plan("floor_bytes") + all_experts / 5.0;
    let tight = format!("--ctx 256 --budget {budget:.0}");
    let plan = numbers(&waste(dir, &format!("plan --json {tight}"), "model"));
    assert!(plan("expert_cache_bytes") < all_experts / 4.0);
    let question = "What is the capital of France?";
    let answer = waste(dir, &format!("run model -n 40 {tight}"), question);
    assert!(answer.contains("Paris"));
    assert_eq!(answer, waste(dir, "run model -n 40", question));
    let full =
        numbers(&waste(dir, &format!("bench --json --prompt-tokens 192 -n 64 {tight}"), "model"));
    assert!(full("peak_rss_bytes") <= budget);

    // A model this small calls tools reliably only when it is close to its release.
    waste(dir, "convert --expert-format t4 --out t4 --src", &checkpoint);
    let python = std::env::var_os("WASTE_PYTHON").unwrap_or("python3".into());
    let mut client = Command::new(python);
    client.args(["-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/python"]);
    client.arg("--basetemp").arg(dir.join("pytest"));
    client.env("WASTE_BINARY", env!("CARGO_BIN_EXE_waste")).env("WASTE_MODEL", dir.join("t4"));
    client.env("WASTE_LOSSLESS", dir.join("lossless"));
    assert!(client.status().unwrap().success(), "the client packages' tests");
}
