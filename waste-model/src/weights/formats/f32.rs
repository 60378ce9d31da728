//! Experts in single precision.

use waste_format::Part;
use waste_kernels::Matrix;

use super::{CodebookEntries, ExpertFormat, MatrixViewer, StoredMatrix};

/// Views the matrices of experts in single precision.
pub(super) struct F32;

impl ExpertFormat for F32 {
    fn viewer(&self, _: Part, _: CodebookEntries) -> Box<dyn MatrixViewer> {
        Box::new(Self)
    }
}

impl MatrixViewer for F32 {
    /// A record is read to the start of a page, and its sections lie on 64-byte boundaries.
    fn view<'a>(&'a self, stored: StoredMatrix<'a>) -> Matrix<'a> {
        Matrix::f32(stored.rows, stored.cols, bytemuck::cast_slice(stored.values))
    }
}
