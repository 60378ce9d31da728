//! Buffers that start on a cache line.

use std::ops::{Deref, DerefMut};

/// Floats in one cache line.
pub(crate) const LINE: usize = 16;

/// A zeroed, fixed-length `f32` buffer that starts on a cache line.
///
/// The OS commits the pages of a large one only as they are written.
#[derive(Debug, Default)]
pub struct Floats {
    data: Vec<f32>,
    start: usize,
    len: usize,
}

impl Floats {
    /// Allocates `len` zeros.
    pub fn zeros(len: usize) -> Self {
        // An over-aligned allocation would be cleared by hand, which commits every page.
        let data = vec![0.0; len + LINE - 1];
        let start = data.as_ptr().addr().wrapping_neg() / 4 % LINE;
        Self { data, start, len }
    }
}

impl Clone for Floats {
    fn clone(&self) -> Self {
        let mut copy = Self::zeros(self.len);
        copy.copy_from_slice(self);
        copy
    }
}

impl Deref for Floats {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        &self.data[self.start..][..self.len]
    }
}

impl DerefMut for Floats {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.data[self.start..][..self.len]
    }
}

/// Asks the CPU to start loading `data`.
#[inline(always)]
pub(crate) fn prefetch<T>(data: &[T]) {
    for offset in (0..size_of_val(data)).step_by(64) {
        let line = data.as_ptr().cast::<i8>().wrapping_add(offset);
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
}
