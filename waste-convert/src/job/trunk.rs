//! Writing `trunk.bin`.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;

use waste_format::model::Router;
use waste_format::{Manifest, Storage, TRUNK_FILE, TrunkEntry};
use waste_kernels::encode::BAND_ROWS;

use super::output::{Output, PARTIAL_TRUNK_FILE, TRUNK_CHECKSUM_FILE};
use crate::encode::ConversionContext;
use crate::encode::trunk::{EncodedRows, encode};
use crate::source::Span;
use crate::{Error, Result};

/// A tensor is read and encoded in chunks of about this many weights.
const CHUNK_ELEMENTS: usize = 1 << 21;
/// The trunk is synced and journalled at the first tensor's end after this many source bytes.
const JOURNAL_BYTES: u64 = 64 << 20;

fn chunk_rows(entry: &TrunkEntry) -> usize {
    let rows = CHUNK_ELEMENTS.div_ceil(entry.cols);
    // Trellis codes are made in whole bands, each by one thread.
    if entry.storage == Storage::T4 { (4 * rows).next_multiple_of(2 * BAND_ROWS) } else { rows }
}

/// The first row of each chunk.
pub(super) fn chunk_starts(entry: &TrunkEntry) -> impl Iterator<Item = usize> + use<> {
    (0..entry.rows).step_by(chunk_rows(entry))
}

/// The reads that [`write()`] expects for one tensor.
pub(super) fn chunks(entry: &TrunkEntry, span: &Span) -> impl Iterator<Item = Span> {
    let step = chunk_rows(entry) * entry.cols;
    (0..span.elements).step_by(step).map(move |at| span.slice(at, step.min(span.elements - at)))
}

/// A trunk that is open for writing.
pub(super) struct TrunkFile {
    path: PathBuf,
    file: File,
}

impl TrunkFile {
    fn open(path: PathBuf, truncate: bool) -> Result<Self> {
        let file = File::options().create(true).write(true).truncate(truncate).open(&path);
        Ok(Self { file: file.map_err(Error::io(&path))?, path })
    }

    /// Opens the trunk under its final name, to add the entries that [`write()`] left to
    /// calibration.
    pub fn reopen(output: &Output) -> Result<Self> {
        Self::open(output.path(TRUNK_FILE), false)
    }

    /// Stores the rows of `entry` from `row` on.
    pub fn write(&mut self, entry: &TrunkEntry, row: usize, rows: &EncodedRows) -> Result<()> {
        let values_at = entry.values.start + (row * entry.row_bytes) as u64;
        let scales_at = entry.scales.start + (row * 2 * entry.groups_per_row()) as u64;
        let mut write_at = |offset: u64, bytes: &[u8]| {
            self.file.seek(SeekFrom::Start(offset))?;
            self.file.write_all(bytes)
        };
        let written =
            write_at(values_at, &rows.values).and_then(|()| write_at(scales_at, &rows.scales));
        written.map_err(Error::io(&self.path))
    }

    pub fn sync(&self) -> Result<()> {
        waste_format::sync_file(&self.file).map_err(Error::io(&self.path))
    }
}

/// The router whose table of expert ids is `entry`, if that is one.
fn hash_router<'a>(manifest: &'a Manifest, entry: &TrunkEntry) -> Option<&'a Router> {
    let mut routers = manifest.model().moe_layers().map(|(_, moe)| &moe.router);
    routers.find(|router| router.expert_ids.as_ref().is_some_and(|ids| ids.name == entry.name))
}

/// Writes the tensors with these ascending numbers, and then gives the file its final name. The
/// tensors before the first of them are kept from an earlier run.
pub(super) fn write(
    cx: &mut ConversionContext,
    output: &mut Output,
    manifest: &Manifest,
    numbers: &[usize],
) -> Result<()> {
    output.remove(TRUNK_CHECKSUM_FILE)?;
    // If the file was cut or deleted, the journal may list more tensors than it still holds.
    output.record_trunk(numbers[0])?;
    let path = output.path(PARTIAL_TRUNK_FILE);
    let mut file = TrunkFile::open(path.clone(), numbers[0] == 0)?;
    let mut journalled = cx.reporter.progress.done;
    for &number in numbers {
        let entry = &manifest.trunk()[number];
        let (hash_router, mut ids) = (hash_router(manifest, entry), Vec::new());
        for row in chunk_starts(entry) {
            let weights = cx.next_weights()?;
            if let Some(router) = hash_router {
                ids.extend(weights.decode(0, weights.span.elements)?);
                router.check_expert_ids(&ids).map_err(|fault| weights.field_error(fault))?;
            }
            file.write(entry, row, &encode(cx, entry, &weights)?)?;
            cx.reporter.advance(weights.span.bytes())?;
        }
        // The journal never lists the last tensor. The file's final name shows that it is written.
        let is_last = number + 1 == manifest.trunk().len();
        if !is_last && cx.reporter.progress.done - journalled >= JOURNAL_BYTES {
            file.sync()?;
            output.record_trunk(number + 1)?;
            journalled = cx.reporter.progress.done;
        }
    }
    file.sync()?;
    drop(file);
    fs::rename(&path, output.path(TRUNK_FILE)).map_err(Error::io(&path))?;
    output.record_trunk(0)
}
