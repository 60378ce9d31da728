//! Softmax attention for many queries that share their keys, as products of 16-bit integers.
//!
//! The queries lie side by side in vector lanes, so the softmax needs no reduction across lanes.
//! [`block`] rounds a block of stored keys and values once, and [`strip`] then adds it to the running
//! softmax of a few vectors of queries at a time.
//!
//! Every scale belongs to one row, or to one query and the keys of a block that it sees. A key that
//! it does not see adds exactly zero. So no result depends on the other queries, or on later keys.

mod block;
mod strip;
#[cfg(test)]
mod tests;

use std::f32::consts::{LN_2, LOG2_E};
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use self::block::{Block, CHUNK, VALUE_LEVELS, round_by_length};
use self::strip::Strip;
pub(crate) use self::strip::peak_int16_loop;
use crate::backends::pairs::{LINE_FLOATS, Pairs, TOP_WEIGHT};
use crate::backends::{Backend, dispatch};
use crate::math::exp;
use crate::memory::LINE;
use crate::ops::KvBlock;

/// How many positions form a block.
const KEYS: usize = 64;

/// The widths of the vectors that a [`QueryTile`] works on.
#[derive(Clone, Copy, Debug)]
pub struct TileShape {
    key_width: usize,
    value_width: usize,
}

impl TileShape {
    /// Queries and stored rows have `key_width`. A value is the first `value_width` numbers of its row.
    pub fn new(key_width: usize, value_width: usize) -> Self {
        assert!(0 < value_width && value_width <= key_width);
        Self { key_width, value_width }
    }

    /// The scratch floats that a tile of this many queries needs.
    pub fn floats(self, queries: usize) -> usize {
        self.parts(queries).iter().sum()
    }

    /// The floats of the fields of a [`QueryTile`].
    fn parts(self, queries: usize) -> [usize; 6] {
        let vectors = queries.next_multiple_of(QueryTile::LANES) / LINE;
        [
            vectors * size_of::<Softmax>() / 4,
            vectors * self.key_chunks() * LINE * LINE_FLOATS,
            vectors * self.value_chunks() * LINE * LINE,
            self.key_chunks() * KEYS * LINE_FLOATS,
            self.value_chunks() * KEYS / 2 * LINE_FLOATS,
            2 * self.key_chunks() * CHUNK,
        ]
    }

    /// The lines that the pairs of a key or a query fill.
    fn key_chunks(self) -> usize {
        self.key_width.div_ceil(CHUNK)
    }

    /// The lines that the pairs of two values fill.
    fn value_chunks(self) -> usize {
        self.value_width.div_ceil(LINE)
    }
}

/// The running softmax of 16 queries. Scores are logarithms to the base 2.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Softmax {
    /// The factor from a rounded query's products to its scores.
    scale: [f32; LINE],
    /// The first position that a query sees, and the one after the last.
    start: [u32; LINE],
    end: [u32; LINE],
    /// The score whose weight is [`TOP_WEIGHT`].
    top: [f32; LINE],
    sum: [f32; LINE],
    /// The start and the end of the positions that any of the queries sees, and that all of them see.
    seen_by_any: [u32; 2],
    seen_by_all: [u32; 2],
    /// This fills up the cache line.
    padding: [u32; LINE - 4],
}

/// The least range of positions that has both `a` and `b`.
#[inline(always)]
fn hull(a: [u32; 2], b: [u32; 2]) -> [u32; 2] {
    [a[0].min(b[0]), a[1].max(b[1])]
}

#[inline(always)]
fn overlap(a: [u32; 2], b: [u32; 2]) -> [u32; 2] {
    [a[0].max(b[0]), a[1].min(b[1])]
}

/// Some queries on their way over the keys that they share, on one thread.
///
/// [Set](Self::set) every query, [attend](Self::attend) to each block in order, and then take the
/// [results](Self::result). A score is off by about 10⁻⁵ of the product of the lengths of its query and
/// key, and a value by at most 1/4,095 of its largest magnitude. If a query, or a key or value that it
/// sees, is not finite, its result is not finite either.
#[derive(Debug)]
pub struct QueryTile<'a> {
    backend: Backend,
    shape: TileShape,
    count: usize,
    softmaxes: &'a mut [Softmax],
    /// For each vector of queries, a line for each pair of channels.
    queries: &'a mut [f32],
    /// For each vector of queries, the weighted sum of each channel of the values.
    totals: &'a mut [[f32; LINE]],
    keys: &'a mut [f32],
    values: &'a mut [f32],
    /// Room for two rows of floats, each filled up to whole chunks with zeros.
    rows: &'a mut [f32],
}

impl<'a> QueryTile<'a> {
    /// A tile costs as much as one with the next multiple of this many queries.
    pub const LANES: usize = 2 * LINE;
    /// How many positions form a block. Blocks start at the multiples of this.
    pub const BLOCK: usize = KEYS;

    /// A tile of `count` queries. `scratch` has [`TileShape::floats`] and starts on a cache line, as
    /// [`Floats`](crate::Floats) do.
    pub fn new(
        backend: Backend,
        shape: TileShape,
        count: usize,
        mut scratch: &'a mut [f32],
    ) -> Self {
        let [softmaxes, queries, totals, keys, values, rows] = shape
            .parts(count)
            .map(|len| scratch.split_off_mut(..len).expect("counted by `TileShape::floats`"));
        let softmaxes = cast_slice_mut(softmaxes);
        let (top, seen_by_any, seen_by_all) = ([f32::MIN; LINE], [u32::MAX, 0], [0, u32::MAX]);
        softmaxes.fill(Softmax { top, seen_by_any, seen_by_all, ..Softmax::zeroed() });
        for floats in [&mut *queries, totals, rows] {
            floats.fill(0.0);
        }
        let totals = totals.as_chunks_mut().0;
        Self { backend, shape, count, softmaxes, queries, totals, keys, values, rows }
    }

    /// Sets query `number`, whose scores are multiplied by `scale`. It sees the positions `seen`.
    pub fn set(&mut self, number: usize, query: &[f32], scale: f32, seen: Range<usize>) {
        assert!(number < self.count && !seen.is_empty() && u32::try_from(seen.end).is_ok());
        self.rows[..self.shape.key_width].copy_from_slice(query);
        let step = dispatch!(self.backend, |isa| self.round_query(isa, number));
        let (softmax, lane) = (&mut self.softmaxes[number / LINE], number % LINE);
        let seen = [seen.start as u32, seen.end as u32];
        softmax.scale[lane] = step * scale * LOG2_E;
        [softmax.start[lane], softmax.end[lane]] = seen;
        softmax.seen_by_any = hull(softmax.seen_by_any, seen);
        softmax.seen_by_all = overlap(softmax.seen_by_all, seen);
    }

    /// Rounds the first of the rows into the lane of query `number`, and returns its step.
    #[inline(always)]
    fn round_query<S: Pairs>(&mut self, s: S, number: usize) -> f32 {
        let (chunks, runs) = (self.shape.key_chunks(), size_of::<S::Line>() / (4 * LINE));
        let words: &mut [[u32; LINE]] = cast_slice_mut(self.queries);
        let words = &mut words[number / LINE * chunks * LINE * runs..];
        round_by_length(
            s,
            &self.rows[..chunks * CHUNK],
            #[inline(always)]
            |chunk, line| {
                let (line, words) = ([line], &mut words[chunk * LINE * runs..][..LINE * runs]);
                for (run, pairs) in cast_slice::<_, [u32; LINE]>(&line).iter().enumerate() {
                    for pair in 0..LINE {
                        words[pair * runs + run][number % LINE] = pairs[pair];
                    }
                }
            },
        )
    }

    /// Adds one [block](Self::BLOCK) to the softmax of every query. Its `stored` rows start at position
    /// `first`, and include all that the queries see of it.
    pub fn attend(&mut self, first: usize, stored: KvBlock) {
        assert_eq!(stored.width, self.shape.key_width);
        dispatch!(self.backend, |isa| self.attend_with(isa, first, stored));
    }

    #[inline(always)]
    fn attend_with<S: Pairs>(&mut self, s: S, first: usize, stored: KvBlock) {
        s.specialize(
            #[inline(always)]
            |s| match S::WIDE {
                true => self.attend_in_strips::<S, 2, 8>(s, first, stored),
                false => self.attend_in_strips::<S, 1, 4>(s, first, stored),
            },
        );
    }

    /// Keeps the sums of `N` vectors of queries and `M` keys, or channels, in registers.
    #[inline(always)]
    fn attend_in_strips<S: Pairs, const N: usize, const M: usize>(
        &mut self,
        s: S,
        first: usize,
        stored: KvBlock,
    ) {
        let mut block = Block::<S, M>::new(self.shape, first, self.keys, self.values);
        block.round(s, first % KEYS, stored, self.rows);
        let queries = cast_slice::<_, S::Line>(self.queries).as_chunks().0;
        let queries = queries.chunks(N * self.shape.key_chunks());
        let totals = self.totals.chunks_mut(N * self.shape.value_chunks() * LINE);
        let softmaxes = self.softmaxes.as_chunks_mut().0;
        let mut strip = Strip::<S, N>::new(s);
        for ((softmaxes, queries), totals) in softmaxes.iter_mut().zip(queries).zip(totals) {
            strip.attend(&block, queries, softmaxes, totals);
        }
    }

    /// Writes the weighted mean of the values for query `number`. `sink` is one more score in its
    /// softmax, whose value is zero.
    pub fn result(&self, number: usize, sink: Option<f32>, out: &mut [f32]) {
        assert!(number < self.count && out.len() == self.shape.value_width);
        let (softmax, lane) = (&self.softmaxes[number / LINE], number % LINE);
        let sink = sink.map_or(0.0, |sink| TOP_WEIGHT * exp(sink - softmax.top[lane] * LN_2));
        let factor = (VALUE_LEVELS * (softmax.sum[lane] + sink)).recip();
        let totals = &self.totals[number / LINE * self.shape.value_chunks() * LINE..];
        for (out, total) in out.iter_mut().zip(totals) {
            *out = total[lane] * factor;
        }
    }
}
