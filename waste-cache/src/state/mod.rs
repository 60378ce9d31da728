//! Every decision of the cache, as plain data behind one lock. Nothing here blocks or reads.
//!
//! A read gets its slot only when a reader is free to start it. A queued read has therefore
//! evicted nothing, and withdrawing it costs nothing.

mod announced;
mod chances;
mod in_flight;
mod lending;
mod lookahead;
mod prefetch;
mod ranking;
mod request;
mod slots;
mod usage;

use waste_io::AlignedBuf;

use self::announced::Announced;
use self::chances::Chances;
use self::in_flight::InFlight;
pub(crate) use self::in_flight::{Job, TIMEOUT_STEPS};
use self::lending::Lending;
use self::lookahead::Lookahead;
use self::prefetch::Prefetch;
use self::ranking::Ranking;
pub(crate) use self::request::Delivery;
use self::request::Request;
pub use self::request::{Demand, Kind};
pub(crate) use self::slots::Phase;
use self::slots::Slots;
use self::usage::{ExpertUsage, Key, Usage, priority_of};
use crate::sync::Instant;
use crate::{Options, Policy, Shape, Stats};

/// The whole state of a cache. `E` is the error of its source.
pub(crate) struct State<E> {
    pub usage: Usage,
    pub slots: Slots,
    pub stats: Stats,
    /// The number of reader threads that are not stuck in a read.
    pub readers: usize,
    pub closing: bool,
    /// The number of slots whose reads have timed out and not yet returned.
    pub quarantined: usize,
    pub lending: Lending,
    shape: Shape,
    request: Request<E>,
    prefetch: Prefetch,
    announced: Announced,
    lookahead: Lookahead,
    in_flight: Vec<InFlight>,
    /// For each layer, how many of its experts are in a slot or being read into one.
    present: Vec<u32>,
    /// The most misses of a request that hold slots at once.
    max_pinned_misses: usize,
    /// The slots that a long prompt has use for: enough for the reads in flight, the wave that is
    /// being used, and the next wave.
    most_bulk_slots: usize,
    created: Instant,
    busy_since: Instant,
}

impl<E> State<E> {
    pub fn new(shape: Shape, options: &Options, memory: AlignedBuf) -> Self {
        let readers = options.reader_count(shape.record_bytes);
        Self {
            usage: Usage::new(&shape, options.policy),
            slots: Slots::new(
                memory.split(shape.record_bytes),
                Ranking::new(&shape, options.policy),
            ),
            stats: Stats::default(),
            readers,
            closing: false,
            quarantined: 0,
            lending: Lending::default(),
            shape,
            request: Request::new(shape.experts),
            prefetch: Prefetch::new(shape.experts),
            announced: Announced::new(shape.layers * shape.experts),
            lookahead: Lookahead::new(),
            in_flight: Vec::with_capacity(readers.max(1)),
            present: vec![0; shape.layers],
            max_pinned_misses: options.max_pinned_misses(readers),
            most_bulk_slots: readers + 16,
            created: Instant::now(),
            busy_since: Instant::now(),
        }
    }

    pub fn advance(&mut self, tokens: usize) {
        // A layer that the last batch did not reach has not aged for it yet.
        (0..self.shape.layers).for_each(|layer| self.age(layer));
        self.usage.chances.advance(tokens);
    }

    /// Brings the order of eviction up to date for a request of this layer.
    fn visit(&mut self, layer: usize) {
        assert!(layer < self.shape.layers, "the cache has no layer {layer}");
        self.slots.ranking.visit(layer);
        self.age(layer);
        if self.usage.renew_epoch() {
            for layer in 0..self.shape.layers {
                let keys = (0..self.shape.experts as u32).map(|id| self.usage.key(layer, id));
                self.slots.ranking.rerank(layer, keys.map(|key| self.usage.priority(key)));
            }
        }
    }

    fn age(&mut self, layer: usize) {
        if self.usage.chances.age(layer) && self.usage.policy == Policy::Frequency {
            self.slots.ranking.rerank(layer, self.usage.chances.of_layer(layer).map(priority_of));
        }
    }

    pub fn is_complete(&self, layer: usize) -> bool {
        self.present[layer] as usize == self.shape.experts
    }

    /// Whether a reader may find something to start.
    pub fn has_queued(&mut self) -> bool {
        !self.request.misses.is_empty() || self.next_announced().is_some() || self.can_prefetch()
    }

    pub fn has_idle_time(&self) -> bool {
        self.lookahead.has_idle_time()
    }

    pub fn is_reading(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// The most slots that a long prompt takes from cached experts, and reuses for its own reads.
    fn bulk_slots(&self) -> usize {
        self.most_bulk_slots.min(self.own_slots().div_ceil(2))
    }

    /// Forgets which expert a slot holds or is receiving.
    fn vacate(&mut self, id: u32) {
        if matches!(self.slots[id].phase, Phase::Loading | Phase::Ready) {
            let key = self.slots[id].key;
            self.usage.entries[key as usize].slot = None;
            self.present[self.usage.layer_and_expert(key).0] -= 1;
        }
    }
}

impl Shape {
    /// An upper bound on what a cache holds besides its slots and its readers' stacks (see
    /// [`Options::stack_bytes`]).
    pub fn bookkeeping_bytes(&self) -> u64 {
        const FIXED: usize = 32 << 10;
        // Each expert of a layer may have an entry in the request's lists of misses and of
        // arrivals, in the wave, and among the guesses.
        const PER_REQUESTED: usize = 32 + size_of::<(usize, u32, AlignedBuf)>();
        const PER_EXPERT: usize =
            size_of::<ExpertUsage>() + size_of::<Key>() + Chances::BYTES_PER_EXPERT;
        let per_layer = self
            .experts
            .saturating_mul(PER_EXPERT)
            .saturating_add(size_of::<u32>() + Chances::BYTES_PER_LAYER)
            .saturating_add(Ranking::bytes_per_layer(self.experts));
        [(self.layers, per_layer), (self.slots, Slots::BYTES_EACH), (self.experts, PER_REQUESTED)]
            .into_iter()
            .map(|(count, each)| (count as u64).saturating_mul(each as u64))
            .fold(FIXED as u64, u64::saturating_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lru_keeps_its_order_when_the_clock_outgrows_a_priority() {
        // In tests, the state asks the model checker for its thread and its time.
        shuttle::check_random(run_lru_past_the_range_of_a_priority, 1);
    }

    fn run_lru_past_the_range_of_a_priority() {
        let shape = Shape { layers: 2, experts: 40, record_bytes: 4096, slots: 3 };
        let options = Options::default().policy(Policy::Lru);
        let mut state = State::<()>::new(shape, &options, AlignedBuf::zeroed(3 * 4096).unwrap());
        let mut keys = std::collections::VecDeque::new();
        for turn in 0..60 {
            state.usage.clock += 1 << 27;
            let (layer, expert) = (turn % 2, 39 - turn as u32 / 2);
            state.open(layer, &[Demand { expert, tokens: 1 }], Kind::Decode);
            let job = state.start().unwrap();
            state.finish(job, Ok(()));
            state.close();
            keys.push_back(state.usage.key(layer, expert));
            if keys.len() == 3 {
                assert_eq!(state.slots.victim(&state.usage), keys.pop_front(), "turn {turn}");
            }
        }
    }
}
