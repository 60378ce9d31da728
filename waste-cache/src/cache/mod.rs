//! The cache as its consumer sees it, and the reader threads behind it.

mod loan;
mod monitor;
mod reader;
mod reads;
mod warm;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use waste_io::{ALIGN, AlignedBuf};

pub use self::loan::{Lender, Loan};
pub use self::monitor::{ExpertMap, ExpertStatus, Monitor};
pub use self::reader::Source;
use self::reader::{Locked, Shared};
pub use self::reads::{Reads, Wave};
use crate::state::{Delivery, State, TIMEOUT_STEPS};
use crate::sync::{Condvar, Instant, Mutex, MutexGuard, ReaderPool};
use crate::{Demand, Kind, Options, ReadError, SetupError, Shape, Stats};

/// Bounded slots for expert records, and the threads that fill them.
///
/// Once built, it allocates only to report a failure or to handle a hotlist. Slots become resident
/// as they are first filled, on a reader thread. Naming a layer or expert outside the [`Shape`]
/// panics.
pub struct ExpertCache<S: Source> {
    pub(crate) shared: Arc<Shared<S>>,
    pub(crate) shape: Shape,
    /// The records of the current wave.
    pub(crate) wave: Vec<Delivery>,
    /// How many experts of the open request have been neither delivered nor reported as failed.
    pub(crate) remaining: usize,
    /// The reader threads. It is `None` only while the cache is being dropped.
    pool: Option<ReaderPool>,
    lookahead: usize,
    timeout: Duration,
    lock_error: Option<waste_io::Error>,
}

impl<S: Source> ExpertCache<S> {
    /// Reserves the slots and starts the readers.
    pub fn new(source: S, shape: Shape, options: Options) -> Result<Self, SetupError> {
        options.check(&shape)?;
        let bytes = shape.record_bytes.next_multiple_of(ALIGN).saturating_mul(shape.slots);
        let memory = AlignedBuf::zeroed(bytes).map_err(SetupError::System)?;
        let lock_error = if options.lock { memory.lock().err() } else { None };
        let mut state = State::new(shape, &options, memory);
        state.lending.locks = options.lock && lock_error.is_none();
        state.lending.timeout = options.timeout;
        let readers = state.readers;
        let (work, arrival, lent) = (Condvar::new(), Condvar::new(), Condvar::new());
        let shared = Arc::new(Shared { source, state: Mutex::new(state), work, arrival, lent });
        let mut pool = ReaderPool::new(shared.clone());
        let started = (0..readers).try_for_each(|_| pool.spawn());
        // Built even after a failure, so that dropping it ends the threads that did start.
        let cache = Self {
            shared,
            shape,
            wave: Vec::with_capacity(shape.experts),
            remaining: 0,
            pool: Some(pool),
            lookahead: if readers == 0 { 0 } else { options.lookahead },
            timeout: options.timeout,
            lock_error,
        };
        started.map(|()| cache).map_err(SetupError::System)
    }

    /// The source it reads from.
    pub fn source(&self) -> &S {
        &self.shared.source
    }

    /// Its dimensions.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// How many of its slots are not [lent](Self::lender).
    pub fn slots(&self) -> usize {
        self.shared.state.lock().own_slots()
    }

    /// Why the slots are not locked in RAM, if [`Options::lock`] asked for that.
    pub fn lock_error(&self) -> Option<&waste_io::Error> {
        self.lock_error.as_ref()
    }

    /// The totals so far.
    pub fn stats(&self) -> Stats {
        let state = self.shared.state.lock();
        Stats { disk_busy: state.disk_busy(), ..state.stats }
    }

    /// Announces a forward pass over `tokens` tokens. Call it **before** that pass's requests. It
    /// ages the usage counts, and sets the batch size against which the requests' token counts are
    /// weighed.
    pub fn advance(&mut self, tokens: usize) {
        let mut state = self.shared.state.lock();
        state.advance(tokens);
        // Ageing may have made an expert cold enough to be evicted for a queued guess.
        self.shared.unlock_and_wake(state);
    }

    /// Asks for distinct experts of one layer. Hits are pinned, then the misses start in the given
    /// order, as far as slots allow. Any prediction or read-ahead ends here.
    ///
    /// # Panics
    /// If an expert is named twice.
    pub fn request(&mut self, layer: usize, experts: &[Demand], kind: Kind) -> Reads<'_, S> {
        self.close();
        self.remaining = experts.len();
        let reads = Reads::new(self);
        let shared = &reads.cache.shared;
        let mut state = shared.state.lock();
        state.open(layer, experts, kind);
        shared.unlock_and_wake(state);
        reads
    }

    /// Sets `cached[e]` to whether expert `e` of `layer` is in a slot or being read into one.
    ///
    /// # Panics
    /// If `cached` is longer than a layer has experts.
    pub fn mark_cached(&self, layer: usize, cached: &mut [bool]) {
        let state = self.shared.state.lock();
        for (expert, is_cached) in (0..).zip(cached) {
            *is_cached = state.usage.slot(state.usage.key(layer, expert)).is_some();
        }
    }

    /// How many ranks of a prediction are considered; 0 if lookahead is off.
    pub fn lookahead(&self) -> usize {
        self.lookahead
    }

    /// False if predicting this layer is useless: lookahead is off, or all its experts are held.
    pub fn wants_prediction(&self, layer: usize) -> bool {
        self.lookahead > 0 && !self.shared.state.lock().is_complete(layer)
    }

    /// Guesses that the **next** request is for these experts of `layer`, likeliest first.
    ///
    /// Experts that are already in the cache are kept for that request. Each of the others is read
    /// only if:
    ///
    /// - no miss is waiting,
    /// - guesses of its rank have been right often enough for how busy the disk is, and
    /// - a slot is free, or holds an expert that is less likely to be chosen.
    ///
    /// A later prediction replaces this one.
    pub fn predict(&mut self, layer: usize, ranked: &[u32]) {
        if self.lookahead > 0 {
            let mut state = self.shared.state.lock();
            state.predict(layer, &ranked[..ranked.len().min(self.lookahead)]);
            self.shared.unlock_and_wake(state);
        }
    }

    /// Announces that the **next** request needs nearly all of `layer`, and starts reading it.
    ///
    /// It evicts only wrong guesses, records that a long prompt used once, and experts that are
    /// chosen less often than their layer's average. The request delivers the records that were
    /// read ahead first.
    pub fn read_ahead(&mut self, layer: usize) {
        let mut state = self.shared.state.lock();
        state.read_ahead(layer);
        self.shared.unlock_and_wake(state);
    }

    /// Announces that the coming requests, in the order of their layers, are certain to want these
    /// `(layer, expert)` pairs. Pairs may repeat, and come in any order.
    ///
    /// Experts that are in the cache are kept until their layer is requested. The others are read,
    /// the earliest layer first, whenever no miss is waiting and a request of this `kind` could
    /// spare a slot. They are not guesses, and so are read even if lookahead is off.
    ///
    /// A later announcement replaces this one.
    pub fn announce(&mut self, experts: impl IntoIterator<Item = (usize, u32)>, kind: Kind) {
        self.close();
        let mut state = self.shared.state.lock();
        state.announce(experts.into_iter(), kind);
        self.shared.unlock_and_wake(state);
    }

    /// Waits until no read is running or can start, so that [`Self::stats`] stands still. A read
    /// that times out meanwhile is given up.
    pub fn settle(&mut self) {
        self.close();
        let (shared, mut silent_steps) = (&*self.shared, 0);
        let mut state = shared.state.lock();
        while state.is_reading() || state.has_queued() {
            wait(shared, &mut state, &mut self.pool, self.timeout, &mut silent_steps);
        }
    }

    /// Fills `self.wave` with at least one record of the open request.
    pub(crate) fn collect(&mut self, max: usize) -> Result<(), ReadError<S::Error>> {
        let (shared, mut silent_steps) = (&*self.shared, 0);
        let mut state = shared.state.lock();
        loop {
            state.deliver(max, &mut self.wave).inspect_err(|_| self.remaining -= 1)?;
            if !self.wave.is_empty() {
                self.remaining -= self.wave.len();
                return Ok(());
            }
            let start = Instant::now();
            if state.readers == 0
                && let Some(mut job) = state.start()
            {
                let result = MutexGuard::unlocked(&mut state, || shared.read(&mut job));
                state.finish(job, result);
            } else {
                wait(shared, &mut state, &mut self.pool, self.timeout, &mut silent_steps);
            }
            state.stats.waited += start.elapsed();
        }
    }

    /// Unpins the current wave.
    pub(crate) fn release(&mut self) {
        if !self.wave.is_empty() {
            let mut state = self.shared.state.lock();
            state.release(&mut self.wave);
            self.shared.unlock_and_wake(state);
        }
    }

    /// Ends the open request, if any.
    pub(crate) fn close(&mut self) {
        self.release();
        if std::mem::take(&mut self.remaining) > 0 {
            let mut state = self.shared.state.lock();
            state.close();
            self.shared.unlock_and_wake(state);
        }
    }
}

/// Waits for any read to end, or for one step of the timeout. It then replaces the readers that are
/// stuck.
fn wait<S: Source>(
    shared: &Shared<S>,
    state: &mut Locked<'_, S>,
    pool: &mut Option<ReaderPool>,
    timeout: Duration,
    silent_steps: &mut u32,
) {
    if shared.arrival.wait_for(state, timeout / TIMEOUT_STEPS).timed_out() {
        *silent_steps = silent_steps.saturating_add(1);
        for _ in 0..state.count_silent_step(*silent_steps, timeout) {
            // If no reader is left and none can start, the consumer reads for itself.
            state.readers += usize::from(pool.as_mut().is_some_and(|pool| pool.spawn().is_ok()));
        }
    }
}

impl<S: Source> Drop for ExpertCache<S> {
    /// Waits for the reads in flight, unless one has timed out. The slots and the source then live
    /// until it returns.
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.closing = true;
        let timeout = if state.quarantined > 0 { Duration::ZERO } else { self.timeout };
        drop(state);
        self.shared.work.notify_all();
        if let Some(pool) = self.pool.take() {
            pool.join(timeout);
        }
    }
}

impl<S: Source> fmt::Debug for ExpertCache<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExpertCache").field("shape", &self.shape).finish_non_exhaustive()
    }
}
