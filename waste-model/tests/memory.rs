//! The budget as a ceiling on this whole process, which therefore runs only one test. It has no
//! harness, since that allocates when a test has run for a minute.

#[path = "support/sparse_families.rs"]
mod sparse_families;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use waste_model::format::synth::{self, Shape};
use waste_model::format::{ExpertFormat, Settings, Storage, Trellis};
use waste_model::io::Resident;
use waste_model::{KvBits, Model, Options, Plan, Session};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<std::alloc::System> = &INSTRUMENTED_SYSTEM;

/// A full context and many requests stay in the budget without allocating.
fn main() {
    // An emulator is part of the process, and no part of the budget.
    let emulator =
        std::env::var_os("WASTE_EMULATED").map_or(0, |_| Resident::detect().unwrap().peak);
    let rvq = Shape::Tiny.settings();
    let trellis = rvq.with_experts(ExpertFormat::Trellis(Trellis::T3)).with_trunk(Storage::T4);
    // The peak never falls, so both formats run at the smaller budget first.
    let dirs = [trellis, rvq].map(container);
    for streams in [true, false] {
        for dir in &dirs {
            // The container is its own mirror.
            let options =
                Options::default().context(300).threads(2).stream_trunk(true).mirror(dir.path());
            let plan = Plan::for_container(dir, &options).unwrap();
            let budget =
                if streams { plan.streaming_floor_bytes } else { plan.floor_bytes + (2 << 20) };
            let model = Model::open(dir, &options.budget(budget)).unwrap();
            assert_eq!(model.plan().streamed_bytes > 0, streams);
            run(&model, budget, emulator);
        }
    }
    sparse_families::NAMES.into_iter().for_each(|family| decode(family, 0.0));
    decode("deepseek_v32", 0.5);
    grow(emulator);
}

/// A full cache makes way for the longest context, and then for clones, with no allocation in a pass.
/// Either is larger than the slack in the budget.
fn grow(emulator: u64) {
    let (dir, mut config) = (tempfile::tempdir().unwrap(), Shape::TinyGranite.config());
    let sizes = [
        ("num_hidden_layers", 2),
        ("num_attention_heads", 32),
        ("num_key_value_heads", 32),
        ("head_dim", 128),
        ("num_local_experts", 128),
        ("num_experts_per_tok", 4),
        ("intermediate_size", 1024),
        ("max_position_embeddings", 320),
    ];
    sizes.into_iter().for_each(|(key, size)| config[key] = size.into());
    synth::write(&dir, &config, &Shape::TinyGranite.settings(), 1).unwrap();
    let options = Options::default().threads(2).kv_bits(KvBits::F32);
    let budget = Plan::for_container(&dir, &options).unwrap().floor_bytes;
    let model = Model::open(&dir, &options.budget(budget)).unwrap();
    let (plan, ids) = (model.plan(), Vec::from_iter((0..320).map(|i| i * 7 % 291)));
    let cache = plan.expert_cache().unwrap();
    assert!(plan.ctx == ids.len() && cache > 20 << 20);

    let mut session = model.session().unwrap();
    let fill_cache = |session: &mut Session| {
        let before = model.stats().bytes_read;
        for prompt in ids[..96].chunks(16) {
            model.eval(session, prompt, &mut ()).unwrap();
            session.reset();
        }
        assert!(model.stats().bytes_read - before > cache);
    };
    fill_cache(&mut session);
    let region = Region::new(ALLOCATOR);
    model.eval(&mut session, &ids, &mut ()).unwrap();
    assert_eq!((region.change().allocations, region.change().reallocations), (0, 0));
    assert_eq!((session.room(), model.expert_cache_bytes()), (0, plan.min_expert_cache));

    session.reset();
    fill_cache(&mut session);
    model.eval(&mut session, &ids[..64], &mut ()).unwrap();
    let _clones = [(); 3].map(|()| session.try_clone().unwrap());
    assert!(model.borrowed_bytes() <= plan.lendable_bytes);
    check_peak(budget, emulator);
}

/// No pass allocates, through whole blocks and past the budget of every indexer.
fn decode(family: &str, bonus: f32) {
    let dir = tempfile::tempdir().unwrap();
    synth::write(&dir, &sparse_families::config(family), &Settings::default(), 1).unwrap();
    let options = Options::default().context(100).threads(2).prefer_cached(bonus);
    let model = Model::open(&dir, &options).unwrap();
    let (ids, mut session) = (Vec::from_iter(3..63), model.session().unwrap());
    model.eval(&mut session, &ids[..20], &mut ()).unwrap();

    let region = Region::new(ALLOCATOR);
    for call in ids[20..30].chunks(1).chain([&ids[30..]]) {
        model.eval(&mut session, call, &mut ()).unwrap();
    }
    let change = region.change();
    assert_eq!((change.allocations, change.reallocations), (0, 0), "{family}");
}

fn container(settings: Settings) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    let mut config = Shape::Tiny.config();
    // Enough experts that caching them all would break the budget.
    let text = config.pointer_mut("/text_config").is_some().then_some("/text_config");
    config.pointer_mut(text.unwrap_or("")).unwrap()["num_experts"] = 4096.into();
    synth::write(dir.path(), &config, &settings, 1).unwrap();
    dir
}

fn run(model: &Model, budget: u64, emulator: u64) {
    assert!(model.manifest().disk_bytes() > budget);
    let ids: Vec<u32> = (0..300).map(|i| i * 7 % 256).collect();
    let mut session = model.session().unwrap();
    model.eval(&mut session, &ids, &mut ()).unwrap();
    assert_eq!(session.room(), 0);

    let region = Region::new(ALLOCATOR);
    for request in 0..100 {
        session.reset();
        model.eval(&mut session, &ids[request..request + 2], &mut ()).unwrap();
        model.eval(&mut session, &ids[request + 2..request + 3], &mut ()).unwrap();
    }
    let change = region.change();
    assert_eq!((change.allocations, change.reallocations), (0, 0));
    check_peak(budget, emulator);
}

fn check_peak(budget: u64, emulator: u64) {
    let peak = Resident::detect().unwrap().peak;
    assert!(peak - emulator <= budget, "{peak} bytes, less {emulator}, are over {budget}");
    println!("{peak} bytes, less {emulator}, are within {budget}");
}
