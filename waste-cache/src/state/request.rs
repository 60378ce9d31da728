//! The open request: pinning, delivery and release.

use std::collections::VecDeque;
use std::mem;

use waste_io::AlignedBuf;

use super::State;
use super::prefetch::Opened;
use super::slots::{Phase, PrefetchKind};
use super::usage::Key;
use crate::sync::{ThreadId, current_thread};
use crate::{Fault, ReadError};

/// How many times hotter than the victim a long prompt's expert must be to stay. The prompt's
/// choices say less about the reply than the reply's own did.
const ADMISSION_RATIO: f64 = 2.0;

/// One expert of a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// Its number in the layer.
    pub expert: u32,
    /// How many tokens of the batch chose it.
    pub tokens: u32,
}

/// What a request is for, which decides what its misses may evict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// One token or a few. Every miss evicts the expert that the policy chooses, and stays in the
    /// cache.
    Decode,
    /// A long prompt. Once the cache is full, its misses reuse a small set of slots, and stay only
    /// if they are clearly hotter than what they would replace.
    Bulk,
}

/// One record of a wave, with its index in the request.
pub(crate) struct Delivery {
    pub index: usize,
    pub slot: u32,
    pub record: AlignedBuf,
}

/// The progress of the open request.
pub(super) struct Request<E> {
    pub kind: Kind,
    /// The misses whose reads have not started, each with its index in the request.
    pub misses: VecDeque<(u32, Key)>,
    /// Pinned slots that the consumer has yet to take.
    pub ready: VecDeque<u32>,
    pub failures: VecDeque<ReadError<E>>,
    /// How many pinned slots were read for this request.
    pub fresh: usize,
    /// The thread that opened it.
    pub thread: Option<ThreadId>,
}

impl<E> Request<E> {
    pub fn new(experts: usize) -> Self {
        Self {
            kind: Kind::Decode,
            misses: VecDeque::with_capacity(experts),
            ready: VecDeque::with_capacity(experts),
            failures: VecDeque::new(),
            fresh: 0,
            thread: None,
        }
    }
}

impl<E> State<E> {
    pub fn open(&mut self, layer: usize, demands: &[Demand], kind: Kind) {
        self.visit(layer);
        let start = self.usage.clock;
        (self.request.kind, self.request.thread) = (kind, Some(current_thread()));
        for (index, demand) in (0..).zip(demands) {
            let key = self.usage.key(layer, demand.expert);
            let repeated = self.usage.entries[key as usize].seen > start;
            assert!(!repeated, "expert {} is requested twice", demand.expert);
            self.usage.choose(layer, key, demand.tokens);
            let hit = self.pin_or_queue(index, key);
            *(if hit { &mut self.stats.hits } else { &mut self.stats.misses }) += 1;
        }
        self.end_prefetch(Some(Opened { layer, clock: start }));
        self.end_announced(layer);
    }

    /// Opens a request that changes neither the usage counts nor the hits and misses.
    pub fn open_uncounted(&mut self, keys: impl Iterator<Item = Key>) {
        self.end_prefetch(None);
        self.end_announced(usize::MAX);
        (self.request.kind, self.request.thread) = (Kind::Decode, Some(current_thread()));
        for (index, key) in (0..).zip(keys) {
            self.pin_or_queue(index, key);
        }
    }

    /// Pins an expert or queues its read, and says whether it is a hit.
    fn pin_or_queue(&mut self, index: u32, key: Key) -> bool {
        let Some(id) = self.usage.slot(key) else {
            self.request.misses.push_back((index, key));
            return false;
        };
        let slot = &mut self.slots[id];
        let prefetched = slot.prefetched.take();
        (slot.pin, slot.spare) = (Some(index), false);
        slot.fresh = prefetched.is_some() || slot.phase == Phase::Loading;
        self.request.fresh += usize::from(slot.fresh);
        self.stats.prefetched += u64::from(prefetched.is_some());
        self.stats.guesses_right += u64::from(prefetched == Some(PrefetchKind::Guess));
        match (slot.phase, prefetched) {
            // These go first, since their slots are the ones that further reads recycle.
            (Phase::Ready, Some(_)) => self.request.ready.push_front(id),
            (Phase::Ready, None) => self.request.ready.push_back(id),
            _ => {}
        }
        !slot.fresh
    }

    /// Finds a slot for the first miss in the queue.
    pub(super) fn claim_for_miss(&mut self) -> Option<u32> {
        if self.request.fresh >= self.max_pinned_misses {
            return None;
        }
        self.slots.take_unwanted().or_else(|| {
            if self.request.kind == Kind::Bulk && self.request.fresh >= self.bulk_slots() {
                return None;
            }
            let victim = self.slots.take_victim(&self.usage);
            victim.or_else(|| self.take_reserved()).or_else(|| self.take_announced())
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
        self.lend_due();
    }

    /// Ends the request. Its reads in flight finish unpinned, and the others never start.
    pub fn close(&mut self) {
        self.request.misses.clear();
        self.request.failures.clear();
        while let Some(id) = self.request.ready.pop_front() {
            self.unpin(id);
        }
        for read in 0..self.in_flight.len() {
            self.in_flight[read].requested = false;
            self.unpin(self.in_flight[read].slot);
        }
        self.lend_due();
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
        self.slots.make_evictable(id, &self.usage);
    }

    /// Whether an expert that a long prompt has read stays in the cache. If it does, the prompt
    /// makes up for the slot by evicting the policy's victim, unless read-ahead has left it slots
    /// to spare.
    fn admits(&mut self, key: Key) -> bool {
        let surplus = self.slots.spare_count() + self.request.fresh >= self.bulk_slots();
        let (victim, usage) = (self.slots.victim(&self.usage), &self.usage);
        surplus && usage.relative_heat(key) > ADMISSION_RATIO
            || victim.is_none_or(|victim| usage.rate(key) > ADMISSION_RATIO * usage.rate(victim))
    }

    pub(super) fn fail(&mut self, key: Key, fault: Fault<E>) {
        let (layer, expert) = self.usage.layer_and_expert(key);
        self.request.failures.push_back(ReadError { layer, expert, fault });
    }
}
