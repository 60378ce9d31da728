//! [`waste_io::ReaderPool`] on shuttle's threads.

use std::sync::Arc;
use std::time::Duration;

use waste_io::{Error, Jobs};

use super::{Condvar, Mutex};

pub(crate) struct ReaderPool {
    jobs: Arc<dyn Jobs>,
    threads: Arc<Threads>,
}

struct Threads {
    running: Mutex<usize>,
    all_ended: Condvar,
}

impl ReaderPool {
    pub const STACK_BYTES: usize = waste_io::ReaderPool::STACK_BYTES;

    pub fn new(jobs: Arc<dyn Jobs>) -> Self {
        let threads = Threads { running: Mutex::new(0), all_ended: Condvar::new() };
        Self { jobs, threads: Arc::new(threads) }
    }

    /// Shuttle waits for every thread, so one that never ends is reported as a deadlock.
    pub fn spawn(&mut self) -> Result<(), Error> {
        let (jobs, threads) = (Arc::clone(&self.jobs), Arc::clone(&self.threads));
        *threads.running.lock() += 1;
        shuttle::thread::spawn(move || {
            while jobs.run_next() {}
            drop(jobs);
            let mut running = threads.running.lock();
            *running -= 1;
            if *running == 0 {
                threads.all_ended.notify_one();
            }
        });
        Ok(())
    }

    pub fn join(self, timeout: Duration) -> bool {
        let mut running = self.threads.running.lock();
        *running == 0 || !self.threads.all_ended.wait_for(&mut running, timeout).timed_out()
    }
}
