//! `waste pull`, and what becomes of the work that the store has.

use std::fs;
use std::process::Command;

use serde_json::Value;
use waste_model::format::synth::Shape;
use waste_model::format::{Manifest, Model, Settings};

use crate::checkpoint::{self, snapshot};
use crate::support::{CommandExt, Hub, Sandbox};

const STORED: &str = "store/openai/gpt-oss-20b";

/// A hub with a release that is large enough for `--fit` to choose among widths.
struct Setting {
    sandbox: Sandbox,
    hub: Hub,
    /// The least size that it fits in.
    least: u64,
}

impl Setting {
    fn new() -> Self {
        let (sandbox, mut config) = (Sandbox::new(), Shape::TinyGranite.config());
        (config["num_local_experts"], config["intermediate_size"]) = (3.into(), 256.into());
        checkpoint::write_config(&sandbox.path("src"), &config);
        let least = Manifest::fit(&Model::from_config(&config).unwrap(), &Settings::default(), 0);
        let hub = Hub::serve(sandbox.path("src"));
        Self { sandbox, hub, least: least.unwrap().folder_bytes() }
    }

    fn waste(&self, line: &str) -> Command {
        let mut command = self.sandbox.waste(&Vec::from_iter(line.split(' ')));
        command.env("HF_ENDPOINT", &self.hub.endpoint);
        command
    }

    fn widths(&self, arguments: &str) -> Value {
        self.waste(&format!("plan {arguments} --json")).json()["quantization"].take()
    }
}

#[test]
fn a_pulled_model_is_used_kept_and_replaced_only_on_request() {
    let setting = Setting::new();
    let (pull, dir) = ("pull gpt-oss:20b", setting.sandbox.path(STORED));
    let fit = format!("--fit {}", setting.least + (16 << 10));
    setting.waste(&format!("{pull} --fit 1K")).fails(1, "the least that it fits in");
    let progress = setting.waste(&format!("{pull} {fit}")).exits(0).stderr;
    let progress = String::from_utf8(progress).unwrap();
    for part in ["to download", "on disk", "layer 3 of 3, ", " left\n", "waste chat gpt-oss:20b"] {
        assert!(progress.contains(part), "{part:?} is not in {progress}");
    }
    let widths = setting.widths("gpt-oss:20b");
    assert!(widths == setting.widths(&format!("src {fit}")) && widths != setting.widths("src"));

    let (files, requests) = (snapshot(&dir), setting.hub.requests());
    setting.waste("eval gpt-oss --ids 1").succeeds();
    for more in ["-q", &fit, &format!("{fit} --replace")] {
        assert_eq!(setting.waste(&format!("{pull} {more} --json")).json()["was_stored"], true);
    }
    setting.waste(&format!("{pull} --fit 1G")).fails(1, "add --replace");
    assert!(snapshot(&dir) == files && setting.hub.requests() == requests);

    // A lost file is written again in the same widths.
    fs::remove_file(dir.join("experts-L1.bin")).unwrap();
    setting.waste(pull).succeeds();
    assert!(snapshot(&dir) == files);

    setting.waste(&format!("{pull} --replace")).fails(0, "replacing openai/gpt-oss-20b");
    assert_eq!(setting.widths("gpt-oss:20b"), setting.widths("src"));
    assert!(setting.waste("list").succeeds().ends_with("gpt-oss:20b\n"));
}

#[test]
fn an_interrupted_pull_goes_on_in_its_own_widths() {
    let setting = Setting::new();
    let dir = setting.sandbox.path(STORED);
    let [uniform, mixed] = [0, 16 << 10].map(|more| format!("--fit {}", setting.least + more));
    for (options, finish) in [
        (mixed.as_str(), "eval gpt-oss --ids 1"),
        (&format!("{uniform} --trunk-bits 4"), "pull gpt-oss"),
        ("--expert-format native --trunk-bits 16", "pull gpt-oss"),
    ] {
        setting.waste(&format!("convert gpt-oss {STORED} {options} --layers 0")).exits(3);
        let begun = snapshot(&dir);
        let written = || dir.join("experts-L0.bin").metadata().unwrap().modified().unwrap();
        let first_written = written();
        setting.waste("pull gpt-oss --fit 1G").fails(1, "as an unfinished conversion");
        assert!(snapshot(&dir) == begun);
        let widths = setting.widths(&format!("src {options}"));
        assert_eq!(setting.widths("gpt-oss"), widths);

        setting.waste(finish).fails(0, "resuming openai/gpt-oss-20b");
        assert_eq!(written(), first_written);
        assert_eq!(setting.widths("gpt-oss"), widths);
        setting.waste("rm gpt-oss:20b").succeeds();
    }
}

#[test]
fn a_conversion_that_wrote_no_weights_binds_to_no_widths() {
    let setting = Setting::new();
    setting.waste(&format!("convert gpt-oss {STORED} --min-free 8000000T")).fails(1, "free space");
    setting.waste("pull gpt-oss --expert-format native").succeeds();
}

#[test]
fn replacing_keeps_work_in_the_same_widths_unless_it_is_of_other_weights() {
    let setting = Setting::new();
    let (dir, mut config) = (setting.sandbox.path(STORED), Shape::TinyGranite.config());
    for (source, experts) in [("other", 3), ("src", 2)] {
        (config["num_hidden_layers"], config["num_local_experts"]) = (2.into(), experts.into());
        config["num_experts_per_tok"] = 1.into();
        let _ = fs::remove_dir_all(setting.sandbox.path(source));
        checkpoint::write_config(&setting.sandbox.path(source), &config);
    }
    for (source, format, is_kept) in [("gpt-oss", "vq2r", true), ("other", "native", false)] {
        let widths = format!("--expert-format {format}");
        setting
            .waste(&format!("convert {source} {STORED} {widths} --effort fast --layers 0"))
            .exits(3);
        let written = || dir.join("experts-L0.bin").metadata().unwrap().modified().unwrap();
        let first_written = written();
        setting.waste(&format!("pull gpt-oss {widths} --replace")).succeeds();
        assert_eq!(written() == first_written, is_kept);
        setting.waste("rm gpt-oss:20b").succeeds();
    }
}

#[test]
fn a_model_that_the_disk_has_no_room_for_is_refused_before_any_weights_are_read() {
    let (setting, mut config) = (Setting::new(), Shape::TinyGranite.config());
    // These experts take hundreds of terabytes.
    (config["intermediate_size"], config["hidden_size"]) = (65_536.into(), 24_576.into());
    (config["num_local_experts"], config["num_hidden_layers"]) = (4096.into(), 64.into());
    fs::write(setting.sandbox.path("src/config.json"), config.to_string()).unwrap();
    for command in ["pull gpt-oss --yes", "run gpt-oss Hi"] {
        setting.waste(command).fails(1, "free; `waste pull gpt-oss:20b --fit SIZE`");
    }
    assert!(!setting.sandbox.path(STORED).exists());
}
