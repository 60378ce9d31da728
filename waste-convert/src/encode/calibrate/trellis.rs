//! Error feedback for trellis codes. It works in the rotated basis, where the codes are.

use half::f16;
use ndarray::{Array2, s};
use rayon::prelude::*;
use waste_kernels::Backend;
use waste_kernels::encode::{BAND_ROWS, Trellis};

use super::algebra::median;
use super::feedback::Feedback;
use crate::Result;
use crate::encode::floats::check_scales;
use crate::encode::trellis::TrellisMatrix;

/// The rows that one task encodes. A column of each band takes one lane of the search.
const TASK_ROWS: usize = 2 * BAND_ROWS;

/// The error feedback of the rotated columns. `moments` are those of the inputs as they come, on and
/// below the diagonal, and `column_scales` are as in [`TrellisMatrix`].
pub(crate) fn rotated_feedback(moments: Array2<f32>, column_scales: &[f32]) -> Feedback<1> {
    let (cols, size) = (moments.ncols(), Trellis::rotated_cols(moments.ncols()));
    let scale = |col: usize| column_scales.get(col).copied().unwrap_or(1.0);
    // The padding never has an input, but it needs some energy if the moments are to be factored.
    let padding = 0.1 * median((0..cols).map(|col| moments[[col, col]] * scale(col).powi(2)));
    let mut rotated = Array2::from_shape_fn((size, size), |(i, j)| match i.max(j) < cols {
        true => moments[[i.max(j), i.min(j)]] * scale(i) * scale(j),
        false => padding * f32::from(i == j),
    });
    drop(moments);
    // Any width of code rotates in the same way.
    let (encoder, mut copy) = (Trellis::new(Backend::best(), 3), vec![0.0; size]);
    for _ in 0..2 {
        for mut row in rotated.rows_mut() {
            let row = row.as_slice_mut().expect("rows are contiguous");
            copy.copy_from_slice(row);
            encoder.rotate(&copy, row);
        }
        rotated = rotated.t().as_standard_layout().into_owned();
    }
    Feedback::of(&rotated)
}

/// Encodes a matrix so that its products with the calibration inputs are as close as they can be.
/// `panels` are the feedback of its rotated columns, from left to right.
pub(crate) fn encode_calibrated(
    matrix: &TrellisMatrix,
    panels: &[Feedback<1>],
    values: &mut [u8],
    scales: &mut [u8],
) -> Result<()> {
    let (encoder, cols) = (matrix.encoder(), Trellis::rotated_cols(matrix.cols));
    let tasks = values.par_chunks_mut(TASK_ROWS * cols * matrix.bits / 8);
    let tasks = tasks.zip(scales.par_chunks_mut(2 * TASK_ROWS)).enumerate().with_max_len(1);
    tasks.try_for_each(|(task, (values, scales))| {
        let (mut rotated, mut row_scales) = (Array2::zeros((scales.len() / 2, cols)), Vec::new());
        for (number, (mut row, stored)) in
            rotated.rows_mut().into_iter().zip(scales.as_chunks_mut().0).enumerate()
        {
            let row = row.as_slice_mut().expect("rows are contiguous");
            encoder.rotate(&matrix.scaled_row(task * TASK_ROWS + number)?, row);
            let scale = f16::from_f32(encoder.row_scale(row));
            *stored = scale.to_le_bytes();
            row_scales.push(scale.to_f32());
        }
        check_scales(matrix.weights, scales)?;

        let (mut columns, mut first) = (encoder.by_columns(row_scales, cols), 0);
        for feedback in panels {
            let panel = rotated.slice(s![.., first..first + feedback.cols()]);
            feedback.round(panel, |col, _, targets| {
                columns.round(first + col, targets.as_flattened_mut())
            });
            first += feedback.cols();
        }
        columns.store(values);
        Ok(())
    })
}
