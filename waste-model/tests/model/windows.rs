//! A sliding window keeps only its window, and has all that the other kinds of state have.

use std::ops::ControlFlow;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use waste_model::format::{Manifest, Settings, synth};
use waste_model::probe::{Input, Probe, Routed};
use waste_model::{
    Error, Generation, Generator, Logits, Model, Observer, Options, Phase, Plan, Precision,
    Prefixes, Progress, Sampling, Segment, Session,
};

const WINDOW: usize = 20;
const LAYERS: usize = 2;
/// The floats of one position's queries, and those of its keys and values.
const QUERY_FLOATS: usize = 4 * 16;
const ROW_FLOATS: usize = 2 * 2 * 16;

fn write(mut config: Value) -> TempDir {
    let sizes = json!({
        "hidden_size": 32, "vocab_size": 270, "num_local_experts": 4, "num_experts_per_tok": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
    });
    config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
    let dir = tempdir().unwrap();
    synth::write(&dir, &config, &Settings::default(), 1).unwrap();
    dir
}

/// A model in which every layer has this window.
fn uniform(window: Option<usize>) -> TempDir {
    write(json!({
        "model_type": "qwen3_moe", "num_hidden_layers": LAYERS, "moe_intermediate_size": 32,
        "use_sliding_window": true, "sliding_window": window,
    }))
}

/// A model with sinks, and with a layer that sees every position between two that have a window.
fn mixed() -> TempDir {
    write(json!({
        "model_type": "gpt_oss", "num_hidden_layers": 3, "intermediate_size": 32,
        "sliding_window": WINDOW,
    }))
}

fn exact() -> Options {
    Options::default().threads(1).precision(Precision::Exact).context(700)
}

/// A model whose batches are shorter than the tests' prompts.
fn open(dir: TempDir) -> (TempDir, Model) {
    let model = Model::open(&dir, &exact().chunk(150)).unwrap();
    (dir, model)
}

fn ids(count: usize, salt: usize) -> Vec<u32> {
    (0..count).map(|i| ((i * i * 7 + i * 13 + salt) % 256) as u32).collect()
}

fn eval(model: &Model, session: &mut Session, tokens: &[u32]) -> Vec<f32> {
    model.eval(session, tokens, &mut ()).unwrap().to_vec()
}

fn after(model: &Model, tokens: &[u32]) -> Session {
    let mut session = model.session().unwrap();
    eval(model, &mut session, tokens);
    session
}

/// Checks that `session` goes on as one does that has seen `tokens` in one call, and nothing else.
#[track_caller]
fn assert_holds(model: &Model, session: &mut Session, tokens: &[u32]) {
    assert_eq!(session.tokens(), tokens);
    let expected = after(model, &[tokens, &[5]].concat());
    assert!(eval(model, session, &[5]) == expected.logits().unwrap());
}

/// Cancels a pass after this many layers of its batches.
struct CancelAfter(usize);

impl Observer for CancelAfter {
    fn progress(&mut self, _: Progress) -> ControlFlow<()> {
        self.0 = self.0.checked_sub(1).map_or(ControlFlow::Break(()), ControlFlow::Continue)?;
        ControlFlow::Continue(())
    }
}

#[test]
fn a_token_sees_exactly_its_window() {
    let ((_dir, model), plain) = (open(uniform(Some(WINDOW))), uniform(None));
    let plain = Model::open(&plain, &exact()).unwrap();
    for (len, is_same) in [(WINDOW, true), (WINDOW + 1, false)] {
        let [ours, theirs] = [&model, &plain].map(|model| after(model, &ids(len, 1)));
        assert_eq!(ours.logits() == theirs.logits(), is_same, "{len}");
    }
    // Each layer carries a token's influence one window further.
    let (tokens, reach) = (ids(300, 1), LAYERS * (WINDOW - 1));
    for (back, is_same) in [(reach, false), (reach + 1, true)] {
        let mut edited = tokens.clone();
        edited[tokens.len() - 1 - back] ^= 1;
        assert_eq!(after(&model, &edited).logits() == after(&model, &tokens).logits(), is_same);
    }
}

#[test]
fn no_bit_depends_on_the_calls_or_on_what_shares_the_pass() {
    let ((_dir, model), tokens, others) = (open(mixed()), ids(560, 1), ids(560, 2));
    for step in [1, 7, 100] {
        let [mut a, mut b] = [(); 2].map(|()| model.session().unwrap());
        for (ours, theirs) in tokens.chunks(step).zip(others.chunks(step)) {
            let segments = &mut [Segment::new(&mut a, ours), Segment::new(&mut b, theirs)];
            model.forward(segments, &mut ()).unwrap();
        }
        assert_holds(&model, &mut a, &tokens);
        assert_holds(&model, &mut b, &others);
    }
}

#[test]
fn neither_memory_nor_work_grows_with_the_context() {
    let (dir, model) = open(uniform(Some(WINDOW)));
    let [short, long] =
        [1000, 30_000].map(|ctx| Plan::for_container(&dir, &exact().context(ctx)).unwrap());
    // Only the list of token ids grows.
    assert_eq!(long.state_bytes - short.state_bytes, 4 * 29_000);
    assert_eq!(
        (long.position_bytes, long.recurrent_bytes),
        (0, (4 * LAYERS * WINDOW * ROW_FLOATS) as u64)
    );

    let mut session = model.session().unwrap();
    let growing = WINDOW * (WINDOW + 1) / 2;
    for (tokens, keys, pairs) in
        [(100, 100, growing + 80 * WINDOW), (1, WINDOW, WINDOW), (90, 89 + WINDOW, 90 * WINDOW)]
    {
        let before = model.profile();
        eval(&model, &mut session, &ids(tokens, 1));
        let work = model.profile().since(&before).get(Phase::Attention);
        let expected = [4 * ROW_FLOATS * keys, 2 * QUERY_FLOATS * pairs];
        assert_eq!([work.bytes, work.multiply_adds], expected.map(|each| (LAYERS * each) as u64));
    }
}

#[test]
fn only_a_prompt_at_fast_precision_attends_in_integers() {
    let (dir, prompt, reply) = (uniform(None), ids(40, 1), ids(3, 2));
    for (precision, pairs) in [(Precision::Fast, 40 * 41 / 2), (Precision::Exact, 0)] {
        // No batch holds more than 15 of the prompt's tokens.
        let model = Model::open(&dir, &exact().precision(precision).chunk(20)).unwrap();
        let [mut a, mut b] = [(); 2].map(|()| model.session().unwrap());
        let segments = &mut [Segment::new(&mut a, &reply), Segment::new(&mut b, &prompt)];
        model.forward(segments, &mut ()).unwrap();
        let work = model.profile().get(Phase::Attention);
        assert_eq!(work.int16_multiply_adds, (LAYERS * 2 * QUERY_FLOATS * pairs) as u64);
    }
}

#[test]
fn a_window_that_is_longer_than_the_context_costs_no_more_than_none() {
    let [(wide, bytes), (plain, plain_bytes)] = [Some(1 << 20), None].map(|window| {
        let dir = uniform(window);
        let model = Model::open(&dir, &exact()).unwrap();
        (after(&model, &ids(700, 1)).logits().unwrap().to_vec(), model.plan().state_bytes)
    });
    assert!(wide == plain && bytes == plain_bytes);
}

#[test]
fn a_cancelled_call_leaves_the_session_as_it_was_for_a_copy_and_a_file_too() {
    let ((dir, model), tokens) = (open(mixed()), ids(170, 1));
    let path = dir.path().join("saved.session");
    for (len, layers) in [(3, 1), (70, 1), (450, 1), (450, 5)] {
        let mut session = after(&model, &tokens);
        let outcome = model.eval(&mut session, &ids(len, 2), &mut CancelAfter(layers));
        assert!(matches!(outcome, Err(Error::Cancelled)));
        let (copy, mut loaded) = (session.try_clone().unwrap(), after(&model, &ids(30, 3)));
        model.save_session(&session, &[], &path, &mut ()).unwrap();
        model.load_session(&mut loaded, &path, &mut ()).unwrap();
        for mut session in [session, copy, loaded] {
            assert_holds(&model, &mut session, &tokens);
        }
    }
}

#[test]
fn a_paused_pass_goes_on_or_gives_way_to_other_tokens() {
    let ((_dir, model), tokens, more) = (open(mixed()), ids(170, 1), ids(140, 2));
    for next in [more.clone(), ids(3, 3)] {
        let mut session = after(&model, &tokens);
        let segment = Segment::new(&mut session, &more).pausable(true);
        assert!(model.forward(&mut [segment], &mut CancelAfter(1)).is_err());
        assert_eq!(session.paused(), Some((&more[..], 1)));
        model.forward(&mut [Segment::new(&mut session, &next).pausable(true)], &mut ()).unwrap();
        assert_holds(&model, &mut session, &[&tokens[..], &next].concat());
    }
}

#[test]
fn a_session_rewinds_only_to_its_start() {
    let ((_dir, model), tokens) = (open(mixed()), ids(170, 1));
    let mut session = after(&model, &tokens);
    assert!(!session.rewind(30));
    assert_holds(&model, &mut session, &tokens);
    assert!(session.rewind(0));
    assert_holds(&model, &mut session, &[]);
}

#[test]
fn a_session_file_holds_the_window_alone_and_fits_any_context() {
    let (dir, model) = open(uniform(Some(WINDOW)));
    let path = dir.path().join("saved.session");
    let [_, early, late] = [3, WINDOW, 300].map(|len| {
        let (tokens, other) = (ids(len, 1), Model::open(&dir, &exact().context(len + 1)).unwrap());
        for (from, to) in [(&model, &other), (&other, &model)] {
            let mut session = to.session().unwrap();
            std::fs::write(&path, []).unwrap();
            from.save_session(&after(from, &tokens), &[], &path, &mut ()).unwrap();
            to.load_session(&mut session, &path, &mut ()).unwrap();
            assert_holds(to, &mut session, &tokens);
        }
        crate::saves::blobs(&std::fs::read(&path).unwrap()).len()
    });
    assert_eq!(late - early, 4 * (300 - WINDOW));
}

#[test]
fn a_prompt_goes_on_from_each_checkpoint_in_memory_and_on_disk() {
    [uniform(Some(WINDOW)), mixed()].into_iter().for_each(check_checkpoints);
}

fn check_checkpoints(dir: TempDir) {
    let ((_dir, model), folder, tokens) = (open(dir), tempdir().unwrap(), ids(400, 1));
    let on_disk = || Prefixes::open(&model, &folder, 1 << 30, &mut ()).unwrap();
    let key = |prefixes: &Prefixes, tokens: &[u32]| {
        let mut key = prefixes.key();
        key.extend(tokens);
        key
    };
    let mut in_memory = Prefixes::new(&model);
    in_memory.set_memory(1 << 30);
    for prefixes in [&mut in_memory, &mut on_disk()] {
        let mut session = after(&model, &tokens[..4]);
        [7, 130, 333].into_iter().for_each(|position| session.checkpoint_at(position).unwrap());
        eval(&model, &mut session, &tokens[4..]);
        assert!(prefixes.save(&mut session, &key(prefixes, &tokens), Logits::Last));
    }
    for mut prefixes in [in_memory, on_disk()] {
        for (common, reused) in [(6, 0), (100, 7), (130, 130), (399, 333), (400, 400)] {
            let key = key(&prefixes, &[&tokens[..common], &[260]].concat());
            let mut session = after(&model, &ids(50, 2));
            assert_eq!(prefixes.restore(&mut session, &key).unwrap(), reused);
            assert_holds(&model, &mut session, &tokens[..reused]);
        }
    }
}

#[test]
fn drafts_change_no_reply_while_the_ring_turns() {
    let dir = mixed();
    // The bias makes a text that repeats itself, with a slip now and then.
    let sampling = Sampling::new().temperature(1.0).seed(3).bias(7, 11.0);
    let generation = Generation::new().sampling(sampling).max_tokens(200).ignore_eos(true);
    for precision in [Precision::Exact, Precision::Fast] {
        let [(plain, none), (drafted, some)] = [false, true].map(|drafts| {
            let model = Model::open(&dir, &exact().precision(precision).drafts(drafts)).unwrap();
            let mut generator = Generator::new(&model).unwrap();
            let reply =
                generator.generate(&[7; 100], &generation, &mut (), |_| ControlFlow::Continue(()));
            let reply = reply.unwrap();
            let logits = generator.session(&mut ()).unwrap().logits().unwrap().to_vec();
            ((reply.tokens, logits), reply.drafted)
        });
        assert!(plain.0.iter().any(|&token| token != 7));
        assert!(plain == drafted && none == 0 && some > 0, "{precision:?} {some}");
    }
}

#[test]
fn calibration_starts_each_text_with_an_empty_window() {
    let dir = uniform(Some(WINDOW));
    let manifest = Manifest::load(&dir).unwrap();
    let mut probe = Probe::open(&manifest, dir.path(), 0, None, 1).unwrap();
    let [both, second] = [vec![ids(200, 1), ids(150, 2)], vec![ids(150, 2)]].map(|texts| {
        let (windows, ids) = (&Vec::from_iter(texts.iter().map(Vec::len)), &texts.concat());
        let (stream, mut routed) = (&probe.embed(ids).unwrap(), Routed::default());
        probe.preview(Input { windows, ids, stream }, &mut routed).unwrap();
        routed.inputs
    });
    assert!(!second.is_empty() && both.ends_with(&second));
}
