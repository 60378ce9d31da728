//! What the next request is expected to want: guesses and read-ahead.

use std::collections::VecDeque;
use std::mem;

use super::State;
use crate::history::Key;
use crate::options::MAX_LOOKAHEAD;
use crate::slots::{Early, Phase};

/// Read-ahead evicts experts below this multiple of their layer's average heat. It is short of 1
/// so that rounding does not make equals cold.
const COLD: f64 = 0.99;

struct Guess {
    key: Key,
    rank: usize,
    absent: bool,
}

pub(super) struct Forecast {
    layer: usize,
    /// The latest prediction, kept to be scored.
    guesses: Vec<Guess>,
    /// Reads not yet started, each with its rank; read-ahead has none.
    queue: VecDeque<(Key, Option<u8>)>,
    /// Experts of `layer` whose slots are reserved, likeliest first.
    reserved: Vec<Key>,
}

impl Forecast {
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
        self.aim(layer);
        for (rank, &expert) in ranked.iter().enumerate() {
            let key = self.history.key(layer, expert);
            if self.forecast.guesses.iter().any(|guess| guess.key == key) {
                continue;
            }
            let slot = self.history.slot(key);
            let absent = slot.is_none_or(|id| self.slots[id].early.is_some());
            self.forecast.guesses.push(Guess { key, rank, absent });
            match slot {
                Some(id) => self.reserve(id),
                None if self.lookahead.pays(rank) => {
                    self.forecast.queue.push_back((key, Some(rank as u8)));
                }
                None => {}
            }
        }
        if self.forecast.guesses.iter().any(|guess| guess.absent) {
            self.lookahead.sample_load(self.born.elapsed(), self.disk_busy());
        }
    }

    pub fn read_ahead(&mut self, layer: usize) {
        self.aim(layer);
        for expert in 0..self.shape.experts as u32 {
            let key = self.history.key(layer, expert);
            match self.history.slot(key) {
                Some(id) => self.reserve(id),
                None => self.forecast.queue.push_back((key, None)),
            }
        }
    }

    /// Replaces the forecast. Records already read for the same layer stay reserved.
    fn aim(&mut self, layer: usize) {
        if self.forecast.layer != layer {
            self.settle_forecast(None);
            self.forecast.layer = layer;
        }
        self.forecast.guesses.clear();
        self.forecast.queue.clear();
    }

    pub(super) fn reserve(&mut self, id: u32) {
        let key = self.slots[id].key;
        if !mem::replace(&mut self.slots[id].reserved, true) {
            self.forecast.reserved.push(key);
        }
    }

    /// Drops a slot's reservation because its read has failed.
    pub(super) fn unreserve(&mut self, id: u32) {
        if mem::take(&mut self.slots[id].reserved) {
            let key = self.slots[id].key;
            self.forecast.reserved.retain(|&reserved| reserved != key);
        }
    }

    /// Ends the forecast. `request` is the layer just requested and the clock before its look-ups.
    pub(super) fn settle_forecast(&mut self, request: Option<(usize, u64)>) {
        if let Some((_, start)) = request.filter(|&(layer, _)| layer == self.forecast.layer) {
            for guess in &self.forecast.guesses {
                let right = self.history.uses[guess.key as usize].seen > start;
                self.stats.guesses_made += 1;
                self.stats.guesses_made_right += u64::from(right);
                if guess.absent {
                    self.lookahead.learn(guess.rank, right);
                }
            }
        }
        self.forecast.guesses.clear();
        self.forecast.queue.clear();
        while let Some(key) = self.forecast.reserved.pop() {
            let id = self.history.slot(key).expect("a reserved expert has a slot");
            let slot = &mut self.slots[id];
            slot.reserved = false;
            // The request has taken this mark from every slot that it wants.
            slot.spare |= slot.early.take().is_some();
            self.slots.offer(id, &self.history);
        }
    }

    /// Takes the least likely reserved slot, for a miss that can get no other.
    pub(super) fn take_reserved(&mut self) -> Option<u32> {
        let (place, id) =
            self.forecast.reserved.iter().enumerate().rev().find_map(|(place, &key)| {
                let id = self.history.slot(key)?;
                (self.slots[id].phase == Phase::Ready && self.slots[id].pin.is_none())
                    .then_some((place, id))
            })?;
        self.forecast.reserved.remove(place);
        Some(id)
    }

    /// Early reads wait until every miss has started. Guesses also leave a third of the readers
    /// idle, so that the next misses start at once and share the disk with few wrong guesses.
    fn may_speculate(&self) -> bool {
        let lanes = match self.forecast.queue.front() {
            None => return false,
            Some((_, Some(_))) => (2 * self.readers / 3).max(1),
            Some((_, None)) => self.readers,
        };
        self.request.misses.is_empty() && self.flights.len() < lanes.min(self.readers)
    }

    /// Whether the first early read in the queue can get a slot.
    pub fn can_speculate(&mut self) -> bool {
        let Some(&(_, rank)) = self.forecast.queue.front() else { return false };
        self.may_speculate()
            && (self.slots.has_unwanted()
                || self.slots.victim(&self.history).is_some_and(|victim| match rank {
                    Some(rank) => self.history.rate(victim) < self.lookahead.precision(rank.into()),
                    None => self.history.standing(victim) < COLD,
                }))
    }

    /// Finds a slot for the first early read in the queue.
    pub(super) fn claim_for_forecast(&mut self) -> Option<(u32, Key, Early)> {
        if !self.can_speculate() {
            return None;
        }
        let id = self.slots.take_unwanted().or_else(|| self.slots.take_victim(&self.history))?;
        let (key, rank) = self.forecast.queue.pop_front()?;
        Some((id, key, if rank.is_some() { Early::Guess } else { Early::ReadAhead }))
    }

    /// Withdraws the early read of an expert that the open request has started to fetch.
    pub(super) fn withdraw(&mut self, id: u32) {
        let (key, queued) = (self.slots[id].key, self.forecast.queue.len());
        if self.history.name(key).0 == self.forecast.layer {
            self.forecast.queue.retain(|&(other, _)| other != key);
            if self.forecast.queue.len() < queued {
                self.reserve(id);
            }
        }
    }
}
