//! Trellis-coded quantization of rotated rows, in 2, 3 or 4 bits a weight. `docs/format.md` has the bytes.
//!
//! A row is one plane of coded bits and then the planes of plain bits. Each plane has a bit for every
//! column. A weight's coded bit and those of the five rows above it choose one of four subsets of the
//! levels, and its plain bits choose a level of that subset.

use std::ops::Range;

use super::{Matrix, Weights};

/// The rows that are coded together. Above the first row of each band, all coded bits count as zero.
pub const BAND_ROWS: usize = 256;
/// The columns whose bits share four bytes of a plane. Rows are padded to a multiple of it.
pub(crate) const CHUNK: usize = 32;
/// How many rows above a weight have a say in its subset.
pub(crate) const MEMORY: usize = 5;
/// The largest magnitude that a level may have. Levels are odd, so `(level + 63) / 2` takes six bits.
pub(crate) const LEVEL_LIMIT: i32 = 63;

/// A weight is its level times its row's scale times this, which keeps scales in the normal range of f16.
pub(crate) const LEVEL_UNIT: f32 = 1.0 / 32.0;

/// The positive levels of a code of `bits` bits, in ascending order. The negative ones mirror them.
pub(crate) const fn magnitudes(bits: usize) -> &'static [i32] {
    match bits {
        2 => &[5, 17, 29, 51],
        3 => &[3, 7, 13, 19, 25, 33, 45, 63],
        4 => &[1, 3, 5, 7, 9, 11, 13, 15, 19, 21, 25, 29, 33, 39, 47, 59],
        _ => panic!("a trellis code has 2, 3 or 4 bits"),
    }
}

/// Level number `index`, counted from the lowest. Its subset is `index % 4`.
pub(crate) const fn level(bits: usize, index: usize) -> i32 {
    let magnitudes = magnitudes(bits);
    match index.checked_sub(magnitudes.len()) {
        Some(positive) => magnitudes[positive],
        None => -magnitudes[magnitudes.len() - 1 - index],
    }
}

/// The subset that Ungerboeck's 32-state code gives a weight. Bit `d` of `window` is the coded bit of
/// the weight `d` rows above it.
#[inline(always)]
pub(crate) const fn subset(window: u16) -> u16 {
    2 * ((window ^ window >> 2 ^ window >> 5) & 1) + (window >> 3 & 1)
}

/// Some rows of a trellis-coded matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trellis<'a> {
    pub bits: usize,
    /// The bytes of one plane of one row.
    pub plane_bytes: usize,
    /// The codes of the whole matrix, since a row cannot be decoded without those above it.
    pub values: &'a [u8],
    /// The number of the first row in view.
    pub first_row: usize,
    /// The f16 scale of each row in view.
    pub scales: &'a [[u8; 2]],
    /// The f16 factor of each input, or nothing if all are 1.
    pub column_scales: &'a [[u8; 2]],
}

impl<'a> Trellis<'a> {
    #[inline(always)]
    pub fn row_bytes(&self) -> usize {
        self.bits * self.plane_bytes
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.scales.len()
    }

    /// The codes of some rows in view.
    #[inline(always)]
    pub fn codes(&self, rows: Range<usize>) -> &'a [u8] {
        &self.values[(self.first_row + rows.start) * self.row_bytes()..]
            [..rows.len() * self.row_bytes()]
    }

    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        Self { first_row: self.first_row + rows.start, scales: &self.scales[rows], ..*self }
    }

    /// The size of the codes and the scales of the rows in view.
    pub fn bytes(&self) -> usize {
        self.rows() * (self.row_bytes() + 2)
    }
}

impl<'a> Matrix<'a> {
    /// Trellis codes of 2, 3 or 4 `bits`. `scales` has an f16 for each row, and may go on with an f16
    /// for each column.
    pub fn trellis(
        [rows, cols]: [usize; 2],
        bits: u32,
        values: &'a [u8],
        scales: &'a [u8],
    ) -> Self {
        let (bits, plane_bytes) = (bits as usize, cols.next_multiple_of(CHUNK) / 8);
        assert!((2..=4).contains(&bits), "a trellis code has 2, 3 or 4 bits, not {bits}");
        assert_eq!(values.len(), rows * bits * plane_bytes);
        assert!([2 * rows, 2 * (rows + cols)].contains(&scales.len()));
        let (scales, column_scales) = scales.as_chunks().0.split_at(rows);
        let data = Trellis { bits, plane_bytes, values, first_row: 0, scales, column_scales };
        Self::new(rows, cols, Weights::Trellis(data))
    }
}
