//! The int8 tile product, which serves batches. Weights of any format are expanded to int8 panels,
//! a few at a time, and each panel multiplies every token while it is in the nearest cache.

use bytemuck::cast_slice_mut;

use super::exact::PITCH;
use super::{Tokens, by_format};
use crate::backends::isa::{Isa, TILE_TOKENS};
use crate::backends::layouts::{Group, Panel};
use crate::formats::{BLOCK, GROUP, Matrix};
use crate::memory::{Floats, GridMut, prefetch_all};

/// How many panels are expanded at a time. They stay in the nearest cache while all tokens are
/// multiplied.
const PANELS: usize = 4;
/// The most tokens that are multiplied by one expansion of the weights.
const TOKENS: usize = 512;

/// One thread's scratch memory for expanded weights.
#[derive(Debug)]
pub struct Tile(pub(super) Floats);

impl Tile {
    /// The memory that a tile holds.
    pub const BYTES: usize = BLOCK * PITCH * 4;

    /// A placeholder without memory.
    pub(crate) fn empty() -> Self {
        Self(Floats::default())
    }

    /// Splits the memory into [`PANELS`] panels and one block of sums for each of [`TOKENS`]
    /// tokens.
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

#[inline(always)]
pub(super) fn product<I: Isa>(isa: I, m: &Matrix, x: Tokens, out: &mut GridMut, tile: &mut Tile) {
    let groups = m.cols().div_ceil(GROUP);
    let (panels, sums) = tile.panels();
    for (token, mut out) in out.reborrow().split_rows(TOKENS) {
        let sums = &mut sums[..out.rows()];
        for top in (0..m.rows()).step_by(BLOCK) {
            let rows = top..m.rows().min(top + BLOCK);
            let block = m.slice_rows(rows.clone());
            sums.fill([0.0; BLOCK]);
            by_format::start_panels(&block, panels);
            for first in (0..groups).step_by(PANELS) {
                let panels = &mut panels[..PANELS.min(groups - first)];
                by_format::pack_panels(isa, &block, first, panels);
                add_panels(isa, m, panels, first, x, token, sums);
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

/// Adds the panels, which start at group `first`, times the tokens from `token` on to their sums.
#[inline(always)]
fn add_panels<I: Isa>(
    isa: I,
    m: &Matrix,
    panels: &[Panel],
    first: usize,
    x: Tokens,
    mut token: usize,
    mut sums: &mut [[f32; BLOCK]],
) {
    // The tokens are shared evenly between calls, since a last call with one token would run at a
    // fraction of the speed.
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
        by_format::tile_product(isa, m, panels, &tokens[..count], these);
        (token, sums) = (token + count, rest);
    }
}
