//! The forward pass against the outputs of the models' own reference code.

mod support;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use support::{distance, record};
use waste_model::format::{self, Manifest, Settings};
use waste_model::{Backend, Model, Options, Plan, Precision};

fn fixtures() -> PathBuf {
    std::env::var_os("WASTE_FIXTURES").expect("WASTE_FIXTURES names the fixtures folder").into()
}

fn numbers<T: std::str::FromStr>(line: &str) -> Vec<T> {
    line.split_whitespace().map(|word| word.parse().ok().expect("a number")).collect()
}

/// Holds `container` to the expected outputs for one set of `weights`. They are in the folder `model`
/// of the fixtures.
fn check(model: &str, weights: &str, container: &Path) {
    let dir = fixtures().join(model);
    let text = |name: &str| std::fs::read_to_string(dir.join(name)).unwrap();
    let ids: Vec<u32> = numbers(&text("ids.txt"));
    let mut routes: Vec<Vec<usize>> =
        text(&format!("routes-{weights}.txt")).lines().map(numbers).collect();
    routes.sort_unstable();
    let bytes = std::fs::read(dir.join(format!("logits-{weights}.f32"))).unwrap();
    let logits: Vec<f32> = bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect();

    for backend in Backend::available() {
        for chunk in [1, 7, 80] {
            let options =
                Options::default().precision(Precision::Exact).backend(backend).chunk(chunk);
            let engine = Model::open(container, &options).unwrap();
            let got = record(&engine, &mut engine.session().unwrap(), &ids);
            let case = format!("{model} {weights} on {} in chunks of {chunk}", backend.name());
            assert!(got.routes == routes, "{case}: other routes");
            let error = distance(&got.logits, &logits);
            println!("{case}: {error:e}");
            assert!(error <= 5e-4, "{case}: off by {error}");
        }
    }
}

/// Converts the checkpoint in the folder `model` of the fixtures without loss, holds the container to
/// the reference's outputs, and returns it.
fn check_checkpoint(model: &str) -> tempfile::TempDir {
    let source = waste_convert::Source::resolve(fixtures().join(model).join("checkpoint")).unwrap();
    let (out, mut options) = (tempfile::tempdir().unwrap(), waste_convert::Options::default());
    options.lossless = true;
    waste_convert::convert(&source, out.path(), &options, |_| ControlFlow::Continue(())).unwrap();
    check(model, "checkpoint", out.path());
    out
}

#[test]
fn the_c_engines_containers_give_the_expected_logits() {
    let cases = [
        ("tiny-k3", "vq3r"),
        ("tiny-linear", "vq3r"),
        ("tiny-linear", "vq2r"),
        ("tiny-linear", "vq4p"),
    ];
    for (model, format) in cases {
        let (model, weights) = (format!("generated/{model}"), format!("container-{format}"));
        check(&model, &weights, &fixtures().join(&model).join(&weights));
    }
}

#[test]
fn the_c_engines_tower_gives_the_expected_embeddings() {
    check_images("container-vq3r", &fixtures().join("generated/tiny-k3/container-vq3r"));
}

#[test]
fn lossless_conversions_give_the_checkpoints_logits() {
    check_images("checkpoint", check_checkpoint("generated/tiny-k3").path());
    check_checkpoint("generated/tiny-linear");
    check_checkpoint("generated/tiny-granite");
}

#[test]
fn qwen3_moe_gives_the_checkpoints_logits() {
    check_checkpoint("families/qwen3_moe");
}

#[test]
fn glm4_moe_gives_the_checkpoints_logits() {
    check_checkpoint("families/glm4_moe");
}

#[test]
fn qwen3_moe_releases_are_planned_with_their_parameter_counts() {
    // The counts are in billions, and each is rounded to a multiple of its `step`.
    for (file, total, active, step) in [
        ("config.json", 30.5, 3.0, 0.1),
        ("config-Qwen3-235B-A22B-FP8.json", 235.0, 22.0, 1.0),
        ("config-Qwen3-Coder-480B-A35B-Instruct.json", 480.0, 35.0, 1.0),
    ] {
        let config = format::read_json(&fixtures().join("public/families/qwen3_moe").join(file));
        let model = format::Model::from_config(&config.unwrap()).unwrap();
        let manifest = Manifest::predict(&model, &Settings::default()).unwrap();
        Plan::for_manifest(&manifest, &Options::default()).unwrap();
        for (count, expected) in
            [(manifest.params_total(), total), (manifest.params_active(), active)]
        {
            assert!((count as f64 / 1e9 - expected).abs() <= step / 2.0, "{file}: {count}");
        }
    }
}

#[test]
fn kimi_k3_fits_in_30_gib_or_streams_in_6() {
    let config = format::read_json(&fixtures().join("public/kimi-k3/config.json")).unwrap();
    let model = format::Model::from_config(&config).unwrap();
    let manifest = Manifest::predict(&model, &Settings::default()).unwrap();
    let plan = Plan::for_manifest(&manifest, &Options::default().threads(16)).unwrap();
    println!("{plan:#?}");
    assert_eq!((plan.ctx, plan.record_bytes), (4096, 12_406_784));
    assert_eq!(plan.working_set_bytes >> 30, 17);
    assert!(plan.floor_bytes < 30 << 30 && plan.streaming_floor_bytes < 6 << 30);
    let stand_in = format::synth::stand_in(&manifest, 0).unwrap();
    assert!(
        stand_in.disk_bytes() < 3 << 29 && stand_in.record_layout().record_bytes() == 12_406_784
    );
}

#[test]
fn the_c_engines_unaligned_trunks_stream_to_the_bit() {
    for model in ["tiny-k3", "tiny-linear"] {
        let dir = fixtures().join("generated").join(model).join("container-vq3r");
        let resident = Model::open(&dir, &Options::default()).unwrap();
        let options = Options::default().stream_trunk(true);
        let streamed = Model::open(&dir, &options.budget(resident.plan().streaming_floor_bytes));
        let streamed = streamed.unwrap();
        assert!(streamed.plan().streamed_bytes > 0, "{model}");
        for ids in [&[5][..], &[9; 20]] {
            let [a, b] = [&resident, &streamed].map(|m| record(m, &mut m.session().unwrap(), ids));
            assert!(a == b, "{model}");
        }
    }
}

/// Holds `container` to the expected embeddings and logits of tiny-k3's images.
fn check_images(weights: &str, container: &Path) {
    let path = |name: String| fixtures().join("generated/tiny-k3/vision").join(name);
    let floats =
        |name| bytemuck::pod_collect_to_vec::<u8, f32>(&std::fs::read(path(name)).unwrap());
    for (backend, chunk) in Backend::available().into_iter().flat_map(|b| [(b, 1), (b, 7), (b, 80)])
    {
        let options = Options::default().precision(Precision::Exact).backend(backend).chunk(chunk);
        let model = Model::open(container, &options.vision(true)).unwrap();
        for name in ["rgb", "rgba", "large", "wide-rgba"] {
            let picture = model.read_image(path(format!("{name}.png"))).unwrap();
            let image = model.encode_image(&picture, &mut ()).unwrap();
            let error =
                distance(image.embeddings(), &floats(format!("{name}-embeddings-{weights}.f32")));
            assert!(error <= 1e-4, "{name} {weights}: embeddings off by {error}");

            let ids: Vec<u32> =
                numbers(&std::fs::read_to_string(path(format!("{name}-ids.txt"))).unwrap());
            assert!(model.tokenizer().unwrap().decode(&ids).starts_with(&image.markup()));
            let (ids, starts) = model.expand_images(&ids, &[image.positions()]).unwrap();
            let mut session = model.session().unwrap();
            session.attach(starts[0], image).unwrap();
            let logits = model.eval(&mut session, &ids, &mut ()).unwrap();
            let error = distance(logits, &floats(format!("{name}-logits-{weights}.f32")));
            assert!(error <= 5e-4, "{name} {weights}: logits off by {error}");
        }
    }
}

#[test]
fn the_c_engines_session_resumes_and_a_damaged_copy_changes_nothing() {
    let (dir, scratch) = (fixtures().join("generated/tiny-linear"), tempfile::tempdir().unwrap());
    let options = Options::default().precision(Precision::Exact);
    let model = Model::open(dir.join("container-vq3r"), &options).unwrap();
    let (mut session, file) = (model.session().unwrap(), dir.join("session/session.bin"));
    assert!(model.load_session(&mut session, &file, &mut ()).unwrap().is_empty());

    let (sound, copy) = (std::fs::read(&file).unwrap(), scratch.path().join("copy"));
    let set = |at: usize, word: u32| [&sound[..at], &word.to_le_bytes(), &sound[at + 4..]].concat();
    let cuts = [sound[..sound.len() - 1].to_vec(), [&sound[..], &[0]].concat()];
    for damaged in
        (1..14).map(|field| set(4 * field, 47)).chain([set(999 * 4, u32::MAX)]).chain(cuts)
    {
        std::fs::write(&copy, damaged).unwrap();
        assert!(model.load_session(&mut session, &copy, &mut ()).is_err());
    }
    let other = Model::open(fixtures().join("generated/tiny-k3/container-vq3r"), &options).unwrap();
    assert!(other.load_session(&mut other.session().unwrap(), &file, &mut ()).is_err());

    let ids: Vec<u32> = numbers(&std::fs::read_to_string(dir.join("ids.txt")).unwrap());
    let expected = std::fs::read(dir.join("logits-container-vq3r.f32")).unwrap();
    let expected: Vec<f32> = bytemuck::pod_collect_to_vec(&expected);
    let found = record(&model, &mut session, &ids[48..]).logits;
    assert!(distance(&found, &expected[expected.len() / 80 * 48..]) <= 1e-2);
}
