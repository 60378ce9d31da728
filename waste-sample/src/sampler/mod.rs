//! Choosing the next token from logits.

mod adjustments;
mod filters;
mod nucleus;
mod random;
mod ranking;
mod repetition;
mod settings;
#[cfg(test)]
mod tests;
mod weights;

use multiversion::multiversion;

use self::adjustments::Adjustments;
use self::filters::Filters;
use self::nucleus::Nucleus;
use self::random::Random;
use self::ranking::Candidate;
pub use self::settings::{Sampling, SamplingError};
use self::weights::Scale;

/// Chooses the tokens of one reply, without allocating.
///
/// 1. The logits get their biases, then the repeat penalty, and then the other penalties.
/// 2. The candidates are cut to the `top_k` likeliest.
/// 3. Each gets the weight `exp((logit − max) / temperature)`.
/// 4. They are cut to the shortest prefix whose share of the weight reaches `top_p`.
/// 5. Those that weigh less than `min_p` are dropped, and the rest are cut by `typical_p`.
/// 6. The pick is the first whose cumulative weight reaches a random share of the weight that is kept.
///
/// This is the order of `transformers`. Candidates are in order of id when nothing is cut, the most
/// typical first with `typical_p`, and otherwise by falling logit, then id. The same seed and logits give
/// the same pick on every CPU.
#[derive(Debug)]
pub struct Sampler {
    adjustments: Adjustments,
    picker: Picker,
}

/// Picks a token from logits that have already been adjusted.
#[derive(Debug)]
struct Picker {
    method: Method,
    temperature: f32,
    top_p: f64,
    random: Random,
    vocab: usize,
}

/// The cheapest way to follow the settings, with its working memory.
#[derive(Debug)]
enum Method {
    Greedy,
    WholeVocabulary { masses: Vec<f64> },
    TopK { k: usize, candidates: Vec<Candidate> },
    TopP(Nucleus),
    Filtered(Filters),
}

impl Sampler {
    /// A sampler for a model with `vocab` logits.
    ///
    /// # Panics
    ///
    /// If `vocab` is 0 or does not fit a `u32`.
    pub fn new(sampling: &Sampling, vocab: usize) -> Result<Self, SamplingError> {
        sampling.validate()?;
        assert!(vocab > 0 && u32::try_from(vocab).is_ok(), "a vocabulary of {vocab} tokens");
        let &Sampling { temperature, top_k, top_p, seed, .. } = sampling;
        let method = if temperature == 0.0 {
            Method::Greedy
        } else if sampling.min_p > 0.0 || sampling.typical_p < 1.0 {
            Method::Filtered(Filters::new(sampling, vocab))
        } else if (1..vocab).contains(&top_k) {
            Method::TopK {
                k: top_k,
                candidates: vec![Candidate::default(); ranking::buffer_len(top_k, vocab)],
            }
        } else if top_p < 1.0 {
            Method::TopP(Nucleus::new(vocab))
        } else {
            Method::WholeVocabulary { masses: vec![0.0; vocab.div_ceil(weights::BLOCK)] }
        };
        let (top_p, random) = (top_p.into(), Random::new(seed));
        let picker = Picker { method, temperature, top_p, random, vocab };
        Ok(Self { adjustments: Adjustments::new(sampling, vocab)?, picker })
    }

    /// The most bytes that a sampler for `vocab` logits holds.
    pub fn memory_estimate(vocab: usize) -> u64 {
        (Nucleus::bytes(vocab) + Adjustments::bytes(vocab)) as u64
    }

    /// The most bytes that it holds with these settings, and under a grammar if it `is_masked`.
    pub fn memory_for(sampling: &Sampling, vocab: usize, is_masked: bool) -> u64 {
        let &Sampling { temperature, top_k, top_p, min_p, typical_p, .. } = sampling;
        let is_cut = top_k > 0 || top_p < 1.0 || min_p > 0.0 || typical_p < 1.0;
        let picker = match (temperature == 0.0, is_cut) {
            (true, _) => 0,
            (false, false) => size_of::<f64>() * vocab.div_ceil(weights::BLOCK),
            (false, true) => Nucleus::bytes(vocab),
        };
        (picker + Adjustments::bytes_for(sampling, vocab, is_masked)) as u64
    }

    /// Gives the tokens that come before the reply, which the repeat penalty counts too. Call it before
    /// the first token of the reply.
    pub fn set_prompt(&mut self, prompt: &[u32]) {
        self.adjustments.set_prompt(prompt);
    }

    /// Chooses a token. A token whose logit is −∞ or NaN is never chosen, except that the result is
    /// token 0 if all logits are such.
    ///
    /// # Panics
    ///
    /// If there is not one logit for each token of the vocabulary.
    pub fn sample(&mut self, logits: &[f32]) -> u32 {
        self.sample_among(logits, None)
    }

    /// Chooses a token under a mask, in which bit `id % 32` of word `id / 32` says whether a token is
    /// allowed. The first call with a mask may allocate.
    pub(crate) fn sample_among(&mut self, logits: &[f32], allowed: Option<&[u32]>) -> u32 {
        assert_eq!(logits.len(), self.picker.vocab, "one logit per token");
        let token = pick(&mut self.picker, self.adjustments.apply(logits, allowed));
        self.adjustments.count(token);
        token
    }

    /// Records a token of the reply that was chosen elsewhere, such as one that a grammar forces. Later
    /// choices are the same as if the sampler had chosen it.
    pub fn accept(&mut self, token: u32) {
        self.picker.random.fraction();
        self.adjustments.count(token);
    }
}

/// Picks a token. Sampling has only one thread, so this is compiled for each width of vector, with all
/// passes over the vocabulary inlined. None of them changes the order of its sums with that width.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2"))]
fn pick(picker: &mut Picker, logits: &[f32]) -> u32 {
    let (share, max) = (picker.random.fraction(), weights::max(logits));
    let scale = Scale::new(max, picker.temperature);
    match &mut picker.method {
        Method::WholeVocabulary { masses } if max.is_finite() => {
            weights::pick_in_order(logits, scale, masses, share)
        }
        Method::TopK { k, candidates } if max.is_finite() => {
            let top = ranking::top_k(logits, *k, candidates);
            top.iter_mut().for_each(|candidate| candidate.weigh(scale));
            let total = ranking::mass(top);
            cut_and_pick(total, picker.top_p, share, |target| ranking::reach(top, target))
        }
        Method::TopP(nucleus) if max.is_finite() => {
            let total = nucleus.weigh(logits, scale, picker.top_p);
            cut_and_pick(total, picker.top_p, share, |target| nucleus.reach(logits, target))
        }
        Method::Filtered(filters) if max.is_finite() => {
            let kept = filters.keep(logits, scale);
            ranking::reach(kept, share * ranking::mass(kept)).0
        }
        _ if max == f32::NEG_INFINITY => 0,
        _ => weights::position(logits, max),
    }
}

/// Applies top-p, and picks the token at `share` of the weight that is left. `reach` returns the first
/// candidate whose cumulative weight reaches a target, together with that weight.
fn cut_and_pick(
    total: f64,
    top_p: f64,
    share: f64,
    mut reach: impl FnMut(f64) -> (u32, f64),
) -> u32 {
    let kept = if top_p < 1.0 { reach(top_p * total).1 } else { total };
    reach(share * kept).0
}
