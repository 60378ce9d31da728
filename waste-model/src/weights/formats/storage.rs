//! The formats of the trunk's matrices.

use waste_format::{Storage, TrunkEntry};
use waste_kernels::Matrix;

use super::StoredMatrix;
use crate::{Error, Result};

/// How a matrix of the trunk is stored. Unlike [`Storage`], it has only the kinds that we can run.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TrunkFormat {
    F32,
    Bf16,
    /// Integers of so many bits, with an f16 scale for each group of columns.
    Grouped {
        bits: u32,
        group: usize,
    },
    /// Trellis codes of four bits, with an f16 scale for each row.
    T4,
}

/// Enough about a kind of float to tell whether a stored one is finite.
#[derive(Clone, Copy)]
pub(crate) struct FloatLayout {
    pub bytes: usize,
    /// The bits of the exponent, within the last two bytes.
    pub exponent: u16,
}

impl TrunkFormat {
    /// The format of an entry, or an error that names its storage.
    pub fn of(entry: &TrunkEntry) -> Result<Self> {
        match entry.storage {
            Storage::F32 => Ok(Self::F32),
            Storage::Bf16 => Ok(Self::Bf16),
            Storage::Q3G | Storage::Q4G | Storage::Q8G => {
                Ok(Self::Grouped { bits: entry.storage.bits() as u32, group: entry.group })
            }
            Storage::T4 => Ok(Self::T4),
            other => Err(Error::unsupported("trunk storage", &other)),
        }
    }

    /// Views stored bytes as a matrix. F32 values must be aligned.
    pub fn view(self, stored: StoredMatrix) -> Matrix {
        let StoredMatrix { rows, cols, values, scales } = stored;
        match self {
            Self::F32 => Matrix::f32(rows, cols, bytemuck::cast_slice(values)),
            Self::T4 => Matrix::trellis([rows, cols], 4, values, scales),
            Self::Bf16 => Matrix::bf16(rows, cols, values),
            Self::Grouped { bits, group } => {
                Matrix::grouped([rows, cols], bits, group, values, scales)
            }
        }
    }

    /// The floats that the values are, and those that the scales are. Integers give `None`.
    pub fn floats(self) -> [Option<FloatLayout>; 2] {
        let layout = |bytes, exponent| Some(FloatLayout { bytes, exponent });
        match self {
            Self::F32 => [layout(4, 0x7f80), None],
            Self::Bf16 => [layout(2, 0x7f80), None],
            Self::Grouped { .. } | Self::T4 => [None, layout(2, 0x7c00)],
        }
    }
}
