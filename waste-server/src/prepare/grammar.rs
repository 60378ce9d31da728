//! Compiling the grammar of a request, and keeping it until its replies start.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use sha2::{Digest, Sha256};
use waste_model::Constraint;

use crate::api::{ApiError, Result, invalid};
use crate::shared::Shared;

/// How long a request waits for queued grammars to make room, before it is told to come again.
const WAIT: Duration = Duration::from_secs(2);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The memory for the grammars that are being compiled, and for those in the queue.
pub(crate) struct GrammarPool {
    free: Mutex<u64>,
    released: Condvar,
}

/// A part of the pool, which goes back when this is dropped.
struct Share {
    pool: Arc<GrammarPool>,
    bytes: u64,
}

impl GrammarPool {
    pub fn new(bytes: u64) -> Arc<Self> {
        Arc::new(Self { free: bytes.into(), released: Condvar::new() })
    }

    fn take(self: &Arc<Self>, bytes: u64, wait: Duration) -> Option<Share> {
        let waited = self.released.wait_timeout_while(lock(&self.free), wait, |free| *free < bytes);
        let mut free = waited.unwrap_or_else(PoisonError::into_inner).0;
        *free = free.checked_sub(bytes)?;
        Some(Share { pool: self.clone(), bytes })
    }
}

impl Share {
    fn shrink_to(&mut self, bytes: u64) {
        let released = self.bytes.saturating_sub(bytes);
        self.bytes -= released;
        *lock(&self.pool.free) += released;
        self.pool.released.notify_all();
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// A grammar that has not been compiled.
pub(crate) struct GrammarSource {
    /// The field of the request that a refusal names.
    pub param: &'static str,
    pub text: String,
}

/// A compiled grammar, from which each reply to a request gets its constraint.
pub(crate) struct Grammar {
    /// Of its text.
    digest: [u8; 32],
    /// It is gone once the last reply has started.
    waiting: Mutex<Option<Waiting>>,
}

struct Waiting {
    constraint: Constraint,
    /// The replies that have not started.
    replies: usize,
    _share: Share,
}

impl Grammar {
    /// Compiles `text` for a number of `replies`. A refusal names the field `param`.
    pub fn compile(shared: &Shared, param: &str, text: &str, replies: usize) -> Result<Self> {
        let full = || {
            let reason = "the memory for grammars is taken by requests in the queue";
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, reason).code("queue_full")
        };
        let share = shared.grammar_pool.take(shared.intake.constraint_bytes, WAIT);
        let mut share = share.ok_or_else(full)?;
        let constraint = shared.constraint(text).map_err(|error| invalid(param, error))?;
        share.shrink_to(constraint.memory_estimate());
        let waiting = Some(Waiting { constraint, replies, _share: share });
        Ok(Self { digest: Sha256::digest(text).into(), waiting: waiting.into() })
    }

    /// The constraint for a reply that starts, whose claim on the scheduler's memory covers it.
    pub fn start(&self) -> Constraint {
        let mut slot = lock(&self.waiting);
        let mut waiting = slot.take().expect("each reply starts once");
        waiting.replies -= 1;
        match waiting.replies {
            0 => waiting.constraint,
            _ => slot.insert(waiting).constraint.clone(),
        }
    }
}

/// It shows the same for the same text, and differs otherwise.
impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Grammar").field(&self.digest).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pool_lends_no_more_than_it_has() {
        let pool = GrammarPool::new(10);
        let take = |bytes| pool.take(bytes, Duration::ZERO);
        let mut first = take(8).unwrap();
        assert!(take(8).is_none());
        first.shrink_to(2);
        let second = take(8).unwrap();
        assert!(take(1).is_none());
        drop((first, second));
        assert!(take(10).is_some());
    }
}
