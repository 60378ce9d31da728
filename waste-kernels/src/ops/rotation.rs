//! The randomised Hadamard rotation, which makes the values of a row close to normal.
//!
//! A vector is padded with zeros to a multiple of 32. Each value gets a fixed pseudo-random sign. The
//! vector is then cut into blocks of 1,024, and the rest into falling powers of two, and each block is
//! multiplied by the orthonormal Hadamard matrix of its size. No operation is fused unless its product
//! is exact, so every back end gives the same bits.

use crate::backends::isa::Simd;
use crate::formats::trellis::CHUNK;
use crate::math::widen;

/// The size of the largest block. A vector is rotated one such span at a time.
pub(crate) const SPAN: usize = 1024;

/// The sign of each value of a span. Bit `i % 64` of output `i / 64` of SplitMix64, seeded with 0, is
/// set where value `i` is negated.
static SIGNS: [f32; SPAN] = {
    let (mut signs, mut i) = ([1.0; SPAN], 0);
    while i < SPAN {
        let mut word = (i as u64 / 64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        if (word ^ word >> 31) >> (i % 64) & 1 == 1 {
            signs[i] = -1.0;
        }
        i += 1;
    }
    signs
};

/// The sign, 1 or −1, that each value of a span gets before a trellis matrix's input is rotated.
pub fn rotation_signs() -> &'static [f32; SPAN] {
    &SIGNS
}

/// Rotates one span `x`, whose values are first multiplied by the f16 `factors`, as far as there are
/// any. Returns the padded result, which is at the start of `out`.
#[inline(always)]
pub(crate) fn rotate<'a, S: Simd>(
    s: S,
    x: &[f32],
    factors: &[[u8; 2]],
    out: &'a mut [f32],
) -> &'a mut [f32] {
    let out = &mut out[..x.len().next_multiple_of(CHUNK)];
    for ((out, x), sign) in out.iter_mut().zip(x).zip(&SIGNS) {
        *out = x * sign;
    }
    out[x.len()..].fill(0.0);
    multiply(&mut out[..x.len()], factors);
    transform(s, out);
    out
}

/// The transpose of [`rotate`]. It turns a padded span of stored weights into the weights of the inputs.
#[inline(always)]
pub(crate) fn rotate_back<S: Simd>(
    s: S,
    rotated: &mut [f32],
    factors: &[[u8; 2]],
    out: &mut [f32],
) {
    transform(s, rotated);
    for ((out, value), sign) in out.iter_mut().zip(&*rotated).zip(&SIGNS) {
        *out = value * sign;
    }
    multiply(out, factors);
}

#[inline(always)]
fn multiply(x: &mut [f32], factors: &[[u8; 2]]) {
    for (x, &factor) in x.iter_mut().zip(factors) {
        *x *= widen(factor);
    }
}

/// Multiplies each block of a padded span by its Hadamard matrix.
#[inline(always)]
fn transform<S: Simd>(s: S, mut span: &mut [f32]) {
    while !span.is_empty() {
        let (block, rest) = span.split_at_mut(1 << span.len().ilog2());
        let (scale, vectors) = ((block.len() as f32).sqrt().recip(), block.as_chunks_mut::<16>().0);
        for pair in vectors.as_chunks_mut::<2>().0 {
            let [sum, difference] =
                butterfly(s, s.hadamard(s.load(&pair[0])), s.hadamard(s.load(&pair[1])));
            *pair =
                [s.store(s.mul(sum, s.splat(scale))), s.store(s.mul(difference, s.splat(scale)))];
        }
        // Two rounds at a time halve the loads and the stores.
        let mut distance = 2;
        while 4 * distance <= vectors.len() {
            for group in vectors.chunks_exact_mut(4 * distance) {
                let (low, high) = group.split_at_mut(2 * distance);
                let ((a, b), (c, d)) = (low.split_at_mut(distance), high.split_at_mut(distance));
                for ((a, b), (c, d)) in a.iter_mut().zip(b).zip(c.iter_mut().zip(d)) {
                    let (low, high) =
                        (butterfly(s, s.load(a), s.load(b)), butterfly(s, s.load(c), s.load(d)));
                    let (sums, differences) =
                        (butterfly(s, low[0], high[0]), butterfly(s, low[1], high[1]));
                    (*a, *c) = (s.store(sums[0]), s.store(sums[1]));
                    (*b, *d) = (s.store(differences[0]), s.store(differences[1]));
                }
            }
            distance *= 4;
        }
        let (low, high) = vectors.split_at_mut(distance);
        for (low, high) in low.iter_mut().zip(high) {
            let [sum, difference] = butterfly(s, s.load(low), s.load(high));
            (*low, *high) = (s.store(sum), s.store(difference));
        }
        span = rest;
    }
}

/// `[a + b, a − b]`
#[inline(always)]
fn butterfly<S: Simd>(s: S, a: S::V, b: S::V) -> [S::V; 2] {
    [s.mul_add(b, s.splat(1.0), a), s.mul_add(b, s.splat(-1.0), a)]
}
