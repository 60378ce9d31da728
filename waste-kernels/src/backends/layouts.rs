//! The data that the integer kernels read: rounded activations, lookup tables and expanded weights.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::formats::{BLOCK, GROUP};

/// How many input vectors form a segment of a lookup table. A segment has one scale, and fits a 32
/// KiB cache.
pub(crate) const SEGMENT: usize = 16;
/// How many runs of four columns in a [`Group`] may exceed the range of the others.
pub(crate) const OUTLIERS: usize = 2;
/// An outlier's high byte counts `1 << HIGH_SHIFT` times as much as its low one.
pub(crate) const HIGH_SHIFT: u32 = 7;

/// How many [`Group`]s of rotated activations share a scale.
pub(crate) const ROTATED_GROUPS: usize = 2;

/// One cache line of a lookup table.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [u8; 64]);

/// 128 activations for [`Method::Vector`](crate::Method::Vector), as 16 lanes of eight int8 that share a scale.
///
/// Lane `l` is bytes `4l..4l + 4` of both halves. For Q8G the halves are the group's halves. For
/// narrower codes they are its even and its odd columns, so that weights need no shuffling.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Lanes {
    pub halves: [[i8; 64]; 2],
    pub scale: [f32; 16],
    /// `−offset · Σx` for each lane, which cancels the offset that makes the weights unsigned.
    pub bias: [i32; 16],
}

/// 512 rotated activations for [`Method::Vector`](crate::Method::Vector) on trellis codes, as 16 lanes
/// of 32 int8 that share a scale.
///
/// Byte `b` of `runs[j]` meets the weight at bit `j` of byte `b` of a plane. Within a lane, the first
/// two bytes of all runs have magnitudes that add up to at most 1,023, and so do the last two. Their
/// products with weights from −32 to 31 therefore add up within 16 bits.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct TrellisLanes {
    pub runs: [[i8; 64]; 8],
    /// `−32 · Σx` for each half of a lane, which turns weights from 0 to 63 into signed ones.
    pub half_bias: [i16; 32],
    /// The same for each whole lane.
    pub bias: [i32; 16],
    pub scale: [f32; 16],
}

impl TrellisLanes {
    /// The number of activations.
    pub const COLS: usize = 512;
}

/// 128 activations for [`Method::Tile`](crate::Method::Tile), each eight of them in [tile order](crate::formats::codebooks::TILE_ORDER).
///
/// A few activations are many times larger than the rest, and a scale that fitted them would blur
/// the others. So the largest runs get a second, high byte, which costs far less than finer scales.
///
/// The first two bytes of a run add up to at most ±128, and so do the last two. Their products with
/// unsigned weights therefore add up within 16 bits, and AVX2 need not move the weights' signs over
/// to the activations.
///
/// Rotated activations have no outliers, and their groups follow other rules:
///
/// - Their values are in order, and their high bytes are zero.
/// - Each [`ROTATED_GROUPS`] of them share a scale, so their products add up as integers.
/// - Take every fourth run, and of those the first two bytes or the last two. The positive ones add up
///   to at most 520, and so do the negative ones. Their products with weights from 0 to 63 therefore
///   add up within 16 bits.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Group {
    /// The low bytes, in runs of four columns.
    pub values: [[i8; 4]; GROUP / 4],
    /// Which runs are the largest. `high` has their high bytes.
    pub outliers: [u32; OUTLIERS],
    pub high: [[i8; 4]; OUTLIERS],
    pub scale: f32,
    /// `−128 · Σx`, which cancels the offset of a panel's weights.
    pub bias: i32,
}

/// A segment of a lookup table: the products of up to [`SEGMENT`] input vectors with every codebook
/// entry.
///
/// A product is `scale · (64 · high + low)`, less a constant. The stages' high bytes add up to at
/// most 255 and so do their low ones, so a kernel sums them as bytes.
pub(crate) struct Segment<'a> {
    pub vectors: Range<usize>,
    /// The bytes, indexed by vector, stage, plane (high, then low) and run of 64 entries.
    pub planes: &'a [Line],
    pub scale: f32,
    /// The sum of the constants of all vectors and stages.
    pub bias: i32,
}

/// Expanded weights for the tile kernel: 64 rows by 128 columns, as bytes that are offset by 128. A
/// back end that both fills and multiplies its panels may arrange them in its own way.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Panel {
    /// The weights, indexed by run of four columns and then by row. Each eight columns are in tile
    /// order.
    pub values: [[[u8; 4]; BLOCK]; GROUP / 4],
    pub scale: [f32; BLOCK],
}
