//! The rows of the last few positions.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use waste_kernels::{Backend, KvBits, PagedBytes};

use super::stored::convert_row;

/// A row for each of the last `window` positions of a sequence: a sliding window, the tokens of an
/// unfinished block, or the earlier inputs of a convolution. It cannot go back to an earlier length.
///
/// New tokens read what came before them from here, and each other from the caller's own buffer.
/// They are [added](Self::extend) afterwards.
///
/// The rows lie in a ring that is a little longer than the window. A few tentative tokens therefore
/// overwrite nothing that the committed ones need. Before more of them would, the ring is copied.
#[derive(Debug)]
pub struct RowWindow {
    /// Each position is in the slot that is its remainder by the number of slots.
    ring: PagedBytes,
    /// The ring as of the last commit, if `has_backup`.
    backup: PagedBytes,
    has_backup: bool,
    bits: KvBits,
    width: usize,
    window: usize,
    slots: usize,
    len: usize,
    committed: usize,
}

impl RowWindow {
    /// The most tentative positions that [`commit_all_but`](Self::commit_all_but) can forget.
    pub const SLACK: usize = 16;

    /// An empty window over a sequence of at most `context` positions, or `None` if the system
    /// refuses the memory.
    ///
    /// # Panics
    ///
    /// If `width` is 0.
    pub fn new(width: usize, window: usize, context: usize, bits: KvBits) -> Option<Self> {
        assert!(width > 0, "a row has a width");
        let slots = Self::slots(window, context);
        let zeros = || PagedBytes::zeros(bits.row_bytes(width).checked_mul(slots)?);
        let (ring, backup, has_backup) = (zeros()?, zeros()?, false);
        Some(Self { ring, backup, has_backup, bits, width, window, slots, len: 0, committed: 0 })
    }

    fn slots(window: usize, context: usize) -> usize {
        window.saturating_add(Self::SLACK).min(context).max(1)
    }

    /// The most bytes that a window takes.
    pub fn bytes(width: usize, window: usize, context: usize, bits: KvBits) -> usize {
        let slots = Self::slots(window, context);
        let copies = if slots < context { 2 } else { 1 };
        copies * bits.row_bytes(width) * slots
    }

    /// Copies the window, or returns `None` if the system refuses the memory.
    pub fn try_clone(&self) -> Option<Self> {
        let zeros = || PagedBytes::zeros(self.ring.len());
        let mut copy = Self { ring: zeros()?, backup: zeros()?, ..*self };
        copy.ring.copy_from_slice(&self.ring);
        if self.has_backup {
            copy.backup.copy_from_slice(&self.backup);
        }
        Some(copy)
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

    /// The length of the sequence, tentative tokens included.
    pub fn positions(&self) -> usize {
        self.len
    }

    /// The positions that it holds of a sequence of `len`.
    #[inline]
    pub fn held(&self, len: usize) -> Range<usize> {
        len.saturating_sub(self.window)..len
    }

    /// The row of a position that is [held](Self::held) of the sequence so far.
    ///
    /// # Panics
    ///
    /// If its rows are narrower than `f32`.
    #[inline]
    pub fn row(&self, position: usize) -> &[f32] {
        assert_eq!(self.bits, KvBits::F32);
        cast_slice(self.stored(position))
    }

    /// As [`row`](Self::row), as it is stored.
    #[inline]
    pub(crate) fn stored(&self, position: usize) -> &[u8] {
        assert!(self.held(self.len).contains(&position), "the position is in the window");
        &self.ring[self.slot(position)]
    }

    /// Copies one row to `out`, which has [`row_bytes`](Self::row_bytes). Its position must be
    /// [held](Self::held) of the committed sequence or of the tentative one.
    pub fn read_stored(&self, position: usize, out: &mut [u8]) {
        let ring = if self.has_backup { &self.backup } else { &self.ring };
        match self.held(self.committed).contains(&position) {
            true => out.copy_from_slice(&ring[self.slot(position)]),
            false => out.copy_from_slice(self.stored(position)),
        }
    }

    /// Adds a tentative position for each of `rows`, which lie one after another.
    pub fn extend(&mut self, rows: &[f32]) {
        let (backend, bits, width) = (Backend::best(), self.bits, self.width);
        assert!(rows.len().is_multiple_of(width), "whole rows");
        self.extend_stored(rows.len() / width, |number, row| {
            backend.narrow_row(bits, &rows[number * width..][..width], row);
        });
    }

    /// Adds `count` tentative positions. `fill` is given the number of a new row, from 0, and writes
    /// that row. It is called only for those that stay in the ring.
    ///
    /// # Panics
    ///
    /// If its rows are narrower than `f32`.
    pub fn extend_with(&mut self, count: usize, mut fill: impl FnMut(usize, &mut [f32])) {
        assert_eq!(self.bits, KvBits::F32);
        self.extend_stored(count, |number, row| fill(number, cast_slice_mut(row)));
    }

    /// As [`extend_with`](Self::extend_with), where `fill` writes each row as it is stored.
    pub(crate) fn extend_stored(&mut self, count: usize, mut fill: impl FnMut(usize, &mut [u8])) {
        let (first, end, needed) = (self.len, self.len + count, self.held(self.committed));
        if !needed.is_empty() && end > needed.start + self.slots && !self.has_backup {
            self.backup.copy_from_slice(&self.ring);
            self.has_backup = true;
        }
        for position in first.max(end.saturating_sub(self.slots))..end {
            let slot = self.slot(position);
            fill(position - first, &mut self.ring[slot]);
        }
        self.len = end;
    }

    /// Where a position lies in the ring.
    #[inline]
    fn slot(&self, position: usize) -> Range<usize> {
        let start = position % self.slots * self.row_bytes();
        start..start + self.row_bytes()
    }

    /// Makes it the window of a committed sequence of `len`. `fill` gives each position that is
    /// [held](Self::held), oldest first, stored at the width `from`. If that fails, the window is left
    /// empty.
    pub fn restore_stored<E>(
        &mut self,
        len: usize,
        from: KvBits,
        mut fill: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.clear();
        let mut row = vec![0; from.row_bytes(self.width)];
        for position in self.held(len) {
            fill(&mut row)?;
            let slot = self.slot(position);
            convert_row(self.width, (from, &row), (self.bits, &mut self.ring[slot]));
        }
        (self.len, self.committed) = (len, len);
        Ok(())
    }

    /// Adds `count` tentative positions. `fill` gives the stored form of each that is then
    /// [held](Self::held), oldest first. If that fails, they must be rolled back.
    pub fn restore_tentative<E>(
        &mut self,
        count: usize,
        mut fill: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let first = self.len;
        self.extend_stored(count, |_, _| {});
        (self.held(self.len).start.max(first)..self.len).try_for_each(|position| {
            let slot = self.slot(position);
            fill(&mut self.ring[slot])
        })
    }

    /// Keeps the positions added so far.
    pub fn commit(&mut self) {
        self.commit_all_but(0);
    }

    /// Forgets the last `count` tentative positions, at most [`SLACK`](Self::SLACK), and keeps the rest.
    pub fn commit_all_but(&mut self, count: usize) {
        assert!(count <= Self::SLACK.min(self.len - self.committed));
        self.len -= count;
        (self.committed, self.has_backup) = (self.len, false);
    }

    /// Forgets the positions added since the last commit.
    pub fn roll_back(&mut self) {
        if std::mem::take(&mut self.has_backup) {
            std::mem::swap(&mut self.ring, &mut self.backup);
        }
        self.len = self.committed;
    }

    /// Forgets every position.
    pub fn clear(&mut self) {
        (self.len, self.committed, self.has_backup) = (0, 0, false);
    }
}
