use waste_cache::{ExpertCache, Kind, Options, Shape};

use crate::support::*;

#[test]
fn a_whole_layer_passes_through_few_slots_and_is_read_once() {
    for (slots, count, kind) in [(32, 4, Kind::Bulk), (1, 4, Kind::Decode), (1, 0, Kind::Bulk)] {
        let (mut cache, disk) = cache(slots, readers(count));
        assert_eq!(run(&mut cache, 1, &demands(0..EXPERTS as u32), kind), 0);
        assert_eq!(disk.take_log().len(), EXPERTS);
        let stats = cache.stats();
        assert_eq!((stats.misses, stats.bytes_read), (896, 896 * RECORD as u64));
    }
}

#[test]
fn misses_start_in_order_without_the_consumer() {
    let (mut cache, disk) = cache(8, readers(1));
    let _reads = cache.request(0, &demands([5, 2, 9]), Kind::Decode);
    disk.await_start((0, 9));
    assert_eq!(disk.take_log(), [(0, 5), (0, 2), (0, 9)]);
}

#[test]
fn a_miss_never_evicts_a_hit_of_its_request() {
    let (mut cache, disk) = cache(2, readers(2));
    decode(&mut cache, 0, [8, 9]);
    disk.take_log();
    assert_eq!(decode(&mut cache, 0, [0, 1, 2, 8, 9]), 2);
    assert_eq!(disk.take_log().len(), 3);
}

#[test]
fn a_slow_read_holds_up_no_other_and_threads_share_a_wave() {
    let (mut cache, disk) = cache(4, readers(2));
    disk.spoil((0, 1), Trouble::Hang);
    let wanted = demands([1, 2]);
    let mut reads = cache.request(0, &wanted, Kind::Decode);
    let wave = reads.next_wave(8).unwrap().unwrap();
    assert_eq!((wave.len(), wave.get(0).0), (1, 1));
    std::thread::scope(|scope| drop(scope.spawn(|| check((0, 2), wave.get(0).1))));
    drop(wave);
    disk.mend((0, 1));
    assert_eq!(drain(reads, 0, &wanted), [1]);
}

#[test]
fn depth_bounds_the_reads_ahead_of_the_consumer() {
    let (mut cache, disk) = cache(32, readers(1).depth(3));
    let reads = cache.request(0, &demands(0..20), Kind::Decode);
    disk.await_start((0, 2));
    drop(reads);
    cache.settle();
    assert_eq!(disk.take_log().len(), 3);
}

#[test]
fn a_cancelled_request_pins_nothing_and_its_read_is_not_repeated() {
    let (mut cache, disk) = cache(3, readers(1));
    decode(&mut cache, 0, [7]);
    disk.spoil((0, 1), Trouble::Hang);
    let reads = cache.request(0, &demands([7, 1, 2, 3]), Kind::Decode);
    disk.await_start((0, 1));
    drop(reads);
    let again = demands([1]);
    let reads = cache.request(0, &again, Kind::Decode);
    disk.mend((0, 1));
    assert_eq!(drain(reads, 0, &again), [1]);
    assert_eq!(disk.take_log(), [(0, 7), (0, 1)]);

    // All three slots can be pinned at once.
    let _reads = cache.request(1, &demands(0..3), Kind::Decode);
    disk.await_start((1, 2));
}

#[test]
#[should_panic(expected = "expert 3 is requested twice")]
fn a_repeated_expert_is_the_callers_bug() {
    decode(&mut cache(4, readers(1)).0, 0, [3, 4, 3]);
}

#[test]
fn impossible_dimensions_are_named() {
    let good = Shape { layers: 2, experts: 8, record_bytes: 4096, slots: 4 };
    for (shape, options, word) in [
        (Shape { slots: 0, ..good }, readers(1), "slot count"),
        (Shape { experts: usize::MAX, ..good }, readers(1), "expert count"),
        (Shape { record_bytes: 1 << 62, ..good }, readers(1), "cannot allocate"),
        (good, readers(100_000), "reader threads"),
        (good, Options::default().lookahead(65), "lookahead"),
    ] {
        let error = ExpertCache::new(Disk::default(), shape, options).unwrap_err();
        assert!(error.to_string().contains(word), "{error}");
    }
}
