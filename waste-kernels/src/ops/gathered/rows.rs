//! Lists of stored rows: loading their channels as floats, and prefetching them.

use crate::backends::isa::Simd;
use crate::formats::kv::{KV_GROUP, KvBits};
use crate::math::widen;
use crate::memory::prefetch;

/// The bytes of a cache line.
const LINE: usize = 64;

/// Some rows to multiply now, and the rows to prefetch meanwhile.
#[derive(Clone, Copy, Debug)]
pub struct Gathered<'a> {
    pub(super) bits: KvBits,
    pub(super) width: usize,
    pub(super) rows: &'a [&'a [u8]],
    pub(super) next: &'a [&'a [u8]],
}

/// Compiles `$body` once for each width of `$rows`, so that its loads do not branch.
macro_rules! for_width {
    ($rows:ident, $body:block) => {
        match $rows.bits {
            KvBits::I8 => for_width!(@at I8, $rows, $body),
            KvBits::F16 => for_width!(@at F16, $rows, $body),
            KvBits::F32 => for_width!(@at F32, $rows, $body),
        }
    };
    (@at $bits:ident, $rows:ident, $body:block) => {{
        let $rows = Gathered { bits: KvBits::$bits, ..$rows };
        $body
    }};
}
pub(super) use for_width;

impl<'a> Gathered<'a> {
    /// The products take `rows`, and prefetch all of `next`. Each row has `width` channels, as
    /// [`Backend::narrow_row`](crate::Backend::narrow_row) stores them at `bits`.
    ///
    /// # Panics
    ///
    /// If one of `rows` has another length.
    #[inline]
    pub fn new(bits: KvBits, width: usize, rows: &'a [&'a [u8]], next: &'a [&'a [u8]]) -> Self {
        assert!(width <= usize::MAX / 4, "the length of a row does not overflow");
        let size = bits.row_bytes(width);
        assert!(rows.iter().all(|row| row.len() == size), "each row has the stored length");
        Self { bits, width, rows, next }
    }

    /// Whether [`vector`](Self::vector) can step through the rows from this channel on. A vector of
    /// bytes must not straddle two scales.
    #[inline(always)]
    pub(super) fn has_vectors_from(self, channel: usize) -> bool {
        self.bits != KvBits::I8 || channel.is_multiple_of(16)
    }

    /// Widens the 16 channels from `first` on.
    ///
    /// # Safety
    ///
    /// `row` must be one of the rows, and have those channels.
    #[inline(always)]
    pub(super) unsafe fn vector<S: Simd>(self, s: S, row: &[u8], first: usize) -> S::V {
        let row = row.as_ptr();
        // SAFETY: `new` checked the row's length, so it has these channels and any scale of theirs.
        unsafe {
            match self.bits {
                KvBits::F32 => s.load(&row.add(4 * first).cast::<[f32; 16]>().read_unaligned()),
                KvBits::F16 => s.load_halves(&*row.add(2 * first).cast()),
                KvBits::I8 => {
                    let scale = row.add(self.width + first / KV_GROUP * 2).cast();
                    s.mul(s.load_signed_bytes(&*row.add(first).cast()), s.splat_half(*scale))
                }
            }
        }
    }

    /// Widens one channel of one of the rows.
    pub(super) fn channel(self, row: &[u8], channel: usize) -> f32 {
        let half = |halves: &[u8], at: usize| widen(halves.as_chunks().0[at]);
        match self.bits {
            KvBits::F32 => f32::from_ne_bytes(row.as_chunks().0[channel]),
            KvBits::F16 => half(row, channel),
            KvBits::I8 => {
                f32::from(row[channel] as i8) * half(&row[self.width..], channel / KV_GROUP)
            }
        }
    }
}

/// A cursor that spreads the prefetches of some rows over a product.
pub(super) struct Prefetcher<'a> {
    row: &'a [u8],
    rest: &'a [&'a [u8]],
    lines_per_round: usize,
}

impl<'a> Prefetcher<'a> {
    #[inline(always)]
    pub fn new(rows: &'a [&'a [u8]], rounds: usize) -> Self {
        // Rows that are not whole lines start inside one, and may reach into one more.
        let len = rows.first().map_or(0, |row| row.len());
        let lines = rows.len() * (len.div_ceil(LINE) + usize::from(!len.is_multiple_of(LINE)));
        Self { row: &[], rest: rows, lines_per_round: lines.div_ceil(rounds.max(1)) }
    }

    #[inline(always)]
    pub fn round(&mut self) {
        for _ in 0..self.lines_per_round {
            if self.row.is_empty() {
                let Some(row) = self.rest.split_off_first() else { return };
                self.row = row;
            }
            prefetch(self.row, 0);
            self.row = &self.row[self.row.len().min(LINE - self.row.as_ptr().addr() % LINE)..];
        }
    }
}
