//! A request in progress, and its waves.

use crate::{Demand, ExpertCache, Kind, ReadError, Source};

/// An open request. Dropping it unpins everything and withdraws the reads that have not started.
#[must_use = "dropping a request cancels it"]
pub struct Reads<'a, S: Source> {
    pub(crate) cache: &'a mut ExpertCache<S>,
}

impl<'a, S: Source> Reads<'a, S> {
    pub(crate) fn new(cache: &'a mut ExpertCache<S>) -> Self {
        Self { cache }
    }

    /// Waits until an expert is ready, and returns all that are, up to `max` (0 counts as 1).
    /// `None` means that the request is complete.
    ///
    /// Each expert is delivered once or named by one error, in no fixed order. After an error the
    /// others can still be taken.
    pub fn next_wave(&mut self, max: usize) -> Result<Option<Wave<'_, S>>, ReadError<S::Error>> {
        self.cache.release();
        if self.cache.remaining == 0 {
            return Ok(None);
        }
        self.cache.collect(max.max(1))?;
        Ok(Some(Wave { cache: self.cache }))
    }

    /// Gives up this request and opens another, as [`ExpertCache::request`] does.
    pub fn replace(&mut self, layer: usize, experts: &[Demand], kind: Kind) {
        // Dropping the new value would close the request that this one now stands for.
        std::mem::forget(self.cache.request(layer, experts, kind));
    }

    /// How many experts are still to come.
    pub fn remaining(&self) -> usize {
        self.cache.remaining
    }

    /// See [`ExpertCache::mark_cached`].
    pub fn mark_cached(&self, layer: usize, cached: &mut [bool]) {
        self.cache.mark_cached(layer, cached);
    }

    /// See [`ExpertCache::wants_prediction`].
    pub fn wants_prediction(&self, layer: usize) -> bool {
        self.cache.wants_prediction(layer)
    }

    /// Whether it is worth making a rough prediction for `layer` now, before a better one can be
    /// made. It is while the disk has idle time, in which wrong guesses cost little.
    pub fn wants_early_prediction(&self, layer: usize) -> bool {
        self.wants_prediction(layer) && self.cache.shared.state.lock().has_idle_time()
    }

    /// See [`ExpertCache::predict`]. The guesses start once all of this request's misses have.
    pub fn predict(&mut self, layer: usize, ranked: &[u32]) {
        self.cache.predict(layer, ranked);
    }
}

impl<S: Source> Drop for Reads<'_, S> {
    fn drop(&mut self) {
        self.cache.close();
    }
}

/// A batch of one or more experts that have arrived. Their records are pinned, and any number of
/// threads may read them. Dropping the wave frees their slots for further reads.
pub struct Wave<'a, S: Source> {
    cache: &'a mut ExpertCache<S>,
}

impl<S: Source> Wave<'_, S> {
    /// The number of records.
    #[expect(clippy::len_without_is_empty, reason = "a wave is never empty")]
    pub fn len(&self) -> usize {
        self.cache.wave.len()
    }

    /// The `n`th record: its index in the request, and its bytes, which start on a multiple of
    /// 4 KiB.
    ///
    /// # Panics
    /// If `n` is not below [`Self::len`].
    pub fn get(&self, n: usize) -> (usize, &[u8]) {
        let delivery = &self.cache.wave[n];
        (delivery.index, &delivery.record)
    }

    /// Every record, as [`Self::get`] gives it.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (usize, &[u8])> + Clone {
        (0..self.len()).map(|n| self.get(n))
    }
}

impl<S: Source> Drop for Wave<'_, S> {
    fn drop(&mut self) {
        self.cache.release();
    }
}
