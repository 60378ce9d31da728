//! Starting and finishing reads, and giving up on those that time out.

use std::mem;
use std::time::Duration;

use waste_io::AlignedBuf;

use super::State;
use super::slots::{Phase, PrefetchKind};
use super::usage::Key;
use crate::Fault;
use crate::sync::Instant;

/// The timeout is waited out in this many steps. Counting steps instead of reading a clock means
/// that a process which was suspended does not wake to find all its reads overdue.
pub(crate) const TIMEOUT_STEPS: u32 = 4;

/// A read that is running.
pub(super) struct InFlight {
    pub slot: u32,
    /// Whether it began for the request that is open now.
    pub requested: bool,
    /// How many steps of the timeout have run out during this read.
    silent_steps: u32,
}

/// A read to perform outside the lock.
pub(crate) struct Job {
    slot: u32,
    pub layer: usize,
    pub expert: u32,
    pub record: AlignedBuf,
    /// How much of `record` the read fills.
    pub bytes: usize,
}

impl<E> State<E> {
    /// Starts the most urgent read that can get a slot.
    pub fn start(&mut self) -> Option<Job> {
        if let Some(&(index, key)) = self.request.misses.front() {
            let id = self.claim_for_miss()?;
            self.request.misses.pop_front();
            let job = self.begin_read(id, key, true);
            (self.slots[id].pin, self.slots[id].fresh) = (Some(index), true);
            self.request.fresh += 1;
            self.withdraw(id);
            return Some(job);
        }
        if let Some((id, key)) = self.claim_for_announced() {
            let job = self.begin_read(id, key, false);
            let slot = &mut self.slots[id];
            (slot.prefetched, slot.announced) = (Some(PrefetchKind::ReadAhead), true);
            self.withdraw(id);
            return Some(job);
        }
        let (id, key, prefetched) = self.claim_for_prefetch()?;
        let job = self.begin_read(id, key, false);
        self.slots[id].prefetched = Some(prefetched);
        self.reserve(id);
        self.stats.guesses_issued += u64::from(prefetched == PrefetchKind::Guess);
        Some(job)
    }

    fn begin_read(&mut self, id: u32, key: Key, requested: bool) -> Job {
        self.vacate(id);
        self.slots.reset(id, key, Phase::Loading);
        let (layer, expert) = self.usage.layer_and_expert(key);
        self.usage.entries[key as usize].slot = Some(id);
        self.present[layer] += 1;
        if self.in_flight.is_empty() {
            self.busy_since = Instant::now();
        }
        self.in_flight.push(InFlight { slot: id, requested, silent_steps: 0 });
        let record = mem::take(&mut self.slots[id].record);
        Job { slot: id, layer, expert, bytes: record.len(), record }
    }

    /// Records the result of a read, and says whether it came before its timeout.
    ///
    /// If a read that began before the open request fails, no error is reported, since the fault
    /// may have gone meanwhile. If the expert is wanted it is read again, and a failure is reported
    /// then.
    pub fn finish(&mut self, job: Job, result: Result<(), Fault<E>>) -> bool {
        let id = job.slot;
        if result.is_ok() {
            self.stats.bytes_read += job.bytes as u64;
        }
        self.slots[id].record = job.record;
        if self.slots[id].phase == Phase::Quarantined {
            self.quarantined -= 1;
            self.slots.free(id);
            self.lend_due();
            return false;
        }
        let requested = self.in_flight.iter().any(|read| read.slot == id && read.requested);
        self.end_read(id);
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
                None => self.slots.make_evictable(id, &self.usage),
            }
        }
        self.lend_due();
        true
    }

    /// Notes that one step of the timeout has passed with no read ending, and returns how many
    /// readers are now given up as stuck. `silent_steps` counts such steps in the consumer's
    /// current wait.
    pub fn count_silent_step(&mut self, silent_steps: u32, timeout: Duration) -> usize {
        if silent_steps >= TIMEOUT_STEPS
            && self.quarantined == self.own_slots()
            && let Some((_, key)) = self.request.misses.pop_front()
        {
            self.fail(key, Fault::Stalled(timeout));
        }
        self.in_flight.iter_mut().for_each(|read| read.silent_steps += 1);
        let before = self.quarantined;
        // A read may have begun at the very end of its first step, so that step does not count.
        while let Some(late) = self.in_flight.iter().find(|read| read.silent_steps > TIMEOUT_STEPS)
        {
            let id = late.slot;
            self.end_read(id);
            self.abandon(id, Fault::Stalled(timeout));
            self.slots.reset(id, 0, Phase::Quarantined);
            self.quarantined += 1;
            self.readers -= 1;
        }
        self.quarantined - before
    }

    fn end_read(&mut self, id: u32) {
        self.in_flight.retain(|read| read.slot != id);
        if self.in_flight.is_empty() {
            self.stats.disk_busy += self.busy_since.elapsed();
        }
    }

    /// Forgets the expert of a failed read, and reports the fault if the open request wants it.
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
