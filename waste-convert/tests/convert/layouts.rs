//! The names and arrangements that a checkpoint may give its tensors, and shards that are not used.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use half::bf16;
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;
use waste_convert::{Download, DownloadOptions, Error, Reclaim, Stage, verify};
use waste_format::read_json;
use waste_format::synth::Shape;

use crate::hub::{fetch, id, through};
use crate::mock::{Behaviour, Hub};
use crate::quantized::FP8;
use crate::release::{Release, layer_of};
use crate::resume::run_until;
use crate::support::{experts, run};
use crate::{assert_refused, copy, native, snapshot};

/// The files of a container that hold its weights.
fn weights(dir: impl AsRef<Path>) -> Vec<(String, Vec<u8>)> {
    snapshot(dir).into_iter().filter(|(name, _)| name.ends_with(".bin")).collect()
}

fn converted(release: &Release) -> Vec<(String, Vec<u8>)> {
    let out = TempDir::new().unwrap();
    run(release.write(2), &out, &native()).unwrap();
    weights(&out)
}

/// Converts `release` from a hub, layer by layer from partial folders, and with an interruption
/// while reclaiming. Each way must give the `expected` weights.
fn assert_converts_every_way(release: &Release, expected: &[(String, Vec<u8>)]) {
    let in_experts = |name: &str| layer_of(name).filter(|_| name.contains(".experts."));
    let source = release.deal(3, |_, name| in_experts(name).unwrap_or(2));
    let [fetched, joined, reclaimed] = [(); 3].map(|()| TempDir::new().unwrap());

    let hub = Hub::start(source.path(), |_, _| Behaviour::Serve);
    fetch(fetched.path(), &through(&hub)).unwrap();
    assert!(weights(&fetched) == expected);
    // Each byte is read once, apart from a sample and from scales that two reads share.
    let shard = fs::metadata(source.path().join("part-0.safetensors")).unwrap().len() as usize;
    let reads = hub.take_log().into_iter().filter(|r| r.path == "/part-0.safetensors");
    let sizes: Vec<_> =
        reads.filter_map(|r| r.range).map(|(first, last)| last + 1 - first).collect();
    assert!(sizes.iter().sum::<usize>() <= shard + (shard / 2 + 1).min(1 << 16));
    assert!(
        sizes.iter().all(|&size| size <= (shard / 2).max(1 << 16)),
        "a stack is read by expert"
    );
    let verdict = verify(&fetched, Some(source.path()), |_, _| ControlFlow::Continue(()));
    assert_eq!(verdict.unwrap().comparison.unwrap().experts.worst, 0.0);

    for layer in 0..2 {
        let (own, mut options) = (TempDir::new().unwrap(), native());
        copy(&source, &own);
        fs::remove_file(own.path().join(format!("part-{}.safetensors", 1 - layer))).unwrap();
        options.layers = Some([layer].into_iter().collect());
        let result = run(&own, &joined, &options);
        assert!(layer == 1 || matches!(result, Err(Error::Unfinished { .. })));
    }
    let mut only_finish = native();
    only_finish.layers = Some(waste_convert::Layers::default());
    run(&source, &joined, &only_finish).unwrap();
    assert!(weights(&joined) == expected);

    let mut options = native();
    options.reclaim = Reclaim::On;
    run_until(&source, reclaimed.path(), &options, |progress| {
        matches!(progress.stage, Stage::Experts { layer: 1, .. })
    });
    assert!(!source.path().join("part-0.safetensors").exists());
    run(&source, &reclaimed, &options).unwrap();
    assert!(weights(&reclaimed) == expected);
}

#[test]
fn fused_fp8_experts_convert_every_way() {
    let mut release = Release::quantized(FP8, Value::Null);
    let expected = converted(&release);
    release.fuse();
    assert_converts_every_way(&release, &expected);
}

/// The experts are square, as the real ones are, so no shape shows whether they are transposed.
#[test]
fn alternating_rows_are_parted_in_mxfp4_and_in_transposed_floats() {
    const SIDE: usize = 96;
    let config = json!({
        "model_type": "gpt_oss", "num_hidden_layers": 2, "hidden_size": SIDE, "vocab_size": 8,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "num_local_experts": 6,
        "num_experts_per_tok": 1, "intermediate_size": SIDE,
    });
    let stack = |layer: usize, name: &str| format!("model.layers.{layer}.mlp.experts.{name}");
    for dtype in [Dtype::U8, Dtype::BF16, Dtype::F32] {
        let mut release = Release::new(config.clone(), Dtype::BF16, Dtype::BF16);
        for (name, rows) in [("gate_up_proj", 2 * SIDE), ("down_proj", SIDE)] {
            for name in [stack(0, name), stack(1, name)] {
                release.tensors.remove(&name);
                release.add(&name, &[6 * rows, SIDE], Dtype::U8);
                let [blocks, scales] = ["packed", "scale"]
                    .map(|end| release.tensors.remove(&format!("{name}_{end}")).unwrap().2);
                let transposed = release.values[&name].chunks(rows * SIDE).flat_map(|matrix| {
                    (0..rows * SIDE).map(move |i| matrix[i % rows * SIDE + i / rows])
                });
                let bytes = match dtype {
                    Dtype::BF16 => {
                        transposed.flat_map(|w| bf16::from_f32(w).to_le_bytes()).collect()
                    }
                    _ => transposed.flat_map(f32::to_le_bytes).collect(),
                };
                release.tensors.extend(match dtype {
                    Dtype::U8 => vec![
                        (format!("{name}_blocks"), (dtype, vec![6, rows, SIDE / 32, 16], blocks)),
                        (format!("{name}_scales"), (dtype, vec![6, rows, SIDE / 32], scales)),
                    ],
                    _ => vec![(name, (dtype, vec![6, SIDE, rows], bytes))],
                });
            }
        }
        let out = TempDir::new().unwrap();
        let container = run(release.write(2), &out, &native()).unwrap();
        let [gate_up, down] = ["gate_up_proj", "down_proj"].map(|n| &release.values[&stack(1, n)]);
        let stored = gate_up.chunks(2 * SIDE * SIDE).zip(down.chunks(SIDE * SIDE));
        let expected = stored.flat_map(|(gate_up, down)| {
            let rows =
                |first| gate_up.chunks(SIDE).skip(first).step_by(2).flatten().copied().collect();
            [rows(0), rows(1), down.to_vec()]
        });
        assert!(experts(&container, 1).into_iter().eq(expected), "{dtype:?}");
        assert_converts_every_way(&release, &weights(&out));

        if dtype == Dtype::BF16 {
            let name = stack(0, "down_proj");
            let codes = (Dtype::F8_E4M3, vec![6, SIDE, SIDE], vec![0; 6 * SIDE * SIDE]);
            release.add(&format!("{name}_scale_inv"), &[6, 1, 1], Dtype::F32);
            release.tensors.insert(name, codes);
            assert_refused(run(release.write(1), &out, &native()), "only in MXFP4 or as plain");
        }
    }
}

#[test]
fn granite_converts_under_transformers_names_and_with_separate_experts() {
    let mut release = Release::granite();
    let expected = converted(&release);
    release.rename("input_linear.weight", "experts.gate_up_proj");
    release.rename("output_linear.weight", "experts.down_proj");
    release.rename("router.layer.", "router.");
    assert!(converted(&release) == expected);

    let stacks = release.tensors.extract_if(.., |name, _| name.contains(".experts."));
    for (name, (dtype, shape, bytes)) in stacks.collect::<Vec<_>>() {
        let (prefix, stack) = name.rsplit_once('.').unwrap();
        let parts: &[_] = if stack == "down_proj" { &["down"] } else { &["gate", "up"] };
        for (number, matrix) in bytes.chunks(bytes.len() / shape[0] / parts.len()).enumerate() {
            let (expert, part) = (number / parts.len(), parts[number % parts.len()]);
            let tensor = (dtype, vec![shape[1] / parts.len(), shape[2]], matrix.to_vec());
            release.tensors.insert(format!("{prefix}.{expert}.{part}_proj.weight"), tensor);
        }
    }
    assert!(converted(&release) == expected);
    // This is how a model without its head is saved.
    release.rename("model.", "");
    assert!(converted(&release) == expected);
}

#[test]
fn kimi_linear_converts_as_transformers_saves_it() {
    let mut release = Release::new(Shape::TinyLinear.config(), Dtype::BF16, Dtype::BF16);
    let expected = converted(&release);
    release.rename(".mlp.", ".block_sparse_moe.");
    assert!(converted(&release) == expected);
    release.fuse();
    release.rename("block_sparse_moe", "mlp");
    for name in ["f_a_proj", "f_b_proj", "dt_bias", "A_log"] {
        release.rename(name, &format!("forget_gate.{name}"));
    }
    let queries = release.tensors.extract_if(.., |name, _| name.contains("q_conv1d"));
    for (name, (dtype, mut shape, mut bytes)) in queries.collect::<Vec<_>>() {
        for other in ["k_conv1d", "v_conv1d"] {
            bytes.extend(release.tensors.remove(&name.replace("q_conv1d", other)).unwrap().2);
        }
        shape[0] *= 3;
        release.tensors.insert(name.replace("q_conv1d", "conv1d"), (dtype, shape, bytes));
    }
    assert!(converted(&release) == expected);
    release.rename("model.", "model.language_model.");
    assert!(converted(&release) == expected);
}

/// The last shard holds only a prediction layer, of which the first shard has a large tensor too.
fn with_prediction_layer() -> TempDir {
    let mut release = Release::granite();
    release.config["num_nextn_predict_layers"] = 1.into();
    release.add("model.layers.3.eh_proj.weight", &[64], Dtype::BF16);
    release.add("model.layers.3.shared_head.head.weight", &[1 << 19], Dtype::BF16);
    release.deal(2, |_, name| usize::from(name.contains("eh_proj")))
}

#[test]
fn prediction_layers_are_not_downloaded() {
    let (source, root) = (with_prediction_layer(), TempDir::new().unwrap());
    let [dest, direct, staged] = ["dest", "direct", "staged"].map(|name| root.path().join(name));
    let hub = Hub::start(source.path(), |_, _| Behaviour::Serve);
    fetch(&direct, &through(&hub)).unwrap();
    let log = hub.take_log();
    assert!(log.iter().all(|request| !request.path.contains("part-1")));
    let read: usize =
        log.iter().filter_map(|r| r.range).map(|(first, last)| last + 1 - first).sum();
    let shard = fs::metadata(source.path().join("part-0.safetensors")).unwrap().len() as usize;
    assert!(read <= shard - (1 << 20) + (1 << 16), "{read} of {shard}");

    let mut options = DownloadOptions::default();
    options.hub = through(&hub).hub;
    let download = |options: &DownloadOptions| {
        let plan = Download::plan(&id(), &dest, options).unwrap();
        let unused = plan.unused_shards();
        plan.run(|_| ControlFlow::Continue(())).unwrap();
        (unused, dest.join("part-1.safetensors").exists())
    };
    assert_eq!(download(&options), (1, false));
    run(&dest, &staged, &native()).unwrap();
    assert!(snapshot(&staged) == snapshot(&direct));

    options.all_shards = true;
    assert_eq!(download(&options), (0, true));
    run(&dest, &staged, &native()).unwrap();
    assert!(snapshot(&staged) == snapshot(&direct));
}

#[test]
fn a_container_whose_fingerprint_counts_an_unused_shard_is_still_recognized() {
    let (source, out) = (with_prediction_layer(), TempDir::new().unwrap());
    let path = source.path().join("model.safetensors.index.json");
    // An entry that the shard lacks makes it count, as every shard once did.
    let (index, mut padded) = (fs::read(&path).unwrap(), read_json(&path).unwrap());
    padded["weight_map"]["absent"] = json!("part-1.safetensors");
    fs::write(&path, padded.to_string()).unwrap();
    run(&source, &out, &native()).unwrap();
    let before = snapshot(&out);
    fs::write(&path, index).unwrap();
    run(&source, &out, &native()).unwrap();
    assert!(snapshot(&out) == before);
}
