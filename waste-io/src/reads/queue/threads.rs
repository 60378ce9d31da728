//! Small reads in flight, each on a thread that blocks in it.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::{Driver, Job};
use crate::{DirectFile, Error, Jobs, ReaderPool};

/// With more threads than this, a few dozen reads end no sooner.
const MOST_THREADS: usize = 16;

pub(super) struct Threads {
    shared: Arc<Shared>,
    pool: Option<ReaderPool>,
}

struct Shared {
    files: Arc<[DirectFile]>,
    state: Mutex<State>,
    /// Idle readers wait here.
    work: Condvar,
    /// The caller waits here.
    arrival: Condvar,
}

struct State {
    queued: VecDeque<Job>,
    ended: VecDeque<(Job, Result<(), Error>)>,
    is_closing: bool,
}

impl Threads {
    /// The most that the threads reserve for their stacks.
    pub const STACK_BYTES: usize = MOST_THREADS * ReaderPool::STACK_BYTES;

    pub fn new(files: Arc<[DirectFile]>, depth: usize) -> Result<Self, Error> {
        let (queued, ended) = (VecDeque::with_capacity(depth), VecDeque::with_capacity(depth));
        let state = Mutex::new(State { queued, ended, is_closing: false });
        let shared =
            Arc::new(Shared { files, state, work: Condvar::new(), arrival: Condvar::new() });
        // If a thread is refused, dropping this ends the others.
        let mut this = Self { shared: shared.clone(), pool: None };
        let pool = this.pool.insert(ReaderPool::new(shared));
        (0..depth.min(MOST_THREADS)).try_for_each(|_| pool.spawn())?;
        Ok(this)
    }
}

impl Driver for Threads {
    fn push(&mut self, job: Job) {
        self.shared.lock().queued.push_back(job);
    }

    fn start(&mut self) {
        self.shared.unlock_and_wake(self.shared.lock());
    }

    fn finish(&mut self, wait: Duration) -> Option<(Job, Result<(), Error>)> {
        let Shared { work, arrival, .. } = &*self.shared;
        let state = self.shared.lock();
        if state.ended.is_empty() && !state.queued.is_empty() {
            work.notify_one();
        }
        let waited = arrival.wait_timeout_while(state, wait, |state| state.ended.is_empty());
        waited.unwrap_or_else(PoisonError::into_inner).0.ended.pop_front()
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.shared.lock().is_closing = true;
        self.shared.work.notify_all();
        self.pool.take().map(|pool| pool.join(super::CLOSING_TIME));
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Wakes a reader if there is work. That reader wakes the next, so the caller pays for one.
    fn unlock_and_wake(&self, state: MutexGuard<'_, State>) {
        let has_work = !state.queued.is_empty();
        drop(state);
        if has_work {
            self.work.notify_one();
        }
    }
}

impl Jobs for Shared {
    fn run_next(&self) -> bool {
        let is_idle = |state: &mut State| state.queued.is_empty() && !state.is_closing;
        let waited = self.work.wait_while(self.lock(), is_idle);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        let Some(mut job) = state.queued.pop_front().filter(|_| !state.is_closing) else {
            return false;
        };
        self.unlock_and_wake(state);
        let result = job.run(&self.files);
        self.lock().ended.push_back((job, result));
        self.arrival.notify_one();
        true
    }
}
