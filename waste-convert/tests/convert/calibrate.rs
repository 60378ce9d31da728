use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;
use waste_convert::{Experts, Options, Source, Stage, TrunkBits, convert, verify};
use waste_format::synth::{self, Shape};
use waste_format::{Container, Role};
use waste_model::{Logits, Model, Observer, Precision, Segment};

use crate::quantized::FP8;
use crate::release::Release;
use crate::support::{options, relative_error, run};
use crate::{Lossy, assert_refused, fast, snapshot};

/// A K3 of three layers, with dense matrices large enough to be quantized and a token for each byte.
fn source() -> TempDir {
    let mut config = Shape::Tiny.config();
    config["intermediate_size"] = 512.into();
    config["num_experts"] = 6.into();
    config["num_hidden_layers"] = 3.into();
    config["linear_attn_config"]["kda_layers"] = [1, 2].into();
    config["linear_attn_config"]["full_attn_layers"] = [3].into();
    source_for(&config)
}

/// A release of `config`, with a token for each byte.
fn source_for(config: &Value) -> TempDir {
    source_with(config, |_| {})
}

fn source_with(config: &Value, change: impl FnOnce(&mut Release)) -> TempDir {
    let mut release = Release::new(config.clone(), Dtype::BF16, Dtype::BF16);
    // Norms of 1 let every layer count.
    let model = waste_format::Model::from_config(config).unwrap();
    for norm in model.tensors().into_iter().filter(|tensor| tensor.role == Role::Norm) {
        release.tensors.get_mut(&norm.name).unwrap().2 = [0x80, 0x3F].repeat(norm.elements());
    }
    change(&mut release);
    with_tokenizer(release.write(2), config)
}

pub fn with_tokenizer(source: TempDir, config: &Value) -> TempDir {
    let random = TempDir::new().unwrap();
    synth::write(random.path(), config, &Shape::Tiny.settings(), 1).unwrap();
    fs::copy(random.path().join("tokenizer.model"), source.path().join("tiktoken.model")).unwrap();
    source
}

fn text(numbers: std::ops::Range<u32>) -> String {
    numbers.map(|n| format!("{} ", n * n)).collect()
}

pub fn calibrated(mut options: Options) -> Options {
    options.calibration = Some(text(1000..1150));
    options
}

/// The logits of a text that calibration has not seen.
fn logits(source: &TempDir, options: &Options) -> Vec<f32> {
    struct All(Vec<f32>);
    impl Observer for All {
        fn logits(&mut self, _: usize, _: usize, logits: &[f32]) {
            self.0.extend(logits);
        }
    }
    let (out, mut all) = (TempDir::new().unwrap(), All(Vec::new()));
    run(source, &out, options).unwrap();
    let exact = waste_model::Options::default().precision(Precision::Exact).context(128);
    let model = Model::open(&out, &exact).unwrap();
    let ids: Vec<u32> = text(2000..2012).bytes().map(u32::from).collect();
    let mut session = model.session().unwrap();
    model.forward(&mut [Segment::new(&mut session, &ids).logits(Logits::All)], &mut all).unwrap();
    all.0
}

#[test]
fn experts_and_trunk_each_come_closer_to_the_lossless_model() {
    let source = source();
    let exact = logits(&source, &options(|options| options.lossless = true));
    for (experts, bits) in [
        (Experts::Vq3r, TrunkBits::Sixteen),
        (Experts::T3, TrunkBits::Sixteen),
        (Experts::Native, TrunkBits::Four),
    ] {
        let mut plain = fast();
        (plain.experts, plain.trunk_bits) = (experts, Some(bits));
        let [plain, fitted] = [&plain, &calibrated(plain.clone())]
            .map(|options| relative_error(&exact, &logits(&source, options)));
        assert!(fitted < 0.8 * plain, "{experts:?}, {bits:?}: {fitted} against {plain}");
    }
}

#[test]
fn a_t4_trunk_comes_closer_at_widths_that_are_no_multiple_of_32() {
    // The experts are zeros, so all the error is the trunk's. Its queries take three bands.
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": 136, "vocab_size": 270,
        "num_attention_heads": 13, "num_key_value_heads": 1, "head_dim": 40, "num_experts": 2,
        "num_experts_per_tok": 2, "moe_intermediate_size": 24,
    });
    let source = source_with(&config, |release| {
        let experts = release.tensors.iter_mut().filter(|(name, _)| name.contains(".experts."));
        experts.for_each(|(_, tensor)| tensor.2.fill(0));
    });
    let exact = logits(&source, &options(|options| options.lossless = true));
    let plain = options(|options| options.trunk_bits = Some(TrunkBits::Four));
    let [one, three] = [1, 3].map(|threads| {
        let mut options = calibrated(plain.clone());
        options.threads = threads;
        logits(&source, &options)
    });
    assert!(one == three);
    let [plain, fitted] = [logits(&source, &plain), one].map(|got| relative_error(&exact, &got));
    assert!(fitted < 0.8 * plain, "{fitted} against {plain}");
}

#[test]
fn the_projections_of_gated_delta_net_are_fitted_too() {
    // Only they are large enough to be quantized.
    let source = source_for(&json!({
        "model_type": "qwen3_next", "num_hidden_layers": 1, "hidden_size": 128, "vocab_size": 270,
        "linear_num_key_heads": 2, "linear_key_head_dim": 32,
        "linear_num_value_heads": 8, "linear_value_head_dim": 32,
        "num_experts": 2, "num_experts_per_tok": 2,
        "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    }));
    let exact = logits(&source, &options(|options| options.lossless = true));
    let mut plain = fast();
    (plain.experts, plain.trunk_bits) = (Experts::Native, Some(TrunkBits::Four));
    let [plain, fitted] = [&plain, &calibrated(plain.clone())]
        .map(|options| relative_error(&exact, &logits(&source, options)));
    assert!(fitted < 0.8 * plain, "{fitted} against {plain}");
}

/// Converts until the `reports`th report of layer `stop`, and returns the layers that it worked on.
fn run_until(
    source: &TempDir,
    out: &Path,
    options: &Options,
    stop: usize,
    reports: usize,
) -> Vec<usize> {
    let mut layers = Vec::new();
    let result = convert(&Source::Folder(source.path().into()), out, options, |progress| {
        if let Stage::Experts { layer, .. } = progress.stage {
            layers.push(layer);
        }
        let is_over = layers.iter().filter(|&&layer| layer == stop).count() >= reports;
        if is_over { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    assert_eq!(result.is_ok(), Container::open(out).is_ok());
    layers.dedup();
    layers
}

in_both_formats!(interruptions_give_the_same_bytes_and_a_repair_redoes_one_bank);
fn interruptions_give_the_same_bytes_and_a_repair_redoes_one_bank(lossy: Lossy) {
    let (source, whole, out) = (source(), TempDir::new().unwrap(), TempDir::new().unwrap());
    let mut options = calibrated(lossy());
    let is_rvq = options.experts == Experts::Vq3r;
    options.trunk_bits = Some(if is_rvq { TrunkBits::Three } else { TrunkBits::Four });
    run(&source, &whole, &options).unwrap();
    let whole = snapshot(&whole);
    assert!(!whole.keys().any(|name| name.starts_with("activations")));

    // The first stop comes when one of the three dense matrices has been refitted.
    for (threads, stop, reports, layers) in
        [(1, 0, 6, &[0][..]), (3, 2, 5, &[0, 1, 2]), (2, 3, 1, &[2])]
    {
        options.threads = threads;
        assert_eq!(run_until(&source, out.path(), &options, stop, reports), layers);
    }
    assert!(snapshot(&out) == whole);

    // The text passes through the finished trunk, so only that one bank is read and written.
    fs::remove_file(out.path().join("experts-L1.bin")).unwrap();
    assert_eq!(run_until(&source, out.path(), &options, 3, 1), [0, 1]);
    let changed = snapshot(&out).into_iter().filter(|(name, bytes)| whole[name] != *bytes);
    assert_eq!(
        changed.map(|(name, _)| name).collect::<Vec<_>>(),
        ["experts-L1.bin", "manifest.json"]
    );
    options.calibration = Some(text(1001..1151));
    assert_refused(run(&source, &out, &options), "calibrated on a text of 1200 tokens");
}

#[test]
fn a_calibration_that_cannot_work_is_refused_and_replaces_nothing() {
    let (source, out) = (source(), TempDir::new().unwrap());
    run(&source, &out, &fast()).unwrap();
    let (before, mut short) = (snapshot(&out), fast());
    short.replace = true;
    short.calibration = Some("too short".into());
    assert_refused(run(&source, &out, &short), "has 9 tokens, and needs at least 1024");
    let native = calibrated(options(|options| options.experts = Experts::Native));
    assert_refused(run(&source, &out, &native), "needs quantized experts");
    fs::remove_file(source.path().join("tiktoken.model")).unwrap();
    assert_refused(run(&source, TempDir::new().unwrap(), &calibrated(fast())), "has no tokenizer");
    assert!(snapshot(&out) == before);
}

#[test]
fn a_scaled_source_calibrates_with_quantized_or_exact_experts() {
    let mut release = Release::quantized(FP8, Value::Null);
    let mut wide = release.config.clone();
    (wide["vocab_size"], wide["head_dim"]) =
        (Shape::Tiny.config()["vocab_size"].clone(), 128.into());
    let trunk = Release::new(wide.clone(), Dtype::BF16, Dtype::BF16).tensors;
    release.tensors.extend(trunk.into_iter().filter(|(name, _)| !name.contains(".experts.")));
    release.config = wide;
    release.quantize("model.layers.0.self_attn.q_proj", FP8, 0);
    release.fuse();
    let source = with_tokenizer(release.write(2), &release.config);
    for experts in [Experts::T3, Experts::Vq3r, Experts::Native] {
        let (mut options, out) = (calibrated(fast()), TempDir::new().unwrap());
        (options.experts, options.trunk_bits) = (experts, Some(TrunkBits::Four));
        run(&source, &out, &options).unwrap();
        let verdict = verify(&out, Some(source.path()), |_, _| ControlFlow::Continue(())).unwrap();
        assert_eq!(verdict.damage, []);
    }
}

#[test]
fn layers_of_different_widths_are_calibrated() {
    let mut config = Shape::TinyGranite.config();
    (config["intermediate_size"], config["num_local_experts"]) = (352.into(), 4.into());
    let source = source_for(&config);
    let exact = logits(&source, &options(|o| o.lossless = true));
    let plain = crate::fit::between(&source);
    let error = |options| relative_error(&exact, &logits(&source, &options));
    assert!(error(calibrated(plain.clone())) < error(plain));
}
