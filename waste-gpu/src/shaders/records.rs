//! The records that tell a shader what to do. Each has a twin in WGSL, with the same fields in the same order.
//!
//! A place in the table, an input or an output is counted in 32-bit words. One among weights is counted in bytes.

use bytemuck::{Pod, Zeroable};

/// The rows and the tokens that a workgroup of the tile kernel takes.
pub const TILE_ROWS: usize = 64;
pub const TILE_TOKENS: usize = 32;
/// The rows that a workgroup of the vector kernel takes.
pub const VECTOR_ROWS: usize = 4;
/// Stands for the place of something that does not exist.
pub const ABSENT: u32 = u32::MAX;

/// What the tiles of one dispatch have in common.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Product {
    /// The place of the first [`Tile`] in the table.
    pub tiles: u32,
    /// The outputs to compute, which are those of the stored rows from `first_row` on.
    pub rows: u32,
    pub cols: u32,
    pub first_row: u32,
    /// The place of stored row 0 in its band of a trellis code.
    pub band_row: u32,
    /// The bytes of one row's codes, and of its scales.
    pub row_bytes: u32,
    pub scale_bytes: u32,
    /// How many blocks of 32 columns share a scale.
    pub group_blocks: u32,
    /// The length of a row of the operand, in vectors of four words.
    pub input_vectors: u32,
    /// The distance between the outputs of two tokens.
    pub output_stride: u32,
}

/// One matrix and some of its tokens.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tile {
    pub values: u32,
    pub scales: u32,
    /// The place of an `f32` for each stored row, or [`ABSENT`].
    pub biases: u32,
    /// The place of the first token's first output.
    pub output: u32,
    pub tokens: u32,
    /// The row of the operand that each token has. The unused ones are 0.
    pub inputs: [u32; TILE_TOKENS],
}

/// How rows of floats become an operand.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Preparation {
    pub cols: u32,
    /// The place of the first row, which is a gate's if there is an up projection.
    pub input: u32,
    /// The place of the up projection's first row, or [`ABSENT`].
    pub up: u32,
    /// The [`ActivationKind`] that joins the two, and its constants.
    pub activation: u32,
    pub constants: [f32; 2],
    pub is_rotated: u32,
    /// Where the table lists the place of each row's f16 column scales among the weights, or [`ABSENT`].
    pub factors: u32,
    pub is_packed: u32,
    /// The place of the operand's first row, and the length of a row.
    pub output: u32,
    pub output_words: u32,
}

/// The activations that `activations.wgsl` has.
#[derive(Clone, Copy)]
pub enum ActivationKind {
    Silu,
    Situ,
    BoundedSitu,
    ClampedSwiglu,
    ClampedSilu,
}

/// Which outputs of experts are summed for each token.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Combination {
    /// The place in the table of each token's `top_k` choices. A choice is a row of outputs and its weight.
    pub choices: u32,
    pub top_k: u32,
    pub cols: u32,
    pub output: u32,
}
