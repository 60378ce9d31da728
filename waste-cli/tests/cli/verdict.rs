//! The verdict of `plan`, and what `info` says of a model's abilities.

use std::fs;

use serde_json::{Value, json};
use waste_model::format::synth::Shape;

use crate::support::{CommandExt, Hub, Sandbox};

#[test]
fn plan_starts_with_the_sentence_that_its_json_has() {
    let sandbox = Sandbox::new();
    let verdict = sandbox.waste(&["plan", "m", "--json"]).json()["verdict"].take();
    let text = sandbox.waste(&["plan", "m"]).succeeds();
    assert_eq!(text.lines().next(), verdict["text"].as_str());
    assert!(text.starts_with("It fits whole in RAM") && text.contains("(estimated)"), "{text}");
    let shown = ["fits", "fit", "shortfalls", "measured"].map(|key| &verdict[key]);
    assert_eq!(json!(shown), json!([true, "whole", [], false]));
}

#[test]
fn the_budget_that_is_advised_runs_the_model() {
    let sandbox = Sandbox::new();
    let plan = sandbox.waste(&["plan", "m", "--json", "--budget=1K"]).exits(1).stdout;
    let plan: Value = serde_json::from_slice(&plan).unwrap();
    let verdict = &plan["verdict"];
    let short =
        json!({"of": "budget", "needed_bytes": plan["floor_bytes"], "available_bytes": 1024});
    assert_eq!((&verdict["fits"], &verdict["shortfalls"]), (&json!(false), &json!([short])));

    let (_, advice) = verdict["text"].as_str().unwrap().split_once("with ").unwrap();
    let flag = Vec::from_iter(advice.split(' ').take(2));
    sandbox.waste(&["run", "m", "Hi", "-n=1"]).args(&flag).succeeds();
    let followed = sandbox.waste(&["plan", "m", "--json"]).args(&flag).json();
    assert_eq!(followed["budget_bytes"], verdict["advice"]["value"]);
    assert_eq!(followed["verdict"]["decode_tok_per_s"], verdict["advice"]["decode_tok_per_s"]);
}

#[test]
fn a_model_that_is_not_converted_needs_room_on_the_drive_of_the_store() {
    let (sandbox, mut config) = (Sandbox::new(), Shape::TinyGranite.config());
    // These experts take hundreds of terabytes.
    config["intermediate_size"] = 65_536.into();
    config["hidden_size"] = 24_576.into();
    config["num_local_experts"] = 4096.into();
    config["num_hidden_layers"] = 64.into();
    fs::write(sandbox.path("config.json"), config.to_string()).unwrap();
    let verdict = sandbox.waste(&["plan", "config.json", "--json"]).json()["verdict"].take();
    let last = verdict["shortfalls"].as_array().unwrap().last().unwrap();
    assert!(verdict["fits"] == false && last["of"] == "disk", "{verdict}");
    assert!(verdict["text"].as_str().unwrap().contains("store has room for"), "{verdict}");
}

#[test]
fn info_says_what_a_model_can_do_and_where_it_is_from() {
    let sandbox = Sandbox::new();
    let features = |info: Value| {
        json!(
            ["tools", "thinking", "thinking_switch", "efforts", "images", "source"]
                .map(|key| &info[key])
        )
    };
    let source = json!({"hub_id": null, "commit": null, "path": "m"});
    assert_eq!(
        features(sandbox.waste(&["info", "m", "--json"]).json()),
        json!([true, true, true, ["low", "high", "max"], false, source])
    );
    let text = sandbox.waste(&["info", "m"]).succeeds();
    assert!(text.contains("yes, and it can be turned off; efforts low, high, max"), "{text}");

    let path = sandbox.path("m/manifest.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest["conversion"] = json!({"hub_id": "some/model", "commit": "abc"});
    fs::write(&path, manifest.to_string()).unwrap();
    sandbox.waste(&["seal", "m"]).succeeds();
    let text = sandbox.waste(&["info", "m"]).succeeds();
    assert!(text.contains("some/model on the hub, at commit abc"), "{text}");

    fs::write(sandbox.path("config.json"), Shape::TinyGranite.config().to_string()).unwrap();
    let hub = Hub::serve(sandbox.path(""));
    let mut info = sandbox.waste(&["info", "some/model", "--json"]);
    let info = info.env("HF_ENDPOINT", &hub.endpoint).json();
    assert_eq!(info["context_length"], 131_072);
    let source = json!({"hub_id": "some/model", "commit": null, "path": null});
    assert_eq!(features(info), json!([null, null, null, null, false, source]));
}
