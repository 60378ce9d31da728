//! Every lock, thread and clock of the crate comes from here, so that a model checker can stand in.
//!
//! It does in the unit tests, which can therefore build a cache only inside `explore`. The tests in
//! `tests/` link the real ones.

#[cfg(not(test))]
pub(crate) use {
    parking_lot::{Condvar, Mutex, MutexGuard},
    std::thread::{self, ThreadId},
    std::time::Instant,
    waste_io::ReaderPool,
};

#[cfg(test)]
mod clock;
#[cfg(test)]
mod locks;
#[cfg(test)]
mod pool;

#[cfg(test)]
pub(crate) use self::{
    clock::{Instant, explore, sleep},
    locks::{Condvar, Mutex, MutexGuard},
    pool::ReaderPool,
};
#[cfg(test)]
pub(crate) use shuttle::thread::{self, ThreadId};

pub(crate) fn current_thread() -> ThreadId {
    thread::current().id()
}
