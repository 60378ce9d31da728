//! Encoding rows of an n-gram table into its pages.

use rayon::prelude::*;
use waste_format::{TableEntry, TableFormat};
use waste_kernels::Backend;

use super::floats::{Rounding, store_bf16, store_f32};
use crate::Result;
use crate::source::Weights;

/// Adding this to a small float rounds it to an integer, which its low bits then hold.
const ROUNDER: f32 = (3 << 22) as f32;

/// Fills `pages`, all but their checksums, with the rows in `pieces`. It works on the current pool.
pub(crate) fn encode(entry: &TableEntry, pieces: &[Weights], pages: &mut [u8]) -> Result<()> {
    let rows_of = |piece: &Weights| piece.span.elements / entry.width;
    pages.par_chunks_mut(entry.page_bytes()).enumerate().try_for_each(|(number, mut page)| {
        let (mut skipped, mut room) = (number * entry.rows_per_page(), entry.rows_per_page());
        for piece in pieces {
            let count = rows_of(piece).saturating_sub(skipped).min(room);
            if count > 0 {
                let rows = page.split_off_mut(..count * entry.row_bytes());
                encode_rows(entry, piece, skipped, rows.expect("the page has room"))?;
            }
            (skipped, room) = (skipped.saturating_sub(rows_of(piece)), room - count);
        }
        page.fill(0);
        Ok(())
    })
}

/// Fills `out` with the rows of `weights` from the row `first` on.
fn encode_rows(entry: &TableEntry, weights: &Weights, first: usize, out: &mut [u8]) -> Result<()> {
    let (width, row_bytes) = (entry.width, entry.row_bytes());
    let fault = match entry.format {
        TableFormat::Bf16 => return store_bf16(weights, first * width, Rounding::Refuse, out),
        TableFormat::F32 => return store_f32(weights, first * width, out),
        TableFormat::Q8 => {
            let values = weights.decode(first * width, out.len() / row_bytes * width)?;
            let rows = values.chunks_exact(width).zip(out.chunks_exact_mut(row_bytes));
            Backend::best().vectorize(
                #[inline(always)]
                || {
                    for (row, out) in rows {
                        quantize(row, out);
                    }
                },
            );
            "holds a weight that is too large to quantize"
        }
        // This format is chosen only for a source that has the same values and scales.
        TableFormat::Fp8 => {
            let values = weights.values.chunks_exact(width).skip(first);
            let scales = weights.scales.chunks_exact(row_bytes - width).skip(first);
            for (row, (values, scales)) in out.chunks_exact_mut(row_bytes).zip(values.zip(scales)) {
                row[..width].copy_from_slice(values);
                row[width..].copy_from_slice(scales);
            }
            "holds a weight that is NaN, or a scale that is too large"
        }
        other => return Err(weights.error(&format!("cannot be encoded as {}", other.name()))),
    };
    match out.chunks_exact(row_bytes).all(|row| entry.format.is_finite(row)) {
        true => Ok(()),
        false => Err(weights.error(fault)),
    }
}

/// Stores a row of finite values as [`TableFormat::Q8`].
#[inline(always)]
fn quantize(row: &[f32], out: &mut [u8]) {
    let peak = f32::from_bits(row.iter().fold(0, |peak, value| value.abs().to_bits().max(peak)));
    // The scale is rounded up to bfloat16, so that no value is clipped.
    let top_bits = (peak / 127.0).max(f32::MIN_POSITIVE).to_bits().div_ceil(1 << 16);
    let inverse = f32::from_bits(top_bits << 16).recip();
    for (code, value) in out.iter_mut().zip(row) {
        *code = (value * inverse + ROUNDER).to_bits() as u8;
    }
    out[row.len()..].copy_from_slice(&(top_bits as u16).to_le_bytes());
}
