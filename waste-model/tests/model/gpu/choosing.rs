//! Which GPU the options choose, and for which work.

use serde_json::{Value, json};
use waste_model::testing::pretend_card;
use waste_model::{GpuChoice, Model, Options, Plan};

use super::{container, on_cpu, on_gpu};

#[test]
fn a_name_that_no_gpu_has_is_refused_with_the_names_that_there_are() {
    let options = on_cpu().gpu("No such device".parse().unwrap());
    let message = Model::open(container(), &options).unwrap_err().to_string();
    assert!(message.contains("No such device"), "{message}");
    assert!(waste_model::gpus().iter().all(|gpu| message.contains(&gpu.name)), "{message}");
    assert_eq!(
        [" AUTO\r\n", "Off"].map(|it| it.parse().ok()),
        [GpuChoice::Auto, GpuChoice::Off].map(Some)
    );
}

#[test]
fn a_switch_or_an_index_is_no_name() {
    assert!(["", "0", "1", "On", "none"].iter().all(|text| text.parse::<GpuChoice>().is_err()));
    assert_eq!("4090".parse().ok(), Some(GpuChoice::Named("4090".into())));
}

#[test]
fn batches_that_are_too_small_for_a_prompt_send_the_gpu_nothing() {
    let (Some(options), dir) = (on_gpu(), container()) else { return };
    let from = |chunk| {
        Plan::for_container(&dir, &options.clone().chunk(chunk))
            .unwrap()
            .gpu
            .unwrap()
            .experts_from_tokens
    };
    assert_eq!([from(16), from(17)], [None, Some(17)]);
}

#[test]
fn the_automatic_choice_never_takes_a_software_adapter() {
    if waste_model::gpus().iter().any(|gpu| !gpu.is_software) {
        return;
    }
    let model = Model::open(container(), &on_cpu().gpu(GpuChoice::Auto)).unwrap();
    assert!(model.plan().gpu.is_none() && model.plan().why_no_gpu.is_some());
    assert!(!model.dir().join("gpu-timings.json").exists());
}

#[test]
fn the_least_gpu_budget_that_an_error_names_is_enough() {
    let (Some(options), dir) = (on_gpu(), container()) else { return };
    let error =
        Plan::for_container(&dir, &options.clone().gpu_budget(1 << 20)).unwrap_err().to_string();
    let least = waste_model::io::parse_size(error.split("at least ").nth(1).unwrap()).unwrap();
    let gpu = Plan::for_container(&dir, &options.gpu_budget(least)).unwrap().gpu.unwrap();
    assert!(gpu.work_bytes + gpu.trunk_bytes <= least);
}

/// No check depends on which device wins the timing, since the test then writes its own results.
#[test]
fn the_automatic_choice_times_once_and_follows_what_it_remembers() {
    let (Some(_), dir) = (on_gpu(), container()) else { return };
    let file = dir.path().join("gpu-timings.json");
    let auto = || pretend_card(Options::default().threads(2).gpu(GpuChoice::Auto), false);
    std::fs::write(&file, "{ damaged").unwrap();
    Plan::for_container(&dir, &auto()).unwrap();
    let saved: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    let key = saved.as_object().unwrap().keys().next().unwrap();
    let remember = |[matrix, expert, resident]: [Option<u32>; 3]| {
        let sizes =
            json!({ "matrix_tokens": matrix, "expert_tokens": expert, "resident_bytes": resident });
        let text = format!("\u{feff}{:#}\r\n", json!({ key: sizes }));
        std::fs::write(&file, &text).unwrap();
        let model = Model::open(&dir, &auto()).unwrap();
        assert_eq!(std::fs::read_to_string(&file).unwrap(), text);
        model
    };
    assert!(remember([None; 3]).plan().why_no_gpu.as_ref().unwrap().contains("no faster"));

    // A token chooses a quarter of the experts, so 64 tokens give each 16.
    let model = remember([Some(32), Some(16), None]);
    let gpu = model.plan().gpu.as_ref().unwrap();
    assert_eq!(
        (gpu.trunk_from_tokens, gpu.experts_from_tokens, gpu.trunk_bytes),
        (Some(32), Some(64), 0)
    );
    let used = [1, 31, 32, 64].map(|tokens| {
        model.eval(&mut model.session().unwrap(), &Vec::from_iter(0..tokens), &mut ()).unwrap();
        model.gpu_stats().map(|stats| [stats.products > 0, stats.experts > 0]).unwrap()
    });
    assert_eq!(used, [[false, false], [false, false], [true, false], [true, true]]);
    let held =
        |bytes| remember([Some(32), None, Some(bytes)]).plan().gpu.as_ref().unwrap().trunk_bytes;
    assert!((1..held(1)).contains(&held(12_000)));
}
