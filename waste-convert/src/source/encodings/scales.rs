//! Scales that each belong to a block of a matrix, or of every matrix in a stack.

use std::ops::Range;

use safetensors::Dtype;

use super::{DeclaredBlock, Decoder, Sections, StoredTensor};

/// The sides of the blocks that releases have. Two of them give a matrix the same number of blocks
/// only if both give it one block, so among these the shape of the scales leaves no doubt.
const USUAL_SIDES: [usize; 3] = [128, 32, 1];

/// Which scale belongs to which weight. The last blocks of a row or a column may be partial.
pub(super) struct ScaleGrid {
    /// The rows and the columns of one matrix.
    matrix: [usize; 2],
    /// The rows and the columns of one block.
    block: [usize; 2],
    /// The rows and the columns of one matrix's scales.
    grid: [usize; 2],
    decoder: &'static dyn Decoder,
}

impl ScaleGrid {
    /// Returns `None` unless `scales` fit weights of this `shape`.
    ///
    /// Shapes alone cannot tell the size of a block: 200 rows in two blocks may be cut after row 100
    /// or after row 128. So `declared` is tried first, then the usual sizes, and no others.
    pub fn new(shape: &[usize], scales: &StoredTensor, declared: DeclaredBlock) -> Option<Self> {
        let decoder: &dyn Decoder = match scales.dtype {
            Dtype::F32 => &super::f32::F32,
            Dtype::BF16 => &super::bf16::Bf16,
            Dtype::F16 => &super::f16::F16,
            Dtype::F8_E8M0 | Dtype::U8 => &E8M0,
            _ => return None,
        };
        let (stack, &[rows, cols]) = shape.split_last_chunk().filter(|_| !shape.contains(&0))?;
        let (rows, grid) = match scales.shape.strip_prefix(stack) {
            _ if scales.shape.iter().all(|&side| side == 1) => {
                (shape.iter().product::<usize>() / cols, [1, 1])
            }
            Some(&[]) => (rows, [1, 1]),
            Some(&[count]) if count == rows => (rows, [count, 1]),
            Some(&[high, wide]) => (rows, [high, wide]),
            _ => return None,
        };
        let side = |axis: usize, length: usize, count: usize| {
            let declared = declared.map(|block| block[axis].min(length));
            let mut sides = declared.into_iter().chain(USUAL_SIDES).chain([length]);
            sides.find(|&side| side > 0 && length.div_ceil(side) == count)
        };
        let wide = side(1, cols, grid[1])?;
        let with_matrices = |count: usize| {
            let (rows_each, grid_rows) = (rows / count, grid[0] / count);
            let high = side(0, rows_each, grid_rows)?;
            let (matrix, grid_each) = ([rows_each, cols], [grid_rows, grid[1]]);
            let is_even = rows.is_multiple_of(count) && grid[0].is_multiple_of(count);
            is_even.then_some(Self { matrix, block: [high, wide], grid: grid_each, decoder })
        };
        // Gate and up matrices that were fused after they were quantized each have their own blocks.
        with_matrices(1).or_else(|| with_matrices(2).filter(|_| !stack.is_empty()))
    }

    /// The bytes of the scales that these weights need.
    pub fn locate(&self, weights: &Range<usize>) -> Range<usize> {
        self.decoder.locate(self.numbers(weights)).values
    }

    /// Multiplies `values`, which are the weights with these numbers, by their scales. `bytes` are
    /// those that [`locate`](Self::locate) names.
    pub fn apply(&self, weights: Range<usize>, values: &mut [f32], bytes: &[u8]) {
        let (numbers, cols, wide) = (self.numbers(&weights), self.matrix[1], self.block[1]);
        let scales = self.decoder.decode(numbers.clone(), Sections { values: bytes, scales: &[] });
        let (mut row, mut col, mut rest) = (weights.start / cols, weights.start % cols, values);
        while !rest.is_empty() {
            let (run, later) = rest.split_at_mut(rest.len().min(cols - col));
            let (first, others) = run.split_at_mut(run.len().min(wide - col % wide));
            let blocks = std::iter::once(first).chain(others.chunks_mut(wide));
            let scales = &scales[self.first_of_row(row) + col / wide - numbers.start..];
            for (block, &scale) in blocks.zip(scales) {
                block.iter_mut().for_each(|value| *value *= scale);
            }
            (row, col, rest) = (row + 1, 0, later);
        }
    }

    /// The numbers of the scales of all rows that these weights touch.
    fn numbers(&self, weights: &Range<usize>) -> Range<usize> {
        let [first, last] = [weights.start, weights.end.saturating_sub(1)];
        let [first, last] = [first, last].map(|weight| self.first_of_row(weight / self.matrix[1]));
        first..last + self.grid[1]
    }

    /// The number of the first scale of a row, which is counted through the whole stack.
    fn first_of_row(&self, row: usize) -> usize {
        let (matrix, row) = (row / self.matrix[0], row % self.matrix[0]);
        (matrix * self.grid[0] + row / self.block[0]) * self.grid[1]
    }
}

/// The value of an E8M0 scale.
fn power_of_two(exponent: u8) -> f32 {
    match exponent {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(exponent) << 23),
    }
}

struct E8M0;

impl Decoder for E8M0 {
    fn locate(&self, scales: Range<usize>) -> Sections<Range<usize>> {
        Sections::unscaled(scales, 1)
    }

    fn decode(&self, _: Range<usize>, bytes: Sections<&[u8]>) -> Vec<f32> {
        bytes.values.iter().copied().map(power_of_two).collect()
    }
}
