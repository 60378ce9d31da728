//! The operations that attention in tiles is written in.

use super::Portable;
use crate::backends::isa::Simd;
use crate::backends::pairs::{LEAST_EXPONENT, Pairs, fraction_weight};
use crate::math::round;

impl Pairs for Portable {
    type Line = [[i16; 2]; 16];
    type Sums = [i32; 16];

    #[inline(always)]
    fn pair(self, a: Self::V, b: Self::V) -> Self::Line {
        let mut line = [[0; 2]; 16];
        for i in 0..16 {
            line[i] = [round(a[i]) as i16, round(b[i]) as i16];
        }
        line
    }

    #[inline(always)]
    fn add_dots(
        self,
        mut sums: Self::Sums,
        lanes: Self::Line,
        line: &Self::Line,
        at: usize,
    ) -> Self::Sums {
        let [a, b] = line[at];
        for i in 0..16 {
            let first = i32::from(lanes[i][0]) * i32::from(a);
            sums[i] =
                sums[i].wrapping_add(first.wrapping_add(i32::from(lanes[i][1]) * i32::from(b)));
        }
        sums
    }

    #[inline(always)]
    fn floats(self, sums: Self::Sums) -> Self::V {
        sums.map(|sum| sum as f32)
    }

    #[inline(always)]
    fn add(self, mut a: Self::V, b: Self::V) -> Self::V {
        for i in 0..16 {
            a[i] += b[i];
        }
        a
    }

    #[inline(always)]
    fn max(self, mut a: Self::V, b: Self::V) -> Self::V {
        for i in 0..16 {
            a[i] = if a[i] > b[i] { a[i] } else { b[i] };
        }
        a
    }

    #[inline(always)]
    fn weight(self, x: Self::V) -> Self::V {
        let (mut fractions, mut powers) = ([0.0; 16], [0.0; 16]);
        for i in 0..16 {
            let x = if x[i] < LEAST_EXPONENT { -127.0 } else { x[i] };
            let nearest = round(x);
            let whole = nearest.wrapping_sub(i32::from(nearest as f32 > x));
            fractions[i] = x - whole as f32;
            powers[i] = f32::from_bits((whole.wrapping_add(127) as u32) << 23);
        }
        self.mul(fraction_weight(self, fractions), powers)
    }
}
