//! The rows that were used lately.

use std::ops::Range;

use waste_io::{AlignedBuf, Error};

/// A row can be in any of this many places, and replaces the one there that was used longest ago.
const WAYS: usize = 8;

/// A set-associative cache of rows. Rows are copied in and out, so none is ever pinned.
pub(super) struct RecentRows {
    entries: Vec<Entry>,
    bytes: AlignedBuf,
    row_bytes: usize,
    clock: u64,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    key: u64,
    /// The clock at its last use, or 0 if the entry is empty.
    used: u64,
}

impl RecentRows {
    /// The memory that each row of `row_bytes` takes.
    pub fn memory_per_row(row_bytes: usize) -> usize {
        row_bytes + size_of::<Entry>()
    }

    /// A cache of at most `rows`, which may be 0.
    pub fn new(rows: usize, row_bytes: usize) -> Result<Self, Error> {
        let rows = rows / WAYS * WAYS;
        let bytes = AlignedBuf::zeroed(rows * row_bytes)?;
        Ok(Self { entries: vec![Entry::default(); rows], bytes, row_bytes, clock: 0 })
    }

    /// The places in which the row with `key` can be.
    fn set(&self, key: u64) -> Range<usize> {
        let (mixed, sets) = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15), self.entries.len() / WAYS);
        let first = ((u128::from(mixed) * sets as u128) >> 64) as usize * WAYS;
        first..self.entries.len().min(first + WAYS)
    }

    pub fn get(&mut self, key: u64) -> Option<&[u8]> {
        let holds = |entry: Entry| entry.used > 0 && entry.key == key;
        let place = self.set(key).find(|&place| holds(self.entries[place]))?;
        Some(self.touch(place, key))
    }

    /// Adds a row that the cache does not hold.
    pub fn insert(&mut self, key: u64, row: &[u8]) {
        if let Some(place) = self.set(key).min_by_key(|&place| self.entries[place].used) {
            self.touch(place, key).copy_from_slice(row);
        }
    }

    fn touch(&mut self, place: usize, key: u64) -> &mut [u8] {
        self.clock += 1;
        self.entries[place] = Entry { key, used: self.clock };
        &mut self.bytes[place * self.row_bytes..][..self.row_bytes]
    }
}
