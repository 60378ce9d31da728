//! The product of one token and rows of Q3G, Q4G, Q8G or MXFP4.

use std::arch::aarch64::*;

use bytemuck::{cast, pod_read_unaligned};

use super::{Dotprod, nibbles, pair_products, prefetch, widen};
use crate::backends::layouts::Lanes;
use crate::backends::portable::lanes::{MX_LEVELS, Q3_BYTES};
use crate::formats::{Code, Grouped, mx_blocks};

/// How far ahead weights are prefetched.
const PREFETCH_BYTES: usize = 1024;

/// Four lanes of weights or activations: a register from each half.
type Quarter = [int8x16_t; 2];

#[inline(never)]
#[target_feature(enable = "neon")]
pub(super) fn plain(m: &Grouped, x: &[Lanes], out: &mut [f32]) {
    product(m, x, out, |start, weights, x| {
        let [low, high] = pair_products(weights, x);
        match m.code {
            Code::Q8 => vaddq_s32(start, vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high))),
            _ => vpadalq_s16(start, vpaddq_s16(low, high)),
        }
    });
}

#[inline(never)]
#[target_feature(enable = "neon")]
pub(super) fn dotprod(dot: Dotprod, m: &Grouped, x: &[Lanes], out: &mut [f32]) {
    product(m, x, out, |start, weights, x| {
        dot.add(dot.add(start, weights[0], x[0]), weights[1], x[1])
    });
}

/// `dot` adds the eight products of each of four lanes to its first argument.
#[inline]
#[target_feature(enable = "neon")]
fn product(
    m: &Grouped,
    x: &[Lanes],
    out: &mut [f32],
    dot: impl Fn(int32x4_t, Quarter, Quarter) -> int32x4_t,
) {
    // Signed weights have no offset to cancel.
    let quarter = |weights: Quarter, offset: bool, x: &Lanes, i: usize| {
        let [first, second]: [[int8x16_t; 4]; 2] = cast(x.halves);
        let start = if offset { cast(x.bias.as_chunks::<4>().0[i]) } else { vdupq_n_s32(0) };
        let dots = vcvtq_f32_s32(dot(start, weights, [first[i], second[i]]));
        vmulq_f32(dots, cast(x.scale.as_chunks::<4>().0[i]))
    };
    for (row, out) in out.iter_mut().enumerate() {
        let (values, scales) = m.row(row);
        let [a, b, c, d] = match m.code {
            Code::Q8 => q8(values, scales, x, |weights, x, i| quarter(weights, false, x, i)),
            Code::Mx => mxfp4(values, scales, x, |weights, x, i| quarter(weights, true, x, i)),
            Code::Q3 => q3(values, scales, x, |weights, x, i| quarter(weights, true, x, i)),
            Code::Q4 => q4(values, scales, x, |weights, x, i| quarter(weights, true, x, i)),
        };
        *out = vaddvq_f32(vaddq_f32(vaddq_f32(a, c), vaddq_f32(b, d)));
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn q8(
    values: &[u8],
    scales: &[u8],
    x: &[Lanes],
    quarter: impl Fn(Quarter, &Lanes, usize) -> float32x4_t,
) -> [float32x4_t; 4] {
    let mut sums = [vdupq_n_f32(0.0); 4];
    for ((codes, &scale), x) in values.as_chunks::<128>().0.iter().zip(scales.as_chunks().0).zip(x)
    {
        prefetch(codes, PREFETCH_BYTES);
        prefetch(codes, PREFETCH_BYTES + 64);
        let [first, second]: [[int8x16_t; 4]; 2] = cast(*codes);
        let scale = widen(vdup_n_u16(u16::from_le_bytes(scale)));
        for i in 0..4 {
            sums[i] = vfmaq_f32(sums[i], quarter([first[i], second[i]], x, i), scale);
        }
    }
    sums
}

#[inline]
#[target_feature(enable = "neon")]
fn q4(
    values: &[u8],
    scales: &[u8],
    x: &[Lanes],
    quarter: impl Fn(Quarter, &Lanes, usize) -> float32x4_t,
) -> [float32x4_t; 4] {
    let mut sums = [vdupq_n_f32(0.0); 4];
    for ((codes, &scale), x) in values.as_chunks::<64>().0.iter().zip(scales.as_chunks().0).zip(x) {
        prefetch(codes, PREFETCH_BYTES);
        let codes: [uint8x16_t; 4] = cast(*codes);
        let scale = widen(vdup_n_u16(u16::from_le_bytes(scale)));
        for i in 0..4 {
            sums[i] = vfmaq_f32(sums[i], quarter(cast(nibbles(codes[i])), x, i), scale);
        }
    }
    sums
}

#[inline]
#[target_feature(enable = "neon")]
fn q3(
    values: &[u8],
    scales: &[u8],
    x: &[Lanes],
    quarter: impl Fn(Quarter, &Lanes, usize) -> float32x4_t,
) -> [float32x4_t; 4] {
    let (mut sums, shifts, mask) = ([vdupq_n_f32(0.0); 4], cast([[0i16, -4]; 4]), vdupq_n_u8(7));
    for ((codes, &scale), x) in values.as_chunks::<48>().0.iter().zip(scales.as_chunks().0).zip(x) {
        prefetch(codes, PREFETCH_BYTES);
        let scale = widen(vdup_n_u16(u16::from_le_bytes(scale)));
        for i in 0..4 {
            // The last quarter is loaded four bytes early, so that no load leaves the group.
            let early = if i == 3 { 4 } else { 0 };
            let places = vaddq_u8(cast(Q3_BYTES), vdupq_n_u8(early as u8));
            let bytes = vqtbl1q_u8(pod_read_unaligned(&codes[12 * i - early..][..16]), places);
            let fours = vshlq_u16(cast(bytes), shifts);
            let pairs = cast(vsliq_n_u16::<8>(fours, vshrq_n_u16::<6>(fours)));
            let weights = cast([vandq_u8(pairs, mask), vandq_u8(vshrq_n_u8::<3>(pairs), mask)]);
            sums[i] = vfmaq_f32(sums[i], quarter(weights, x, i), scale);
        }
    }
    sums
}

#[inline]
#[target_feature(enable = "neon")]
fn mxfp4(
    values: &[u8],
    scales: &[u8],
    x: &[Lanes],
    quarter: impl Fn(Quarter, &Lanes, usize) -> float32x4_t,
) -> [float32x4_t; 4] {
    let (mut sums, levels) = ([vdupq_n_f32(0.0); 4], cast(MX_LEVELS));
    let spare = &mut [0; 64];
    for (group, x) in x.iter().enumerate() {
        prefetch(values, group * 64 + PREFETCH_BYTES);
        let (codes, scale) = mx_blocks((values, scales), group, spare);
        let codes: [uint8x16_t; 4] = cast(*codes);
        let exponents =
            vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(u32::from_le_bytes(scale).into()))));
        let powers: [f32; 4] = cast(vmaxq_u32(vshlq_n_u32::<23>(exponents), vdupq_n_u32(1 << 22)));
        for i in 0..4 {
            let [low, high] = nibbles(codes[i]);
            let weights = [vqtbl1q_s8(levels, low), vqtbl1q_s8(levels, high)];
            sums[i] = vfmaq_n_f32(sums[i], quarter(weights, x, i), powers[i]);
        }
    }
    for sum in &mut sums {
        *sum = vmulq_n_f32(*sum, 0.5);
    }
    sums
}
