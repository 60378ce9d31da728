//! Dense matrix products and the Cholesky factorization. Work is cut into blocks of a fixed size,
//! so the result does not depend on the number of threads.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

/// The rows of a result that one task computes.
const BLOCK: usize = 128;
/// The columns that a Cholesky step factors without a matrix product.
const PANEL: usize = 32;

/// `out += factor · a · b`
pub(super) fn add_product(
    mut out: ArrayViewMut2<f32>,
    factor: f32,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
) {
    const ROWS: usize = 4 * BLOCK;
    let blocks = out.axis_chunks_iter_mut(Axis(0), ROWS).zip(a.axis_chunks_iter(Axis(0), ROWS));
    let blocks: Vec<_> = blocks.collect();
    blocks.into_par_iter().for_each(|(mut out, a)| general_mat_mul(factor, &a, &b, 1.0, &mut out));
}

/// Adds `xᵀx` to `sum`, on and below the diagonal. The values above the diagonal are unspecified.
pub(super) fn add_moments(sum: &mut Array2<f32>, x: ArrayView2<f32>) {
    let blocks: Vec<_> = sum.axis_chunks_iter_mut(Axis(0), BLOCK).enumerate().collect();
    blocks.into_par_iter().with_max_len(1).for_each(|(block, mut rows)| {
        let (top, end) = (block * BLOCK, block * BLOCK + rows.nrows());
        let (left, right) = (x.slice(s![.., top..end]), x.slice(s![.., ..end]));
        general_mat_mul(1.0, &left.t(), &right, 1.0, &mut rows.slice_mut(s![.., ..end]));
    });
}

/// Replaces the lower triangle of a symmetric matrix `h` with `l`, such that `l·lᵀ = h`. Returns
/// false if `h` is not positive definite.
pub(super) fn cholesky(h: &mut Array2<f32>) -> bool {
    let size = h.nrows();
    for first in (0..size).step_by(PANEL) {
        let width = PANEL.min(size - first);
        let (done, mut panel) = h.slice_mut(s![first.., ..first + width]).split_at(Axis(1), first);
        add_product(panel.view_mut(), -1.0, done.view(), done.slice(s![..width, ..]).t());
        let mut pivots: Vec<Vec<f32>> = Vec::with_capacity(width);
        for mut row in panel.rows_mut() {
            let row = row.as_slice_mut().expect("rows are contiguous");
            for (j, pivot) in pivots.iter().enumerate() {
                row[j] = (row[j] - dot(&row[..j], pivot)) / pivot[j];
            }
            let j = pivots.len();
            if j < width {
                row[j] = (row[j] - dot(&row[..j], row)).sqrt();
                if !row[j].is_normal() {
                    return false;
                }
                pivots.push(row[..=j].to_vec());
            }
        }
    }
    true
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Scales down the rows whose weighted energy is over 64 times the median. A first token's
/// activations can be thousands of times the usual size. The next norm undoes that, so they must
/// not dominate the moments.
pub(super) fn shrink_outlier_rows(x: &mut Array2<f32>, weights: impl Iterator<Item = f32>) {
    let energies = x.rows().into_iter().zip(weights).map(|(row, w)| w * w * row.dot(&row));
    let energies: Vec<f32> = energies.collect();
    let limit = 64.0 * median(energies.iter().copied());
    for (mut row, energy) in x.rows_mut().into_iter().zip(energies) {
        if energy > limit {
            row *= (limit / energy).sqrt();
        }
    }
}

/// The median of some values, or 0 if there are none.
pub(crate) fn median(values: impl IntoIterator<Item = f32>) -> f32 {
    let mut values: Vec<f32> = values.into_iter().collect();
    let middle = values.len() / 2;
    if values.is_empty() { 0.0 } else { *values.select_nth_unstable_by(middle, f32::total_cmp).1 }
}

#[cfg(test)]
pub(super) mod tests {
    use rand_xoshiro::SplitMix64;
    use rand_xoshiro::rand_core::{Rng, SeedableRng};

    use super::*;

    /// Uniform values around zero.
    pub fn noise(shape: (usize, usize), seed: u64) -> Array2<f32> {
        let mut random = SplitMix64::seed_from_u64(seed);
        Array2::from_shape_simple_fn(shape, || {
            (random.next_u64() >> 40) as f32 / (1 << 23) as f32 - 1.0
        })
    }

    #[test]
    fn the_factor_of_the_moments_multiplies_back_to_them() {
        let (x, mut l) = (noise((400, 150), 1), Array2::zeros((150, 150)));
        add_moments(&mut l, x.view());
        assert!(cholesky(&mut l));
        for (i, j) in (0..150).flat_map(|i| (0..=i).map(move |j| (i, j))) {
            let product: f32 = (0..=j).map(|k| l[[i, k]] * l[[j, k]]).sum();
            assert!((product - x.column(i).dot(&x.column(j))).abs() < 1e-3, "{i}, {j}");
        }
        assert!(!cholesky(&mut ndarray::array![[1.0, 0.0], [2.0, 1.0]]));
    }
}
