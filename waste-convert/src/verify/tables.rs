//! Checking the pages of an n-gram table.

use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use crc32fast::Hasher;
use waste_format::{Model, Table, TableEntry, page_crc};
use waste_io::{Access, DirectFile};

/// The most bytes of a table that are read at once.
pub(crate) const RUN_BYTES: usize = 4 << 20;

/// A table whose pages are checked in runs, in any order and by any threads.
pub(crate) struct TableScan {
    table: Table,
    pub file: DirectFile,
    /// For each run that has proved sound, the CRC of its pages' checksums.
    crcs: Vec<OnceLock<Hasher>>,
}

impl TableScan {
    /// Opens the table of `entry` in `dir`, and checks its size and its trailer. Here and below, an
    /// error is a sentence that starts with the file's path.
    pub fn open(dir: &Path, model: &Model, entry: &TableEntry) -> Result<Self, String> {
        let table = Table::open(dir, model, entry).map_err(|error| error.to_string())?;
        let file = DirectFile::open(table.path(), Access::Direct).map_err(|e| e.to_string())?;
        let runs = entry.pages().div_ceil(run_pages(entry));
        Ok(Self { table, file, crcs: (0..runs).map(|_| OnceLock::new()).collect() })
    }

    pub fn runs(&self) -> Range<usize> {
        0..self.crcs.len()
    }

    pub fn run_bytes(&self, run: usize) -> usize {
        let pages = self.pages(run);
        (pages.end - pages.start) as usize * self.table.entry().page_bytes()
    }

    /// Reads a run into `buffer`, which is aligned and has [`RUN_BYTES`], and checks its pages.
    pub fn check_run(&self, run: usize, buffer: &mut [u8]) -> Result<(), String> {
        let (entry, pages) = (self.table.entry(), self.pages(run));
        let (bytes, mut crc) = (&mut buffer[..self.run_bytes(run)], Hasher::new());
        self.file
            .read_exact_at(bytes, entry.page_offset(pages.start))
            .map_err(|e| e.to_string())?;
        for (page, number) in bytes.chunks_exact(entry.page_bytes()).zip(pages) {
            self.table.check_page(page, number).map_err(|error| error.to_string())?;
            crc.update(&page_crc(page).to_le_bytes());
        }
        self.crcs[run].get_or_init(|| crc);
        Ok(())
    }

    /// Checks that the pages are those which the trailer stands for, if every run has proved sound.
    pub fn finish(&self) -> Result<(), String> {
        let mut all = Hasher::new();
        for crc in &self.crcs {
            let Some(crc) = crc.get() else { return Ok(()) };
            all.combine(crc);
        }
        self.table.check_all_pages(all.finalize()).map_err(|error| error.to_string())
    }

    fn pages(&self, run: usize) -> Range<u64> {
        let (entry, run) = (self.table.entry(), run as u64);
        run * run_pages(entry)..entry.pages().min((run + 1) * run_pages(entry))
    }
}

fn run_pages(entry: &TableEntry) -> u64 {
    (RUN_BYTES / entry.page_bytes()) as u64
}
