//! A history whose rows lie one after another, so that they can be gathered or scanned.

use std::ops::Range;

use waste_kernels::{Backend, KvBits, PagedBytes};

use super::stored::convert_row;

/// A history with one row for every `stride` positions, such as an indexer's keys or the entries
/// of compressed attention. It takes memory only as it fills.
///
/// Row `j` stands for the positions from `j * stride` on, and exists once all of them do.
#[derive(Debug)]
pub struct RowCache {
    bytes: PagedBytes,
    bits: KvBits,
    width: usize,
    stride: usize,
    context: usize,
    len: usize,
    committed: usize,
}

impl RowCache {
    /// An empty cache for `context` positions, or `None` if the system refuses the addresses.
    ///
    /// # Panics
    ///
    /// If `width` or `stride` is 0.
    pub fn new(width: usize, stride: usize, context: usize, bits: KvBits) -> Option<Self> {
        assert!(width > 0 && stride > 0, "a row has a width, and stands for some positions");
        let bytes = PagedBytes::with_limit(bits.row_bytes(width).checked_mul(context / stride)?)?;
        Some(Self { bytes, bits, width, stride, context, len: 0, committed: 0 })
    }

    /// Copies the cache, or returns `None` if the system refuses the memory. The copy has room only
    /// for the rows in use.
    pub fn try_clone(&self) -> Option<Self> {
        let empty = Self::new(self.width, self.stride, self.context, self.bits)?;
        let mut copy = Self { bytes: empty.bytes, ..*self };
        copy.try_reserve(self.len)?;
        copy.bytes.copy_from_slice(&self.bytes[..self.bytes_within(self.len)]);
        Some(copy)
    }

    /// Makes room for this many positions in all, or for the context if that is less. Returns `None`
    /// if the system refuses the memory.
    #[must_use]
    pub fn try_reserve(&mut self, positions: usize) -> Option<()> {
        self.bytes.try_grow(self.bytes_within(positions.min(self.context)))
    }

    /// Gives back the memory that lies past the last position, tentative or not.
    pub fn shrink_to_fit(&mut self) {
        self.bytes.shrink(self.bytes_within(self.len));
    }

    /// The channels of one row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// How its rows are stored.
    pub fn bits(&self) -> KvBits {
        self.bits
    }

    /// The bytes of one stored row.
    #[inline]
    pub fn row_bytes(&self) -> usize {
        self.bits.row_bytes(self.width)
    }

    /// The positions that one row stands for.
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// The length of the sequence, tentative tokens included.
    pub fn positions(&self) -> usize {
        self.len
    }

    /// The number of rows that a sequence of so many positions has completed. The token at position
    /// `t` may see `rows_within(t + 1)` of them, however many tokens have been added after it.
    #[inline]
    pub fn rows_within(&self, positions: usize) -> usize {
        positions / self.stride
    }

    fn bytes_within(&self, positions: usize) -> usize {
        self.rows_within(positions) * self.row_bytes()
    }

    /// The numbers of the rows that so many more positions would complete.
    pub fn next_rows(&self, positions: usize) -> Range<usize> {
        self.rows_within(self.len)..self.rows_within(self.len + positions)
    }

    /// One complete row, as it is stored.
    #[inline]
    pub(crate) fn stored(&self, row: usize) -> &[u8] {
        assert!((row + 1) * self.stride <= self.len, "only complete rows can be read");
        &self.bytes[row * self.row_bytes()..][..self.row_bytes()]
    }

    /// All complete rows, one after another.
    pub(crate) fn all_stored(&self) -> &[u8] {
        &self.bytes[..self.bytes_within(self.len)]
    }

    /// Copies one complete row to `out`, which has [`row_bytes`](Self::row_bytes).
    pub fn read_stored(&self, row: usize, out: &mut [u8]) {
        out.copy_from_slice(self.stored(row));
    }

    /// Widens the complete rows from `first` on into `out`, one after another.
    pub fn read(&self, first: usize, out: &mut [f32]) {
        let backend = Backend::best();
        for (out, row) in out.chunks_mut(self.width).zip(first..) {
            backend.widen_row(self.bits, self.stored(row), out);
        }
    }

    /// Adds tentative positions. `rows` has the [rows that they complete](Self::next_rows), which may
    /// be none.
    ///
    /// # Panics
    ///
    /// If the system refuses memory that was not [reserved](Self::try_reserve).
    pub fn extend(&mut self, positions: usize, rows: &[f32]) {
        assert_eq!(rows.len(), self.next_rows(positions).len() * self.width);
        let (backend, bits, size) = (Backend::best(), self.bits, self.row_bytes());
        for (row, stored) in rows.chunks(self.width).zip(self.grow(positions).chunks_mut(size)) {
            backend.narrow_row(bits, row, stored);
        }
    }

    /// Adds one tentative position. `row` is the row that it completes, stored at the width `from`,
    /// and is empty if it completes none.
    ///
    /// # Panics
    ///
    /// If the system refuses memory that was not [reserved](Self::try_reserve).
    pub fn push_stored(&mut self, row: &[u8], from: KvBits) {
        let (bits, width) = (self.bits, self.width);
        assert_eq!(row.len(), self.next_rows(1).len() * from.row_bytes(width));
        if let stored @ [_, ..] = self.grow(1) {
            convert_row(width, (from, row), (bits, stored));
        }
    }

    /// Adds tentative positions, and returns the rows that they complete for the caller to fill in.
    pub(crate) fn grow(&mut self, positions: usize) -> &mut [u8] {
        assert!(positions <= self.context - self.len, "the positions fit the context");
        self.try_reserve(self.len + positions).expect("the system has memory for the rows");
        let added = self.bytes_within(self.len)..self.bytes_within(self.len + positions);
        self.len += positions;
        &mut self.bytes[added]
    }

    /// Keeps the positions added so far.
    pub fn commit(&mut self) {
        self.committed = self.len;
    }

    /// Forgets the positions added since the last commit.
    pub fn roll_back(&mut self) {
        self.len = self.committed;
    }

    /// Keeps at most the first `positions` that are committed.
    pub fn truncate(&mut self, positions: usize) {
        self.committed = self.committed.min(positions);
        self.roll_back();
    }
}
