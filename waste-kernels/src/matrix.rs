//! Weights as they are stored.

use std::ops::Range;

use crate::codebooks::Codebooks;

/// Columns that share a scale in the integer kernels.
pub(crate) const GROUP: usize = 128;
/// Rows whose RVQ indices lie side by side, and the height of an expanded tile.
pub(crate) const BLOCK: usize = 64;
/// Columns in one RVQ vector.
pub(crate) const VECTOR: usize = 8;
/// Columns that share a scale in MXFP4.
pub(crate) const MX_GROUP: usize = 32;

/// A borrowed matrix of `rows` outputs by `cols` inputs, in any storage format.
///
/// Bytes are little-endian and need no alignment. Constructors panic on a wrong length.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    rows: usize,
    cols: usize,
    pub(crate) data: Data<'a>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Data<'a> {
    F32(&'a [f32]),
    Bf16(&'a [u8]),
    Grouped(Grouped<'a>),
    Rvq(Rvq<'a>),
}

/// What one weight of a [`Grouped`] matrix is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Code {
    Q3,
    Q4,
    Q8,
    Mx,
}

/// Row-major codes, with a scale for each run of `group` columns.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grouped<'a> {
    pub code: Code,
    pub group: usize,
    pub values: &'a [u8],
    pub scales: &'a [u8],
    pub row_bytes: usize,
    pub scale_bytes: usize,
}

impl<'a> Grouped<'a> {
    /// The codes and the scales of one row.
    #[inline(always)]
    pub fn row(&self, row: usize) -> (&'a [u8], &'a [u8]) {
        (
            &self.values[row * self.row_bytes..][..self.row_bytes],
            &self.scales[row * self.scale_bytes..][..self.scale_bytes],
        )
    }

    #[inline(always)]
    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        let cut = |width: usize| rows.start * width..rows.end * width;
        Self {
            values: &self.values[cut(self.row_bytes)],
            scales: &self.scales[cut(self.scale_bytes)],
            ..*self
        }
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.scales.len() / self.scale_bytes
    }
}

/// Codebook indices by block of rows, then vector, then row; and a scale for each row.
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
}

impl<'a> Matrix<'a> {
    fn new(rows: usize, cols: usize, data: Data<'a>) -> Self {
        assert!(rows > 0 && cols > 0, "a matrix cannot be empty");
        Self { rows, cols, data }
    }

    /// Row-major floats.
    pub fn f32(rows: usize, cols: usize, values: &'a [f32]) -> Self {
        assert_eq!(values.len(), rows * cols);
        Self::new(rows, cols, Data::F32(values))
    }

    /// Row-major bfloat16.
    pub fn bf16(rows: usize, cols: usize, values: &'a [u8]) -> Self {
        assert_eq!(values.len(), rows * cols * 2);
        Self::new(rows, cols, Data::Bf16(values))
    }

    /// Q3G, Q4G or Q8G: integers of 3, 4 or 8 `bits`, and an f16 scale for each `group` columns.
    ///
    /// Rows are padded to whole groups. The integer kernels serve groups of 128.
    pub fn grouped(
        [rows, cols]: [usize; 2],
        bits: u32,
        group: usize,
        values: &'a [u8],
        scales: &'a [u8],
    ) -> Self {
        let groups = cols.div_ceil(group);
        let (code, row_bytes) = match bits {
            3 => (Code::Q3, (groups * group * 3).div_ceil(8) + 1),
            4 if group.is_multiple_of(2) => (Code::Q4, groups * group / 2),
            8 => (Code::Q8, groups * group),
            _ => panic!("no format has {bits} bits in groups of {group}"),
        };
        let data = Grouped { code, group, values, scales, row_bytes, scale_bytes: groups * 2 };
        Self::checked(rows, cols, data)
    }

    /// MXFP4: two E2M1 numbers to a byte, and a power-of-two scale for each 32 columns.
    pub fn mxfp4(rows: usize, cols: usize, values: &'a [u8], scales: &'a [u8]) -> Self {
        assert!(cols.is_multiple_of(MX_GROUP));
        let (group, row_bytes, scale_bytes) = (MX_GROUP, cols / 2, cols / MX_GROUP);
        let data = Grouped { code: Code::Mx, group, values, scales, row_bytes, scale_bytes };
        Self::checked(rows, cols, data)
    }

    fn checked(rows: usize, cols: usize, data: Grouped<'a>) -> Self {
        assert_eq!(data.values.len(), rows * data.row_bytes);
        assert_eq!(data.scales.len(), rows * data.scale_bytes);
        Self::new(rows, cols, Data::Grouped(data))
    }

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
        Self::new(rows, cols, Data::Rvq(Rvq { books, indices, scales, vectors }))
    }

    /// The number of outputs.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of inputs.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// The size of the stored weights and scales.
    pub fn bytes(&self) -> usize {
        match self.data {
            Data::F32(values) => values.len() * 4,
            Data::Bf16(values) => values.len(),
            Data::Grouped(m) => m.values.len() + m.scales.len(),
            Data::Rvq(m) => m.indices.len() + m.scales.len() * 2,
        }
    }

    /// Keeps only these rows. An RVQ matrix can be cut only before a multiple of 64.
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        let cut = |width: usize| rows.start * width..rows.end * width;
        let data = match self.data {
            Data::F32(values) => Data::F32(&values[cut(self.cols)]),
            Data::Bf16(values) => Data::Bf16(&values[cut(self.cols * 2)]),
            Data::Grouped(m) => Data::Grouped(m.slice_rows(rows.clone())),
            Data::Rvq(m) => {
                assert!(rows.start.is_multiple_of(BLOCK));
                let width = m.vectors * m.books.index_bytes();
                let indices =
                    &m.indices[rows.start * width..rows.end.next_multiple_of(BLOCK) * width];
                Data::Rvq(Rvq { indices, scales: &m.scales[cut(1)], ..m })
            }
        };
        Self::new(rows.len(), self.cols, data)
    }
}
