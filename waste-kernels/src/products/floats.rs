//! The product of a few tokens and `f32` or bfloat16 weights, straight from memory.
//!
//! It adds in the order of [`exact`](super::exact), and so gives the same bits.

use bytemuck::{Pod, Zeroable};

use super::Tokens;
use super::exact::DEPTH;
use crate::backends::isa::Simd;
use crate::memory::{GridMut, stream};

/// A weight as it is stored.
pub(super) trait Float: Pod {
    fn widen(self) -> f32;
}

impl Float for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

/// The bytes of a bfloat16.
impl Float for [u8; 2] {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(u16::from_le_bytes(self)) << 16)
    }
}

/// Multiplies a row of the upper half and one of the lower half together. Two chains of additions hide
/// each other's latency, and the memory bus sees two long streams.
#[inline(always)]
pub(super) fn product<S: Simd, F: Float>(s: S, weights: &[F], x: Tokens, out: &mut GridMut) {
    let (height, cols) = (out.cols(), x.shape().1);
    for upper in 0..height.div_ceil(2) {
        let rows = [upper, height / 2 + upper];
        for token in 0..out.rows() {
            let mut totals = [-0.0; 2];
            for first in (0..cols).step_by(DEPTH) {
                let span = |row: usize| &weights[row * cols..][first..cols.min(first + DEPTH)];
                let x = x.floats(token)[first..].as_chunks().0;
                let sums = dots(s, [span(rows[0]), span(rows[1])], x);
                totals = [totals[0] + sums[0], totals[1] + sums[1]];
            }
            let out = out.row(token);
            [out[rows[0]], out[rows[1]]] = totals;
        }
    }
}

#[inline(always)]
fn dots<S: Simd, F: Float>(s: S, [a, b]: [&[F]; 2], x: &[[f32; 16]]) -> [f32; 2] {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [s.splat(0.0); 2];
    for ((a, b), x) in a.iter().zip(b).zip(x) {
        stream(a, 0);
        stream(b, 0);
        sums = [add(s, sums[0], a, x), add(s, sums[1], b, x)];
    }
    if !a_rest.is_empty() {
        for (sum, rest) in sums.iter_mut().zip([a_rest, b_rest]) {
            let mut padded = <[F; 16]>::zeroed();
            padded[..rest.len()].copy_from_slice(rest);
            *sum = add(s, *sum, &padded, &x[a.len()]);
        }
    }
    [s.sum(sums[0]), s.sum(sums[1])]
}

#[inline(always)]
fn add<S: Simd, F: Float>(s: S, sum: S::V, weights: &[F; 16], x: &[f32; 16]) -> S::V {
    let mut widened = [0.0; 16];
    for i in 0..16 {
        widened[i] = weights[i].widen();
    }
    s.mul_add(s.load(&widened), s.load(x), sum)
}
