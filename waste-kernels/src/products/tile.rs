//! The int8 tile product, which serves batches. Weights of any format are expanded to int8 panels,
//! a few at a time, and each panel multiplies every token while it is in the nearest cache.

use bytemuck::cast_slice_mut;

use super::exact::PITCH;
use super::{Tokens, by_format};
use crate::backends::isa::{Isa, MAX_TILE_TOKENS};
use crate::backends::layouts::{Group, Panel};
use crate::formats::{BLOCK, GROUP, Matrix};
use crate::memory::{Floats, GridMut, Upcoming, prefetch_all};

/// The most panels that are expanded at a time. They stay in the nearest cache while all tokens are
/// multiplied.
pub(super) const PANELS: usize = 4;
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
    let (groups, [depth, width]) = (m.cols().div_ceil(GROUP), by_format::tile_shape(isa, m));
    let mut tokens = [&[][..]; TOKENS];
    for (first_token, mut out) in out.reborrow().split_rows(TOKENS) {
        let tokens = &mut tokens[..out.rows()];
        for (token, number) in tokens.iter_mut().zip(first_token..) {
            *token = x.get(number, groups);
        }
        if by_format::product_without_panels(isa, m, tokens, &mut out, tile) {
            continue;
        }
        let (panels, sums) = tile.panels();
        let (panels, sums) = (&mut panels[..depth], &mut sums[..tokens.len()]);
        let mut pass = Pass::new(tokens, width, by_format::upcoming(m, 0));
        sums.fill([0.0; BLOCK]);
        for (top, mut out) in out.split_cols(BLOCK) {
            let block = m.slice_rows(top..top + out.cols());
            by_format::start_panels(&block, panels);
            pass.upcoming.prefetch(usize::MAX);
            pass.upcoming = by_format::upcoming(m, top + BLOCK);
            for first in (0..groups).step_by(depth) {
                let panels = &mut panels[..depth.min(groups - first)];
                by_format::pack_panels(isa, &block, first, panels);
                let out = (first + depth >= groups).then_some(&mut out);
                pass.add_panels(isa, m, panels, first, sums, out);
            }
        }
    }
}

/// The tokens of one pass over a matrix, shared evenly between calls of the kernel. A last call with one
/// token would run at a fraction of the speed.
struct Pass<'a> {
    tokens: &'a [&'a [Group]],
    calls: usize,
    /// The tokens of each call, and the number of calls that take one more.
    least: usize,
    longer: usize,
    upcoming: Upcoming<'a>,
}

impl<'a> Pass<'a> {
    #[inline(always)]
    fn new(tokens: &'a [&'a [Group]], width: usize, upcoming: Upcoming<'a>) -> Self {
        let calls = tokens.len().div_ceil(width);
        Self { tokens, calls, least: tokens.len() / calls, longer: tokens.len() % calls, upcoming }
    }

    /// Adds the products of the panels, which start at group `first`, to the sums of every token.
    ///
    /// After a block's last panels the sums move to `out`, and are zero again. That is done call by call,
    /// so that the stores wait for memory while the next tokens are multiplied.
    #[inline(always)]
    fn add_panels<I: Isa>(
        &mut self,
        isa: I,
        m: &Matrix,
        panels: &[Panel],
        first: usize,
        sums: &mut [[f32; BLOCK]],
        mut out: Option<&mut GridMut>,
    ) {
        let (groups, mut x) = (first..first + panels.len(), [&[][..]; MAX_TILE_TOKENS]);
        let mut tokens = 0..0;
        for call in 0..self.calls {
            tokens = tokens.end..tokens.end + self.least + usize::from(call < self.longer);
            for (x, token) in x.iter_mut().zip(&self.tokens[tokens.clone()]) {
                *x = &token[groups.clone()];
            }
            for token in self.tokens[tokens.end..].iter().take(tokens.len()) {
                prefetch_all(&token[groups.clone()]);
            }
            if let Some(out) = &mut out {
                for token in tokens.clone() {
                    prefetch_all(out.row(token));
                }
            }
            let (x, sums) = (&x[..tokens.len()], &mut sums[tokens.clone()]);
            by_format::tile_product(isa, m, panels, x, sums, &mut self.upcoming);
            let Some(out) = &mut out else { continue };
            for (token, sums) in tokens.clone().zip(sums) {
                let out = out.row(token);
                match out.as_mut_array() {
                    Some(whole) => *whole = *sums,
                    None => out.copy_from_slice(&sums[..out.len()]),
                }
                *sums = [0.0; BLOCK];
            }
        }
    }
}
