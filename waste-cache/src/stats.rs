//! Counts of hits, misses, reads and guesses.

use std::time::Duration;

/// Totals since a cache was built.
///
/// Each distinct expert of a request is one hit or one miss. An expert that was fetched early for
/// that request still cost a read, so it is a miss, and is counted in `prefetched` as well. Hit
/// rates with and without lookahead are thus comparable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Experts that were already in the cache.
    pub hits: u64,
    /// Experts that needed a read.
    pub misses: u64,
    /// Misses whose read had started before the request, as a guess, by read-ahead or by an
    /// announcement.
    pub prefetched: u64,
    /// Bytes of all reads that succeeded: misses, wrong guesses and warming.
    pub bytes_read: u64,
    /// How long the consumer waited for reads.
    pub waited: Duration,
    /// How long at least one read was running.
    pub disk_busy: Duration,
    /// Guesses made: the experts that the last prediction before each request named, within the
    /// lookahead limit.
    pub guesses_made: u64,
    /// How many of the guesses made were then chosen by the router.
    pub guesses_made_right: u64,
    /// How many of the guesses made were read from disk.
    pub guesses_issued: u64,
    /// How many of the guesses that were read were then chosen by the router.
    pub guesses_right: u64,
    /// Rows of tables that were already in their cache. Each distinct row of a request counts once.
    pub row_hits: u64,
    /// Rows of tables that needed a read.
    pub row_misses: u64,
}

impl Stats {
    /// The share of hits; `None` before any request.
    pub fn hit_rate(&self) -> Option<f64> {
        share(self.hits, self.hits + self.misses)
    }

    /// The share of guesses that the router then chose, whether or not they needed a read; `None`
    /// before any.
    pub fn lookahead_accuracy(&self) -> Option<f64> {
        share(self.guesses_made_right, self.guesses_made)
    }

    /// The share of hits among rows; `None` before any request for rows.
    pub fn row_hit_rate(&self) -> Option<f64> {
        share(self.row_hits, self.row_hits + self.row_misses)
    }

    /// The share of guessed reads that were used; `None` before any.
    pub fn lookahead_precision(&self) -> Option<f64> {
        share(self.guesses_right, self.guesses_issued)
    }

    /// What has been added since an earlier snapshot.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            hits: self.hits.saturating_sub(earlier.hits),
            misses: self.misses.saturating_sub(earlier.misses),
            prefetched: self.prefetched.saturating_sub(earlier.prefetched),
            bytes_read: self.bytes_read.saturating_sub(earlier.bytes_read),
            waited: self.waited.saturating_sub(earlier.waited),
            disk_busy: self.disk_busy.saturating_sub(earlier.disk_busy),
            guesses_made: self.guesses_made.saturating_sub(earlier.guesses_made),
            guesses_made_right: self.guesses_made_right.saturating_sub(earlier.guesses_made_right),
            guesses_issued: self.guesses_issued.saturating_sub(earlier.guesses_issued),
            guesses_right: self.guesses_right.saturating_sub(earlier.guesses_right),
            row_hits: self.row_hits.saturating_sub(earlier.row_hits),
            row_misses: self.row_misses.saturating_sub(earlier.row_misses),
        }
    }
}

fn share(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}
