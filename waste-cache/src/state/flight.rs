//! Reads from start to finish, or to their timeout.

use std::mem;
use std::time::Duration;

use waste_io::AlignedBuf;

use super::State;
use crate::Fault;
use crate::history::Key;
use crate::slots::{Early, Phase};
use crate::sync::Instant;

/// The timeout is waited in this many parts. Counting parts instead of reading a clock means that
/// a process that was suspended does not wake to find all its reads overdue.
pub(crate) const PATIENCE: u32 = 4;

pub(super) struct Flight {
    pub slot: u32,
    /// Whether it began for the request that is open now.
    pub requested: bool,
    /// Parts of the timeout that have run out during this read.
    strikes: u32,
}

/// A read to perform outside the lock.
pub(crate) struct Job {
    slot: u32,
    pub layer: usize,
    pub expert: u32,
    pub record: AlignedBuf,
}

impl<E> State<E> {
    /// Starts the most urgent read that can get a slot.
    pub fn start(&mut self) -> Option<Job> {
        if let Some(&(index, key)) = self.request.misses.front() {
            let id = self.claim_for_miss()?;
            self.request.misses.pop_front();
            let job = self.launch(id, key, true);
            (self.slots[id].pin, self.slots[id].fresh) = (Some(index), true);
            self.request.fresh += 1;
            self.withdraw(id);
            return Some(job);
        }
        let (id, key, early) = self.claim_for_forecast()?;
        let job = self.launch(id, key, false);
        self.slots[id].early = Some(early);
        self.reserve(id);
        self.stats.guesses_issued += u64::from(early == Early::Guess);
        Some(job)
    }

    fn launch(&mut self, id: u32, key: Key, requested: bool) -> Job {
        self.vacate(id);
        self.slots.reset(id, key, Phase::Loading);
        let (layer, expert) = self.history.name(key);
        self.history.uses[key as usize].slot = Some(id);
        self.present[layer] += 1;
        if self.flights.is_empty() {
            self.busy_since = Instant::now();
        }
        self.flights.push(Flight { slot: id, requested, strikes: 0 });
        Job { slot: id, layer, expert, record: mem::take(&mut self.slots[id].record) }
    }

    /// Takes a job back, and says whether it came in time. A read that began before the open
    /// request fails silently, since the fault may have been mended meanwhile: if the expert is
    /// wanted, it is read again and reported then.
    pub fn finish(&mut self, job: Job, result: Result<(), Fault<E>>) -> bool {
        let id = job.slot;
        if result.is_ok() {
            self.stats.bytes_read += job.record.len() as u64;
        }
        self.slots[id].record = job.record;
        if self.slots[id].phase == Phase::Quarantined {
            self.quarantined -= 1;
            self.slots.free(id);
            return false;
        }
        let requested = self.flights.iter().any(|flight| flight.slot == id && flight.requested);
        self.land(id);
        if let Err(fault) = result {
            if !requested && let Some(index) = self.slots[id].pin.take() {
                self.request.fresh -= 1;
                self.request.misses.push_front((index, self.slots[id].key));
            }
            self.abandon(id, fault);
            self.slots.free(id);
        } else {
            self.slots[id].phase = Phase::Ready;
            match self.slots[id].pin {
                Some(_) => self.request.ready.push_back(id),
                None => self.slots.offer(id, &self.history),
            }
        }
        true
    }

    /// Notes that a part of the timeout has passed in silence, and returns how many readers are
    /// now given up. `strikes` counts such parts in the consumer's present wait.
    pub fn strike(&mut self, strikes: u32, timeout: Duration) -> usize {
        if strikes >= PATIENCE
            && self.quarantined == self.shape.slots
            && let Some((_, key)) = self.request.misses.pop_front()
        {
            self.fail(key, Fault::Stalled(timeout));
        }
        self.flights.iter_mut().for_each(|flight| flight.strikes += 1);
        let before = self.quarantined;
        // A read may have begun at the very end of its first part, so that one does not count.
        while let Some(late) = self.flights.iter().find(|flight| flight.strikes > PATIENCE) {
            let id = late.slot;
            self.land(id);
            self.abandon(id, Fault::Stalled(timeout));
            self.slots.reset(id, 0, Phase::Quarantined);
            self.quarantined += 1;
            self.readers -= 1;
        }
        self.quarantined - before
    }

    fn land(&mut self, id: u32) {
        self.flights.retain(|flight| flight.slot != id);
        if self.flights.is_empty() {
            self.stats.disk_busy += self.busy_since.elapsed();
        }
    }

    fn abandon(&mut self, id: u32, fault: Fault<E>) {
        if self.slots[id].pin.is_some() {
            self.request.fresh -= 1;
            self.fail(self.slots[id].key, fault);
        }
        self.unreserve(id);
        self.vacate(id);
    }

    /// How long reads have been running, up to this moment.
    pub fn disk_busy(&self) -> Duration {
        let running = if self.is_reading() { self.busy_since.elapsed() } else { Duration::ZERO };
        self.stats.disk_busy + running
    }
}
