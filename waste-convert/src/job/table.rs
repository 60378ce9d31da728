//! Writing an n-gram table, which is too large to start again after an interruption.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;

use waste_format::{NgramHash, TableEntry, TableSealer, sync_file};

use super::output::{Output, partial_table};
use crate::encode::ConversionContext;
use crate::encode::table::encode;
use crate::source::{Span, TableSource, Weights};
use crate::{Error, Result};

/// A table is read, encoded and written in chunks of at most this many stored bytes.
const CHUNK_BYTES: usize = 8 << 20;
/// A small table gets smaller chunks, so that it has this many and keeps all connections busy.
const MIN_CHUNKS: u64 = 32;
/// The file is synced, and its progress recorded, after this many chunks.
const RECORD_CHUNKS: usize = 24;

/// The rows of each chunk from the page `first` on. All but the last are whole pages.
fn chunks(entry: &TableEntry, first: u64) -> impl Iterator<Item = Range<u64>> + use<> {
    let pages = (entry.pages() / MIN_CHUNKS).clamp(1, (CHUNK_BYTES / entry.page_bytes()) as u64);
    let (per_page, rows) = (entry.rows_per_page() as u64, entry.rows);
    let starts = (first * per_page..rows).step_by((pages * per_page) as usize);
    starts.map(move |start| start..rows.min(start + pages * per_page))
}

/// The reads that [`write()`] expects, if it goes on from the page `first`.
pub(super) fn reads(entry: &TableEntry, source: &TableSource, first: u64) -> Vec<Span> {
    chunks(entry, first).flat_map(|rows| source.spans(rows)).collect()
}

/// Writes the pages that follow those of `sealer`, then the trailer, and gives the file its final
/// name. Whatever stops it, the pages so far are kept for the next run.
pub(super) fn write(
    cx: &mut ConversionContext,
    output: &Output,
    entry: &TableEntry,
    hash: &NgramHash,
    sealer: TableSealer,
) -> Result<()> {
    let mut file = TableFile::open(output, entry, sealer)?;
    if let Err(error) = write_pages(cx, &mut file) {
        // If the disk is what failed, an earlier record stands.
        let _ = file.record();
        return Err(error);
    }
    file.finish(hash)
}

fn write_pages(cx: &mut ConversionContext, file: &mut TableFile) -> Result<()> {
    let entry = file.entry;
    let (mut pages, mut previous) = (Vec::new(), Vec::new());
    for (number, rows) in chunks(entry, file.sealer.pages).enumerate() {
        let count = (rows.end - rows.start) as usize;
        let pieces = next_pieces(cx, count * entry.width)?;
        pages.resize(count.div_ceil(entry.rows_per_page()) * entry.page_bytes(), 0);
        let (written, encoded) =
            cx.pool.join(|| file.append(&mut previous), || encode(entry, &pieces, &mut pages));
        written.and(encoded)?;
        std::mem::swap(&mut pages, &mut previous);
        if (number + 1).is_multiple_of(RECORD_CHUNKS) {
            file.record()?;
        }
        cx.reporter.advance(pieces.iter().map(|piece| piece.span.bytes()).sum())?;
    }
    file.append(&mut previous)
}

/// The next reads, which together have this many weights.
fn next_pieces(cx: &mut ConversionContext, mut weights: usize) -> Result<Vec<Weights>> {
    let mut pieces = Vec::new();
    while weights > 0 {
        let piece = cx.next_weights()?;
        weights -= piece.span.elements;
        pieces.push(piece);
    }
    Ok(pieces)
}

/// A table that is open for writing, under its partial name.
struct TableFile<'a> {
    output: &'a Output,
    entry: &'a TableEntry,
    path: PathBuf,
    file: File,
    /// The state after the last page that was written in full.
    sealer: TableSealer,
    /// Whether a sync has failed. The system may have dropped pages then, and would not say so again.
    has_lost_pages: bool,
}

impl<'a> TableFile<'a> {
    /// Keeps the pages of `sealer`, and drops any that a killed run wrote after them.
    fn open(output: &'a Output, entry: &'a TableEntry, sealer: TableSealer) -> Result<Self> {
        // A file of the final name is damaged, and takes the space that this one needs.
        output.remove(&entry.file)?;
        output.record_table(entry, &sealer)?;
        let path = output.path(&partial_table(entry));
        let open = || {
            let file = File::options().create(true).write(true).truncate(false).open(&path)?;
            file.set_len(entry.page_offset(sealer.pages))?;
            File::options().append(true).open(&path)
        };
        let file = open().map_err(Error::io(&path))?;
        Ok(Self { output, entry, path, file, sealer, has_lost_pages: false })
    }

    fn append(&mut self, pages: &mut [u8]) -> Result<()> {
        let mut sealer = self.sealer;
        sealer.seal(self.entry, pages);
        self.file.write_all(pages).map_err(Error::io(&self.path))?;
        self.sealer = sealer;
        Ok(())
    }

    fn sync(&mut self) -> Result<()> {
        let synced = sync_file(&self.file).map_err(Error::io(&self.path));
        synced.inspect_err(|_| self.has_lost_pages = true)
    }

    /// Makes the pages so far durable, and then records them.
    fn record(&mut self) -> Result<()> {
        if self.has_lost_pages {
            return Ok(());
        }
        self.sync()?;
        self.output.record_table(self.entry, &self.sealer)
    }

    fn finish(mut self, hash: &NgramHash) -> Result<()> {
        let trailer = self.sealer.trailer(self.entry, hash);
        self.file.write_all(&trailer).map_err(Error::io(&self.path))?;
        self.sync()?;
        let Self { output, entry, path, file, .. } = self;
        drop(file);
        fs::rename(&path, output.path(&entry.file)).map_err(Error::io(&path))?;
        output.remove_partial_table(entry)
    }
}
