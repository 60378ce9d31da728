//! FP8, int4 and MXFP4 sources.

use std::fs;
use std::ops::ControlFlow;

use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;
use waste_convert::{Source, estimate, verify};
use waste_format::{Container, ExpertFormat, Storage};

use crate::quantized::{EXPERTS, Encoding, FP8, INT4, MXFP4, config};
use crate::release::Release;
use crate::support::{expert_error, experts, options, run};
use crate::{Lossy, assert_refused, fast, native};

/// The CRC-32 of the f32 weights of a layer's experts.
fn checksum(container: &Container) -> u32 {
    crc32fast::hash(bytemuck::cast_slice(&experts(container, 0).concat()))
}

fn fp8_config(block: [usize; 2]) -> Value {
    json!({ "quant_method": "fp8", "weight_block_size": block, "modules_to_not_convert": ["self_attn"] })
}

fn int4_config(weights: Value) -> Value {
    json!({
        "quant_method": "compressed-tensors", "format": "pack-quantized",
        "config_groups": { "group_0": { "weights": weights } },
        "ignore": ["lm_head", r"re:.*self_attn\.(q|k|v|o)_proj.*"],
    })
}

/// The checksums are of the same noise decoded by PyTorch 2, with its own FP8 and E8M0 types, and
/// for MXFP4 by transformers. The FP8 matrices hold every code but the two NaNs.
#[test]
fn every_encoding_decodes_as_in_pytorch_whether_fused_or_not() {
    let deepseek = |block| Encoding { scales: ("scale", Dtype::F8_E8M0), block, ..FP8 };
    let per_row = Encoding { scales: ("weight_scale", Dtype::BF16), block: [1, 999], ..FP8 };
    let signed = Encoding { values: ("weight", Dtype::I8), ..deepseek([1, 32]) };
    for (encoding, quantization, is_fusable, expected) in [
        (FP8, fp8_config([128, 128]), true, 0xD15E_CDDF_u32),
        // These scales have the same shapes as the ones above, so only the config tells them apart.
        (Encoding { block: [100, 100], ..FP8 }, fp8_config([100, 100]), false, 0x7195_FD5F),
        (deepseek([128, 128]), Value::Null, false, 0x3555_46B8),
        (deepseek([32, 32]), Value::Null, false, 0xF990_BD9E),
        (deepseek([1, 32]), fp8_config([32, 32]), false, 0xD59A_73AC),
        (per_row, Value::Null, true, 0xE6A5_9B2B),
        (
            Encoding { block: [999, 999], ..FP8 },
            json!({ "quant_method": "fp8" }),
            true,
            0x617C_7589,
        ),
        (INT4, Value::Null, false, 0x8C34_A6F4),
        (MXFP4, Value::Null, true, 0x7A50_79EA),
        (signed, Value::Null, false, 0x7A50_79EA),
    ] {
        let mut release = Release::quantized(encoding, quantization);
        let check = |release: &Release| {
            let out = TempDir::new().unwrap();
            let container = run(release.write(3), &out, &native()).unwrap();
            assert_eq!(checksum(&container), expected, "{encoding:?}");
            container.manifest().record_layout().format()
        };
        let is_mxfp4 = matches!(encoding.values.1, Dtype::U8 | Dtype::I8);
        assert_eq!(check(&release), if is_mxfp4 { ExpertFormat::Mxfp4 } else { ExpertFormat::F32 });
        if is_fusable {
            release.fuse();
            check(&release);
        }
    }
}

#[test]
fn the_sizes_of_a_quantized_release_and_its_exact_container_are_predicted() {
    let lossless = options(|o| o.lossless = true);
    let int4 = int4_config(json!({ "num_bits": 4, "type": "int", "group_size": 32 }));
    let mut whole = Release::quantized(FP8, fp8_config([128, 128]));
    whole.config["quantization_config"]["modules_to_not_convert"] = json!(["k_proj", "*.v_proj"]);
    // These are large enough not to be F32 anyway.
    whole.config["head_dim"] = 128.into();
    let attention = Release::new(whole.config.clone(), Dtype::BF16, Dtype::BF16).tensors;
    whole.tensors.extend(attention.into_iter().filter(|(name, _)| name.contains("self_attn")));
    for module in ["0.self_attn.q", "0.self_attn.o", "1.self_attn.q", "1.self_attn.o"] {
        whole.quantize(&format!("model.layers.{module}_proj"), FP8, 0);
    }
    for release in [Release::quantized(INT4, int4), whole] {
        let (source, out) = (release.write(2), TempDir::new().unwrap());
        let predicted = estimate(&Source::resolve(&source).unwrap(), &lossless).unwrap();
        let weights = release.tensors.iter().filter(|(name, _)| !name.ends_with("_shape"));
        assert_eq!(predicted.download_bytes, weights.map(|(_, t)| t.2.len() as u64).sum::<u64>());
        let container = run(&source, &out, &lossless).unwrap();
        assert_eq!(predicted.manifest.disk_bytes(), container.manifest().disk_bytes());
        assert_eq!(container.manifest().format_version(), 2);

        let verdict = verify(&out, Some(source.path()), |_, _| ControlFlow::Continue(())).unwrap();
        let comparison = verdict.comparison.unwrap();
        assert_eq!((comparison.trunk.worst, comparison.experts.worst), (0.0, 0.0));
        let default = estimate(&Source::resolve(&source).unwrap(), &fast()).unwrap().manifest;
        let mut large = default.trunk().iter().filter(|entry| entry.elements() >= 1 << 16);
        assert!(large.all(|entry| entry.storage != Storage::F32));
    }
}

in_both_formats!(scaled_experts_are_quantized_like_any_others);
fn scaled_experts_are_quantized_like_any_others(lossy: Lossy) {
    let (source, out) = (Release::quantized(INT4, Value::Null).write(2), TempDir::new().unwrap());
    let exact = run(&source, out.path().join("exact"), &native()).unwrap();
    let rounded = run(&source, out.path().join("rounded"), &lossy()).unwrap();
    let error = expert_error(&exact, &rounded, 0..1);
    assert!(error < 0.22, "{error}");
}

#[test]
fn faulty_values_and_scales_are_named() {
    let name = format!("{EXPERTS}.1.up_proj.weight");
    let scales = format!("{name}_scale_inv");
    let faulty = |change: &dyn Fn(&mut Release), words: &str| {
        let mut release = Release::quantized(FP8, Value::Null);
        change(&mut release);
        assert_refused(run(release.write(1), TempDir::new().unwrap(), &native()), words);
    };
    let not_a_number = format!("{name} holds a weight that is NaN");
    faulty(&|r| r.tensors.get_mut(&name).unwrap().2[46_079] = 0x7F, &not_a_number);
    faulty(&|r| r.tensors.get_mut(&name).unwrap().2[0] = 0xFF, &not_a_number);
    faulty(&|r| r.tensors.get_mut(&scales).unwrap().2[20..].fill(0xFF), &not_a_number);
    faulty(&|r| drop(r.tensors.remove(&scales)), "is F8_E4M3, but has no scales");
    faulty(&|r| r.add(&scales, &[3, 5], Dtype::F32), "scale_inv is F32 of shape [3, 5]");
    faulty(&|r| r.add(&scales, &[0, 3], Dtype::F32), "scale_inv is F32 of shape [0, 3]");
    faulty(&|r| r.tensors.get_mut(&name).unwrap().0 = Dtype::F8_E5M2, "is F8_E5M2");
}

#[test]
fn an_encoding_that_is_lacking_is_refused_by_its_config() {
    let source = TempDir::new().unwrap();
    let nvfp4 = json!({ "quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized" });
    for (quantization, words) in [
        (json!({ "quant_method": "awq" }), "`quantization_config.quant_method` is \"awq\""),
        (json!({ "quant_method": "gptq", "bits": 4 }), "\"gptq\""),
        (json!({ "quant_method": "bitsandbytes" }), "\"bitsandbytes\""),
        (json!({ "quant_method": "fp8", "fmt": "e5m2" }), "\"e5m2\""),
        (json!({ "quant_algo": "NVFP4" }), "\"NVFP4\""),
        (json!({ "bits": 4, "group_size": 64 }), "`quantization_config.bits` is 4"),
        (nvfp4, "\"nvfp4-pack-quantized\""),
        (int4_config(json!({ "num_bits": 8 })), "num_bits` is 8"),
        (int4_config(json!({ "num_bits": 4, "symmetric": false })), "symmetric` is false"),
        (int4_config(json!({ "num_bits": 4, "actorder": "group" })), "actorder` is \"group\""),
    ] {
        fs::write(source.path().join("config.json"), config(quantization).to_string()).unwrap();
        assert_refused(estimate(&Source::resolve(&source).unwrap(), &fast()), words);
        assert_refused(run(&source, TempDir::new().unwrap(), &fast()), words);
    }
}
