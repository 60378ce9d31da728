//! What an output folder has of each n-gram table.
//!
//! An unfinished table is a partial file with a record beside it. The record is not in the journal,
//! so that both stay together when the folders of several machines are copied into one.

use std::fs;

use waste_format::{Model, Table, TableEntry, TableSealer, write_atomic};

use super::Output;
use crate::Result;

/// What the names of an unfinished table's two files add to its own.
pub(super) const SUFFIXES: [&str; 2] = [".part", ".progress"];

/// The file with the leading pages of an unfinished table.
pub(crate) fn partial_table(entry: &TableEntry) -> String {
    entry.file.clone() + SUFFIXES[0]
}

fn progress_file(entry: &TableEntry) -> String {
    entry.file.clone() + SUFFIXES[1]
}

impl Output {
    /// Whether a table is written.
    pub fn has_table(&self, model: &Model, entry: &TableEntry) -> bool {
        self.size(&entry.file) == entry.bytes() && Table::open(&self.dir, model, entry).is_ok()
    }

    /// The state after the pages of an unfinished table that can be kept. Those may be none.
    pub fn table_progress(&self, entry: &TableEntry) -> TableSealer {
        let path = self.path(&progress_file(entry));
        let is_small = self.size(&progress_file(entry)) < 64;
        let bytes = is_small.then(|| fs::read(path).ok()).flatten().unwrap_or_default();
        let is_there = |sealer: &TableSealer| {
            sealer.pages <= entry.pages()
                && entry.page_offset(sealer.pages) <= self.size(&partial_table(entry))
        };
        decode(&bytes).filter(is_there).unwrap_or_default()
    }

    /// Records that the pages of `sealer` are durably in the partial table.
    pub fn record_table(&self, entry: &TableEntry, sealer: &TableSealer) -> Result<()> {
        Ok(write_atomic(&self.path(&progress_file(entry)), &encode(sealer))?)
    }

    /// Removes both files of an unfinished table.
    pub fn remove_partial_table(&self, entry: &TableEntry) -> Result<()> {
        self.remove(&progress_file(entry))?;
        self.remove(&partial_table(entry))
    }
}

fn encode(sealer: &TableSealer) -> Vec<u8> {
    let crcs = [sealer.salt, sealer.pages_crc].map(u32::to_le_bytes);
    let mut bytes = [&sealer.pages.to_le_bytes(), crcs.as_flattened()].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

fn decode(bytes: &[u8]) -> Option<TableSealer> {
    let (pages, rest) = bytes.split_first_chunk()?;
    let [salt, pages_crc, _] = *rest.as_chunks().0 else { return None };
    let mut sealer = TableSealer::default();
    sealer.pages = u64::from_le_bytes(*pages);
    [sealer.salt, sealer.pages_crc] = [salt, pages_crc].map(u32::from_le_bytes);
    (encode(&sealer) == bytes).then_some(sealer)
}
