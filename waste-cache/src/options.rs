//! The size of a cache and how it behaves.

use std::time::Duration;

use crate::SetupError;
use crate::sync::ReaderPool;

/// The most ranks of a prediction that are considered.
pub(crate) const MAX_LOOKAHEAD: usize = 64;
const MAX_READERS: usize = 256;

/// The dimensions of a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// One more than the highest layer number, 1 to 65,536. Layers without experts are simply
    /// never requested.
    pub layers: usize,
    /// Experts in a layer, 1 to 65,536, and at most 2²⁴ in all layers.
    pub experts: usize,
    /// The size of one record. A slot takes this rounded up to 4 KiB.
    pub record_bytes: usize,
    /// How many records are held at most, 1 to 2²⁴. One is enough to make progress.
    pub slots: usize,
}

/// The eviction policy: which expert gives up its slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// Evict the expert that is chosen least often, going by both the last few tokens and the last
    /// few dozen. An expert counts up to double if its layer comes soon, and its history is kept
    /// after it is evicted.
    #[default]
    Frequency,
    /// Evict the expert that was chosen longest ago.
    Lru,
}

/// How a cache behaves. No option changes the bytes it delivers.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) policy: Policy,
    readers: Option<usize>,
    drives: usize,
    depth: Option<usize>,
    pub(crate) lookahead: usize,
    pub(crate) timeout: Duration,
    pub(crate) lock: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            policy: Policy::default(),
            readers: None,
            drives: 1,
            depth: None,
            lookahead: 16,
            timeout: Duration::from_secs(120),
            lock: false,
        }
    }
}

impl Options {
    /// The eviction policy.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Reader threads, up to 256; by default [`waste_io::default_readers`]. With 0 the consumer
    /// reads for itself, and there is no lookahead, read-ahead or timeout.
    pub fn readers(self, readers: usize) -> Self {
        Self { readers: Some(readers), ..self }
    }

    /// The drives behind the source, each of which gets the default number of readers.
    pub fn drives(self, drives: usize) -> Self {
        Self { drives, ..self }
    }

    /// Limits how many of a request's misses may hold slots at once. A miss holds its slot from the
    /// start of its read until its wave is dropped. The limit is never below the number of readers,
    /// and by default there is none.
    pub fn depth(self, depth: usize) -> Self {
        Self { depth: Some(depth), ..self }
    }

    /// The most ranks of a prediction to consider, up to 64; 16 by default, and 0 is off. Of
    /// these, only the ranks that have been right often enough are read.
    pub fn lookahead(self, lookahead: usize) -> Self {
        Self { lookahead, ..self }
    }

    /// How long the consumer or a borrower waits for a silent disk; two minutes by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether to lock the slots in RAM; off by default. A refusal is not fatal: see
    /// [`ExpertCache::lock_error`](crate::ExpertCache::lock_error).
    pub fn lock(self, lock: bool) -> Self {
        Self { lock, ..self }
    }

    /// The stacks that the readers of records of this size reserve.
    pub fn stack_bytes(&self, record_bytes: usize) -> u64 {
        (self.reader_count(record_bytes) as u64).saturating_mul(ReaderPool::STACK_BYTES as u64)
    }

    pub(crate) fn reader_count(&self, record_bytes: usize) -> usize {
        let each = waste_io::default_readers(record_bytes);
        self.readers.unwrap_or(each.saturating_mul(self.drives.max(1)).min(MAX_READERS))
    }

    pub(crate) fn max_pinned_misses(&self, readers: usize) -> usize {
        self.depth.map_or(usize::MAX, |depth| depth.max(readers).max(1))
    }

    pub(crate) fn check(&self, shape: &Shape) -> Result<(), SetupError> {
        let ranges = [
            ("the layer count", shape.layers, 1, 1 << 16),
            ("the expert count", shape.experts, 1, 1 << 16),
            ("layers × experts", shape.layers.saturating_mul(shape.experts), 1, 1 << 24),
            ("the record size", shape.record_bytes, 1, isize::MAX as usize),
            ("the slot count", shape.slots, 1, 1 << 24),
            ("the number of reader threads", self.reader_count(shape.record_bytes), 0, MAX_READERS),
            ("the lookahead", self.lookahead, 0, MAX_LOOKAHEAD),
        ];
        match ranges.into_iter().find(|&(_, value, min, max)| value < min || value > max) {
            Some((name, value, min, max)) => Err(SetupError::OutOfRange { name, value, min, max }),
            None => Ok(()),
        }
    }
}
