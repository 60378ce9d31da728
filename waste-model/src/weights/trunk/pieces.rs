//! Reading a matrix that has no place in RAM, a few rows at a time.

use crc32fast::Hasher;
use waste_format::{Storage, TrunkEntry};
use waste_io::{AlignedBuf, DirectFile};
use waste_kernels::{Layout, Matrix};

use super::check::{is_finite, not_finite};
use crate::Result;
use crate::weights::formats::{StoredMatrix, TrunkFormat};
use crate::weights::integrity::check_unmodified;

/// A piece has about this many bytes at most. Smaller ones would cost a GPU more dispatches.
const PIECE_BYTES: usize = 32 << 20;

/// The bytes of some rows of a matrix.
pub(crate) struct Piece {
    pub first_row: usize,
    rows: usize,
    cols: usize,
    format: TrunkFormat,
    values: AlignedBuf,
    scales: Vec<u8>,
}

impl Piece {
    pub fn matrix(&self) -> Matrix<'_> {
        let Self { rows, cols, ref values, ref scales, .. } = *self;
        self.format.view(StoredMatrix { rows, cols, values, scales })
    }
}

/// The rows of each piece but the last. They are whole bands, so that a piece of a trellis code stands alone.
fn height(entry: &TrunkEntry) -> usize {
    let pieces = (entry.rows * entry.row_bytes).div_ceil(PIECE_BYTES);
    entry.rows.div_ceil(pieces).next_multiple_of(Layout::BAND_ROWS).min(entry.rows)
}

fn row_scale_bytes(entry: &TrunkEntry) -> usize {
    if entry.storage == Storage::T4 { 2 } else { 2 * entry.groups_per_row() }
}

/// The bytes of each piece's codes and row scales.
pub(crate) fn sizes(entry: &TrunkEntry) -> impl Iterator<Item = usize> {
    let (height, row_bytes) = (height(entry), entry.row_bytes + row_scale_bytes(entry));
    (0..entry.rows).step_by(height).map(move |first| height.min(entry.rows - first) * row_bytes)
}

/// The memory that [`read`] takes, with one piece.
pub(crate) fn reading_bytes(entry: &TrunkEntry) -> u64 {
    (height(entry) * entry.row_bytes) as u64 + 2 * (entry.scales.end - entry.scales.start)
}

/// Gives `take` each piece in turn. The checksum covers the whole matrix, so nothing that was made of the
/// pieces may be used unless this succeeds.
pub(crate) fn read(file: &DirectFile, entry: &TrunkEntry, take: impl FnMut(Piece)) -> Result<()> {
    read_by_height(file, entry, height(entry), take)
}

/// As [`read`], in pieces of `height` rows.
pub(crate) fn read_by_height(
    file: &DirectFile,
    entry: &TrunkEntry,
    height: usize,
    mut take: impl FnMut(Piece),
) -> Result<()> {
    let (format, mut crc) = (TrunkFormat::of(entry)?, Hasher::new());
    let read_part = |bytes: &mut [u8], offset: u64, part: usize| {
        file.read_exact_at(bytes, offset)?;
        is_finite(bytes, format.floats()[part])
            .then_some(())
            .ok_or_else(|| not_finite(file.path(), entry))
    };
    let mut all_scales = vec![0; (entry.scales.end - entry.scales.start) as usize];
    read_part(&mut all_scales, entry.scales.start, 1)?;
    let scale_bytes = row_scale_bytes(entry);
    let (row_scales, column_scales) = all_scales.split_at(entry.rows * scale_bytes);
    for first_row in (0..entry.rows).step_by(height) {
        let rows = height.min(entry.rows - first_row);
        let mut values = AlignedBuf::zeroed(rows * entry.row_bytes)?;
        read_part(&mut values, entry.values.start + (first_row * entry.row_bytes) as u64, 0)?;
        crc.update(&values);
        let scales =
            [&row_scales[first_row * scale_bytes..][..rows * scale_bytes], column_scales].concat();
        take(Piece { first_row, rows, cols: entry.cols, format, values, scales });
    }
    crc.update(&all_scales);
    match entry.crc {
        Some(_) => Ok(entry.check_crc(file.path(), crc.finalize())?),
        None => check_unmodified(file, file.stamp()?),
    }
}
