//! Encoding rows of a trunk tensor in its [`Storage`].

use rayon::prelude::*;
use waste_format::{Storage, TrunkEntry};
use waste_kernels::encode::{GROUP, Isa, quantize_row};

use super::ConversionContext;
use super::floats::{Rounding, check_scales, store_bf16, store_f32};
use super::trellis::TrellisMatrix;
use crate::Result;
use crate::source::Weights;

const _: () = assert!(GROUP == waste_format::GROUP);

/// Consecutive rows of a trunk tensor, as they are stored.
pub(crate) struct EncodedRows {
    pub values: Vec<u8>,
    pub scales: Vec<u8>,
}

/// Encodes `weights`, which are whole rows of `entry`.
pub(crate) fn encode(
    cx: &ConversionContext,
    entry: &TrunkEntry,
    weights: &Weights,
) -> Result<EncodedRows> {
    let isa = cx.isa;
    cx.pool.install(|| encode_rows(isa, entry, weights))
}

fn encode_rows(isa: Isa, entry: &TrunkEntry, weights: &Weights) -> Result<EncodedRows> {
    let (rows, cols) = (weights.span.elements / entry.cols, entry.cols);
    let scale_bytes = 2 * entry.groups_per_row();
    let (mut values, mut scales) = (vec![0; rows * entry.row_bytes], vec![0; rows * scale_bytes]);
    let outputs = values.par_chunks_mut(entry.row_bytes).enumerate();
    match entry.storage {
        Storage::F32 => {
            outputs.try_for_each(|(row, values)| store_f32(weights, row * cols, values))?;
        }
        Storage::Bf16 => {
            outputs.try_for_each(|(row, values)| {
                store_bf16(weights, row * cols, Rounding::Nearest, values)
            })?;
        }
        Storage::Q8G | Storage::Q4G | Storage::Q3G => {
            let outputs = outputs.zip(scales.par_chunks_mut(scale_bytes));
            outputs.try_for_each(|((row, values), scales)| {
                let row = weights.decode(row * cols, cols)?;
                quantize_row(isa, entry.storage.bits(), &row, values, scales);
                check_scales(weights, scales)
            })?;
        }
        Storage::T4 => TrellisMatrix { weights, cols, bits: 4, column_scales: &[] }
            .encode(&mut values, &mut scales)?,
        other => return Err(weights.error(&format!("cannot be encoded as {}", other.name()))),
    }
    Ok(EncodedRows { values, scales })
}
