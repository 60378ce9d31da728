//! What both model checkers run. Each scenario takes the size of the team.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::sync::{UnsafeCell, thread};
use crate::team::Team;

/// A count whose every access loom checks for a data race.
struct Counter(UnsafeCell<usize>);

impl Counter {
    fn new() -> Self {
        Self(UnsafeCell::new(0))
    }

    /// Lets other threads run in the middle, so that the caller can finish first.
    fn increment(&mut self) {
        let old = self.get();
        thread::yield_now();
        // SAFETY: `&mut self` is the only way to the cell.
        self.0.with_mut(|count| unsafe { *count = old + 1 });
    }

    fn get(&self) -> usize {
        // SAFETY: the cell is written only through `&mut self`.
        self.0.with(|count| unsafe { *count })
    }
}

/// Runs two jobs in a row. When each returns, every item has been worked on once, and the caller
/// sees the results.
pub fn every_item_is_done_once(size: usize) {
    let mut team = Team::new(size, |_| {}).unwrap();
    let mut items = [Counter::new(), Counter::new()];
    for round in 1..=2 {
        let mut done = vec![0; size];
        team.for_each(&mut done, items.iter_mut(), |done, item| {
            item.increment();
            *done += 1;
        });
        assert_eq!(items.each_ref().map(Counter::get), [round; 2]);
        assert_eq!(done.iter().sum::<usize>(), 2);
    }
}

/// One item panics, on whichever thread takes it. The panic reaches the caller once, and only after
/// the other item is done.
pub fn a_panic_waits_for_the_other_threads(size: usize) {
    let (mut team, mut states) = (Team::new(size, |_| {}).unwrap(), vec![(); size]);
    let mut counter = Counter::new();
    let items = [Some(&mut counter), None].into_iter();
    let failing = || {
        team.for_each(&mut states, items, |(), item| match item {
            Some(counter) => counter.increment(),
            // Unlike `panic!`, this skips the hook with which a checker reports a failure.
            None => resume_unwind(Box::new("a broken job")),
        });
    };
    assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
    assert_eq!(counter.get(), 1);
    team.for_each(&mut states, 0..2, |(), _| {});
}

/// Dropping the team ends its threads, even one that is on its way to sleep.
pub fn an_idle_team_stops(size: usize) {
    let team = Team::new(size, |_| {}).unwrap();
    thread::yield_now();
    assert!(team.sleepers() < size);
}
