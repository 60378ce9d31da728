//! The memory for the grammars of requests that have not started.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The memory for the grammars that are being compiled, and for those in the queue.
pub(crate) struct GrammarPool {
    free: Mutex<u64>,
    released: Condvar,
}

/// A part of the pool, which goes back when this is dropped.
pub(crate) struct Reservation {
    pool: Arc<GrammarPool>,
    bytes: u64,
}

impl GrammarPool {
    pub fn new(bytes: u64) -> Arc<Self> {
        Arc::new(Self { free: bytes.into(), released: Condvar::new() })
    }

    /// Reserves `bytes`, unless they are still not free after `wait`.
    pub fn reserve(self: &Arc<Self>, bytes: u64, wait: Duration) -> Option<Reservation> {
        let waited = self.released.wait_timeout_while(lock(&self.free), wait, |free| *free < bytes);
        let mut free = waited.unwrap_or_else(PoisonError::into_inner).0;
        *free = free.checked_sub(bytes)?;
        Some(Reservation { pool: self.clone(), bytes })
    }
}

impl Reservation {
    /// Gives back all but `bytes`.
    pub fn shrink_to(&mut self, bytes: u64) {
        let released = self.bytes.saturating_sub(bytes);
        self.bytes -= released;
        *lock(&self.pool.free) += released;
        self.pool.released.notify_all();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pool_lends_no_more_than_it_has() {
        let pool = GrammarPool::new(10);
        let take = |bytes| pool.reserve(bytes, Duration::ZERO);
        let mut first = take(8).unwrap();
        assert!(take(8).is_none());
        first.shrink_to(2);
        let second = take(8).unwrap();
        assert!(take(1).is_none());
        drop((first, second));
        assert!(take(10).is_some());
    }
}
