//! Tensors that the config does not call for, among them an output head beside tied embeddings.

use std::fs;

use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;
use waste_convert::{Error, Options, Reclaim, Stage, verify};
use waste_format::synth::Shape;
use waste_format::{Container, Model, read_json};

use crate::hub::{fetch, through};
use crate::mock::{Behaviour, Hub};
use crate::release::Release;
use crate::support::{run, tensor};
use crate::{assert_refused, copy, native, snapshot};

const HEAD: &str = "lm_head.weight";
const EMBEDDING: &str = "model.embed_tokens.weight";

fn ignoring(patterns: &[&str]) -> Options {
    let mut options = native();
    options.ignore_tensors = patterns.iter().map(|&pattern| pattern.into()).collect();
    options
}

fn only_layer(layer: usize) -> Options {
    let mut options = native();
    options.layers = Some([layer].into_iter().collect());
    options
}

/// A tied Granite that also stores a head, which differs from the embeddings in its last weight.
fn with_trained_head() -> Release {
    let mut release = with_copied_head();
    *release.tensors.get_mut(HEAD).unwrap().2.last_mut().unwrap() ^= 0x80;
    *release.values.get_mut(HEAD).unwrap().last_mut().unwrap() *= -1.0;
    release
}

fn with_copied_head() -> Release {
    let mut release = Release::granite();
    assert_eq!(release.config["tie_word_embeddings"], true);
    release.tensors.insert(HEAD.into(), release.tensors[EMBEDDING].clone());
    release.values.insert(HEAD.into(), release.values[EMBEDDING].clone());
    release
}

#[track_caller]
fn assert_has_head(release: &Release, container: &Container) {
    let container = Container::open(container.dir()).unwrap();
    let (head, trunk) = (container.model().head.as_ref(), fs::read(container.trunk_path()));
    assert!(tensor(&container, &trunk.unwrap(), head.unwrap()) == release.values[HEAD]);
    assert_eq!(container.model().config()["tie_word_embeddings"], false);
}

#[test]
fn an_unbound_tensor_is_an_error_unless_a_pattern_names_it() {
    let mut release = Release::granite();
    release.add("audio.proj.weight", &[8], Dtype::BF16);
    release.add("value_head.weight", &[8], Dtype::BF16);
    let (source, parent) = (release.write(2), TempDir::new().unwrap());
    let out = parent.path().join("out");
    assert_refused(run(&source, &out, &native()), "has audio.proj.weight and 1 more tensor,");
    assert_refused(run(&source, &out, &native()), "--ignore-tensors PATTERN");
    assert_refused(run(&source, &out, &ignoring(&["audio.*", "value"])), "has value_head.weight,");
    assert!(!out.exists());

    run(&source, &out, &ignoring(&["audio.*", "value_head.weight"])).unwrap();
    // The patterns are no part of the fingerprint, and never remove a tensor that is used.
    run(&source, parent.path().join("other"), &ignoring(&["*"])).unwrap();
    assert!(snapshot(&out) == snapshot(parent.path().join("other")));
}

#[test]
fn an_unbound_tensor_of_an_absent_shard_is_an_error_too() {
    let mut release = Release::granite();
    release.add("value_head.weight", &[8], Dtype::BF16);
    let source = release.write_by_layer();
    fs::remove_file(source.path().join("part-3.safetensors")).unwrap();
    assert_refused(run(&source, TempDir::new().unwrap(), &only_layer(0)), "has value_head.weight");
}

#[test]
fn a_conversion_that_began_without_a_tensor_resumes_without_it() {
    let mut release = Release::granite();
    release.add("value_head.weight", &[8], Dtype::BF16);
    let (source, out, mut first) = (release.write(2), TempDir::new().unwrap(), only_layer(0));
    first.ignore_tensors = vec!["value_head.*".into()];
    assert!(matches!(run(&source, &out, &first), Err(Error::Unfinished { .. })));
    run(&source, &out, &native()).unwrap();
}

#[test]
fn a_vision_tower_is_ignorable_only_where_that_cannot_change_it() {
    let convert = |config: &serde_json::Value, extra: &str| {
        let mut release = Release::new(config.clone(), Dtype::BF16, Dtype::BF16);
        for tensor in Model::from_config(config).unwrap().vision {
            release.add(&tensor.name, &tensor.shape, Dtype::BF16);
        }
        release.add(extra, &[8], Dtype::BF16);
        run(release.write(1), TempDir::new().unwrap(), &native())
    };
    let (mut config, further) = (Shape::Tiny.config(), "vision_tower.encoder.blocks.1.wo.weight");
    convert(&config, further).unwrap();
    config["vision_config"] = json!({
        "vt_hidden_size": 16, "vt_intermediate_size": 16, "vt_num_hidden_layers": 1,
        "patch_size": 2, "init_pos_emb_height": 2, "init_pos_emb_width": 2,
    });
    assert_refused(convert(&config, further), further);
    let bias = "vision_tower.encoder.blocks.0.wo.bias";
    assert_refused(convert(&config, bias), bias);
}

#[test]
fn a_copy_of_the_embeddings_stays_tied() {
    let (plain, copied) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    run(Release::granite().write(1), &plain, &native()).unwrap();
    let container = run(with_copied_head().write(1), &copied, &native()).unwrap();
    assert!(container.model().head.is_none());
    assert!(snapshot(&plain)["trunk.bin"] == snapshot(&copied)["trunk.bin"]);
}

#[test]
fn a_head_that_differs_is_used_from_a_folder_and_from_the_hub() {
    let (release, out) = (with_trained_head(), TempDir::new().unwrap());
    let source = release.write(2);
    assert_has_head(&release, &run(&source, &out, &ignoring(&["*"])).unwrap());
    let verdict = verify(&out, Some(source.path()), |_, _| std::ops::ControlFlow::Continue(()));
    assert_eq!(verdict.unwrap().damage, []);

    let (hub, out) = (Hub::start(source.path(), |_, _| Behaviour::Serve), TempDir::new().unwrap());
    assert_has_head(&release, &fetch(out.path(), &through(&hub)).unwrap());
}

#[test]
fn a_head_is_compared_to_its_end() {
    let mut config = Shape::TinyGranite.config();
    // The embeddings take more than one read.
    config["vocab_size"] = 22_001.into();
    let mut release = Release::new(config, Dtype::BF16, Dtype::BF16);
    let mut head = release.tensors[EMBEDDING].clone();
    *head.2.last_mut().unwrap() ^= 0x80;
    release.tensors.insert(HEAD.into(), head);
    let out = TempDir::new().unwrap();
    assert!(run(release.write(1), &out, &native()).unwrap().model().head.is_some());
}

#[test]
fn a_head_of_another_shape_is_an_unbound_tensor() {
    let mut release = Release::granite();
    release.add(HEAD, &[2, 96], Dtype::BF16);
    let (source, out) = (release.write(1), TempDir::new().unwrap());
    assert_refused(run(&source, &out, &native()), "has lm_head.weight, which");
    run(&source, &out, &ignoring(&[HEAD])).unwrap();
}

#[test]
fn runs_that_cannot_see_the_head_join_those_that_can() {
    let release = with_trained_head();
    let source = release.deal(3, |_, name| match name {
        HEAD => 0,
        EMBEDDING => 1,
        _ => 2,
    });
    let (whole, joined) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    assert_has_head(&release, &run(&source, &whole, &native()).unwrap());
    for absent in 0..2 {
        let (own, out) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        copy(&source, &own);
        fs::remove_file(own.path().join(format!("part-{absent}.safetensors"))).unwrap();
        let result = run(&own, &out, &only_layer(absent));
        assert!(matches!(result, Err(Error::Unfinished { trunk: true, .. })));
        copy(&out, &joined);
    }
    run(&source, &joined, &only_layer(2)).unwrap();
    assert!(snapshot(&whole) == snapshot(&joined));
}

#[test]
fn the_verdict_on_a_head_outlasts_its_reclaimed_shard() {
    for (release, has_head) in [(with_trained_head(), true), (with_copied_head(), false)] {
        let (source, whole, out) =
            (release.write_by_layer(), TempDir::new().unwrap(), TempDir::new().unwrap());
        run(&source, &whole, &native()).unwrap();
        let mut options = native();
        options.reclaim = Reclaim::On;
        crate::resume::run_until(&source, out.path(), &options, |progress| {
            matches!(progress.stage, Stage::Experts { layer: 1, .. })
        });
        assert!(!source.path().join("part-3.safetensors").exists());
        assert_eq!(run(&source, &out, &options).unwrap().model().head.is_some(), has_head);
        assert!(snapshot(&whole) == snapshot(&out));
    }
}

#[test]
fn a_container_that_lacks_its_head_gets_a_new_trunk() {
    let (release, whole, out) =
        (with_trained_head(), TempDir::new().unwrap(), TempDir::new().unwrap());
    let source = release.write(1);
    run(&source, &whole, &native()).unwrap();

    // This is a tied container that claims to be made from `source`.
    let mut tied = run(Release::granite().write(1), &out, &native()).unwrap().manifest().clone();
    let record = read_json(&whole.path().join("manifest.json")).unwrap()["conversion"].clone();
    tied.set_extra("conversion", record);
    Container::publish(out.path(), tied).unwrap();
    fs::copy(whole.path().join("conversion.json"), out.path().join("conversion.json")).unwrap();

    assert_has_head(&release, &run(&source, &out, &native()).unwrap());
    assert!(snapshot(&whole) == snapshot(&out));
}
