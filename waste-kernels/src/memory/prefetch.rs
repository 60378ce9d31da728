//! Hints that start a load from memory early.

/// How far ahead [`stream`] prefetches.
const STREAM_DISTANCE: usize = 6 << 10;

/// Prefetches the cache line that lies `ahead` bytes past `at`. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T: ?Sized>(at: &T, ahead: usize) {
    hint::<false, T>(at, ahead);
}

/// As [`prefetch`], but only as far as the second cache.
#[inline(always)]
pub(crate) fn prefetch_far<T: ?Sized>(at: &T, ahead: usize) {
    hint::<true, T>(at, ahead);
}

#[inline(always)]
fn hint<const FAR: bool, T: ?Sized>(at: &T, ahead: usize) {
    let line = std::ptr::from_ref(at).cast::<i8>().wrapping_add(ahead);
    // SAFETY: a prefetch changes nothing and cannot fault, and every x86-64 CPU has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if FAR { _mm_prefetch::<_MM_HINT_T1>(line) } else { _mm_prefetch::<_MM_HINT_T0>(line) }
    }
    // SAFETY: a prefetch changes nothing and cannot fault.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!(
            "prfm pldl{level}keep, [{line}]",
            level = const 1 + FAR as u8,
            line = in(reg) line,
            options(nostack, readonly, preserves_flags),
        );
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

/// Prefetches for a product that reads its weights in order, and has come to `offset` bytes past `at`.
///
/// Hardware prefetchers stop at each 4 KiB page, and miss the short streams of a row's planes. Asking
/// for the nearest cache costs Zen 4 a third of its bandwidth, and so does a distance of 1 KiB.
#[inline(always)]
pub(crate) fn stream<T: ?Sized>(at: &T, offset: usize) {
    prefetch_far(at, offset + STREAM_DISTANCE);
}

/// Weights that are needed next. A kernel prefetches them a line at a time between its products, since
/// a burst of prefetches stalls it as loads would.
#[derive(Clone, Copy, Default)]
pub(crate) struct Upcoming<'a>(pub &'a [u8]);

impl Upcoming<'_> {
    /// Prefetches the next `lines` cache lines, as far as there are any.
    #[inline(always)]
    pub fn prefetch(&mut self, lines: usize) {
        for _ in 0..lines {
            let Some(line) = self.0.split_off(..64) else { return };
            prefetch_far(line, 0);
        }
    }
}
