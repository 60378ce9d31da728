//! Experts in MXFP4, as the release has them.

use waste_format::Part;
use waste_kernels::Matrix;

use super::{CodebookEntries, ExpertFormat, MatrixViewer, StoredMatrix};

/// Views the matrices of experts in MXFP4.
pub(super) struct Mxfp4;

impl ExpertFormat for Mxfp4 {
    fn viewer(&self, _: Part, _: CodebookEntries) -> Box<dyn MatrixViewer> {
        Box::new(Self)
    }
}

impl MatrixViewer for Mxfp4 {
    fn view<'a>(&'a self, stored: StoredMatrix<'a>) -> Matrix<'a> {
        Matrix::mxfp4(stored.rows, stored.cols, stored.values, stored.scales)
    }
}
