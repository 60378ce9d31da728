//! Looking at a cache from any thread, while its consumer goes on.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Weak};

use super::reader::Shared;
use crate::state::Phase;
use crate::{ExpertCache, Shape, Source, Stats};

/// What a cache knows of one expert.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertStatus {
    /// Whether it is in a slot. One that is still being read is not.
    pub is_cached: bool,
    /// Whether it has been requested since the clock that the map was asked for.
    pub is_used: bool,
}

/// The status of every expert of a cache.
#[derive(Clone, Debug)]
pub struct ExpertMap {
    clock: u64,
    experts: usize,
    statuses: Vec<ExpertStatus>,
}

impl ExpertMap {
    /// The number of look-ups before the map was begun. A later map since this clock misses no use.
    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// The experts of one layer, in order.
    ///
    /// # Panics
    /// If there is no such layer.
    pub fn layer(&self, layer: usize) -> &[ExpertStatus] {
        &self.statuses[layer * self.experts..][..self.experts]
    }
}

/// A cache of any source, as a monitor sees it.
trait Inspect: Send + Sync {
    fn stats(&self) -> Stats;
    fn fill(&self, map: &mut ExpertMap, since: u64);
}

impl<S: Source> Inspect for Shared<S> {
    fn stats(&self) -> Stats {
        let state = self.state.lock();
        Stats { disk_busy: state.disk_busy(), ..state.stats }
    }

    fn fill(&self, map: &mut ExpertMap, since: u64) {
        map.clock = self.state.lock().usage.clock;
        for (layer, row) in map.statuses.chunks_mut(map.experts).enumerate() {
            // The lock is free between layers, so that the consumer waits for one row at most.
            let state = self.state.lock();
            let entries = &state.usage.entries[layer * row.len()..];
            for (status, entry) in row.iter_mut().zip(entries) {
                status.is_cached =
                    entry.slot.is_some_and(|id| state.slots[id].phase == Phase::Ready);
                status.is_used = entry.seen > since;
            }
        }
    }
}

/// Shows what a cache is doing now. It reads only what the cache keeps for eviction anyway, and so
/// costs nothing while it is not asked. It may outlive the cache, and does not keep it alive.
#[derive(Clone)]
pub struct Monitor {
    cache: Weak<dyn Inspect>,
    shape: Shape,
}

// A monitor changes nothing, and no code of the caller's runs under the cache's lock.
impl UnwindSafe for Monitor {}
impl RefUnwindSafe for Monitor {}

impl<S: Source> ExpertCache<S> {
    /// A monitor of this cache, for other threads.
    pub fn monitor(&self) -> Monitor {
        Monitor { cache: Arc::downgrade(&self.shared) as Weak<Shared<S>>, shape: self.shape }
    }
}

impl Monitor {
    /// The cache's totals so far, or zeros if it is gone.
    pub fn stats(&self) -> Stats {
        self.cache.upgrade().map(|cache| cache.stats()).unwrap_or_default()
    }

    /// Which experts are cached, and which have been requested `since` the [clock](ExpertMap::clock)
    /// of an earlier map. None is either if the cache is gone.
    pub fn map(&self, since: u64) -> ExpertMap {
        let Shape { layers, experts, .. } = self.shape;
        let statuses = vec![ExpertStatus::default(); layers * experts];
        let mut map = ExpertMap { clock: 0, experts, statuses };
        if let Some(cache) = self.cache.upgrade() {
            cache.fill(&mut map, since);
        }
        map
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").field("shape", &self.shape).finish_non_exhaustive()
    }
}
