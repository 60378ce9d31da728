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
    /// Allocates `len` zeros, and aborts as a `Vec` does if the system refuses.
    pub fn zeros(len: usize) -> Self {
        Self::within(vec![0.0; len + LINE - 1], len)
    }

    /// Allocates `len` zeros, or returns `None` if the system refuses.
    pub fn try_zeros(len: usize) -> Option<Self> {
        Some(Self::within(bytemuck::try_zeroed_vec(len.checked_add(LINE - 1)?).ok()?, len))
    }

    /// Aligns the buffer within a slightly longer `Vec`. Asking the allocator for the alignment
    /// would make it clear the memory by hand, which commits every page.
    fn within(data: Vec<f32>, len: usize) -> Self {
        let start = data.as_ptr().addr().wrapping_neg() / 4 % LINE;
        Self { data, start, len }
    }

    /// Copies the first `used` floats into a buffer of the same length, with zeros after them.
    /// Returns `None` if the system refuses the memory.
    pub fn try_clone(&self, used: usize) -> Option<Self> {
        let mut copy = Self::try_zeros(self.len)?;
        copy[..used].copy_from_slice(&self[..used]);
        Some(copy)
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
