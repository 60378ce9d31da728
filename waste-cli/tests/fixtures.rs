//! The binary against reference logits, Kimi K3's config and its vocabulary.

mod support;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use support::{CommandExt, Hub, Sandbox};

fn fixture(path: &str) -> PathBuf {
    Path::new(&std::env::var_os("WASTE_FIXTURES").expect("WASTE_FIXTURES is not set")).join(path)
}

fn floats(path: &Path) -> Vec<f32> {
    fs::read(path).unwrap().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

/// Holds `model` to one of the expected files of the tiny K3.
fn check_logits(sandbox: &Sandbox, model: &Path, expected: &str) {
    let dir = fixture("generated/tiny-k3");
    let ids = fs::read_to_string(dir.join("ids.txt")).unwrap();
    let args = ["eval", "--precision", "exact", "--ids", &ids, "--dump-logits", "logits"];
    sandbox.waste(&args).arg(model).succeeds();
    let (found, expected) = (floats(&sandbox.path("logits")), floats(&dir.join(expected)));
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 5e-4));
}

#[test]
fn exact_logits_match_the_reference() {
    let container = fixture("generated/tiny-k3/container-vq3r");
    check_logits(&Sandbox::new(), &container, "logits-container-vq3r.f32");
}

#[test]
fn a_lossless_conversion_matches_its_checkpoint() {
    let (sandbox, checkpoint) = (Sandbox::new(), fixture("generated/tiny-k3/checkpoint"));
    sandbox.waste(&["run"]).arg(&checkpoint).arg("Hi").fails(1, "waste convert");
    sandbox.waste(&["convert", "--lossless", "--out", "out", "--src"]).arg(&checkpoint).succeeds();
    check_logits(&sandbox, &sandbox.path("out"), "logits-checkpoint.f32");
}

#[test]
fn a_hub_id_is_converted_once() {
    let (sandbox, hub) = (Sandbox::new(), Hub::serve(fixture("generated/tiny-granite/checkpoint")));
    let eval = || {
        let mut eval = sandbox.waste(&["eval", "some/model", "--ids", "1 2", "--json"]);
        (eval.env("HF_ENDPOINT", &hub.endpoint).json(), hub.requests())
    };
    let first = eval();
    assert!(first.1 > 0 && sandbox.path("store/some/model/manifest.json").is_file());
    assert_eq!(eval(), first);
}

#[test]
fn kimi_k3_is_planned_from_its_config() {
    let config = fixture("public/kimi-k3/config.json");
    let plan = Sandbox::new().waste(&["plan", "--json"]).arg(config).json();
    let gib = |key: &str| plan[key].as_f64().unwrap() / f64::from(1 << 30);
    assert_eq!((&plan["floor_ctx"], &plan["record_bytes"]), (&4096.into(), &12_414_976.into()));
    assert!((gib("expert_bytes_per_token") - 17.0).abs() < 0.1);
    assert!(gib("floor_bytes") < 30.0, "{plan}");
}

#[test]
fn kimi_k2_fits_300_gb() {
    let config = fixture("public/families/deepseek_v3/config-Kimi-K2-Instruct.json");
    let sandbox = Sandbox::new();
    let plan = |size| sandbox.waste(&["plan", config.to_str().unwrap(), "--json", "--fit", size]);
    let chosen = plan("300 GB").json();
    // One more bit for one matrix of a layer takes 0.7 GB.
    assert!((299.2e9..299.99e9).contains(&chosen["disk_bytes"].as_f64().unwrap()), "{chosen}");
    // Other widths for the same size would keep an unfinished conversion from resuming.
    assert_eq!(chosen["quantization"], "experts T2/T232/T233 (2.26 bits), trunk Q8G/F32");
    plan("200GB").fails(1, "the least that it fits in is 243.58 GiB");
}

#[test]
fn the_kimi_vocabulary_gives_the_reference_ids() {
    let (sandbox, dir) = (Sandbox::new(), fixture("public/kimi-tokenizer"));
    let cases: Vec<Value> =
        serde_json::from_slice(&fs::read(dir.join("tokens.json")).unwrap()).unwrap();
    let case = cases.iter().find(|case| case.get("markup_ids").is_some()).unwrap();
    for (mode, key) in [(&["--plain"][..], "ids"), (&[], "markup_ids")] {
        let mut tokenize = sandbox.waste(&["tokenize", "--json"]);
        tokenize.args(mode).arg(&dir).args(["--", case["text"].as_str().unwrap()]);
        assert_eq!(tokenize.json()["ids"], case[key]);
    }
}

#[test]
fn images_give_the_reference_s_logits_whatever_the_chunk() {
    let (sandbox, dir) = (Sandbox::new(), fixture("generated/tiny-k3"));
    for (name, chunk) in [("rgb", "1"), ("rgba", "5"), ("large", "16"), ("wide-rgba", "99")] {
        let mut eval =
            sandbox.waste(&["eval", "--precision=exact", "--dump-logits=logits", "--chunk", chunk]);
        eval.arg(dir.join("container-vq3r")).arg("Describe this image");
        let notices =
            eval.arg("--image").arg(dir.join(format!("vision/{name}.png"))).exits(0).stderr;
        assert!(String::from_utf8(notices).unwrap().contains(" positions"));
        let expected = floats(&dir.join(format!("vision/{name}-logits-container-vq3r.f32")));
        let found = floats(&sandbox.path("logits"));
        assert!(found.iter().rev().zip(expected.iter().rev()).all(|(a, b)| (a - b).abs() < 5e-4));
    }
}
