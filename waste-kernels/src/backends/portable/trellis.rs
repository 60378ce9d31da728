//! The operations on bytes that the trellis kernels are written in.

use std::array::from_fn;

use bytemuck::cast;

use super::Portable;
use crate::backends::isa::Simd;
use crate::backends::layouts::{Panel, TrellisLanes};
use crate::backends::trellis::{Accumulator, Bytes, ROWS};

type Register = [u8; 64];

impl Bytes for Portable {
    type B = Register;

    #[inline(always)]
    fn join_parts(self, part: impl Fn(usize) -> [u8; 16]) -> Register {
        cast([part(0), part(1), part(2), part(3)])
    }

    #[inline(always)]
    fn and(self, a: Register, b: Register) -> Register {
        from_fn(|i| a[i] & b[i])
    }

    #[inline(always)]
    fn xor(self, a: Register, b: Register) -> Register {
        from_fn(|i| a[i] ^ b[i])
    }

    #[inline(always)]
    fn double(self, a: Register) -> Register {
        a.map(|byte| byte << 1)
    }

    #[inline(always)]
    fn halve(self, a: Register) -> Register {
        a.map(|byte| byte >> 1)
    }

    #[inline(always)]
    fn high_nibbles(self, a: Register) -> Register {
        a.map(|byte| byte >> 4)
    }

    fn look_up(self, table: Register, indices: Register) -> Register {
        from_fn(|i| table[i / 16 * 16 + usize::from(indices[i] % 16)])
    }

    #[inline(always)]
    fn unless_top_bit(self, value: u8, flags: Register) -> Register {
        flags.map(|flag| if flag < 128 { value } else { 0 })
    }

    fn transpose(self, a: [Register; 4]) -> [Register; 4] {
        let words: [[[u32; 4]; 4]; 4] = cast(a);
        let register = |word| from_fn(|part| from_fn(|from| words[from][part][word]));
        cast::<[[[u32; 4]; 4]; 4], _>(from_fn(register))
    }

    #[inline(always)]
    fn store_runs(self, weights: [Register; 2], panel: &mut Panel, row: usize, run: usize) {
        for (run, weights) in panel.values[run..].iter_mut().zip(weights) {
            run.as_chunks_mut::<16>().0[row / 16] = cast(weights.map(|weight| 2 * weight + 65));
        }
    }
}

impl Accumulator<Register> for Portable {
    type Sums = [f32; 16];

    fn add_lanes(
        self,
        sums: [f32; 16],
        weights: &[Register; 8],
        x: &TrellisLanes,
        _: usize,
    ) -> [f32; 16] {
        let mut dots = x.bias;
        for (weights, run) in weights.iter().zip(&x.runs) {
            for i in 0..64 {
                dots[i / 4] = dots[i / 4].wrapping_add(i32::from(weights[i]) * i32::from(run[i]));
            }
        }
        self.mul_add(dots.map(|dot| dot as f32), x.scale, sums)
    }

    fn totals(self, sums: [[f32; 16]; ROWS]) -> [f32; ROWS] {
        self.sum_each(sums)
    }
}
