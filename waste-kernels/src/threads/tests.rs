//! The team on real threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use super::Team;

#[test]
fn every_item_is_worked_on_once() {
    let mut team = Team::new(4, |_| {}).unwrap();
    let (mut counts, mut cells) = ([0; 4], [0; 37]);
    for _ in 0..2000 {
        team.for_each(&mut counts, cells.iter_mut(), |count, cell| {
            *count += 1;
            *cell += 1;
        });
    }
    assert_eq!(cells, [2000; 37]);
    assert_eq!(counts.iter().sum::<i32>(), 2000 * 37);
}

#[test]
fn sleeping_threads_wake_for_a_job() {
    let mut team = Team::new(3, |_| {}).unwrap();
    while team.sleepers() < 2 {
        thread::yield_now();
    }
    let meeting = std::sync::Barrier::new(3);
    let mut met = [0; 3];
    team.for_each(&mut met, 0..3, |met, _| {
        meeting.wait();
        *met += 1;
    });
    assert_eq!(met, [1; 3]);
}

#[test]
fn a_panic_reaches_the_caller_and_the_team_goes_on() {
    let mut team = Team::new(3, |_| {}).unwrap();
    let failing = || team.for_each(&mut [(); 3], 0..50, |(), item| assert_ne!(item, 25));
    assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
    let mut sums = [0; 3];
    team.for_each(&mut sums, 1..=10, |sum, item| *sum += item);
    assert_eq!(sums.iter().sum::<i32>(), 55);
}

#[test]
fn only_a_job_of_several_items_counts_as_parallel() {
    let mut team = Team::new(2, |_| {}).unwrap();
    let pause = |_: &mut (), _| thread::sleep(Duration::from_millis(1));
    team.for_each(&mut [(); 2], (0..9).filter(|&item| item == 4), pause);
    assert_eq!(team.parallel_time, Duration::ZERO);
    team.for_each(&mut [(); 2], 0..2, pause);
    assert_ne!(team.parallel_time, Duration::ZERO);
}
