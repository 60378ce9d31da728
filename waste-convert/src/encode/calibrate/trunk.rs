//! Encoding a 3- or 4-bit trunk matrix for the rows that it multiplies.

use half::f16;
use ndarray::{Array2, ArrayView2, s};
use rayon::prelude::*;
use waste_format::{Storage, TrunkEntry};
use waste_kernels::encode::{GROUP, Levels, Trellis};

use super::algebra::{add_moments, median, shrink_outlier_rows};
use super::feedback::{DAMPING, Feedback};
use super::trellis::{encode_calibrated, rotated_feedback};
use crate::Result;
use crate::encode::trellis::TrellisMatrix;
use crate::encode::trunk::EncodedRows;
use crate::source::Weights;

/// Errors are fed within panels of at most this many columns, which bounds the memory.
const PANEL: usize = 4096;
/// The rows that one task rounds.
const TASK_ROWS: usize = 256;

/// The sums of `x·xᵀ` over the rows that some matrices multiply, panel by panel.
pub(crate) struct Moments {
    /// The names of the matrices, which all have the same input.
    pub tensors: Vec<String>,
    panels: Vec<Array2<f32>>,
    tokens: usize,
    /// Whether the matrices are in trellis codes.
    is_rotated: bool,
}

impl Moments {
    /// `entry` is one of the matrices.
    pub fn new(tensors: Vec<String>, entry: &TrunkEntry) -> Self {
        let (cols, is_rotated) = (entry.cols, entry.storage == Storage::T4);
        // A panel of rotated columns must hold whole blocks of the rotation.
        let step = if is_rotated { Trellis::ROTATION_BLOCK } else { 1 };
        let width = cols.div_ceil(cols.div_ceil(PANEL)).next_multiple_of(step);
        let widths = (0..cols).step_by(width).map(|first| width.min(cols - first));
        Self {
            tensors,
            panels: widths.map(|n| Array2::zeros((n, n))).collect(),
            tokens: 0,
            is_rotated,
        }
    }

    pub fn add(&mut self, x: &[f32]) {
        let cols: usize = self.panels.iter().map(Array2::ncols).sum();
        let mut x = Array2::from_shape_vec((x.len() / cols, cols), x.to_vec()).expect("whole rows");
        shrink_outlier_rows(&mut x, std::iter::repeat(1.0));
        let mut first = 0;
        for panel in &mut self.panels {
            add_moments(panel, x.slice(s![.., first..first + panel.ncols()]));
            first += panel.ncols();
        }
        self.tokens += x.nrows();
    }

    /// The error feedback of each panel, from left to right.
    pub fn into_feedback(self) -> Vec<Feedback<1>> {
        let feedback = |sums: Array2<f32>| {
            let (cols, tokens) = (sums.ncols(), self.tokens as f32);
            let damping = DAMPING * median(sums.diag().iter().copied());
            let trust = tokens / (tokens + 0.1 * cols as f32);
            let moment = |i, j| if i == j { sums[[i, i]] + damping } else { trust * sums[[i, j]] };
            match self.is_rotated {
                true => rotated_feedback(
                    Array2::from_shape_fn((cols, cols), |(i, j)| moment(i, j)),
                    &[],
                ),
                false => Feedback::new(cols, moment),
            }
        };
        self.panels.into_iter().map(feedback).collect()
    }
}

/// Encodes some rows of `entry` anew. `scales` are those of their plain encoding.
pub(crate) fn round(
    entry: &TrunkEntry,
    weights: &Weights,
    panels: &[Feedback<1>],
    mut scales: Vec<u8>,
) -> Result<EncodedRows> {
    let mut values = vec![0; weights.span.elements / entry.cols * entry.row_bytes];
    if entry.storage == Storage::T4 {
        let matrix = TrellisMatrix { weights, cols: entry.cols, bits: 4, column_scales: &[] };
        encode_calibrated(&matrix, panels, &mut values, &mut scales)?;
    } else {
        round_groups(entry, weights, panels, &scales, &mut values)?;
    }
    Ok(EncodedRows { values, scales })
}

/// Chooses new `values` of Q3G or Q4G, against the `scales` that they have.
fn round_groups(
    entry: &TrunkEntry,
    weights: &Weights,
    panels: &[Feedback<1>],
    scales: &[u8],
    values: &mut [u8],
) -> Result<()> {
    let (levels, cols, groups) =
        (Levels::new(entry.storage.bits()), entry.cols, entry.groups_per_row());
    let tasks = values.par_chunks_mut(TASK_ROWS * entry.row_bytes);
    let tasks = tasks.zip(scales.par_chunks(TASK_ROWS * 2 * groups)).enumerate();
    tasks.try_for_each(|(task, (values, scales))| {
        let count = values.len() / entry.row_bytes;
        let exact = weights.decode(task * TASK_ROWS * cols, count * cols)?;
        let exact = ArrayView2::from_shape((count, cols), &exact).expect("whole rows");
        let widen = |&pair: &[u8; 2]| f16::from_le_bytes(pair).to_f32();
        let steps: Vec<f32> = scales.as_chunks().0.iter().map(widen).collect();
        let (mut rounded, mut first) = (vec![0.0; count * cols], 0);
        for feedback in panels {
            let width = feedback.cols();
            feedback.round(exact.slice(s![.., first..first + width]), |col, _, targets| {
                for (row, [target]) in targets.iter_mut().enumerate() {
                    *target = levels.nearest(*target, steps[row * groups + (first + col) / GROUP]);
                    rounded[row * cols + first + col] = *target;
                }
            });
            first += width;
        }
        let rows = rounded.chunks(cols).zip(scales.chunks(2 * groups));
        for ((row, scales), values) in rows.zip(values.chunks_mut(entry.row_bytes)) {
            levels.store_row(row, scales, values);
        }
        Ok(())
    })
}
