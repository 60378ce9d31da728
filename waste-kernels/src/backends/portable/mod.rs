//! Plain Rust kernels. They run anywhere, and define what the other back ends compute.

pub(crate) mod lanes;
mod pairs;
pub(crate) mod table;
pub(crate) mod tile;
mod trellis;

use crate::backends::isa::{Isa, Simd};
use crate::backends::layouts::TrellisLanes;
use crate::formats::Trellis;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Portable;

impl Simd for Portable {
    type V = [f32; 16];
    const WIDE: bool = false;

    #[inline(always)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::V {
        [value; 16]
    }

    #[inline(always)]
    fn load(self, from: &[f32; 16]) -> Self::V {
        *from
    }

    #[inline(always)]
    fn store(self, value: Self::V) -> [f32; 16] {
        value
    }

    #[inline(always)]
    fn mul(self, mut a: Self::V, b: Self::V) -> Self::V {
        for i in 0..16 {
            a[i] *= b[i];
        }
        a
    }

    #[inline(always)]
    fn mul_add(self, a: Self::V, b: Self::V, mut c: Self::V) -> Self::V {
        for i in 0..16 {
            c[i] += a[i] * b[i];
        }
        c
    }

    #[inline(always)]
    fn sum(self, mut value: Self::V) -> f32 {
        for width in [8, 4, 2, 1] {
            for i in 0..width {
                value[i] += value[i + width];
            }
        }
        value[0]
    }
}

impl Isa for Portable {
    const TABLES: bool = true;

    #[inline(always)]
    fn trellis_product<const T: usize>(
        self,
        m: &Trellis,
        x: [&[TrellisLanes]; T],
        out: [&mut [f32]; T],
    ) {
        crate::backends::trellis::product(self, self, m, x, out);
    }
}
