//! Weights as they are stored: a borrowed view for each format, behind one [`Matrix`].
//!
//! # Adding a weight format
//!
//! 1. `formats/NAME.rs` gets the view of its bytes, with `bytes` and `slice_rows`, and a constructor
//!    of [`Matrix`] that checks their lengths. Add the view to [`Weights`] below. The compiler then
//!    shows every `match` that needs an arm, in this file, `layout.rs` and `products/by_format.rs`.
//! 2. `products/NAME.rs` gets `decode`, which widens a row to floats, and `form`, which says how the
//!    input is prepared. With `decode` and a form of plain floats the format already works, exactly
//!    and slowly, on every CPU.
//! 3. For fast batches, add a method to `Isa` in `backends/isa.rs` that expands the weights to int8
//!    panels, and ask for `OperandKind::Groups`. The tile kernels are shared by all formats.
//! 4. For fast single tokens, add a `vector_product` to `products/NAME.rs` and its kernel to `Isa`.
//!    If no present form of the input suits it, add an `OperandKind` in `products/operand.rs`, and
//!    count it in `Form::max_bytes`.
//! 5. Each new method of `Isa` defaults to plain Rust in `backends/portable/`, which defines its
//!    result. The other back ends override it where that is faster.
//! 6. `encode/` gets its encoder, which must give the same bytes on every CPU.
//! 7. `tests/support/mod.rs` gets its definition, and `FORMATS` in `tests/products.rs` a row. That
//!    holds every method on every back end to the definition.

pub(crate) mod codebooks;
mod grouped;
pub(crate) mod kv;
pub(crate) mod layout;
mod rvq;
pub(crate) mod trellis;

use std::ops::Range;

pub(crate) use self::grouped::{Code, Grouped, integer, mx_blocks};
pub(crate) use self::rvq::Rvq;
pub(crate) use self::trellis::Trellis;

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
    pub(crate) data: Weights<'a>,
}

/// The stored weights of a matrix, with one variant for each kind of format.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Weights<'a> {
    F32(&'a [f32]),
    Bf16(&'a [u8]),
    Grouped(Grouped<'a>),
    Rvq(Rvq<'a>),
    Trellis(Trellis<'a>),
}

impl<'a> Matrix<'a> {
    fn new(rows: usize, cols: usize, data: Weights<'a>) -> Self {
        assert!(rows > 0 && cols > 0, "a matrix cannot be empty");
        Self { rows, cols, data }
    }

    /// Row-major floats.
    pub fn f32(rows: usize, cols: usize, values: &'a [f32]) -> Self {
        assert_eq!(values.len(), rows * cols);
        Self::new(rows, cols, Weights::F32(values))
    }

    /// Row-major bfloat16.
    pub fn bf16(rows: usize, cols: usize, values: &'a [u8]) -> Self {
        assert_eq!(values.len(), rows * cols * 2);
        Self::new(rows, cols, Weights::Bf16(values))
    }

    /// The number of outputs.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of inputs.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// The number of columns that a product walks. A rotation spreads the inputs over a row's padding.
    pub(crate) fn stored_cols(&self) -> usize {
        match self.data {
            Weights::Trellis(m) => 8 * m.plane_bytes,
            Weights::F32(_) | Weights::Bf16(_) | Weights::Grouped(_) | Weights::Rvq(_) => self.cols,
        }
    }

    /// The size of the stored weights and scales.
    pub fn bytes(&self) -> usize {
        match self.data {
            Weights::F32(values) => values.len() * 4,
            Weights::Bf16(values) => values.len(),
            Weights::Grouped(m) => m.bytes(),
            Weights::Rvq(m) => m.bytes(),
            Weights::Trellis(m) => m.bytes(),
        }
    }

    /// A number of rows that the kernels take together, and at whose multiples it can be cut.
    pub(crate) fn row_step(&self) -> usize {
        match self.data {
            Weights::Rvq(_) => BLOCK,
            Weights::F32(_) | Weights::Bf16(_) | Weights::Grouped(_) | Weights::Trellis(_) => 4,
        }
    }

    /// Keeps only these rows. An RVQ matrix can be cut only before a multiple of 64.
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        let cut = |width: usize| rows.start * width..rows.end * width;
        let data = match self.data {
            Weights::F32(values) => Weights::F32(&values[cut(self.cols)]),
            Weights::Bf16(values) => Weights::Bf16(&values[cut(self.cols * 2)]),
            Weights::Grouped(m) => Weights::Grouped(m.slice_rows(rows.clone())),
            Weights::Rvq(m) => Weights::Rvq(m.slice_rows(rows.clone())),
            Weights::Trellis(m) => Weights::Trellis(m.slice_rows(rows.clone())),
        };
        Self::new(rows.len(), self.cols, data)
    }
}
