//! Containers whose layers have experts of different widths.

use std::fs;
use std::ops::ControlFlow;

use crate::support::{distance, record};
use tempfile::{TempDir, tempdir};
use waste_model::format::synth::{self, Shape};
use waste_model::format::{self, Manifest, Trellis};
use waste_model::{Model, Options, Plan, Precision};

fn mixed() -> TempDir {
    let model = format::Model::from_config(&Shape::TinyGranite.config()).unwrap();
    let uniform = Manifest::predict(&model, &Shape::TinyGranite.settings()).unwrap();
    let widths = [[2, 2, 2], [4, 4, 4], [2, 3, 4]];
    let manifest = uniform.with_widths(|bank| Trellis::new(widths[bank]).unwrap()).unwrap();
    let dir = tempdir().unwrap();
    synth::write_manifest(&dir, manifest, 1, |_, _| ControlFlow::Continue(())).unwrap();
    dir
}

fn run(model: &Model) -> Vec<f32> {
    let (mut session, ids) = (model.session().unwrap(), Vec::from_iter(3..73));
    [0..67, 67..68, 68..70].map(|step| record(model, &mut session, &ids[step]).logits).concat()
}

#[test]
fn any_budget_and_a_mirror_give_the_same_bits() {
    let (dir, mirror) = (mixed(), mixed());
    for precision in [Precision::Fast, Precision::Exact] {
        let options = Options::default().context(4096).precision(precision);
        let expected = run(&Model::open(&dir, &options).unwrap());
        for options in [options.clone(), options.mirror(mirror.path())] {
            let floor = Plan::for_container(&dir, &options).unwrap().floor_bytes;
            let model = Model::open(&dir, &options.budget(floor)).unwrap();
            assert_eq!(distance(&run(&model), &expected), 0.0);
        }
    }
}

#[test]
fn a_small_record_costs_only_its_own_bytes() {
    let dir = mixed();
    let model = Model::open(&dir, &Options::default()).unwrap();
    run(&model);
    assert_eq!(model.plan().record_bytes, 12_288);
    // The prompt uses nearly every expert, and the cache holds them all.
    let (read, banks) = (model.stats().bytes_read, 8 * (8192 + 12_288 + 8192));
    assert!((banks * 3 / 4..=banks).contains(&read), "{read}");
}

#[test]
fn damage_to_a_small_record_is_named() {
    let dir = mixed();
    let path = dir.path().join("experts-L0.bin");
    let mut bytes = fs::read(&path).unwrap();
    bytes[3 * 8192 + 100] ^= 1;
    fs::write(&path, bytes).unwrap();
    let model = Model::open(&dir, &Options::default()).unwrap();
    let result =
        model.eval(&mut model.session().unwrap(), &Vec::from_iter(3..70), &mut ()).map(drop);
    let message = result.unwrap_err().to_string();
    assert!(message.contains("experts-L0.bin") && message.contains("expert 3"), "{message}");
}
