//! Compute threads that take up work within a microsecond.
//!
//! One token is hundreds of parallel steps of 10 to 100 µs each. A work-stealing pool parks its
//! threads between them, and waking one costs as much as a step, so this team spins for a while
//! before it sleeps. The caller works too, and never waits for a thread that has not yet joined.
//!
//! One atomic word, the gate, controls who may use the current job. The caller stores the job, opens
//! the gate, works, shuts the gate, and waits until every thread that came in has left.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use super::sync::thread::{self, JoinHandle};
use super::sync::{
    AtomicBool, AtomicU64, AtomicUsize, Instant, Mutex, SPINS_PER_YIELD, UnsafeCell, spin_loop,
};

/// How long an idle thread spins: longer than the serial work between two steps, and shorter than
/// a read from disk.
const SPIN_TIME: Duration = Duration::from_micros(300);

/// The bits of the gate that count the threads inside the current job.
const INSIDE: u64 = OPEN - 1;
/// The bit of the gate that is set while threads may join the job.
const OPEN: u64 = 1 << 20;
/// The lowest of the bits of the gate that count jobs, so that no thread joins a job twice.
const ROUND: u64 = OPEN << 1;

type Job<'a> = dyn Fn() + Sync + 'a;

/// What the caller and the other threads share.
struct Shared {
    /// Three fields in one word: [`ROUND`], [`OPEN`] and [`INSIDE`].
    gate: AtomicU64,
    job: UnsafeCell<Option<&'static Job<'static>>>,
    /// How many threads are parked, or about to be. The caller skips the wake-up if there are none.
    sleepers: AtomicUsize,
    stop: AtomicBool,
    /// A panic of the current job, which the caller raises again.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `job` is written only while the gate is shut and empty, and read only from inside it.
unsafe impl Sync for Shared {}

/// A pool of spinning threads, which work on one job at a time together with the caller.
pub(crate) struct Team {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    /// The time of all jobs so far that had more than one item.
    pub parallel_time: Duration,
}

impl Team {
    /// Starts `size - 1` threads, numbered from 1. Each calls `on_start` with its number.
    pub fn new(
        size: usize,
        on_start: impl Fn(usize) + Send + Sync + 'static,
    ) -> std::io::Result<Self> {
        let shared = Arc::new(Shared {
            gate: AtomicU64::new(0),
            job: UnsafeCell::new(None),
            sleepers: AtomicUsize::new(0),
            stop: AtomicBool::new(false),
            panic: Mutex::new(None),
        });
        let on_start = Arc::new(on_start);
        let mut team = Self { shared, threads: Vec::new(), parallel_time: Duration::ZERO };
        for number in 1..size {
            let (shared, on_start) = (team.shared.clone(), on_start.clone());
            let builder = thread::Builder::new().name(format!("waste-compute-{number}"));
            team.threads.push(builder.spawn(move || {
                on_start(number);
                shared.worker_loop();
            })?);
        }
        Ok(team)
    }

    /// Calls `work` on every item, giving each thread one of `states` for itself.
    pub fn for_each<S: Send, I: Iterator + Send>(
        &mut self,
        states: &mut [S],
        items: I,
        work: impl Fn(&mut S, I::Item) + Sync,
    ) {
        if items.size_hint().1.is_some_and(|most| most <= 1) {
            return items.for_each(|item| work(&mut states[0], item));
        }
        let (start, mut count) = (Instant::now(), 0usize);
        let queues = Mutex::new((states.iter_mut(), items.fuse().inspect(|_| count += 1)));
        self.run(&|| {
            let Some(state) = queues.lock().0.next() else { return };
            let next = || queues.lock().1.next();
            while let Some(item) = next() {
                work(state, item);
            }
        });
        drop(queues);
        if count > 1 {
            self.parallel_time = self.parallel_time.saturating_add(start.elapsed());
        }
    }

    /// How many threads are asleep, or about to be.
    #[cfg(test)]
    pub fn sleepers(&self) -> usize {
        self.shared.sleepers.load(SeqCst)
    }

    /// Runs `job` on this thread and on every other that arrives before it returns here.
    fn run(&mut self, job: &Job<'_>) {
        let shared = &*self.shared;
        // SAFETY: `&mut self` means that the gate is shut and empty, so no thread reads the cell.
        // The borrow is not used past this call, which empties the gate even if `job` panics.
        shared.job.with_mut(|cell| unsafe {
            *cell = Some(std::mem::transmute::<&Job<'_>, &'static Job<'static>>(job));
        });
        shared.gate.fetch_add(ROUND | OPEN, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.threads.iter().for_each(|handle| handle.thread().unpark());
        }
        shared.run_catching_panic(job);
        shared.gate.fetch_and(!OPEN, Relaxed);
        let mut spins = 0;
        while shared.gate.load(Acquire) & INSIDE != 0 {
            pause(&mut spins);
        }
        let panic = shared.panic.lock().take();
        if let Some(payload) = panic {
            resume_unwind(payload);
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        for handle in self.threads.drain(..) {
            handle.thread().unpark();
            // A job's panic has already reached the caller of `run`.
            let _ = handle.join();
        }
    }
}

impl Shared {
    /// Joins each new job, until the team is dropped.
    fn worker_loop(&self) {
        let mut last_round = 0;
        while let Some(gate) = self.wait_for_job(last_round) {
            if self.gate.compare_exchange(gate, gate + 1, Acquire, Relaxed).is_ok() {
                last_round = gate / ROUND;
                // SAFETY: this thread is inside the gate, so the cell is stable and its job alive.
                if let Some(job) = self.job.with(|cell| unsafe { *cell }) {
                    self.run_catching_panic(job);
                }
                self.gate.fetch_sub(1, Release);
            }
        }
    }

    /// Waits until the gate is open for a round after `last_round`, and returns its value. Returns
    /// `None` at shutdown.
    fn wait_for_job(&self, last_round: u64) -> Option<u64> {
        let new_job =
            || Some(self.gate.load(SeqCst)).filter(|g| g & OPEN != 0 && g / ROUND != last_round);
        let (mut since, mut spins) = (Instant::now(), 0);
        while !self.stop.load(Relaxed) {
            if let Some(gate) = new_job() {
                return Some(gate);
            }
            if pause(&mut spins) && since.elapsed() > SPIN_TIME {
                self.sleepers.fetch_add(1, SeqCst);
                if new_job().is_none() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                since = Instant::now();
            }
        }
        None
    }

    fn run_catching_panic(&self, job: &Job<'_>) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(job)) {
            // Dropping a payload can itself panic, which must not happen while the gate is open.
            std::mem::forget(self.panic.lock().replace(payload));
        }
    }
}

/// Spins once. Every so often it yields the core to other threads instead, and then returns true.
fn pause(spins: &mut u32) -> bool {
    *spins = (*spins + 1) % SPINS_PER_YIELD;
    if *spins == 0 {
        thread::yield_now();
    } else {
        spin_loop();
    }
    *spins == 0
}
