//! Threads for blocking reads, kept apart from the compute threads.

use std::convert::Infallible;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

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
    /// Nothing is ever sent. Each thread holds a clone until it ends, even by a panic, so the
    /// channel disconnects when the last one has.
    alive: Sender<Infallible>,
    all_ended: Receiver<Infallible>,
}

impl ReaderPool {
    /// The stack that each thread reserves.
    pub const STACK_BYTES: usize = 256 << 10;

    /// Creates a pool with no threads yet.
    pub fn new(jobs: Arc<dyn Jobs>) -> Self {
        let (alive, all_ended) = crossbeam_channel::bounded(1);
        Self { jobs, threads: Vec::new(), alive, all_ended }
    }

    /// Adds a thread, at the start or in place of one that is stuck in a read.
    pub fn spawn(&mut self) -> Result<(), Error> {
        let (jobs, alive) = (Arc::clone(&self.jobs), self.alive.clone());
        let builder = thread::Builder::new().name("waste-reader".into());
        let thread = builder.stack_size(Self::STACK_BYTES).spawn(move || {
            while jobs.run_next() {}
            drop((jobs, alive));
        });
        self.threads.retain(|thread| !thread.is_finished());
        self.threads.push(thread.map_err(|cause| Error::Spawn { cause })?);
        Ok(())
    }

    /// Waits up to `timeout` for all threads to end, and says whether they did. A blocking read
    /// cannot be interrupted, so otherwise they are detached.
    pub fn join(self, timeout: Duration) -> bool {
        drop(self.alive);
        let ended = self.all_ended.recv_timeout(timeout) == Err(RecvTimeoutError::Disconnected);
        ended && self.threads.into_iter().all(|thread| thread.join().is_ok())
    }
}

/// How many reads of `record_bytes` must run at once to keep an SSD at its limit. More would only
/// delay the first record, since reads in flight share the bandwidth.
pub fn default_readers(record_bytes: usize) -> usize {
    const BYTES_IN_FLIGHT: usize = 10 << 20;
    BYTES_IN_FLIGHT.div_ceil(record_bytes.max(1)).clamp(3, 8)
}
