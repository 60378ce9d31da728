//! Tokenizers and generation configs as fine-tunes have them.

use std::fs;
use std::ops::ControlFlow;

use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;
use waste_convert::{Source, Stage, convert};
use waste_format::synth::Shape;
use waste_model::tokenizer::Mode;
use waste_model::{Model, Sampling};

use crate::release::Release;
use crate::support::{options, run};
use crate::{TOKENIZER_JSON, assert_refused, native, snapshot};

const GENERATION: &str = "generation_config.json";

fn write(dir: &TempDir, name: &str, json: &Value) {
    fs::write(dir.path().join(name), json.to_string()).unwrap();
}

fn open(dir: &TempDir) -> Model {
    Model::open(dir, &waste_model::Options::default().threads(1)).unwrap()
}

fn tokenizer_with(key: &str, value: Value) -> Value {
    let mut file: Value = serde_json::from_str(TOKENIZER_JSON).unwrap();
    file[key] = value;
    file
}

#[test]
fn the_generation_config_is_kept_and_may_be_edited() {
    let (source, out) = (Release::granite().write(1), TempDir::new().unwrap());
    write(&source, GENERATION, &json!({"eos_token_id": [7, 9], "temperature": 0.5, "top_k": 20}));
    let container = run(&source, &out, &native()).unwrap();
    let model = open(&out);
    assert_eq!(model.sampling(), Sampling::new().temperature(0.5).top_k(20));
    assert_eq!([7, 8, 9].map(|id| model.is_eos(id)), [true, false, true]);
    assert!(container.model().eos_ids.iter().all(|&id| model.is_eos(id)));

    write(&out, GENERATION, &json!({"do_sample": true}));
    assert_eq!(container.manifest().edited_files(&out), [out.path().join(GENERATION)]);
    run(&source, &out, &native()).unwrap();
    assert_eq!(open(&out).sampling(), Sampling::new().temperature(1.0));
}

#[test]
fn a_container_made_without_defaults_gains_none_by_a_repair() {
    let (source, out) = (Release::granite().write(1), TempDir::new().unwrap());
    run(&source, &out, &native()).unwrap();
    let before = snapshot(&out);
    write(&source, GENERATION, &json!({"do_sample": true}));
    run(&source, &out, &native()).unwrap();
    fs::remove_file(out.path().join("experts-L1.bin")).unwrap();
    run(&source, &out, &native()).unwrap();
    assert!(snapshot(&out) == before);
}

#[test]
fn side_files_that_would_not_open_are_refused_before_any_work_but_stop_no_resumed_one() {
    let release = Release::granite();
    for (name, content, words) in [
        ("tokenizer.json", tokenizer_with("normalizer", json!({"type": "NFKC"})), "NFKC"),
        (
            "tokenizer.json",
            tokenizer_with("model", json!({"vocab": {"a": 9999}, "merges": []})),
            "10000 tokens",
        ),
        (GENERATION, json!({"top_p": 3}), "`top_p` must"),
    ] {
        let (source, [fresh, begun]) =
            (release.write(1), [(); 2].map(|()| TempDir::new().unwrap()));
        let stop = |progress: &waste_convert::Progress| match progress.stage {
            Stage::Experts { .. } => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        };
        convert(&Source::Folder(source.path().into()), &begun, &native(), stop).unwrap_err();
        write(&source, name, &content);
        assert_refused(run(&source, &fresh, &native()), words);
        assert_refused(run(&source, &fresh, &native()), source.path().join(name).to_str().unwrap());
        assert!(snapshot(&fresh).is_empty());
        run(&source, &begun, &native()).unwrap();
    }
}

#[test]
fn added_tokens_need_no_rows_and_rows_need_no_tokens() {
    let mut config = Shape::TinyGranite.config();
    config["vocab_size"] = 2048.into();
    let source = Release::new(config, Dtype::BF16, Dtype::BF16).write(1);
    for pad in [1, 2048] {
        let added = json!([{"id": pad, "content": "<|pad|>", "special": true}]);
        write(&source, "tokenizer.json", &tokenizer_with("added_tokens", added));
        let out = TempDir::new().unwrap();
        run(&source, &out, &options(|options| options.lossless = true)).unwrap();
        let model = open(&out);
        let ids = model.tokenizer().unwrap().encode("a<|pad|>", Mode::Markup).unwrap();
        assert_eq!(ids, [0, pad]);
        let logits = model.eval(&mut model.session().unwrap(), &ids, &mut ()).map(drop);
        assert_eq!(logits.is_ok(), pad < 2048);
    }
}

#[test]
fn the_tokens_that_end_a_turn_are_stops_though_no_config_names_them() {
    let (source, out) = (Release::granite().write(1), TempDir::new().unwrap());
    let names = [
        "<|start|>",
        "<|channel|>",
        "<|message|>",
        "<|constrain|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
    ];
    let added = (10..).zip(names).map(|(id, name)| json!({"id": id, "content": name}));
    write(&source, "tokenizer.json", &tokenizer_with("added_tokens", added.collect()));
    let template = "{% for m in messages %}<|start|><|channel|><|message|>{% if m.role != 'user' %}\
                    {{ m.content }}{% endif %}<|return|>{% endfor %}";
    fs::write(source.path().join("chat_template.jinja"), template).unwrap();
    run(&source, &out, &native()).unwrap();
    let model = open(&out);
    assert_eq!([14, 15, 16].map(|id| model.is_eos(id)), [false, true, true]);
}
