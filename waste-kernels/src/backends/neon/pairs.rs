//! The operations that attention in tiles is written in.
//!
//! The rounded numbers are kept as floats. An `smlal` multiplies four `i16`, which is no more than an `fmla`
//! does, and many cores have fewer pipes for it.

use std::arch::aarch64::*;

use bytemuck::{cast, cast_ref};

use super::Neon;
use crate::backends::isa::Simd;
use crate::backends::pairs::{LEAST_EXPONENT, Pairs, fraction_weight};

impl Pairs for Neon {
    type Line = [[float32x4_t; 4]; 2];
    type Sums = [float32x4_t; 4];
    const IS_INT16: bool = false;

    #[inline(always)]
    fn pair(self, mut a: Self::V, mut b: Self::V) -> Self::Line {
        for i in 0..4 {
            // SAFETY: `self` proves the features.
            (a[i], b[i]) = unsafe { (vrndnq_f32(a[i]), vrndnq_f32(b[i])) };
        }
        [a, b]
    }

    #[inline(always)]
    fn add_dots(
        self,
        sums: Self::Sums,
        lanes: Self::Line,
        line: &Self::Line,
        at: usize,
    ) -> Self::Sums {
        let [a, b]: &[[f32; 16]; 2] = cast_ref(line);
        self.mul_add(lanes[1], self.splat(b[at]), self.mul_add(lanes[0], self.splat(a[at]), sums))
    }

    #[inline(always)]
    fn floats(self, sums: Self::Sums) -> Self::V {
        sums
    }

    #[inline(always)]
    fn add(self, mut a: Self::V, b: Self::V) -> Self::V {
        for i in 0..4 {
            // SAFETY: `self` proves the features.
            a[i] = unsafe { vaddq_f32(a[i], b[i]) };
        }
        a
    }

    #[inline(always)]
    fn max(self, mut a: Self::V, b: Self::V) -> Self::V {
        for i in 0..4 {
            // SAFETY: `self` proves the features.
            a[i] = unsafe { vmaxq_f32(a[i], b[i]) };
        }
        a
    }

    #[inline(always)]
    fn weight(self, x: Self::V) -> Self::V {
        let mut fractions = x;
        // SAFETY: `self` proves the features.
        unsafe {
            for i in 0..4 {
                fractions[i] = vsubq_f32(x[i], vrndmq_f32(x[i]));
            }
            let mut weights = fraction_weight(self, fractions);
            for i in 0..4 {
                // NaN converts to zero.
                let exponent = vshlq_n_s32::<23>(vcvtmq_s32_f32(x[i]));
                let weight = vaddq_s32(cast(weights[i]), exponent);
                let dropped = vcltq_f32(x[i], vdupq_n_f32(LEAST_EXPONENT));
                weights[i] = cast(vbicq_u32(cast(weight), dropped));
            }
            weights
        }
    }
}
