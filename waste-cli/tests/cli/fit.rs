//! `--fit` in `plan`, `synth` and `convert`.

use serde_json::json;
use waste_model::format::synth::Shape;
use waste_model::format::{Manifest, Model, Settings};

use crate::support::{CommandExt, Sandbox};

#[test]
fn plan_previews_what_synth_writes() {
    let (sandbox, mut config) = (Sandbox::new(), Shape::TinyGranite.config());
    config["intermediate_size"] = 352.into();
    std::fs::write(sandbox.path("config.json"), config.to_string()).unwrap();
    let least = Manifest::fit(&Model::from_config(&config).unwrap(), &Settings::default(), 0);
    let size = &(least.unwrap().folder_bytes() + (160 << 10)).to_string();
    sandbox.waste(&["synth", "config.json", "mixed", "--fit", size]).succeeds();

    let plan = |args: &[&str]| sandbox.waste(&[&["plan", "--json"], args].concat()).json();
    let (written, previewed) = (plan(&["mixed"]), plan(&["config.json", "--fit", size]));
    assert!(written["expert_formats"].as_object().unwrap().len() > 1);
    for key in ["expert_formats", "quantization", "disk_bytes"] {
        assert_eq!(written[key], previewed[key]);
    }
    assert_eq!(plan(&["mixed", "--fit", "1G"])["expert_formats"], json!({ "T4": [0, 1, 2] }));
    // A token uses 3 of each layer's 8 experts.
    let bank =
        |layer| sandbox.path(&format!("mixed/experts-L{layer}.bin")).metadata().unwrap().len();
    assert_eq!(written["expert_bytes_per_token"], (0..3).map(bank).sum::<u64>() / 8 * 3);
    sandbox.waste(&["verify", "mixed"]).succeeds();
    sandbox.waste(&["run", "mixed", "hello", "--raw", "-n", "2", "--learn"]).succeeds();
    let run = sandbox.waste(&["run", "mixed", "hello", "--raw", "-n", "2"]).output().unwrap();
    assert!(String::from_utf8_lossy(&run.stderr).contains("room for 100.0% of the experts"));
    sandbox.waste(&["plan", "mixed", "--fit", "1K"]).fails(1, "the least that it fits in is");
}

#[test]
fn a_size_goes_with_no_chosen_format() {
    let sandbox = Sandbox::new();
    for line in [
        "convert a b --fit 1G --lossless",
        "convert a b --fit 1G --expert-format t3",
        "plan a --fit 1G --expert-format t3",
    ] {
        sandbox.waste(&Vec::from_iter(line.split(' '))).fails(2, "cannot be used with");
    }
}
