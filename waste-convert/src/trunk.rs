//! Writing `trunk.bin`.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};

use rayon::prelude::*;
use waste_format::{Manifest, Storage, TRUNK_FILE, TrunkEntry};
use waste_kernels::encode::{GROUP, Isa, quantize_row};

use crate::checkpoint::{Span, Weights};
use crate::job::Workshop;
use crate::output::{Output, PARTIAL_TRUNK_FILE};
use crate::{Error, Result};

/// A tensor is read and encoded in pieces of about this many weights.
const PIECE_ELEMENTS: usize = 1 << 21;
/// The trunk is synced and journalled at the first tensor's end after this many source bytes.
const JOURNAL_BYTES: u64 = 64 << 20;

const _: () = assert!(GROUP == waste_format::GROUP);

fn piece_rows(entry: &TrunkEntry) -> usize {
    PIECE_ELEMENTS.div_ceil(entry.cols)
}

/// The reads that [`write()`] expects for one tensor.
pub(crate) fn pieces(entry: &TrunkEntry, span: &Span) -> impl Iterator<Item = Span> {
    let step = piece_rows(entry) * entry.cols;
    (0..span.elements).step_by(step).map(move |at| span.slice(at, step.min(span.elements - at)))
}

/// Writes the tensors from number `first` on, and gives the file its name.
pub(crate) fn write(
    shop: &mut Workshop,
    output: &mut Output,
    manifest: &Manifest,
    first: usize,
) -> Result<()> {
    // The journal may vouch for more than a cut or deleted file still holds.
    output.record_trunk(first)?;
    let path = output.path(PARTIAL_TRUNK_FILE);
    let file = File::options().create(true).write(true).truncate(first == 0).open(&path);
    let mut file = file.map_err(Error::io(&path))?;
    let mut journalled = shop.reporter.progress.done;
    for (number, entry) in manifest.trunk().iter().enumerate().skip(first) {
        for row in (0..entry.rows).step_by(piece_rows(entry)) {
            let weights = shop.next()?;
            let (values, scales) = shop.pool.install(|| encode(shop.isa, entry, &weights))?;
            let values_at = entry.values.start + (row * entry.row_bytes) as u64;
            let scales_at = entry.scales.start + (row * 2 * entry.groups_per_row()) as u64;
            write_at(&mut file, values_at, &values)
                .and_then(|()| write_at(&mut file, scales_at, &scales))
                .map_err(Error::io(&path))?;
            shop.reporter.advance(weights.span.bytes())?;
        }
        // The last tensor is vouched for by the file's final name, never by the journal.
        let is_last = number + 1 == manifest.trunk().len();
        if !is_last && shop.reporter.progress.done - journalled >= JOURNAL_BYTES {
            file.sync_data().map_err(Error::io(&path))?;
            output.record_trunk(number + 1)?;
            journalled = shop.reporter.progress.done;
        }
    }
    file.sync_all().map_err(Error::io(&path))?;
    drop(file);
    fs::rename(&path, output.path(TRUNK_FILE)).map_err(Error::io(&path))?;
    output.record_trunk(0)
}

fn write_at(file: &mut File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    file.write_all(bytes)
}

/// The stored values and scales of some rows.
fn encode(isa: Isa, entry: &TrunkEntry, weights: &Weights) -> Result<(Vec<u8>, Vec<u8>)> {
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
