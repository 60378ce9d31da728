//! The two products of attention with stored rows, blocked to fit the registers.

use super::rows::{Rows, Width};
use super::{ROWS, Scores};
use crate::backends::isa::Simd;
use crate::memory::{GridMut, prefetch};

/// How many rows of values are added between two rounds of prefetches.
const STEP: usize = 4;

/// A cursor that spreads the prefetches of some bytes evenly over a product.
struct Prefetcher<'a> {
    bytes: &'a [u8],
    done: usize,
    bytes_per_round: usize,
}

impl<'a> Prefetcher<'a> {
    #[inline(always)]
    fn new(bytes: &'a [u8], rounds: usize) -> Self {
        Self { bytes, done: 0, bytes_per_round: bytes.len().div_ceil(rounds) }
    }

    #[inline(always)]
    fn round(&mut self) {
        let due = self.bytes.len().min(self.done + self.bytes_per_round);
        while self.done < due {
            prefetch(self.bytes, self.done);
            prefetch(self.bytes, self.done + 64);
            self.done += 128;
        }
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
    let (vectors, mut query) = (queries.len() / scores.len(), 0);
    let (most, height) = if S::WIDE || scores.len() == 1 { (4, 4) } else { (2, 2) };
    let mut ahead = Prefetcher::new(next, passes(scores.len(), most) * keys.len().div_ceil(height));
    while query < scores.len() {
        let (queries, scores) = (&queries[query * vectors..], &mut scores[query..]);
        query += match scores.len() {
            4.. if S::WIDE => {
                score_run::<S, W, 4, 4>(s, queries, vectors, keys, &mut ahead, scores)
            }
            2.. if S::WIDE => {
                score_run::<S, W, 2, 4>(s, queries, vectors, keys, &mut ahead, scores)
            }
            2.. => score_run::<S, W, 2, 2>(s, queries, vectors, keys, &mut ahead, scores),
            _ => score_run::<S, W, 1, 4>(s, queries, vectors, keys, &mut ahead, scores),
        };
    }
}

/// Multiplies `M` queries, of so many `vectors` each, by `N` keys at a time, and returns `M`.
#[inline(always)]
fn score_run<S: Simd, W: Width, const M: usize, const N: usize>(
    s: S,
    queries: &[[f32; 16]],
    vectors: usize,
    keys: Rows<W>,
    ahead: &mut Prefetcher,
    scores: &mut [Scores],
) -> usize {
    assert!(vectors <= keys.vectors() && keys.len() <= ROWS);
    let (queries, scores) = (&queries[..M * vectors], &mut scores[..M]);
    // The last run overlaps the one before it. Keys too few for a run fill one each.
    let (apart, advance) = if keys.len() < N { (0, 1) } else { (1, N) };
    let mut done = 0;
    while done < keys.len() {
        ahead.round();
        let first = done.min(keys.len() - advance);
        done += advance;
        let mut sums = [[s.splat(0.0); N]; M];
        for vector in 0..vectors {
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
    // A strip of four vectors stays in the nearest cache while all queries pass over it.
    let per_strip = if S::WIDE { passes(count, 4) } else { count };
    let calls = vectors / 4 * per_strip + vectors % 4 * (count / 4 + count % 4);
    let mut ahead = Prefetcher::new(next, calls * values.len().div_ceil(STEP));
    let (ahead, out, mut at) = (&mut ahead, &mut out, Corner { query: 0, vector: 0 });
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
        let mut row = 0;
        while row + STEP <= values.len() {
            ahead.round();
            for row in row..row + STEP {
                // SAFETY: the loop and the assertion keep the row and its vectors in range.
                unsafe { add_row(s, weights, values, row, run * N, &mut sums) };
            }
            row += STEP;
        }
        for row in row..values.len() {
            // SAFETY: as above.
            unsafe { add_row(s, weights, values, row, run * N, &mut sums) };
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

/// Adds `N` vectors of one row, from `vector` on, to the `sums` of the first `M` queries.
///
/// # Safety
///
/// `values` must have that row and those vectors.
#[inline(always)]
unsafe fn add_row<S: Simd, W: Width, const M: usize, const N: usize>(
    s: S,
    weights: &[Scores],
    values: Rows<W>,
    row: usize,
    vector: usize,
    sums: &mut [[S::V; N]; M],
) {
    let mut value = [s.splat(0.0); N];
    for n in 0..N {
        // SAFETY: the caller promises it.
        value[n] = unsafe { values.load(s, row, vector + n) };
    }
    for m in 0..M {
        let weight = s.splat(weights[m][row]);
        for n in 0..N {
            sums[m][n] = s.mul_add(weight, value[n], sums[m][n]);
        }
    }
}
