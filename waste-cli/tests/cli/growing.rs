//! A context that grows, and what is said of a prompt that does not fit.

use std::fs;

use crate::support::{CommandExt, Sandbox};

#[test]
fn plan_and_info_give_the_longest_context_and_its_cost() {
    let sandbox = Sandbox::new();
    for command in ["plan", "info"] {
        let report = |args: &[&str], bits| {
            let mut command = sandbox.waste(&[command, "m", "--json", "--budget=80M"]);
            let report = command.args(args).env("WASTE_KV_BITS", bits).json();
            ["ctx", "kv_bits", "position_bytes"].map(|key| report[key].as_u64().unwrap())
        };
        let [default, wide] = ["", "32"].map(|bits| report(&[], bits));
        assert_eq!([&default[1..], &wide[1..]], [[16, 160], [32, 320]]);
        assert!(default[0] > wide[0] && wide[0] > 4096);
        assert_eq!(report(&["--ctx=99", "--kv-bits=16"], "8"), [99, 16, 160]);
        let text = sandbox.waste(&[command, "m", "--budget=80M"]).succeeds();
        assert!(text.contains(&format!("grows to {} positions", default[0])), "{text}");
    }
    sandbox.waste(&["plan", "m"]).env("WASTE_KV_BITS", "4").fails(2, "32, 16 or 8");
}

#[test]
fn a_prompt_that_cannot_fit_is_refused_with_a_budget_before_the_weights_are_read() {
    let sandbox = Sandbox::new();
    let floor = sandbox.waste(&["plan", "m", "--json"]).json()["floor_bytes"].to_string();
    let ids = "1 ".repeat(5000);
    sandbox.waste(&["eval", "m", "--ids", &ids, "--budget", &floor]).fails(1, "M would hold it");

    fs::write(sandbox.path("long"), "\u{1}".repeat(30_000)).unwrap();
    fs::write(sandbox.path("m/trunk.bin"), "").unwrap();
    for command in ["run", "eval"] {
        let refusal = sandbox.waste(&[command, "m", "--file=long", "--budget", &floor]).exits(1);
        let message = String::from_utf8(refusal.stderr).unwrap();
        assert!(message.contains("context of 4096, with at least 30000 tokens"), "{message}");
        let budget = message.split("--budget ").nth(1).unwrap().split(' ').next().unwrap();
        let plan = sandbox.waste(&["plan", "m", "--json", "--budget", budget]).json();
        assert!(plan["ctx"].as_u64().unwrap() > 31_000);
    }
    sandbox.waste(&["run", "m", "--file=long", "--ctx=5000"]).fails(1, "--ctx sets the context");
}
