//! Experts in trellis codes, which need nothing but their own bytes.

use waste_format::Part;
use waste_kernels::Matrix;

use super::{CodebookEntries, ExpertFormat, MatrixViewer, StoredMatrix};

/// Views the matrices of experts in trellis codes.
pub(super) struct Trellis(pub waste_format::Trellis);

/// Views a matrix of this many bits a weight.
struct Bits(u32);

impl ExpertFormat for Trellis {
    fn viewer(&self, part: Part, _: CodebookEntries) -> Box<dyn MatrixViewer> {
        Box::new(Bits(self.0.bits(part) as u32))
    }
}

impl MatrixViewer for Bits {
    fn view<'a>(&'a self, stored: StoredMatrix<'a>) -> Matrix<'a> {
        Matrix::trellis([stored.rows, stored.cols], self.0, stored.values, stored.scales)
    }
}
