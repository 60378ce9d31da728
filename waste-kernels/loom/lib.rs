//! The thread team's own source under loom, which reports a data race wherever a memory ordering
//! is too weak. From the root of the repository:
//!
//! ```text
//! cargo test --manifest-path waste-kernels/loom/Cargo.toml --target-dir target/loom
//! ```
#![cfg(test)]

#[path = "../tests/team/scenarios.rs"]
mod scenarios;
mod sync;
#[path = "../src/threads/team.rs"]
mod team;

/// The most times that a schedule interrupts a thread, unless `LOOM_MAX_PREEMPTIONS` says otherwise.
const PREEMPTIONS: usize = 3;

/// Runs `scenario` with the caller and one more thread, under every schedule within that bound.
fn explore(scenario: fn(usize)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(PREEMPTIONS);
    model.check(move || scenario(2));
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
