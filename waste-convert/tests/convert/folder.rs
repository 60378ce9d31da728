use std::fs;
use std::path::PathBuf;

use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;
use waste_convert::{Experts, HubId, Source, Store, TrunkBits, estimate};
use waste_format::synth::Shape;
use waste_format::{Container, Part, Storage, read_json};
use waste_model::tokenizer::{Request, Tokenizer};

use crate::release::Release;
use crate::support::{expert_error, experts, options, relative_error, run, tensor};
use crate::{Lossy, assert_refused, fast, snapshot};

fn assert_exact(release: &Release, container: &Container) {
    let trunk = fs::read(container.trunk_path()).unwrap();
    for wanted in container.model().tensors() {
        assert!(
            tensor(container, &trunk, wanted) == release.values[&wanted.name],
            "{}",
            wanted.name
        );
    }
    for (layer, moe) in container.model().moe_layers() {
        for (number, matrix) in experts(container, layer).into_iter().enumerate() {
            let source = moe.source(number / 3, Part::ALL[number % 3]);
            let first = source.first_row * source.shape.last().unwrap();
            assert!(matrix == release.values[&source.name][first..][..matrix.len()], "{source:?}");
        }
    }
}

#[test]
fn lossless_keeps_every_weight() {
    let mut wide = Shape::TinyGranite.config();
    // An embedding table that takes more than one read.
    wide["vocab_size"] = 22_001.into();
    for (config, trunk, experts, shards, summary) in [
        (wide, Dtype::BF16, Dtype::BF16, 1, "experts BF16, trunk BF16/F32"),
        (Shape::Tiny.config(), Dtype::F32, Dtype::U8, 3, "experts MXFP4, trunk F32"),
        (Shape::TinyLinear.config(), Dtype::F16, Dtype::BF16, 2, "experts BF16, trunk F32"),
        (Shape::TinyGranite.config(), Dtype::F32, Dtype::F32, 1, "experts F32, trunk F32"),
        (Shape::TinyGranite.config(), Dtype::F16, Dtype::F16, 1, "experts F32, trunk F32"),
    ] {
        let (release, out) = (Release::new(config, trunk, experts), TempDir::new().unwrap());
        let container = run(release.write(shards), &out, &options(|o| o.lossless = true)).unwrap();
        assert_eq!(container.manifest().quantization(), summary);
        assert_exact(&release, &container);
    }
}

#[test]
fn deepseek_names_are_understood() {
    let mut release = Release::new(Shape::TinyLinear.config(), Dtype::BF16, Dtype::BF16);
    let rename = |name: String| {
        name.replace("block_sparse_moe", "mlp")
            .replace("w3", "up_proj")
            .replace("w1", "gate_proj")
            .replace("w2", "down_proj")
    };
    release.tensors = release.tensors.into_iter().map(|(name, t)| (rename(name), t)).collect();
    let out = TempDir::new().unwrap();
    assert_exact(&release, &run(release.write(1), &out, &options(|o| o.lossless = true)).unwrap());
}

#[test]
fn every_format_has_its_expected_error_and_its_estimated_size() {
    let mut config = Shape::TinyGranite.config();
    (config["num_hidden_layers"], config["hidden_size"]) = (1.into(), 264.into());
    let release = Release::new(config, Dtype::BF16, Dtype::BF16);
    let (source, out) = (release.write(1), TempDir::new().unwrap());
    let exact = run(&source, out.path().join("exact"), &options(|o| o.lossless = true)).unwrap();
    for (format, expert_bound, bits, storage, trunk_bound) in [
        (Experts::T2, 0.32, TrunkBits::Four, Storage::T4, 0.09),
        (Experts::T3, 0.165, TrunkBits::Eight, Storage::Q8G, 0.007),
        (Experts::T4, 0.09, TrunkBits::Three, Storage::Q3G, 0.2),
        (Experts::Vq3r, 0.165, TrunkBits::Eight, Storage::Q8G, 0.007),
        (Experts::Vq4p, 0.175, TrunkBits::Four, Storage::Q4G, 0.1),
        (Experts::Vq2r, 0.33, TrunkBits::Three, Storage::Q3G, 0.2),
        (Experts::Native, 0.0, TrunkBits::Sixteen, Storage::Bf16, 0.0),
    ] {
        let options = options(|o| (o.experts, o.trunk_bits) = (format, Some(bits)));
        let container = run(&source, out.path().join(format.name()), &options).unwrap();
        let error = expert_error(&exact, &container, 0..1);
        assert!(error <= expert_bound, "{format:?}: {error}");

        let query = container.model().layers[0].attention.tensors()[0];
        assert_eq!(container.manifest().entry(query).storage, storage);
        let decoded = tensor(&container, &fs::read(container.trunk_path()).unwrap(), query);
        let error = relative_error(&release.values[&query.name], &decoded);
        assert!(error <= trunk_bound, "{storage:?}: {error}");

        let estimate = estimate(&Source::resolve(&source).unwrap(), &options).unwrap();
        let files = snapshot(container.dir());
        let weights = files.iter().filter(|(name, _)| name.ends_with(".bin"));
        assert_eq!(
            estimate.manifest.disk_bytes(),
            weights.map(|(_, b)| b.len() as u64).sum::<u64>()
        );
        assert_eq!(
            estimate.download_bytes,
            release.tensors.values().map(|t| t.2.len() as u64).sum::<u64>()
        );
    }
}

in_both_formats!(experts_of_zeros_stay_zero);
fn experts_of_zeros_stay_zero(lossy: Lossy) {
    let (mut release, out) = (Release::granite(), TempDir::new().unwrap());
    release.tensors.values_mut().for_each(|(_, _, bytes)| bytes.fill(0));
    let container = run(release.write(1), &out, &lossy()).unwrap();
    assert!(experts(&container, 1).concat().iter().all(|&weight| weight == 0.0));
}

in_both_formats!(a_weight_that_is_no_number_or_too_large_is_named);
fn a_weight_that_is_no_number_or_too_large_is_named(lossy: Lossy) {
    let (norm, expert) =
        ("model.norm.weight", "model.layers.0.block_sparse_moe.output_linear.weight");
    let lossless = options(|o| o.lossless = true);
    for (name, bits, options, words) in [
        (norm, 0x7FC0u16, &lossy(), "NaN or infinite"),
        (expert, 0xFF80, &lossy(), "NaN or infinite"),
        (expert, 0x7FC0, &lossless, "NaN or infinite"),
        (expert, 0x5000, &lossy(), "too large"),
        (expert, 0x7F00, &lossy(), "too large"),
    ] {
        let (mut release, out) = (Release::granite(), TempDir::new().unwrap());
        release.tensors.get_mut(name).unwrap().2[90..92].copy_from_slice(&bits.to_le_bytes());
        assert_refused(
            run(release.write(1), &out, options),
            &format!("{name} holds a weight that is {words}"),
        );
        assert!(Container::open(&out).is_err());
    }
    let mut release = Release::new(Shape::Tiny.config(), Dtype::BF16, Dtype::U8);
    let name = "model.layers.1.block_sparse_moe.experts.3.w2.weight";
    release.tensors.get_mut(&format!("{name}_scale")).unwrap().2[4] = 255;
    assert_refused(run(release.write(1), TempDir::new().unwrap(), &lossless), name);
}

#[test]
fn a_faulty_checkpoint_is_refused_before_anything_is_written() {
    let parent = TempDir::new().unwrap();
    let out = parent.path().join("out");
    let query = "model.layers.2.self_attn.q_proj";
    let faulty = |change: &dyn Fn(&mut Release), words: &str| {
        let mut release = Release::granite();
        change(&mut release);
        assert_refused(run(release.write(2), &out, &fast()), words);
    };
    faulty(&|r| drop(r.tensors.remove("model.norm.weight")), "has no tensor model.norm.weight");
    faulty(&|r| r.add(&format!("{query}.weight"), &[48, 192], Dtype::BF16), "calls for [96, 96]");
    faulty(&|r| r.add(&format!("{query}.bias"), &[96], Dtype::BF16), "q_proj.bias");
    faulty(&|r| r.tensors.get_mut("model.norm.weight").unwrap().0 = Dtype::I16, "is I16");
    faulty(
        &|r| r.config["rope_scaling"] = json!({ "type": "longrope" }),
        "config.json: `rope_scaling`",
    );

    let source = Release::granite().write(2);
    let shard = source.path().join("part-1.safetensors");
    let sound = fs::read(&shard).unwrap();
    for (bytes, words) in [
        (&sound[..sound.len() - 1], "cut short"),
        (&sound[..100], "cut short"),
        (&[][..], "cut short"),
        (&sound[3..], "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1", "a Git LFS pointer"),
    ] {
        fs::write(&shard, bytes).unwrap();
        assert_refused(run(&source, &out, &fast()), &format!("part-1.safetensors: {words}"));
    }
    fs::remove_file(&shard).unwrap();
    assert_refused(run(&source, &out, &fast()), "part-1.safetensors: missing");
    let index = json!({ "weight_map": { "a": "../elsewhere" } }).to_string();
    fs::write(source.path().join("model.safetensors.index.json"), index).unwrap();
    assert_refused(run(&source, &out, &fast()), "not a bare file name");
    assert_refused(run(&source, &source, &fast()), "the checkpoint itself");
    assert_refused(run(&parent, &out, &fast()), "not a checkpoint folder");
    assert!(!out.exists());
}

#[test]
fn a_config_may_leave_out_only_its_declared_prediction_layers() {
    let convert = |layers: usize, predictors: usize, extra: &str| {
        let (mut release, out) = (Release::granite(), TempDir::new().unwrap());
        release.config["num_hidden_layers"] = layers.into();
        release.config["num_nextn_predict_layers"] = predictors.into();
        release.add(extra, &[8], Dtype::BF16);
        run(release.write(2), &out, &options(|o| o.lossless = true))
    };
    let buffer = "model.layers.0.self_attn.rotary_emb.inv_freq";
    assert_refused(convert(2, 0, buffer), "has model.layers.2.");
    assert_refused(convert(1, 1, buffer), "has model.layers.2.");
    assert_refused(convert(3, 1, "model.layers.1.self_attn.q_norm.weight"), "q_norm.weight");
    assert_eq!(convert(3, 1, "model.layers.3.enorm.weight").unwrap().model().layers.len(), 3);
    convert(3, 0, buffer).unwrap();
    assert_refused(convert(3, 0, "audio.layers.7.weight"), "audio.layers.7.weight");
}

#[test]
fn side_files_follow_the_kind_of_tokenizer() {
    let (source, out) = (Release::granite().write(1), TempDir::new().unwrap());
    let write = |name: &str, text: &str| fs::write(source.path().join(name), text).unwrap();
    let mut settings = json!({ "chat_template": [{ "name": "default", "template": "{{ x }}" }] });
    for (id, name) in [
        (262, "im_end"),
        (257, "im_user"),
        (258, "im_assistant"),
        (259, "im_system"),
        (260, "im_middle"),
    ] {
        settings["added_tokens_decoder"][id.to_string()] =
            json!({ "content": format!("<|{name}|>") });
    }
    write("tokenizer_config.json", &settings.to_string());
    write("tokenizer.json", crate::TOKENIZER_JSON);
    write("tokenizer.model", "SentencePiece");
    let lossless = options(|o| o.lossless = true);
    let files = snapshot(run(&source, out.path().join("json"), &lossless).unwrap().dir());
    assert_eq!(files["tokenizer.json"], crate::TOKENIZER_JSON.as_bytes());
    assert_eq!(files["chat_template.jinja"], b"{{ x }}");
    assert!(files.contains_key("tokenizer_config.json") && !files.contains_key("tokenizer.model"));

    write("tiktoken.model", &crate::ranks());
    let dir = out.path().join("ranks");
    run(&source, &dir, &lossless).unwrap();
    assert_eq!(snapshot(&dir)["tokenizer.model"], crate::ranks().as_bytes());
    assert_eq!(
        read_json(&dir.join("specials.json")).unwrap()[4],
        json!({ "id": 262, "text": "<|im_end|>" })
    );
    assert_eq!(
        read_json(&dir.join("chat.json")).unwrap()["open"],
        "<|im_assistant|>assistant<|im_middle|>"
    );
    fs::write(dir.join("chat.json"), "mine").unwrap();
    run(&source, &dir, &options(|o| (o.effort, o.replace) = (fast().effort, true))).unwrap();
    assert_eq!(snapshot(&dir)["chat.json"], b"mine");

    // A template that writes tool calls, as Kimi K2's does, is the chat format.
    write("chat_template.jinja", "{{ message.tool_calls }}");
    let files = snapshot(run(&source, out.path().join("calls"), &lossless).unwrap().dir());
    assert!(files.contains_key("chat_template.jinja") && !files.contains_key("chat.json"));
}

#[test]
fn kimi_k31_is_given_its_medium_effort() {
    let mut config = Shape::Tiny.config();
    (config["model_type"], config["num_experts"]) = ("kimi_k31".into(), 4.into());
    config["q_lora_rank"] = 32.into();
    config["dsa_config"] = json!({
        "dsa_layers": config["linear_attn_config"]["full_attn_layers"],
        "index_num_heads": 2, "index_head_dim": 32, "index_topk": 8,
    });
    let (source, out) =
        (Release::new(config, Dtype::BF16, Dtype::U8).write(1), TempDir::new().unwrap());
    let mut settings = json!({});
    for (id, name) in (258..).zip(["end_of_msg", "open", "close", "sep"]) {
        settings["added_tokens_decoder"][id.to_string()] =
            json!({ "content": format!("<|{name}|>") });
    }
    fs::write(source.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
    fs::write(source.path().join("tiktoken.model"), crate::ranks()).unwrap();
    run(&source, &out, &options(|o| o.lossless = true)).unwrap();
    let request =
        json!({"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": "medium"});
    let prompt = Tokenizer::open(&out).unwrap().render(&Request::new(&request)).unwrap();
    assert!(prompt.text().contains("`thinking_effort=medium`"), "{}", prompt.text());
}

#[test]
fn hub_ids_stay_inside_the_store() {
    let store = Store::new("root");
    let path = |id: &str| id.parse::<HubId>().map(|id| store.path(&id));
    assert_eq!(path("IBM/Granite-3.1@main").unwrap(), PathBuf::from("root/ibm/granite-3.1"));
    assert_eq!(path("a/b@refs/pr/1").unwrap(), PathBuf::from("root/a/b@refs%2Fpr%2F1"));
    for id in ["", "a", "a/", "/a", "../a", "a/..", "a/b/c", "a/b@", "a/b@../c", "a/b?x", "C:\\a/b"]
    {
        assert_refused(path(id), "not a hub id");
    }
    let root = |os, set: &[(&str, &str)]| {
        Store::default_root(os, |name| set.iter().find(|(n, _)| *n == name).map(|(_, v)| v.into()))
    };
    assert_eq!(root("linux", &[("HOME", "/h"), ("XDG_CACHE_HOME", "/x")]), Some("/x/waste".into()));
    assert_eq!(
        root("linux", &[("HOME", "/h"), ("XDG_CACHE_HOME", "")]),
        Some("/h/.cache/waste".into())
    );
    assert_eq!(root("macos", &[("HOME", "/h")]), Some("/h/Library/Caches/waste".into()));
    assert_eq!(root("windows", &[("HOME", "/h")]), None);
}
