//! Weights on their way to a GPU, and those that stay there.

use std::ops::Range;

use waste_kernels::{Encoding, Layout, Matrix};
use wgpu::{Buffer, BufferUsages};

use super::Gpu;
use crate::device::Stream;
use crate::shaders::records::ABSENT;
use crate::shaders::{BLOCK, Format};
use crate::sizes::{MEMORY_BLOCK, SHELF_BYTES, UPLOAD_ALIGN, allocated};
use crate::{Error, Result};

/// The most that a matrix's upload takes besides its rows: five earlier rows of a trellis code, and padding.
const EXTRA_ROWS: usize = 5;
const EXTRA_BYTES: usize = 2 * UPLOAD_ALIGN;

/// The matrix of a product.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Weights<'a> {
    /// A matrix in RAM, which is uploaded for the product.
    Host(Matrix<'a>),
    /// A matrix that the GPU holds.
    Resident(&'a Resident),
}

/// A matrix that one GPU holds, in pieces of whole rows. It is empty until [`Gpu::extend`] fills it.
#[derive(Debug, Default)]
pub struct Resident {
    pub(super) pieces: Vec<Piece>,
    column_scales: Vec<u8>,
}

/// Some rows of a matrix, in a buffer of the device.
#[derive(Clone, Debug)]
pub(super) struct Piece {
    pub buffer: Buffer,
    /// Its rows, by their numbers in the whole matrix.
    pub rows: Range<usize>,
    pub shape: RowShape,
    pub place: Place,
}

/// How the rows of a matrix are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RowShape {
    pub format: Format,
    pub cols: usize,
    pub row_bytes: usize,
    pub scale_bytes: usize,
    pub group_blocks: usize,
    pub band_row: usize,
    pub has_column_scales: bool,
}

/// Where the parts of a matrix start in their buffer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub values: u32,
    pub scales: u32,
    pub biases: u32,
}

impl RowShape {
    pub fn of<'a>(matrix: &Matrix<'a>) -> Result<(Self, Layout<'a>)> {
        let known = matrix.layout().and_then(|layout| Some((Format::of(layout.encoding)?, layout)));
        let (format, layout) = known.ok_or(Error::Unsupported("this weight format"))?;
        let group =
            if let Encoding::Grouped { group, .. } = layout.encoding { group } else { BLOCK };
        let shape = Self {
            format,
            cols: matrix.cols(),
            row_bytes: layout.row_bytes,
            scale_bytes: layout.scales.len() / matrix.rows(),
            group_blocks: group / BLOCK,
            band_row: layout.band_row,
            has_column_scales: !layout.column_scales.is_empty(),
        };
        Ok((shape, layout))
    }

    /// The most bytes that the upload of so many rows takes.
    pub fn upload_bytes(&self, rows: usize) -> usize {
        (rows + EXTRA_ROWS) * (self.row_bytes + self.scale_bytes) + EXTRA_BYTES
    }

    /// The most rows whose upload takes at most so many bytes.
    pub fn rows_within(&self, bytes: usize) -> usize {
        bytes.saturating_sub(self.upload_bytes(0)) / (self.row_bytes + self.scale_bytes)
    }
}

impl Place {
    fn new(layout: &Layout, values: usize, scales: usize) -> Self {
        let values = (values + layout.rows_above * layout.row_bytes) as u32;
        Self { values, scales: scales as u32, biases: ABSENT }
    }

    /// Adds a matrix to the uploads of the present submission.
    pub fn upload(stream: &mut Stream, layout: &Layout) -> Result<Self> {
        Ok(Self::new(layout, stream.upload(layout.values)?, stream.upload(layout.scales)?))
    }
}

impl Resident {
    /// The memory that the GPU needs for a piece of so many bytes.
    pub fn device_bytes(piece_bytes: usize) -> u64 {
        match piece_bytes + EXTRA_BYTES {
            // Up to an eighth of a shelf is left empty.
            bytes @ ..MEMORY_BLOCK => (bytes + bytes / 6) as u64,
            bytes => allocated(bytes) as u64,
        }
    }

    fn rows(&self) -> usize {
        self.pieces.last().map_or(0, |piece| piece.rows.end)
    }
}

impl<'a> Weights<'a> {
    pub(super) fn rows(&self) -> usize {
        match self {
            Self::Host(matrix) => matrix.rows(),
            Self::Resident(resident) => resident.rows(),
        }
    }

    /// The shape of its rows, and its column scales.
    pub(super) fn shape(&self) -> Result<(RowShape, &'a [u8])> {
        match *self {
            Self::Host(matrix) => {
                RowShape::of(&matrix).map(|(shape, it)| (shape, it.column_scales))
            }
            Self::Resident(resident) => {
                let first = resident.pieces.first().expect("a resident matrix has been filled");
                Ok((first.shape, &resident.column_scales))
            }
        }
    }
}

impl Gpu {
    /// Uploads `rows`, and adds them below those that `matrix` has. So a caller never needs to hold a large
    /// matrix whole. All rows of a matrix must have the same format, width and column scales.
    pub fn extend(&mut self, matrix: &mut Resident, rows: Matrix) -> Result<()> {
        self.stream.start()?;
        let (shape, layout) = RowShape::of(&rows)?;
        let first = matrix.pieces.first().map_or(shape, |piece| piece.shape);
        assert_eq!((first.format, first.cols), (shape.format, shape.cols));
        matrix.column_scales = layout.column_scales.to_vec();
        let height = shape.rows_within(self.adapter.largest_buffer).max(1);
        for top in (0..rows.rows()).step_by(height) {
            let part = rows.slice_rows(top..rows.rows().min(top + height));
            let (shape, layout) = RowShape::of(&part)?;
            let value_bytes = layout.values.len().next_multiple_of(UPLOAD_ALIGN);
            let (buffer, start) =
                self.allocate(value_bytes + layout.scales.len().next_multiple_of(UPLOAD_ALIGN))?;
            let scales = start + value_bytes;
            self.stream.keep(layout.values, &buffer, start)?;
            self.stream.keep(layout.scales, &buffer, scales)?;
            let rows = matrix.rows()..matrix.rows() + part.rows();
            matrix.pieces.push(Piece {
                buffer,
                rows,
                shape,
                place: Place::new(&layout, start, scales),
            });
        }
        self.stream.finish(&mut [])
    }

    /// Finds a buffer and a place in it for a resident piece.
    fn allocate(&mut self, bytes: usize) -> Result<(Buffer, usize)> {
        let (device, size) = (&self.stream.device, SHELF_BYTES.min(self.adapter.largest_buffer));
        if bytes >= MEMORY_BLOCK.min(size) {
            return Ok((device.storage(bytes, BufferUsages::COPY_DST)?, 0));
        }
        let (shelf, start) = match self.shelf.take().filter(|(_, taken)| taken + bytes <= size) {
            Some(last) => last,
            None => (device.storage(size, BufferUsages::COPY_DST)?, 0),
        };
        self.shelf = Some((shelf.clone(), start + bytes));
        Ok((shelf, start))
    }
}
