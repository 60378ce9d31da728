//! One step of a running softmax: some queries attend to a block of stored keys and values.
//!
//! A few queries multiply the rows straight from their stored width. Many queries share a widened
//! copy. Both give the bits that `f32` rows of the same numbers give, and a query's result never
//! depends on the other queries of a call.

mod products;
mod rows;

use self::products::{add_values, score};
use self::rows::{Bytes, Halves, Rows, Singles};
use super::kv_rows::widen_row;
use crate::backends::isa::Simd;
use crate::backends::{Backend, dispatch};
use crate::formats::kv::KvBits;
use crate::math::exp;
use crate::memory::GridMut;

/// The most positions in a block.
const ROWS: usize = 64;
/// The most queries that widen the rows in their registers, each few of them anew.
const DIRECT_QUERIES: usize = 8;

/// One query's scores in a block, or their weights.
type Scores = [f32; ROWS];

/// The keys and values of at most 64 positions, for [`Backend::attend_to_block`].
#[derive(Clone, Copy, Debug)]
pub struct KvBlock<'a> {
    pub(crate) bits: KvBits,
    pub(crate) width: usize,
    pub(crate) rows: [&'a [u8]; 2],
    pub(crate) next: [&'a [u8]; 2],
}

impl<'a> KvBlock<'a> {
    /// `rows` are the keys and the values, which may be the same slice. Each has a row of `width`
    /// numbers for every position, as [`Backend::narrow_row`] makes it.
    #[inline]
    pub fn new(bits: KvBits, width: usize, rows: [&'a [u8]; 2]) -> Self {
        let (len, row_bytes) = (rows[0].len(), bits.row_bytes(width));
        assert!(rows[1].len() == len && len.is_multiple_of(row_bytes) && len <= ROWS * row_bytes);
        Self { bits, width, rows, next: [&[]; 2] }
    }

    /// Prefetches the keys and values of the `next` block while this one is multiplied.
    #[inline]
    #[must_use]
    pub fn before(self, next: [&'a [u8]; 2]) -> Self {
        let next = match std::ptr::eq(next[0], next[1]) {
            true => next[0].split_at(next[0].len() / 2).into(),
            false => next,
        };
        Self { next, ..self }
    }

    /// The scratch floats that so many `queries` need, for rows of `width`.
    pub fn scratch_floats(queries: usize, width: usize) -> usize {
        ROWS * (queries + copy_pitch(width))
    }
}

/// The floats from one widened row to the next. An odd number of cache lines spreads a strip of
/// columns over all sets of the nearest cache.
fn copy_pitch(width: usize) -> usize {
    (width.div_ceil(16) | 1) * 16
}

impl Backend {
    /// Adds `block` to the running softmax of each of `queries`, which are padded with zeros to a
    /// multiple of 16 floats.
    ///
    /// A row of `partials` belongs to a query. It starts with the first columns of the values, a
    /// multiple of 16, summed with the weights `exp(score − top)`. Of 16 more floats, the last two are
    /// the top score and the sum of the weights. It begins as zeros with a top of `f32::MIN`.
    pub fn attend_to_block(
        self,
        queries: &[f32],
        block: KvBlock,
        scratch: &mut [f32],
        mut partials: GridMut,
    ) {
        let KvBlock { bits, width, rows, next } = block;
        let (count, padded) = (partials.rows(), width.next_multiple_of(16));
        assert_eq!(queries.len(), count * padded);
        assert!(
            partials.cols().is_multiple_of(16) && (32..=padded + 16).contains(&partials.cols())
        );
        if rows[0].is_empty() {
            return;
        }
        // Each of the two products prefetches the rows of the one after it.
        let is_shared = std::ptr::eq(rows[0], rows[1]);
        let next = if is_shared { next } else { [rows[1], next[0]] };
        let (scores, copy) = scratch.split_at_mut(count * ROWS);
        let (queries, scores) = (queries.as_chunks().0, scores.as_chunks_mut().0);
        let is_direct = width == padded && (count <= DIRECT_QUERIES || bits == KvBits::F32);
        let (bits, width, keys) = match is_direct {
            true => (bits, width, rows[0]),
            false => (KvBits::F32, copy_pitch(width), self.widen_block(block, 0, copy)),
        };
        let len = keys.len() / bits.row_bytes(width);
        with_rows!(self, bits, width, keys, |isa, keys| {
            score(isa, queries, keys, next[0], scores);
        });
        dispatch!(self, |isa| {
            for (query, scores) in scores.iter_mut().enumerate() {
                weigh(isa, scores, len, partials.row(query));
            }
        });
        let values = match is_direct {
            true => rows[1],
            false if is_shared => keys,
            false => self.widen_block(block, 1, copy),
        };
        let columns = 0..partials.cols() - 16;
        with_rows!(self, bits, width, values, |isa, values| {
            add_values(isa, scores, values, next[1], partials.slice_cols(columns));
        });
    }

    /// Widens the keys or the values of `block` to `f32` rows, each padded with zeros to its pitch.
    fn widen_block<'a>(self, block: KvBlock, which: usize, copy: &'a mut [f32]) -> &'a [u8] {
        let KvBlock { bits, width, .. } = block;
        let rows = block.rows[which].chunks_exact(bits.row_bytes(width));
        let copy = &mut copy[..rows.len() * copy_pitch(width)];
        dispatch!(self, |isa| {
            for (row, wide) in rows.zip(copy.chunks_exact_mut(copy_pitch(width))) {
                wide.as_chunks_mut().0[(width - 1) / 16] = [0.0; 16];
                widen_row(isa, bits, row, &mut wide[..width]);
            }
        });
        bytemuck::cast_slice(copy)
    }
}

/// As [`dispatch`], with `$rows` bound to a view of `$bytes` whose type tells their width.
macro_rules! with_rows {
    ($backend:expr, $bits:expr, $width:expr, $bytes:expr, |$isa:ident, $rows:ident| $body:expr) => {
        match $bits {
            KvBits::F32 => with_rows!(@as Singles, $backend, $width, $bytes, $isa, $rows, $body),
            KvBits::F16 => with_rows!(@as Halves, $backend, $width, $bytes, $isa, $rows, $body),
            KvBits::I8 => with_rows!(@as Bytes, $backend, $width, $bytes, $isa, $rows, $body),
        }
    };
    (@as $kind:ty, $backend:expr, $width:expr, $bytes:expr, $isa:ident, $rows:ident, $body:expr) => {{
        let $rows = Rows::<$kind>::new($bytes, $width);
        dispatch!($backend, |$isa| $body)
    }};
}
use with_rows;

/// Turns the first `len` of a query's `scores` into weights, and brings its `partial` to their top.
#[inline(always)]
fn weigh<S: Simd>(s: S, scores: &mut Scores, len: usize, partial: &mut [f32]) {
    let (values, [top, sum]) = partial.split_last_chunk_mut().expect("a partial");
    if len < ROWS {
        scores[len..].fill(f32::NEG_INFINITY);
    }
    let mut is_higher = false;
    for &score in &*scores {
        is_higher |= score > *top;
    }
    // The top seldom rises once a few blocks have passed.
    if is_higher {
        let mut tops = [*top; 16];
        for scores in scores.as_chunks::<16>().0 {
            for lane in 0..16 {
                tops[lane] = if scores[lane] > tops[lane] { scores[lane] } else { tops[lane] };
            }
        }
        let new_top = tops.into_iter().fold(*top, |a, b| if b > a { b } else { a });
        let share = exp(*top - new_top);
        for vector in values.as_chunks_mut().0 {
            *vector = s.store(s.mul(s.load(vector), s.splat(share)));
        }
        (*top, *sum) = (new_top, *sum * share);
    }
    let (top, mut sums) = (*top, s.splat(0.0));
    for score in scores.iter_mut() {
        *score = exp(*score - top);
    }
    for weights in scores.as_chunks().0 {
        sums = s.mul_add(s.load(weights), s.splat(1.0), sums);
    }
    *sum += s.sum(sums);
}
