//! What is particular to trellis codes: the T4 trunk, and where it is chosen.

use std::fs;

use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;
use waste_convert::{Experts, Options, Source, Stage, TrunkBits, estimate};
use waste_format::synth::{self, Shape};
use waste_format::{ExpertFormat, Storage, Trellis};

use crate::release::Release;
use crate::resume::run_until;
use crate::snapshot;
use crate::support::{experts, options, relative_error, run, t4_matrix, tensor};

#[test]
fn a_4_bit_trunk_is_t4_only_beside_trellis_experts_and_never_in_kv_b() {
    let (source, mut config) = (TempDir::new().unwrap(), Shape::Tiny.config());
    (config["kv_lora_rank"], config["intermediate_size"]) = (1024.into(), 512.into());
    fs::write(source.path().join("config.json"), config.to_string()).unwrap();
    for (experts, storage, version) in [
        (Experts::Auto, Storage::T4, 2),
        (Experts::T2, Storage::T4, 2),
        (Experts::Vq3r, Storage::Q4G, 0),
        (Experts::Vq4p, Storage::Q4G, 0),
    ] {
        let options = options(|o| (o.experts, o.trunk_bits) = (experts, Some(TrunkBits::Four)));
        let manifest = estimate(&Source::resolve(&source).unwrap(), &options).unwrap().manifest;
        let storage_of = |part: &str| {
            manifest.trunk().iter().find(|entry| entry.name.contains(part)).unwrap().storage
        };
        assert_eq!((storage_of("mlp.up_proj"), manifest.format_version()), (storage, version));
        assert_eq!(storage_of("kv_b_proj"), Storage::Q4G);
    }
}

/// It is no multiple of 32.
const WIDTH: usize = 1048;
/// Repeating a prime number of weights is quick, and gives no two rows the same.
const PERIOD: usize = 100_003;
const PROJECTIONS: [&str; 2] =
    ["model.layers.0.self_attn.q_proj.weight", "model.layers.0.self_attn.o_proj.weight"];

/// A release with this many queries, whose [`PROJECTIONS`] repeat the tensor `pattern`.
fn release(queries: usize) -> Release {
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": WIDTH, "vocab_size": 8,
        "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8, "num_experts": 2,
        "num_experts_per_tok": 1, "moe_intermediate_size": 24,
    });
    let mut release = Release::new(config, Dtype::BF16, Dtype::BF16);
    release.config["num_attention_heads"] = (queries / 8).into();
    release.add("pattern", &[PERIOD], Dtype::BF16);
    let mut bytes = release.tensors.remove("pattern").unwrap().2.repeat(88);
    bytes.truncate(2 * WIDTH * queries);
    for (name, shape) in PROJECTIONS.into_iter().zip([[queries, WIDTH], [WIDTH, queries]]) {
        release.tensors.insert(name.into(), (Dtype::BF16, shape.into(), bytes.clone()));
    }
    release
}

fn on(threads: usize) -> Options {
    options(|o| (o.trunk_bits, o.threads) = (Some(TrunkBits::Four), threads))
}

#[test]
fn a_t4_trunk_of_several_bands_resumes_to_the_same_bytes_on_any_threads() {
    let (source, whole, out) =
        (release(264).write(1), TempDir::new().unwrap(), TempDir::new().unwrap());
    run(&source, &whole, &on(1)).unwrap();
    let last = run_until(&source, out.path(), &on(2), |progress| progress.done > 1 << 19);
    assert_eq!(last.stage, Stage::Trunk);
    run(&source, &out, &on(3)).unwrap();
    assert!(snapshot(&whole) == snapshot(&out));
}

#[test]
fn the_chunks_of_a_large_t4_tensor_start_on_bands() {
    // A chunk has 8,192 rows of the queries, or 1,024 of the output.
    let (release, out) = (release(8296), TempDir::new().unwrap());
    let container = run(release.write(1), &out, &on(3)).unwrap();
    let (trunk, pattern) = (fs::read(container.trunk_path()).unwrap(), &release.values["pattern"]);
    for (name, chunk) in PROJECTIONS.into_iter().zip([8192, 1024]) {
        let matrix = t4_matrix(container.manifest().find(name).unwrap(), &trunk);
        for row in (250..264).chain(chunk - 8..chunk + 8).chain([matrix.rows - 1]) {
            let exact = (0..matrix.cols).map(|col| pattern[(row * matrix.cols + col) % PERIOD]);
            let error = relative_error(&Vec::from_iter(exact), &matrix.row(row));
            // The first rows of a band have fewer levels to choose from.
            let bound = if row % 256 < 5 { 0.15 } else { 0.1 };
            assert!(error < bound, "{name}, row {row}: {error}");
        }
    }
}

#[test]
fn random_matrices_are_centred_and_keep_the_variance() {
    for code in [Trellis::T2, Trellis::T3, Trellis::T4] {
        let (dir, shape) = (TempDir::new().unwrap(), Shape::TinyLinear);
        let settings =
            shape.settings().with_experts(ExpertFormat::Trellis(code)).with_trunk(Storage::T4);
        let container = synth::write(&dir, &shape.config(), &settings, 3).unwrap();
        let query = container.model().layers[0].attention.tensors()[0];
        assert_eq!(container.manifest().entry(query).storage, Storage::T4);
        let trunk = fs::read(container.trunk_path()).unwrap();
        let gate = experts(&container, 1).swap_remove(0);
        let width = container.manifest().record_layout().width();
        for (weights, cols) in [(tensor(&container, &trunk, query), query.cols()), (gate, width)] {
            let mean = weights.iter().sum::<f32>() / weights.len() as f32;
            let gain = weights.iter().map(|w| w * w).sum::<f32>() / (weights.len() / cols) as f32;
            assert!(mean.abs() < 0.004 && (gain - 1.0).abs() < 0.1, "{code:?}: {mean} {gain}");
        }
    }
}
