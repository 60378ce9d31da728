//! The definitions of the codebook scans, in code that compilers vectorize.

use std::array::from_fn;

use super::search::{Entry, Keys, LANES, RUN, Residuals, parent_mask};
use super::shortlist::{LIST_LEN, List, Nearest, Path, Scan};

#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Scan for Portable {
    #[inline(always)]
    fn nearest(self, lists: &[List; 256], paths: &[Path]) -> Nearest {
        let mut nearest = Nearest { distances: [u16::MAX; LIST_LEN], paths: [0; LIST_LEN] };
        for (number, path) in paths.iter().enumerate() {
            let list = &lists[usize::from(path.orthant)];
            let sizes = path.residual.map(|r| i16::from(r.saturating_abs()));
            let mut distances = list.halves.map(|half| half.wrapping_add(path.distance));
            for (pairs, [a, b]) in list.pairs.iter().zip(sizes.as_chunks().0) {
                for (distance, &[c, d]) in distances.iter_mut().zip(pairs) {
                    *distance = distance.wrapping_sub((a * i16::from(c) + b * i16::from(d)) as u16);
                }
            }
            for (place, distance) in distances.into_iter().enumerate() {
                if distance < nearest.distances[place] {
                    (nearest.distances[place], nearest.paths[place]) = (distance, number as u16);
                }
            }
        }
        nearest
    }
}

/// For each lane, the `KEEP` smallest keys over all pairs of a residual in `from` and an entry.
///
/// A key is eight times the squared distance, with the entry's index in its low byte and the
/// residual's index in the bits of [`parent_mask`]. Only the best of each [`RUN`] of entries
/// competes, which is exact for `KEEP = 1` and seldom costs a wider beam a candidate.
pub(super) fn scan<const KEEP: usize>(book: &[Entry], from: &[Residuals]) -> [Keys; KEEP] {
    let mut best = [[i32::MAX; LANES]; KEEP];
    let mask = !parent_mask(from.len());
    for (parent, pairs) in from.iter().enumerate() {
        let r: [[i16; LANES]; 8] = from_fn(|j| from_fn(|lane| pairs[j / 2][lane][j % 2]));
        let square = |lane: usize| r.iter().map(|r| i32::from(r[lane]).pow(2)).sum::<i32>();
        let base: Keys = from_fn(|lane| (square(lane) << 3) & !0xFF);
        for run in book.as_chunks::<RUN>().0 {
            let mut least = [i32::MAX; LANES];
            for entry in run {
                let mut key = [entry.bias; LANES];
                for (r, &factor) in r.iter().zip(entry.factors.as_flattened()) {
                    for (key, &r) in key.iter_mut().zip(r) {
                        *key = key.wrapping_add(i32::from(r).wrapping_mul(factor.into()));
                    }
                }
                least = from_fn(|lane| least[lane].min(key[lane]));
            }
            let mut key: Keys =
                from_fn(|lane| least[lane].wrapping_add(base[lane]) & mask | (parent as i32) << 8);
            for best in &mut best {
                (*best, key) = (from_fn(|l| best[l].min(key[l])), from_fn(|l| best[l].max(key[l])));
            }
        }
    }
    best
}
