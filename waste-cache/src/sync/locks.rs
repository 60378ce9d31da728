//! Shuttle's locks behind `parking_lot`'s interface, with waits that time out in simulated time.

use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::time::Duration;

use shuttle::scheduler::TaskId;

use super::clock;

pub(crate) struct Mutex<T>(shuttle::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(shuttle::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        let held = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        MutexGuard { mutex: self, held: Some(held) }
    }
}

pub(crate) struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    /// Empty during a wait.
    held: Option<shuttle::sync::MutexGuard<'a, T>>,
}

impl<T> MutexGuard<'_, T> {
    pub fn unlocked<R>(guard: &mut Self, work: impl FnOnce() -> R) -> R {
        guard.held = None;
        let result = work();
        *guard = guard.mutex.lock();
        result
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.held.as_ref().expect("the lock is held")
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.held.as_mut().expect("the lock is held")
    }
}

/// Serves either any number of untimed waits or one timed wait, which is all that the cache needs.
pub(crate) struct Condvar {
    untimed: shuttle::sync::Condvar,
    /// The task in a timed wait, until it is notified. Shuttle does not see this lock, so it adds
    /// no switches.
    timed: std::sync::Mutex<Option<TaskId>>,
}

impl Condvar {
    pub fn new() -> Self {
        Self { untimed: shuttle::sync::Condvar::new(), timed: None.into() }
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        let held = guard.held.take().expect("the lock is held");
        guard.held = Some(self.untimed.wait(held).unwrap_or_else(PoisonError::into_inner));
    }

    pub fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, span: Duration) -> WaitTimeoutResult {
        let earlier = self.timed.lock().unwrap().replace(shuttle::current::me());
        assert!(earlier.is_none(), "only one timed wait at a time is modelled");
        // Shuttle switches before it unlocks and not after, so no notification slips in between.
        MutexGuard::unlocked(guard, || {
            if self.timed.lock().unwrap().is_some() {
                clock::await_wake(span);
            }
            WaitTimeoutResult(self.timed.lock().unwrap().take().is_some())
        })
    }

    pub fn notify_one(&self) {
        self.untimed.notify_one();
        self.notify_timed();
    }

    pub fn notify_all(&self) {
        self.untimed.notify_all();
        self.notify_timed();
    }

    fn notify_timed(&self) {
        if let Some(task) = self.timed.lock().unwrap().take() {
            clock::wake(task);
        }
    }
}

pub(crate) struct WaitTimeoutResult(bool);

impl WaitTimeoutResult {
    pub fn timed_out(&self) -> bool {
        self.0
    }
}
