//! Experts in MXFP4, copied from a release that already has them so.

use rayon::prelude::*;
use waste_format::{Container, ExpertFormat, RecordLayout};
use waste_kernels::Matrix;

use super::{ExpertEncoder, MatrixOutput, StoredMatrix, decode_matrix};
use crate::Result;
use crate::encode::Expert;
use crate::encode::calibrate::ExpertInputs;

/// Up to this scale exponent, no weight can be infinite or NaN.
const LARGEST_SAFE_EXPONENT: u8 = 252;

/// Copies the source's MXFP4 bytes into a record.
pub(super) struct Mxfp4Encoder<'a>(pub &'a RecordLayout);

impl ExpertEncoder for Mxfp4Encoder<'_> {
    fn is_lossy(&self) -> bool {
        false
    }

    fn encode(
        &self,
        expert: &Expert,
        _: Option<ExpertInputs>,
        output: [MatrixOutput; 3],
    ) -> Result<()> {
        output.into_par_iter().try_for_each(|MatrixOutput { part, values, scales }| {
            let weights = &expert[part as usize];
            if weights.span.same_bytes_as() != Some(ExpertFormat::Mxfp4) {
                return Err(weights.error("is not MXFP4, unlike the first expert"));
            }
            if weights.scales.iter().any(|&exponent| exponent > LARGEST_SAFE_EXPONENT) {
                // Decoding fails on a weight that is not finite.
                weights.decode(0, weights.span.elements)?;
            }
            values.copy_from_slice(&weights.values);
            scales.copy_from_slice(&weights.scales);
            Ok(())
        })
    }

    fn decode(&self, _: &Container, matrix: StoredMatrix) -> Vec<f32> {
        let (rows, cols) = self.0.shape(matrix.part);
        decode_matrix(&Matrix::mxfp4(rows, cols, matrix.values, matrix.scales))
    }
}
