//! What a model's caches are doing now, also in the middle of a pass.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use waste_cache::{ExpertMap, Monitor, Stats};

use super::Model;
use crate::network::Runtime;

/// The parts of a runtime that can be read while a pass holds it.
pub(super) struct LiveView {
    cache: Monitor,
    trunk_bytes: Arc<AtomicU64>,
}

impl LiveView {
    pub fn of(runtime: &Runtime) -> Self {
        let trunk_bytes = runtime.trunk_stream.arrived_bytes.clone();
        Self { cache: runtime.cache.monitor(), trunk_bytes }
    }
}

impl Model {
    /// Like [`stats`](Self::stats), but it counts the experts and the streamed trunk of a pass that
    /// is under way. The rows of n-gram tables count once their pass has ended.
    pub fn live_stats(&self) -> Stats {
        let (mut stats, rows) = (self.live.cache.stats(), self.snapshot.lock().row_stats);
        stats.bytes_read += self.live.trunk_bytes.load(Relaxed) + rows.bytes_read;
        (stats.row_hits, stats.row_misses) = (rows.row_hits, rows.row_misses);
        stats
    }

    /// Which experts are cached, and which have been used `since` the [clock](ExpertMap::clock) of an
    /// earlier map. It has a row for each layer, even one without experts, and never waits for a pass.
    pub fn expert_map(&self, since: u64) -> ExpertMap {
        self.live.cache.map(since)
    }
}
