//! Row-major bfloat16, which keeps the experts of most releases without loss.

use serde_json::{Value, json};

use super::{Encoding, MatrixFault, Part, RandomMatrix, Sections};
use crate::random::Random;

/// The layout of an expert's matrices in bfloat16.
pub(super) struct Bf16;

impl Encoding for Bf16 {
    fn name(&self) -> String {
        "BF16".to_owned()
    }

    fn version(&self) -> usize {
        1
    }

    fn record_codes(&self) -> &'static [u8] {
        &[9]
    }

    fn to_json(&self) -> Value {
        json!({ "fmt": self.name(), "bits_per_weight": 16.0 })
    }

    fn side_multiple(&self) -> usize {
        1
    }

    fn matrix_bytes(&self, _: Part, rows: usize, cols: usize) -> Sections<usize> {
        Sections { values: 2 * rows * cols, scales: 0 }
    }

    /// A value that is not finite is left to show in the layer's output.
    fn find_fault(&self, _: Sections<&[u8]>) -> Option<MatrixFault> {
        None
    }

    fn fill_random(&self, random: &mut Random, matrix: RandomMatrix) {
        let RandomMatrix { sections: matrix, std, .. } = matrix;
        random.fill_bf16(matrix.values, 0.0, std);
    }
}
