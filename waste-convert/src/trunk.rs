//! Writing `trunk.bin`.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;

use rayon::prelude::*;
use waste_format::{Manifest, Storage, TRUNK_FILE, TrunkEntry};
use waste_kernels::encode::{GROUP, Isa, quantize_row};

use crate::checkpoint::{Span, Weights};
use crate::job::Workshop;
use crate::output::{Output, PARTIAL_TRUNK_FILE};
use crate::parts::TRUNK_SEAL_FILE;
use crate::{Error, Result};

/// A tensor is read and encoded in pieces of about this many weights.
const PIECE_ELEMENTS: usize = 1 << 21;
/// The trunk is synced and journalled at the first tensor's end after this many source bytes.
const JOURNAL_BYTES: u64 = 64 << 20;

const _: () = assert!(GROUP == waste_format::GROUP);

fn piece_rows(entry: &TrunkEntry) -> usize {
    PIECE_ELEMENTS.div_ceil(entry.cols)
}

/// The first row of each piece.
pub(crate) fn piece_starts(entry: &TrunkEntry) -> impl Iterator<Item = usize> + use<> {
    (0..entry.rows).step_by(piece_rows(entry))
}

/// The reads that [`write()`] expects for one tensor.
pub(crate) fn pieces(entry: &TrunkEntry, span: &Span) -> impl Iterator<Item = Span> {
    let step = piece_rows(entry) * entry.cols;
    (0..span.elements).step_by(step).map(move |at| span.slice(at, step.min(span.elements - at)))
}

/// A trunk that is open for writing.
pub(crate) struct TrunkFile {
    path: PathBuf,
    file: File,
}

impl TrunkFile {
    fn open(path: PathBuf, truncate: bool) -> Result<Self> {
        let file = File::options().create(true).write(true).truncate(truncate).open(&path);
        Ok(Self { file: file.map_err(Error::io(&path))?, path })
    }

    /// The trunk under its final name, for the entries that [`write()`] left out.
    pub fn reopen(output: &Output) -> Result<Self> {
        Self::open(output.path(TRUNK_FILE), false)
    }

    /// Stores the rows of `entry` from `row` on.
    pub fn write(
        &mut self,
        entry: &TrunkEntry,
        row: usize,
        values: &[u8],
        scales: &[u8],
    ) -> Result<()> {
        let values_at = entry.values.start + (row * entry.row_bytes) as u64;
        let scales_at = entry.scales.start + (row * 2 * entry.groups_per_row()) as u64;
        let write = |(offset, bytes): (u64, &[u8])| {
            self.file.seek(SeekFrom::Start(offset))?;
            self.file.write_all(bytes)
        };
        let written = [(values_at, values), (scales_at, scales)].into_iter().try_for_each(write);
        written.map_err(Error::io(&self.path))
    }

    pub fn sync(&self) -> Result<()> {
        waste_format::sync_file(&self.file).map_err(Error::io(&self.path))
    }
}

/// Writes the tensors with these rising numbers, which end with the last, and gives the file its
/// name. Those before the first are kept.
pub(crate) fn write(
    shop: &mut Workshop,
    output: &mut Output,
    manifest: &Manifest,
    numbers: &[usize],
) -> Result<()> {
    output.remove(TRUNK_SEAL_FILE)?;
    // The journal may vouch for more than a cut or deleted file still holds.
    output.record_trunk(numbers[0])?;
    let path = output.path(PARTIAL_TRUNK_FILE);
    let mut file = TrunkFile::open(path.clone(), numbers[0] == 0)?;
    let mut journalled = shop.reporter.progress.done;
    for &number in numbers {
        let entry = &manifest.trunk()[number];
        for row in piece_starts(entry) {
            let weights = shop.next()?;
            let (values, scales) = encode(shop, entry, &weights)?;
            file.write(entry, row, &values, &scales)?;
            shop.reporter.advance(weights.span.bytes())?;
        }
        // The last tensor is vouched for by the file's final name, never by the journal.
        let is_last = number + 1 == manifest.trunk().len();
        if !is_last && shop.reporter.progress.done - journalled >= JOURNAL_BYTES {
            file.sync()?;
            output.record_trunk(number + 1)?;
            journalled = shop.reporter.progress.done;
        }
    }
    file.sync()?;
    drop(file);
    fs::rename(&path, output.path(TRUNK_FILE)).map_err(Error::io(&path))?;
    output.record_trunk(0)
}

/// The stored values and scales of some rows.
pub(crate) fn encode(
    shop: &Workshop,
    entry: &TrunkEntry,
    weights: &Weights,
) -> Result<(Vec<u8>, Vec<u8>)> {
    let isa = shop.isa;
    shop.pool.install(|| encode_rows(isa, entry, weights))
}

fn encode_rows(isa: Isa, entry: &TrunkEntry, weights: &Weights) -> Result<(Vec<u8>, Vec<u8>)> {
    let (rows, cols) = (weights.span.elements / entry.cols, entry.cols);
    let scale_bytes = 2 * entry.groups_per_row();
    let (mut values, mut scales) = (vec![0; rows * entry.row_bytes], vec![0; rows * scale_bytes]);
    let outputs = values.par_chunks_mut(entry.row_bytes).enumerate();
    match entry.storage {
        Storage::F32 => outputs.try_for_each(|(row, values)| -> Result<()> {
            let slots = values.as_chunks_mut().0.iter_mut();
            slots
                .zip(weights.decode(row * cols, cols)?)
                .for_each(|(slot, w)| *slot = w.to_le_bytes());
            Ok(())
        })?,
        Storage::Bf16 => {
            outputs.try_for_each(|(row, values)| weights.to_bf16(row * cols, values, false))?;
        }
        Storage::Q8G | Storage::Q4G | Storage::Q3G => {
            let outputs = outputs.zip(scales.par_chunks_mut(scale_bytes));
            outputs.try_for_each(|((row, values), scales)| {
                let row = weights.decode(row * cols, cols)?;
                quantize_row(isa, entry.storage.bits(), &row, values, scales);
                weights.check_scales(scales)
            })?;
        }
        other => return Err(weights.fault(&format!("cannot be encoded as {}", other.name()))),
    }
    Ok((values, scales))
}
