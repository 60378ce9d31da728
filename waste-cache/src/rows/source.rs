//! What a row reader is told of its tables, and how it fails.

use std::ops::Range;
use std::time::Duration;

/// A key has the row's number in this many bits, and the table's above them.
const ROW_BITS: u32 = 48;

/// Where the rows of some tables are, and how to check them. Each table is a file of pages, and a
/// page holds consecutive rows.
pub trait RowSource {
    /// Why a row is not sound.
    type Error;

    /// Where the page of a row is in the file of its table. Both ends are multiples of 4 KiB.
    fn page(&self, id: RowId) -> Range<u64>;

    /// Checks the page that was read for a row, and returns that row. One that fails is never
    /// delivered.
    fn row<'a>(&self, id: RowId, page: &'a [u8]) -> Result<&'a [u8], Self::Error>;
}

/// Names one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowId {
    /// The number of its table, below 2¹⁶.
    pub table: usize,
    /// Its number in that table, below 2⁴⁸.
    pub row: u64,
}

impl RowId {
    /// A number that sorts by table, and then by row.
    pub(super) fn key(self) -> u64 {
        assert!(self.row >> ROW_BITS == 0 && self.table >> (64 - ROW_BITS) == 0);
        (self.table as u64) << ROW_BITS | self.row
    }

    pub(super) fn of(key: u64) -> Self {
        Self { table: (key >> ROW_BITS) as usize, row: key & ((1 << ROW_BITS) - 1) }
    }
}

/// A row that could not be delivered.
#[derive(Debug, thiserror::Error)]
#[error("row {} of table {}: {fault}", id.row, id.table)]
#[non_exhaustive]
pub struct RowError<E> {
    /// The row.
    pub id: RowId,
    /// What went wrong.
    pub fault: RowFault<E>,
}

/// What went wrong with the read of a row.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RowFault<E> {
    /// The system failed the read, or the file is too short.
    #[error("{0}")]
    Read(waste_io::Error),
    /// The source's check failed.
    #[error("{0}")]
    Damaged(E),
    /// No read ended within this timeout.
    #[error("the disk has not answered for {0:?}")]
    Stalled(Duration),
}
