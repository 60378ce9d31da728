//! Products with rows that lie anywhere in memory, for sparse attention and its indexer.
//!
//! The rows are read where they are, at the width of their cache, and are widened a vector at a time.
//! While one list of them is multiplied, the next is prefetched a few cache lines at a time, since the
//! hardware cannot guess where it lies. A result depends only on its own query and rows, never on the
//! others of a call.

mod rows;

use std::ops::Range;

pub use self::rows::Gathered;
use self::rows::{Prefetcher, for_width};
use crate::backends::isa::Simd;
use crate::backends::{Backend, dispatch};
use crate::formats::kv::KvBits;
use crate::memory::{Grid, GridMut};

/// How many rows, or queries, have their sums in registers together.
const HEIGHT: usize = 6;
/// The most rows whose weighted sum stays in registers.
const DEPTH: usize = 96;

impl Backend {
    /// Writes `scale · queries` to `panels` for [`score_rows`](Self::score_rows). A panel has 16
    /// queries side by side, channel after channel, and the last is filled up with zeros.
    pub fn pack_queries(self, queries: Grid, scale: f32, panels: &mut [f32]) {
        let width = queries.cols();
        assert_eq!(panels.len(), queries.rows().next_multiple_of(16) * width);
        dispatch!(self, |isa| {
            for (panel, out) in panels.as_chunks_mut().0.chunks_mut(width).enumerate() {
                pack_panel(isa, queries, panel * 16, scale, out);
            }
        });
    }

    /// Multiplies the first `width` channels of each row by every packed query. `scores` gets a row
    /// for each row, with a float for each lane of the panels.
    pub fn score_rows(self, panels: &[f32], width: usize, rows: Gathered, scores: &mut [f32]) {
        assert!(width <= rows.width);
        assert!(panels.len().is_multiple_of(16 * width));
        assert_eq!(scores.len(), rows.rows.len() * (panels.len() / width));
        let (panels, scores) = (panels.as_chunks().0, scores.as_chunks_mut().0);
        dispatch!(self, |isa| score_rows(isa, panels, width, rows, scores));
    }

    /// `out[query] += Σ weights[row][query] · row[columns]`.
    pub fn add_weighted_rows(
        self,
        weights: Grid,
        rows: Gathered,
        columns: Range<usize>,
        mut out: GridMut,
    ) {
        assert!(columns.end <= rows.width);
        assert_eq!((weights.rows(), columns.len()), (rows.rows.len(), out.cols()));
        assert!(out.rows() <= weights.cols());
        dispatch!(self, |isa| add_weighted_rows(isa, weights, rows, columns.start, &mut out));
    }

    /// `out[row] = Σ weights[lane] · relu(scores[row][lane])`, for what
    /// [`score_rows`](Self::score_rows) gave.
    pub fn sum_positive_scores(self, scores: &[f32], weights: &[f32], out: &mut [f32]) {
        assert!(weights.len().is_multiple_of(16) && scores.len() == out.len() * weights.len());
        let (scores, weights) = (scores.as_chunks::<16>().0, weights.as_chunks::<16>().0);
        dispatch!(self, |isa| {
            for (out, scores) in out.iter_mut().zip(scores.chunks_exact(weights.len())) {
                let mut sum = isa.splat(0.0);
                for (&(mut scores), weights) in scores.iter().zip(weights) {
                    for score in &mut scores {
                        *score = relu(*score);
                    }
                    sum = isa.mul_add(isa.load(&scores), isa.load(weights), sum);
                }
                *out = isa.sum(sum);
            }
        });
    }

    /// `out[row] = Σ weights[query] · relu(query · row)`, for queries too few to fill a panel. They
    /// come in fours, and their width is a multiple of 16.
    pub fn sum_positive_dots(
        self,
        queries: Grid,
        weights: &[f32],
        rows: Gathered,
        out: &mut [f32],
    ) {
        assert!(queries.cols() <= rows.width);
        assert!(queries.rows().is_multiple_of(4) && queries.cols().is_multiple_of(16));
        assert_eq!((weights.len(), out.len()), (queries.rows(), rows.rows.len()));
        out.fill(0.0);
        dispatch!(self, |isa| sum_positive_dots(isa, queries, weights, rows, out));
    }
}

#[inline(always)]
fn relu(x: f32) -> f32 {
    if x < 0.0 { 0.0 } else { x }
}

#[inline(always)]
fn sum_positive_dots<S: Simd>(
    s: S,
    queries: Grid,
    weights: &[f32],
    rows: Gathered,
    out: &mut [f32],
) {
    for (four, weights) in weights.as_chunks::<4>().0.iter().enumerate() {
        let queries = queries.slice_rows(4 * four..4 * four + 4);
        let next = if four == 0 { rows.next } else { &[] };
        let rows = Gathered { next, ..rows };
        for_width!(rows, {
            match S::WIDE {
                true => add_positive_dots::<S, 4>(s, queries, *weights, rows, out),
                false => add_positive_dots::<S, 1>(s, queries, *weights, rows, out),
            }
        });
    }
}

/// `out[row] += Σ weights[i] · relu(queries[i] · row)` for four queries, `M` rows at a time.
#[inline(always)]
fn add_positive_dots<S: Simd, const M: usize>(
    s: S,
    queries: Grid,
    weights: [f32; 4],
    rows: Gathered,
    out: &mut [f32],
) {
    let (steps, mut vectors) = (queries.cols() / 16, [&[][..]; 4]);
    for i in 0..4 {
        vectors[i] = &queries.row(i).as_chunks().0[..steps];
    }
    let mut ahead = Prefetcher::new(rows.next, out.len().div_ceil(M));
    for (out, some) in out.chunks_mut(M).zip(rows.rows.chunks(M)) {
        ahead.round();
        let mut sums = [[s.splat(0.0); 4]; M];
        for step in 0..steps {
            for m in 0..M {
                // A short last block repeats its last row, and those sums are not used.
                let row = some[m.min(some.len() - 1)];
                // SAFETY: `Backend::sum_positive_dots` checked that the rows are as wide as the queries.
                let key = unsafe { rows.vector(s, row, 16 * step) };
                for i in 0..4 {
                    sums[m][i] = s.mul_add(s.load(&vectors[i][step]), key, sums[m][i]);
                }
            }
        }
        for m in 0..M {
            let (dots, mut terms) = (s.sum_each(sums[m]), [0.0; 4]);
            for i in 0..4 {
                terms[i] = weights[i] * relu(dots[i]);
            }
            if let Some(out) = out.get_mut(m) {
                *out += (terms[0] + terms[2]) + (terms[1] + terms[3]);
            }
        }
    }
}

/// Transposes the 16 queries from `first` on.
#[inline(always)]
fn pack_panel<S: Simd>(s: S, queries: Grid, first: usize, scale: f32, out: &mut [[f32; 16]]) {
    let count = (queries.rows() - first).min(16);
    let (squares, rest) = out.as_chunks_mut::<16>();
    for (square, out) in squares.iter_mut().enumerate() {
        let mut vectors = [s.splat(0.0); 16];
        for lane in 0..count {
            let channels = &queries.row(first + lane).as_chunks().0[square];
            vectors[lane] = s.mul(s.load(channels), s.splat(scale));
        }
        // Each round moves one bit of an element's column into its row.
        for _ in 0..4 {
            let before = vectors;
            for i in 0..8 {
                [vectors[i], vectors[i + 8]] = s.unzip(before[2 * i], before[2 * i + 1]);
            }
        }
        for i in 0..16 {
            out[i] = s.store(vectors[i]);
        }
    }
    for (out, channel) in rest.iter_mut().zip(squares.len() * 16..) {
        *out = [0.0; 16];
        for lane in 0..count {
            out[lane] = queries.row(first + lane)[channel] * scale;
        }
    }
}

#[inline(always)]
fn score_rows<S: Simd>(
    s: S,
    panels: &[[f32; 16]],
    width: usize,
    rows: Gathered,
    scores: &mut [[f32; 16]],
) {
    let count = panels.len() / width;
    let passes = if S::WIDE { count.div_ceil(4) } else { count };
    let rounds = rows.rows.len().div_ceil(HEIGHT) * passes * (width / 16);
    let ahead = &mut Prefetcher::new(rows.next, rounds);
    for (some, scores) in rows.rows.chunks(HEIGHT).zip(scores.chunks_mut(HEIGHT * count)) {
        // A short last block repeats its first row, and those scores are not stored.
        let mut block = [some[0]; HEIGHT];
        for (slot, row) in block.iter_mut().zip(some) {
            *slot = row;
        }
        let block = Gathered { rows: &block, ..rows };
        let mut panel = 0;
        while panel < count {
            let (panels, out) = (&panels[panel * width..], &mut scores[panel..]);
            panel += match count - panel {
                4.. if S::WIDE => score_block::<S, 4>(s, panels, width, block, ahead, out, count),
                2.. if S::WIDE => score_block::<S, 2>(s, panels, width, block, ahead, out, count),
                _ => score_block::<S, 1>(s, panels, width, block, ahead, out, count),
            };
        }
    }
}

/// Sixteen channels of each row of a block, as floats.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Widened([[f32; 16]; HEIGHT]);

/// Multiplies [`HEIGHT`] rows by `N` panels, and returns `N`. The rows of `out` are `pitch` vectors
/// apart.
#[inline(always)]
fn score_block<S: Simd, const N: usize>(
    s: S,
    panels: &[[f32; 16]],
    width: usize,
    block: Gathered,
    ahead: &mut Prefetcher,
    out: &mut [[f32; 16]],
    pitch: usize,
) -> usize {
    let (panels, rows, steps) = (&panels[..N * width], &block.rows[..HEIGHT], width / 16);
    let mut sums = [[s.splat(0.0); N]; HEIGHT];
    // Narrow rows are widened one step before they are multiplied, so that no product waits for that.
    let mut widened = [Widened([[0.0; 16]; HEIGHT]); 2];
    for next in 0..steps + 1 {
        if block.bits != KvBits::F32 && next < steps {
            for_width!(block, {
                for m in 0..HEIGHT {
                    // SAFETY: `Backend::score_rows` checked that the rows have `width` channels.
                    widened[next % 2].0[m] =
                        s.store(unsafe { block.vector(s, rows[m], 16 * next) });
                }
            });
        }
        let Some(step) = next.checked_sub(1) else { continue };
        ahead.round();
        let mut keys = [std::ptr::null::<f32>(); HEIGHT];
        for m in 0..HEIGHT {
            keys[m] = match block.bits {
                KvBits::F32 => rows[m].as_ptr().wrapping_add(64 * step).cast(),
                _ => widened[step % 2].0[m].as_ptr(),
            };
        }
        for channel in 0..16 {
            let mut queries = [s.splat(0.0); N];
            for n in 0..N {
                // SAFETY: `panels` has `N · width` vectors.
                queries[n] =
                    s.load(unsafe { panels.get_unchecked(n * width + 16 * step + channel) });
            }
            for m in 0..HEIGHT {
                // SAFETY: 16 floats start there, since the step lies within the row's `width`.
                let key = s.splat(unsafe { keys[m].add(channel).read_unaligned() });
                for n in 0..N {
                    sums[m][n] = s.mul_add(key, queries[n], sums[m][n]);
                }
            }
        }
    }
    for channel in 16 * steps..width {
        let keys: [f32; HEIGHT] = std::array::from_fn(|m| block.channel(rows[m], channel));
        for m in 0..HEIGHT {
            for n in 0..N {
                let queries = s.load(&panels[n * width + channel]);
                sums[m][n] = s.mul_add(s.splat(keys[m]), queries, sums[m][n]);
            }
        }
    }
    for m in 0..HEIGHT {
        if let Some(out) = out.get_mut(m * pitch..m * pitch + N) {
            for n in 0..N {
                out[n] = s.store(sums[m][n]);
            }
        }
    }
    N
}

#[inline(always)]
fn add_weighted_rows<S: Simd>(
    s: S,
    weights: Grid,
    rows: Gathered,
    offset: usize,
    out: &mut GridMut,
) {
    let strips = out.cols() / if S::WIDE { 64 } else { 16 };
    let rounds = strips * out.rows().div_ceil(HEIGHT) * rows.rows.len().div_ceil(DEPTH);
    let ahead = &mut Prefetcher::new(rows.next, rounds);
    for (some, first) in rows.rows.chunks(DEPTH).zip((0..).step_by(DEPTH)) {
        let weights = weights.slice_rows(first..first + some.len());
        let terms = WeightedRows { weights, list: Gathered { rows: some, ..rows }, offset };
        let mut column = 0;
        if rows.has_vectors_from(offset) {
            if S::WIDE {
                column = add_strips::<S, 4>(s, terms, column, ahead, out);
            }
            column = add_strips::<S, 1>(s, terms, column, ahead, out);
        }
        if column < out.cols() {
            add_last_columns(terms, column, out);
        }
    }
}

/// At most [`DEPTH`] rows, and their weights.
#[derive(Clone, Copy)]
struct WeightedRows<'a> {
    weights: Grid<'a>,
    list: Gathered<'a>,
    /// The column of the rows that goes to the first column of the output.
    offset: usize,
}

/// Adds strips of `N` vectors from `column` on, and returns the first column that is left.
#[inline(always)]
fn add_strips<S: Simd, const N: usize>(
    s: S,
    terms: WeightedRows,
    mut column: usize,
    ahead: &mut Prefetcher,
    out: &mut GridMut,
) -> usize {
    // Rows are often a power of two apart, so that a strip of them would share a few sets of the
    // nearest cache. A widened copy stays there while all queries pass over it.
    let mut strip = [[s.splat(0.0); N]; DEPTH];
    let (list, strip) = (terms.list, &mut strip[..terms.list.rows.len()]);
    while column + N * 16 <= out.cols() {
        for_width!(list, {
            for (copy, row) in strip.iter_mut().zip(list.rows) {
                for n in 0..N {
                    // SAFETY: these columns are in `out`, and `Backend::add_weighted_rows` checked
                    // that the rows reach to the last of those.
                    copy[n] = unsafe { list.vector(s, row, terms.offset + column + n * 16) };
                }
            }
        });
        let (mut query, mut out) = (0, out.reborrow().slice_cols(column..column + N * 16));
        while query < out.rows() {
            ahead.round();
            query += match out.rows() - query {
                // Two blocks of four hide the multiplier's latency, and a block of two does not.
                4 | 5 | 8 => add_block::<S, 4, N>(s, terms.weights, strip, &mut out, query),
                HEIGHT.. => add_block::<S, HEIGHT, N>(s, terms.weights, strip, &mut out, query),
                _ => add_block::<S, 1, N>(s, terms.weights, strip, &mut out, query),
            };
        }
        column += N * 16;
    }
    column
}

/// Updates `M` rows of `out` from `query` on, and returns `M`.
#[inline(always)]
fn add_block<S: Simd, const M: usize, const N: usize>(
    s: S,
    weights: Grid,
    strip: &[[S::V; N]],
    out: &mut GridMut,
    query: usize,
) -> usize {
    let stride = weights.stride;
    let weights = &weights.data[query..][..(strip.len() - 1) * stride + M];
    // The sums start at zero, so that the products need not wait for `out` to be loaded.
    let mut sums = [[s.splat(0.0); N]; M];
    for (i, values) in strip.iter().enumerate() {
        for m in 0..M {
            // SAFETY: `weights` reaches to query `M - 1` of the last row.
            let weight = s.splat(unsafe { *weights.get_unchecked(i * stride + m) });
            for n in 0..N {
                sums[m][n] = s.mul_add(weight, values[n], sums[m][n]);
            }
        }
    }
    for m in 0..M {
        let totals = out.row(query + m)[..N * 16].as_chunks_mut().0;
        for n in 0..N {
            totals[n] = s.store(s.mul_add(s.load(&totals[n]), s.splat(1.0), sums[m][n]));
        }
    }
    M
}

/// Adds the columns from `column` on, which cannot be loaded as vectors.
#[inline(always)]
fn add_last_columns(terms: WeightedRows, column: usize, out: &mut GridMut) {
    for (i, row) in terms.list.rows.iter().enumerate() {
        for column in column..out.cols() {
            let value = terms.list.channel(row, terms.offset + column);
            for (query, weight) in terms.weights.row(i)[..out.rows()].iter().enumerate() {
                out.row(query)[column] += weight * value;
            }
        }
    }
}
