//! The operations that attention in [tiles](crate::QueryTile) is written in.

use bytemuck::Pod;

use crate::backends::isa::Simd;

/// The most floats that a [`Pairs::Line`] takes up on this architecture.
pub(crate) const LINE_FLOATS: usize = if cfg!(target_arch = "aarch64") { 32 } else { 16 };
/// What [`Pairs::weight`] makes of zero.
pub(crate) const TOP_WEIGHT: f32 = 8192.0;
/// [`Pairs::weight`] is zero below this, so that no subnormal number slows the CPU down.
pub(crate) const LEAST_EXPONENT: f32 = -100.0;

/// Dot products that take two terms at a time, in each of 16 lanes, and the softmax between them.
pub(crate) trait Pairs: Simd {
    /// A pair of numbers for each lane. It consists of one or more runs of 16 words, and each lane
    /// has its word in every run.
    type Line: Pod;
    /// A sum of products for each lane.
    type Sums: Pod;
    /// Whether the numbers are `i16`, and the sums wrap around in an `i32`. Otherwise both are `f32`.
    const IS_INT16: bool = true;

    /// Rounds `a` and `b` into pairs. A number that does not fit an `i16` may become anything.
    fn pair(self, a: Self::V, b: Self::V) -> Self::Line;
    /// Adds the dot product of each of the pairs in `lanes` with pair `at` of `line`.
    fn add_dots(
        self,
        sums: Self::Sums,
        lanes: Self::Line,
        line: &Self::Line,
        at: usize,
    ) -> Self::Sums;
    fn floats(self, sums: Self::Sums) -> Self::V;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    /// If one of the two is NaN, this may give either.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// [`TOP_WEIGHT`] times `2ˣ` for `x ≤ 0`, as [`fraction_weight`] approximates it. NaN stays NaN.
    fn weight(self, x: Self::V) -> Self::V;

    /// Calls `work` with a token whose choices of instructions are known to the compiler.
    #[inline(always)]
    fn specialize<R>(self, work: impl FnOnce(Self) -> R) -> R {
        work(self)
    }
}

/// [`TOP_WEIGHT`] times `2ˣ` for `x` from 0 to 1. It is exact at 0, and elsewhere off by at most
/// one part in 9,000.
#[inline(always)]
pub(crate) fn fraction_weight<S: Simd>(s: S, x: S::V) -> S::V {
    let mut sum = s.splat(0.078_268 * TOP_WEIGHT);
    for coefficient in [0.226_308, 0.695_424, 1.0] {
        sum = s.mul_add(sum, x, s.splat(coefficient * TOP_WEIGHT));
    }
    sum
}
