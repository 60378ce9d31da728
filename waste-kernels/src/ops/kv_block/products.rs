//! The two products of attention with stored rows, blocked to fit the registers.

use std::ops::Range;

use super::rows::{Rows, Width};
use super::{ROWS, Scores};
use crate::backends::isa::Simd;
use crate::memory::{GridMut, prefetch};

/// How many bytes of keys stay in the nearest cache while all queries pass over them.
const KEY_BYTES: usize = 20 << 10;
/// The size of the smallest page of memory.
const PAGE: usize = 4096;

/// A cursor that spreads the prefetches of some bytes evenly over a product. Bursts of them would
/// hold up the product's own loads.
struct Prefetcher<'a> {
    bytes: &'a [u8],
    done: usize,
    /// How far it moves for each vector that the product loads.
    pace: usize,
}

impl<'a> Prefetcher<'a> {
    /// The product passes over so many `vectors` of each of `rows`, so many times.
    #[inline(always)]
    fn new<W: Width>(next: &'a [u8], rows: Rows<'a, W>, vectors: usize, passes: usize) -> Self {
        // The pages that follow are likely to come next, and their addresses take long to translate.
        for offset in (0..next.len()).step_by(PAGE) {
            prefetch(next, next.len() + offset);
        }
        let pace = next.len().div_ceil(rows.len() * vectors * passes);
        // The address of an empty slice may be invalid, which makes a prefetch slow.
        Self { bytes: if next.is_empty() { rows.bytes() } else { next }, done: 0, pace }
    }

    /// Keeps up with a load of `N` vectors.
    #[inline(always)]
    fn step<W: Width, const N: usize>(&mut self) {
        for line in 0..W::BITS.row_bytes(16 * N).div_ceil(64) {
            prefetch(self.bytes, self.done + 64 * line);
        }
        self.done += N * self.pace;
    }
}

/// How many passes over the rows so many `queries` take, in runs of `most` and then of its halves.
#[inline(always)]
fn passes(queries: usize, most: usize) -> usize {
    queries / most + (queries % most).count_ones() as usize
}

/// Writes each query's product with each key. The scores past the last key may hold anything.
#[inline(always)]
pub(super) fn score<S: Simd, W: Width>(
    s: S,
    queries: &[[f32; 16]],
    keys: Rows<W>,
    next: &[u8],
    scores: &mut [Scores],
) {
    let vectors = queries.len() / scores.len();
    let passes = passes(scores.len(), if S::WIDE { 4 } else { 2 });
    let ahead = &mut Prefetcher::new(next, keys, vectors, passes);
    let at_once = (KEY_BYTES / keys.row_bytes() / 4).max(1) * 4;
    for start in (0..keys.len()).step_by(at_once) {
        let mut query = 0;
        while query < scores.len() {
            let part = start..keys.len().min(start + at_once);
            let (q, out) = (&queries[query * vectors..], &mut scores[query..]);
            query += match out.len() {
                4.. if S::WIDE => score_run::<S, W, 4, 4>(s, q, vectors, keys, part, ahead, out),
                2.. if S::WIDE => score_run::<S, W, 2, 4>(s, q, vectors, keys, part, ahead, out),
                2.. => score_run::<S, W, 2, 2>(s, q, vectors, keys, part, ahead, out),
                _ => score_run::<S, W, 1, 4>(s, q, vectors, keys, part, ahead, out),
            };
        }
    }
}

/// Multiplies `M` queries, of so many `vectors` each, by a `part` of the keys, `N` at a time. Returns `M`.
#[inline(always)]
fn score_run<S: Simd, W: Width, const M: usize, const N: usize>(
    s: S,
    queries: &[[f32; 16]],
    vectors: usize,
    keys: Rows<W>,
    part: Range<usize>,
    ahead: &mut Prefetcher,
    scores: &mut [Scores],
) -> usize {
    assert!(vectors <= keys.vectors() && part.end <= keys.len());
    let (queries, scores) = (&queries[..M * vectors], &mut scores[..M]);
    // The last run overlaps the one before it. Keys too few for a run fill one each.
    let (apart, advance) = if keys.len() < N { (0, 1) } else { (1, N) };
    let mut done = part.start;
    while done < part.end {
        let first = done.min(keys.len() - advance);
        done += advance;
        let mut sums = [[s.splat(0.0); N]; M];
        for vector in 0..vectors {
            ahead.step::<W, N>();
            let mut key = [s.splat(0.0); N];
            for n in 0..N {
                // SAFETY: the row is at most the last, and the keys have this many vectors.
                key[n] = unsafe { keys.load(s, first + n * apart, vector) };
            }
            for m in 0..M {
                // SAFETY: `queries` has `M · vectors`.
                let query = s.load(unsafe { queries.get_unchecked(m * vectors + vector) });
                for n in 0..N {
                    sums[m][n] = s.mul_add(query, key[n], sums[m][n]);
                }
            }
        }
        for (four, &sums) in sums.as_flattened().as_chunks().0.iter().enumerate() {
            let sums = s.sum_each(sums);
            for m in 0..4 / N {
                scores[four * (4 / N) + m][first..][..N].copy_from_slice(&sums[m * N..][..N]);
            }
        }
    }
    M
}

/// `out[query] += Σ weights[query][row] · values[row]`, in the order of the rows.
#[inline(always)]
pub(super) fn add_values<S: Simd, W: Width>(
    s: S,
    weights: &[Scores],
    values: Rows<W>,
    next: &[u8],
    mut out: GridMut,
) {
    let (vectors, count) = (out.cols() / 16, weights.len());
    let passes = if S::WIDE || count < 6 { passes(count, 4) } else { count.div_ceil(6) };
    let ahead = &mut Prefetcher::new(next, values, vectors, passes);
    let (out, mut at) = (&mut out, Corner { query: 0, vector: 0 });
    // A strip of four vectors stays in the nearest cache while all queries pass over it.
    while at.vector < vectors {
        let strip = if at.vector + 4 <= vectors { 4 } else { 1 };
        at.query = 0;
        while at.query < count {
            at.query += match (strip, count - at.query) {
                (4, 4..) if S::WIDE => {
                    add_strip::<S, W, 4, 4>(s, weights, values, at, 1, ahead, out)
                }
                (4, 2..) if S::WIDE => {
                    add_strip::<S, W, 2, 4>(s, weights, values, at, 1, ahead, out)
                }
                // Six rows hide the multiplier's latency better than four.
                (4, 6 | 10 | 12..) if !S::WIDE => {
                    add_strip::<S, W, 6, 1>(s, weights, values, at, 4, ahead, out)
                }
                (_, 4..) => add_strip::<S, W, 4, 1>(s, weights, values, at, strip, ahead, out),
                (4, 2..) => add_strip::<S, W, 2, 2>(s, weights, values, at, 2, ahead, out),
                (4, _) => add_strip::<S, W, 1, 4>(s, weights, values, at, 1, ahead, out),
                _ => add_strip::<S, W, 1, 1>(s, weights, values, at, 1, ahead, out),
            };
        }
        at.vector += strip;
    }
}

/// Where a part of the output starts.
#[derive(Clone, Copy)]
struct Corner {
    query: usize,
    vector: usize,
}

/// Updates `M` rows of `out`, in so many `runs` of `N` vectors, and returns `M`.
#[inline(always)]
fn add_strip<S: Simd, W: Width, const M: usize, const N: usize>(
    s: S,
    weights: &[Scores],
    values: Rows<W>,
    at: Corner,
    runs: usize,
    ahead: &mut Prefetcher,
    out: &mut GridMut,
) -> usize {
    let weights = &weights[at.query..][..M];
    for run in at.vector / N..at.vector / N + runs {
        assert!((run + 1) * N <= values.vectors() && values.len() <= ROWS);
        let mut sums = [[s.splat(0.0); N]; M];
        for m in 0..M {
            let from = &out.row(at.query + m).as_chunks().0[run * N..][..N];
            for n in 0..N {
                sums[m][n] = s.load(&from[n]);
            }
        }
        for row in 0..values.len() {
            ahead.step::<W, N>();
            let mut value = [s.splat(0.0); N];
            for n in 0..N {
                // SAFETY: the loop keeps the row in range, and the assertion above its vectors.
                value[n] = unsafe { values.load(s, row, run * N + n) };
            }
            for m in 0..M {
                let weight = s.splat(weights[m][row]);
                for n in 0..N {
                    sums[m][n] = s.mul_add(weight, value[n], sums[m][n]);
                }
            }
        }
        for m in 0..M {
            let to = &mut out.row(at.query + m).as_chunks_mut().0[run * N..][..N];
            for n in 0..N {
                to[n] = s.store(sums[m][n]);
            }
        }
    }
    M
}
