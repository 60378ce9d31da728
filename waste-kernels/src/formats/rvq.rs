//! Residual vector quantization (RVQ). Each eight weights of a row are the sum of one entry from each
//! of several codebooks, times the row's scale.

use std::ops::Range;

use super::codebooks::Codebooks;
use super::{BLOCK, Matrix, VECTOR, Weights};

/// The codebook indices of a matrix, and a scale for each row. The indices are ordered by block of
/// 64 rows, then by vector, then by row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rvq<'a> {
    pub books: &'a Codebooks,
    pub indices: &'a [u8],
    pub scales: &'a [[u8; 2]],
    pub vectors: usize,
}

impl<'a> Rvq<'a> {
    /// The indices of one block of rows at these vector positions.
    #[inline(always)]
    pub fn block(&self, block: usize, vectors: Range<usize>) -> &'a [u8] {
        let size = BLOCK * self.books.index_bytes();
        &self.indices[(block * self.vectors + vectors.start) * size..][..vectors.len() * size]
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.scales.len()
    }

    /// Keeps only these rows, which must start a block.
    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.start.is_multiple_of(BLOCK));
        let width = self.vectors * self.books.index_bytes();
        let indices = &self.indices[rows.start * width..rows.end.next_multiple_of(BLOCK) * width];
        Self { indices, scales: &self.scales[rows], ..*self }
    }

    /// The size of the indices and the scales.
    pub fn bytes(&self) -> usize {
        self.indices.len() + self.scales.len() * 2
    }
}

impl<'a> Matrix<'a> {
    /// Residual vector quantization: indices into `books` for each 8 columns, in blocks of 64
    /// rows, and an f16 scale for each row.
    pub fn rvq(
        [rows, cols]: [usize; 2],
        books: &'a Codebooks,
        indices: &'a [u8],
        scales: &'a [u8],
    ) -> Self {
        assert!(cols.is_multiple_of(VECTOR));
        let vectors = cols / VECTOR;
        assert_eq!(indices.len(), rows.next_multiple_of(BLOCK) * vectors * books.index_bytes());
        assert_eq!(scales.len(), rows * 2);
        let scales = scales.as_chunks().0;
        Self::new(rows, cols, Weights::Rvq(Rvq { books, indices, scales, vectors }))
    }
}
