//! A context that grows by borrowing from the expert cache.

use std::ops::ControlFlow;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use waste_model::format::synth::{self, Shape};
use waste_model::format::{self, Manifest};
use waste_model::{
    ContextAdvice, Error, KvBits, Loan, Model, Observer, Options, Plan, Precision, Progress, Route,
    Session, testing,
};

/// At this trained length, a whole session takes more than the cache can spare.
const TRAINED: usize = 640;

fn container(trained: usize) -> TempDir {
    let (dir, mut config) = (tempdir().unwrap(), Shape::TinyGranite.config());
    config["max_position_embeddings"] = trained.into();
    config["num_local_experts"] = 16.into();
    synth::write(dir.path(), &config, &Shape::TinyGranite.settings(), 1).unwrap();
    dir
}

fn options() -> Options {
    Options::default().threads(1)
}

fn at_floor(dir: &TempDir) -> Model {
    let floor = Plan::for_container(dir, &options()).unwrap().floor_bytes;
    Model::open(dir, &options().budget(floor)).unwrap()
}

fn ids(count: usize) -> Vec<u32> {
    (0..count as u32).map(|i| i * 7 % 256).collect()
}

fn after(model: &Model, count: usize) -> Session {
    let mut session = model.session().unwrap();
    model.eval(&mut session, &ids(count), &mut ()).unwrap();
    session
}

/// The plan for a slice of K3 with these changes to its config.
fn planner(changes: Value) -> impl Fn(&Options) -> waste_model::Result<Plan> {
    let mut config = Shape::K3Slice.config();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let model = format::Model::from_config(&config).unwrap();
    let manifest = Manifest::predict(&model, &Shape::K3Slice.settings()).unwrap();
    move |options| Plan::for_manifest(&manifest, options)
}

#[test]
fn the_cache_shrinks_and_comes_back_and_no_bit_changes() {
    let dir = container(TRAINED);
    let (model, fixed) = (at_floor(&dir), Model::open(&dir, &options().context(TRAINED)).unwrap());
    let (plan, whole) = (model.plan(), model.plan().expert_cache().unwrap());
    assert!(plan.grows && plan.ctx == TRAINED && whole > 3 * plan.min_expert_cache);

    let mut session = model.session().unwrap();
    assert_eq!(model.expert_cache_bytes(), whole);
    let (mut twin, mut sizes) = (fixed.session().unwrap(), vec![]);
    for step in [300, 20, 1, 318, 1].map(ids) {
        let expected = fixed.eval(&mut twin, &step, &mut ()).unwrap();
        assert!(model.eval(&mut session, &step, &mut ()).unwrap() == expected);
        assert_eq!(model.borrowed_bytes(), plan.session_bytes(session.tokens().len()));
        sizes.push(model.expert_cache_bytes());
    }
    assert!(whole > sizes[0] && sizes[0] > sizes[2] && sizes[4] == plan.min_expert_cache);
    assert_eq!(model.borrowed_bytes(), plan.lendable_bytes);
    assert_eq!(fixed.expert_cache_bytes(), fixed.plan().expert_cache().unwrap());

    assert!(session.rewind(300) && twin.rewind(300));
    assert_eq!(model.expert_cache_bytes(), sizes[0]);
    let expected = fixed.eval(&mut twin, &[5], &mut ()).unwrap();
    assert!(model.eval(&mut session, &[5], &mut ()).unwrap() == expected);
    session.reset();
    assert_eq!(model.expert_cache_bytes(), whole);
}

#[test]
fn sessions_clones_and_loans_add_up_and_may_outlive_the_model() {
    let dir = container(TRAINED);
    let model = at_floor(&dir);
    let (plan, first) = (model.plan().clone(), after(&model, 100));
    let mut copy = std::thread::scope(|s| s.spawn(|| first.try_clone().unwrap()).join().unwrap());
    let mut loan = model.borrow(1000);
    assert_eq!(model.borrowed_bytes(), 2 * plan.session_bytes(100) + 1000);

    // More than the cache can spare is granted, and the model still runs.
    loan.resize(1 << 40);
    assert_eq!(model.expert_cache_bytes(), plan.min_expert_cache);
    let logits = model.eval(&mut copy, &[9], &mut ()).unwrap().to_vec();
    drop(loan);
    assert!(model.eval(&mut after(&model, 100), &[9], &mut ()).unwrap() == logits);
    drop(first);
    assert_eq!(model.borrowed_bytes(), plan.session_bytes(101));

    drop(model);
    let mut late = copy.try_clone().unwrap();
    assert!(late.rewind(1) && copy.tokens().len() == 101);
}

#[test]
fn images_borrow_their_embeddings_and_have_room_without_shortening_the_context() {
    let (dir, options) = (testing::vision_container(), options().vision(true));
    let floor = Plan::for_container(&dir, &options).unwrap().floor_bytes;
    let options = options.budget(floor + (20 << 20));
    let model = Model::open(&dir, &options).unwrap();
    let (plan, row) = (model.plan(), 4 * model.manifest().model().hidden);
    let room = model.image_room().unwrap();
    assert!((4096..plan.ctx).contains(&room));
    assert!(plan.session_bytes(plan.ctx) + (row * room) as u64 <= plan.lendable_bytes);
    assert!(plan.session_bytes(plan.ctx + 1) + (row * 4096) as u64 > plan.lendable_bytes);
    let picture = model.decode_image(&testing::bitmap([50, 20], 1)).unwrap();
    let image = model.encode_image(&picture, &mut ()).unwrap();
    assert_eq!(model.borrowed_bytes(), (row * image.positions()) as u64);
    assert_eq!(model.image_room(), Some(room - image.positions()));
    drop(image);
    assert_eq!((model.borrowed_bytes(), model.image_room()), (0, Some(room)));
    assert_eq!(Model::open(&dir, &options.context(5000)).unwrap().image_room(), None);
}

/// Borrows all or nothing while experts are pinned, and stops the pass near its end.
struct Meddler<'a> {
    model: &'a Model,
    loan: Loan,
    most_borrowed: u64,
}

impl Observer for Meddler<'_> {
    fn progress(&mut self, Progress { done, total, .. }: Progress) -> ControlFlow<()> {
        self.loan.resize(0);
        self.most_borrowed = self.most_borrowed.max(self.model.borrowed_bytes());
        if done > total / 10 * 9 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn route(&mut self, _: &Route) {
        self.loan.resize(1 << 30);
    }
}

#[test]
fn a_cancelled_prompt_gives_its_memory_back_and_an_observer_may_borrow() {
    let dir = container(TRAINED);
    let model = at_floor(&dir);
    let mut session = after(&model, 10);
    let before = (model.borrowed_bytes(), model.expert_cache_bytes());
    let mut meddler = Meddler { model: &model, loan: model.borrow(0), most_borrowed: 0 };
    let outcome = model.eval(&mut session, &ids(400), &mut meddler);
    assert!(matches!(outcome, Err(Error::Cancelled)));
    assert_eq!(meddler.most_borrowed, model.plan().session_bytes(410));
    assert_eq!((model.borrowed_bytes(), model.expert_cache_bytes()), before);
    let mut fresh = after(&model, 10);
    let expected = model.eval(&mut fresh, &[3], &mut ()).unwrap();
    assert!(model.eval(&mut session, &[3], &mut ()).unwrap() == expected);
}

#[test]
fn a_prompt_that_does_not_fit_is_refused_and_runs_in_the_budget_that_is_named() {
    let dir = container(5000);
    let model = at_floor(&dir);
    let refusal = model.eval(&mut model.session().unwrap(), &ids(4100), &mut ()).map(drop);
    assert!(matches!(refusal, Err(Error::ContextFull { needed: 4100, context: 4096, .. })));
    assert_eq!(model.stats().misses, 0);
    let limit = model.context_advice(5001);
    assert!(matches!(limit, ContextAdvice::TrainedLimit { positions: 5000, .. }));

    let ContextAdvice::Budget { bytes, .. } = model.context_advice(4100) else { panic!() };
    let model = Model::open(&dir, &options().budget(bytes)).unwrap();
    assert_eq!(after(&model, 4100).room(), 900);
    let fixed = Model::open(&dir, &options().context(100)).unwrap();
    assert_eq!(fixed.context_advice(101), ContextAdvice::SetContext);
}

#[test]
fn the_budget_that_is_named_is_enough_whatever_batches_and_drafts_take() {
    let plan = planner(json!({}));
    let floor = plan(&options()).unwrap().floor_bytes;
    for (positions, streams) in [(4097, false), (9000, false), (70_000, true), (1 << 20, false)] {
        let options = options().stream_trunk(streams).budget(floor - u64::from(streams));
        let advice = ContextAdvice::find(positions, &options, &plan).unwrap();
        let ContextAdvice::Budget { bytes, .. } = advice else { panic!("{advice}") };
        let [enough, less] = [bytes, bytes - (1 << 20)].map(|b| plan(&options.clone().budget(b)));
        let wanted = (positions + 1024).min(1 << 20);
        assert!(enough.unwrap().ctx >= wanted && less.unwrap().ctx < wanted);
    }
    let roomy = options().budget(floor + (1 << 30));
    let [wide, narrow] =
        [KvBits::F16, KvBits::I8].map(|bits| plan(&roomy.clone().kv_bits(bits)).unwrap().ctx);
    assert!(wide < narrow);
    let advice = ContextAdvice::find(wide + 1, &roomy, &plan).unwrap();
    assert!(advice.to_string().ends_with("and so would --kv-bits 8"), "{advice}");
}

#[test]
fn a_short_context_costs_the_cache_nothing_and_a_long_one_fits_the_budget() {
    let plan = planner(json!({}));
    for precision in [Precision::Fast, Precision::Exact] {
        let options = options().precision(precision);
        let floor = plan(&options).unwrap().floor_bytes;
        for spare in [0, 1 << 20, 100 << 20, 1 << 30, 5 << 30, 50 << 30] {
            let options = options.clone().budget(floor + spare);
            let [grows, fixed] = [0, 4096].map(|n| plan(&options.clone().context(n)).unwrap());
            assert!(grows.expert_cache_bytes >= fixed.expert_cache_bytes && grows.ctx >= 4096);
            let shares = |p: &Plan| (p.floor_bytes, p.batch_tokens, p.draft_tokens, p.kv_bits);
            assert_eq!(shares(&grows), shares(&fixed));
            assert!(grows.session_bytes(grows.ctx) <= grows.lendable_bytes);
            assert!(grows.lendable_bytes <= grows.state_bytes + spare);
            let is_longest = grows.session_bytes(grows.ctx + 1) > grows.lendable_bytes;
            assert!(is_longest || grows.ctx == 1 << 20);
        }
    }
    let unnamed = planner(json!({"max_position_embeddings": null}));
    assert_eq!(unnamed(&options().budget(1 << 40)).unwrap().ctx, 1 << 17);
}

#[test]
fn a_streamed_trunk_leaves_room_for_a_longer_context() {
    let (plan, options) = (planner(json!({})), options().stream_trunk(true));
    let Plan { streaming_floor_bytes: least, floor_bytes, .. } = plan(&options).unwrap();
    assert_eq!(plan(&options.clone().budget(least)).unwrap().ctx, 4096);
    let budget = least.midpoint(floor_bytes);
    let plan = plan(&options.budget(budget)).unwrap();
    assert!(plan.streamed_bytes > 0 && plan.ctx >= 32_768);
    assert!(plan.session_bytes(plan.ctx) <= plan.lendable_bytes);
    let trunk = plan.trunk_bytes - plan.streamed_bytes;
    assert!(trunk + plan.scratch_bytes + plan.min_expert_cache + plan.lendable_bytes <= budget);
}
