//! The real synchronisation primitives of the team. Each model checker has a module like this one.

pub use std::hint::spin_loop;
pub use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
pub use std::thread;
pub use std::time::Instant;

pub use parking_lot::Mutex;

/// How many times a waiting thread spins before it offers its core to another.
pub const SPINS_PER_YIELD: u32 = 256;

/// [`std::cell::UnsafeCell`] with loom's interface, which marks where each access starts and ends.
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    #[inline(always)]
    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline(always)]
    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}
