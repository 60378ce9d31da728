use waste_cache::Kind;

use crate::support::*;

#[test]
fn queued_wrong_guesses_cost_nothing_and_right_ones_are_promoted() {
    let (mut cache, disk) = cache(8, readers(1));
    disk.spoil((1, 10), Trouble::Hang);
    cache.predict(1, &[10, 11, 12]);
    disk.await_start((1, 10));
    let wanted = demands([20, 12, 10]);
    let reads = cache.request(1, &wanted, Kind::Decode);
    disk.mend((1, 10));
    assert_eq!(drain(reads, 1, &wanted), [10, 20, 12]);
    cache.settle();
    assert_eq!(disk.take_log(), [(1, 10), (1, 20), (1, 12)]);

    let stats = cache.stats();
    assert_eq!((stats.hits, stats.misses, stats.prefetched), (0, 3, 1));
    assert_eq!((stats.guesses_made, stats.guesses_made_right), (3, 2));
    assert_eq!(stats.lookahead_accuracy(), Some(2.0 / 3.0));
    assert_eq!((stats.guesses_issued, stats.lookahead_precision()), (1, Some(1.0)));
}

#[test]
fn guesses_wait_for_the_misses_of_the_open_request() {
    let (mut cache, disk) = cache(8, readers(1));
    disk.spoil((0, 1), Trouble::Hang);
    let wanted = demands([1, 2]);
    let mut reads = cache.request(0, &wanted, Kind::Decode);
    reads.predict(1, &[5]);
    disk.mend((0, 1));
    drain(reads, 0, &wanted);
    cache.settle();
    assert_eq!(disk.take_log(), [(0, 1), (0, 2), (1, 5)]);
}

#[test]
fn wrong_guesses_in_flight_leave_a_reader_for_misses() {
    let (mut cache, disk) = cache(8, readers(3));
    (0..4).for_each(|expert| disk.spoil((1, expert), Trouble::Hang));
    cache.predict(1, &[0, 1, 2, 3]);
    disk.await_start((1, 0));
    disk.await_start((1, 1));
    decode(&mut cache, 1, [8, 9]);
    assert_eq!(cache.stats().guesses_issued, 2);
    (0..4).for_each(|expert| disk.mend((1, expert)));
}

#[test]
fn a_wrong_guess_is_evicted_first() {
    let (mut cache, _) = cache(3, readers(1));
    decode(&mut cache, 0, 0..3);
    (0..20).for_each(|_| cache.advance(8));
    decode(&mut cache, 1, [9]);
    cache.predict(1, &[8]);
    cache.settle();
    decode(&mut cache, 1, [4]);
    assert_eq!(cache.stats().guesses_issued, 1);
    assert_eq!(decode(&mut cache, 1, [4, 9]), 2);
    assert_eq!(decode(&mut cache, 0, 0..3), 1);
}

#[test]
fn guesses_and_read_ahead_evict_no_hot_expert() {
    let (mut cache, disk) = cache(4, readers(2));
    heat(&mut cache, 0, 0..4);
    disk.take_log();
    cache.predict(1, &[1, 2]);
    cache.settle();
    cache.read_ahead(1);
    cache.settle();
    assert_eq!(disk.take_log(), []);
    assert_eq!(decode(&mut cache, 0, 0..4), 4);
}

#[test]
fn only_ranks_that_pay_are_read_and_a_rank_can_recover() {
    let (mut cache, _) = cache(16, readers(2));
    let mut next = 0;
    let mut round = |right: [u32; 2]| {
        let before = cache.stats();
        for _ in 0..100 {
            next = (next + 4) % 800;
            cache.advance(1);
            cache.predict(1, &[next, next + 1, next + 2, next + 3]);
            cache.settle();
            decode(&mut cache, 1, right.map(|rank| next + rank));
        }
        let stats = cache.stats().since(&before);
        (stats.guesses_issued, stats.guesses_right)
    };
    round([0, 2]);
    assert_eq!(round([0, 2]), (200, 200));
    round([0, 3]);
    assert_eq!(round([0, 3]), (200, 200));
}

#[test]
fn prediction_is_unwanted_when_off_or_when_the_layer_is_held() {
    for options in [readers(0), readers(2).lookahead(0)] {
        let (mut cache, disk) = cache(8, options);
        assert!(!cache.wants_prediction(1));
        cache.predict(1, &[1]);
        cache.settle();
        assert_eq!(disk.take_log(), []);
    }
    let (mut cache, _) = cache(EXPERTS, readers(2));
    decode(&mut cache, 1, 0..EXPERTS as u32);
    assert!(cache.wants_prediction(0) && !cache.wants_prediction(1));
    decode(&mut cache, 0, [0]);
    assert!(cache.wants_prediction(1));
}

#[test]
fn records_read_ahead_are_delivered_first_and_not_read_again() {
    let (mut cache, disk) = cache(8, readers(2));
    decode(&mut cache, 1, [50]);
    cache.read_ahead(1);
    cache.settle();
    assert_eq!(disk.take_log().len(), 8);
    let wanted = demands((0..100).rev());
    let mut order = drain(cache.request(1, &wanted, Kind::Bulk), 1, &wanted);
    order[..7].sort_unstable();
    assert_eq!(order[..8], [0, 1, 2, 3, 4, 5, 6, 50]);
    assert_eq!((disk.take_log().len(), cache.stats().prefetched), (92, 7));
}
