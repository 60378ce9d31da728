//! Drafts leave every reply and every state as it would be without them.

use std::ops::ControlFlow;

use waste_model::format::synth::{self, Shape};
use waste_model::{Generation, Generator, Model, Options, Precision, Sampling};

#[test]
fn replies_are_the_same_wherever_they_are_stopped() {
    for shape in [Shape::Tiny, Shape::TinyGranite] {
        let dir = tempfile::tempdir().unwrap();
        synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
        // The bias makes a text that repeats itself, with a slip now and then.
        let sampling = Sampling::new().temperature(1.0).seed(3).bias(7, 10.0);
        let sampling = match shape {
            Shape::Tiny => sampling,
            _ => sampling.min_p(1e-5).typical_p(0.999).repeat_penalty(1.05).repeat_last_n(4),
        };
        let generation = Generation::new().sampling(sampling).max_tokens(30).ignore_eos(true);
        for precision in [Precision::Exact, Precision::Fast] {
            let [(plain, none), (drafted, some)] = [false, true].map(|drafts| {
                let options = Options::default().precision(precision).drafts(drafts).context(100);
                let model = Model::open(&dir, &options).unwrap();
                let (mut generator, mut drafted) = (Generator::new(&model).unwrap(), 0);
                // By the callback, by the limit, and by the end of the context.
                for (prompt, mut left) in [(30, 5), (1, 99), (10, 99)] {
                    let on_piece = |_: waste_model::ReplyDelta| {
                        left -= 1;
                        if left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                    };
                    let reply =
                        generator.generate(&vec![7; prompt], &generation, &mut (), on_piece);
                    drafted += reply.unwrap().drafted;
                }
                let logits = generator.session(&mut ()).unwrap().logits().unwrap().to_vec();
                ((generator.tokens().to_vec(), logits), drafted)
            });
            assert!(plain == drafted && none == 0 && some > 0, "{shape:?} {precision:?} {some}");
        }
    }
}
