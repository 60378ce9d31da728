//! The KV cache of a sliding window.

use std::ops::Range;

use waste_kernels::KvBits;

use super::{BLOCK, KvCache, KvShape};

/// The KV cache of one layer and one sequence, where a token sees only the last few positions.
/// Its size does not depend on the number of tokens, so it cannot go back to an earlier one.
///
/// The positions lie in a ring that is a little longer than the window. A few tentative tokens
/// therefore overwrite nothing that the committed ones need. Before more of them would, the ring
/// is copied.
#[derive(Debug)]
pub struct WindowCache {
    /// Each position is in the slot that is its remainder by the number of slots.
    ring: KvCache,
    /// The ring as of the last commit, if tentative tokens have overwritten that. Otherwise empty.
    backup: KvCache,
    window: usize,
    context: usize,
    len: usize,
    committed: usize,
}

impl WindowCache {
    /// The most tentative positions that [`commit_all_but`](Self::commit_all_but) can forget.
    pub const SLACK: usize = BLOCK;

    /// An empty cache for `context` positions, or `None` if the system refuses the memory.
    ///
    /// # Panics
    ///
    /// If `window` is 0.
    pub fn new(shape: KvShape, window: usize, context: usize) -> Option<Self> {
        assert!(window > 0, "a token sees itself");
        let slots = Self::slots(window, context);
        let (mut ring, backup) = (KvCache::new(shape, slots)?, KvCache::new(shape, slots)?);
        ring.try_reserve(slots)?;
        ring.grow(slots);
        Self { ring, backup, window, context, len: 0, committed: 0 }.with_room_for_backup()
    }

    fn with_room_for_backup(mut self) -> Option<Self> {
        let slots = self.ring.slots();
        if slots < self.context {
            self.backup.try_reserve(slots)?;
        }
        Some(self)
    }

    fn slots(window: usize, context: usize) -> usize {
        window.saturating_add(Self::SLACK).min(context).next_multiple_of(BLOCK)
    }

    /// The slots of the ring and, if it can ever be overwritten, of its backup.
    fn all_slots(window: usize, context: usize) -> usize {
        let slots = Self::slots(window, context);
        if slots < context { 2 * slots } else { slots }
    }

    /// The most bytes that a cache takes.
    pub fn bytes(shape: KvShape, window: usize, context: usize) -> usize {
        KvCache::bytes(shape, Self::all_slots(window, context))
    }

    /// The most numbers that a cache has room for, if each position has `width`.
    pub fn floats(width: usize, window: usize, context: usize) -> usize {
        KvCache::floats(width, Self::all_slots(window, context))
    }

    /// Copies the cache, or returns `None` if the system refuses the memory.
    pub fn try_clone(&self) -> Option<Self> {
        Self { ring: self.ring.try_clone()?, backup: self.backup.try_clone()?, ..*self }
            .with_room_for_backup()
    }

    /// How it lays out a position.
    pub fn shape(&self) -> KvShape {
        self.ring.shape()
    }

    /// The length of the sequence, tentative tokens included.
    pub fn positions(&self) -> usize {
        self.len
    }

    /// The numbers of one position.
    pub fn position_floats(&self) -> usize {
        self.ring.position_floats()
    }

    /// The bytes of one position's stored form.
    pub fn position_bytes(&self) -> usize {
        self.ring.position_bytes()
    }

    /// The positions that it holds of a sequence of `len`.
    pub fn held(&self, len: usize) -> Range<usize> {
        len.saturating_sub(self.window)..len
    }

    /// Copies one position to `out`, as [`KvCache::read`] does. It must be [held](Self::held) of the
    /// committed sequence or of the tentative one.
    pub fn read(&self, position: usize, out: &mut [f32]) {
        self.ring_with(position).read(position % self.ring.slots(), out);
    }

    /// Like [`read`](Self::read), in the form of [`KvCache::read_stored`].
    pub fn read_stored(&self, position: usize, out: &mut [u8]) {
        self.ring_with(position).read_stored(position % self.ring.slots(), out);
    }

    fn ring_with(&self, position: usize) -> &KvCache {
        let is_committed = self.held(self.committed).contains(&position);
        assert!(is_committed || self.held(self.len).contains(&position));
        if is_committed && self.has_backup() { &self.backup } else { &self.ring }
    }

    /// Makes it the cache of a committed sequence of `len`. `fill` gives each position that is
    /// [held](Self::held), oldest first. If that fails, the cache is left empty.
    pub fn restore<E>(
        &mut self,
        len: usize,
        mut fill: impl FnMut(&mut [f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut values = vec![0.0; self.position_floats()];
        self.restore_slots(len, |ring, slot| fill(&mut values).map(|()| ring.write(slot, &values)))
    }

    /// Like [`restore`](Self::restore), from the stored forms of a cache of the width `from`.
    pub fn restore_stored<E>(
        &mut self,
        len: usize,
        from: KvBits,
        mut fill: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut stored = vec![0; self.shape().bits(from).position_bytes()];
        self.restore_slots(len, |ring, slot| {
            fill(&mut stored).map(|()| ring.write_stored(slot, &stored, from))
        })
    }

    fn restore_slots<E>(
        &mut self,
        len: usize,
        mut write: impl FnMut(&mut KvCache, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        assert!(len <= self.context);
        self.clear();
        let slots = self.ring.slots();
        self.held(len).try_for_each(|position| write(&mut self.ring, position % slots))?;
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
        let (first, end) = (self.len, self.len + count);
        while self.len < end {
            self.grow(end - self.len);
        }
        let (mut stored, bits) = (vec![0; self.position_bytes()], self.shape().bits);
        (self.held(end).start.max(first)..end).try_for_each(|position| {
            let slot = position % self.ring.slots();
            fill(&mut stored).map(|()| self.ring.write_stored(slot, &stored, bits))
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
        self.committed = self.len;
        self.backup.clear();
    }

    /// Forgets the positions added since the last commit.
    pub fn roll_back(&mut self) {
        if self.has_backup() {
            std::mem::swap(&mut self.ring, &mut self.backup);
            self.backup.clear();
        }
        self.len = self.committed;
    }

    /// Forgets every position.
    pub fn clear(&mut self) {
        (self.len, self.committed) = (0, 0);
        self.backup.clear();
    }

    pub(crate) fn window(&self) -> usize {
        self.window
    }

    /// Adds up to `wanted` tentative positions: as many as overwrite nothing that the first of them
    /// sees. Returns them, and the ring for the caller to fill them in.
    pub(crate) fn grow(&mut self, wanted: usize) -> (Range<usize>, &mut KvCache) {
        assert!(self.len + wanted <= self.context);
        let slots = self.ring.slots();
        let added = self.len..(self.len + wanted).min(self.held(self.len).start + slots);
        let overwrites = self.committed > 0 && added.end > self.held(self.committed).start + slots;
        if overwrites && !self.has_backup() {
            self.backup.copy_from(&self.ring);
        }
        self.len = added.end;
        (added, &mut self.ring)
    }

    fn has_backup(&self) -> bool {
        self.backup.positions() > 0
    }
}
