//! Counts the allocations of this whole process, which therefore runs only one test.

use std::ops::ControlFlow;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use waste_model::format::synth::{self, Shape};
use waste_model::{Generation, Generator, Model, Options, Sampling};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<std::alloc::System> = &INSTRUMENTED_SYSTEM;

#[test]
fn generating_allocates_nothing_per_token() {
    let dir = tempfile::tempdir().unwrap();
    synth::write(dir.path(), &Shape::Tiny.config(), &Shape::Tiny.settings(), 1).unwrap();
    let model = Model::open(&dir, &Options::default().threads(1)).unwrap();
    let nucleus = Sampling::new().temperature(1.0).top_p(0.9).seed(1);
    let filtered = nucleus.clone().min_p(0.01).typical_p(0.9).repeat_penalty(1.1).bias(1, 1.0);
    for sampling in [nucleus, filtered.clone().top_k(40), filtered] {
        let generation =
            Generation::new().sampling(sampling).stop_text("never").max_tokens(60).ignore_eos(true);
        let (mut region, mut change) = (None, None);
        let reply =
            Generator::new(&model).unwrap().generate(&[1, 2, 3], &generation, &mut (), |_| {
                change = Some(region.get_or_insert_with(|| Region::new(ALLOCATOR)).change());
                ControlFlow::Continue(())
            });
        assert_eq!(reply.unwrap().tokens.len(), 60);
        assert_eq!(change.map(|change| (change.allocations, change.reallocations)), Some((0, 0)));
    }
}
