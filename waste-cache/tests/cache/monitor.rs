use waste_cache::{ExpertMap, ExpertStatus, Kind};

use crate::support::{Name, Trouble, cache, decode, demands, drain, readers};

fn experts(map: &ExpertMap, test: fn(&ExpertStatus) -> bool) -> Vec<Name> {
    let of_layer = |layer| {
        let statuses = (0..).zip(map.layer(layer));
        statuses.filter(move |(_, status)| test(status)).map(move |(expert, _)| (layer, expert))
    };
    (0..4).flat_map(of_layer).collect()
}

#[test]
fn a_map_shows_what_is_cached_and_what_was_used_while_a_read_hangs() {
    let (mut cache, disk) = cache(4, readers(1));
    let monitor = cache.monitor();
    decode(&mut cache, 0, [3, 895]);
    let clock = monitor.map(0).clock();

    disk.spoil((2, 7), Trouble::Hang);
    decode(&mut cache, 0, [3]);
    let wanted = demands([7]);
    let reads = cache.request(2, &wanted, Kind::Decode);
    disk.await_start((2, 7));
    let map = monitor.map(clock);
    assert_eq!(experts(&map, |status| status.is_cached), [(0, 3), (0, 895)]);
    assert_eq!(experts(&map, |status| status.is_used), [(0, 3), (2, 7)]);
    assert_eq!((monitor.stats().hits, monitor.stats().misses), (1, 3));
    disk.mend((2, 7));
    drain(reads, 2, &wanted);

    decode(&mut cache, 3, 0..10);
    let map = monitor.map(map.clock());
    assert_eq!(experts(&map, |status| status.is_used), Vec::from_iter((0..10).map(|id| (3, id))));
    assert_eq!(experts(&map, |status| status.is_cached).len(), 4);
    drop(cache);
    assert_eq!(experts(&monitor.map(0), |status| status.is_cached || status.is_used), []);
}
