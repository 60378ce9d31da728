//! Experts in residual vector quantization, whose matrices share codebooks within a layer.

use waste_format::{Part, Vq};
use waste_kernels::{Codebooks, Form, Matrix, Method};

use super::{CodebookEntries, ExpertFormat, MatrixViewer, StoredMatrix};

/// Views the matrices of experts in residual vector quantization.
pub(super) struct Rvq(pub Vq);

impl ExpertFormat for Rvq {
    fn viewer(&self, _: Part, codebooks: CodebookEntries) -> Box<dyn MatrixViewer> {
        let widen = |&bits: &u16| half::f16::from_bits(bits).to_f32();
        let floats: Vec<f32> = codebooks.as_flattened().iter().map(widen).collect();
        Box::new(Codebooks::new(self.0.stages, self.0.index_bits as u32, &floats))
    }

    fn viewer_bytes(&self) -> usize {
        Codebooks::memory(self.0.stages)
    }

    /// A single token's input becomes a table of its products with every codebook entry.
    fn operand_bytes(&self, method: Method, cols: usize) -> usize {
        Form::max_bytes(method, cols, true)
    }
}

impl MatrixViewer for Codebooks {
    fn view<'a>(&'a self, stored: StoredMatrix<'a>) -> Matrix<'a> {
        Matrix::rvq([stored.rows, stored.cols], self, stored.values, stored.scales)
    }
}
