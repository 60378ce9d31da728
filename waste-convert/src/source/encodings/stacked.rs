//! Experts that are stacked in one tensor, perhaps with their gate and up matrices fused.
//!
//! Such a tensor can take gigabytes, so it is read one expert at a time. Mostly a matrix is a run of
//! consecutive weights. Where it is not, it is gathered from its expert's bytes as they arrive.

/// The side of the squares that are transposed one at a time, so that they stay in the cache.
const TILE: usize = 32;

/// A matrix that is spread over a run of weights. The run's encoding must give each row bytes of its
/// own, or each weight if the run is transposed.
#[derive(Clone, Copy)]
pub(in crate::source) struct Spread {
    pub rows: usize,
    pub cols: usize,
    /// The number of matrices whose rows alternate in the run.
    pub step: usize,
    /// Which of those this one is.
    pub phase: usize,
    /// Whether the run is stored column by column.
    pub is_transposed: bool,
}

impl Spread {
    /// Given the values or the scales of the whole run, returns the matrix's in row-major order.
    pub fn gather(&self, run: &[u8]) -> Vec<u8> {
        let row_bytes = run.len() / (self.rows * self.step);
        match row_bytes / self.cols {
            _ if run.is_empty() => Vec::new(),
            2 if self.is_transposed => self.transpose::<2>(run.as_chunks().0),
            4 if self.is_transposed => self.transpose::<4>(run.as_chunks().0),
            _ => {
                assert!(!self.is_transposed, "only plain floats are transposed");
                let rows = run.chunks(row_bytes).skip(self.phase).step_by(self.step);
                rows.collect::<Vec<_>>().concat()
            }
        }
    }

    fn transpose<const SIZE: usize>(&self, run: &[[u8; SIZE]]) -> Vec<u8> {
        let &Self { rows, cols, step, phase, .. } = self;
        let mut matrix = vec![[0; SIZE]; rows * cols];
        for (band, band_rows) in matrix.chunks_mut(TILE * cols).enumerate() {
            for left in (0..cols).step_by(TILE) {
                for (row, weights) in (band * TILE..).zip(band_rows.chunks_mut(cols)) {
                    for (col, weight) in (left..).zip(&mut weights[left..cols.min(left + TILE)]) {
                        *weight = run[(col * rows + row) * step + phase];
                    }
                }
            }
        }
        matrix.into_flattened()
    }
}
