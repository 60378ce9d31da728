//! The bytes of a matrix and their meaning, for code that multiplies it on another device.

use super::trellis::{BAND_ROWS, LEVEL_UNIT, MEMORY, magnitudes};
use super::{Code, Matrix, Weights};

/// How the weights of a matrix are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encoding {
    /// See [`Matrix::f32`].
    F32,
    /// See [`Matrix::bf16`].
    Bf16,
    /// See [`Matrix::grouped`].
    Grouped {
        /// The bits of an integer.
        bits: u32,
        /// The columns that share a scale.
        group: usize,
    },
    /// See [`Matrix::mxfp4`].
    Mxfp4,
    /// See [`Matrix::trellis`].
    Trellis {
        /// The bits of a weight.
        bits: u32,
    },
}

/// The stored bytes of a matrix whose rows lie one after another.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Layout<'a> {
    /// How the weights are stored.
    pub encoding: Encoding,
    /// The codes of the [`rows_above`](Self::rows_above), and then those of the matrix's own rows.
    pub values: &'a [u8],
    /// The bytes of one row of `values`.
    pub row_bytes: usize,
    /// The scales of the matrix's own rows.
    pub scales: &'a [u8],
    /// The f16 factor of each input, or nothing if all are 1.
    pub column_scales: &'a [u8],
    /// How many earlier rows have a say in the first. Only a slice of a trellis matrix has any.
    pub rows_above: usize,
    /// The place of the first row in its band of a trellis code.
    pub band_row: usize,
}

impl Layout<'_> {
    /// The rows of a trellis matrix that are coded together.
    pub const BAND_ROWS: usize = BAND_ROWS;
    /// A trellis weight is its level times its row's scale times this.
    pub const LEVEL_UNIT: f32 = LEVEL_UNIT;

    /// The positive levels of a trellis code of 2, 3 or 4 `bits`, in ascending order. All are odd.
    pub fn magnitudes(bits: u32) -> &'static [i32] {
        magnitudes(bits as usize)
    }
}

impl<'a> Matrix<'a> {
    /// Its stored bytes. An RVQ matrix has none of this kind, since its rows are interleaved.
    pub fn layout(&self) -> Option<Layout<'a>> {
        let plain = |encoding, values: &'a [u8], scales| Layout {
            encoding,
            values,
            row_bytes: values.len() / self.rows,
            scales,
            column_scales: &[],
            rows_above: 0,
            band_row: 0,
        };
        Some(match self.data {
            Weights::F32(values) => plain(Encoding::F32, bytemuck::cast_slice(values), &[]),
            Weights::Bf16(values) => plain(Encoding::Bf16, values, &[]),
            Weights::Grouped(m) => {
                let encoding = match m.code {
                    Code::Q3 => Encoding::Grouped { bits: 3, group: m.group },
                    Code::Q4 => Encoding::Grouped { bits: 4, group: m.group },
                    Code::Q8 => Encoding::Grouped { bits: 8, group: m.group },
                    Code::Mx => Encoding::Mxfp4,
                };
                plain(encoding, m.values, m.scales)
            }
            Weights::Trellis(m) => {
                let (band_row, row_bytes) = (m.first_row % BAND_ROWS, m.row_bytes());
                let rows_above = band_row.min(MEMORY);
                let rows = m.first_row - rows_above..m.first_row + self.rows;
                Layout {
                    encoding: Encoding::Trellis { bits: m.bits as u32 },
                    values: &m.values[rows.start * row_bytes..rows.end * row_bytes],
                    row_bytes,
                    scales: m.scales.as_flattened(),
                    column_scales: m.column_scales.as_flattened(),
                    rows_above,
                    band_row,
                }
            }
            Weights::Rvq(_) => return None,
        })
    }
}
