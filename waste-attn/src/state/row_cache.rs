//! A history whose rows lie one after another, so that they can be gathered or scanned.

use std::ops::Range;

use super::pages::Pages;

/// A history with one row for every `stride` positions, such as an indexer's keys or the entries
/// of compressed attention. Its memory becomes resident only as it fills.
///
/// Row `j` stands for the positions from `j * stride` on, and exists once all of them do.
#[derive(Debug)]
pub struct RowCache {
    floats: Pages,
    width: usize,
    stride: usize,
    context: usize,
    len: usize,
    committed: usize,
}

impl RowCache {
    /// An empty cache for `context` positions, or `None` if the system refuses the memory.
    ///
    /// # Panics
    ///
    /// If `width` or `stride` is 0.
    pub fn new(width: usize, stride: usize, context: usize) -> Option<Self> {
        assert!(width > 0 && stride > 0, "a row has a width, and stands for some positions");
        let floats = Pages::zeros(width.checked_mul((context / stride).max(1))?)?;
        Some(Self { floats, width, stride, context, len: 0, committed: 0 })
    }

    /// Copies the cache, or returns `None` if the system refuses the memory. Only the rows in use
    /// become resident.
    pub fn try_clone(&self) -> Option<Self> {
        let mut copy = Self { floats: Pages::zeros(self.floats.len())?, ..*self };
        let used = self.rows(0..self.rows_within(self.len));
        copy.floats[..used.len()].copy_from_slice(used);
        Some(copy)
    }

    /// The floats of one row.
    pub fn width(&self) -> usize {
        self.width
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

    /// One complete row.
    #[inline]
    pub fn row(&self, row: usize) -> &[f32] {
        self.rows(row..row + 1)
    }

    /// Some complete rows, one after another.
    #[inline]
    pub fn rows(&self, rows: Range<usize>) -> &[f32] {
        assert!(rows.end * self.stride <= self.len, "only complete rows can be read");
        &self.floats[rows.start * self.width..rows.end * self.width]
    }

    /// Adds tentative positions. Returns the numbers of the rows that they complete, which may be
    /// none, and those rows for the caller to fill in.
    pub fn grow(&mut self, positions: usize) -> (Range<usize>, &mut [f32]) {
        assert!(positions <= self.context - self.len, "the positions fit the context");
        let rows = self.rows_within(self.len)..self.rows_within(self.len + positions);
        self.len += positions;
        (rows.clone(), &mut self.floats[rows.start * self.width..rows.end * self.width])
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
