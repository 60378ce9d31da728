//! The thread team's own source under shuttle's seeded schedules. For a longer search:
//!
//! ```text
//! WASTE_SCHEDULES=100000 SHUTTLE_RANDOM_SEED=2 cargo test -p waste-kernels --test team
//! ```
//!
//! Shuttle treats every atomic access as `SeqCst`. The package in `loom/` checks the orderings.
#![allow(unsafe_code)]

#[path = "../../src/threads/cell.rs"]
mod cell;
mod scenarios;
mod sync;
#[path = "../../src/threads/team.rs"]
mod team;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::sync::Barrier;
use shuttle::{Config, MaxSteps, Runner};

const SEED: u64 = 1;
/// How many schedules each scheduler tries, unless `WASTE_SCHEDULES` says otherwise.
const SCHEDULES: usize = 500;
/// A PCT schedule runs threads by priority, and changes priorities one time fewer than this.
const PCT_DEPTH: usize = 4;

/// Runs `scenario` on teams of two and three, under random schedules, which switch threads often,
/// and under PCT's, which hold one thread back for long.
fn explore(scenario: fn(usize)) {
    let count = std::env::var("WASTE_SCHEDULES")
        .map_or(SCHEDULES, |count| count.parse().expect("WASTE_SCHEDULES is a number"));
    let mut config = Config::new();
    // A spin that never ends shows as too many steps.
    config.max_steps = MaxSteps::FailAfter(50_000);
    config.silence_warnings = true;
    for size in [2, 3] {
        let random = RandomScheduler::new_from_seed(SEED, count);
        Runner::new(random, config.clone()).run(move || scenario(size));
        let pct = PctScheduler::new_from_seed(SEED, PCT_DEPTH, count);
        Runner::new(pct, config.clone()).run(move || scenario(size));
    }
}

#[test]
fn every_item_is_done_once() {
    explore(scenarios::every_item_is_done_once);
}

#[test]
fn a_panic_waits_for_the_other_threads() {
    explore(scenarios::a_panic_waits_for_the_other_threads);
}

#[test]
fn an_idle_team_stops() {
    explore(scenarios::an_idle_team_stops);
}

/// A lost wake-up costs the product only speed. These jobs need every thread, so here it deadlocks.
#[test]
fn no_thread_sleeps_through_a_job() {
    explore(|size| {
        let (mut team, meeting) = (team::Team::new(size, |_| {}).unwrap(), Barrier::new(size));
        for _ in 0..3 {
            team.for_each(&mut vec![(); size], 0..size, |(), _| {
                meeting.wait();
            });
        }
    });
}
