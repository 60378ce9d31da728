//! Page-aligned memory straight from the system.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{fmt, slice};

use super::sys;
use crate::{ALIGN, Error};

/// Zeroed bytes that start on a multiple of [`ALIGN`].
///
/// Pages become resident when first written, and never more of them than cover the length. On
/// Linux, every whole 2 MiB asks for a transparent huge page.
pub struct AlignedBuf {
    start: NonNull<u8>,
    len: usize,
    /// The memory behind the buffer, which the parts of a split buffer share. An empty buffer has
    /// none.
    mapping: Option<Arc<sys::Mapping>>,
}

// SAFETY: no other buffer overlaps this one's bytes, so it owns them as a `Box<[u8]>` would.
unsafe impl Send for AlignedBuf {}
// SAFETY: a shared reference gives read access only.
unsafe impl Sync for AlignedBuf {}

impl AlignedBuf {
    /// Reserves `len` zero bytes.
    pub fn zeroed(len: usize) -> Result<Self, Error> {
        if len == 0 {
            return Ok(Self::default());
        }
        let mapping = match isize::try_from(len) {
            Ok(_) => sys::Mapping::new(len),
            Err(_) => Err(std::io::ErrorKind::OutOfMemory.into()),
        };
        let mapping = mapping.map_err(|cause| Error::Allocate { bytes: len, cause })?;
        Ok(Self { start: mapping.start(), len, mapping: Some(Arc::new(mapping)) })
    }

    /// Makes every page resident and keeps it out of swap until the memory is freed. After a
    /// failure the buffer is still usable.
    pub fn lock(&self) -> Result<(), Error> {
        let Some(mapping) = &self.mapping else { return Ok(()) };
        mapping.lock(self.start, self.len).map_err(|cause| Error::Lock { bytes: self.len, cause })
    }

    /// Gives the pages of `buffers` back to the system, which also unlocks them. The buffers stay
    /// usable, and then hold any bytes. A page that is larger than [`ALIGN`] goes only if it lies wholly
    /// in buffers that follow each other, both here and in memory.
    pub fn discard<'a>(buffers: impl IntoIterator<Item = &'a mut Self>) {
        // SAFETY: every byte of a run is in a buffer that is borrowed mutably, or is padding.
        Self::for_runs(buffers, |mapping, start, len| unsafe { mapping.discard(start, len) });
    }

    /// Lets buffers that were [discarded](Self::discard) have huge pages again, and with `lock` tries
    /// to [lock](Self::lock) them.
    pub fn reuse<'a>(buffers: impl IntoIterator<Item = &'a mut Self>, lock: bool) {
        Self::for_runs(buffers, |mapping, start, len| {
            mapping.allow_huge_pages(start, len);
            if lock {
                // A refusal costs only speed, as it does at first.
                let _ = mapping.lock(start, len);
            }
        });
    }

    /// Calls `work` with each run of adjacent buffers. A run includes the padding up to the next
    /// multiple of [`ALIGN`], in which no buffer can start.
    fn for_runs<'a>(
        buffers: impl IntoIterator<Item = &'a mut Self>,
        work: impl Fn(&sys::Mapping, NonNull<u8>, usize),
    ) {
        let run_of = |buffer: &'a mut Self| {
            let mapping = buffer.mapping.as_deref().filter(|_| buffer.len > 0)?;
            Some((mapping, buffer.start, buffer.len.next_multiple_of(ALIGN)))
        };
        let mut runs = buffers.into_iter().filter_map(run_of).peekable();
        while let Some((mapping, start, mut len)) = runs.next() {
            while let Some((_, _, more)) = runs.next_if(|&(other, next, _)| {
                ptr::eq(other, mapping) && next.addr().get() == start.addr().get() + len
            }) {
                len += more;
            }
            work(mapping, start, len);
        }
    }

    /// Cuts the buffer into as many whole pieces of `len` bytes as fit, each starting on the next
    /// multiple of [`ALIGN`]. The pieces can go to different threads, and the memory is freed with
    /// the last of them.
    ///
    /// # Panics
    /// If `len` is 0.
    pub fn split(self, len: usize) -> impl ExactSizeIterator<Item = Self> {
        assert!(len > 0, "pieces cannot be empty");
        let stride = len.checked_next_multiple_of(ALIGN).unwrap_or(usize::MAX);
        let count = self.len.checked_sub(len).map_or(0, |rest| rest / stride + 1);
        (0..count).map(move |piece| Self {
            // SAFETY: `count` keeps `piece * stride + len` within the buffer.
            start: unsafe { self.start.add(piece * stride) },
            len,
            mapping: self.mapping.clone(),
        })
    }

    /// Cuts off the first `len` bytes, a multiple of [`ALIGN`].
    pub(crate) fn take_front(&mut self, len: usize) -> Self {
        assert!(len <= self.len && len.is_multiple_of(ALIGN));
        let front = Self { start: self.start, len, mapping: self.mapping.clone() };
        // SAFETY: `len` is within the buffer, or at its end.
        self.start = unsafe { self.start.add(len) };
        self.len -= len;
        front
    }

    /// Undoes [`take_front`](Self::take_front). Either part may be empty.
    pub(crate) fn join(mut self, next: Self) -> Self {
        if self.len == 0 {
            return next;
        }
        let is_shared =
            self.mapping.as_ref().map(Arc::as_ptr) == next.mapping.as_ref().map(Arc::as_ptr);
        assert!(next.len == 0 || (is_shared && self.as_ptr_range().end == next.as_ptr()));
        self.len += next.len;
        self
    }
}

impl Default for AlignedBuf {
    /// An empty buffer, which allocates nothing.
    fn default() -> Self {
        let start = const { NonNull::new(ptr::without_provenance_mut(ALIGN)).unwrap() };
        Self { start, len: 0, mapping: None }
    }
}

impl Deref for AlignedBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is empty, or initialised memory that `mapping` keeps alive.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for AlignedBuf {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and no other buffer overlaps the range.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for AlignedBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for AlignedBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AlignedBuf({} bytes)", self.len)
    }
}
