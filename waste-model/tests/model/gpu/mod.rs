//! Whole models on a GPU. `WASTE_TEST_GPU` names the adapter, and without any these tests are skipped.

mod choosing;
mod failures;

use std::ops::ControlFlow;

use tempfile::TempDir;
use waste_model::format::synth::{self, Shape};
use waste_model::format::{ExpertFormat, Storage, Trellis};
use waste_model::testing::{gpu_name, pretend_card};
use waste_model::{Generation, Generator, GpuChoice, Model, Options, Plan, Precision, Sampling};

use crate::support::{distance, record};

const PROMPT: u32 = 70;

fn on_cpu() -> Options {
    Options::default().context(200).threads(2)
}

fn on_gpu() -> Option<Options> {
    Some(on_cpu().gpu(GpuChoice::Named(gpu_name(std::env::var("WASTE_TEST_GPU").ok())?)))
}

/// A small Kimi K3 in trellis codes, with three layers of experts.
fn container() -> TempDir {
    let (dir, shape) = (TempDir::new().unwrap(), Shape::Tiny);
    let settings = shape.settings().with_experts(ExpertFormat::Trellis(Trellis::T3));
    synth::write(&dir, &shape.config(), &settings.with_trunk(Storage::T4), 1).unwrap();
    dir
}

/// As [`run_anyhow`], on a GPU that does not fail. The CPU's right answer would hide a fault.
fn run(model: &Model) -> Vec<f32> {
    let logits = run_anyhow(model);
    assert!(model.gpu_stats().is_none_or(|stats| !stats.has_failed));
    logits
}

/// The logits of a prompt that is longer than the smallest batch, then of short steps.
fn run_anyhow(model: &Model) -> Vec<f32> {
    let (mut session, ids) = (model.session().unwrap(), Vec::from_iter(3..PROMPT + 8));
    let (prompt, rest) = ids.split_at(PROMPT as usize);
    [prompt, &rest[..1], &rest[1..]].map(|ids| record(model, &mut session, ids).logits).concat()
}

#[test]
fn exact_precision_gives_the_logits_of_the_cpu() {
    let (Some(options), dir) = (on_gpu(), container()) else { return };
    let [gpu, cpu] =
        [options, on_cpu()].map(|it| Model::open(&dir, &it.precision(Precision::Exact)).unwrap());
    assert!(distance(&run(&gpu), &run(&cpu)) <= 5e-4);
    assert_eq!(cpu.gpu_stats(), None);
}

#[test]
fn a_prompt_uploads_each_expert_once_and_decoding_uploads_no_weight() {
    let (Some(options), dir) = (on_gpu(), container()) else { return };
    let model = Model::open(&dir, &options).unwrap();
    let mut session = model.session().unwrap();
    let routes = record(&model, &mut session, &Vec::from_iter(0..PROMPT)).routes;
    let chosen = routes.iter().flat_map(|route| route[2..].iter().map(|expert| (route[1], expert)));
    let experts = std::collections::BTreeSet::from_iter(chosen).len() as u64;
    let prefill = model.gpu_stats().unwrap();
    assert!(
        prefill.experts == experts && prefill.expert_bytes <= experts * model.plan().record_bytes
    );
    assert!(
        prefill.expert_submissions <= 3 * 5 && prefill.waits == prefill.submissions,
        "{prefill:?}"
    );

    model.eval(&mut session, &[5], &mut ()).unwrap();
    let decode = model.gpu_stats().unwrap().since(&prefill);
    assert!(decode.experts == 0 && decode.products > decode.submissions && !decode.has_failed);
    assert!(
        decode.uploaded_bytes < model.plan().gpu.as_ref().unwrap().trunk_bytes / 4,
        "{decode:?}"
    );
}

#[test]
fn a_run_repeats_to_the_bit_whatever_the_budget_and_the_threads() {
    let (Some(options), dir) = (on_gpu(), container()) else { return };
    let roomy = Model::open(&dir, &options).unwrap();
    let tight = Model::open(&dir, &options.budget(roomy.plan().floor_bytes).threads(1)).unwrap();
    assert!(tight.plan().batch_tokens < PROMPT as usize);
    let expected = run(&roomy);
    assert!(expected == run(&roomy) && expected == run(&tight));
}

#[test]
fn a_prompt_is_the_same_whether_the_trunk_is_held_uploaded_or_streamed() {
    let (Some(options), dir) = (on_gpu(), container()) else { return };
    let plan = Plan::for_container(&dir, &options).unwrap();
    let gpu = plan.gpu.unwrap();
    let all = [
        options.clone(),
        options.clone().gpu_budget(gpu.work_bytes + gpu.trunk_bytes / 2),
        options.stream_trunk(true).budget(plan.streaming_floor_bytes),
    ];
    let models = all.map(|options| Model::open(&dir, &options).unwrap());
    let [whole, part, none] =
        models.each_ref().map(|it| it.plan().gpu.as_ref().unwrap().trunk_bytes);
    assert!(none == 0 && (1..=whole / 2).contains(&part), "{whole} {part} {none}");
    let ids = Vec::from_iter(0..40);
    let [a, b, c] = models.map(|model| record(&model, &mut model.session().unwrap(), &ids));
    assert!(a == b && a == c);
}

#[test]
fn drafts_change_no_bit() {
    let (Some(options), dir) = (on_gpu(), container()) else { return };
    // The bias makes a text that repeats itself.
    let sampling = Sampling::new().temperature(1.0).seed(3).bias(7, 30.0);
    let generation = Generation::new().sampling(sampling).max_tokens(20).ignore_eos(true);
    let [(plain, none), (drafted, some)] = [false, true].map(|drafts| {
        let model = Model::open(&dir, &options.clone().drafts(drafts)).unwrap();
        let mut generator = Generator::new(&model).unwrap();
        let reply = generator
            .generate(&[7; 30], &generation, &mut (), |_| ControlFlow::Continue(()))
            .unwrap();
        let logits = generator.session(&mut ()).unwrap().logits().unwrap().to_vec();
        ((reply.tokens, logits), reply.drafted)
    });
    assert_eq!(plain.0, drafted.0);
    assert!(plain == drafted && none == 0 && some > 0, "{some} were drafted");
}

#[test]
fn a_card_frees_the_ram_of_what_it_holds_and_shared_memory_counts_once() {
    let (Some(options), dir) = (on_gpu(), container()) else { return };
    let all = [on_cpu(), options.clone(), pretend_card(options, false)];
    let [cpu, any, card] =
        all.map(|options| Plan::for_container(&dir, &options.chunk(64)).unwrap());
    let (any_gpu, card_gpu) = (any.gpu.as_ref().unwrap(), card.gpu.as_ref().unwrap());
    assert!(card_gpu.trunk_bytes > cpu.trunk_bytes / 2);
    assert_eq!(card.floor_bytes + card_gpu.trunk_bytes, cpu.floor_bytes + card_gpu.ram_bytes);
    if any_gpu.device.shares_memory {
        assert_eq!(any.floor_bytes, cpu.floor_bytes + any_gpu.ram_bytes);
        assert!(
            any_gpu.ram_bytes > card_gpu.ram_bytes && any_gpu.trunk_bytes == card_gpu.trunk_bytes
        );
    }
}

#[test]
fn experts_without_a_shader_stay_on_the_cpu() {
    let (Some(options), dir) = (on_gpu(), TempDir::new().unwrap()) else { return };
    synth::write(&dir, &Shape::TinyLinear.config(), &Shape::TinyLinear.settings(), 1).unwrap();
    let [gpu, cpu] =
        [options, on_cpu()].map(|it| Model::open(&dir, &it.precision(Precision::Exact)).unwrap());
    assert_eq!(gpu.plan().gpu.as_ref().unwrap().left_to_cpu, ["experts in VQ3R"]);
    assert!(distance(&run(&gpu), &run(&cpu)) <= 5e-4);
    assert!(gpu.gpu_stats().is_some_and(|it| it.experts == 0 && it.products > 0 && !it.has_failed));
}
