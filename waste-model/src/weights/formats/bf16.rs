//! Experts in bfloat16.

use waste_format::Part;
use waste_kernels::Matrix;

use super::{CodebookEntries, ExpertFormat, MatrixViewer, StoredMatrix};

/// Views the matrices of experts in bfloat16.
pub(super) struct Bf16;

impl ExpertFormat for Bf16 {
    fn viewer(&self, _: Part, _: CodebookEntries) -> Box<dyn MatrixViewer> {
        Box::new(Self)
    }
}

impl MatrixViewer for Bf16 {
    fn view<'a>(&'a self, stored: StoredMatrix<'a>) -> Matrix<'a> {
        Matrix::bf16(stored.rows, stored.cols, stored.values)
    }
}
