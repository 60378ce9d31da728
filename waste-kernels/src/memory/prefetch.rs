//! Hints that start a load from memory early.

/// Prefetches the cache line that lies `ahead` bytes past `at`. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T: ?Sized>(at: &T, ahead: usize) {
    let line = std::ptr::from_ref(at).cast::<i8>().wrapping_add(ahead);
    // SAFETY: a prefetch changes nothing and cannot fault, and every x86-64 CPU has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line);
    }
    // SAFETY: a prefetch changes nothing and cannot fault.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    let _ = line;
}

/// Prefetches all of `data`.
#[inline(always)]
pub(crate) fn prefetch_all<T>(data: &[T]) {
    for offset in (0..size_of_val(data)).step_by(64) {
        prefetch(data, offset);
    }
}
