//! Encoding a matrix in trellis codes, for experts and for the trunk alike.

use rayon::prelude::*;
use waste_kernels::Backend;
use waste_kernels::encode::{BAND_ROWS, Trellis};

use super::floats::check_scales;
use crate::Result;
use crate::source::Weights;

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
        row.iter_mut().zip(self.column_scales).for_each(|(weight, scale)| *weight /= scale);
        Ok(row)
    }
}
