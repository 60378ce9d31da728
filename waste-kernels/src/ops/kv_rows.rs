//! Rounding the rows of an attention cache to their stored width, and widening them again.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::backends::isa::Simd;
use crate::backends::{Backend, dispatch};
use crate::formats::kv::{KV_GROUP, KvBits};
use crate::math::widen;

impl Backend {
    /// Rounds `values` into `row`, which has [`KvBits::row_bytes`]. Every back end gives the same
    /// bytes. What is not finite stays so, in order that a damaged weight still shows.
    pub fn narrow_row(self, bits: KvBits, values: &[f32], row: &mut [u8]) {
        assert_eq!(row.len(), bits.row_bytes(values.len()));
        match bits {
            KvBits::F32 => row.copy_from_slice(cast_slice(values)),
            KvBits::F16 => dispatch!(self, |_isa| narrow_to_halves(values, row)),
            KvBits::I8 => dispatch!(self, |_isa| narrow_to_bytes(values, row)),
        }
    }

    /// Widens a `row` that [`narrow_row`](Self::narrow_row) made. Every back end gives the same floats.
    pub fn widen_row(self, bits: KvBits, row: &[u8], values: &mut [f32]) {
        assert_eq!(row.len(), bits.row_bytes(values.len()));
        dispatch!(self, |isa| widen_row(isa, bits, row, values));
    }
}

#[inline(always)]
pub(crate) fn widen_row<S: Simd>(s: S, bits: KvBits, row: &[u8], values: &mut [f32]) {
    match bits {
        KvBits::F32 => cast_slice_mut(values).copy_from_slice(row),
        KvBits::F16 => widen_halves(s, row, values),
        KvBits::I8 => widen_bytes(s, row, values),
    }
}

#[inline(always)]
fn narrow_to_halves(values: &[f32], row: &mut [u8]) {
    const RUN: usize = 64;
    let limit = f16::MAX.to_f32_const();
    let (mut clamped, mut halves) = ([0.0; RUN], [f16::ZERO; RUN]);
    for (values, out) in values.chunks(RUN).zip(row.chunks_mut(2 * RUN)) {
        for (clamped, &value) in clamped.iter_mut().zip(values) {
            *clamped = if value.is_finite() { value.clamp(-limit, limit) } else { value };
        }
        let halves = &mut halves[..values.len()];
        halves.convert_from_f32_slice(&clamped[..values.len()]);
        out.copy_from_slice(cast_slice(halves));
    }
}

#[inline(always)]
fn narrow_to_bytes(values: &[f32], row: &mut [u8]) {
    let (codes, scales) = row.split_at_mut(values.len());
    let groups = values.chunks(KV_GROUP).zip(codes.chunks_mut(KV_GROUP));
    for ((values, codes), stored) in groups.zip(scales.as_chunks_mut().0) {
        // Magnitudes are in the order of their bits, and what is not finite comes last.
        let largest = f32::from_bits(values.iter().fold(0, |top, v| top.max(v.abs().to_bits())));
        let scale = if largest.is_finite() { scale_for(largest) } else { f16::NAN };
        *stored = scale.to_le_bytes();
        let inverse = if largest > 0.0 { scale.to_f32().recip() } else { 0.0 };
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * inverse).round_ties_even() as i8 as u8;
        }
    }
}

/// The least scale under which `largest` fits a signed byte.
#[inline(always)]
fn scale_for(largest: f32) -> f16 {
    let exact = (largest / 127.0).min(f16::MAX.to_f32_const());
    let nearest = f16::from_f32(exact);
    f16::from_bits(nearest.to_bits() + u16::from(nearest.to_f32() < exact))
}

#[inline(always)]
fn widen_halves<S: Simd>(s: S, row: &[u8], values: &mut [f32]) {
    let ((vectors, rest), (halves, last)) = (values.as_chunks_mut(), row.as_chunks());
    for (vector, halves) in vectors.iter_mut().zip(halves) {
        *vector = s.store(s.load_halves(halves));
    }
    for (value, &half) in rest.iter_mut().zip(last.as_chunks().0) {
        *value = f16::from_le_bytes(half).to_f32();
    }
}

#[inline(always)]
fn widen_bytes<S: Simd>(s: S, row: &[u8], values: &mut [f32]) {
    let (codes, scales) = row.split_at(values.len());
    let groups = values.chunks_mut(KV_GROUP).zip(codes.chunks(KV_GROUP));
    for ((values, codes), &scale) in groups.zip(scales.as_chunks().0) {
        let ((vectors, rest), (codes, last)) = (values.as_chunks_mut(), codes.as_chunks());
        for (vector, codes) in vectors.iter_mut().zip(codes) {
            *vector = s.store(s.mul(s.load_signed_bytes(codes), s.splat_half(scale)));
        }
        for (value, &code) in rest.iter_mut().zip(last) {
            *value = f32::from(code as i8) * widen(scale);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(backend: Backend, bits: KvBits, values: &[f32]) -> Vec<f32> {
        let (mut row, mut wide) = (vec![0; bits.row_bytes(values.len())], values.to_vec());
        backend.narrow_row(bits, values, &mut row);
        backend.widen_row(bits, &row, &mut wide);
        wide
    }

    #[test]
    fn every_back_end_rounds_alike_and_within_half_a_step() {
        for (width, size) in [(1, 1.0), (24, 1e-2), (64, 3.0), (109, 900.0)] {
            let values: Vec<f32> = (1..=width).map(|i| size * (i as f32 * 1.7).sin()).collect();
            for (bits, step) in [(KvBits::F32, 0.0), (KvBits::F16, 1e-3), (KvBits::I8, 8e-3)] {
                let wide = round_trip(Backend::portable(), bits, &values);
                assert!(wide.iter().zip(&values).all(|(a, b)| (a - b).abs() <= size * step / 2.0));
                for backend in Backend::available() {
                    assert_eq!(round_trip(backend, bits, &values), wide);
                }
            }
        }
    }

    #[test]
    fn finite_numbers_stay_finite_and_others_do_not() {
        for bits in [KvBits::F16, KvBits::I8] {
            for value in [0.0, 1e-44, 1e-9, -1e30, f32::MAX, f32::INFINITY, f32::NAN] {
                let wide = round_trip(Backend::best(), bits, &[value, 0.0]);
                assert_eq!(wide[0].is_finite(), value.is_finite(), "{value} at {bits:?}");
            }
        }
    }
}
