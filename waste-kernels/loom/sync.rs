//! Loom's stand-ins for `src/threads/sync.rs`.

use std::time::Duration;

pub use loom::cell::UnsafeCell;
pub use loom::hint::spin_loop;
pub use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

pub const SPINS_PER_YIELD: u32 = 2;

/// A clock by which the time for spinning is always over.
pub struct Instant;

impl Instant {
    pub fn now() -> Self {
        Self
    }

    pub fn elapsed(&self) -> Duration {
        Duration::MAX
    }
}

/// Loom's mutex with the interface of `parking_lot`'s.
pub struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

/// Threads whose every `park` ends spuriously, as the standard library allows. The team then gets
/// no ordering from a wake-up, and must get it from its atomics. Shuttle checks the wake-ups, since
/// loom treats `SeqCst` accesses as `AcqRel` and would report some as lost that are not.
pub mod thread {
    pub use loom::thread::{yield_now, yield_now as park};

    pub struct Builder;
    pub struct JoinHandle<T>(loom::thread::JoinHandle<T>);
    pub struct Thread;

    impl Builder {
        pub fn new() -> Self {
            Self
        }

        pub fn name(self, _: String) -> Self {
            self
        }

        pub fn spawn(self, work: impl FnOnce() + 'static) -> std::io::Result<JoinHandle<()>> {
            Ok(JoinHandle(loom::thread::spawn(work)))
        }
    }

    impl<T> JoinHandle<T> {
        pub fn thread(&self) -> Thread {
            Thread
        }

        pub fn join(self) -> std::thread::Result<T> {
            self.0.join()
        }
    }

    impl Thread {
        pub fn unpark(&self) {}
    }
}
