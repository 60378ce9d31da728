//! Reserving and committing pages on Linux and macOS. Pages without access count against no limit
//! on committed memory.

use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

pub fn reserve(len: usize) -> Option<NonNull<u8>> {
    // SAFETY: the system chooses the address, so nothing is replaced.
    let start =
        unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE) };
    NonNull::new(start.ok()?.cast())
}

/// # Safety
///
/// The range must be whole pages of one from [`reserve`].
pub unsafe fn commit(start: NonNull<u8>, len: usize) -> Option<()> {
    let start = start.as_ptr().cast();
    // A huge page would be resident long before it is used.
    #[cfg(target_os = "linux")]
    // SAFETY: the advice changes no contents. A kernel without huge pages declines it.
    let _ = unsafe { mm::madvise(start, len, mm::Advice::LinuxNoHugepage) };
    // SAFETY: the caller owns these pages.
    unsafe { mm::mprotect(start, len, MprotectFlags::READ | MprotectFlags::WRITE) }.ok()
}

/// Maps fresh pages over the range. Unlike `madvise`, that frees the old ones at once on macOS too.
///
/// # Safety
///
/// The range must be whole pages of one from [`reserve`], and nothing may refer to them.
pub unsafe fn decommit(start: NonNull<u8>, len: usize) {
    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
    // SAFETY: the caller owns these pages, and has no more use for their contents.
    let _ = unsafe { mm::mmap_anonymous(start.as_ptr().cast(), len, ProtFlags::empty(), flags) };
}

/// # Safety
///
/// The range must be a whole one from [`reserve`], and nothing may refer to it.
pub unsafe fn release(start: NonNull<u8>, len: usize) {
    // SAFETY: the caller owns the range. A failure only leaks it.
    let _ = unsafe { mm::munmap(start.as_ptr().cast(), len) };
}
