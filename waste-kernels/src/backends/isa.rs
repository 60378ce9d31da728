//! What a back end provides. The defaults are the portable kernels, which define the results.

use std::hint::black_box;

use bytemuck::Zeroable;

use crate::backends::layouts::{Group, Lanes, Line, Panel, Segment, TrellisLanes};
use crate::backends::portable;
use crate::backends::trellis::Bytes;
use crate::formats::codebooks::Codebooks;
use crate::formats::{BLOCK, GROUP, Grouped, Rvq, Trellis};
use crate::memory::{GridMut, Upcoming};

/// The most tokens that one call of [`Isa::tile_product`] takes.
pub(crate) const TILE_TOKENS: usize = 6;
/// The most that [`Isa::trellis_tile_tokens`] may be.
pub(crate) const MAX_TILE_TOKENS: usize = 16;

/// Sixteen floats at a time, however many registers that takes.
///
/// A value of the implementing type proves that the CPU has the instructions. Its methods are
/// fast only when inlined into [`Simd::run`], so generic code over them is `#[inline(always)]`.
pub(crate) trait Simd: Copy {
    type V: Copy;
    /// Whether the CPU's registers hold 32 such vectors. Otherwise they hold 8.
    const WIDE: bool;

    /// Calls `work` with the instruction set enabled.
    fn run<R>(self, work: impl FnOnce() -> R) -> R;
    fn splat(self, value: f32) -> Self::V;
    fn load(self, from: &[f32; 16]) -> Self::V;
    fn store(self, value: Self::V) -> [f32; 16];
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a · b + c`
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    fn sum(self, value: Self::V) -> f32;

    /// Sums each of four vectors. The order of the additions is the same for each, but need not be
    /// that of [`Simd::sum`].
    #[inline(always)]
    fn sum_each(self, [a, b, c, d]: [Self::V; 4]) -> [f32; 4] {
        [self.sum(a), self.sum(b), self.sum(c), self.sum(d)]
    }

    /// Widens one `f16` value into every lane.
    #[inline(always)]
    fn splat_half(self, half: [u8; 2]) -> Self::V {
        self.splat(crate::math::widen(half))
    }

    /// Widens 16 `f16` values.
    #[inline(always)]
    fn load_halves(self, from: &[u8; 32]) -> Self::V {
        self.load(&bytemuck::cast::<_, [half::f16; 16]>(*from).map(half::f16::to_f32))
    }

    /// Widens 16 `i8` values.
    #[inline(always)]
    fn load_signed_bytes(self, from: &[u8; 16]) -> Self::V {
        self.load(&from.map(|byte| f32::from(byte as i8)))
    }

    /// Widens 16 nibbles that are offset by 8. The low nibble of each byte comes first.
    #[inline(always)]
    fn load_nibbles(self, from: [u8; 8]) -> Self::V {
        let mut pairs = [0; 8];
        for i in 0..8 {
            pairs[i] = ((u16::from(from[i]) | u16::from(from[i]) << 4) & 0x0f0f).to_le();
        }
        let nibbles = self.load_signed_bytes(&bytemuck::cast(pairs));
        self.mul_add(nibbles, self.splat(1.0), self.splat(-8.0))
    }

    /// Loads a vector from two halves that lie apart in memory.
    #[inline(always)]
    fn join(self, low: &[f32; 8], high: &[f32; 8]) -> Self::V {
        self.load(&bytemuck::cast([*low, *high]))
    }

    /// Takes the 32 elements of `a` and `b`, and returns the even ones and the odd ones.
    #[inline(always)]
    fn unzip(self, a: Self::V, b: Self::V) -> [Self::V; 2] {
        let pairs: [[f32; 2]; 16] = bytemuck::cast([self.store(a), self.store(b)]);
        let (mut even, mut odd) = ([0.0; 16], [0.0; 16]);
        for i in 0..16 {
            [even[i], odd[i]] = pairs[i];
        }
        [self.load(&even), self.load(&odd)]
    }

    /// Multiplies by the Hadamard matrix of order 16, unscaled. Neighbours are combined first.
    #[inline(always)]
    fn hadamard(self, value: Self::V) -> Self::V {
        // The compiler does not unroll a loop over the distances, and then moves each lane by itself.
        let value = hadamard_round::<_, 2>(self, hadamard_round::<_, 1>(self, value));
        hadamard_round::<_, 8>(self, hadamard_round::<_, 4>(self, value))
    }
}

/// Replaces each two lanes that are `DISTANCE` apart by their sum and their difference.
#[inline(always)]
fn hadamard_round<S: Simd, const DISTANCE: usize>(s: S, value: S::V) -> S::V {
    let (lanes, mut partners, mut signs) = (s.store(value), [0.0; 16], [0.0; 16]);
    for i in 0..16 {
        partners[i] = lanes[i ^ DISTANCE];
        signs[i] = if i & DISTANCE == 0 { 1.0 } else { -1.0 };
    }
    s.mul_add(value, s.load(&signs), s.load(&partners))
}

/// The integer and table kernels.
pub(crate) trait Isa: Simd + Bytes {
    /// Whether looking up partial products beats [`Isa::direct_product`] for one token.
    const TABLES: bool;

    /// Multiplies rows of Q3G, Q4G, Q8G or MXFP4 by one token.
    fn lanes_product(self, m: &Grouped, x: &[Lanes], out: &mut [f32]) {
        portable::lanes::product(m, x, out);
    }

    /// As [`Isa::lanes_product`] for two tokens, taking the weights from memory once.
    fn lanes_pair_product(self, m: &Grouped, x: [&[Lanes]; 2], mut out: [&mut [f32]; 2]) {
        let height = 8192usize.div_ceil(m.row_bytes);
        for top in (0..m.rows()).step_by(height) {
            let rows = top..m.rows().min(top + height);
            for (x, out) in x.iter().zip(&mut out) {
                self.lanes_product(&m.slice_rows(rows.clone()), x, &mut out[rows.clone()]);
            }
        }
    }

    /// Fills one table segment's planes from its rounded input vectors.
    fn build_table(self, books: &Codebooks, x: &[[i16; 8]], planes: &mut [Line]) {
        portable::table::build(books, x, planes);
    }

    /// Adds one segment's share of each row's product, before row scales, to `sums`.
    fn table_product(self, m: &Rvq, segment: &Segment, sums: &mut [[f32; BLOCK]]) {
        portable::table::product(m, segment, sums);
    }

    /// Multiplies an RVQ matrix by one token, straight from the float codebooks. The caller applies
    /// the row scales.
    fn direct_product(self, m: &Rvq, x: &[[f32; 8]], sums: &mut [[f32; BLOCK]]) {
        portable::table::direct(m, x, sums);
    }

    /// Multiplies trellis codes by `T` tokens, decoding each weight once. The caller applies the row
    /// scales.
    fn trellis_product<const T: usize>(
        self,
        m: &Trellis,
        x: [&[TrellisLanes]; T],
        out: [&mut [f32]; T],
    );

    /// Expands the first 64 rows to int8 panels, from column group `first` on. If there are fewer
    /// rows, the rest of each panel may hold anything.
    fn pack_grouped(self, m: &Grouped, first: usize, panels: &mut [Panel]) {
        self.run(
            #[inline(always)]
            || portable::tile::pack_grouped(m, first, panels),
        );
    }

    /// Expands RVQ weights as [`Isa::pack_grouped`] does, but leaves the panels' scales to the
    /// caller. Columns past the end of the matrix may hold anything.
    fn pack_rvq(self, m: &Rvq, first: usize, panels: &mut [Panel]) {
        self.run(
            #[inline(always)]
            || portable::tile::pack_rvq(m, first, panels),
        );
    }

    /// Adds the products of the panels with each of up to [`TILE_TOKENS`] tokens to its sums.
    fn tile_product(self, panels: &[Panel], x: &[&[Group]], sums: &mut [[f32; BLOCK]]) {
        portable::tile::product(panels, x, sums);
    }

    /// As [`Isa::tile_product`], for panels of Q4G, whose products may be summed in fewer bits.
    fn q4_tile_product(self, panels: &[Panel], x: &[&[Group]], sums: &mut [[f32; BLOCK]]) {
        self.tile_product(panels, x, sums);
    }

    /// Writes the whole product of trellis codes and rotated groups, if the back end has a faster way
    /// than panels for so few tokens, and says whether it has. The bits are those that panels give.
    fn trellis_product_without_panels(
        self,
        _m: &Trellis,
        _x: &[&[Group]],
        _scratch: &mut [f32],
        _out: &mut GridMut,
    ) -> bool {
        false
    }

    /// The most tokens that one call of [`Isa::trellis_tile_product`] takes.
    fn trellis_tile_tokens(self) -> usize {
        TILE_TOKENS
    }

    /// As [`Isa::tile_product`], for panels of trellis codes and rotated groups that share one scale.
    /// Meanwhile it prefetches some of `upcoming`.
    fn trellis_tile_product(
        self,
        panels: &[Panel],
        x: &[&[Group]],
        sums: &mut [[f32; BLOCK]],
        upcoming: &mut Upcoming,
    ) {
        upcoming.prefetch(32);
        self.tile_product(panels, x, sums);
    }

    /// Runs int8 multiply-adds as fast as this back end can, to measure its peak rate. It takes
    /// about `rounds` steps, and returns how many multiply-adds it did. By default it runs the tile
    /// kernel on data that is in the cache.
    fn peak_int8_loop(self, rounds: usize) -> usize {
        let (panels, groups) = ([Panel::zeroed(); 2], [Group::zeroed(); 2]);
        let (calls, mut sums) = (rounds.div_ceil(256), [[0.0; BLOCK]; TILE_TOKENS]);
        for _ in 0..calls {
            self.tile_product(
                black_box(&panels),
                &[&groups[..]; TILE_TOKENS],
                black_box(&mut sums),
            );
        }
        calls * panels.len() * GROUP * BLOCK * TILE_TOKENS
    }
}
