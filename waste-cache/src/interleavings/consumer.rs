//! A consumer that makes random calls and checks everything it gets.

use std::time::Duration;

use super::disk::{
    Disk, ExpertId, Health, LONGEST_STALL, Outcome, RECORD_BYTES, STEP, TIMEOUT, bytes,
};
use super::pick;
use crate::state::Phase;
use crate::sync::{Instant, sleep};
use crate::{Demand, ExpertCache, Fault, Kind, Lender, Options, Policy, ReadError, Shape};

/// A prime, so that every stride visits each expert once.
const EXPERTS: u32 = 5;
/// The layers that scenarios use. One more is kept untouched for the last request.
pub const LAYERS: [usize; 2] = [0, 1];

/// What a consumer does between two waves, besides asking for the next.
#[derive(Clone, Copy)]
pub struct Behaviour {
    pub guesses: bool,
    pub gives_up: bool,
    /// Whether it changes a loan of its own while it has slots pinned, as an observer might.
    pub borrows: bool,
}

pub struct Consumer {
    pub cache: ExpertCache<Disk>,
    pub lender: Lender,
    /// Whether anyone borrows, so that the cache may be down to one slot.
    pub is_lending: bool,
    disk: Disk,
    readers: usize,
    /// The most misses that can be pinned at once.
    max_pinned_misses: usize,
}

/// One to four distinct experts, in varying order.
pub fn some_experts() -> Vec<u32> {
    let (first, stride) = (pick(&[0, 1, 2, 3, 4]), pick(&[1, 2, 3, 4]));
    (0..pick(&[1, 2, 3, 4])).map(|n| (first + n * stride) % EXPERTS).collect()
}

/// A loan of none, some or more than all of the slots.
pub fn some_bytes() -> u64 {
    pick(&[0, 1, 2, 3, 9]) * RECORD_BYTES as u64
}

fn demands(experts: &[u32]) -> Vec<Demand> {
    experts.iter().map(|&expert| Demand { expert, tokens: 1 }).collect()
}

impl Consumer {
    /// Builds a cache that is small enough for reads to compete for slots and readers.
    pub fn new(health: Health) -> Self {
        let (slots, readers) = (pick(&[1, 2, 3, 4]), pick(&[1, 2, 3]));
        let shape = Shape {
            layers: LAYERS.len() + 1,
            experts: EXPERTS as usize,
            record_bytes: RECORD_BYTES,
            slots,
        };
        let options = Options::default()
            .readers(readers)
            .depth(pick(&[1, usize::MAX]))
            .policy(pick(&[Policy::Frequency, Policy::Lru]))
            .timeout(TIMEOUT);
        let (disk, max_pinned_misses) = (Disk::new(health), options.max_pinned_misses(readers));
        let mut cache = ExpertCache::new(disk.clone(), shape, options).unwrap();
        let lender = cache.lender(0, 1);
        Self { cache, lender, is_lending: false, disk, readers, max_pinned_misses }
    }

    /// Guesses at a layer, reads it ahead, or does neither. Sometimes it makes an announcement first.
    pub fn prefetch(&mut self, layer: usize) {
        if pick(&[true, false, false]) {
            let of_layer = |layer| some_experts().into_iter().map(move |expert| (layer, expert));
            let experts = Vec::from_iter(LAYERS.into_iter().flat_map(of_layer));
            self.cache.announce(experts, pick(&[Kind::Decode, Kind::Bulk]));
        }
        match pick(&[0, 0, 1, 2]) {
            0 => self.cache.predict(layer, &some_experts()),
            1 => self.cache.read_ahead(layer),
            _ => {}
        }
    }

    /// Requests some experts, each of which must be delivered intact or named by an error, once.
    pub fn request(&mut self, layer: usize, behaviour: Behaviour) {
        let experts = some_experts();
        let mut remaining = experts.clone();
        let mut mark_delivered = |expert| {
            let place = remaining.iter().position(|&remaining| remaining == expert);
            remaining.remove(place.expect("an expert came twice, or was not requested"));
            remaining.len()
        };
        self.is_lending |= behaviour.borrows;
        let slots = if self.is_lending { 1 } else { self.cache.shape().slots };
        let (mut left, mut loan) = (experts.len(), self.lender.borrow(0));
        self.cache.advance(pick(&[1, 16]));
        let kind = pick(&[Kind::Decode, Kind::Bulk]);
        let mut reads = self.cache.request(layer, &demands(&experts), kind);
        while !(behaviour.gives_up && pick(&[true, false, false])) {
            assert_eq!(reads.remaining(), left);
            if behaviour.guesses && pick(&[true, false]) {
                reads.predict(pick(&LAYERS), &some_experts());
            }
            let max = pick(&[1, 2, usize::MAX]);
            // The pause would outlast the patience of a borrower on another thread.
            if behaviour.borrows || !self.is_lending {
                sometimes_check_readers(reads.cache);
            }
            let start = Instant::now();
            let next = reads.next_wave(max);
            // Several reads may time out in a row, but the longest stall is never sat out.
            assert!(start.elapsed() < STEP * LONGEST_STALL / 2, "the wait did not time out");
            match next {
                Ok(Some(wave)) => {
                    assert!((1..=max).contains(&wave.len()));
                    // Readers run while the wave is held, as they do during its arithmetic.
                    sleep(Duration::ZERO);
                    if behaviour.borrows {
                        loan.resize(some_bytes());
                    }
                    for (index, record) in wave.iter() {
                        assert_eq!(record, bytes((layer, experts[index])), "the wrong bytes");
                        left = mark_delivered(experts[index]);
                    }
                }
                Ok(None) => {
                    assert_eq!(left, 0, "the request ended early");
                    break;
                }
                Err(error) => {
                    assert_eq!(error.layer, layer);
                    left = mark_delivered(error.expert);
                    check_cause(&error, &self.disk, slots);
                }
            }
        }
        drop(reads);
        self.audit();
        drop(loan);
        sometimes_check_readers(&self.cache);
    }

    /// Settles, after which only a read that was given up can change the statistics.
    pub fn settle(&mut self) {
        self.cache.settle();
        let before = self.cache.stats();
        sleep(STEP);
        let after = self.cache.stats();
        assert!(after == before || !self.disk.log().stalled.is_empty(), "it had not settled");
    }

    /// Checks that the counters agree with the slots, and that nothing is pinned.
    fn audit(&self) {
        let state = self.cache.shared.state.lock();
        let count = |phase| state.slots.iter().filter(|slot| slot.phase == phase).count();
        assert_eq!(state.slots.free_count(), count(Phase::Free));
        assert_eq!(state.quarantined, count(Phase::Quarantined));
        assert_eq!(state.own_slots() + count(Phase::Lent), self.cache.shape().slots);
        let idle = count(Phase::Free) + count(Phase::Ready);
        assert!(!state.owes_slots() || idle == 0, "a slot that is due was not lent");
        assert_eq!(state.is_reading(), count(Phase::Loading) > 0);
        assert_eq!(state.readers, self.readers, "a stuck reader was not replaced");
        let placed = state.usage.entries.iter().filter(|used| used.slot.is_some()).count();
        assert_eq!(placed, count(Phase::Loading) + count(Phase::Ready));
        for (id, slot) in (0..).zip(state.slots.iter()) {
            assert!(slot.pin.is_none() && !slot.fresh, "slot {id} is still pinned");
            if matches!(slot.phase, Phase::Loading | Phase::Ready) {
                assert_eq!(state.usage.slot(slot.key), Some(id));
            }
            match slot.phase {
                Phase::Ready => {
                    assert_eq!(*slot.record, bytes(state.usage.layer_and_expert(slot.key)))
                }
                Phase::Free | Phase::Lent => assert_eq!(slot.record.len(), RECORD_BYTES),
                Phase::Loading | Phase::Quarantined => assert!(slot.record.is_empty()),
            }
        }
    }

    /// Makes the disk healthy and lets its stalls end. The next request must then fill at once
    /// every slot that its depth allows, which it cannot if a slot or a wake-up was lost.
    pub fn recover(mut self) {
        self.disk.log().health = Health::HEALTHY;
        sleep(STEP * (LONGEST_STALL + 1));
        self.audit();

        let (layer, count) = (LAYERS.len(), self.cache.shape().slots.min(self.max_pinned_misses));
        let experts: Vec<_> = (0..count as u32).collect();
        let mut reads = self.cache.request(layer, &demands(&experts), Kind::Decode);
        sleep(STEP);
        let wave = reads.next_wave(usize::MAX).unwrap().unwrap();
        assert_eq!(wave.len(), count, "a slot is lost");
        assert!(wave.iter().all(|(index, record)| record == bytes((layer, experts[index]))));
        drop(wave);
        drop(reads);
        self.shut_down();
    }

    /// Drops the cache, which waits for its readers, but no longer than the timeout.
    pub fn shut_down(self) {
        let Self { cache, disk, .. } = self;
        let start = Instant::now();
        drop(cache);
        assert!(start.elapsed() <= TIMEOUT);
        let stalled = !disk.log().stalled.is_empty();
        assert!(stalled || !disk.is_held(), "a reader outlived the cache");
        sleep(STEP * (LONGEST_STALL + 1));
        assert!(!disk.is_held(), "a reader outlived its stall");
    }
}

/// Once every thread is at rest, no reader may be idle while a read could start. A lost wake-up of
/// this kind costs only speed. The pause hides races, so it is rare.
fn sometimes_check_readers(cache: &ExpertCache<Disk>) {
    if pick(&[true, false, false, false, false]) {
        // No stall ends in the middle of a step.
        sleep(STEP / 2);
        let mut state = cache.shared.state.lock();
        let busy = state.slots.iter().filter(|slot| slot.phase == Phase::Loading).count();
        assert!(busy == state.readers || state.start().is_none(), "a reader sleeps through work");
        drop(state);
        sleep(STEP / 2);
    }
}

/// An error must tell of something that the disk did.
fn check_cause(error: &ReadError<ExpertId>, disk: &Disk, slots: usize) {
    let (name, mut log) = ((error.layer, error.expert), disk.log());
    let outcome = match &error.fault {
        Fault::Source(failed) => {
            assert_eq!(*failed, name);
            Outcome::Error
        }
        Fault::Panicked(_) => Outcome::Panic,
        Fault::Stalled(_) => {
            let stalled = log.stalled.contains(&name) || log.stalled.len() >= slots;
            return assert!(stalled, "{name:?} was given up without cause");
        }
    };
    let place = log.failed.iter().position(|&failed| failed == (name, outcome));
    log.failed.remove(place.expect("an error names a read that did not fail"));
}
