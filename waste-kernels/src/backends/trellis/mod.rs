//! The kernels of the trellis format, written once over a register of bytes.
//!
//! No bit of a weight has to leave its byte, so the same few operations decode a register of any
//! width. A back end supplies those in [`Bytes`] and [`Accumulator`].

mod expand;
mod panels;
mod vector;

use bytemuck::Pod;

pub(crate) use self::expand::{Planes, row_levels};
#[cfg(target_arch = "x86_64")]
pub(crate) use self::expand::{Reader, tables};
pub(crate) use self::panels::pack;
pub(crate) use self::vector::{ROWS, product};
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
    /// words. The weights come from [`Bytes::expand_for_panel`].
    fn store_runs(self, weights: [Self::B; 2], panel: &mut Panel, row: usize, run: usize);

    #[inline(always)]
    fn repeat(self, byte: u8) -> Self::B {
        self.join_parts(|_| [byte; 16])
    }

    /// For each bit `j` of a byte, the weights at that bit, as `(level + 63) / 2`.
    #[inline(always)]
    fn expand<const BITS: usize>(self, planes: Planes<Self::B>) -> [Self::B; 8] {
        planes.expand::<Self, BITS>(self)
    }

    /// As [`Bytes::expand`], unless another offset and step save [`Bytes::store_runs`] some work.
    #[inline(always)]
    fn expand_for_panel<const BITS: usize>(self, planes: Planes<Self::B>) -> [Self::B; 8] {
        self.expand::<BITS>(planes)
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

    /// Adds up the sums of each row, in an order that is the same for all.
    fn totals(self, sums: [Self::Sums; ROWS]) -> [f32; ROWS];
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
pub(crate) use by_bits;
