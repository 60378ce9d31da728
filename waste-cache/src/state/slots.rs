//! The slots that hold records, and the order in which they are evicted.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use waste_io::AlignedBuf;

use super::ranking::Ranking;
use super::usage::{Key, Usage};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Free,
    Loading,
    Ready,
    /// Its read has timed out but may still write to it.
    Quarantined,
    /// Its pages have gone back to the system, for a loan.
    Lent,
}

/// Why a record was read before anyone requested it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PrefetchKind {
    Guess,
    ReadAhead,
}

/// The room for one expert, and what the cache knows of its content.
#[derive(Default)]
pub(crate) struct Slot {
    /// The slot's memory. It is lent to the reader that fills it and to the wave that delivers it,
    /// and is empty meanwhile.
    pub record: AlignedBuf,
    pub key: Key,
    pub phase: Phase,
    /// If the open request pins this slot, the expert's index in that request.
    pub pin: Option<u32>,
    /// Whether it is kept for the next request, which is expected to want it.
    pub reserved: bool,
    /// Whether it is kept for a later request, which is certain to want it.
    pub announced: bool,
    /// Whether it was read or prefetched for the open request, and so counts as a miss.
    pub fresh: bool,
    /// Why it was prefetched, until a request takes it or the prefetch ends.
    pub prefetched: Option<PrefetchKind>,
    /// Whether it holds a wrong guess, or a record that a long prompt used once. Spare slots are
    /// evicted first.
    pub spare: bool,
    in_spares: bool,
}

impl Slot {
    fn is_idle(&self) -> bool {
        self.phase == Phase::Ready && self.pin.is_none() && !self.reserved && !self.announced
    }
}

/// All slots, with two eviction queues: `spares` in order of arrival, and `ranking` by priority.
///
/// A hit touches neither queue, so their entries may be out of date. An entry is corrected when it
/// comes to the front. Since a choice only raises a priority, the true minimum is never hidden.
pub(crate) struct Slots {
    slots: Vec<Slot>,
    free: Vec<u32>,
    spares: VecDeque<u32>,
    pub(super) ranking: Ranking,
}

impl Slots {
    pub const BYTES_EACH: usize = size_of::<Slot>() + 2 * size_of::<u32>();

    pub(super) fn new(
        records: impl ExactSizeIterator<Item = AlignedBuf>,
        ranking: Ranking,
    ) -> Self {
        let count = records.len();
        Self {
            slots: records.map(|record| Slot { record, ..Slot::default() }).collect(),
            // Used from the lowest address up, so that huge pages are committed one by one.
            free: (0..count as u32).rev().collect(),
            spares: VecDeque::with_capacity(count),
            ranking,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Slot> {
        self.slots.iter_mut()
    }

    pub fn free_count(&self) -> usize {
        self.free.len()
    }

    /// The number of spare slots. It may include a few that have been hit since they became spare.
    pub fn spare_count(&self) -> usize {
        self.spares.len()
    }

    /// Puts an emptied slot back on the free list.
    pub fn free(&mut self, id: u32) {
        self.reset(id, 0, Phase::Free);
        self.free.push(id);
    }

    /// Has the free slots used from the lowest address up, and forgets those that have been lent.
    pub fn sort_free(&mut self) {
        self.free.retain(|&id| self.slots[id as usize].phase == Phase::Free);
        self.free.sort_unstable_by_key(|&id| Reverse(id));
    }

    /// Copies an unpinned slot to the next free one, and returns that.
    pub fn move_to_free(&mut self, id: u32) -> u32 {
        let free = self.free.pop().expect("a slot is free");
        let pair = self.slots.get_disjoint_mut([id as usize, free as usize]);
        let [from, to] = pair.expect("a slot in use is not free");
        to.record.copy_from_slice(&from.record);
        (to.key, to.phase, to.prefetched) = (from.key, from.phase, from.prefetched);
        (to.reserved, to.announced, to.spare) = (from.reserved, from.announced, from.spare);
        free
    }

    pub fn reset(&mut self, id: u32, key: Key, phase: Phase) {
        let slot = &mut self[id];
        (slot.key, slot.phase, slot.pin, slot.prefetched) = (key, phase, None, None);
        (slot.reserved, slot.announced, slot.fresh, slot.spare) = (false, false, false, false);
    }

    /// Makes a slot evictable, unless something still holds it.
    pub fn make_evictable(&mut self, id: u32, usage: &Usage) {
        let slot = &mut self.slots[id as usize];
        if !slot.is_idle() {
            return;
        }
        if slot.spare && !slot.in_spares {
            slot.in_spares = true;
            self.spares.push_back(id);
        } else if !slot.spare {
            self.ranking.set(slot.key, usage.priority(slot.key));
        }
    }

    fn drop_stale_spares(&mut self) {
        while let Some(&id) = self.spares.front()
            && !(self[id].spare && self[id].is_idle())
        {
            self[id].in_spares = false;
            self.spares.pop_front();
        }
    }

    /// Whether a slot is free or spare.
    pub fn has_unwanted(&mut self) -> bool {
        self.drop_stale_spares();
        !self.free.is_empty() || !self.spares.is_empty()
    }

    /// Takes a free slot, or else a spare one.
    pub fn take_unwanted(&mut self) -> Option<u32> {
        self.drop_stale_spares();
        self.free.pop().or_else(|| self.take_spare())
    }

    pub fn take_spare(&mut self) -> Option<u32> {
        self.drop_stale_spares();
        self.spares.pop_front().inspect(|&id| self[id].in_spares = false)
    }

    /// The expert that the policy would evict next, not counting spare slots.
    pub fn victim(&mut self, usage: &Usage) -> Option<Key> {
        loop {
            let (key, listed) = self.ranking.first()?;
            if !usage.slot(key).is_some_and(|id| self[id].is_idle() && !self[id].spare) {
                self.ranking.remove(key);
            } else if usage.priority(key) != listed {
                self.ranking.set(key, usage.priority(key));
            } else {
                return Some(key);
            }
        }
    }

    pub fn take_victim(&mut self, usage: &Usage) -> Option<u32> {
        let key = self.victim(usage)?;
        self.ranking.remove(key);
        usage.slot(key)
    }
}

impl Index<u32> for Slots {
    type Output = Slot;

    fn index(&self, id: u32) -> &Slot {
        &self.slots[id as usize]
    }
}

impl IndexMut<u32> for Slots {
    fn index_mut(&mut self, id: u32) -> &mut Slot {
        &mut self.slots[id as usize]
    }
}
