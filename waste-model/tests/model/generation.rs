//! Generation, conversations and perplexity on random models, against plain forward passes.

use std::fs;
use std::ops::ControlFlow;

use tempfile::TempDir;
use waste_model::format::synth::{self, Shape};
use waste_model::format::{Container, Manifest};
use waste_model::tokenizer::Mode;
use waste_model::{
    Conversation, Error, Finish, Generation, Generator, Logits, Model, Observer, Options,
    Perplexity, Plan, Precision, Progress, ReplyDelta, Segment,
};

const TEXT: &str = "The tide comes in twice a day, and the ferry waits for it.";

fn container(shape: Shape, seed: u64) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    synth::write(dir.path(), &shape.config(), &shape.settings(), seed).unwrap();
    dir
}

fn open(dir: &TempDir) -> Model {
    let options = Options::default().precision(Precision::Exact).context(256).threads(1);
    Model::open(dir.path(), &options).unwrap()
}

fn go_on(_: ReplyDelta) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn probabilities(model: &Model, tokens: &[u32]) -> Vec<f64> {
    let mut session = model.session().unwrap();
    let logits = model.eval(&mut session, tokens, &mut ()).unwrap();
    let sum: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
    logits.iter().map(|&logit| f64::from(logit).exp() / sum).collect()
}

fn best(probabilities: &[f64]) -> u32 {
    (0..).zip(probabilities).max_by(|a, b| a.1.total_cmp(b.1)).unwrap().0
}

struct Cancel;

impl Observer for Cancel {
    fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
        if progress.done > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

#[test]
fn greedy_replies_follow_the_logits_across_calls() {
    let dir = container(Shape::Tiny, 1);
    let (model, generation) = (open(&dir), Generation::new().max_tokens(3).ignore_eos(true));
    let (mut generator, mut expected) = (Generator::new(&model).unwrap(), Vec::new());
    for prompt in [&[72, 105][..], &[33], &[]] {
        generator.generate(prompt, &generation, &mut (), go_on).unwrap();
        expected.extend_from_slice(prompt);
        (0..3).for_each(|_| expected.push(best(&probabilities(&model, &expected))));
        assert_eq!(generator.tokens(), expected);
    }
    let session = generator.session(&mut ()).unwrap().try_clone().unwrap();
    assert_eq!(Generator::resume(&model, session).unwrap().tokens(), expected);
}

#[test]
fn a_cut_reply_is_closed_and_nothing_is_computed_twice() {
    let dir = container(Shape::Tiny, 1);
    let (model, generation) = (open(&dir), Generation::new().max_tokens(3));
    let markup = |text| model.tokenizer().unwrap().encode(text, Mode::Markup).unwrap();
    let mut conversation = Conversation::new(&model).unwrap().system("S");
    let first = conversation.say("A", &generation, &mut (), go_on).unwrap();
    let second = conversation.say("B", &generation, &mut (), go_on).unwrap();
    assert_eq!(first.finish, Finish::MaxTokens);

    let opening = markup(
        "<|open|>system<|sep|>S<|end_of_msg|><|open|>user<|sep|>A<|end_of_msg|>\
         <|open|>assistant<|sep|>",
    );
    let follow_up =
        markup("<|end_of_msg|><|open|>user<|sep|>B<|end_of_msg|><|open|>assistant<|sep|>");
    let expected = [&opening[..], &first.tokens, &follow_up, &second.tokens].concat();
    assert_eq!(conversation.tokens(), expected);
    let passed = [first.prefill, first.decode, second.prefill, second.decode].map(|t| t.tokens);
    assert_eq!(passed.iter().sum::<usize>(), expected.len() - 1);

    conversation.reset();
    conversation.say("A", &generation, &mut (), go_on).unwrap();
    assert_eq!(conversation.tokens(), [opening, first.tokens].concat());
}

#[test]
fn a_cancelled_or_refused_turn_changes_nothing() {
    let dir = container(Shape::Tiny, 1);
    let (model, generation) = (open(&dir), Generation::new().max_tokens(3));
    let [mut calm, mut troubled] = [(); 2].map(|()| Conversation::new(&model).unwrap());
    for text in ["A", "B"] {
        let cancelled = troubled.say("never mind", &generation, &mut Cancel, go_on);
        assert!(matches!(cancelled, Err(Error::Cancelled)));
        let long = troubled.say(&"x".repeat(300), &generation, &mut (), go_on);
        assert!(matches!(long, Err(Error::ContextFull { .. })));
        let [a, b] = [&mut calm, &mut troubled]
            .map(|conversation| conversation.say(text, &generation, &mut (), go_on).unwrap());
        assert_eq!((a.tokens, a.prefill.tokens), (b.tokens, b.prefill.tokens));
    }
}

#[test]
fn markers_stay_text_unless_the_conversation_is_raw() {
    let dir = container(Shape::Tiny, 1);
    let (model, generation) = (open(&dir), Generation::new().max_tokens(1));
    let bos = model.tokenizer().unwrap().control_id("[BOS]").unwrap();
    for (conversation, expected) in [(Conversation::new(&model), 0), (Conversation::raw(&model), 1)]
    {
        let mut conversation = conversation.unwrap();
        conversation.say("[BOS]", &generation, &mut (), go_on).unwrap();
        assert_eq!(conversation.tokens().iter().filter(|&&id| id == bos).count(), expected);
    }
}

#[test]
fn a_model_without_a_tokenizer_generates_ids() {
    let dir = container(Shape::Tiny, 1);
    fs::remove_file(dir.path().join("tokenizer.model")).unwrap();
    let (model, generation) = (open(&dir), Generation::new().max_tokens(2).ignore_eos(true));
    let reply =
        Generator::new(&model).unwrap().generate(&[1], &generation, &mut (), go_on).unwrap();
    assert_eq!((reply.tokens.len(), &*reply.text), (2, ""));
    assert!(matches!(Conversation::raw(&model), Err(Error::Tokenizer(_))));
}

#[test]
fn perplexity_scores_the_second_half_of_each_window() {
    let dirs = [1, 2].map(|seed| container(Shape::Tiny, seed));
    let (model, base) = (open(&dirs[0]), open(&dirs[1]));
    let ids: Vec<u32> = TEXT.bytes().map(u32::from).collect();
    let mut sums = [0.0; 4];
    for window in [&ids[..9], &ids[9..18]] {
        for end in 5..=8 {
            let (q, p) =
                (probabilities(&model, &window[..end]), probabilities(&base, &window[..end]));
            sums[0] -= q[window[end] as usize].ln();
            sums[1] -= p[window[end] as usize].ln();
            sums[2] += p.iter().zip(&q).map(|(p, q)| p * (p / q).ln()).sum::<f64>();
            sums[3] += f64::from(best(&p) == best(&q));
        }
    }

    let (perplexity, mut seen) = (Perplexity::new().window(9).max_windows(2), Vec::new());
    let score = perplexity.measure(&model, Some(&base), TEXT, &mut (), |s| seen.push(s.tokens));
    let (score, against) = score.map(|score| (score, score.base.unwrap())).unwrap();
    assert_eq!((seen, score.tokens), (vec![4, 8], 8));
    let found = [score.perplexity.ln(), against.perplexity.ln(), against.kl, against.top1];
    for (found, sum) in found.into_iter().zip(sums) {
        assert!((found - sum / 8.0).abs() < 1e-3, "{found} against {}", sum / 8.0);
    }
    let alone = perplexity.measure(&model, None, TEXT, &mut (), |_| ()).unwrap();
    assert_eq!((alone.perplexity, alone.base), (score.perplexity, None));
}

#[test]
fn perplexity_refuses_what_it_cannot_score() {
    let dirs = [Shape::Tiny, Shape::TinyLinear].map(|shape| container(shape, 1));
    let (model, other) = (open(&dirs[0]), open(&dirs[1]));
    let measure = |window, base| {
        Perplexity::new().window(window).measure(&model, base, TEXT, &mut (), |_| ()).unwrap_err()
    };
    assert!(matches!(measure(64, None), Error::TextTooShort { tokens: 58, window: 64, .. }));
    assert!(matches!(measure(2, None), Error::Option { name: "window", .. }));
    assert!(matches!(measure(8, Some(&other)), Error::OtherVocabulary { .. }));
}

#[test]
fn two_models_share_one_budget() {
    let (dir, perplexity) = (container(Shape::Tiny, 1), Perplexity::new().window(16));
    let share =
        |budget| perplexity.share(dir.path(), dir.path(), &Options::default().budget(budget));
    let Err(Error::Budget { floor, .. }) = share(1) else { panic!("one byte is enough") };
    assert!(share(floor - 1).is_err());
    for budget in [floor, floor + 12_345, 1 << 30] {
        let plans = share(budget).unwrap().map(|o| Plan::for_container(dir.path(), &o).unwrap());
        assert!(plans[0].budget_bytes + plans[1].budget_bytes < budget);
        assert!(plans.iter().all(|plan| plan.expert_cache_bytes.is_some() && plan.ctx == 16));
    }
}

#[test]
fn an_empty_prompt_continues_a_session_that_has_seen_every_token() {
    let dir = container(Shape::Tiny, 1);
    let (model, generation) = (open(&dir), Generation::new().max_tokens(1).ignore_eos(true));
    let mut generator = Generator::new(&model).unwrap();
    assert!(matches!(
        generator.generate(&[], &generation, &mut (), go_on),
        Err(Error::EmptyPrompt)
    ));
    generator.generate(&[72, 105], &generation, &mut (), go_on).unwrap();
    let tokens = generator.session(&mut ()).unwrap().tokens().to_vec();
    let kept = generator.session(&mut ()).unwrap().try_clone().unwrap();
    let moved = Generator::resume(&model, kept).unwrap().into_session(&mut ()).unwrap();
    let mut blind = model.session().unwrap();
    model.forward(&mut [Segment::new(&mut blind, &tokens).logits(Logits::None)], &mut ()).unwrap();

    let [moved, blind] = [moved, blind].map(|session| Generator::resume(&model, session).unwrap());
    let next = best(&probabilities(&model, &tokens));
    for (mut generator, passed) in [(generator, 0), (moved, 0), (blind, 3)] {
        let reply = generator.generate(&[], &generation, &mut (), go_on).unwrap();
        assert_eq!((reply.tokens, reply.prefill.tokens), (vec![next], passed));
    }
    let foreign = open(&dir).session().unwrap();
    assert!(matches!(Generator::resume(&model, foreign), Err(Error::ForeignSession)));
}

#[test]
fn a_text_far_too_long_is_not_encoded_to_its_end() {
    let dir = container(Shape::Tiny, 1);
    let (model, text) = (open(&dir), TEXT.repeat(20_000));
    let refusal = Conversation::new(&model).unwrap().say(&text, &Generation::new(), &mut (), go_on);
    assert!(matches!(refusal, Err(Error::ContextFull { needed: 257..20_000, room: 256, .. })));
}

#[test]
fn a_quoted_image_placeholder_stays_text() {
    let dir = container(Shape::Tiny, 1);
    let specials = dir.path().join("specials.json");
    let names = fs::read_to_string(&specials).unwrap().replace("[EOS]", "<|media_pad|>");
    fs::write(specials, names).unwrap();
    let mut manifest = Manifest::load(&dir).unwrap();
    manifest.record_checksums(&dir, || ControlFlow::Continue(())).unwrap();
    Container::publish(&dir, manifest).unwrap();
    let (model, text) = (open(&dir), "a <|kimi_image_placeholder|> and <|media_pad|>");
    assert!(model.tokenizer().unwrap().control_id("<|media_pad|>").is_some());
    let mut conversation = Conversation::new(&model).unwrap();
    conversation.say(text, &Generation::new().max_tokens(1), &mut (), go_on).unwrap();
    let bytes: Vec<u32> = text.bytes().map(u32::from).collect();
    assert!(conversation.tokens().windows(bytes.len()).any(|ids| ids == bytes));
}

#[test]
fn an_observer_may_ask_for_the_totals() {
    struct Asking<'a>(&'a Model, Vec<u64>);

    impl Observer for Asking<'_> {
        fn progress(&mut self, _: Progress) -> ControlFlow<()> {
            let _ = (self.0.profile(), self.0.direct_io());
            self.1.push(self.0.stats().hits + self.0.stats().misses);
            ControlFlow::Continue(())
        }
    }

    let dir = container(Shape::Tiny, 1);
    let model = open(&dir);
    let (mut session, mut asking) = (model.session().unwrap(), Asking(&model, Vec::new()));
    for token in [1, 2] {
        model.eval(&mut session, &[token], &mut asking).unwrap();
    }
    asking.1.dedup();
    assert_eq!(asking.1, [0, (model.stats().hits + model.stats().misses) / 2]);
}

#[test]
fn a_reply_is_sampled_as_the_model_asks_unless_told_otherwise() {
    let (dir, shape) = (tempfile::tempdir().unwrap(), waste_model::format::synth::Shape::Tiny);
    waste_model::format::synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
    std::fs::write(dir.path().join("generation_config.json"), r#"{"presence_penalty": 9}"#)
        .unwrap();
    let model = Model::open(&dir, &waste_model::Options::default().threads(1)).unwrap();
    let mut logits = vec![0.0; model.manifest().model().vocab];
    (logits[97], logits[98]) = (2.0, 1.0);
    let two_tokens = |generation: Generation| {
        let mut reply = waste_model::ReplyInProgress::new(&model, &generation).unwrap();
        [(); 2].map(|()| reply.sample(&logits).unwrap().token.unwrap())
    };
    assert_eq!(two_tokens(Generation::new()), [97, 98]);
    assert_eq!(two_tokens(Generation::new().sampling(waste_model::Sampling::new())), [97, 97]);
}
