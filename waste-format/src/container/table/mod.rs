//! N-gram tables as they are stored: pages of whole rows, and then a trailer.
//!
//! A row is fetched by one aligned read of its page, which carries its own checksum, so a reader
//! holds nothing in memory that grows with the table.

mod entry;
mod format;
mod hash;
mod numpy;
mod sealer;
mod trailer;

use std::path::{Path, PathBuf};

pub(crate) use self::entry::TABLES_VERSION;
pub use self::entry::TableEntry;
pub use self::format::TableFormat;
pub use self::hash::NgramHash;
pub use self::sealer::{TableSealer, page_crc};
use self::trailer::Trailer;
use crate::{Error, Model};

/// The n-gram table of one layer of an open [`Container`](crate::Container).
///
/// To look up a token, take its [`rows`](NgramHash::rows). For each, read the
/// [page](TableEntry::page_of) from [`path`](Self::path), take the [`row`](Self::row) out of it, and
/// [decode](TableFormat::decode) that.
#[derive(Clone, Debug)]
pub struct Table {
    entry: TableEntry,
    path: PathBuf,
    trailer: Trailer,
}

impl Table {
    /// Opens the file of `entry` in `dir`, and checks its size and its trailer.
    pub fn open(dir: &Path, model: &Model, entry: &TableEntry) -> Result<Self, Error> {
        let path = dir.join(&entry.file);
        Ok(Self { trailer: Trailer::read(&path, model, entry)?, entry: entry.clone(), path })
    }

    /// Its layout.
    pub fn entry(&self) -> &TableEntry {
        &self.entry
    }

    /// Its file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What chooses a token's rows.
    pub fn hash(&self) -> &NgramHash {
        &self.trailer.hash
    }

    /// The checksum of the trailer, which stands for the whole file.
    pub fn crc(&self) -> u32 {
        self.trailer.crc
    }

    /// Checks `page`, which was read from the place of the page of `row`, and returns that row's
    /// bytes. They decode to finite values. It allocates only if it fails.
    ///
    /// # Panics
    /// If `page` has not the size of a page.
    pub fn row<'a>(&self, page: &'a [u8], row: u64) -> Result<&'a [u8], Error> {
        let number = self.entry.page_of(row);
        self.check_crc(page, number)?;
        let bytes = &page[self.entry.place_in_page(row)];
        self.check_values(bytes, number).map(|()| bytes)
    }

    /// Checks the page with this number, and every row in it.
    ///
    /// # Panics
    /// If `page` has not the size of a page.
    pub fn check_page(&self, page: &[u8], number: u64) -> Result<(), Error> {
        self.check_crc(page, number)?;
        let mut rows = page.chunks(self.entry.row_bytes()).take(self.entry.rows_per_page());
        rows.try_for_each(|row| self.check_values(row, number))
    }

    /// Compares the trailer with the CRC-32 of every [`page_crc`] in order, as little-endian bytes.
    pub fn check_all_pages(&self, computed: u32) -> Result<(), Error> {
        if computed == self.trailer.pages_crc {
            return Ok(());
        }
        Err(self.damaged("some pages are from another conversion than the rest of the file"))
    }

    fn check_crc(&self, page: &[u8], number: u64) -> Result<(), Error> {
        assert_eq!(page.len(), self.entry.page_bytes(), "not a page of this table");
        if page_crc(page) == sealer::checksum(page, self.entry.layer, self.trailer.salt, number) {
            return Ok(());
        }
        let offset = self.entry.page_offset(number);
        Err(self.damaged(&format!("the page at byte {offset} does not match its checksum")))
    }

    fn check_values(&self, row: &[u8], number: u64) -> Result<(), Error> {
        if self.entry.format.is_finite(row) {
            return Ok(());
        }
        let offset = self.entry.page_offset(number);
        Err(self.damaged(&format!("the page at byte {offset} has a value that is not finite")))
    }

    fn damaged(&self, fault: &str) -> Error {
        damaged(&self.path, fault)
    }
}

fn damaged(path: &Path, fault: &str) -> Error {
    Error::invalid(
        path,
        format!("{fault}; copy the file again, or delete it and repeat the conversion"),
    )
}
