//! Reserving and committing pages on Windows.

use std::ptr::{self, NonNull};

use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_NOACCESS, PAGE_READWRITE,
    VirtualAlloc, VirtualFree,
};

pub fn reserve(len: usize) -> Option<NonNull<u8>> {
    // SAFETY: the system chooses the address, so nothing is replaced.
    NonNull::new(unsafe { VirtualAlloc(ptr::null(), len, MEM_RESERVE, PAGE_NOACCESS) }.cast())
}

/// # Safety
///
/// The range must be whole pages of one from [`reserve`].
pub unsafe fn commit(start: NonNull<u8>, len: usize) -> Option<()> {
    // SAFETY: the caller owns these pages.
    let start = unsafe { VirtualAlloc(start.as_ptr().cast(), len, MEM_COMMIT, PAGE_READWRITE) };
    (!start.is_null()).then_some(())
}

/// # Safety
///
/// The range must be whole pages of one from [`reserve`], and nothing may refer to them.
pub unsafe fn decommit(start: NonNull<u8>, len: usize) {
    // SAFETY: the caller owns these pages, and has no more use for their contents.
    unsafe { VirtualFree(start.as_ptr().cast(), len, MEM_DECOMMIT) };
}

/// # Safety
///
/// The range must be a whole one from [`reserve`], and nothing may refer to it.
pub unsafe fn release(start: NonNull<u8>, _len: usize) {
    // SAFETY: the caller owns the range.
    unsafe { VirtualFree(start.as_ptr().cast(), 0, MEM_RELEASE) };
}
