//! Reading the same parts of a file round after round, ahead of their use.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io, mem};

use super::TIMEOUT_STEPS;
use crate::{AlignedBuf, DirectFile, Drives, Error, Jobs, ReaderPool, Window, default_readers};

/// How many bytes one thread reads at a time.
const CHUNK_BYTES: usize = 4 << 20;

/// A double buffer that streams the [`Window`]s of a file in a cycle. While one window is in use,
/// the ring's own threads read the next. Once built, it allocates only to report a failure.
pub struct Ring {
    shared: Arc<Shared>,
    pool: Option<ReaderPool>,
    timeout: Duration,
    /// The slot and the buffer of the window that the caller is using.
    lent: Option<(usize, AlignedBuf)>,
}

type Inspect = Box<dyn Fn(&DirectFile, usize, &[u8]) + Send + Sync>;

struct Shared {
    inspect: Inspect,
    file: DirectFile,
    drives: Arc<Drives>,
    windows: Vec<Window>,
    state: Mutex<State>,
    /// Idle readers wait here.
    work: Condvar,
    /// The caller waits here for a window.
    arrival: Condvar,
}

struct State {
    slots: [Slot; Ring::BUFFERS],
    /// The window that is in use or is needed next.
    current: usize,
    is_closing: bool,
}

/// One of the ring's buffers, and the progress of the window that is being read into it.
#[derive(Default)]
struct Slot {
    window: Option<usize>,
    /// The chunks whose reads have started. While a chunk is being read, its entry here is empty.
    chunks: Vec<AlignedBuf>,
    /// The part of the buffer that follows those chunks.
    rest: AlignedBuf,
    /// The bytes of the window that have not been started.
    unread: usize,
    in_flight: usize,
    error: Option<Error>,
}

/// One read, which a reader thread performs outside the lock.
struct ChunkRead {
    slot: usize,
    window: usize,
    /// Which chunk of the window it is.
    number: usize,
    chunk: AlignedBuf,
}

impl Slot {
    /// Takes the whole buffer, which no read may be using.
    fn take_buffer(&mut self) -> AlignedBuf {
        let parts = self.chunks.drain(..).chain([mem::take(&mut self.rest)]);
        parts.fold(AlignedBuf::default(), AlignedBuf::join)
    }
}

impl State {
    fn slot_of(&self, window: usize) -> Option<usize> {
        self.slots.iter().position(|slot| slot.window == Some(window))
    }

    /// Starts the read of the most urgent chunk, if there is one.
    fn start(&mut self, windows: &[Window]) -> Option<ChunkRead> {
        let wanted: [_; Ring::BUFFERS] =
            std::array::from_fn(|n| (self.current + n) % windows.len());
        wanted.into_iter().find_map(|window| {
            let number = self.slot_of(window).or_else(|| {
                let is_free = |slot: &Slot| {
                    slot.in_flight == 0 && slot.window.is_none_or(|old| !wanted.contains(&old))
                };
                let number = self.slots.iter().position(is_free)?;
                let slot = &mut self.slots[number];
                (slot.rest, slot.window, slot.error) = (slot.take_buffer(), Some(window), None);
                slot.unread = windows[window].bytes();
                Some(number)
            })?;
            let slot = Some(&mut self.slots[number]).filter(|slot| slot.unread > 0)?;
            let chunk = slot.rest.take_front(slot.unread.min(CHUNK_BYTES));
            slot.unread -= chunk.len();
            slot.in_flight += 1;
            slot.chunks.push(AlignedBuf::default());
            Some(ChunkRead { number: slot.chunks.len() - 1, slot: number, window, chunk })
        })
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read(&self, window: usize, start: usize, chunk: &mut [u8]) -> Result<(), Error> {
        let mut reads = self.windows[window].reads(start..start + chunk.len(), self.file.size());
        reads.try_for_each(|(offset, place)| {
            let (len, bytes) = (place.len(), &mut chunk[place]);
            let attempt = |_| self.file.read_exact_at(bytes, offset);
            self.drives.read(len, |drive| drive == 0, attempt, |_, _| {})
        })
    }
}

impl Jobs for Shared {
    fn run_next(&self) -> bool {
        let mut state = self.lock();
        let ChunkRead { slot, window, number, mut chunk } = loop {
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

        let result = self.read(window, number * CHUNK_BYTES, &mut chunk);
        let mut state = self.lock();
        let target = &mut state.slots[slot];
        target.chunks[number] = chunk;
        if let Err(error) = result {
            (target.error, target.unread) = (Some(error), 0);
        }
        if let Slot { unread: 0, in_flight: 1, error: None, .. } = target {
            // This was the last chunk. It stays in flight until the window has been inspected.
            let buffer = target.take_buffer();
            drop(state);
            (self.inspect)(&self.file, window, &buffer[..self.windows[window].bytes()]);
            state = self.lock();
            state.slots[slot].rest = buffer;
        }
        state.slots[slot].in_flight -= 1;
        self.arrival.notify_one();
        true
    }
}

impl Ring {
    /// How many buffers it holds, each of the size of the largest window.
    pub const BUFFERS: usize = 2;

    /// Starts reading the first window. `file` lies on drive 0 of `drives`. A read fails if that
    /// drive delivers nothing for `timeout`.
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
            slot.chunks.reserve(bytes.div_ceil(CHUNK_BYTES));
        }
        let state = Mutex::new(State { slots, current: 0, is_closing: false });
        let (work, arrival) = Default::default();
        let inspect = Box::new(inspect);
        let shared = Arc::new(Shared { inspect, file, drives, windows, state, work, arrival });
        let mut pool = ReaderPool::new(shared.clone());
        let started = (0..default_readers(CHUNK_BYTES)).try_for_each(|_| pool.spawn());
        // Built even after a failure, so that dropping it ends the threads that did start.
        let ring = Self { shared, pool: Some(pool), timeout, lent: None };
        started.map(|()| ring)
    }

    /// The file that it reads.
    pub fn file(&self) -> &DirectFile {
        &self.shared.file
    }

    /// Waits for a window and returns its bytes. Only the next window in the cycle has been read
    /// ahead.
    ///
    /// # Panics
    /// If there is no such window.
    pub fn get(&mut self, window: usize) -> Result<&[u8], Error> {
        let bytes = self.shared.windows[window].bytes();
        self.move_to(|_| window);
        // A read that began before this call may have failed for a reason that has gone since, so
        // it is tried once more.
        let lent = match self.wait(window) {
            Err(error) if !is_timeout(&error) => self.wait(window),
            other => other,
        }?;
        Ok(&self.lent.insert(lent).1[..bytes])
    }

    /// The window that [`get`](Self::get) last gave, or nothing if that has been released.
    pub fn lent(&self) -> &[u8] {
        let bytes = self.shared.windows[self.shared.lock().current].bytes();
        self.lent.as_ref().map_or(&[], |(_, buffer)| &buffer[..bytes])
    }

    /// Ends the use of the last window, so that its buffer can receive another.
    pub fn release(&mut self) {
        if self.lent.is_some() {
            self.move_to(|current| current + 1);
        }
    }

    fn move_to(&mut self, window: impl FnOnce(usize) -> usize) {
        let mut state = self.shared.lock();
        if let Some((slot, buffer)) = self.lent.take() {
            (state.slots[slot].rest, state.slots[slot].window) = (buffer, None);
        }
        state.current = window(state.current) % self.shared.windows.len();
        self.shared.work.notify_one();
    }

    /// Waits until `window` has been read, and takes its slot's number and buffer.
    fn wait(&self, window: usize) -> Result<(usize, AlignedBuf), Error> {
        let (mut state, mut silent_steps) = (self.shared.lock(), 0);
        while silent_steps < TIMEOUT_STEPS {
            if let Some(number) = state.slot_of(window)
                && let slot @ Slot { unread: 0, in_flight: 0, .. } = &mut state.slots[number]
            {
                let Some(error) = slot.error.take() else {
                    return Ok((number, slot.take_buffer()));
                };
                slot.window = None;
                return Err(error);
            }
            self.shared.work.notify_one();
            let woken = self.shared.arrival.wait_timeout(state, self.timeout / TIMEOUT_STEPS);
            let (guard, wait) = woken.unwrap_or_else(PoisonError::into_inner);
            (state, silent_steps) = (guard, if wait.timed_out() { silent_steps + 1 } else { 0 });
        }
        let message = format!("no answer within {} s", self.timeout.as_secs_f64());
        let (offset, _) = self.shared.windows[window].reads(0..1, 0).next().unwrap_or_default();
        let cause = io::Error::new(io::ErrorKind::TimedOut, message);
        Err(Error::Read { path: self.file().path().into(), offset, cause })
    }
}

fn is_timeout(error: &Error) -> bool {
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
