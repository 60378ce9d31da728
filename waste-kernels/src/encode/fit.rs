//! Fitting codebooks to sample vectors.

use std::array::from_fn;

use super::search::{MAX_STEPS, RUN};
use super::{Code, Isa, Rvq, Vector, round};

/// Codebooks being fitted. A round is [`snap`](Self::snap), [`Rvq::search`] over samples, then
/// [`refit`](Self::refit) to the codes found.
#[derive(Clone, Debug)]
pub struct Fit {
    entries: usize,
    books: Vec<Vec<Vector>>,
}

impl Fit {
    /// Starts a fit that has no stage yet.
    ///
    /// # Panics
    /// Unless `entries` is a multiple of 4, from 4 to 256.
    pub fn new(entries: usize) -> Self {
        assert!((RUN..=256).contains(&entries) && entries.is_multiple_of(RUN));
        Self { entries, books: Vec::new() }
    }

    /// Adds a stage. Its first entries are drawn from the residuals of `samples`, after the earlier
    /// stages' `codes` have been subtracted.
    ///
    /// # Panics
    /// If there are no samples, or already 8 stages.
    pub fn add_stage(&mut self, samples: &[Vector], codes: &[Code]) {
        assert!(self.books.len() < size_of::<Code>());
        let residuals = self.residuals(samples, codes);
        // Each stage starts elsewhere, since an earlier stage's own picks may have no residual.
        let pick = |k| (k * residuals.len() / self.entries + self.books.len()) % residuals.len();
        self.books.push((0..self.entries).map(|k| residuals[pick(k)]).collect());
    }

    /// Moves the entries of all stages towards the least squared error for these codes.
    ///
    /// `stride` says how far they move. With 1 they go to that minimum. Less than 1 averages over
    /// noisy batches. Up to 2 overshoots, which speeds up the slow convergence of alternating
    /// searches and refits.
    pub fn refit(&mut self, samples: &[Vector], codes: &[Code], stride: f32) {
        let mut residuals = self.residuals(samples, codes);
        for (stage, book) in self.books.iter_mut().enumerate() {
            let (mut moves, mut counts) = ([[0f32; 8]; 256], [0u32; 256]);
            for (residual, code) in residuals.iter().zip(codes) {
                let k = usize::from(code[stage]);
                moves[k] = from_fn(|j| moves[k][j] + residual[j]);
                counts[k] += 1;
            }
            for ((entry, shift), count) in book.iter_mut().zip(&mut moves).zip(counts) {
                *shift = shift.map(|sum| sum / count.max(1) as f32);
                *entry = from_fn(|j| entry[j] + stride * shift[j]);
            }
            for (residual, code) in residuals.iter_mut().zip(codes) {
                let shift = &moves[usize::from(code[stage])];
                *residual = from_fn(|j| residual[j] - shift[j]);
            }
        }
    }

    /// Rounds the entries to the finest grid on which their sums stay within 127 steps.
    ///
    /// # Panics
    /// If there is no stage.
    pub fn snap(&self, isa: Isa) -> Rvq {
        assert!(!self.books.is_empty());
        let extent = |book: &Vec<Vector>| {
            book.iter().fold([0f32; 8], |most, entry| from_fn(|j| most[j].max(entry[j].abs())))
        };
        let extents: Vec<Vector> = self.books.iter().map(extent).collect();
        let reach = |measure: &dyn Fn(f32) -> f32| {
            (0..8).map(|j| extents.iter().map(|e| measure(e[j])).sum()).fold(0.0, f32::max)
        };
        let mut step = (reach(&|x| x) / MAX_STEPS as f32).max(1e-9);
        while reach(&|x| round(x / step)) > MAX_STEPS as f32 {
            step *= 1.002;
        }
        let snap = |book: &Vec<Vector>| {
            book.iter().map(|entry| entry.map(|x| round(x / step) as i16)).collect()
        };
        Rvq::new(isa, step, self.books.iter().map(snap).collect(), [1.0; 8])
    }

    fn residuals(&self, samples: &[Vector], codes: &[Code]) -> Vec<Vector> {
        assert_eq!(samples.len(), codes.len());
        let residual = |(&sample, &code): (&Vector, &Code)| {
            let entries = self.books.iter().zip(code).map(|(book, k)| &book[usize::from(k)]);
            entries.fold(sample, |rest, entry| from_fn(|j| rest[j] - entry[j]))
        };
        samples.iter().zip(codes).map(residual).collect()
    }
}
