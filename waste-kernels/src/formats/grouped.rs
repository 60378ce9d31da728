//! Q3G, Q4G, Q8G and MXFP4: the formats in which each group of a row's columns shares a scale.

use std::ops::Range;

use super::{MX_GROUP, Matrix, Weights};

/// How one weight of a [`Grouped`] matrix is encoded.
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

    /// The size of the codes and the scales.
    pub fn bytes(&self) -> usize {
        self.values.len() + self.scales.len()
    }
}

impl<'a> Matrix<'a> {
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
        Self::new(rows, cols, Weights::Grouped(data))
    }
}

/// The codes and the scales of the four MXFP4 blocks that make up one `group` of a row.
///
/// Rows are not padded, so the last group may have fewer. Its last block is then repeated in `spare`.
/// That changes no product, since the activations there are zero, nor the group's largest scale.
#[inline(always)]
pub(crate) fn mx_blocks<'a>(
    (values, scales): (&'a [u8], &[u8]),
    group: usize,
    spare: &'a mut [u8; 64],
) -> (&'a [u8; 64], [u8; 4]) {
    if let Some(codes) = values.as_chunks().0.get(group) {
        return (codes, scales.as_chunks().0[group]);
    }
    let (blocks, mut powers) = (values.as_chunks::<{ MX_GROUP / 2 }>().0, [0; 4]);
    for i in 0..4 {
        let block = (4 * group + i).min(blocks.len() - 1);
        (spare.as_chunks_mut().0[i], powers[i]) = (blocks[block], scales[block]);
    }
    (spare, powers)
}

/// The integer at `column` of a Q3G, Q4G or Q8G row.
#[inline(always)]
pub(crate) fn integer(code: Code, values: &[u8], column: usize) -> i8 {
    match code {
        Code::Q8 => values[column] as i8,
        Code::Q3 => {
            let (byte, bit) = (column * 3 / 8, column * 3 % 8);
            (u16::from_le_bytes([values[byte], values[byte + 1]]) >> bit & 7) as i8 - 4
        }
        Code::Q4 | Code::Mx => (values[column / 2] >> (column % 2 * 4) & 15) as i8 - 8,
    }
}
