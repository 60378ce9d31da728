//! The tokens of a request's replies, for a caller that may have to go on from them in another process.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The tokens of each reply to a request. A reply starts with those that are here already, and the
/// scheduler adds the others as it chooses them.
pub(crate) struct TokenLog(Mutex<Vec<Vec<u32>>>);

impl TokenLog {
    pub fn new(replies: Vec<Vec<u32>>) -> Self {
        Self(replies.into())
    }

    /// The tokens of the reply with this `index`.
    pub fn reply(&self, index: usize) -> Vec<u32> {
        self.lock()[index].clone()
    }

    pub fn all(&self) -> Vec<Vec<u32>> {
        self.lock().clone()
    }

    /// The number of tokens in all replies.
    pub fn tokens(&self) -> usize {
        self.lock().iter().map(Vec::len).sum()
    }

    /// Brings a reply up to date with all of its `tokens` so far.
    pub fn update(&self, index: usize, tokens: &[u32]) {
        let known = &mut self.lock()[index];
        known.extend_from_slice(tokens.get(known.len()..).unwrap_or_default());
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Vec<u32>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
