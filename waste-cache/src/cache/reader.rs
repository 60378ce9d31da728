//! The reader threads' side of the cache.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::Fault;
use crate::state::{Job, State};
use crate::sync::{Condvar, Mutex, MutexGuard};

/// Where records come from.
pub trait Source: Send + Sync + 'static {
    /// The error of a failed read, which reaches the consumer inside a
    /// [`ReadError`](crate::ReadError).
    type Error: Send + 'static;

    /// Fills `record`, which starts on a multiple of 4 KiB, with one expert. Reader threads call
    /// this concurrently, so it is also the place to validate a record. One that fails is never
    /// delivered.
    fn read(&self, layer: usize, expert: u32, record: &mut [u8]) -> Result<(), Self::Error>;

    /// The size of the records of `layer`, if they may be smaller than a slot. [`read`](Self::read)
    /// is then given only that much of the slot, and the rest holds anything.
    fn record_bytes(&self, _layer: usize) -> Option<usize> {
        None
    }
}

pub(crate) type Locked<'a, S> = MutexGuard<'a, State<<S as Source>::Error>>;

/// What the consumer and the reader threads share.
pub(crate) struct Shared<S: Source> {
    pub source: S,
    pub state: Mutex<State<S::Error>>,
    /// Idle readers wait here.
    pub work: Condvar,
    /// The consumer waits here.
    pub arrival: Condvar,
    /// Borrowers wait here.
    pub lent: Condvar,
}

impl<S: Source> Shared<S> {
    /// Unlocks, and wakes a reader if there is work. That reader wakes the next, so the consumer
    /// pays for one wake-up at most, and reads reach the disk in their order.
    pub fn unlock_and_wake(&self, mut state: Locked<'_, S>) {
        let queued = state.has_queued();
        self.unlock(state);
        if queued {
            self.work.notify_one();
        }
    }

    /// Unlocks, and wakes the borrowers if slots have been lent.
    fn unlock(&self, mut state: Locked<'_, S>) {
        let has_lent = std::mem::take(&mut state.lending.has_news);
        drop(state);
        if has_lent {
            self.lent.notify_all();
        }
    }

    pub fn read(&self, job: &mut Job) -> Result<(), Fault<S::Error>> {
        let read = || {
            job.bytes = self.source.record_bytes(job.layer).unwrap_or(job.bytes);
            self.source.read(job.layer, job.expert, &mut job.record[..job.bytes])
        };
        match catch_unwind(AssertUnwindSafe(read)) {
            Ok(result) => result.map_err(Fault::Source),
            Err(panic) => {
                let text = panic.downcast_ref::<&str>().copied();
                let text = text.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
                Err(Fault::Panicked(text.unwrap_or("no message").into()))
            }
        }
    }
}

impl<S: Source> waste_io::Jobs for Shared<S> {
    fn run_next(&self) -> bool {
        let mut state = self.state.lock();
        let mut job = loop {
            if state.closing {
                return false;
            }
            match state.start() {
                Some(job) => break job,
                None => self.work.wait(&mut state),
            }
        };
        self.unlock_and_wake(state);

        let result = self.read(&mut job);
        let mut state = self.state.lock();
        let in_time = state.finish(job, result);
        self.unlock(state);
        self.arrival.notify_one();
        if !in_time {
            // This thread has been replaced; its successor may be waiting for the slot.
            self.work.notify_one();
        }
        in_time
    }
}
