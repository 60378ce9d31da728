//! Experts in single precision, for releases that no narrower format keeps exactly.

use rayon::prelude::*;
use waste_format::{Container, RecordLayout};

use super::{ExpertEncoder, MatrixOutput, StoredMatrix};
use crate::Result;
use crate::encode::Expert;
use crate::encode::calibrate::ExpertInputs;
use crate::encode::floats::store_f32;

/// Writes each weight as an f32.
pub(super) struct F32Encoder<'a>(pub &'a RecordLayout);

impl ExpertEncoder for F32Encoder<'_> {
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
            let rows = values.par_chunks_mut(4 * cols).enumerate();
            rows.try_for_each(|(row, values)| store_f32(weights, row * cols, values))
        })
    }

    fn decode(&self, _: &Container, matrix: StoredMatrix) -> Vec<f32> {
        matrix.values.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    }
}
