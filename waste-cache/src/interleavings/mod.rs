//! The whole cache under seeded schedules. Each schedule also draws its own shape, calls and
//! faults, so running a failed test again repeats the failure. For a longer search:
//!
//! ```text
//! WASTE_SCHEDULES=10000 SHUTTLE_RANDOM_SEED=2 cargo test -p waste-cache --lib interleavings
//! ```

mod consumer;
mod disk;

use std::ops::ControlFlow;

use shuttle::rand::{Rng, thread_rng};

use self::consumer::{Behaviour, Consumer, LAYERS, some_bytes, some_experts};
use self::disk::{Health, RECORD_BYTES};
use crate::sync::explore;
use crate::{HotEntry, Hotlist};

const PLAIN: Behaviour = Behaviour { guesses: false, gives_up: false, borrows: false };
const GUESSING: Behaviour = Behaviour { guesses: true, ..PLAIN };
const CANCELLING: Behaviour = Behaviour { gives_up: true, ..GUESSING };

fn pick<T: Copy>(choices: &[T]) -> T {
    choices[thread_rng().gen_range(0..choices.len())]
}

/// A few requests on a new cache. Reads may still be in flight afterwards.
fn work(health: Health, behaviour: Behaviour) -> Consumer {
    let mut consumer = Consumer::new(health);
    for _ in 0..3 {
        if behaviour.guesses {
            consumer.prefetch(pick(&LAYERS));
        }
        consumer.request(pick(&LAYERS), behaviour);
    }
    consumer
}

#[test]
fn misses_take_turns_in_few_slots() {
    explore(|| work(Health::HEALTHY, PLAIN).recover());
}

#[test]
fn guesses_and_read_ahead_race_with_requests() {
    explore(|| work(Health::HEALTHY, GUESSING).recover());
}

#[test]
fn a_request_dropped_half_way_leaves_nothing_pinned() {
    explore(|| work(Health::HEALTHY, CANCELLING).recover());
}

#[test]
fn a_failed_read_names_its_expert_and_frees_its_slot() {
    explore(|| work(Health::FAILING, pick(&[PLAIN, GUESSING, CANCELLING])).recover());
}

#[test]
fn a_stalled_read_times_out_and_returns_its_slot_later() {
    explore(|| work(Health::STALLING, PLAIN).recover());
}

#[test]
fn stalls_and_failures_race_with_guesses_and_dropped_requests() {
    explore(|| work(Health::DYING, CANCELLING).recover());
}

#[test]
fn settling_and_warming_end_whatever_the_disk_does() {
    explore(|| {
        let mut consumer = Consumer::new(pick(&[Health::HEALTHY, Health::DYING]));
        consumer.prefetch(pick(&LAYERS));
        let entry = |expert| HotEntry { layer: 0, expert: expert as u16, hits: 1, last_seen: 0 };
        let hotlist = Hotlist::new(0, some_experts().into_iter().map(entry).collect());
        let steps = [ControlFlow::Continue(()), ControlFlow::Break(())];
        consumer.cache.warm(&hotlist, |_, _| pick(&steps));
        consumer.request(0, CANCELLING);
        consumer.prefetch(pick(&LAYERS));
        consumer.settle();
        consumer.recover();
    });
}

#[test]
fn a_consumer_that_borrows_never_waits_for_its_own_pins() {
    const BORROWING: Behaviour = Behaviour { borrows: true, ..CANCELLING };
    explore(|| work(pick(&[Health::HEALTHY, Health::DYING]), BORROWING).recover());
}

#[test]
fn another_thread_gets_the_slots_that_it_borrows() {
    explore(|| {
        let is_healthy = pick(&[true, false]);
        let healthy = pick(&[Health::HEALTHY, Health::SLOW]);
        let mut consumer = Consumer::new(if is_healthy { healthy } else { Health::DYING });
        let (lender, slots) = (consumer.lender.clone(), consumer.cache.shape().slots);
        consumer.is_lending = true;
        let borrower = shuttle::thread::spawn(move || {
            let mut loan = lender.borrow(0);
            for _ in 0..3 {
                let before = loan.bytes();
                loan.resize(some_bytes());
                let left = slots.saturating_sub(loan.bytes() as usize / RECORD_BYTES).max(1);
                let is_due = is_healthy && loan.bytes() > before;
                assert!(lender.slots() >= left && (!is_due || lender.slots() == left));
            }
        });
        for _ in 0..3 {
            consumer.prefetch(pick(&LAYERS));
            consumer.request(pick(&LAYERS), CANCELLING);
        }
        borrower.join().unwrap();
        consumer.recover();
    });
}

#[test]
fn the_cache_drops_with_reads_in_flight() {
    explore(|| {
        let mut consumer = work(pick(&[Health::HEALTHY, Health::DYING]), CANCELLING);
        consumer.cache.read_ahead(pick(&LAYERS));
        consumer.shut_down();
    });
}
