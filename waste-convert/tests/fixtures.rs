//! Released checkpoints, and the C engine's conversions of them.

#[path = "fixtures/catalogue.rs"]
mod catalogue;
mod support;

use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;

use support::{expert_error, options, relative_error, run, table_rows, tensor};
use tempfile::TempDir;
use waste_convert::{Experts, TrunkBits, verify};
use waste_format::{Container, Storage, read_json};

fn folder(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

#[test]
fn conversions_match_the_c_engines_with_less_error() {
    for (model, experts, bits) in [
        ("tiny-k3", Experts::Vq3r, TrunkBits::Four),
        ("tiny-linear", Experts::Vq3r, TrunkBits::Four),
        ("tiny-linear", Experts::Vq4p, TrunkBits::Four),
        ("tiny-linear", Experts::Vq2r, TrunkBits::Three),
    ] {
        let (root, out) =
            (folder("WASTE_FIXTURES").join("generated").join(model), TempDir::new().unwrap());
        let (source, case) = (root.join("checkpoint"), format!("container-{}", experts.name()));
        let exact =
            run(&source, out.path().join("exact"), &options(|o| o.lossless = true)).unwrap();
        let lossy = options(|o| (o.experts, o.trunk_bits) = (experts, Some(bits)));
        let ours = run(&source, out.path().join("ours"), &lossy).unwrap();
        let theirs = Container::open(root.join(&case)).unwrap();
        assert_eq!(ours.model(), theirs.model());
        assert_eq!(ours.manifest().format_version(), 0);

        // Finding the published error in their container proves our lossless one and the decoder.
        let layers = || ours.manifest().banks().iter().map(|bank| bank.layer);
        let expected = read_json(&root.join("expected.json")).unwrap();
        let published = expected["cases"][&case]["expert_weight_rel_error"].as_f64().unwrap();
        assert!((expert_error(&exact, &theirs, layers()) - published).abs() < 1e-4);
        let error = expert_error(&exact, &ours, layers());
        println!("{model} {case}: {error:.4} against {published}");
        assert!(error < published, "{model} {case}: {error} against {published}");

        let all = [&exact, &ours, &theirs].map(|c| (c, fs::read(c.trunk_path()).unwrap()));
        for wanted in ours.model().tensors().into_iter().chain(&ours.model().vision) {
            let [exact, mine, other] = all.each_ref().map(|(c, trunk)| tensor(c, trunk, wanted));
            let slack =
                if theirs.manifest().entry(wanted).storage == Storage::Q8G { 1.1 } else { 1.0 };
            let (mine, other) = (relative_error(&exact, &mine), relative_error(&exact, &other));
            assert!(mine <= slack * other && other < 0.5, "{}: {mine} {other}", wanted.name);
        }
        for name in ["specials.json", "chat.json", "vision.json"] {
            let [mine, other] = [&ours, &theirs].map(|c| read_json(&c.dir().join(name)).ok());
            assert_eq!(mine, other, "{name}");
        }
        let [mine, other] =
            [&ours, &theirs].map(|c| fs::read(c.dir().join("tokenizer.model")).unwrap());
        assert_eq!(mine, other);
    }
}

#[test]
fn n_gram_tables_keep_their_rows_their_constants_and_their_token_map() {
    let (root, out) = (folder("WASTE_FIXTURES").join("families"), TempDir::new().unwrap());
    let convert = |family: &str, lossless: bool| {
        let source = root.join(family).join("checkpoint");
        let dir = out.path().join(format!("{family}-{lossless}"));
        let options = options(|o| (o.experts, o.lossless) = (Experts::Native, lossless));
        let container = run(&source, &dir, &options).unwrap();
        let verdict = verify(&dir, Some(&source), |_, _| ControlFlow::Continue(())).unwrap();
        assert!(verdict.damage.is_empty(), "{verdict:?}");
        (container, verdict.comparison.unwrap().tables.worst)
    };
    let (deepseek, error) = convert("deepseek_v41", false);
    let text = fs::read_to_string(root.join("deepseek_v41/engram-token-map.txt")).unwrap();
    let map: Vec<u32> = text.split_whitespace().map(|class| class.parse().unwrap()).collect();
    assert_eq!((deepseek.tables().len(), error), (2, 0.0));
    for table in deepseek.tables() {
        assert_eq!((table.hash().token_map(), table.entry().format.name()), (&map[..], "FP8"));
        assert!(table_rows(table).iter().all(|value| value.abs() < 6.0));
    }

    let [(exact, error), (rounded, _)] = [true, false].map(|is| convert("qwen4_exp", is));
    let multipliers = [391_109_677_180_341, 4_445_311_483_001_895, 16_942_886_943_366_549];
    let constants: [&[u64]; 3] = [&multipliers, &[61, 67, 71, 73], &[0, 61, 128, 199]];
    assert_eq!((exact.tables()[0].hash().constants(), error), (constants, 0.0));
    assert!(
        relative_error(&table_rows(&exact.tables()[0]), &table_rows(&rounded.tables()[0])) < 0.006
    );
}

/// Real weights have dead rows and outliers that random ones lack. Layer 5 has the largest.
#[test]
fn granites_experts_have_under_seventeen_percent_error() {
    let (granite, dir) = (folder("WASTE_GRANITE"), TempDir::new().unwrap());
    let mut config = read_json(&granite.join("config.json")).unwrap();
    config["num_hidden_layers"] = 6.into();
    // Only layers that are declared so may be left out.
    config["num_nextn_predict_layers"] = 18.into();
    fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    for name in ["model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        let (from, to) = (granite.join(name), dir.path().join(name));
        fs::hard_link(&from, &to).or_else(|_| fs::copy(&from, &to).map(drop)).unwrap();
    }
    let exact = run(&dir, dir.path().join("exact"), &options(|o| o.lossless = true)).unwrap();
    for (experts, bound) in [(Experts::Auto, 0.165), (Experts::Vq3r, 0.17)] {
        let ours =
            run(&dir, dir.path().join(experts.name()), &options(|o| o.experts = experts)).unwrap();
        let error = expert_error(&exact, &ours, 5..6);
        assert!(error < bound, "{experts:?}: {error}");
        let template = fs::read_to_string(ours.dir().join("chat_template.jinja")).unwrap();
        assert!(template.contains("<|start_of_role|>"));
    }
}

#[test]
fn the_c_engines_containers_verify_against_their_checkpoints() {
    // Its authors report an error of 19 to 20% at 3 bits, and of 33% at 2.
    for (model, format, errors) in [
        ("tiny-k3", "vq3r", 0.15..0.22),
        ("tiny-linear", "vq4p", 0.15..0.24),
        ("tiny-linear", "vq2r", 0.28..0.36),
    ] {
        let root = folder("WASTE_FIXTURES").join("generated").join(model);
        let (container, source) =
            (root.join(format!("container-{format}")), root.join("checkpoint"));
        let verdict = verify(container, Some(&source), |_, _| ControlFlow::Continue(())).unwrap();
        assert!(verdict.damage.is_empty() && !verdict.has_checksums, "{verdict:?}");
        let error = verdict.comparison.unwrap().experts.mean;
        assert!(errors.contains(&error), "{model}, {format}: {error}");
    }
}
