//! The products of trellis-coded matrices, whose inputs are rotated as their rows were.

use std::array::from_fn;

use bytemuck::{cast, cast_slice_mut};

use super::exact::DEPTH;
use super::operand::OperandKind;
use super::{Form, Method, Tokens};
use crate::backends::isa::{Isa, Simd};
use crate::backends::layouts::{Group, ROTATED_GROUPS, TrellisLanes};
use crate::backends::trellis::row_levels;
use crate::formats::trellis::{CHUNK, LEVEL_LIMIT, LEVEL_UNIT};
use crate::formats::{GROUP, Trellis};
use crate::math::{peak, round, step, widen};
use crate::memory::GridMut;
use crate::ops::rotation::{SPAN, rotate, rotate_back};

const _: () = assert!(DEPTH == SPAN);

/// Chooses the form of the input. Every method and every width has its kernel.
pub(super) fn form<'a>(method: Method, m: &Trellis<'a>, cols: usize) -> Form<'a> {
    let kind = match method {
        Method::Exact => OperandKind::Floats,
        Method::Vector => OperandKind::TrellisLanes,
        Method::Tile => OperandKind::Groups,
    };
    Form::rotated(kind, cols, m.column_scales)
}

/// Rotates a token, and writes it in the layout `kind`.
#[inline(always)]
pub(super) fn prepare<S: Simd>(
    s: S,
    kind: OperandKind,
    column_scales: &[[u8; 2]],
    x: &[f32],
    out: &mut [f32],
) {
    let buffer = &mut [0.0; SPAN];
    for (x, first) in x.chunks(SPAN).zip((0..).step_by(SPAN)) {
        let factors = column_scales.get(first..).unwrap_or_default();
        match kind {
            OperandKind::TrellisLanes => {
                let len = rotate(s, x, factors, buffer).len();
                let whole = len.next_multiple_of(TrellisLanes::COLS);
                buffer[len..whole].fill(0.0);
                let lanes = &mut cast_slice_mut(out)[first / TrellisLanes::COLS..];
                for (x, lanes) in buffer[..whole].as_chunks().0.iter().zip(lanes) {
                    to_lanes(x, lanes);
                }
            }
            OperandKind::Groups => {
                let len = rotate(s, x, factors, buffer).len();
                let whole = len.next_multiple_of(GROUP);
                buffer[len..whole].fill(0.0);
                let floats = size_of::<Group>() / 4;
                let groups = &mut out[first / GROUP * floats..][..whole / GROUP * floats];
                let runs = buffer[..whole].as_chunks().0.chunks(ROTATED_GROUPS);
                for (x, groups) in runs.zip(cast_slice_mut(groups).chunks_mut(ROTATED_GROUPS)) {
                    to_groups(s, x, groups);
                }
            }
            _ => _ = rotate(s, x, factors, &mut out[first..]),
        }
    }
}

/// Rounds rotated activations that share a scale, for the tile. [`Group`] has the rules.
#[inline(always)]
fn to_groups<S: Simd>(s: S, x: &[[f32; GROUP]], out: &mut [Group]) {
    // Rounding sixteen values adds at most 8 to their sum, which may be 520.
    const SUM_SHARE: f32 = 127.0 / 511.0;
    let (one, mut largest) = (s.splat(1.0), 0);
    for x in x {
        let (mut sums, mut sizes) = (s.splat(0.0), s.splat(0.0));
        for vector in x.as_chunks::<16>().0 {
            let mut magnitudes = [0.0; 16];
            for i in 0..16 {
                magnitudes[i] = vector[i].abs();
            }
            sums = s.mul_add(s.load(vector), one, sums);
            sizes = s.mul_add(s.load(&magnitudes), one, sizes);
        }
        // The larger of the positive and the negative part is half of `|Σx| + Σ|x|`.
        let [even, odd] = s.unzip(sums, sizes);
        let (pairs, mut masses) = (s.store(s.mul_add(even, one, odd)), [0.0; 8]);
        for i in 0..8 {
            masses[i] = SUM_SHARE / 2.0 * (pairs[i].abs() + pairs[8 + i]);
        }
        // The bits of magnitudes order as the floats do, and NaN counts as the largest.
        largest = largest.max(peak(x).to_bits()).max(peak(&masses).to_bits());
    }
    let (scale, inverse) = step(f32::from_bits(largest), 127.0);
    for (x, out) in x.iter().zip(out) {
        let (mut values, mut sum) = ([0; GROUP], 0i32);
        for i in 0..GROUP {
            let whole = round(x[i] * inverse);
            (values[i], sum) = (whole as i8, sum.wrapping_add(whole));
        }
        let (values, bias) = (cast::<[i8; GROUP], _>(values), sum.wrapping_mul(-128));
        *out = Group { values, outliers: [0; _], high: [[0; 4]; _], scale, bias };
    }
}

/// Rounds 512 rotated activations for the vector product.
#[inline(always)]
fn to_lanes(x: &[f32; TrellisLanes::COLS], out: &mut TrellisLanes) {
    // Rounding sixteen values adds at most 8 to the sum of their magnitudes, which may be 1,023.
    const SUM_SHARE: f32 = 127.0 / 1014.0;
    let (mut runs, mut peaks, mut masses) = ([[0.0; 64]; 8], [0; 64], [0.0; 64]);
    for (lane, chunk) in x.as_chunks::<CHUNK>().0.iter().enumerate() {
        for j in 0..8 {
            runs[j].as_chunks_mut::<4>().0[lane] = chunk.as_chunks().0[j];
        }
    }
    for run in &runs {
        for i in 0..64 {
            // The bits of magnitudes order as the floats do, and NaN counts as the largest.
            peaks[i] = run[i].abs().to_bits().max(peaks[i]);
            masses[i] += run[i].abs();
        }
    }
    let mut inverses = [[0.0; 4]; 16];
    for lane in 0..16 {
        let (peaks, masses) = (peaks.as_chunks::<4>().0[lane], masses.as_chunks::<4>().0[lane]);
        let mass = |i: usize| (SUM_SHARE * (masses[i] + masses[i + 1])).to_bits();
        let peak = peaks[0].max(peaks[1]).max(peaks[2].max(peaks[3])).max(mass(0).max(mass(2)));
        let (scale, inverse) = step(f32::from_bits(peak), 127.0);
        (out.scale[lane], inverses[lane]) = (scale, [inverse; 4]);
    }
    let mut sums = [0i32; 64];
    for (run, out) in runs.iter().zip(&mut out.runs) {
        for i in 0..64 {
            let whole = round(run[i] * inverses.as_flattened()[i]);
            (out[i], sums[i]) = (whole as i8, sums[i].wrapping_add(whole));
        }
    }
    out.half_bias = from_fn(|i| sums[2 * i].wrapping_add(sums[2 * i + 1]).wrapping_mul(-32) as i16);
    out.bias = from_fn(|i| i32::from(out.half_bias[2 * i]) + i32::from(out.half_bias[2 * i + 1]));
}

/// Multiplies the stored weights directly, by two tokens at a time.
#[inline(always)]
pub(super) fn vector_product<I: Isa>(isa: I, m: &Trellis, x: Tokens, out: &mut GridMut) {
    let lanes = |token| x.get::<TrellisLanes>(token, x.shape().1.div_ceil(TrellisLanes::COLS));
    for (token, out) in out.reborrow().split_rows(2) {
        let mut rows = out.split_rows(1).map(|(_, row)| row);
        match (rows.next(), rows.next()) {
            (Some(mut a), Some(mut b)) => {
                isa.trellis_product(m, [lanes(token), lanes(token + 1)], [a.row(0), b.row(0)]);
            }
            (Some(mut a), None) => isa.trellis_product(m, [lanes(token)], [a.row(0)]),
            (None, _) => {}
        }
    }
    for token in 0..out.rows() {
        // The kernel has multiplied by `(level − 1) / 2`, so each row lacks the sum of the activations.
        let mut biases = isa.splat(0.0);
        for lanes in lanes(token) {
            let bias = isa.load(&lanes.bias.map(|bias| bias as f32));
            biases = isa.mul_add(bias, isa.load(&lanes.scale), biases);
        }
        let sum = isa.sum(biases) / -32.0;
        for (out, &scale) in out.row(token).iter_mut().zip(m.scales) {
            *out = (2.0 * *out + sum) * (widen(scale) * LEVEL_UNIT);
        }
    }
}

/// Writes the rotated weights of `row` as floats, from column `first` on.
#[inline(always)]
pub(super) fn decode<I: Isa>(
    isa: I,
    m: &Trellis,
    row: usize,
    first: usize,
    scratch: &mut [u8; DEPTH],
    out: &mut [f32],
) {
    let (halves, scale) = (&mut scratch[..out.len()], widen(m.scales[row]) * LEVEL_UNIT);
    row_levels(isa, m, row, first, halves);
    for (out, &half) in out.iter_mut().zip(&*halves) {
        *out = (2 * i32::from(half) - LEVEL_LIMIT) as f32 * scale;
    }
}

/// Writes the weights that `row` gives to the inputs as they are, before any rotation.
#[inline(always)]
pub(super) fn decode_unrotated<I: Isa>(isa: I, m: &Trellis, row: usize, out: &mut [f32]) {
    let (scratch, buffer) = (&mut [0; SPAN], &mut [0.0; SPAN]);
    for (out, first) in out.chunks_mut(SPAN).zip((0..).step_by(SPAN)) {
        let rotated = &mut buffer[..out.len().next_multiple_of(CHUNK)];
        decode(isa, m, row, first, scratch, rotated);
        rotate_back(isa, rotated, m.column_scales.get(first..).unwrap_or_default(), out);
    }
}
