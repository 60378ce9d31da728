//! Experts that later requests are certain to want, because the tokens alone decide them.
//!
//! Unlike a prediction, an announcement spans several layers and outlives the requests in between.
//! It is never scored, and teaches the lookahead nothing.

use super::State;
use super::prefetch::COLD;
use super::request::Kind;
use super::slots::Phase;
use super::usage::Key;

/// The experts of the latest announcement.
pub(super) struct Announced {
    kind: Kind,
    /// In ascending order, and so by layer.
    keys: Vec<Key>,
    /// How many of the keys belong to layers that have been requested since.
    done: usize,
    /// How many of the keys are done, or have had a slot.
    placed: usize,
}

impl Announced {
    pub fn new(all_experts: usize) -> Self {
        Self { kind: Kind::Decode, keys: Vec::with_capacity(all_experts), done: 0, placed: 0 }
    }
}

impl<E> State<E> {
    pub fn announce(&mut self, experts: impl Iterator<Item = (usize, u32)>, kind: Kind) {
        self.end_announced(usize::MAX);
        let announced = &mut self.announced;
        announced.keys.clear();
        (announced.kind, announced.done, announced.placed) = (kind, 0, 0);
        for (layer, expert) in experts {
            let key = self.usage.key(layer, expert);
            let entry = &mut self.usage.entries[key as usize];
            if !std::mem::replace(&mut entry.announced, true) {
                announced.keys.push(key);
                entry.slot.inspect(|&id| self.slots[id].announced = true);
            }
        }
        announced.keys.sort_unstable();
    }

    /// Lets go of the announced experts of every layer up to `last_layer`.
    pub(super) fn end_announced(&mut self, last_layer: usize) {
        while let Some(&key) = self.announced.keys.get(self.announced.done)
            && self.usage.layer_and_expert(key).0 <= last_layer
        {
            self.announced.done += 1;
            self.usage.entries[key as usize].announced = false;
            if let Some(id) = self.usage.slot(key) {
                let slot = &mut self.slots[id];
                slot.announced = false;
                // A request has cleared `prefetched` in every slot that it wants.
                slot.spare |= !slot.reserved && slot.prefetched.take().is_some();
                self.slots.make_evictable(id, &self.usage);
            }
        }
        self.announced.placed = self.announced.placed.max(self.announced.done);
    }

    /// The first announced expert that has yet to be read, if it can get a reader and a slot.
    ///
    /// Those of one token evict whatever their misses would. Those of a long prompt evict only what
    /// read-ahead would.
    pub(super) fn next_announced(&mut self) -> Option<Key> {
        let key = loop {
            let key = *self.announced.keys.get(self.announced.placed)?;
            let Some(id) = self.usage.slot(key) else { break key };
            self.slots[id].announced = true;
            self.announced.placed += 1;
        };
        let has_reader = self.request.misses.is_empty() && self.in_flight.len() < self.readers;
        let can_start = has_reader
            && (self.slots.has_unwanted()
                || self.slots.victim(&self.usage).is_some_and(|victim| {
                    match self.announced.kind {
                        Kind::Decode => true,
                        Kind::Bulk => self.usage.relative_heat(victim) < COLD,
                    }
                }));
        can_start.then_some(key)
    }

    /// Finds a slot for the first announced expert that has yet to be read.
    pub(super) fn claim_for_announced(&mut self) -> Option<(u32, Key)> {
        let key = self.next_announced()?;
        let id = self.slots.take_unwanted().or_else(|| self.slots.take_victim(&self.usage))?;
        self.announced.placed += 1;
        Some((id, key))
    }

    /// Takes the slot of the announced expert that is needed last, for a miss that can get no other.
    pub(super) fn take_announced(&mut self) -> Option<u32> {
        let keys = self.announced.keys[self.announced.done..].iter().rev();
        keys.filter_map(|&key| self.usage.slot(key)).find(|&id| {
            let slot = &self.slots[id];
            slot.phase == Phase::Ready && slot.pin.is_none() && !slot.reserved
        })
    }
}
