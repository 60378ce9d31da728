//! Encoding a matrix in trellis codes, for experts and for the trunk alike.

use half::f16;
use rayon::prelude::*;
use waste_kernels::Backend;
use waste_kernels::encode::{BAND_ROWS, Trellis};

use super::floats::check_scales;
use crate::Result;
use crate::source::Weights;

/// A column's size is estimated from about this many rows.
const SAMPLED_ROWS: usize = 512;

/// Whole rows that are to be encoded, from the start of a band on.
pub(crate) struct TrellisMatrix<'a> {
    pub weights: &'a Weights,
    pub cols: usize,
    pub bits: usize,
    /// The factor that each input is given before it is rotated, or nothing if all are 1. The weights
    /// are divided by it, so a small one makes its column more exact.
    pub column_scales: &'a [f32],
}

impl TrellisMatrix<'_> {
    /// Writes the codes and each row's scale, so that the weights are as close as they can be.
    pub fn encode(&self, values: &mut [u8], scales: &mut [u8]) -> Result<()> {
        let row_bytes = Trellis::rotated_cols(self.cols) * self.bits / 8;
        let bands =
            values.par_chunks_mut(BAND_ROWS * row_bytes).zip(scales.par_chunks_mut(2 * BAND_ROWS));
        bands.enumerate().with_max_len(1).try_for_each(|(band, (values, scales))| {
            let read_row = |row| self.scaled_row(band * BAND_ROWS + row);
            self.encoder().encode_band(self.cols, read_row, values, scales)?;
            check_scales(self.weights, scales)
        })
    }

    pub fn encoder(&self) -> Trellis {
        Trellis::new(Backend::best(), self.bits as u32)
    }

    /// The weights of a row, divided by the column scales.
    pub fn scaled_row(&self, row: usize) -> Result<Vec<f32>> {
        let mut row = self.weights.decode(row * self.cols, self.cols)?;
        Backend::best().vectorize(
            #[inline(always)]
            || row.iter_mut().zip(self.column_scales).for_each(|(weight, scale)| *weight /= scale),
        );
        Ok(row)
    }
}

/// Chooses the [column scales](TrellisMatrix::column_scales) of a matrix. A column's `importance` is how
/// many times larger its inputs are than those of a typical column.
///
/// The rotation spreads the error evenly over all columns, in proportion to the size of the row. So a
/// column that is made larger becomes more exact, and makes the others less so. The two balance when its
/// weights are multiplied by the square root of its importance over its size.
pub(crate) fn column_scales(weights: &Weights, importance: &[f32]) -> Result<Vec<f16>> {
    let (cols, mut energies) = (importance.len(), vec![0.0; importance.len()]);
    let rows = weights.span.elements / cols;
    for row in (0..rows).step_by(rows.div_ceil(SAMPLED_ROWS)) {
        let row = weights.decode(row * cols, cols)?;
        energies.iter_mut().zip(row).for_each(|(energy, weight)| *energy += weight * weight);
    }
    let mean = energies.iter().sum::<f32>() / cols as f32;
    let scale = |(energy, importance): (&f32, &f32)| {
        let size = if mean.is_normal() { (energy / mean).sqrt().clamp(0.25, 8.0) } else { 1.0 };
        f16::from_f32((size / importance).sqrt())
    };
    Ok(energies.iter().zip(importance).map(scale).collect())
}
