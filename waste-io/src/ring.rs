//! Reading the same parts of a file round after round, ahead of their use.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io, mem};

use crate::{AlignedBuf, DirectFile, Drives, Error, Jobs, ReaderPool, Window, default_readers};

/// What one thread reads at a time.
const PIECE: usize = 4 << 20;
/// The timeout is waited in this many parts, so that a suspended process does not wake overdue.
const PATIENCE: u32 = 4;

/// Gives out [`Window`]s of a file in a cycle. While one is in use the next is read, by threads of
/// its own. Once built, it allocates only to report a failure.
pub struct Ring {
    shared: Arc<Shared>,
    pool: Option<ReaderPool>,
    timeout: Duration,
    /// The bytes that are lent out, and the slot that they belong to.
    lent: Option<(usize, AlignedBuf)>,
}

type Inspect = Box<dyn Fn(&DirectFile, usize, &[u8]) + Send + Sync>;

struct Shared {
    inspect: Inspect,
    file: DirectFile,
    drives: Arc<Drives>,
    windows: Vec<Window>,
    state: Mutex<State>,
    work: Condvar,
    arrival: Condvar,
}

struct State {
    slots: [Slot; Ring::BUFFERS],
    /// The window that is in use or is needed next.
    due: usize,
    is_closing: bool,
}

#[derive(Default)]
struct Slot {
    window: Option<usize>,
    /// The pieces that have been started. One in flight is empty here.
    pieces: Vec<AlignedBuf>,
    /// The buffer after those.
    rest: AlignedBuf,
    /// The bytes of the window that have not been started.
    unread: usize,
    flights: usize,
    error: Option<Error>,
}

impl Slot {
    /// Takes the whole buffer, which no read may be using.
    fn gather(&mut self) -> AlignedBuf {
        let parts = self.pieces.drain(..).chain([mem::take(&mut self.rest)]);
        parts.fold(AlignedBuf::default(), AlignedBuf::join)
    }
}

impl State {
    fn holder(&self, window: usize) -> Option<usize> {
        self.slots.iter().position(|slot| slot.window == Some(window))
    }

    /// Starts the most urgent piece, and gives its slot, its window and its number.
    fn start(&mut self, windows: &[Window]) -> Option<(usize, usize, usize, AlignedBuf)> {
        let wanted: [_; Ring::BUFFERS] = std::array::from_fn(|n| (self.due + n) % windows.len());
        wanted.into_iter().find_map(|window| {
            let number = self.holder(window).or_else(|| {
                let is_free = |slot: &Slot| {
                    slot.flights == 0 && slot.window.is_none_or(|old| !wanted.contains(&old))
                };
                let number = self.slots.iter().position(is_free)?;
                let slot = &mut self.slots[number];
                (slot.rest, slot.window, slot.error) = (slot.gather(), Some(window), None);
                slot.unread = windows[window].bytes();
                Some(number)
            })?;
            let slot = Some(&mut self.slots[number]).filter(|slot| slot.unread > 0)?;
            let piece = slot.rest.take_front(slot.unread.min(PIECE));
            slot.unread -= piece.len();
            slot.flights += 1;
            slot.pieces.push(AlignedBuf::default());
            Some((number, window, slot.pieces.len() - 1, piece))
        })
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read(&self, window: usize, start: usize, piece: &mut [u8]) -> Result<(), Error> {
        let mut reads = self.windows[window].reads(start..start + piece.len(), self.file.size());
        reads.try_for_each(|(offset, place)| {
            let (len, bytes) = (place.len(), &mut piece[place]);
            let attempt = |_| self.file.read_exact_at(bytes, offset);
            self.drives.read(len, |drive| drive == 0, attempt, |_, _| {})
        })
    }
}

impl Jobs for Shared {
    fn run_next(&self) -> bool {
        let mut state = self.lock();
        let (slot, window, number, mut piece) = loop {
            if state.is_closing {
                return false;
            }
            match state.start(&self.windows) {
                Some(job) => break job,
                None => state = self.work.wait(state).unwrap_or_else(PoisonError::into_inner),
            }
        };
        drop(state);
        self.work.notify_one();

        let result = self.read(window, number * PIECE, &mut piece);
        let mut state = self.lock();
        let target = &mut state.slots[slot];
        target.pieces[number] = piece;
        if let Err(error) = result {
            (target.error, target.unread) = (Some(error), 0);
        }
        if let Slot { unread: 0, flights: 1, error: None, .. } = target {
            // This was the last piece. It stays in flight until the window has been inspected.
            let buffer = target.gather();
            drop(state);
            (self.inspect)(&self.file, window, &buffer[..self.windows[window].bytes()]);
            state = self.lock();
            state.slots[slot].rest = buffer;
        }
        state.slots[slot].flights -= 1;
        self.arrival.notify_one();
        true
    }
}

impl Ring {
    /// How many buffers it holds, each of the size of the largest window.
    pub const BUFFERS: usize = 2;

    /// Starts on the first window. `file` lies on drive 0 of `drives`, and `timeout` is how long
    /// that may be silent.
    ///
    /// # Panics
    /// If there are no windows, or one is empty.
    pub fn new(
        file: DirectFile,
        windows: Vec<Window>,
        drives: Arc<Drives>,
        timeout: Duration,
    ) -> Result<Self, Error> {
        Self::inspected(file, windows, drives, timeout, |_, _, _| {})
    }

    /// As [`new`](Self::new). Each time a window has been read, and before it is given out, a
    /// reader thread calls `inspect` with the file, the window's number and its bytes.
    pub fn inspected(
        file: DirectFile,
        windows: Vec<Window>,
        drives: Arc<Drives>,
        timeout: Duration,
        inspect: impl Fn(&DirectFile, usize, &[u8]) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        assert!(windows.iter().all(|window| window.bytes() > 0), "a window is empty");
        let bytes = windows.iter().map(Window::bytes).max().expect("there is a window");
        let mut slots: [Slot; Self::BUFFERS] = Default::default();
        for slot in &mut slots {
            slot.rest = AlignedBuf::zeroed(bytes)?;
            slot.pieces.reserve(bytes.div_ceil(PIECE));
        }
        let state = Mutex::new(State { slots, due: 0, is_closing: false });
        let (work, arrival) = Default::default();
        let inspect = Box::new(inspect);
        let shared = Arc::new(Shared { inspect, file, drives, windows, state, work, arrival });
        let mut pool = ReaderPool::new(shared.clone());
        let started = (0..default_readers(PIECE)).try_for_each(|_| pool.spawn());
        // Built even after a failure, so that dropping it ends the threads that did start.
        let ring = Self { shared, pool: Some(pool), timeout, lent: None };
        started.map(|()| ring)
    }

    /// The file that it reads.
    pub fn file(&self) -> &DirectFile {
        &self.shared.file
    }

    /// Waits for a window. Any but the next in the cycle has not been read ahead.
    ///
    /// # Panics
    /// If there is no such window.
    pub fn get(&mut self, window: usize) -> Result<&[u8], Error> {
        let bytes = self.shared.windows[window].bytes();
        self.turn_to(|_| window);
        // A read that began before this call may have failed of a fault that is mended now.
        let lent = match self.wait(window) {
            Err(error) if !is_silence(&error) => self.wait(window),
            other => other,
        }?;
        Ok(&self.lent.insert(lent).1[..bytes])
    }

    /// The window that [`get`](Self::get) last gave, or nothing if that has been released.
    pub fn lent(&self) -> &[u8] {
        let bytes = self.shared.windows[self.shared.lock().due].bytes();
        self.lent.as_ref().map_or(&[], |(_, buffer)| &buffer[..bytes])
    }

    /// Ends the use of the last window, so that its buffer can receive another.
    pub fn release(&mut self) {
        if self.lent.is_some() {
            self.turn_to(|due| due + 1);
        }
    }

    fn turn_to(&mut self, window: impl FnOnce(usize) -> usize) {
        let mut state = self.shared.lock();
        if let Some((slot, buffer)) = self.lent.take() {
            (state.slots[slot].rest, state.slots[slot].window) = (buffer, None);
        }
        state.due = window(state.due) % self.shared.windows.len();
        self.shared.work.notify_one();
    }

    /// The slot of `window` and its buffer, once that has been read.
    fn wait(&self, window: usize) -> Result<(usize, AlignedBuf), Error> {
        let (mut state, mut strikes) = (self.shared.lock(), 0);
        while strikes < PATIENCE {
            if let Some(number) = state.holder(window)
                && let slot @ Slot { unread: 0, flights: 0, .. } = &mut state.slots[number]
            {
                let Some(error) = slot.error.take() else { return Ok((number, slot.gather())) };
                slot.window = None;
                return Err(error);
            }
            self.shared.work.notify_one();
            let woken = self.shared.arrival.wait_timeout(state, self.timeout / PATIENCE);
            let (guard, wait) = woken.unwrap_or_else(PoisonError::into_inner);
            (state, strikes) = (guard, if wait.timed_out() { strikes + 1 } else { 0 });
        }
        let silence = format!("no answer within {} s", self.timeout.as_secs_f64());
        let (offset, _) = self.shared.windows[window].reads(0..1, 0).next().unwrap_or_default();
        let cause = io::Error::new(io::ErrorKind::TimedOut, silence);
        Err(Error::Read { path: self.file().path().into(), offset, cause })
    }
}

fn is_silence(error: &Error) -> bool {
    matches!(error, Error::Read { cause, .. } if cause.kind() == io::ErrorKind::TimedOut)
}

impl Drop for Ring {
    /// Waits a moment for the reads in flight. The buffers live until the last has returned.
    fn drop(&mut self) {
        self.shared.lock().is_closing = true;
        self.shared.work.notify_all();
        if let Some(pool) = self.pool.take() {
            pool.join(self.timeout.min(Duration::from_secs(5)));
        }
    }
}

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ring").field("file", &self.file().path()).finish_non_exhaustive()
    }
}
