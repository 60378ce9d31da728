//! Threads for blocking reads, kept apart from the compute threads.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::Error;

/// A queue of reads. It decides order and priority at the moment a thread is free, so a read that
/// has not started can still be withdrawn.
pub trait Jobs: Send + Sync + 'static {
    /// Waits for one job and runs it. Returning `false` ends the calling thread.
    fn run_next(&self) -> bool;
}

/// Threads that serve one queue. Dropping the pool detaches them.
pub struct ReaderPool {
    jobs: Arc<dyn Jobs>,
    threads: Vec<JoinHandle<()>>,
    alive: Arc<Census>,
}

/// The number of threads that have not ended.
#[derive(Default)]
struct Census {
    count: Mutex<usize>,
    ending: Condvar,
}

/// Counts a thread until it is dropped, which covers a panic and a failure to start.
struct Life(Arc<Census>);

impl Life {
    fn new(census: &Arc<Census>) -> Self {
        *census.count.lock().unwrap_or_else(PoisonError::into_inner) += 1;
        Self(census.clone())
    }
}

impl Drop for Life {
    fn drop(&mut self) {
        *self.0.count.lock().unwrap_or_else(PoisonError::into_inner) -= 1;
        self.0.ending.notify_all();
    }
}

impl ReaderPool {
    /// The stack that each thread reserves.
    pub const STACK_BYTES: usize = 256 << 10;

    /// A pool with no threads yet.
    pub fn new(jobs: Arc<dyn Jobs>) -> Self {
        Self { jobs, threads: Vec::new(), alive: Arc::default() }
    }

    /// Adds a thread, at the start or in place of one that is stuck in a read.
    pub fn spawn(&mut self) -> Result<(), Error> {
        let (jobs, alive) = (Arc::clone(&self.jobs), Life::new(&self.alive));
        let builder = thread::Builder::new().name("waste-reader".into());
        let thread = builder.stack_size(Self::STACK_BYTES).spawn(move || {
            while jobs.run_next() {}
            drop((jobs, alive));
        });
        self.threads.retain(|thread| !thread.is_finished());
        self.threads.push(thread.map_err(|cause| Error::Spawn { cause })?);
        Ok(())
    }

    /// Waits up to `patience` for all threads to end, and says whether they did. A blocking read
    /// cannot be interrupted, so otherwise they are detached.
    pub fn join(self, patience: Duration) -> bool {
        let count = self.alive.count.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.alive.ending.wait_timeout_while(count, patience, |count| *count > 0);
        let ended = waited.is_ok_and(|(count, _)| *count == 0);
        ended && self.threads.into_iter().all(|thread| thread.join().is_ok())
    }
}

/// How many reads of `record_bytes` at once keep an SSD at its limit. More than that only delays
/// the first record, since reads in flight share the bandwidth.
pub fn default_readers(record_bytes: usize) -> usize {
    const BYTES_IN_FLIGHT: usize = 10 << 20;
    BYTES_IN_FLIGHT.div_ceil(record_bytes.max(1)).clamp(3, 8)
}
