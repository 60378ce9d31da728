//! Row-major IEEE single precision, which keeps the experts of any release without loss.

use serde_json::{Value, json};

use super::{Encoding, MatrixFault, Part, RandomMatrix, Sections};
use crate::random::Random;

/// The layout of an expert's matrices in single precision.
pub(super) struct F32;

impl Encoding for F32 {
    fn name(&self) -> String {
        "F32".to_owned()
    }

    fn version(&self) -> usize {
        2
    }

    fn record_codes(&self) -> &'static [u8] {
        &[11]
    }

    fn to_json(&self) -> Value {
        json!({ "fmt": self.name(), "bits_per_weight": 32.0 })
    }

    fn side_multiple(&self) -> usize {
        1
    }

    fn matrix_bytes(&self, _: Part, rows: usize, cols: usize) -> Sections<usize> {
        Sections { values: 4 * rows * cols, scales: 0 }
    }

    /// A value that is not finite is left to show in the layer's output.
    fn find_fault(&self, _: Sections<&[u8]>) -> Option<MatrixFault> {
        None
    }

    fn fill_random(&self, random: &mut Random, matrix: RandomMatrix) {
        let RandomMatrix { sections: matrix, std, .. } = matrix;
        matrix.values.as_chunks_mut().0.fill_with(|| (std * random.bell()).to_le_bytes());
    }
}
