//! Shuttle's stand-ins for `src/threads/sync.rs`.

use std::time::Duration;

pub use shuttle::hint::spin_loop;
use shuttle::rand::{Rng, thread_rng};
pub use shuttle::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
pub use shuttle::thread;

pub use super::cell::UnsafeCell;

pub const SPINS_PER_YIELD: u32 = 2;

/// A clock by which the time for spinning may be over at any moment.
pub struct Instant;

impl Instant {
    pub fn now() -> Self {
        Self
    }

    pub fn elapsed(&self) -> Duration {
        if thread_rng().gen_bool(0.7) { Duration::MAX } else { Duration::ZERO }
    }
}

/// Shuttle's mutex with the interface of `parking_lot`'s.
pub struct Mutex<T>(shuttle::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(shuttle::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> shuttle::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}
