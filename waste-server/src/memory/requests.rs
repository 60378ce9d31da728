//! The memory that long requests take beyond what is reserved for ordinary ones.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};

use waste_model::{Loan, Model};

use super::{Purpose, RequestLimits};

/// What is kept of a text for each of its tokens, in the lists that a prompt goes through.
const TOKEN_COPIES_BYTES: usize = 32;
/// A prompt is counted to its end up to this many tokens, if the context grows. The reserved memory
/// is enough for that.
const COUNTED_TOKENS: usize = 64 << 10;

/// The memory that requests may use now, for each purpose.
///
/// It starts with what is reserved, and more is borrowed from the expert cache when a request first
/// needs it. That is never given back: it is heap memory, which an allocator may keep resident once it
/// is freed. The longest context leaves room for all of it, so a request never waits for a reply's.
pub(crate) struct RequestMemory {
    /// The limits for which memory is reserved. With a fixed context they are the limits themselves.
    pub reserved: RequestLimits,
    limits: RequestLimits,
    grows: bool,
    covered: [AtomicUsize; Purpose::ALL.len()],
    loan: Mutex<Loan>,
}

impl RequestMemory {
    pub fn new(model: &Model, reserved: RequestLimits, limits: RequestLimits) -> Self {
        let covered = Purpose::ALL.map(|purpose| reserved.bytes(purpose).into());
        Self { reserved, limits, grows: model.plan().grows, covered, loan: model.borrow(0).into() }
    }

    /// The bytes that are reserved or borrowed for `purpose`.
    pub fn covered(&self, purpose: Purpose) -> usize {
        self.covered[purpose as usize].load(SeqCst)
    }

    /// Whether [`cover`](Self::cover) would have to borrow.
    pub fn lacks(&self, purpose: Purpose, bytes: usize) -> bool {
        bytes.min(self.limits.bytes(purpose)) > self.covered(purpose)
    }

    /// Sees to it that `purpose` has `bytes`, or its limit if that is less. Borrowing may wait for the
    /// model, so the thread that handles HTTP leaves it to a worker.
    pub fn cover(&self, purpose: Purpose, bytes: usize) {
        if !self.lacks(purpose, bytes) {
            return;
        }
        let mut loan = self.loan.lock().unwrap_or_else(PoisonError::into_inner);
        // Some room to spare saves the next, slightly longer request from borrowing again.
        let wanted = bytes.saturating_add(bytes / 8).min(self.limits.bytes(purpose));
        let more = wanted.saturating_sub(self.covered(purpose));
        let borrowed = |purpose| self.covered(purpose) - self.reserved.bytes(purpose);
        loan.resize((Purpose::ALL.into_iter().map(borrowed).sum::<usize>() + more) as u64);
        self.covered[purpose as usize].fetch_add(more, SeqCst);
    }

    /// Covers the preparing of a body of `len` bytes and this many `json_values`.
    pub fn cover_body(&self, len: usize, json_values: usize) {
        let tokens = self.limits.heavy_workers * len.min(self.far_too_many_tokens());
        let bytes = self.limits.preparing_bytes(len, json_values) + TOKEN_COPIES_BYTES * tokens;
        self.cover(Purpose::Preparing, bytes);
    }

    /// The number of tokens above which a prompt is refused without being rendered.
    pub fn far_too_many_tokens(&self) -> usize {
        (2 * self.limits.context + 1024).max(if self.grows { COUNTED_TOKENS } else { 0 })
    }
}
