use waste_cache::Kind;

use crate::support::*;

#[test]
fn announced_experts_are_read_once_by_layer_and_are_no_guesses() {
    let (mut cache, disk) = cache(8, readers(1).lookahead(0));
    cache.announce([(2, 5), (0, 7), (1, 3), (0, 7), (0, 1)], Kind::Decode);
    cache.settle();
    assert_eq!(disk.take_log(), [(0, 1), (0, 7), (1, 3), (2, 5)]);
    decode(&mut cache, 0, [7, 1]);
    decode(&mut cache, 1, [3]);
    decode(&mut cache, 2, [5]);
    assert_eq!(disk.take_log(), []);

    let stats = cache.stats();
    assert_eq!((stats.hits, stats.misses, stats.prefetched), (0, 4, 4));
    assert_eq!((stats.guesses_made, stats.guesses_issued), (0, 0));
}

#[test]
fn later_layers_wait_for_room_and_evict_nothing_that_is_needed() {
    let (mut cache, disk) = cache(3, readers(1));
    decode(&mut cache, 2, [9]);
    disk.take_log();
    cache.announce([(0, 1), (0, 2), (1, 1), (1, 2), (2, 9)], Kind::Decode);
    cache.settle();
    assert_eq!(disk.take_log(), [(0, 1), (0, 2)]);
    decode(&mut cache, 0, [1, 2]);
    cache.settle();
    assert_eq!(disk.take_log(), [(1, 1), (1, 2)]);
    decode(&mut cache, 1, [1, 2]);
    assert_eq!(decode(&mut cache, 2, [9]), 1);
    assert_eq!(disk.take_log(), []);
}

#[test]
fn a_miss_with_no_other_slot_takes_the_one_that_is_needed_last() {
    let (mut cache, _) = cache(2, readers(1));
    cache.announce([(1, 1), (2, 1)], Kind::Decode);
    cache.settle();
    decode(&mut cache, 0, [4]);
    decode(&mut cache, 1, [1]);
    decode(&mut cache, 2, [1]);
    assert_eq!((cache.stats().misses, cache.stats().prefetched), (3, 1));
}

#[test]
fn a_long_prompt_leaves_hot_experts_alone() {
    let (mut cache, disk) = cache(4, readers(1));
    heat(&mut cache, 3, 0..3);
    disk.take_log();
    cache.announce((0..10).map(|expert| (0, expert)), Kind::Bulk);
    cache.settle();
    assert_eq!(disk.take_log(), [(0, 0)]);
    assert_eq!(decode(&mut cache, 3, 0..3), 3);
}

#[test]
fn experts_of_a_pass_that_never_ran_are_evicted_first() {
    let (mut cache, _) = cache(2, readers(1));
    decode(&mut cache, 3, [0]);
    cache.announce([(0, 1)], Kind::Decode);
    cache.settle();
    cache.announce([(0, 2)], Kind::Decode);
    cache.settle();
    decode(&mut cache, 0, [2]);
    assert_eq!(decode(&mut cache, 3, [0]), 1);
}
