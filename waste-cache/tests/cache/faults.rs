use std::time::Duration;

use waste_cache::{Fault, Kind};

use crate::support::*;

/// Long enough that only a read which hangs on purpose outlasts it.
const TIMEOUT: Duration = Duration::from_millis(500);

#[test]
fn a_failure_or_panic_names_the_expert_and_the_next_request_works() {
    let cases =
        [(Trouble::Fail, "short read"), (Trouble::Panic, "the read panicked: broken source")];
    for (trouble, cause) in cases {
        for count in [0, 2] {
            let (mut cache, disk) = cache(1, readers(count));
            disk.spoil((2, 5), trouble);
            let wanted = demands([5, 6]);
            let mut reads = cache.request(2, &wanted, Kind::Decode);
            let error = reads.next_wave(1).err().unwrap();
            assert_eq!(error.to_string(), format!("expert 5 of layer 2: {cause}"));
            assert_eq!(drain(reads, 2, &wanted), [6]);
            disk.mend((2, 5));
            assert_eq!(decode(&mut cache, 2, [5]), 0);
        }
    }
}

#[test]
fn a_stalled_read_keeps_its_slot_and_its_reader_is_replaced() {
    let (mut cache, disk) = cache(2, readers(1).timeout(TIMEOUT));
    disk.spoil((1, 3), Trouble::Hang);
    let error = cache.request(1, &demands([3]), Kind::Decode).next_wave(1).err().unwrap();
    assert!(matches!(error.fault, Fault::Stalled(TIMEOUT)));
    assert_eq!((error.layer, error.expert), (1, 3));
    assert_eq!(decode(&mut cache, 1, 10..20), 0);

    // Two records are pinned at once only when the stalled read has given its slot back.
    let wanted = demands([3, 4]);
    disk.take_log();
    disk.mend((1, 3));
    let reads = cache.request(1, &wanted, Kind::Decode);
    disk.await_start((1, 4));
    assert_eq!(drain(reads, 1, &wanted).len(), 2);
}

#[test]
fn with_every_slot_stalled_requests_fail_and_the_cache_still_drops() {
    let (mut cache, disk) = cache(1, readers(1).timeout(TIMEOUT));
    disk.spoil((0, 0), Trouble::Hang);
    for expert in [0, 1] {
        let error = cache.request(0, &demands([expert]), Kind::Decode).next_wave(1).err().unwrap();
        assert!(matches!(error.fault, Fault::Stalled(_)) && error.expert == expert);
    }
    drop(cache);
    disk.mend((0, 0));
}

#[test]
fn a_guess_that_fails_or_stalls_fails_no_request() {
    for trouble in [Trouble::Fail, Trouble::Hang] {
        let (mut cache, disk) = cache(2, readers(1).timeout(TIMEOUT));
        disk.spoil((1, 7), trouble);
        cache.predict(1, &[7]);
        disk.await_start((1, 7));
        assert_eq!(decode(&mut cache, 1, [1, 2]), 0);
        disk.mend((1, 7));
        assert_eq!(decode(&mut cache, 1, [7]), 0);
    }
}

#[test]
fn a_read_that_began_before_a_request_cannot_fail_it() {
    let starts: [fn(&mut Cache); 2] = [
        |cache| cache.predict(1, &[7]),
        |cache| {
            let reads = cache.request(1, &demands([7]), Kind::Decode);
            std::mem::forget(reads);
        },
    ];
    for start in starts {
        let (mut cache, disk) = cache(2, readers(1));
        disk.spoil((1, 7), Trouble::FailLate);
        start(&mut cache);
        disk.await_start((1, 7));
        let wanted = demands([7]);
        let reads = cache.request(1, &wanted, Kind::Decode);
        disk.mend((1, 7));
        assert_eq!(drain(reads, 1, &wanted), [7]);
    }
}
