//! Tiles against the definition of attention, on every back end.

use std::ops::Range;

use super::*;
use crate::formats::kv::KvBits;
use crate::memory::Floats;

/// A sequence in which every position has a query, a key and a value.
#[derive(Clone)]
struct Case {
    width: usize,
    window: usize,
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl Case {
    fn new(width: usize, len: usize, window: usize) -> Self {
        let mut seed = width as u64;
        let mut next = || {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (seed >> 40) as f32 / (1 << 23) as f32 - 1.0
        };
        let [queries, keys, values] = [(); 3].map(|()| (0..len * width).map(|_| next()).collect());
        Self { width, window, queries, keys, values }
    }

    fn len(&self) -> usize {
        self.keys.len() / self.width
    }

    fn seen(&self, position: usize) -> Range<usize> {
        (position + 1).saturating_sub(self.window)..position + 1
    }

    fn floats(&self, positions: Range<usize>) -> Range<usize> {
        positions.start * self.width..positions.end * self.width
    }

    /// The results of all positions, in tiles of `height`.
    fn run(&self, backend: Backend, height: usize) -> Vec<f32> {
        let (shape, mut out) = (TileShape::new(self.width, self.width), self.queries.clone());
        let mut scratch = Floats::zeros(shape.floats(height));
        for (out, first) in out.chunks_mut(height * self.width).zip((0..).step_by(height)) {
            let count = out.len() / self.width;
            scratch.fill(f32::NAN);
            let mut tile = QueryTile::new(backend, shape, count, &mut scratch);
            for (number, query) in out.chunks(self.width).enumerate() {
                tile.set(number, query, 1.0, self.seen(first + number));
            }
            let mut at = self.seen(first).start;
            while at < first + count {
                let end = (at + 1).next_multiple_of(KEYS).min(first + count);
                let rows =
                    [&self.keys, &self.values].map(|rows| cast_slice(&rows[self.floats(at..end)]));
                tile.attend(at, KvBlock::new(KvBits::F32, self.width, rows));
                at = end;
            }
            for (number, out) in out.chunks_mut(self.width).enumerate() {
                tile.result(number, None, out);
            }
        }
        out
    }

    /// Checks each result to within a share of the weighted mean of the values' largest magnitudes.
    fn check(&self, share: f64) {
        let results: Vec<_> = Backend::available().into_iter().map(|b| self.run(b, 70)).collect();
        let row = |rows: &[f32], at: usize| -> Vec<f64> {
            rows[self.floats(at..at + 1)].iter().map(|&x| x.into()).collect()
        };
        for position in 0..self.len() {
            let query = row(&self.queries, position);
            let score = |at| row(&self.keys, at).iter().zip(&query).map(|(k, q)| k * q).sum();
            let scores: Vec<f64> = self.seen(position).map(score).collect();
            let top = scores.iter().copied().fold(f64::MIN, f64::max);
            let total: f64 = scores.iter().map(|score| (score - top).exp()).sum();
            let (mut expected, mut size) = (vec![0.0; self.width], 0.0);
            for (at, score) in self.seen(position).zip(scores) {
                let (weight, value) = ((score - top).exp() / total, row(&self.values, at));
                expected.iter_mut().zip(&value).for_each(|(sum, x)| *sum += weight * x);
                size += weight * value.iter().fold(0.0, |peak, x| x.abs().max(peak));
            }
            for (backend, results) in Backend::available().into_iter().zip(&results) {
                for (got, want) in row(results, position).into_iter().zip(&expected) {
                    let name = backend.name();
                    assert!(
                        (got - want).abs() <= share * size,
                        "{name} at {position}: {got}, {want}"
                    );
                }
            }
        }
    }
}

#[test]
fn every_back_end_gives_the_portable_result_in_tiles_of_any_height() {
    for (width, window) in [(1, usize::MAX), (22, 5), (64, usize::MAX), (70, 100)] {
        let case = Case::new(width, 200, window);
        case.check(1e-3);
        let portable = case.run(Backend::portable(), 200);
        for backend in Backend::available() {
            let whole = case.run(backend, 200);
            // A last bit can tip the rounding of a weight.
            assert!(whole.iter().zip(&portable).all(|(a, b)| (a - b).abs() < 5e-4));
            for height in [7, 33] {
                assert!(case.run(backend, height) == whole, "{} by {height}", backend.name());
            }
        }
    }
}

#[test]
fn a_dominant_key_with_a_tiny_value_does_not_blur_the_others() {
    let mut case = Case::new(64, 150, usize::MAX);
    case.queries.iter_mut().step_by(64).for_each(|query| *query = 8.0);
    case.keys.iter_mut().for_each(|key| *key *= 0.2);
    case.keys[0] = 2.0;
    case.values[..64].iter_mut().for_each(|value| *value *= 1e-6);
    case.check(1e-3);
}

#[test]
fn an_outlier_channel_costs_only_what_it_adds_to_the_length() {
    let mut case = Case::new(64, 150, usize::MAX);
    case.keys.iter_mut().step_by(64).for_each(|key| *key += 30.0);
    // The queries are about 5 long and the keys about 30, which gives the error of a score.
    case.check(1e-3 + 1e-5 * 5.0 * 30.0);
}

#[test]
fn the_largest_sums_do_not_overflow() {
    for sign in [1.0, -1.0] {
        let mut case = Case::new(32, 130, usize::MAX);
        case.queries.fill(0.0);
        case.queries.iter_mut().step_by(32).for_each(|query| *query = 1e6);
        case.keys = case.queries.iter().map(|query| sign * query).collect();
        case.values.fill(sign * 1.0f32.next_down());
        case.check(1e-5);
    }
}

#[test]
fn rows_of_zeros_and_values_of_any_size_are_weighed_rightly() {
    let mut case = Case::new(16, 100, 3);
    for (value, size) in case.values.chunks_mut(16).zip([0.0, 1e-5, 1e9, 1.0, 1e-3].iter().cycle())
    {
        value.iter_mut().for_each(|x| *x *= size);
    }
    case.keys[160..176].fill(0.0);
    case.queries[320..336].fill(1e-30);
    case.check(1e-3);
}

#[test]
fn what_is_not_finite_shows_exactly_where_it_is_seen() {
    let (clean, at) = (Case::new(20, 140, 50), 45);
    for backend in Backend::available() {
        let expected = clean.run(backend, 140);
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            for part in 0..3 {
                let mut case = clean.clone();
                [&mut case.queries, &mut case.keys, &mut case.values][part][at * 20 + 3] = bad;
                let spoiled = if part == 0 { at..at + 1 } else { at..at + 50 };
                for (i, (got, want)) in case.run(backend, 140).iter().zip(&expected).enumerate() {
                    assert!(if spoiled.contains(&(i / 20)) { got.is_nan() } else { got == want });
                }
            }
        }
    }
}
