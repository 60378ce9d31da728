//! Random sequences of every operation: each expert arrives once, intact, and no slot leaks.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::subsequence;
use proptest::test_runner::{Config, RngSeed};
use waste_cache::{Kind, Policy};

use crate::support::*;

const BROKEN: Name = (1, 5);

#[derive(Clone, Debug)]
struct Step {
    layer: usize,
    experts: Vec<u32>,
    bulk: bool,
    /// The layer to prefetch, with guesses for it. Without guesses it is read ahead.
    prefetch: Option<(usize, Option<Vec<u32>>)>,
    max: usize,
    /// Waves to take before cancelling.
    waves: usize,
}

fn step() -> impl Strategy<Value = Step> {
    let experts = subsequence((0..12).collect::<Vec<u32>>(), 0..=12).prop_shuffle();
    let prefetch = (0..2usize, proptest::option::weighted(0.8, vec(0..12u32, 0..8)));
    (0..2usize, experts, any::<bool>(), proptest::option::of(prefetch), 0..5usize, 0..16usize)
        .prop_map(|(layer, experts, bulk, prefetch, max, waves)| Step {
            layer,
            experts,
            bulk,
            prefetch,
            max,
            waves,
        })
}

fn perform(cache: &mut Cache, step: &Step) {
    cache.advance(step.max);
    let kind = if step.bulk { Kind::Bulk } else { Kind::Decode };
    if let Some((layer, None)) = step.prefetch {
        cache.read_ahead(layer);
    }
    let mut reads = cache.request(step.layer, &demands(step.experts.clone()), kind);
    if let Some((layer, Some(ranked))) = &step.prefetch {
        reads.predict(*layer, ranked);
    }
    let mut remaining = step.experts.clone();
    let mut mark_delivered = |expert| {
        remaining.remove(remaining.iter().position(|&remaining| remaining == expert).unwrap())
    };
    for _ in 0..step.waves {
        match reads.next_wave(step.max) {
            Ok(Some(wave)) => {
                assert!(wave.len() <= step.max.max(1));
                for (index, record) in wave.iter() {
                    check((step.layer, mark_delivered(step.experts[index])), record);
                }
            }
            Ok(None) => break,
            Err(error) => assert_eq!((error.layer, mark_delivered(error.expert)), BROKEN),
        }
    }
    assert_eq!(reads.remaining(), remaining.len());
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_sequence_delivers_the_right_bytes(
        slots in 1..14usize,
        count in 0..4usize,
        lru in any::<bool>(),
        steps in vec(step(), 1..30),
    ) {
        let policy = if lru { Policy::Lru } else { Policy::Frequency };
        let (mut cache, disk) = cache(slots, readers(count).policy(policy));
        disk.spoil(BROKEN, Trouble::Fail);
        steps.iter().for_each(|step| perform(&mut cache, step));
        cache.settle();
        let reads = disk.take_log().into_iter().filter(|&name| name != BROKEN).count();
        prop_assert_eq!(cache.stats().bytes_read, (reads * RECORD) as u64);

        // Every slot can still be taken: experts hotter than all others come to fill the cache.
        heat(&mut cache, 3, 0..slots as u32);
        prop_assert_eq!(decode(&mut cache, 3, 0..slots as u32), slots as u64);
    }
}
