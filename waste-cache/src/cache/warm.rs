//! Saving a cache's hottest experts as a hotlist, and preloading them from one.

use std::cmp::Reverse;
use std::ops::ControlFlow;

use crate::state::Phase;
use crate::{ExpertCache, Fault, HotEntry, Hotlist, Reads, Source};

/// The hottest listed expert starts as if this many tokens had just chosen it, so that the live
/// conversation outweighs the list within a few dozen tokens.
const TOP_TOKENS: usize = 4;

impl<S: Source> ExpertCache<S> {
    /// Lists the experts that are in the cache and that some token has chosen, hottest first. For
    /// each slot that is lent, it adds the hottest of the others.
    pub fn hotlist(&self) -> Hotlist {
        let state = self.shared.state.lock();
        let held = state.slots.iter().filter(|slot| slot.phase == Phase::Ready);
        let absent = (0..).zip(&state.usage.entries).filter(|(_, used)| used.slot.is_none());
        let mut absent: Vec<_> = absent.map(|(key, _)| key).collect();
        absent.sort_unstable_by_key(|&key| Reverse(state.usage.priority(key)));
        absent.truncate(self.shape.slots - state.own_slots());
        let entries = held.map(|slot| slot.key).chain(absent).filter_map(|key| {
            let (layer, expert) = state.usage.layer_and_expert(key);
            let used = &state.usage.entries[key as usize];
            let last_seen = used.seen.try_into().unwrap_or(u32::MAX);
            let entry = HotEntry {
                layer: layer as u16,
                expert: expert as u16,
                hits: used.count,
                last_seen,
            };
            (used.count > 0).then_some(entry)
        });
        Hotlist::new(state.usage.clock, entries.collect())
    }

    /// Reads the hottest listed experts into the free slots, and returns how many arrived.
    ///
    /// Entries that name no expert or fail to read are skipped, and a stalled read ends the work.
    /// After each wave, `progress` gets the number of experts that are done and their total, and
    /// may stop the work. These reads count as neither hits nor misses.
    pub fn warm(
        &mut self,
        hotlist: &Hotlist,
        mut progress: impl FnMut(usize, usize) -> ControlFlow<()>,
    ) -> usize {
        self.close();
        let mut state = self.shared.state.lock();
        let mut wanted: Vec<_> = (hotlist.entries().iter())
            .map(|entry| (usize::from(entry.layer), u32::from(entry.expert), entry.hits))
            .filter(|&(layer, id, _)| {
                layer < self.shape.layers && (id as usize) < self.shape.experts
            })
            .map(|(layer, expert, hits)| (state.usage.key(layer, expert), hits))
            .filter(|&(key, _)| state.usage.slot(key).is_none())
            .take(state.slots.free_count())
            .collect();
        let top = wanted.first().map_or(1, |&(_, hits)| hits.max(1));
        // Coldest first, so that the hottest is also the most recent.
        wanted.sort_by_key(|&(key, hits)| (hits, Reverse(key)));
        for &(key, hits) in &wanted {
            state.usage.credit(key, hits as f32 / top as f32, TOP_TOKENS, hits);
        }
        drop(state);

        let (mut done, mut arrived) = (0, 0);
        // A request's lists have room for one layer's worth of experts.
        for batch in wanted.rchunks(self.shape.experts) {
            self.remaining = batch.len();
            let mut state = self.shared.state.lock();
            state.open_uncounted(batch.iter().rev().map(|&(key, _)| key));
            self.shared.unlock_and_wake(state);
            let mut reads = Reads::new(self);
            while let Some(wave) = reads.next_wave(usize::MAX).transpose() {
                match wave {
                    Ok(wave) => (done, arrived) = (done + wave.len(), arrived + wave.len()),
                    Err(error) if matches!(error.fault, Fault::Stalled(_)) => return arrived,
                    Err(_) => done += 1,
                }
                if progress(done, wanted.len()).is_break() {
                    return arrived;
                }
            }
        }
        arrived
    }
}
