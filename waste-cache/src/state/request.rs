//! The open request: pinning, delivery and release.

use std::collections::VecDeque;
use std::mem;

use super::State;
use crate::history::Key;
use crate::reads::Delivery;
use crate::slots::{Early, Phase};
use crate::{Demand, Fault, Kind, ReadError};

/// How many times hotter than the victim a long prompt's expert must be to stay. The victim may
/// belong to a later layer, whose heat this batch has halved and not yet renewed.
const ADMISSION: f64 = 2.0;

pub(super) struct Request<E> {
    pub kind: Kind,
    /// Misses not yet started: index and expert.
    pub misses: VecDeque<(u32, Key)>,
    /// Pinned slots that the consumer has yet to take.
    pub ready: VecDeque<u32>,
    pub failures: VecDeque<ReadError<E>>,
    /// Pinned slots that were read for this request.
    pub fresh: usize,
}

impl<E> Request<E> {
    pub fn new(experts: usize) -> Self {
        Self {
            kind: Kind::Decode,
            misses: VecDeque::with_capacity(experts),
            ready: VecDeque::with_capacity(experts),
            failures: VecDeque::new(),
            fresh: 0,
        }
    }
}

impl<E> State<E> {
    pub fn open(&mut self, layer: usize, demands: &[Demand], kind: Kind) {
        let start = self.history.clock;
        self.request.kind = kind;
        for (index, demand) in (0..).zip(demands) {
            let key = self.history.key(layer, demand.expert);
            let repeated = self.history.uses[key as usize].seen > start;
            assert!(!repeated, "expert {} is requested twice", demand.expert);
            self.history.choose(layer, key, demand.tokens);
            let hit = self.enlist(index, key);
            *(if hit { &mut self.stats.hits } else { &mut self.stats.misses }) += 1;
        }
        self.settle_forecast(Some((layer, start)));
    }

    /// Opens a request that counts as no look-up.
    pub fn open_quietly(&mut self, keys: impl Iterator<Item = Key>) {
        self.settle_forecast(None);
        self.request.kind = Kind::Decode;
        for (index, key) in (0..).zip(keys) {
            self.enlist(index, key);
        }
    }

    /// Pins an expert or queues its read, and says whether it is a hit.
    fn enlist(&mut self, index: u32, key: Key) -> bool {
        let Some(id) = self.history.slot(key) else {
            self.request.misses.push_back((index, key));
            return false;
        };
        let slot = &mut self.slots[id];
        let early = slot.early.take();
        (slot.pin, slot.spare) = (Some(index), false);
        slot.fresh = early.is_some() || slot.phase == Phase::Loading;
        self.request.fresh += usize::from(slot.fresh);
        self.stats.prefetched += u64::from(early.is_some());
        self.stats.guesses_right += u64::from(early == Some(Early::Guess));
        match (slot.phase, early) {
            // These go first, since their slots are the ones that further reads recycle.
            (Phase::Ready, Some(_)) => self.request.ready.push_front(id),
            (Phase::Ready, None) => self.request.ready.push_back(id),
            _ => {}
        }
        !slot.fresh
    }

    /// Finds a slot for the first miss in the queue.
    pub(super) fn claim_for_miss(&mut self) -> Option<u32> {
        if self.request.fresh >= self.window {
            return None;
        }
        self.slots.take_unwanted().or_else(|| {
            if self.request.kind == Kind::Bulk && self.request.fresh >= self.ring {
                return None;
            }
            self.slots.take_victim(&self.history).or_else(|| self.take_reserved())
        })
    }

    /// Moves up to `max` ready records into `wave`, unless there is a failure to report.
    pub fn deliver(&mut self, max: usize, wave: &mut Vec<Delivery>) -> Result<(), ReadError<E>> {
        if let Some(failure) = self.request.failures.pop_front() {
            return Err(failure);
        }
        while wave.len() < max
            && let Some(id) = self.request.ready.pop_front()
        {
            let slot = &mut self.slots[id];
            let index = slot.pin.expect("a ready slot is pinned") as usize;
            wave.push(Delivery { index, slot: id, record: mem::take(&mut slot.record) });
        }
        Ok(())
    }

    pub fn release(&mut self, wave: &mut Vec<Delivery>) {
        for delivery in wave.drain(..) {
            self.slots[delivery.slot].record = delivery.record;
            self.unpin(delivery.slot);
        }
    }

    /// Ends the request. Its reads in flight finish unpinned, and the others never start.
    pub fn close(&mut self) {
        self.request.misses.clear();
        self.request.failures.clear();
        while let Some(id) = self.request.ready.pop_front() {
            self.unpin(id);
        }
        for flight in 0..self.flights.len() {
            self.flights[flight].requested = false;
            self.unpin(self.flights[flight].slot);
        }
    }

    fn unpin(&mut self, id: u32) {
        if self.slots[id].pin.is_none() {
            return;
        }
        if mem::take(&mut self.slots[id].fresh) {
            self.request.fresh -= 1;
            if self.request.kind == Kind::Bulk && self.slots.free_count() == 0 {
                self.slots[id].spare = !self.admits(self.slots[id].key);
            }
        }
        self.slots[id].pin = None;
        self.slots.offer(id, &self.history);
    }

    /// Whether an expert that a long prompt has read leaves the ring and stays. The ring makes up
    /// for the slot by evicting the victim, unless read-ahead has given it slots to spare.
    fn admits(&mut self, key: Key) -> bool {
        let surplus = self.slots.spare_count() + self.request.fresh >= self.ring;
        let (victim, history) = (self.slots.victim(&self.history), &self.history);
        surplus && history.standing(key) > ADMISSION
            || victim.is_none_or(|victim| history.rate(key) > ADMISSION * history.rate(victim))
    }

    pub(super) fn fail(&mut self, key: Key, fault: Fault<E>) {
        let (layer, expert) = self.history.name(key);
        self.request.failures.push_back(ReadError { layer, expert, fault });
    }
}
