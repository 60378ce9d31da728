//! The commands that scripts read.

use std::fs;

use serde_json::Value;
use waste_model::format::synth::Shape;

use crate::support::{CommandExt, Hub, Sandbox};

fn keys(object: &Value) -> String {
    object.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ")
}

#[test]
fn plan_and_info_keep_the_keys_of_the_c_engine() {
    let sandbox = Sandbox::new();
    let plan = sandbox.waste(&["plan", "m", "--json", "--budget", "1.5 gb", "--ctx", "99"]).json();
    assert!(keys(&plan).starts_with(
        "ctx trunk_bytes state_bytes scratch_bytes min_expert_cache floor_bytes recommended_bytes \
         working_set_bytes physical_ram_bytes usable_ram_bytes budget_bytes expert_cache_bytes"
    ));
    assert_eq!((&plan["ctx"], &plan["budget_bytes"]), (&99.into(), &(3 << 29).into()));
    let short = sandbox.waste(&["plan", "m", "--json", "--budget", "1K"]).exits(1).stdout;
    assert_eq!(serde_json::from_slice::<Value>(&short).unwrap()["expert_cache_bytes"], -1);

    let info = sandbox.waste(&["info", "m", "--json", "--temp", "1"]).json();
    assert_eq!(
        keys(&info),
        "engine arch layers experts top_k hidden params_total params_active quantization \
         expert_cache_bytes sampling eos_ids ctx ctx_grows kv_bits position_bytes \
         context_length chat tools thinking thinking_switch efforts images source"
    );
    assert_eq!((&info["arch"], &info["experts"]), (&"kimi-k3".into(), &16.into()));
}

#[test]
fn a_config_alone_predicts_the_container() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("config.json"), Shape::Tiny.config().to_string()).unwrap();
    let hub = Hub::serve(sandbox.path(""));
    let real = sandbox.waste(&["plan", "m/manifest.json", "--json"]).json();
    for name in ["config.json", ".", "some/model"] {
        let plan =
            sandbox.waste(&["plan", name, "--json"]).env("HF_ENDPOINT", &hub.endpoint).json();
        for key in ["record_bytes", "state_bytes", "expert_bytes_per_token"] {
            assert_eq!(plan[key], real[key]);
        }
        assert!(plan["download_bytes"].is_u64());
    }
    assert!(!sandbox.path("store").exists());
}

#[test]
fn a_config_becomes_a_random_model_or_a_slice_of_one() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("config.json"), Shape::Tiny.config().to_string()).unwrap();
    let banks = |arguments: &[&str]| {
        sandbox.waste(&[&["synth", "config.json", "out"], arguments].concat()).succeeds();
        sandbox.waste(&["run", "out", "Hi", "-n", "2"]).exits(0);
        let manifest = waste_model::format::Manifest::load(sandbox.path("out")).unwrap();
        assert_eq!(manifest.model().arch, "kimi-k3");
        Vec::from_iter(manifest.banks().iter().map(|bank| (bank.layer, bank.experts)))
    };
    assert_eq!(banks(&[]), [(1, 16), (2, 16), (3, 16)]);
    assert_eq!(banks(&["--layers", "2"]), [(0, 16), (1, 16)]);
    assert_eq!(banks(&["--layers", "1", "--experts", "5"]), [(0, 5)]);
}

#[test]
fn a_stored_model_starts_without_the_hub() {
    let sandbox = Sandbox::new();
    let hub = Hub::serve(sandbox.path("nothing"));
    sandbox.waste(&["synth", "tiny", "store/some/model"]).succeeds();
    sandbox
        .waste(&["run", "Some/Model", "Hi", "-n", "1"])
        .env("HF_ENDPOINT", &hub.endpoint)
        .exits(0);
    sandbox
        .waste(&["run", "typo/m.waste", "Hi"])
        .env("HF_ENDPOINT", &hub.endpoint)
        .fails(1, "typo");
    assert_eq!(hub.requests(), 0);
    sandbox
        .waste(&["run", "other/model", "Hi"])
        .env("HF_ENDPOINT", &hub.endpoint)
        .fails(1, "hub id");
}

#[test]
fn a_large_download_needs_consent() {
    let sandbox = Sandbox::new();
    let config = Shape::K3Slice.config().to_string();
    let config = config.replace(r#""num_experts":128"#, r#""num_experts":896"#);
    fs::write(sandbox.path("config.json"), config).unwrap();
    let hub = Hub::serve(sandbox.path(""));
    let mut run = sandbox.waste(&["run", "some/model", "Hi"]);
    run.env("HF_ENDPOINT", &hub.endpoint).fails(2, "needs --yes");
    run.arg("--yes").fails(1, "safetensors");
}

#[test]
fn eval_ranks_the_logits_that_it_dumps() {
    let sandbox = Sandbox::new();
    let args = ["eval", "m", "--ids", "72,105 33", "--dump-logits", "out", "--top-k", "999"];
    let eval = sandbox.waste(&args).arg("--json").json();
    assert_eq!(keys(&eval), "prompt_tokens vocab top");
    let bytes = fs::read(sandbox.path("out")).unwrap();
    let logits: Vec<_> = bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect();
    assert_eq!(logits.len(), 3 * 320);

    let top = eval["top"].as_array().unwrap();
    let field = |row: &Value, key| row[key].as_f64().unwrap();
    for row in top {
        let dumped = f64::from(logits[2 * 320 + field(row, "id") as usize]);
        assert!((dumped - field(row, "logit")).abs() < 1e-4);
    }
    assert!(top.is_sorted_by(|a, b| field(a, "logit") >= field(b, "logit")));
    assert!((top.iter().map(|row| field(row, "prob")).sum::<f64>() - 1.0).abs() < 1e-3);
    assert_eq!(sandbox.waste(&["eval", "m", "Hi!"]).succeeds().lines().count(), 10);
}

#[test]
fn bench_generates_what_it_is_asked_even_if_every_token_ends_a_text() {
    let sandbox = Sandbox::new();
    let path = sandbox.path("m/manifest.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest["config"]["eos_token_id"] = (1..320).collect();
    fs::write(&path, manifest.to_string()).unwrap();
    sandbox.waste(&["seal", "m"]).succeeds();
    assert_eq!(sandbox.waste(&["run", "m", "Hi", "--json"]).json()["finish"], "stop_id");

    let mut bench = sandbox.waste(&["bench", "m", "-n", "5", "--prompt-tokens", "90", "--json"]);
    let bench = bench.env("WASTE_BACKEND", "cpu").env("WASTE_DIRECT", "0").json();
    assert_eq!(
        keys(&bench),
        "tokens tok_per_s experts_hit experts_missed bytes_read direct_io kernels threads \
         prompt_tokens prefill_tok_per_s decode_tok_per_s decode_bytes_per_token \
         lookahead_precision lookahead_accuracy peak_rss_bytes"
    );
    let shown = ["tokens", "prompt_tokens", "direct_io", "kernels", "threads"].map(|k| &bench[k]);
    assert_eq!(serde_json::to_string(&shown).unwrap(), r#"[5,90,false,"portable",1]"#);
}

#[test]
fn a_profile_holds_every_phase_against_a_limit() {
    let sandbox = Sandbox::new();
    let report = sandbox.waste(&["bench", "m", "-n", "3", "--profile", "--json"]).json();
    assert_eq!(
        keys(&report["limits"]),
        "disk_gb_per_s memory_gb_per_s int8_gop_per_s f32_gflop_per_s int16_gop_per_s"
    );
    for part in ["prefill", "decode"] {
        let phases = &report[part]["phases"];
        assert_eq!(
            keys(phases),
            "embedding trunk attention hyper indexer routing experts waiting rows head other"
        );
        assert!(phases["experts"]["share"].is_number() && phases["waiting"]["share"].is_null());
        assert!(phases["experts"]["bytes_per_token"].as_u64() > Some(0));
    }
    let text = sandbox.waste(&["bench", "m", "-n", "1", "--profile"]).succeeds();
    assert_eq!(text.matches("of disk").count(), 1, "no token was decoded: {text}");
}

#[test]
fn a_model_is_at_no_distance_from_itself() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("text"), "The tide comes in twice a day. ".repeat(3)).unwrap();
    let args = ["perplexity", "m", "--file", "text", "--ctx", "16", "--chunks", "2", "--json"];
    let score = sandbox.waste(&args).args(["--base", "m", "--precision", "exact"]).json();
    assert_eq!(keys(&score), "tokens perplexity base_perplexity kl top1 kv_bits");
    assert_eq!(["tokens", "kl", "top1"].map(|key| score[key].as_f64().unwrap()), [14.0, 0.0, 1.0]);
    assert_eq!(score["perplexity"], score["base_perplexity"]);
    assert_eq!(keys(&sandbox.waste(&args).json()), "tokens perplexity kv_bits");
}

#[test]
fn the_base_of_a_perplexity_keeps_32_bits_whatever_the_model_has() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("text"), "The tide comes in twice a day. ".repeat(3)).unwrap();
    let args = ["perplexity", "m", "--file=text", "--ctx=32", "--base=m", "--precision=exact"];
    let [wide, narrow] =
        ["32", "8"].map(|bits| sandbox.waste(&args).args(["--json", "--kv-bits", bits]).json());
    assert!(wide["kv_bits"] == 32 && narrow["kv_bits"] == 8);
    assert_eq!(narrow["base_perplexity"], wide["perplexity"]);
    assert_ne!(narrow["perplexity"], wide["perplexity"]);
}

#[test]
fn a_preference_for_cached_experts_is_announced_and_measured_against_a_base_without_it() {
    let sandbox = Sandbox::new();
    sandbox
        .waste(&["run", "m", "Hi", "-n=1", "-q", "--prefer-cached=0.5"])
        .fails(0, "0.5 is lossy");
    sandbox.waste(&["synth", "tiny-granite", "g"]).succeeds();
    fs::write(sandbox.path("text"), "The tide comes in twice a day. ".repeat(3)).unwrap();
    let args = ["perplexity", "g", "--file=text", "--ctx=32", "--base=g", "--precision=exact"];
    let [plain, preferring] = ["--chunk=1", "--prefer-cached=10"]
        .map(|how| sandbox.waste(&args).args(["--json", "--expert-cache=150K", how]).json());
    assert_eq!(preferring["base_perplexity"], plain["base_perplexity"]);
    assert!(plain["kl"].as_f64() < preferring["kl"].as_f64(), "{plain} {preferring}");
    let whole = sandbox.waste(&args).args(["--json", "--expert-cache=1G", "--chunk=1"]).json();
    assert!(whole["bytes_read"].as_u64() < plain["bytes_read"].as_u64(), "{whole} {plain}");
}

#[test]
fn variables_ask_for_routes_and_a_profile() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.waste(&["run", "m", "ab", "--raw", "-n", "2"]);
    run.env("WASTE_DUMP_ROUTE", "routes").env("WASTE_PROFILE", "1").fails(0, "attention");
    let routes = fs::read_to_string(sandbox.path("routes")).unwrap();
    let layers =
        sandbox.waste(&["info", "m", "--json"]).json()["layers"].as_u64().unwrap() as usize;
    assert_eq!(routes.lines().count(), 3 * (layers - 1));
    assert!(routes.lines().all(|line| line.split(' ').count() == 2 + 3 * 4), "{routes}");
    let last = routes.lines().last().unwrap();
    assert!(last.starts_with(&format!("2 {} ", layers - 1)) && last.ends_with(" -1 -1 -1 -1"));
}

#[test]
fn version_names_the_kernels() {
    let version = Sandbox::new().waste(&["version"]).env("WASTE_BACKEND", "cpu").succeeds();
    assert!(version.starts_with("WASTE ") && version.contains("backend portable"), "{version}");
}

#[test]
fn help_lists_only_what_a_command_uses() {
    let sandbox = Sandbox::new();
    let [run, plan] = ["run", "plan"].map(|command| sandbox.waste(&[command, "--help"]).succeeds());
    assert!(run.contains("--temp") && run.contains("--no-thinking"));
    assert!(plan.contains("--budget") && !plan.contains("--temp"));
}

#[test]
fn measuring_predicts_a_speed_for_each_budget_and_leaves_nothing_behind() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("config.json"), Shape::TinyGranite.config().to_string()).unwrap();
    let plan = sandbox.waste(&["plan", "config.json", "--measure", "--json"]).json();
    let speeds = plan["speeds"].as_array().unwrap();
    let decode = speeds.iter().map(|row| row["decode_tok_per_s"].as_f64().unwrap());
    assert!(
        speeds.len() >= 3 && decode.clone().is_sorted() && decode.clone().all(|rate| rate > 0.0)
    );
    assert_eq!(speeds[0]["budget_bytes"], plan["streaming_floor_bytes"]);
    let automatic = speeds.iter().find(|row| row["name"] == "automatic").unwrap();
    let [ours, table] = [&plan["verdict"], automatic].map(|row| row["decode_tok_per_s"].as_f64());
    assert!(plan["verdict"]["measured"] == true && (ours.unwrap() - table.unwrap()).abs() < 1e-3);
    assert_eq!(fs::read_dir(sandbox.path("store")).unwrap().count(), 0);
    sandbox.waste(&["plan", "m", "--measure", "--drive=absent"]).fails(1, "absent");
}

#[test]
fn a_scorecard_has_every_row_and_leaves_nothing_behind() {
    let (sandbox, mut config) = (Sandbox::new(), Shape::TinyGranite.config());
    // This shortens the prompt.
    config["max_position_embeddings"] = 60.into();
    fs::write(sandbox.path("config.json"), config.to_string()).unwrap();
    let report = sandbox.waste(&["scorecard", "config.json", "--threads=1", "--json"]).json();
    let slice = &report["slices"][0];
    assert!(slice["model"] == "config.json" && slice["layers"] == 3 && slice["experts"] == 8);
    for work in ["cached", "streamed", "throttled", "prefill"] {
        assert!(slice[work]["tok_per_s"].as_f64() > Some(0.0), "{work}: {report}");
        assert!(slice[work]["share"].is_f64(), "{work}: {report}");
    }
    assert!(slice["throttled"]["disk_gb_per_s"].as_f64() <= Some(0.5));
    assert!((0.0..=1.0).contains(&slice["one_thread_share"].as_f64().unwrap()));
    assert!(report["threads"] == 1 && report["baseline"].is_null());
    assert_eq!(fs::read_dir(sandbox.path("store")).unwrap().count(), 0);

    sandbox.waste(&["scorecard", "config.json", "--drive=absent"]).fails(1, "absent");
    sandbox.waste(&["scorecard", "--baseline=./absent"]).fails(1, "--baseline");
}

#[test]
fn a_streamed_trunk_a_lost_mirror_and_fewer_experts_are_announced_once() {
    let sandbox = Sandbox::new();
    let budget =
        sandbox.waste(&["plan", "m", "--json"]).json()["streaming_floor_bytes"].to_string();
    let run = ["run", "m", "Hi", "-n=4"];
    sandbox.waste(&run).args(["--budget", &budget]).fails(1, "--stream-trunk");
    let expected = sandbox.waste(&run).succeeds();
    let refusal = sandbox.waste(&run).args(["--budget=1K", "--stream-trunk"]).exits(1).stderr;
    assert!(!String::from_utf8_lossy(&refusal).contains("--stream-trunk"));
    let streamed = sandbox.waste(&run).args(["--budget", &budget, "--stream-trunk"]).exits(0);
    let mirrored = sandbox.waste(&run).args(["--mirror=absent", "--mirror=m"]).exits(0);
    for (output, word) in [(streamed, "streaming the trunk"), (mirrored, "without this copy")] {
        assert_eq!(output.stdout, expected.as_bytes());
        assert_eq!(String::from_utf8_lossy(&output.stderr).matches(word).count(), 1);
    }
    sandbox.waste(&run).args(["-q", "--experts-per-token=2"]).fails(0, "2 of the 4 experts");
    sandbox.waste(&run).arg("--experts-per-token=5").fails(1, "more than the 4");
}

#[test]
fn the_model_s_sampling_is_shown_and_options_override_it_singly() {
    let sandbox = Sandbox::new();
    let run = |options: &[&str]| {
        let mut command = sandbox.waste(&["run", "m", "hi", "-n", "8", "--seed", "1", "--json"]);
        command.args(options).json()["ids"].take()
    };
    let (greedy, sampled) = (run(&[]), run(&["--temp", "1.3", "--top-k", "20"]));
    let narrowed = run(&["--temp", "1.3", "--top-k", "2"]);
    assert!(greedy != sampled && sampled != narrowed);

    let config = r#"{"temperature": 1.3, "top_k": 20, "eta_cutoff": 0.1}"#;
    std::fs::write(sandbox.path("m/generation_config.json"), config).unwrap();
    assert_eq!(
        [run(&["--temp", "0"]), run(&[]), run(&["--top-k", "2"])],
        [greedy, sampled, narrowed]
    );
    let shown = sandbox.waste(&["info", "m"]).succeeds();
    assert!(shown.contains("temperature 1.3, top-k 20; not applied: eta_cutoff"), "{shown}");
    assert_eq!(sandbox.waste(&["info", "m", "--json"]).json()["sampling"]["temperature"], 1.3);

    let spelled = run(&["--min-p=0.6", "--repeat-penalty=0.1", "--repeat-last-n", "-1"]);
    let config = r#"{"temperature": 1.3, "top_k": 20, "min_p": 0.6, "repetition_penalty": 0.1}"#;
    let plain = run(&[]);
    std::fs::write(sandbox.path("m/generation_config.json"), config).unwrap();
    assert_ne!(spelled, plain);
    assert_eq!([run(&[]), run(&["--min-p=0", "--repeat-penalty=1"])], [spelled, plain]);
}
