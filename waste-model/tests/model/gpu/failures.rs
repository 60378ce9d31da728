//! A GPU that fails costs no token and no session.

use std::ops::ControlFlow;

use waste_model::format::TRUNK_FILE;
use waste_model::testing::{lose_gpu_after, pretend_card};
use waste_model::{Generation, Generator, Model, Options, Plan, Precision};

use super::{PROMPT, container, on_cpu, on_gpu, run, run_anyhow};
use crate::support::distance;

fn exact(options: Options) -> Options {
    options.precision(Precision::Exact)
}

/// A card with no RAM to spare for the matrices that it holds.
fn card_at_the_floor(dir: &std::path::Path, options: Options) -> Options {
    let card = pretend_card(exact(options), false);
    card.clone().budget(Plan::for_container(dir, &card).unwrap().floor_bytes)
}

#[test]
fn a_loss_in_the_middle_of_a_prompt_ends_with_the_right_logits() {
    let (Some(options), dir) = (on_gpu(), container()) else { return };
    let expected = run(&Model::open(&dir, &exact(on_cpu())).unwrap());
    let (all, mut among_experts) =
        ([exact(options.clone()), card_at_the_floor(dir.path(), options)], 0);
    // These reach from the attention of the second layer to the end of its experts.
    for (submissions, options) in (8..20).step_by(2).zip(all.iter().cycle()) {
        let model = Model::open(&dir, options).unwrap();
        lose_gpu_after(&model, submissions);
        assert!(distance(&run_anyhow(&model), &expected) <= 5e-4, "after {submissions}");
        let stats = model.gpu_stats().unwrap();
        assert!(stats.has_failed && stats.submissions == submissions, "{stats:?}");
        among_experts += u32::from((1..4).contains(&stats.expert_submissions));
    }
    assert!(among_experts > 0);
}

#[test]
fn a_loss_in_the_middle_of_a_reply_ends_with_the_right_tokens() {
    let (Some(options), dir) = (on_gpu(), container()) else { return };
    let reply = |model: &Model, loses: bool| {
        let (generation, mut seen) = (Generation::new().max_tokens(12).ignore_eos(true), 0);
        let mut generator = Generator::new(model).unwrap();
        let reply = generator.generate(&Vec::from_iter(0..20), &generation, &mut (), |_| {
            seen += 1;
            if loses && seen == 3 {
                lose_gpu_after(model, 7);
            }
            ControlFlow::Continue(())
        });
        (reply.unwrap().tokens, generator.session(&mut ()).unwrap().logits().unwrap().to_vec())
    };
    let (expected, logits) = reply(&Model::open(&dir, &exact(on_cpu())).unwrap(), false);
    for options in [exact(options.clone()), card_at_the_floor(dir.path(), options)] {
        let model = Model::open(&dir, &options).unwrap();
        let got = reply(&model, true);
        assert!(got.0 == expected && distance(&got.1, &logits) <= 5e-4);
        assert!(model.gpu_stats().unwrap().has_failed);
    }
}

#[test]
fn after_a_loss_fast_precision_is_that_of_the_cpu_to_the_bit() {
    let (Some(options), dir) = (on_gpu(), container()) else { return };
    let model = Model::open(&dir, &options).unwrap();
    lose_gpu_after(&model, 1);
    assert!(run_anyhow(&model) == run(&Model::open(&dir, &on_cpu()).unwrap()));
}

#[test]
fn a_failure_while_the_model_opens_leaves_it_to_the_cpu() {
    let (Some(options), dir) = (on_gpu(), container()) else { return };
    let model = Model::open(&dir, &pretend_card(options, true)).unwrap();
    assert!(
        model.plan().gpu.is_none() && model.plan().why_no_gpu.as_ref().unwrap().contains("lost")
    );
    assert!(run(&model) == run(&Model::open(&dir, &on_cpu()).unwrap()));
}

#[test]
fn a_damaged_matrix_is_used_neither_by_the_gpu_nor_in_its_place() {
    let (Some(options), dir) = (on_gpu(), container()) else { return };
    let options = card_at_the_floor(dir.path(), options);
    let model = Model::open(&dir, &options).unwrap();
    let (path, head) =
        (dir.path().join(TRUNK_FILE), model.manifest().model().head.as_ref().unwrap());
    let sound = std::fs::read(&path).unwrap();
    let mut damaged = sound.clone();
    damaged[model.manifest().entry(head).values.start as usize + 9] ^= 1;
    std::fs::write(&path, damaged).unwrap();
    assert!(Model::open(&dir, &options).unwrap_err().to_string().contains(&head.name));

    let (mut session, ids) = (model.session().unwrap(), Vec::from_iter(0..PROMPT));
    lose_gpu_after(&model, 1);
    assert!(model.eval(&mut session, &ids, &mut ()).unwrap_err().to_string().contains(&head.name));
    assert!(session.tokens().is_empty());
    std::fs::write(&path, sound).unwrap();
    let cpu = Model::open(&dir, &exact(on_cpu())).unwrap();
    let expected = cpu.eval(&mut cpu.session().unwrap(), &ids, &mut ()).unwrap().to_vec();
    assert!(distance(model.eval(&mut session, &ids, &mut ()).unwrap(), &expected) <= 5e-4);
}
