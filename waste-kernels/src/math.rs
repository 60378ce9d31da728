//! Scalar functions without branches or calls, so that loops over them vectorise inside
//! [`Backend::vectorize`](crate::Backend::vectorize).
//!
//! They use no fused multiply-add, and so give the same bits on every back end. NaN stays NaN.

/// Adding this leaves a float's nearest integer in its low bits.
const ROUNDER: f32 = 12_582_912.0;

/// The nearest integer to `x`, for `|x| < 2²²`.
#[inline(always)]
pub(crate) fn round(x: f32) -> i32 {
    ((x + ROUNDER).to_bits() as i32).wrapping_sub(ROUNDER.to_bits() as i32)
}

/// The largest magnitude, or NaN if there is one.
#[inline(always)]
pub(crate) fn peak(x: &[f32]) -> f32 {
    let mut peak = 0;
    for value in x {
        peak = peak.max(value.to_bits() & 0x7fff_ffff);
    }
    f32::from_bits(peak)
}

/// The step that maps `peak` to `levels`, and its inverse.
#[inline(always)]
pub(crate) fn step(peak: f32, levels: f32) -> (f32, f32) {
    (peak / levels, if peak > 1e-30 { levels / peak } else { 0.0 })
}

/// Widens an IEEE half-precision number, subnormals included.
#[inline(always)]
pub(crate) fn widen(bytes: [u8; 2]) -> f32 {
    let bits = u32::from(u16::from_le_bytes(bytes));
    let (sign, rest) = ((bits & 0x8000) << 16, (bits & 0x7fff) << 13);
    let normal = rest + if rest >= 31 << 23 { 224 << 23 } else { 112 << 23 };
    let subnormal = (f32::from_bits(rest + (113 << 23)) - f32::from_bits(113 << 23)).to_bits();
    f32::from_bits(sign | if rest < 1 << 23 { subnormal } else { normal })
}

/// `2^(byte − 127)`, the scale of an MXFP4 block. The invalid 255 gives infinity.
#[inline(always)]
pub(crate) fn power_of_two(byte: u8) -> f32 {
    f32::from_bits((u32::from(byte) << 23).max(1 << 22))
}

/// `eˣ`, within two units in the last place. Zero below −87, and constant above 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let bounded = if x > 88.0 { 88.0 } else { x };
    let shifted = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let whole = shifted - ROUNDER;
    let r = (bounded - whole * LN_2_HIGH) - whole * LN_2_LOW;
    let square = r * r;
    let high = (1.0 / 24.0 + r * (1.0 / 120.0)) + square * (1.0 / 720.0 + r * (1.0 / 5040.0));
    let series = 1.0 + (r + square * ((0.5 + r * (1.0 / 6.0)) + square * high));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

/// `1 / (1 + e⁻ˣ)`.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// `x · sigmoid(x)`.
#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

/// The hyperbolic tangent.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    // The closed form cancels near zero, where the series is exact.
    let s = x * x;
    let tail = -1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0)));
    let far = 1.0 - 2.0 / (1.0 + exp(2.0 * x));
    if s < 0.09 { x + x * s * tail } else { far }
}

/// `ln(1 + eˣ)`.
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    // ln(1 + t) = 2·atanh(t / (2 + t)), whose argument is at most a third.
    let t = exp(-x.abs());
    let a = t / (2.0 + t);
    let s = a * a;
    let high = 1.0 / 9.0 + s * (1.0 / 11.0 + s * (1.0 / 13.0));
    let series = 1.0 + s * (1.0 / 3.0 + s * (0.2 + s * (1.0 / 7.0 + s * high)));
    2.0 * a * series + if x > 0.0 { x } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (widen(bits.to_le_bytes()), half::f16::from_bits(bits).to_f32());
            assert!(ours.to_bits() == theirs.to_bits() || (ours.is_nan() && theirs.is_nan()));
        }
    }

    #[test]
    fn functions_match_the_standard_library() {
        type Pair = (fn(f32) -> f32, fn(f64) -> f64);
        let pairs: [Pair; 5] = [
            (exp, f64::exp),
            (sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
            (silu, |x| x / (1.0 + (-x).exp())),
            (tanh, f64::tanh),
            (softplus, |x| x.exp().ln_1p()),
        ];
        for (which, (ours, theirs)) in pairs.into_iter().enumerate() {
            for x in (-8000..8000).flat_map(|i| [i as f32 / 100.0, i as f32 / 9000.0]) {
                let (got, want) = (f64::from(ours(x)), theirs(x.into()));
                assert!((got - want).abs() <= 8e-7 * want.abs(), "{which} at {x}: {got}, {want}");
            }
            assert!(ours(f32::NAN).is_nan());
            assert!(ours(1e30).is_finite() && ours(-1e30).is_finite());
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert_eq!(exp(0.0), 1.0);
    }
}
