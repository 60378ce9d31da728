//! `--gpu`, on the adapter that `WASTE_TEST_GPU` names or else on the first.

use waste_model::testing::gpu_name;

use crate::support::{CommandExt, Sandbox};

#[test]
fn version_plan_and_bench_show_the_device() {
    let Some(name) = gpu_name(std::env::var("WASTE_TEST_GPU").ok()) else { return };
    let sandbox = Sandbox::new();
    let version = sandbox.waste(&["version"]).succeeds();
    assert!(version.lines().skip(1).any(|line| line.starts_with("GPU: ") && line.contains(&name)));
    let plan = sandbox.waste(&["plan", "m"]).env("WASTE_GPU", name.to_uppercase()).succeeds();
    assert!(plan.contains(&name) && plan.contains("experts in VQ3R"), "{plan}");
    let off =
        sandbox.waste(&["plan", "m", "--json", "--gpu", "off"]).env("WASTE_GPU", &name).json();
    assert!(off["gpu"].is_null());
    let tight = sandbox.waste(&["plan", "m", "--gpu", &name, "--budget", "100M"]).exits(1);
    assert!(String::from_utf8_lossy(&tight.stdout).contains("--gpu off"));

    let bench = ["bench", "m", "--json", "-n", "3", "--prompt-tokens", "20", "--gpu", &name];
    let output = sandbox.waste(&bench).exits(0);
    assert!(String::from_utf8_lossy(&output.stderr).contains("VQ3R, which stay on the CPU"));
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["gpu"]["device"]["name"].as_str().unwrap().contains(&name));
    assert!(
        ["prefill", "decode"].iter().all(|part| report["gpu"][part]["products"].as_u64() > Some(0))
    );
    sandbox
        .waste(&["plan", "m", "--gpu", &name])
        .env("WASTE_GPU_BUDGET", "1M")
        .fails(1, "at least");
}

#[test]
fn many_batches_stay_within_the_least_budget() {
    let Some(name) = gpu_name(std::env::var("WASTE_TEST_GPU").ok()) else { return };
    let sandbox = Sandbox::new();
    sandbox.waste(&["synth", "tiny", "t3", "--expert-format", "t3"]).succeeds();
    let flags = ["t3", "--json", "--gpu", &name, "--chunk", "20"];
    let floor = sandbox.waste(&["plan"]).args(flags).json()["floor_bytes"].as_u64().unwrap();
    let bench = ["bench", "-n", "4", "--prompt-tokens", "200", "--budget", &floor.to_string()];
    let report = sandbox.waste(&bench).args(flags).json();
    assert!(report["peak_rss_bytes"].as_u64().unwrap() <= floor, "{report}");
    assert!(report["gpu"]["prefill"]["experts"].as_u64() > Some(100), "{report}");
}

#[cfg(target_os = "linux")]
#[test]
fn without_a_driver_auto_runs_as_before_and_a_name_is_refused() {
    let sandbox = Sandbox::new();
    let eval = |gpu| {
        let mut command = sandbox.waste(&["eval", "m", "Hello", "--gpu", gpu]);
        command.env("VK_ICD_FILENAMES", sandbox.path("no-driver.json"));
        command
    };
    let auto = eval("auto").exits(0);
    assert_eq!(auto.stdout, eval("off").exits(0).stdout);
    assert!(String::from_utf8_lossy(&auto.stderr).contains("using the CPU alone"));
    eval("llvmpipe").fails(1, "gpu: ");
    eval(" ").fails(2, "--gpu");
    eval("off").env("WASTE_GPU_BUDGET", "much").fails(2, "WASTE_GPU_BUDGET");
}
