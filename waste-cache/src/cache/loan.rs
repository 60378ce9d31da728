//! Borrowing a cache's memory, from any thread.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Weak};

use super::reader::Shared;
use crate::{ExpertCache, Source};

/// A cache of any source, as its borrowers see it.
trait Lend: Send + Sync {
    fn resize(&self, from: u64, to: u64);
    fn own_slots(&self) -> usize;
    fn borrowed_bytes(&self) -> u64;
}

impl<S: Source> Lend for Shared<S> {
    fn resize(&self, from: u64, to: u64) {
        let mut state = self.state.lock();
        state.resize_loan(from, to);
        // The disk may hang, and the consumer may itself be waiting for the borrower.
        let timeout = state.lending.timeout;
        while to > from && state.is_worth_waiting() {
            let before = state.own_slots();
            if self.lent.wait_for(&mut state, timeout).timed_out() && state.own_slots() == before {
                break;
            }
        }
        if to < from {
            self.lent.notify_all();
        }
        self.unlock_and_wake(state);
    }

    fn own_slots(&self) -> usize {
        self.state.lock().own_slots()
    }

    fn borrowed_bytes(&self) -> u64 {
        self.state.lock().borrowed_bytes()
    }
}

/// Makes [loans](Loan) of a cache's memory. It may outlive the cache, and does not keep it alive.
#[derive(Clone)]
pub struct Lender(Weak<dyn Lend>);

// No code of the caller's runs under the cache's lock while a loan changes.
impl UnwindSafe for Lender {}
impl RefUnwindSafe for Lender {}

impl<S: Source> ExpertCache<S> {
    /// A lender whose loans first take `unused_bytes` that lie outside the cache, and then its slots,
    /// down to `least_slots` or one. These terms replace earlier ones.
    pub fn lender(&mut self, unused_bytes: u64, least_slots: usize) -> Lender {
        let mut state = self.shared.state.lock();
        state.set_terms(unused_bytes, least_slots);
        self.shared.unlock_and_wake(state);
        Lender(Arc::downgrade(&self.shared) as Weak<Shared<S>>)
    }
}

impl Lender {
    /// A loan of `bytes`, made as by [`Loan::resize`].
    pub fn borrow(&self, bytes: u64) -> Loan {
        let mut loan = Loan { lender: self.clone(), bytes: 0 };
        loan.resize(bytes);
        loan
    }

    /// The slots that the cache has now, or 0 if it is gone.
    pub fn slots(&self) -> usize {
        self.0.upgrade().map_or(0, |cache| cache.own_slots())
    }

    /// The sum of all loans, or 0 if the cache is gone.
    pub fn borrowed_bytes(&self) -> u64 {
        self.0.upgrade().map_or(0, |cache| cache.borrowed_bytes())
    }
}

impl fmt::Debug for Lender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lender").finish_non_exhaustive()
    }
}

/// Memory that the expert cache does without, so that the holder may use as much within the same
/// budget. It holds no bytes itself. Dropping it gives the memory back, so free yours first.
#[derive(Debug)]
#[must_use = "dropping a loan gives it back"]
pub struct Loan {
    lender: Lender,
    bytes: u64,
}

impl Loan {
    /// Its size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Changes its size. To grow, it evicts the coldest experts, and gives the pages of their slots to
    /// the system. It never fails: what the cache cannot spare adds to the budget.
    ///
    /// If only slots in use are left, it waits for them, until none has come free for the
    /// [timeout](crate::Options::timeout). It does not wait for those that the calling thread has
    /// pinned. The cache gives up the rest as soon as it can.
    pub fn resize(&mut self, bytes: u64) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        if before != bytes
            && let Some(cache) = self.lender.0.upgrade()
        {
            cache.resize(before, bytes);
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.resize(0);
    }
}
