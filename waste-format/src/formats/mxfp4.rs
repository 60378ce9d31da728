//! MXFP4: row-major 4-bit floats (E2M1), and a power of two (E8M0) for each block of columns.

use serde_json::{Value, json};

use super::{Encoding, MatrixFault, Part, RandomMatrix, Sections, largest};
use crate::random::Random;

/// The columns that share a scale.
const BLOCK: usize = 32;
const NAN_SCALE: u8 = u8::MAX;

/// The layout of an expert's matrices in MXFP4.
pub(super) struct Mxfp4;

impl Encoding for Mxfp4 {
    fn name(&self) -> String {
        "MXFP4".to_owned()
    }

    fn version(&self) -> usize {
        1
    }

    fn record_codes(&self) -> &'static [u8] {
        &[10]
    }

    fn to_json(&self) -> Value {
        json!({ "fmt": self.name(), "bits_per_weight": 4.25 })
    }

    fn side_multiple(&self) -> usize {
        BLOCK
    }

    fn matrix_bytes(&self, _: Part, rows: usize, cols: usize) -> Sections<usize> {
        Sections { values: rows * cols / 2, scales: rows * cols / BLOCK }
    }

    fn find_fault(&self, matrix: Sections<&[u8]>) -> Option<MatrixFault> {
        (largest(matrix.scales) == NAN_SCALE).then_some(MatrixFault::NonFiniteScale)
    }

    fn fill_random(&self, random: &mut Random, matrix: RandomMatrix) {
        let RandomMatrix { sections: matrix, std, .. } = matrix;
        random.fill(matrix.values);
        // Uniform nibbles have a spread of 2.93. Blocks take the two powers of two around the scale.
        let exponent = ((std / 2.93).to_bits() >> 23) as u8;
        matrix.scales.fill_with(|| exponent + (random.bits() & 1) as u8);
    }
}
