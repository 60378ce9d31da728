//! One thread's matrix product: the blocking around each kind of kernel.

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use crate::backend::{Backend, dispatch};
use crate::buffer::Floats;
use crate::decode::{DEPTH, decode};
use crate::float::dots;
use crate::grid::GridMut;
use crate::isa::{Isa, Simd, TILE_TOKENS};
use crate::math::widen;
use crate::matrix::{BLOCK, Code, Data, GROUP, Grouped, Matrix, Rvq, VECTOR};
use crate::operand::{Group, Kind, Tokens};
use crate::prefetch::prefetch_all;

/// An odd number of cache lines, so that the rows of a tile do not evict each other.
const PITCH: usize = DEPTH + 16;

/// Panels expanded at a time, which stay in the nearest cache while every token passes.
const PANELS: usize = 4;
/// Tokens that one expansion serves at most.
const TOKENS: usize = 512;

/// Sixty-four rows by 128 columns of weights, as bytes that are offset by 128.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Panel {
    /// By run of four columns, then row. Each eight columns are in tile order.
    pub values: [[[u8; 4]; BLOCK]; GROUP / 4],
    pub scale: [f32; BLOCK],
}

/// One thread's room for expanded weights.
#[derive(Debug)]
pub struct Tile(Floats);

impl Tile {
    /// The memory that a tile holds.
    pub const BYTES: usize = BLOCK * PITCH * 4;

    /// Room for [`PANELS`] panels, and for one block of sums for each of [`TOKENS`] tokens.
    fn panels(&mut self) -> (&mut [Panel], &mut [[f32; BLOCK]]) {
        let (panels, sums) = self.0.split_at_mut(PANELS * size_of::<Panel>() / 4);
        (cast_slice_mut(panels), &mut sums.as_chunks_mut().0[..TOKENS])
    }
}

impl Default for Tile {
    fn default() -> Self {
        Self(Floats::zeros(Self::BYTES / 4))
    }
}

impl Backend {
    /// Writes `matrix · x[t]` to row `t` of `out`, on this thread.
    ///
    /// `x` must have been prepared in a [`Form`](crate::Form) of this matrix and back end.
    pub fn multiply(self, matrix: &Matrix, x: Tokens, mut out: GridMut, tile: &mut Tile) {
        let (kind, cols) = x.shape();
        assert_eq!((matrix.rows(), matrix.cols()), (out.cols(), cols));
        let out = &mut out;
        match (kind, &matrix.data) {
            (Kind::Floats, _) => dispatch!(self, |isa| exact(isa, matrix, x, out, tile)),
            (Kind::Groups, _) => dispatch!(self, |isa| tiled(isa, matrix, x, out, tile)),
            (Kind::Lanes(code), Data::Grouped(m)) if m.code == code => {
                dispatch!(self, |isa| by_lanes(isa, m, x, out));
            }
            (Kind::Table(_) | Kind::Direct, Data::Rvq(_)) => {
                dispatch!(self, |isa| by_vectors(isa, matrix, x, out, tile));
            }
            _ => panic!("the operand was prepared for another format"),
        }
    }
}

#[inline(always)]
fn exact<S: Simd>(s: S, m: &Matrix, x: Tokens, out: &mut GridMut, tile: &mut Tile) {
    // A low tile stays in the nearest cache. A high one reads the tokens less often.
    let (height, room) = (if out.rows() < 4 { 4 } else { BLOCK }, &mut [0; DEPTH]);
    for top in (0..m.rows()).step_by(height) {
        let rows = height.min(m.rows() - top);
        let mut out = out.reborrow().slice_cols(top..top + rows);
        for first in (0..m.cols()).step_by(DEPTH) {
            let depth = DEPTH.min(m.cols() - first);
            for (row, floats) in tile.0.chunks_mut(PITCH).take(rows).enumerate() {
                decode(s, m, top + row, first, room, &mut floats[..depth]);
                floats[depth..depth.next_multiple_of(16)].fill(0.0);
            }
            let span = Span { weights: &tile.0, x, first, vectors: depth.div_ceil(16) };
            let mut token = 0;
            while S::WIDE && token + 4 <= out.rows() {
                span.add::<S, 4, 4>(s, token, &mut out);
                token += 4;
            }
            while !S::WIDE && token + 4 <= out.rows() {
                span.add::<S, 1, 4>(s, token, &mut out);
                token += 4;
            }
            for token in token..out.rows() {
                span.add::<S, 4, 1>(s, token, &mut out);
            }
        }
    }
}

/// A run of columns of widened weights, and the tokens that they multiply.
struct Span<'a> {
    weights: &'a [f32],
    x: Tokens<'a>,
    first: usize,
    vectors: usize,
}

impl Span<'_> {
    /// Adds the span's share for `T` tokens to `out`, `R` rows at a time.
    #[inline(always)]
    fn add<S: Simd, const R: usize, const T: usize>(&self, s: S, token: usize, out: &mut GridMut) {
        let mut tokens: [&[[f32; 16]]; T] = [&[]; T];
        for t in 0..T {
            tokens[t] = &self.x.floats(token + t)[self.first..].as_chunks().0[..self.vectors];
        }
        let height = out.cols();
        for top in (0..height).step_by(R) {
            let mut rows: [&[[f32; 16]]; R] = [&[]; R];
            for r in 0..R {
                let start = (top + r).min(height - 1) * PITCH;
                rows[r] = &self.weights[start..].as_chunks().0[..self.vectors];
            }
            for (t, sums) in dots(s, rows, tokens).into_iter().enumerate() {
                for (out, sum) in out.row(token + t)[top..].iter_mut().zip(sums) {
                    *out = if self.first == 0 { sum } else { *out + sum };
                }
            }
        }
    }
}

#[inline(always)]
fn by_lanes<I: Isa>(isa: I, m: &Grouped, x: Tokens, out: &mut GridMut) {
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

#[inline(always)]
fn by_vectors<I: Isa>(isa: I, m: &Matrix, x: Tokens, out: &mut GridMut, tile: &mut Tile) {
    const HEIGHT: usize = 64 * BLOCK;
    for top in (0..m.rows()).step_by(HEIGHT) {
        let rows = top..m.rows().min(top + HEIGHT);
        let Data::Rvq(part) = m.slice_rows(rows.clone()).data else { unreachable!() };
        let sums = &mut tile.0.as_chunks_mut().0[..rows.len().div_ceil(BLOCK)];
        for token in 0..out.rows() {
            sums.as_flattened_mut().fill(0.0);
            if let (Kind::Table(lines), _) = x.shape() {
                for segment in x.segments(token, lines) {
                    isa.table_product(&part, &segment, sums);
                }
            } else {
                isa.direct_product(&part, x.get(token, m.cols() / VECTOR), sums);
            }
            let scaled = sums.as_flattened().iter().zip(part.scales);
            for (out, (sum, &scale)) in out.row(token)[rows.clone()].iter_mut().zip(scaled) {
                *out = sum * widen(scale);
            }
        }
    }
}

#[inline(always)]
fn tiled<I: Isa>(isa: I, m: &Matrix, x: Tokens, out: &mut GridMut, tile: &mut Tile) {
    let groups = m.cols().div_ceil(GROUP);
    let q4 = matches!(m.data, Data::Grouped(m) if m.code == Code::Q4);
    let (panels, sums) = tile.panels();
    for (token, mut out) in out.reborrow().split_rows(TOKENS) {
        let sums = &mut sums[..out.rows()];
        for top in (0..m.rows()).step_by(BLOCK) {
            let rows = top..m.rows().min(top + BLOCK);
            let block = m.slice_rows(rows.clone());
            sums.fill([0.0; BLOCK]);
            if let Data::Rvq(block) = &block.data {
                scale_rows(block, panels);
            }
            for first in (0..groups).step_by(PANELS) {
                let panels = &mut panels[..PANELS.min(groups - first)];
                match &block.data {
                    Data::Grouped(block) => isa.pack_grouped(block, first, panels),
                    Data::Rvq(block) => isa.pack_rvq(block, first, panels),
                    _ => panic!("the operand was prepared for another format"),
                }
                add_panels(isa, q4, panels, first, x, token, sums);
            }
            for (token, sums) in sums.iter().enumerate() {
                let out = &mut out.row(token)[rows.clone()];
                match out.as_mut_array() {
                    Some(whole) => *whole = *sums,
                    None => out.copy_from_slice(&sums[..rows.len()]),
                }
            }
        }
    }
}

#[inline(always)]
fn scale_rows(m: &Rvq, panels: &mut [Panel]) {
    let mut scales = [0.0; BLOCK];
    for (scale, &half) in scales.iter_mut().zip(m.scales) {
        *scale = widen(half) * m.books.byte_step;
    }
    for panel in panels {
        panel.scale = scales;
    }
}

/// Adds the panels, which start at group `first`, times the tokens from `token` on to their sums.
#[inline(always)]
fn add_panels<I: Isa>(
    isa: I,
    q4: bool,
    panels: &[Panel],
    first: usize,
    x: Tokens,
    mut token: usize,
    mut sums: &mut [[f32; BLOCK]],
) {
    // Even shares, since a last tile of one token would run at a fraction of the speed.
    let tiles = sums.len().div_ceil(TILE_TOKENS);
    let (least, longer) = (sums.len() / tiles, sums.len() % tiles);
    for tile in 0..tiles {
        let count = least + usize::from(tile < longer);
        let mut tokens = [&[][..]; TILE_TOKENS];
        for t in 0..count {
            tokens[t] = &x.get(token + t, first + panels.len())[first..];
        }
        let (these, rest) = sums.split_at_mut(count);
        for next in 0..rest.len().min(TILE_TOKENS) {
            prefetch_all(&x.get::<Group>(token + count + next, first + panels.len())[first..]);
        }
        match q4 {
            true => isa.q4_tile_product(panels, &tokens[..count], these),
            false => isa.tile_product(panels, &tokens[..count], these),
        }
        (token, sums) = (token + count, rest);
    }
}
