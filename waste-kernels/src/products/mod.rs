//! One thread's product of stored weights and tokens.
//!
//! Tokens are first prepared into an [`Operand`], in the [`Form`] that the matrix and the
//! [`Method`] call for. [`Backend::multiply`] then runs one of three loops:
//!
//! - [`exact`] widens the weights to floats, and serves every format. For a few tokens, [`floats`]
//!   stands in for it if the weights are floats already.
//! - [`tile`] expands the weights to int8, and serves every quantized format.
//! - The `vector_product` of [`grouped`], [`rvq`] or [`trellis`] multiplies the weights as they are stored.
//!
//! Every choice between formats is made in [`by_format`].

mod by_format;
mod exact;
mod floats;
mod grouped;
mod operand;
mod quantize;
mod rvq;
mod tile;
mod trellis;

use self::operand::OperandKind;
pub use self::operand::{Form, Method, Operand, Tokens};
pub(crate) use self::operand::{PrepareTask, prepare};
pub use self::tile::Tile;
use crate::backends::{Backend, dispatch};
use crate::formats::Matrix;
use crate::memory::GridMut;

impl Backend {
    /// Writes `matrix · x[t]` to row `t` of `out`, on this thread.
    ///
    /// `x` must have been prepared in a [`Form`] of this matrix and back end.
    pub fn multiply(self, matrix: &Matrix, x: Tokens, mut out: GridMut, tile: &mut Tile) {
        let (kind, cols) = x.shape();
        assert_eq!((matrix.rows(), matrix.cols()), (out.cols(), cols));
        let out = &mut out;
        match kind {
            OperandKind::Floats => dispatch!(self, |isa| exact::product(isa, matrix, x, out, tile)),
            OperandKind::Groups => dispatch!(self, |isa| tile::product(isa, matrix, x, out, tile)),
            OperandKind::Lanes(_)
            | OperandKind::TrellisLanes
            | OperandKind::Table(_)
            | OperandKind::Direct => {
                by_format::vector_product(self, matrix, x, out, tile);
            }
        }
    }

    /// Writes one row of `matrix` as floats.
    pub fn decode_row(self, matrix: &Matrix, row: usize, out: &mut [f32]) {
        assert!(row < matrix.rows() && out.len() == matrix.cols());
        dispatch!(self, |isa| by_format::decode_row(isa, matrix, row, out));
    }
}
