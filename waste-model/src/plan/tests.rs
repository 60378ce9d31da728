use waste_format::model as spec;
use waste_format::synth::Shape;

use super::*;

const GIB: u64 = 1 << 30;

fn ram(usable: u64, available: u64) -> Ram {
    let mut ram = Ram::detect();
    (ram.physical, ram.usable, ram.available) = (Some(64 * GIB), Some(usable), Some(available));
    ram
}

fn plan(options: &Options, ram: Ram) -> Plan {
    let model = spec::Model::from_config(&Shape::K3Slice.config()).unwrap();
    let manifest = Manifest::predict(&model, &Shape::K3Slice.settings()).unwrap();
    Plan::new(&manifest, 0, None, &options.clone().threads(2), ram).unwrap()
}

#[test]
fn the_automatic_budget_obeys_the_cap_and_what_is_free() {
    let options = Options::default();
    assert_eq!(plan(&options, ram(4 * GIB, 4 * GIB)).budget_bytes, 3 * GIB);
    let crowded = plan(&options, ram(64 * GIB, 3 * GIB));
    assert!((crowded.floor_bytes + 1..3 * GIB).contains(&crowded.budget_bytes));
}

#[test]
fn with_ram_to_spare_every_expert_is_cached_and_no_more_is_taken() {
    let plan = plan(&Options::default().context(4096), ram(64 * GIB, 60 * GIB));
    assert_eq!(plan.expert_cache_bytes, Some(4 * 128 * 12_406_784));
    assert_eq!(plan.batch_tokens, DEFAULT_LARGEST_BATCH);
    assert!(plan.budget_bytes < 10 * GIB);
}

#[test]
fn too_little_free_ram_is_refused_unless_a_budget_is_given() {
    let (ram, options) = (ram(64 * GIB, GIB), Options::default());
    let refusal = plan(&options, ram).admit(&options, ram);
    assert!(matches!(refusal, Err(Error::NotEnoughRam { available: GIB, .. })));
    let options = options.budget(3 * GIB);
    assert!(plan(&options, ram).admit(&options, ram).unwrap() > 32);
}

#[test]
fn below_the_floor_ram_goes_to_the_trunk_before_the_cache() {
    let ram = ram(64 * GIB, 60 * GIB);
    let options = Options::default().context(4096).stream_trunk(true);
    let Plan { streaming_floor_bytes: least, floor_bytes, min_expert_cache, .. } =
        plan(&options, ram);
    assert!(plan(&options.clone().budget(least - 1), ram).expert_cache().is_err());
    for budget in (least..floor_bytes).step_by(20 << 20) {
        let plan = plan(&options.clone().budget(budget), ram);
        assert!(plan.streamed_bytes >= floor_bytes - budget);
        assert!(plan.expert_cache().unwrap() < min_expert_cache + (64 << 20));
    }
    assert_eq!(plan(&options.budget(floor_bytes), ram).streamed_bytes, 0);
}

#[test]
fn the_automatic_budget_streams_a_trunk_that_does_not_fit() {
    let (ram, options) = (ram(2 * GIB, 2 * GIB), Options::default());
    let plan = plan(&options, ram);
    assert!(plan.budget_bytes == 3 * GIB / 2 && plan.streamed_bytes > 0);
    assert!(plan.admit(&options, ram).is_ok());
}

#[test]
fn the_floor_is_the_least_budget() {
    let ram = ram(64 * GIB, 60 * GIB);
    let options = Options::default().context(4096);
    let floor = plan(&options, ram).floor_bytes;
    let (at, below) = (options.clone().budget(floor), options.budget(floor - 1));
    assert_eq!(plan(&at, ram).admit(&at, ram).unwrap(), 32);
    assert!(matches!(plan(&below, ram).admit(&below, ram), Err(Error::Budget { .. })));
}
