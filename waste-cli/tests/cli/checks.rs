//! The checks of weights, and accepting a deliberate edit.

use std::fs;

use serde_json::Value;

use crate::support::{CommandExt, Sandbox};

const EVAL: [&str; 4] = ["eval", "m", "Hello", "--json"];

/// Flips a bit among the weights of every expert of one layer.
fn damage_experts(sandbox: &Sandbox) {
    let record = sandbox.waste(&["plan", "m", "--json"]).json()["record_bytes"].as_u64().unwrap();
    let path = sandbox.path("m/experts-L1.bin");
    let mut bank = fs::read(&path).unwrap();
    bank.chunks_mut(record as usize).for_each(|record| record[1000] ^= 1);
    fs::write(path, bank).unwrap();
}

#[test]
fn a_damaged_expert_is_used_only_with_no_verify() {
    let sandbox = Sandbox::new();
    damage_experts(&sandbox);
    sandbox.waste(&EVAL).fails(1, "experts-L1.bin");
    sandbox.waste(&EVAL).arg("--verify").fails(1, "experts-L1.bin");
    sandbox.waste(&EVAL).arg("--no-verify").succeeds();
    // A flag wins over a variable.
    sandbox.waste(&EVAL).arg("--no-verify").env("WASTE_VERIFY", "1").succeeds();
    sandbox.waste(&EVAL).args(["--no-verify", "--verify"]).fails(2, "cannot be used with");
}

#[test]
fn sealing_accepts_an_edit_of_the_manifest_or_the_tokenizer() {
    let sandbox = Sandbox::new();
    let before = sandbox.waste(&EVAL).json();
    let path = sandbox.path("m/manifest.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest["config"]["rms_norm_eps"] = 0.5.into();
    fs::write(&path, manifest.to_string()).unwrap();
    sandbox.waste(&EVAL).fails(1, "waste seal");
    assert_eq!(sandbox.waste(&["seal", "m", "--json"]).json()["path"], "m");
    assert_ne!(sandbox.waste(&EVAL).json(), before);

    let path = sandbox.path("m/specials.json");
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("[BOS]", "[START]")).unwrap();
    sandbox.waste(&EVAL).fails(1, "waste seal");
    sandbox.waste(&["seal", "m"]).succeeds();
    sandbox.waste(&EVAL).succeeds();
    sandbox.waste(&["verify", "m"]).succeeds();
}

#[test]
fn sealing_never_vouches_for_damaged_weights() {
    let sandbox = Sandbox::new();
    damage_experts(&sandbox);
    sandbox.waste(&["seal", "m"]).succeeds();
    sandbox.waste(&EVAL).fails(1, "experts-L1.bin");
    sandbox.waste(&["seal", "absent.waste"]).fails(1, "absent.waste");
}
