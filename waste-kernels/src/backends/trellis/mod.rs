//! The kernels of the trellis format, written once over a register of bytes.
//!
//! No bit of a weight has to leave its byte, so the same few operations decode a register of any
//! width. A back end supplies those in [`Bytes`] and [`Accumulator`].

mod expand;
mod panels;
mod vector;

use bytemuck::Pod;

pub(crate) use self::expand::row_levels;
pub(crate) use self::panels::pack;
pub(crate) use self::vector::product;
use crate::backends::isa::Simd;
use crate::backends::layouts::{Panel, TrellisLanes};

/// Operations on a register of 16, 32 or 64 bytes. A *part* is 16 of its bytes, and a *word* is four.
pub(crate) trait Bytes: Simd {
    type B: Pod;
    const WIDTH: usize = size_of::<Self::B>();

    /// Makes a register from its parts.
    fn join_parts(self, part: impl Fn(usize) -> [u8; 16]) -> Self::B;
    fn and(self, a: Self::B, b: Self::B) -> Self::B;
    fn xor(self, a: Self::B, b: Self::B) -> Self::B;
    /// Shifts each byte left by one bit. Its lowest bit may become the top bit of the byte before it.
    fn double(self, a: Self::B) -> Self::B;
    /// Shifts each byte right by one bit. Its top bit may become anything.
    fn halve(self, a: Self::B) -> Self::B;
    fn high_nibbles(self, a: Self::B) -> Self::B;
    /// Takes each byte from its part of `table`, at an index below 16.
    fn look_up(self, table: Self::B, indices: Self::B) -> Self::B;
    /// Gives `value` where the top bit of a byte of `flags` is clear, and 0 elsewhere.
    fn unless_top_bit(self, value: u8, flags: Self::B) -> Self::B;
    /// Transposes the 4 × 4 words that the registers have in each part.
    fn transpose(self, a: [Self::B; 4]) -> [Self::B; 4];
    /// Stores the runs `run` and `run + 1` of a panel, for as many rows from `row` on as a register has
    /// words. The weights come as `(level + 63) / 2`.
    fn store_runs(self, weights: [Self::B; 2], panel: &mut Panel, row: usize, run: usize);

    #[inline(always)]
    fn repeat(self, byte: u8) -> Self::B {
        self.join_parts(|_| [byte; 16])
    }
}

/// Sums the products of registers `B` of weights with one token.
pub(crate) trait Accumulator<B>: Copy {
    type Sums: Pod;

    /// Adds `scale · (Σ weight · x + bias)` of each lane, from byte `at` of the runs of `x` on. The
    /// weights are from 0 to 63.
    fn add_lanes(
        self,
        sums: Self::Sums,
        weights: &[B; 8],
        x: &TrellisLanes,
        at: usize,
    ) -> Self::Sums;
    fn total(self, sums: Self::Sums) -> f32;
}

/// Calls a function that is generic over the bits of a code, among other things.
macro_rules! by_bits {
    ($matrix:expr, |$bits:ident| $call:expr) => {
        match $matrix.bits {
            2 => {
                const $bits: usize = 2;
                $call
            }
            3 => {
                const $bits: usize = 3;
                $call
            }
            _ => {
                const $bits: usize = 4;
                $call
            }
        }
    };
}
use by_bits;
