//! Every choice that a product makes by the format of its weights.
//!
//! Each `match` here names all formats, so the compiler shows where a new one needs an arm. The arms
//! only call into the format's own module.

use super::exact::DEPTH;
use super::floats::Float;
use super::operand::OperandKind;
use super::tile::PANELS;
use super::{Form, Method, Tile, Tokens, floats, grouped, rvq, trellis};
use crate::backends::isa::{Isa, TILE_TOKENS};
use crate::backends::layouts::{Group, Panel, ROTATED_GROUPS};
use crate::backends::{Backend, dispatch};
use crate::formats::trellis::LEVEL_UNIT;
use crate::formats::{BLOCK, Code, Matrix, Weights};
use crate::math::widen;
use crate::memory::{GridMut, Upcoming};

/// Chooses the form in which `matrix` takes its input, and with it the loop that multiplies them.
/// A format with no kernel for `method` asks for floats, and is multiplied exactly.
pub(super) fn form<'a>(backend: Backend, method: Method, matrix: &Matrix<'a>) -> Form<'a> {
    let cols = matrix.cols();
    match (method, &matrix.data) {
        (_, Weights::Trellis(m)) => trellis::form(method, m, cols),
        (Method::Exact, _) | (_, Weights::F32(_) | Weights::Bf16(_)) => {
            Form::of_kind(OperandKind::Floats, cols)
        }
        (_, Weights::Grouped(m)) => grouped::form(method, m, cols),
        (_, Weights::Rvq(m)) => rvq::form(backend, method, m, cols),
    }
}

/// Writes up to [`DEPTH`] weights of `row` as floats, from column `first` on, which is a multiple
/// of [`DEPTH`]. This is all that a format needs for [`Method::Exact`].
#[inline(always)]
pub(super) fn decode<S: Isa>(
    s: S,
    matrix: &Matrix,
    row: usize,
    first: usize,
    scratch: &mut [u8; DEPTH],
    out: &mut [f32],
) {
    let start = row * matrix.cols() + first;
    match &matrix.data {
        Weights::F32(values) => out.copy_from_slice(&values[start..][..out.len()]),
        Weights::Bf16(values) => {
            for (out, bytes) in out.iter_mut().zip(&values.as_chunks::<2>().0[start..]) {
                *out = bytes.widen();
            }
        }
        Weights::Grouped(m) => grouped::decode(s, m, row, first, scratch, out),
        Weights::Rvq(m) => rvq::decode(s, m, row, first, out),
        Weights::Trellis(m) => trellis::decode(s, m, row, first, scratch, out),
    }
}

/// Writes the weights of a whole row, as they apply to an input that has not been prepared.
#[inline(always)]
pub(super) fn decode_row<I: Isa>(isa: I, matrix: &Matrix, row: usize, out: &mut [f32]) {
    match &matrix.data {
        Weights::Trellis(m) => trellis::decode_unrotated(isa, m, row, out),
        Weights::F32(_) | Weights::Bf16(_) | Weights::Grouped(_) | Weights::Rvq(_) => {
            let scratch = &mut [0; DEPTH];
            for (run, out) in out.chunks_mut(DEPTH).enumerate() {
                decode(isa, matrix, row, run * DEPTH, scratch, out);
            }
        }
    }
}

/// Multiplies the weights where they lie if they are floats, and says whether they are.
#[inline(always)]
pub(super) fn float_product<I: Isa>(isa: I, m: &Matrix, x: Tokens, out: &mut GridMut) -> bool {
    match m.data {
        Weights::F32(values) => floats::product(isa, values, x, out),
        Weights::Bf16(values) => floats::product(isa, values.as_chunks::<2>().0, x, out),
        Weights::Grouped(_) | Weights::Rvq(_) | Weights::Trellis(_) => return false,
    }
    true
}

/// Runs the format's own product for [`Method::Vector`].
pub(super) fn vector_product(
    backend: Backend,
    matrix: &Matrix,
    x: Tokens,
    out: &mut GridMut,
    tile: &mut Tile,
) {
    let (kind, _) = x.shape();
    match &matrix.data {
        Weights::Grouped(m) if kind == OperandKind::Lanes(m.code) => {
            dispatch!(backend, |isa| grouped::vector_product(isa, m, x, out));
        }
        Weights::Rvq(m) if matches!(kind, OperandKind::Table(_) | OperandKind::Direct) => {
            dispatch!(backend, |isa| rvq::vector_product(isa, m, x, out, tile));
        }
        Weights::Trellis(m) if kind == OperandKind::TrellisLanes => {
            dispatch!(backend, |isa| trellis::vector_product(isa, m, x, out));
        }
        Weights::F32(_)
        | Weights::Bf16(_)
        | Weights::Grouped(_)
        | Weights::Rvq(_)
        | Weights::Trellis(_) => wrong_operand(),
    }
}

/// Sets whatever all panels of one block of rows have in common, for [`Method::Tile`].
#[inline(always)]
pub(super) fn start_panels(block: &Matrix, panels: &mut [Panel]) {
    match &block.data {
        Weights::Rvq(m) => scale_panels(m.scales, m.books.byte_step, panels),
        Weights::Trellis(m) => scale_panels(m.scales, LEVEL_UNIT, panels),
        Weights::F32(_) | Weights::Bf16(_) | Weights::Grouped(_) => {}
    }
}

/// Gives every panel the scales of its rows, which hold for all of their columns.
#[inline(always)]
fn scale_panels(halves: &[[u8; 2]], factor: f32, panels: &mut [Panel]) {
    let mut scales = [0.0; BLOCK];
    for (scale, &half) in scales.iter_mut().zip(halves) {
        *scale = widen(half) * factor;
    }
    for panel in panels {
        panel.scale = scales;
    }
}

/// Expands one block of rows to int8 for [`Method::Tile`], from column group `first` on.
#[inline(always)]
pub(super) fn pack_panels<I: Isa>(isa: I, block: &Matrix, first: usize, panels: &mut [Panel]) {
    match &block.data {
        Weights::Grouped(m) => isa.pack_grouped(m, first, panels),
        Weights::Rvq(m) => isa.pack_rvq(m, first, panels),
        Weights::Trellis(m) => crate::backends::trellis::pack(isa, m, first, panels),
        Weights::F32(_) | Weights::Bf16(_) => wrong_operand(),
    }
}

/// Writes the product for [`Method::Tile`] without panels if that is faster, and says whether it has.
#[inline(always)]
pub(super) fn product_without_panels<I: Isa>(
    isa: I,
    matrix: &Matrix,
    x: &[&[Group]],
    out: &mut GridMut,
    tile: &mut Tile,
) -> bool {
    match &matrix.data {
        Weights::Trellis(m) => isa.trellis_product_without_panels(m, x, &mut tile.0, out),
        Weights::F32(_) | Weights::Bf16(_) | Weights::Grouped(_) | Weights::Rvq(_) => false,
    }
}

/// How many panels, and how many tokens, one call of [`tile_product`] takes.
#[inline(always)]
pub(super) fn tile_shape<I: Isa>(isa: I, matrix: &Matrix) -> [usize; 2] {
    match &matrix.data {
        Weights::Trellis(_) => [ROTATED_GROUPS, isa.trellis_tile_tokens()],
        Weights::F32(_) | Weights::Bf16(_) | Weights::Grouped(_) | Weights::Rvq(_) => {
            [PANELS, TILE_TOKENS]
        }
    }
}

/// The codes of the block of rows from `top` on, unless expanding them does its own prefetching.
#[inline(always)]
pub(super) fn upcoming<'a>(matrix: &Matrix<'a>, top: usize) -> Upcoming<'a> {
    let rows = top.min(matrix.rows())..matrix.rows().min(top + BLOCK);
    match &matrix.data {
        Weights::Trellis(m) => Upcoming(m.codes(rows)),
        Weights::F32(_) | Weights::Bf16(_) | Weights::Grouped(_) | Weights::Rvq(_) => {
            Upcoming::default()
        }
    }
}

/// Multiplies panels of `matrix` by the kernel that suits the range of its weights.
#[inline(always)]
pub(super) fn tile_product<I: Isa>(
    isa: I,
    matrix: &Matrix,
    panels: &[Panel],
    x: &[&[Group]],
    sums: &mut [[f32; BLOCK]],
    upcoming: &mut Upcoming,
) {
    match &matrix.data {
        Weights::Grouped(m) if m.code == Code::Q4 => isa.q4_tile_product(panels, x, sums),
        Weights::Trellis(_) => isa.trellis_tile_product(panels, x, sums, upcoming),
        Weights::F32(_) | Weights::Bf16(_) | Weights::Grouped(_) | Weights::Rvq(_) => {
            isa.tile_product(panels, x, sums);
        }
    }
}

#[cold]
fn wrong_operand() -> ! {
    panic!("the operand was prepared for another format")
}
