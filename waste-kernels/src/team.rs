//! Compute threads that take up work within a microsecond.
//!
//! One token is hundreds of parallel steps of 10 to 100 µs each. A work-stealing pool parks its
//! threads between them, and waking one costs as much as a step, so this team spins for a while
//! before it sleeps. The caller works too, and never waits for a thread that has not yet joined.

use std::any::Any;
use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How long an idle thread spins: longer than the serial work between two steps, and shorter than
/// a read from disk.
const SPIN: Duration = Duration::from_micros(300);

/// The gate counts the threads inside a job in its low bits, and jobs in its high ones.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 20;
const ROUND: u64 = OPEN << 1;

type Job<'a> = dyn Fn() + Sync + 'a;

struct Shared {
    gate: AtomicU64,
    job: UnsafeCell<Option<&'static Job<'static>>>,
    sleepers: AtomicUsize,
    stop: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `job` is written only while the gate is shut and empty, and read only from inside it.
unsafe impl Sync for Shared {}

pub(crate) struct Team {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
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
        let mut team = Self { shared, threads: Vec::new() };
        for number in 1..size {
            let (shared, on_start) = (team.shared.clone(), on_start.clone());
            let builder = thread::Builder::new().name(format!("waste-compute-{number}"));
            team.threads.push(builder.spawn(move || {
                on_start(number);
                shared.serve();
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
        let queues = Mutex::new((states.iter_mut(), items.fuse()));
        self.run(&|| {
            let Some(state) = queues.lock().0.next() else { return };
            let next = || queues.lock().1.next();
            while let Some(item) = next() {
                work(state, item);
            }
        });
    }

    /// Runs `job` on this thread and on every other that arrives before it returns here.
    fn run(&mut self, job: &Job<'_>) {
        let shared = &*self.shared;
        // SAFETY: `&mut self` means that the gate is shut and empty, so no thread reads the cell.
        // The borrow is not used past this call, which empties the gate even if `job` panics.
        unsafe {
            *shared.job.get() = Some(std::mem::transmute::<&Job<'_>, &'static Job<'static>>(job));
        }
        shared.gate.fetch_add(ROUND | OPEN, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.threads.iter().for_each(|handle| handle.thread().unpark());
        }
        shared.attempt(job);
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
    fn serve(&self) {
        let mut served = 0;
        while let Some(gate) = self.wait_for_job(served) {
            if self.gate.compare_exchange(gate, gate + 1, Acquire, Relaxed).is_ok() {
                served = gate / ROUND;
                // SAFETY: this thread is inside the gate, so the cell is stable and its job alive.
                if let Some(job) = unsafe { *self.job.get() } {
                    self.attempt(job);
                }
                self.gate.fetch_sub(1, Release);
            }
        }
    }

    /// The gate's value once it is open for a round after `served`, or `None` at shutdown.
    fn wait_for_job(&self, served: u64) -> Option<u64> {
        let fresh =
            || Some(self.gate.load(SeqCst)).filter(|g| g & OPEN != 0 && g / ROUND != served);
        let (mut since, mut spins) = (Instant::now(), 0);
        while !self.stop.load(Relaxed) {
            if let Some(gate) = fresh() {
                return Some(gate);
            }
            if pause(&mut spins) && since.elapsed() > SPIN {
                self.sleepers.fetch_add(1, SeqCst);
                if fresh().is_none() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                since = Instant::now();
            }
        }
        None
    }

    fn attempt(&self, job: &Job<'_>) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(job)) {
            // Dropping a payload can itself panic, which must not happen while the gate is open.
            std::mem::forget(self.panic.lock().replace(payload));
        }
    }
}

/// Waits a moment. Now and then it gives the core to a thread that has work, and returns true.
fn pause(spins: &mut u32) -> bool {
    *spins = (*spins + 1) % 256;
    if *spins == 0 {
        thread::yield_now();
    } else {
        std::hint::spin_loop();
    }
    *spins == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_worked_on_once() {
        let mut team = Team::new(4, |_| {}).unwrap();
        let (mut counts, mut cells) = ([0; 4], [0; 37]);
        for _ in 0..2000 {
            team.for_each(&mut counts, cells.iter_mut(), |count, cell| {
                *count += 1;
                *cell += 1;
            });
        }
        assert_eq!(cells, [2000; 37]);
        assert_eq!(counts.iter().sum::<i32>(), 2000 * 37);
    }

    #[test]
    fn sleeping_threads_wake_for_a_job() {
        let mut team = Team::new(3, |_| {}).unwrap();
        while team.shared.sleepers.load(SeqCst) < 2 {
            thread::yield_now();
        }
        let meeting = std::sync::Barrier::new(3);
        let mut met = [0; 3];
        team.for_each(&mut met, 0..3, |met, _| {
            meeting.wait();
            *met += 1;
        });
        assert_eq!(met, [1; 3]);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_team_goes_on() {
        let mut team = Team::new(3, |_| {}).unwrap();
        let failing = || team.for_each(&mut [(); 3], 0..50, |(), item| assert_ne!(item, 25));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let mut sums = [0; 3];
        team.for_each(&mut sums, 1..=10, |sum, item| *sum += item);
        assert_eq!(sums.iter().sum::<i32>(), 55);
    }
}
