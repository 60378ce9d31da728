//! Every decision of the cache, as plain data behind one lock. Nothing here blocks or reads.
//!
//! A read gets its slot only when a reader is free to start it. A queued read has therefore
//! evicted nothing, and withdrawing it costs nothing.

mod flight;
mod forecast;
mod request;

use waste_io::AlignedBuf;

use self::flight::Flight;
pub(crate) use self::flight::{Job, PATIENCE};
use self::forecast::Forecast;
use self::request::Request;
use crate::history::History;
use crate::lookahead::Lookahead;
use crate::slots::{Phase, Slots};
use crate::sync::Instant;
use crate::{Options, Shape, Stats};

pub(crate) struct State<E> {
    pub history: History,
    pub slots: Slots,
    pub stats: Stats,
    /// Threads that are not stuck in a read.
    pub readers: usize,
    pub closing: bool,
    pub quarantined: usize,
    shape: Shape,
    request: Request<E>,
    forecast: Forecast,
    lookahead: Lookahead,
    flights: Vec<Flight>,
    /// Per layer, the experts that are in a slot or on their way to one.
    present: Vec<u32>,
    /// The most misses of a request that hold slots at once.
    window: usize,
    /// The most experts that a long prompt evicts to make room for its reads.
    ring: usize,
    born: Instant,
    busy_since: Instant,
}

impl<E> State<E> {
    pub fn new(shape: Shape, options: &Options, memory: AlignedBuf) -> Self {
        let readers = options.reader_count(shape.record_bytes);
        Self {
            history: History::new(&shape, options.policy),
            slots: Slots::new(memory.split(shape.record_bytes)),
            stats: Stats::default(),
            readers,
            closing: false,
            quarantined: 0,
            shape,
            request: Request::new(shape.experts),
            forecast: Forecast::new(shape.experts),
            lookahead: Lookahead::new(),
            flights: Vec::with_capacity(readers.max(1)),
            present: vec![0; shape.layers],
            window: options.window(readers),
            // Room for the reads in flight, a wave at work and the next wave.
            ring: (readers + 16).min(shape.slots.div_ceil(2)),
            born: Instant::now(),
            busy_since: Instant::now(),
        }
    }

    pub fn advance(&mut self, tokens: usize) {
        if self.history.advance(tokens) {
            self.slots.rerank(&self.history);
        }
    }

    pub fn is_complete(&self, layer: usize) -> bool {
        self.present[layer] as usize == self.shape.experts
    }

    /// Whether a reader may find something to start.
    pub fn has_queued(&mut self) -> bool {
        !self.request.misses.is_empty() || self.can_speculate()
    }

    pub fn has_idle_time(&self) -> bool {
        self.lookahead.has_idle_time()
    }

    pub fn is_reading(&self) -> bool {
        !self.flights.is_empty()
    }

    /// Forgets which expert a slot holds or is receiving.
    fn vacate(&mut self, id: u32) {
        if matches!(self.slots[id].phase, Phase::Loading | Phase::Ready) {
            let key = self.slots[id].key;
            self.history.uses[key as usize].slot = None;
            self.present[self.history.name(key).0] -= 1;
        }
    }
}
