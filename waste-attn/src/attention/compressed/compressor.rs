//! The compressor, which makes one row of each block of positions.

use waste_kernels::{Engine, Grid};

use crate::sparse::pool::{PoolTerm, softmax_pool};
use crate::state::RowWindow;

/// The sizes of a [`Compressor`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CompressorShape {
    /// The width of a result.
    pub width: usize,
    /// The positions in a block.
    pub ratio: usize,
    /// Whether the block before contributes too. A token's projections are then twice as wide. Their
    /// first half goes to the next block's row, and the second to that of its own block.
    pub overlaps: bool,
}

impl CompressorShape {
    /// Blocks of `ratio` positions that do not overlap, each of which gives `width` floats.
    pub fn new(width: usize, ratio: usize) -> Self {
        Self { width, ratio, overlaps: false }
    }

    /// The floats of one token's values, and of its gates.
    pub fn input_width(self) -> usize {
        self.width * self.blocks()
    }

    /// The most positions that contribute to a row. All but the last may have come in earlier calls.
    pub fn reach(self) -> usize {
        self.ratio * self.blocks()
    }

    fn blocks(self) -> usize {
        if self.overlaps { 2 } else { 1 }
    }
}

/// `rms(Σᵢ softmaxᵢ(gatesᵢ + position_bias[i]) ⊙ valuesᵢ, norm)` over the tokens of each block, with a
/// softmax for each channel.
#[derive(Clone, Debug)]
pub struct Compressor {
    shape: CompressorShape,
    position_bias: Option<Vec<f32>>,
    norm: Vec<f32>,
    epsilon: f32,
}

impl Compressor {
    /// A compressor whose rows pass an RMS norm with this weight.
    pub fn new(shape: CompressorShape, norm: Vec<f32>, epsilon: f32) -> Self {
        assert!(shape.ratio > 0 && norm.len() == shape.width);
        Self { shape, position_bias: None, norm, epsilon }
    }

    /// Adds a row of `bias` to the gates, for each place in a block.
    pub fn with_position_bias(self, bias: Vec<f32>) -> Self {
        assert_eq!(bias.len(), self.shape.ratio * self.shape.input_width());
        Self { position_bias: Some(bias), ..self }
    }

    /// Its sizes.
    pub fn shape(&self) -> CompressorShape {
        self.shape
    }

    /// Writes a row to `out` for each block that some new tokens complete, and adds the tokens to
    /// `unfinished`. The bias is added to `gates` in place.
    ///
    /// A row of `unfinished` is a token's values and then its gates, as `f32`. It must hold one position fewer
    /// than the [`reach`](CompressorShape::reach), or more.
    pub fn compress(
        &self,
        engine: &mut Engine,
        unfinished: &mut RowWindow,
        values: &[f32],
        gates: &mut [f32],
        out: &mut [f32],
    ) {
        let CompressorShape { width, ratio, .. } = self.shape;
        let (backend, first, input) =
            (engine.backend(), unfinished.positions(), self.shape.input_width());
        if let Some(bias) = &self.position_bias {
            let bias = Grid::new(bias, input);
            engine.for_rows(gates, input, |token, gates| {
                backend.add_scaled(gates, 1.0, bias.row((first + token) % ratio));
            });
        }
        let (values, gates) = (Grid::new(values, input), Grid::new(gates, input));
        assert_eq!(out.len(), ((first + values.rows()) / ratio - first / ratio) * width);

        let pool = |block: usize, out: &mut [f32]| {
            let end = (block + 1) * ratio;
            let start = end.saturating_sub(self.shape.reach());
            let term = |i: usize| {
                let position = start + i;
                let (values, gates) = match position.checked_sub(first) {
                    Some(token) => (values.row(token), gates.row(token)),
                    None => unfinished.row(position).split_at(input),
                };
                let channel = if position + ratio < end { 0 } else { input - width };
                PoolTerm { values: &values[channel..], gates: &gates[channel..] }
            };
            softmax_pool(backend, end - start, term, out);
            backend.rms_norm(out, &self.norm, self.epsilon);
        };
        if out.len() == width {
            pool(first / ratio, out);
        } else if !out.is_empty() {
            let blocks = out.chunks_mut(width).zip(first / ratio..);
            engine.for_each(blocks, |_, (out, block)| pool(block, out));
        }

        unfinished.extend_with(values.rows(), |token, row| {
            row[..input].copy_from_slice(values.row(token));
            row[input..].copy_from_slice(gates.row(token));
        });
    }

    /// As [`compress`](Self::compress), where the [`reach`](CompressorShape::reach) is one position.
    /// That takes neither gates nor state.
    pub fn compress_singles(&self, engine: &mut Engine, values: &[f32], out: &mut [f32]) {
        assert_eq!((self.shape.reach(), values.len()), (1, out.len()));
        let (backend, values) = (engine.backend(), Grid::new(values, self.shape.width));
        engine.for_rows(out, self.shape.width, |token, out| {
            out.copy_from_slice(values.row(token));
            backend.rms_norm(out, &self.norm, self.epsilon);
        });
    }
}
