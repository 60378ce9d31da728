//! Min-p and typical sampling, together with the top-k and top-p that come before them. Each filter
//! shortens one list of candidates, by selection and without sorting it.

use super::ranking::{self, Candidate};
use super::settings::Sampling;
use super::weights::{self, LANES, Scale, any};

/// The settings of the filters, and their working memory.
#[derive(Debug)]
pub(super) struct Filters {
    /// It is `None` if top-k keeps all.
    top_k: Option<usize>,
    top_p: f64,
    min_p: f32,
    typical_p: f64,
    /// The weight of each token. It is empty with top-k, which weighs only its own candidates.
    weights: Vec<f32>,
    candidates: Vec<Candidate>,
}

impl Filters {
    pub fn new(sampling: &Sampling, vocab: usize) -> Self {
        let top_k = Some(sampling.top_k).filter(|k| (1..vocab).contains(k));
        Self {
            top_k,
            top_p: sampling.top_p.into(),
            min_p: sampling.min_p,
            typical_p: sampling.typical_p.into(),
            weights: vec![0.0; if top_k.is_some() { 0 } else { vocab }],
            candidates: Vec::with_capacity(top_k.map_or(vocab, |k| ranking::buffer_len(k, vocab))),
        }
    }

    /// The candidates that pass every filter, of which there is at least one. The highest logit must
    /// be finite.
    #[inline(always)]
    pub fn keep(&mut self, logits: &[f32], scale: Scale) -> &mut [Candidate] {
        // Min-p and top-p both keep the likeliest tokens, so it does not matter which cuts first, as
        // long as top-p takes its share of the weight from before either cut.
        let total = match self.top_k {
            Some(k) => self.gather_top_k(logits, scale, k),
            None => self.gather_all(logits, scale),
        };
        if self.top_p < 1.0 {
            let last = ranking::reach(&mut self.candidates, self.top_p * total).0 as usize;
            let last = Candidate::new(last, logits[last], 0.0);
            self.candidates.retain(|candidate| candidate.order(&last).is_le());
        }
        if self.typical_p < 1.0 {
            self.keep_typical(logits, scale);
        }
        &mut self.candidates
    }

    /// Lists those of the `k` likeliest tokens that pass min-p, and returns the weight of all `k`.
    #[inline(always)]
    fn gather_top_k(&mut self, logits: &[f32], scale: Scale, k: usize) -> f64 {
        let (candidates, floor) = (&mut self.candidates, self.min_p.max(f32::MIN_POSITIVE));
        candidates.resize(ranking::buffer_len(k, logits.len()), Candidate::default());
        let len = ranking::top_k(logits, k, candidates).len();
        candidates.truncate(len);
        candidates.iter_mut().for_each(|candidate| candidate.weigh(scale));
        let total = ranking::mass(candidates);
        candidates.retain(|candidate| candidate.weight >= floor);
        total
    }

    /// Lists the tokens that pass min-p and may pass top-p, and returns the weight of all tokens.
    #[inline(always)]
    fn gather_all(&mut self, logits: &[f32], scale: Scale) -> f64 {
        scale.fill(logits, &mut self.weights);
        let total = weights::total(&self.weights);
        let floor = weights::cut_off(total, self.top_p, logits.len()).max(self.min_p);
        let floor = floor.clamp(f32::MIN_POSITIVE, 1.0);
        self.candidates.clear();
        for (block, start) in self.weights.chunks(LANES).zip((0..).step_by(LANES)) {
            if any(block, |weight| weight >= floor) {
                let kept = (start..).zip(block).filter(|&(_, &weight)| weight >= floor);
                self.candidates.extend(kept.map(|(id, &w)| Candidate::new(id, logits[id], w)));
            }
        }
        total
    }

    /// Keeps the candidates whose surprisal is nearest to the entropy, until they have `typical_p` of
    /// the weight. They are left ranked by that distance.
    fn keep_typical(&mut self, logits: &[f32], scale: Scale) {
        // A token's depth is its surprisal but for a constant, so the mean depth stands for the entropy.
        let candidates = &mut self.candidates;
        let total = ranking::mass(candidates);
        let weighted = |c: &Candidate| f64::from(c.weight) * f64::from(scale.depth(c.logit));
        let mean = (candidates.iter().map(weighted).sum::<f64>() / total) as f32;
        let rank = |logit: f32| 0.0 - (scale.depth(logit) - mean).abs();
        // Tokens that are this light, and less typical than the likeliest, come last and are not reached.
        let floor = weights::cut_off(total, self.typical_p, candidates.len());
        candidates.retain_mut(|candidate| {
            candidate.logit = rank(candidate.logit);
            candidate.weight >= floor || candidate.logit >= -mean
        });
        let last = ranking::reach(candidates, self.typical_p * total).0;
        let least = rank(logits[last as usize]);
        candidates.retain(|candidate| candidate.logit >= least);
    }
}
