//! The real synchronisation primitives of the team. Each model checker has a module like this one.

pub use std::hint::spin_loop;
pub use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
pub use std::thread;
pub use std::time::Instant;

pub use parking_lot::Mutex;

pub use super::cell::UnsafeCell;

/// How many times a waiting thread spins before it offers its core to another.
pub const SPINS_PER_YIELD: u32 = 256;
