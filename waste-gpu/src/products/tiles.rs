//! Dispatching a product as tiles of tokens, each of which may have a matrix of its own.

use std::ops::Range;

use super::operand::row_words;
use super::weights::{Place, RowShape};
use crate::device::{Buffers, Stream};
use crate::shaders::records::{Product, TILE_ROWS, TILE_TOKENS, Tile, VECTOR_ROWS};
use crate::shaders::{Kernel, Shader};
use crate::sizes::MOST_WORKGROUPS;

/// The most multiply-adds of one dispatch. A slow GPU needs a fifth of a second for them, and a system's
/// watchdog allows two seconds.
const DISPATCH_WORK: usize = 1 << 34;
/// The most rows of one dispatch, whose workgroups are limited.
pub(super) const MOST_ROWS: usize = MOST_WORKGROUPS * VECTOR_ROWS / TILE_ROWS * TILE_ROWS;

/// Products with the same rows of one or more matrices of one shape.
pub(super) struct Tiles {
    kernel: Kernel,
    shape: RowShape,
    rows: Range<usize>,
    tiles: Vec<Tile>,
}

impl Tiles {
    pub fn new(kernel: Kernel, shape: RowShape, rows: Range<usize>) -> Self {
        Self { kernel, shape, rows, tiles: Vec::new() }
    }

    /// Adds the product of the matrix at `place` with some rows of the operand. Their outputs follow
    /// each other from the place `output` on.
    pub fn add(&mut self, place: Place, inputs: impl Iterator<Item = u32>, output: usize) {
        let Place { values, scales, biases } = place;
        for (token, input) in inputs.enumerate() {
            if token % TILE_TOKENS == 0 {
                let output = (output + token * self.rows.len()) as u32;
                self.tiles.push(Tile { values, scales, biases, output, tokens: 0, inputs: [0; _] });
            }
            let tile = self.tiles.last_mut().expect("the first token starts a tile");
            tile.inputs[token % TILE_TOKENS] = input;
            tile.tokens += 1;
        }
    }

    pub fn dispatch(self, stream: &mut Stream, [weights, input, output]: [&wgpu::Buffer; 3]) {
        let Self { kernel, shape, rows, tiles } = self;
        let most =
            (DISPATCH_WORK / (TILE_TOKENS * rows.len() * shape.cols)).clamp(1, MOST_WORKGROUPS);
        for tiles in tiles.chunks(most) {
            let record = Product {
                tiles: stream.list(tiles),
                rows: rows.len() as u32,
                cols: shape.cols as u32,
                first_row: rows.start as u32,
                band_row: shape.band_row as u32,
                row_bytes: shape.row_bytes as u32,
                scale_bytes: shape.scale_bytes as u32,
                group_blocks: shape.group_blocks as u32,
                input_vectors: (row_words(kernel, shape.cols) / 4) as u32,
                output_stride: rows.len() as u32,
            };
            // Workgroups that share their weights are neighbours, so that they meet in the GPU's cache.
            let workgroups = match kernel {
                Kernel::PackedTile | Kernel::PlainTile => {
                    [tiles.len(), rows.len().div_ceil(TILE_ROWS), 1]
                }
                Kernel::SubgroupVector | Kernel::PlainVector => {
                    let tokens = tiles.iter().map(|tile| tile.tokens as usize).max().unwrap_or(0);
                    [tokens, rows.len().div_ceil(VECTOR_ROWS), tiles.len()]
                }
            };
            let buffers =
                Buffers { weights: weights.clone(), input: input.clone(), output: output.clone() };
            stream.dispatch(Shader::Product(kernel, shape.format), record, buffers, workgroups);
        }
    }
}
