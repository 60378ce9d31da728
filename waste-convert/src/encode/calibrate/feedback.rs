//! Rounding a matrix so that its products, rather than its weights, stay right.
//!
//! With `H = L·Lᵀ` the second moments of the inputs, an error `E` in the weights costs `‖E·L‖²`.
//! Columns are rounded from the last to the first, `B` at a time, and each run aims for the value
//! that cancels what the earlier errors put into its own columns of `E·L`. This is LDLQ (Chee et
//! al., 2023), which equals GPTQ and needs no inverse.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, s};

use super::algebra::cholesky;

/// The number of columns that take their corrections from all earlier errors in one matrix product.
const PANEL: usize = 64;
/// Callers add this fraction of the median column's energy to the diagonal of `H`. Without it, a
/// direction that the text happens to lack could be given any error.
pub(crate) const DAMPING: f32 = 0.2;

/// The error feedback for one matrix: how the rounding error of each run of `B` columns is
/// corrected in the runs that are rounded later.
pub(crate) struct Feedback<const B: usize> {
    /// The runs from the least active to the most, which is rounded first and so corrected most.
    order: Vec<usize>,
    /// How much of each earlier error a column corrects, with columns in the order of `order`. Only
    /// the part below each run's own block is used.
    corrections: Array2<f32>,
    /// The cost of each column's own squared error, in the order of `order`.
    costs: Vec<[f32; B]>,
}

impl<const B: usize> Feedback<B> {
    /// `moment(i, j)` is `H`, for `i ≥ j`. Moments that cannot be factored give plain rounding.
    pub fn new(cols: usize, moment: impl Fn(usize, usize) -> f32) -> Self {
        let energy = |run: usize| (run * B..(run + 1) * B).map(|i| moment(i, i)).sum::<f32>();
        let mut order: Vec<usize> = (0..cols / B).collect();
        order.sort_by(|&a, &b| energy(a).total_cmp(&energy(b)));
        let columns: Vec<usize> = order.iter().flat_map(|run| run * B..(run + 1) * B).collect();
        let mut l = Array2::zeros((cols, cols));
        for (i, (mut row, &a)) in l.rows_mut().into_iter().zip(&columns).enumerate() {
            for (value, &b) in row.iter_mut().zip(&columns[..=i]) {
                *value = moment(a.max(b), a.min(b));
            }
        }
        if !cholesky(&mut l) {
            l = Array2::eye(cols);
        }

        let block = |run: usize| -> [[f32; B]; B] {
            let at = |i, j| if j <= i { l[[run * B + i, run * B + j]] } else { 0.0 };
            std::array::from_fn(|i| std::array::from_fn(|j| at(i, j)))
        };
        let blocks: Vec<_> = (0..order.len()).map(block).collect();
        for (i, mut row) in l.rows_mut().into_iter().enumerate() {
            let runs = row.as_slice_mut().expect("rows are contiguous").as_chunks_mut::<B>().0;
            // Each run of the row is divided, from the right, by that run's own triangle.
            for (run, block) in runs[..i / B].iter_mut().zip(&blocks) {
                for j in (0..B).rev() {
                    let later: f32 = (j + 1..B).map(|k| run[k] * block[k][j]).sum();
                    run[j] = (run[j] - later) / block[j][j];
                }
            }
        }
        let cost = |block: &[[f32; B]; B]| block.map(|row| row.iter().map(|l| l * l).sum());
        Self { order, corrections: l, costs: blocks.iter().map(cost).collect() }
    }

    /// Calls [`new`](Self::new) with moments that are in an array.
    pub fn of(moments: &Array2<f32>) -> Self {
        Self::new(moments.ncols(), |i, j| moments[[i, j]])
    }

    /// The number of columns that it rounds.
    pub fn cols(&self) -> usize {
        self.corrections.ncols()
    }

    /// Rounds some rows. `round` gets a run's number, the costs of its columns and every row's
    /// target, which it replaces with the nearest that can be stored.
    pub fn round(
        &self,
        weights: ArrayView2<f32>,
        mut round: impl FnMut(usize, &[f32; B], &mut [[f32; B]]),
    ) {
        let (rows, cols) = weights.dim();
        let mut errors = Array2::zeros((cols, rows));
        let (mut shifts, mut targets) = (Array2::zeros((PANEL, rows)), vec![[0.0; B]; rows]);
        for top in (0..cols).step_by(PANEL).rev() {
            let end = cols.min(top + PANEL);
            let mut shifts = shifts.slice_mut(s![..end - top, ..]);
            let corrections = self.corrections.slice(s![end.., top..end]);
            general_mat_mul(1.0, &corrections.t(), &errors.slice(s![end.., ..]), 0.0, &mut shifts);
            for first in (top..end).step_by(B).rev() {
                let (next, run) = (first + B, self.order[first / B]);
                let mut shifts = shifts.slice_mut(s![first - top..next - top, ..]);
                let corrections = self.corrections.slice(s![next..end, first..next]);
                general_mat_mul(
                    1.0,
                    &corrections.t(),
                    &errors.slice(s![next..end, ..]),
                    1.0,
                    &mut shifts,
                );

                let exact = weights.slice(s![.., run * B..(run + 1) * B]);
                for (row, target) in targets.iter_mut().enumerate() {
                    *target = std::array::from_fn(|j| exact[[row, j]] + shifts[[j, row]]);
                }
                round(run, &self.costs[first / B], &mut targets);
                for (row, rounded) in targets.iter().enumerate() {
                    for (j, rounded) in rounded.iter().enumerate() {
                        errors[[first + j, row]] = exact[[row, j]] - rounded;
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::algebra::tests::noise;
    use super::*;

    /// The squared error of the products of `x`, with weights rounded to quarters.
    fn loss<const B: usize>(x: &Array2<f32>, moments: &Array2<f32>) -> f32 {
        let weights = noise((20, x.ncols()), 2);
        let mut errors = weights.clone();
        let feedback = Feedback::<B>::new(x.ncols(), |i, j| moments[[i, j]]);
        feedback.round(weights.view(), |run, _, targets| {
            for (row, target) in targets.iter_mut().enumerate() {
                *target = target.map(|w| (4.0 * w).round() / 4.0);
                (0..B).for_each(|j| errors[[row, run * B + j]] -= target[j]);
            }
        });
        x.dot(&errors.t()).iter().map(|e| e * e).sum()
    }

    #[test]
    fn errors_move_to_directions_that_the_inputs_lack() {
        let x = noise((300, 8), 3).dot(&noise((8, 136), 4)) + noise((300, 136), 5) * 0.1;
        let (moments, even) = (x.t().dot(&x), Array2::eye(136));
        let plain = loss::<1>(&x, &even);
        assert!(loss::<1>(&x, &moments) < 0.1 * plain);
        assert!(loss::<8>(&x, &moments) < 0.2 * plain);
        assert_eq!(loss::<8>(&x, &(even * f32::NAN)), plain);
    }
}
