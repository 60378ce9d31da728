//! Letting a router's near ties go to experts that are already cached.

use super::router::best;

/// A token keeps this many of its best experts, wherever they are.
const ALWAYS_KEPT: usize = 2;

/// How far routers prefer cached experts, and which those are in one layer.
///
/// The cache is asked once a layer, before anything is read for it on a guess. The guesses and the
/// router then go by the same answer, and a guess cannot make itself come true.
pub(crate) struct Preference {
    /// The bonus of a cached expert, in standard deviations of a token's scores. 0 is off.
    pub deviations: f32,
    /// Whether it applies to the batch that is running.
    applies: bool,
    /// The layer that `cached` describes.
    layer: Option<usize>,
    cached: Vec<bool>,
}

impl Preference {
    pub fn new(experts: usize) -> Self {
        Self { deviations: 0.0, applies: false, layer: None, cached: vec![false; experts] }
    }

    /// A batch that reads every expert anyway has nothing to gain, and keeps its true routes.
    pub fn start_batch(&mut self, reads_every_expert: bool) {
        (self.applies, self.layer) = (self.deviations > 0.0 && !reads_every_expert, None);
    }

    /// Has `mark` say which experts of `layer` are cached, unless that is known or of no use.
    pub fn look(&mut self, layer: usize, mark: impl FnOnce(&mut [bool])) {
        if self.applies && self.layer.replace(layer) != Some(layer) {
            mark(&mut self.cached);
        }
    }

    /// The bonus in `layer`, if the cache has been [looked](Self::look) at for it.
    pub fn bonus(&self, layer: usize) -> Option<Bonus<'_>> {
        let bonus = Bonus { deviations: self.deviations, cached: &self.cached };
        (self.layer == Some(layer)).then_some(bonus)
    }
}

/// What the cached experts of one layer gain on the others.
///
/// It is taken from the others, so that a layer which is all cached keeps every bit. A token's best
/// experts lose nothing and so stay the best, and those of excluded groups stay at minus infinity.
#[derive(Clone, Copy)]
pub(crate) struct Bonus<'a> {
    pub deviations: f32,
    pub cached: &'a [bool],
}

impl Bonus<'_> {
    /// Applies it in standard deviations of `scores`.
    pub fn apply(self, scores: &[f32], ratings: &mut [f32]) {
        let margin = self.deviations * standard_deviation(scores.iter().copied());
        self.lower_uncached(ratings, |rating| rating - margin);
    }

    /// Applies it to the logits behind a softmax's `probabilities`, whose own spread says little
    /// about any but the largest.
    pub fn apply_to_logits(self, probabilities: &[f32], ratings: &mut [f32]) {
        let logits = probabilities.iter().map(|share| share.max(f32::MIN_POSITIVE).ln());
        let factor = (-self.deviations * standard_deviation(logits)).exp().max(f32::MIN_POSITIVE);
        self.lower_uncached(ratings, |rating| rating * factor);
    }

    fn lower_uncached(self, ratings: &mut [f32], lower: impl Fn(f32) -> f32) {
        let mut kept = [0; ALWAYS_KEPT];
        best(ratings, &mut kept);
        for (expert, (rating, &is_cached)) in (0..).zip(ratings.iter_mut().zip(self.cached)) {
            if !is_cached && !kept.contains(&expert) {
                *rating = lower(*rating);
            }
        }
    }
}

fn standard_deviation(values: impl ExactSizeIterator<Item = f32> + Clone) -> f32 {
    let count = values.len() as f32;
    let mean = values.clone().sum::<f32>() / count;
    (values.map(|value| (value - mean).powi(2)).sum::<f32>() / count).sqrt()
}
