//! The operations on bytes that the trellis kernels are written in.

use std::arch::aarch64::*;

use bytemuck::{cast, cast_mut, cast_ref};

use super::pack::Strips;
use super::{Dotprod, Level, Neon};
use crate::backends::layouts::{Panel, TrellisLanes};
use crate::backends::trellis::{Accumulator, Bytes, ROWS};

impl Bytes for Neon {
    type B = uint8x16_t;

    #[inline(always)]
    fn join_parts(self, part: impl Fn(usize) -> [u8; 16]) -> uint8x16_t {
        cast(part(0))
    }

    #[inline(always)]
    fn and(self, a: uint8x16_t, b: uint8x16_t) -> uint8x16_t {
        // SAFETY: `self` proves the features.
        unsafe { vandq_u8(a, b) }
    }

    #[inline(always)]
    fn xor(self, a: uint8x16_t, b: uint8x16_t) -> uint8x16_t {
        // SAFETY: `self` proves the features.
        unsafe { veorq_u8(a, b) }
    }

    #[inline(always)]
    fn double(self, a: uint8x16_t) -> uint8x16_t {
        // SAFETY: `self` proves the features.
        unsafe { vaddq_u8(a, a) }
    }

    #[inline(always)]
    fn halve(self, a: uint8x16_t) -> uint8x16_t {
        // SAFETY: `self` proves the features.
        unsafe { vshrq_n_u8::<1>(a) }
    }

    #[inline(always)]
    fn high_nibbles(self, a: uint8x16_t) -> uint8x16_t {
        // SAFETY: `self` proves the features.
        unsafe { vshrq_n_u8::<4>(a) }
    }

    #[inline(always)]
    fn look_up(self, table: uint8x16_t, indices: uint8x16_t) -> uint8x16_t {
        // SAFETY: `self` proves the features.
        unsafe { vqtbl1q_u8(table, indices) }
    }

    #[inline(always)]
    fn unless_top_bit(self, value: u8, flags: uint8x16_t) -> uint8x16_t {
        // SAFETY: `self` proves the features.
        unsafe { vandq_u8(self.repeat(value), vcgezq_s8(cast(flags))) }
    }

    #[inline(always)]
    fn transpose(self, words: [uint8x16_t; 4]) -> [uint8x16_t; 4] {
        // SAFETY: `self` proves the features.
        unsafe {
            let [a, b, c, d]: [uint32x4_t; 4] = cast(words);
            let [a, b, c, d] =
                [vzip1q_u32(a, c), vzip2q_u32(a, c), vzip1q_u32(b, d), vzip2q_u32(b, d)];
            cast([vzip1q_u32(a, c), vzip2q_u32(a, c), vzip1q_u32(b, d), vzip2q_u32(b, d)])
        }
    }

    #[inline(always)]
    fn store_runs(self, weights: [uint8x16_t; 2], panel: &mut Panel, row: usize, run: usize) {
        // SAFETY: `self` proves the features.
        unsafe {
            let [a, b]: [uint32x4_t; 2] = cast([
                vsubq_u8(self.double(weights[0]), self.repeat(63)),
                vsubq_u8(self.double(weights[1]), self.repeat(63)),
            ]);
            cast_mut::<_, Strips>(&mut panel.values)[row / 4][run / 2] = match self.0 {
                Level::Plain | Level::Dotprod => cast([a, b]),
                Level::I8mm => cast([vzip1q_u32(a, b), vzip2q_u32(a, b)]),
            };
        }
    }
}

/// With the dot product instruction, or without it.
impl<D: LaneDots> Accumulator<uint8x16_t> for (Neon, D) {
    type Sums = float32x4_t;

    #[inline(always)]
    fn add_lanes(
        self,
        sums: float32x4_t,
        weights: &[uint8x16_t; 8],
        x: &TrellisLanes,
        at: usize,
    ) -> float32x4_t {
        let (part, all) = (at / 16 % 4, cast_ref::<_, [[int8x16_t; 4]; 8]>(&x.runs));
        let mut runs = [all[0][part]; 8];
        for j in 1..8 {
            runs[j] = all[j][part];
        }
        let dots =
            self.1.add_dots(cast_ref::<_, [int32x4_t; 4]>(&x.bias)[part], cast(*weights), runs);
        // SAFETY: `self` proves the features.
        unsafe {
            vfmaq_f32(sums, vcvtq_f32_s32(dots), cast_ref::<_, [float32x4_t; 4]>(&x.scale)[part])
        }
    }

    #[inline(always)]
    fn totals(self, sums: [float32x4_t; ROWS]) -> [f32; ROWS] {
        let [a, b, c, d] = sums;
        // SAFETY: `self` proves the features.
        unsafe { cast(vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d))) }
    }
}

/// A way to multiply bytes.
trait LaneDots: Copy {
    /// Adds to each word of `dots` the products of its bytes in all eight pairs of registers.
    fn add_dots(self, dots: int32x4_t, weights: [int8x16_t; 8], x: [int8x16_t; 8]) -> int32x4_t;
}

impl LaneDots for Dotprod {
    #[inline(always)]
    fn add_dots(
        self,
        mut dots: int32x4_t,
        weights: [int8x16_t; 8],
        x: [int8x16_t; 8],
    ) -> int32x4_t {
        for j in 0..8 {
            dots = self.add(dots, weights[j], x[j]);
        }
        dots
    }
}

impl LaneDots for Neon {
    #[inline(always)]
    fn add_dots(self, dots: int32x4_t, weights: [int8x16_t; 8], x: [int8x16_t; 8]) -> int32x4_t {
        // SAFETY: `self` proves the features.
        unsafe {
            let mut pairs = [vdupq_n_s32(0); 2];
            for first in [0, 4] {
                // Four products of weights below 64 add up within 16 bits.
                let (mut low, mut high) = (vdupq_n_s16(0), vdupq_n_s16(0));
                for j in first..first + 4 {
                    low = vmlal_s8(low, vget_low_s8(weights[j]), vget_low_s8(x[j]));
                    high = vmlal_high_s8(high, weights[j], x[j]);
                }
                pairs = [vpadalq_s16(pairs[0], low), vpadalq_s16(pairs[1], high)];
            }
            vaddq_s32(dots, vpaddq_s32(pairs[0], pairs[1]))
        }
    }
}
