//! Memory that grows in place and goes back to the system, for the state of attention.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

/// Memory is taken and given back in steps of this size, a multiple of every system's page.
const STEP: usize = 64 << 10;

/// Bytes that grow in place up to a limit. They start on a page.
///
/// It reserves only addresses for the limit, so a long context that is never used costs nothing, even
/// on a system that does not overcommit. A page becomes resident when it is first written. Bytes that
/// it grows by are zero or hold what they held before.
#[derive(Debug)]
pub struct PagedBytes {
    start: NonNull<u8>,
    len: usize,
    /// The bytes from the start that may be read and written, in whole steps.
    committed: usize,
    /// The size of the range of addresses, in whole steps.
    reserved: usize,
}

// SAFETY: it owns its memory alone, as a `Vec` does.
unsafe impl Send for PagedBytes {}
// SAFETY: nothing changes through a shared reference.
unsafe impl Sync for PagedBytes {}

impl PagedBytes {
    /// No bytes yet, with addresses for `limit`. It is `None` if the system refuses those.
    pub fn with_limit(limit: usize) -> Option<Self> {
        let reserved = limit.max(1).checked_next_multiple_of(STEP)?;
        Some(Self { start: system::reserve(reserved)?, len: 0, committed: 0, reserved })
    }

    /// Exactly `len` zeros, unless the system refuses the memory.
    pub fn zeros(len: usize) -> Option<Self> {
        let mut bytes = Self::with_limit(len)?;
        bytes.try_grow(len)?;
        Some(bytes)
    }

    /// Makes it at least `len` bytes long, or returns `None` if the system refuses the memory.
    ///
    /// # Panics
    ///
    /// If that is a page or more past its limit.
    #[must_use]
    pub fn try_grow(&mut self, len: usize) -> Option<()> {
        assert!(len <= self.reserved, "the bytes fit the limit");
        if len > self.committed {
            let end = len.next_multiple_of(STEP);
            // SAFETY: these are whole pages within the reserved range.
            unsafe { system::commit(self.start.add(self.committed), end - self.committed) }?;
            self.committed = end;
        }
        self.len = self.len.max(len);
        Some(())
    }

    /// Makes it at most `len` bytes long, and gives the pages after those back to the system.
    pub fn shrink(&mut self, len: usize) {
        self.len = self.len.min(len);
        let end = self.len.next_multiple_of(STEP);
        if end < self.committed {
            // SAFETY: these are whole pages within the reserved range, and no slice reaches them now.
            unsafe { system::decommit(self.start.add(end), self.committed - end) };
            self.committed = end;
        }
    }
}

impl Deref for PagedBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the first `len` bytes are committed, and the system has initialised them.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for PagedBytes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for PagedBytes {
    fn drop(&mut self) {
        // SAFETY: this is the whole range from `reserve`, and nothing borrows it any more.
        unsafe { system::release(self.start, self.reserved) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_what_stays_and_gives_back_the_rest() {
        let mut bytes = PagedBytes::with_limit(1 << 30).unwrap();
        bytes.try_grow(3 * STEP + 5).unwrap();
        bytes.fill(7);
        bytes.shrink(STEP - 1);
        assert_eq!(*bytes, [7; STEP - 1]);
        bytes.try_grow(4 * STEP).unwrap();
        assert!(bytes[..STEP - 1] == [7; STEP - 1] && bytes[STEP..] == [0; 3 * STEP]);
    }

    #[test]
    fn an_impossible_limit_is_refused() {
        assert!(PagedBytes::with_limit(usize::MAX).is_none());
        assert!(PagedBytes::with_limit(usize::MAX / 4).is_none());
    }
}
