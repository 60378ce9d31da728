//! The products of Q3G, Q4G, Q8G and MXFP4 matrices.

use super::exact::DEPTH;
use super::operand::OperandKind;
use super::{Form, Method, Tokens};
use crate::backends::isa::{Isa, Simd};
use crate::formats::{Code, GROUP, Grouped, MX_GROUP};
use crate::math::{power_of_two, widen};
use crate::memory::GridMut;

/// Chooses the form of the input. The integer kernels need scales that fit groups of 128 columns.
pub(super) fn form(method: Method, m: &Grouped, cols: usize) -> Form<'static> {
    let kind = match (method, m.code) {
        (_, Code::Q3 | Code::Q4 | Code::Q8) if m.group != GROUP => OperandKind::Floats,
        (Method::Tile, _) => OperandKind::Groups,
        (_, code) => OperandKind::Lanes(code),
    };
    Form::of_kind(kind, cols)
}

/// Multiplies the stored weights directly, by two tokens at a time.
#[inline(always)]
pub(super) fn vector_product<I: Isa>(isa: I, m: &Grouped, x: Tokens, out: &mut GridMut) {
    let lanes = |token| x.get(token, x.shape().1.div_ceil(GROUP));
    for (token, out) in out.reborrow().split_rows(2) {
        let mut rows = out.split_rows(1).map(|(_, row)| row);
        match (rows.next(), rows.next()) {
            (Some(mut a), Some(mut b)) => {
                isa.lanes_pair_product(m, [lanes(token), lanes(token + 1)], [a.row(0), b.row(0)]);
            }
            (Some(mut a), None) => isa.lanes_product(m, lanes(token), a.row(0)),
            (None, _) => {}
        }
    }
}

/// Writes the weights of `row` as floats, from column `first` on.
#[inline(always)]
pub(super) fn decode<S: Simd>(
    s: S,
    m: &Grouped,
    row: usize,
    first: usize,
    scratch: &mut [u8; DEPTH],
    out: &mut [f32],
) {
    let (values, scales) = m.row(row);
    if matches!(m.code, Code::Q4 | Code::Q8) && m.group == GROUP && out.len().is_multiple_of(GROUP)
    {
        for (group, out) in (first / GROUP..).zip(out.as_chunks_mut().0) {
            decode_group(s, m.code, values, group, s.splat_half(scales.as_chunks().0[group]), out);
        }
        return;
    }
    let mut codes = unpack(m.code, values, first, out.len(), scratch);
    if m.code == Code::Mx {
        let blocks = codes.as_chunks::<MX_GROUP>().0.iter().zip(&scales[first / MX_GROUP..]);
        for (out, (codes, &scale)) in out.as_chunks_mut::<MX_GROUP>().0.iter_mut().zip(blocks) {
            mxfp4(codes, power_of_two(scale), out);
        }
        return;
    }
    let offset = match m.code {
        Code::Q3 => 4,
        Code::Q4 => 8,
        Code::Q8 | Code::Mx => 0,
    };
    let (mut out, mut len) = (out, m.group - first % m.group);
    for &scale in &scales.as_chunks().0[first / m.group..] {
        let (Some(run), scale) = (out.split_off_mut(..len.min(out.len())), widen(scale)) else {
            break;
        };
        let ((whole, rest), (whole_codes, _)) =
            (run.as_chunks_mut::<32>(), codes.as_chunks::<32>());
        for (out, &codes) in whole.iter_mut().zip(whole_codes) {
            for i in 0..32 {
                out[i] = f32::from(codes[i] as i8 - offset) * scale;
            }
        }
        for (out, &code) in rest.iter_mut().zip(&codes[whole.len() * 32..]) {
            *out = f32::from(code as i8 - offset) * scale;
        }
        if out.is_empty() {
            break;
        }
        (codes, len) = (&codes[len..], m.group);
    }
}

/// Widens one whole group of a Q4G or Q8G row, without a trip through memory. Routers and the keys of
/// MLA are widened for every token.
#[inline(always)]
fn decode_group<S: Simd>(
    s: S,
    code: Code,
    values: &[u8],
    group: usize,
    scale: S::V,
    out: &mut [f32; GROUP],
) {
    for (number, out) in (group * GROUP / 16..).zip(out.as_chunks_mut::<16>().0) {
        let codes = match code {
            Code::Q8 => s.load_signed_bytes(&values.as_chunks().0[number]),
            _ => s.load_nibbles(values.as_chunks().0[number]),
        };
        *out = s.store(s.mul(codes, scale));
    }
}

/// Unpacks `len` codes to a byte each, from column `first` on.
#[inline(always)]
fn unpack<'a>(
    code: Code,
    values: &'a [u8],
    first: usize,
    len: usize,
    scratch: &'a mut [u8; DEPTH],
) -> &'a [u8] {
    match code {
        Code::Q8 => return &values[first..][..len],
        Code::Q4 | Code::Mx => {
            for (pair, &byte) in
                scratch.as_chunks_mut().0.iter_mut().zip(&values[first / 2..][..len.div_ceil(2)])
            {
                *pair = ((u16::from(byte) | u16::from(byte) << 4) & 0x0f0f).to_le_bytes();
            }
        }
        Code::Q3 => {
            let words = scratch[..len.next_multiple_of(8)].as_chunks_mut().0.iter_mut();
            for (word, bytes) in words.zip(values[first / 8 * 3..].chunks(3)) {
                let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
                let bits = (bits | bits << 20) & 0x0000_0fff_0000_0fff;
                let bits = (bits | bits << 10) & 0x003f_003f_003f_003f;
                *word = ((bits | bits << 5) & 0x0707_0707_0707_0707).to_le_bytes();
            }
        }
    }
    &scratch[..len]
}

#[inline(always)]
fn mxfp4(codes: &[u8; MX_GROUP], scale: f32, out: &mut [f32; MX_GROUP]) {
    // Twice an E2M1 number is a whole number, so nearly all of the work is done on bytes.
    let mut doubled = [0; MX_GROUP];
    for i in 0..MX_GROUP {
        let level = (codes[i] & 7) as i8;
        let magnitude = level.max(2 * level - 4).max(4 * level - 16);
        doubled[i] = if codes[i] & 8 == 0 { magnitude } else { -magnitude };
    }
    let half = 0.5 * scale;
    for i in 0..MX_GROUP {
        out[i] = f32::from(doubled[i]) * half;
    }
}
