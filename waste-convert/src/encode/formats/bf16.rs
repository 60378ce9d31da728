//! Experts in bfloat16, for releases whose weights it keeps exactly.

use rayon::prelude::*;
use waste_format::{Container, RecordLayout};
use waste_kernels::Matrix;

use super::{ExpertEncoder, MatrixOutput, StoredMatrix, decode_matrix};
use crate::Result;
use crate::encode::Expert;
use crate::encode::calibrate::ExpertInputs;
use crate::encode::floats::{Rounding, store_bf16};

/// Writes each weight as a bfloat16.
pub(super) struct Bf16Encoder<'a>(pub &'a RecordLayout);

impl ExpertEncoder for Bf16Encoder<'_> {
    fn is_lossy(&self) -> bool {
        false
    }

    fn encode(
        &self,
        expert: &Expert,
        _: Option<ExpertInputs>,
        output: [MatrixOutput; 3],
    ) -> Result<()> {
        output.into_par_iter().try_for_each(|MatrixOutput { part, values, .. }| {
            let (weights, (_, cols)) = (&expert[part as usize], self.0.shape(part));
            let rows = values.par_chunks_mut(2 * cols).enumerate();
            rows.try_for_each(|(row, values)| {
                store_bf16(weights, row * cols, Rounding::Refuse, values)
            })
        })
    }

    fn decode(&self, _: &Container, matrix: StoredMatrix) -> Vec<f32> {
        let (rows, cols) = self.0.shape(matrix.part);
        decode_matrix(&Matrix::bf16(rows, cols, matrix.values))
    }
}
