//! Prefetching what the next request is expected to want: guesses, and whole layers that are read
//! ahead.

use std::collections::VecDeque;
use std::mem;

use super::State;
use super::slots::{Phase, PrefetchKind};
use super::usage::Key;
use crate::options::MAX_LOOKAHEAD;

/// Read-ahead evicts experts below this multiple of their layer's average heat. It is short of 1
/// so that rounding does not make equals cold.
pub(super) const COLD: f64 = 0.99;

/// One expert of a prediction.
struct Guess {
    key: Key,
    rank: usize,
    /// Whether it needs a read, or is in the cache only because it was prefetched.
    absent: bool,
}

/// The request against which a prediction is scored.
pub(super) struct Opened {
    pub layer: usize,
    /// The usage clock before the request's look-ups.
    pub clock: u64,
}

/// The prefetch for the next request.
pub(super) struct Prefetch {
    layer: usize,
    /// The latest prediction, kept to be scored.
    guesses: Vec<Guess>,
    /// The reads that have not started. A guess has its rank, and a read-ahead has none.
    queue: VecDeque<(Key, Option<u8>)>,
    /// Experts of `layer` whose slots are reserved, likeliest first.
    reserved: Vec<Key>,
}

impl Prefetch {
    pub fn new(experts: usize) -> Self {
        Self {
            layer: 0,
            guesses: Vec::with_capacity(MAX_LOOKAHEAD),
            queue: VecDeque::with_capacity(experts),
            reserved: Vec::with_capacity(experts),
        }
    }
}

impl<E> State<E> {
    pub fn predict(&mut self, layer: usize, ranked: &[u32]) {
        self.restart_prefetch(layer);
        for (rank, &expert) in ranked.iter().enumerate() {
            let key = self.usage.key(layer, expert);
            if self.prefetch.guesses.iter().any(|guess| guess.key == key) {
                continue;
            }
            let slot = self.usage.slot(key);
            let absent = slot.is_none_or(|id| self.slots[id].prefetched.is_some());
            self.prefetch.guesses.push(Guess { key, rank, absent });
            match slot {
                Some(id) => self.reserve(id),
                None if self.lookahead.is_worth_reading(rank) => {
                    self.prefetch.queue.push_back((key, Some(rank as u8)));
                }
                None => {}
            }
        }
        if self.prefetch.guesses.iter().any(|guess| guess.absent) {
            self.lookahead.sample_load(self.created.elapsed(), self.disk_busy());
        }
    }

    pub fn read_ahead(&mut self, layer: usize) {
        self.restart_prefetch(layer);
        for expert in 0..self.shape.experts as u32 {
            let key = self.usage.key(layer, expert);
            match self.usage.slot(key) {
                Some(id) => self.reserve(id),
                None => self.prefetch.queue.push_back((key, None)),
            }
        }
    }

    /// Starts a new prefetch in place of the current one. Records that were already read for the
    /// same layer stay reserved.
    fn restart_prefetch(&mut self, layer: usize) {
        if self.prefetch.layer != layer {
            self.end_prefetch(None);
            self.prefetch.layer = layer;
        }
        self.prefetch.guesses.clear();
        self.prefetch.queue.clear();
    }

    pub(super) fn reserve(&mut self, id: u32) {
        let key = self.slots[id].key;
        if !mem::replace(&mut self.slots[id].reserved, true) {
            self.prefetch.reserved.push(key);
        }
    }

    /// Drops a slot's reservation because its read has failed.
    pub(super) fn unreserve(&mut self, id: u32) {
        if mem::take(&mut self.slots[id].reserved) {
            let key = self.slots[id].key;
            self.prefetch.reserved.retain(|&reserved| reserved != key);
        }
    }

    /// Ends the prefetch and frees its reservations. If `request` is for the same layer, the
    /// guesses are scored against it.
    pub(super) fn end_prefetch(&mut self, request: Option<Opened>) {
        if let Some(request) = request.filter(|request| request.layer == self.prefetch.layer) {
            for guess in &self.prefetch.guesses {
                let right = self.usage.entries[guess.key as usize].seen > request.clock;
                self.stats.guesses_made += 1;
                self.stats.guesses_made_right += u64::from(right);
                if guess.absent {
                    self.lookahead.learn(guess.rank, right);
                }
            }
        }
        self.prefetch.guesses.clear();
        self.prefetch.queue.clear();
        while let Some(key) = self.prefetch.reserved.pop() {
            let id = self.usage.slot(key).expect("a reserved expert has a slot");
            let slot = &mut self.slots[id];
            slot.reserved = false;
            // The request has cleared `prefetched` in every slot that it wants, so any slot that
            // still has it was a wrong guess.
            slot.spare |= slot.prefetched.take().is_some();
            self.slots.make_evictable(id, &self.usage);
        }
    }

    /// Takes the least likely reserved slot, for a miss that can get no other.
    pub(super) fn take_reserved(&mut self) -> Option<u32> {
        let (place, id) =
            self.prefetch.reserved.iter().enumerate().rev().find_map(|(place, &key)| {
                let id = self.usage.slot(key)?;
                (self.slots[id].phase == Phase::Ready && self.slots[id].pin.is_none())
                    .then_some((place, id))
            })?;
        self.prefetch.reserved.remove(place);
        Some(id)
    }

    /// Prefetches wait until every miss has started. Guesses also leave a third of the readers
    /// idle, so that the next misses start at once and share the disk with few wrong guesses.
    fn has_reader_for_prefetch(&self) -> bool {
        let max_reads = match self.prefetch.queue.front() {
            None => return false,
            Some((_, Some(_))) => (2 * self.readers / 3).max(1),
            Some((_, None)) => self.readers,
        };
        self.request.misses.is_empty() && self.in_flight.len() < max_reads.min(self.readers)
    }

    /// Whether the first prefetch in the queue can get a reader and a slot.
    pub fn can_prefetch(&mut self) -> bool {
        let Some(&(_, rank)) = self.prefetch.queue.front() else { return false };
        self.has_reader_for_prefetch()
            && (self.slots.has_unwanted()
                || self.slots.victim(&self.usage).is_some_and(|victim| match rank {
                    Some(rank) => self.usage.rate(victim) < self.lookahead.precision(rank.into()),
                    None => self.usage.relative_heat(victim) < COLD,
                }))
    }

    /// Finds a slot for the first prefetch in the queue.
    pub(super) fn claim_for_prefetch(&mut self) -> Option<(u32, Key, PrefetchKind)> {
        if !self.can_prefetch() {
            return None;
        }
        let id = self.slots.take_unwanted().or_else(|| self.slots.take_victim(&self.usage))?;
        let (key, rank) = self.prefetch.queue.pop_front()?;
        Some((id, key, if rank.is_some() { PrefetchKind::Guess } else { PrefetchKind::ReadAhead }))
    }

    /// Withdraws the queued prefetch of an expert whose read has started for another reason.
    pub(super) fn withdraw(&mut self, id: u32) {
        let (key, queued) = (self.slots[id].key, self.prefetch.queue.len());
        if self.usage.layer_and_expert(key).0 == self.prefetch.layer {
            self.prefetch.queue.retain(|&(other, _)| other != key);
            if self.prefetch.queue.len() < queued {
                self.reserve(id);
            }
        }
    }
}
