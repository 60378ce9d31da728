//! Figures of the whole process: allocations, and bytes read. One test runs them in turn.

use std::io::Write;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use waste_cache::{Demand, ExpertCache, Kind, Options, Shape, Source};
use waste_io::{Access, DirectFile};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<std::alloc::System> = &INSTRUMENTED_SYSTEM;

const RECORD: usize = 3 * 4096;
const EXPERTS: u32 = 64;

struct Bank(DirectFile);

impl Source for Bank {
    type Error = waste_io::Error;

    fn read(&self, _: usize, expert: u32, record: &mut [u8]) -> Result<(), Self::Error> {
        self.0.read_exact_at(record, u64::from(expert) * RECORD as u64)
    }
}

fn pass(cache: &mut ExpertCache<Bank>, token: u32) {
    let all: [_; EXPERTS as usize] = std::array::from_fn(|n| Demand {
        expert: (n as u32 * 5 + token * token) % EXPERTS,
        tokens: 1,
    });
    let (wanted, kind) =
        if token % 16 == 9 { (&all[..], Kind::Bulk) } else { (&all[..4], Kind::Decode) };
    cache.advance(8);
    for layer in 0..3 {
        if kind == Kind::Bulk {
            cache.read_ahead(layer);
        }
        let mut reads = cache.request(layer, wanted, kind);
        if kind == Kind::Decode {
            reads.predict(layer + 1, &[all[0].expert, all[9].expert, all[1].expert]);
        }
        while let Some(wave) = reads.next_wave(3).unwrap() {
            assert!(
                wave.iter().all(|(n, record)| u32::from(record[RECORD - 1]) == wanted[n].expert)
            );
        }
    }
}

/// Bytes that read calls have returned to this process, and the length of the report itself.
fn os_bytes_read() -> Option<(u64, u64)> {
    let report =
        std::fs::read_to_string("/proc/self/io").ok().filter(|_| cfg!(target_os = "linux"))?;
    let count = report.lines().find_map(|line| line.strip_prefix("rchar: "))?;
    Some((count.parse().ok()?, report.len() as u64))
}

#[test]
fn the_cache_allocates_as_planned_then_never_and_counts_bytes_as_the_system_does() {
    let mut temp = tempfile::NamedTempFile::new().unwrap();
    (0..EXPERTS).for_each(|expert| temp.write_all(&[expert as u8; RECORD]).unwrap());
    let bank = || Bank(DirectFile::open(&temp, Access::Direct).unwrap());

    let large = Shape { layers: 93, experts: 896, record_bytes: 4096, slots: 100_000 };
    let region = Region::new(ALLOCATOR);
    drop(ExpertCache::new(bank(), large, Options::default()).unwrap());
    let (used, planned) = (region.change().bytes_allocated as u64, large.bookkeeping_bytes());
    assert!(used <= planned && planned < used + used / 50, "{used} of {planned}");

    let shape = Shape { layers: 4, experts: EXPERTS as usize, record_bytes: RECORD, slots: 24 };
    let mut cache = ExpertCache::new(bank(), shape, Options::default().readers(3)).unwrap();
    // A thread allocates as it starts and first parks.
    (0..50).for_each(|token| pass(&mut cache, token));
    cache.settle();

    let (stats, os) = (cache.stats(), os_bytes_read());
    let region = Region::new(ALLOCATOR);
    (50..200).for_each(|token| pass(&mut cache, token));
    cache.settle();
    let change = region.change();
    assert_eq!((change.allocations, change.reallocations), (0, 0));

    let stats = cache.stats().since(&stats);
    assert!(stats.hits > 0 && stats.misses > 0 && stats.guesses_made > 0, "{stats:?}");
    assert_eq!(cache.stats().bytes_read, cache.source().0.bytes_read());
    if let Some(((before, report), (after, _))) = os.zip(os_bytes_read()) {
        assert_eq!(stats.bytes_read, after - before - report);
    }
}
