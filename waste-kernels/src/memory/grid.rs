//! Strided two-dimensional views of `f32` slices.

use std::marker::PhantomData;
use std::ops::Range;

/// A shared view of `rows × cols` floats, with contiguous rows.
#[derive(Clone, Copy, Debug)]
pub struct Grid<'a> {
    pub(crate) data: &'a [f32],
    pub(crate) stride: usize,
    rows: usize,
    cols: usize,
}

impl<'a> Grid<'a> {
    /// Views `data` as rows of `cols` floats.
    #[inline]
    pub fn new(data: &'a [f32], cols: usize) -> Self {
        assert!(cols > 0 && data.len().is_multiple_of(cols), "not a whole number of rows");
        Self { data, stride: cols, rows: data.len() / cols, cols }
    }

    /// The number of rows.
    #[inline]
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    #[inline]
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// One row.
    #[inline]
    pub fn row(&self, row: usize) -> &'a [f32] {
        assert!(row < self.rows);
        &self.data[row * self.stride..][..self.cols]
    }

    /// Keeps only these rows.
    #[inline]
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start < rows.end && rows.end <= self.rows);
        Self { data: &self.data[rows.start * self.stride..], rows: rows.len(), ..self }
    }

    /// Keeps only these columns.
    #[inline]
    pub fn slice_cols(self, cols: Range<usize>) -> Self {
        assert!(cols.start < cols.end && cols.end <= self.cols);
        Self { data: &self.data[cols.start..], cols: cols.len(), ..self }
    }
}

/// An exclusive view of `rows × cols` floats, which threads can share out by columns.
#[derive(Debug)]
pub struct GridMut<'a> {
    start: *mut f32,
    stride: usize,
    rows: usize,
    cols: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a view is the only way to its elements, as a `&mut [f32]` is.
unsafe impl Send for GridMut<'_> {}

impl<'a> GridMut<'a> {
    /// Views `data` as rows of `cols` floats.
    #[inline]
    pub fn new(data: &'a mut [f32], cols: usize) -> Self {
        assert!(cols > 0 && data.len().is_multiple_of(cols), "not a whole number of rows");
        let rows = data.len() / cols;
        Self { start: data.as_mut_ptr(), stride: cols, rows, cols, borrow: PhantomData }
    }

    /// The number of rows.
    #[inline]
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    #[inline]
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// One row.
    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: the row lies in the view, which `&mut self` borrows exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.cols) }
    }

    /// Borrows the view, so that it can be used again afterwards.
    #[inline]
    pub fn reborrow(&mut self) -> GridMut<'_> {
        GridMut { borrow: PhantomData, ..*self }
    }

    /// Keeps only these columns.
    #[inline]
    pub fn slice_cols(self, cols: Range<usize>) -> Self {
        assert!(cols.start <= cols.end && cols.end <= self.cols);
        Self { start: self.start.wrapping_add(cols.start), cols: cols.len(), ..self }
    }

    /// Splits the view into the columns before `col` and the rest.
    pub fn split_at_col(self, col: usize) -> (Self, Self) {
        let (cols, twin) = (self.cols, Self { borrow: PhantomData, ..self });
        (self.slice_cols(0..col), twin.slice_cols(col..cols))
    }

    /// Cuts the view into runs of at most `width` columns, each with its first column's number.
    pub fn split_cols(self, width: usize) -> impl Iterator<Item = (usize, Self)> + Send {
        (0..self.cols).step_by(width).map(move |first| {
            let whole = &self;
            let part = Self { borrow: PhantomData, ..*whole };
            (first, part.slice_cols(first..whole.cols.min(first + width)))
        })
    }

    /// Cuts the view into runs of at most `height` rows, each with its first row's number.
    pub fn split_rows(
        self,
        height: usize,
    ) -> impl DoubleEndedIterator<Item = (usize, Self)> + Send {
        (0..self.rows).step_by(height).map(move |first| {
            let whole = &self;
            let start = whole.start.wrapping_add(first * whole.stride);
            (first, Self { start, rows: height.min(whole.rows - first), ..*whole })
        })
    }
}
