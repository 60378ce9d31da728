//! What a request of 8 experts costs the consumer when reading itself is free.

use std::convert::Infallible;
use std::hint::black_box;

use criterion::Criterion;
use waste_cache::{Demand, ExpertCache, Kind, Options, Shape, Source};

struct Blank;

impl Source for Blank {
    type Error = Infallible;

    fn read(&self, _: usize, _: u32, _: &mut [u8]) -> Result<(), Infallible> {
        Ok(())
    }
}

/// Requests the `turn`th group of experts, in a cycle over all of them.
fn request(cache: &mut ExpertCache<Blank>, turn: usize) {
    let Shape { layers, experts, .. } = cache.shape();
    let expert = |n| ((turn / layers * 8 + n) * 37 % experts) as u32;
    let demands: [_; 8] = std::array::from_fn(|n| Demand { expert: expert(n), tokens: 1 });
    if turn.is_multiple_of(layers) {
        cache.advance(1);
    }
    let mut reads = cache.request(turn % layers, &demands, Kind::Decode);
    while let Some(wave) = reads.next_wave(8).unwrap() {
        black_box(wave.get(0));
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for (name, layers, experts, slots, readers) in [
        ("hits", 26, 256, 26 * 256, 3),
        ("misses among 100,000 slots", 128, 1024, 100_000, 0),
        ("misses among 50,000 slots", 93, 896, 50_000, 0),
        ("misses through readers", 26, 256, 208, 3),
    ] {
        let shape = Shape { layers, experts, record_bytes: 4096, slots };
        let mut cache =
            ExpertCache::new(Blank, shape, Options::default().readers(readers)).unwrap();
        (0..layers * experts / 8).for_each(|turn| request(&mut cache, turn));
        let mut turns = 0..;
        criterion.bench_function(name, |b| b.iter(|| request(&mut cache, turns.next().unwrap())));
    }
    criterion.final_summary();
}
