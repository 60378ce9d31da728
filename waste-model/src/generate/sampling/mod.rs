//! Choosing the next token from logits.

mod adjust;
mod nucleus;
mod ranking;
#[cfg(test)]
mod tests;
mod weights;

use std::hash::{BuildHasher, RandomState};

use self::adjust::Adjustments;
use self::nucleus::Nucleus;
use self::ranking::Candidate;
use self::weights::Scale;

/// A setting of [`Sampling`] that is out of range.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum SamplingError {
    /// The temperature is negative or not finite.
    #[error("the temperature must be a finite number, 0 or more, not {0}")]
    Temperature(f32),
    /// `top_p` is outside `(0, 1]`.
    #[error("top_p must be above 0 and at most 1, not {0}")]
    TopP(f32),
    /// A penalty or a bias is not finite.
    #[error("a penalty or a bias must be a finite number, not {0}")]
    Adjustment(f32),
    /// A bias names a token outside the vocabulary.
    #[error("token id {0} has a bias, and is outside the vocabulary")]
    BiasedToken(u32),
}

/// How to choose tokens. The default is greedy.
///
/// ```
/// use waste_model::{Sampler, Sampling};
///
/// let sampling = Sampling::new().temperature(0.7).top_k(2).seed(42);
/// let mut sampler = Sampler::new(&sampling, 4)?;
/// assert!([1, 3].contains(&sampler.sample(&[0.0, 2.0, -1.0, 1.5])));
/// # Ok::<(), waste_model::SamplingError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Sampling {
    /// Divides the logits. 0 takes the highest logit, and the lowest id on a tie.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: usize,
    /// Of those, keeps the fewest whose probability reaches this. 1 keeps all.
    pub top_p: f32,
    /// Makes the choices repeatable. Without one, each [`Sampler`] is seeded at random.
    pub seed: Option<u64>,
    /// Is taken from the logit of each token that the reply already has.
    pub presence_penalty: f32,
    /// Is taken from a token's logit for every time that the reply has it.
    pub frequency_penalty: f32,
    /// Tokens, and what is added to their logits.
    pub logit_bias: Vec<(u32, f32)>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            seed: None,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
        }
    }
}

impl Sampling {
    /// Greedy sampling.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the [temperature](Self#structfield.temperature).
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Sets [`top_k`](Self#structfield.top_k).
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Sets [`top_p`](Self#structfield.top_p).
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// Sets the [seed](Self#structfield.seed).
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Sets the [presence](Self::presence_penalty) and the [frequency](Self::frequency_penalty)
    /// penalty.
    pub fn penalties(self, presence: f32, frequency: f32) -> Self {
        Self { presence_penalty: presence, frequency_penalty: frequency, ..self }
    }

    /// Adds to a token's [bias](Self::logit_bias).
    pub fn bias(mut self, id: u32, bias: f32) -> Self {
        self.logit_bias.push((id, bias));
        self
    }

    /// Checks the settings, as [`Sampler::new`] does, without a model at hand.
    pub fn validate(&self) -> Result<(), SamplingError> {
        if !(0.0..f32::INFINITY).contains(&self.temperature) {
            return Err(SamplingError::Temperature(self.temperature));
        }
        if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            return Err(SamplingError::TopP(self.top_p));
        }
        let biases = self.logit_bias.iter().map(|&(_, bias)| bias);
        let mut all = biases.chain([self.presence_penalty, self.frequency_penalty]);
        all.find(|value| !value.is_finite()).map_or(Ok(()), |v| Err(SamplingError::Adjustment(v)))
    }
}

/// Chooses the tokens of one reply, without allocating.
///
/// Biases and penalties apply first. Candidates are then cut to `top_k`, weighted by `exp((logit − max) / temperature)`, and cut to the
/// shortest prefix whose share of the weight reaches `top_p`. The pick is the first whose running
/// weight reaches a random share of what is kept. They run in order of id when nothing is cut, and
/// otherwise by falling logit, then id. The same seed and logits give the same pick on every CPU.
#[derive(Debug)]
pub struct Sampler {
    adjustments: Adjustments,
    picker: Picker,
}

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
    Uncut { weights: Vec<f32> },
    TopK { k: usize, candidates: Vec<Candidate> },
    TopP(Nucleus),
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
        } else if (1..vocab).contains(&top_k) {
            Method::TopK {
                k: top_k,
                candidates: vec![Candidate::default(); ranking::room(top_k, vocab)],
            }
        } else if top_p < 1.0 {
            Method::TopP(Nucleus::new(vocab))
        } else {
            Method::Uncut { weights: vec![0.0; vocab] }
        };
        let (top_p, random) = (top_p.into(), Random::new(seed));
        let picker = Picker { method, temperature, top_p, random, vocab };
        Ok(Self { adjustments: Adjustments::new(sampling, vocab)?, picker })
    }

    /// The most bytes that a sampler for `vocab` logits holds.
    pub fn memory_estimate(vocab: usize) -> u64 {
        (Nucleus::bytes(vocab) + Adjustments::bytes(vocab)) as u64
    }

    /// Chooses a token. One whose logit is −∞ or NaN is chosen only if all are, and then it is 0.
    ///
    /// # Panics
    ///
    /// If there is not one logit for each token of the vocabulary.
    pub fn sample(&mut self, logits: &[f32]) -> u32 {
        self.sample_among(logits, None)
    }

    /// Bit `id % 32` of word `id / 32` of `allowed` says whether a token may be chosen. The first
    /// call with one may allocate.
    pub(crate) fn sample_among(&mut self, logits: &[f32], allowed: Option<&[u32]>) -> u32 {
        assert_eq!(logits.len(), self.picker.vocab, "one logit per token");
        let token = self.picker.pick(self.adjustments.apply(logits, allowed));
        self.adjustments.count(token);
        token
    }

    /// Takes a token of the reply that was settled otherwise. Later choices are as if the sampler
    /// had chosen it.
    pub fn accept(&mut self, token: u32) {
        self.picker.random.fraction();
        self.adjustments.count(token);
    }
}

impl Picker {
    fn pick(&mut self, logits: &[f32]) -> u32 {
        let (share, max) = (self.random.fraction(), weights::max(logits));
        let scale = Scale::new(max, self.temperature);
        match &mut self.method {
            Method::Uncut { weights } if max.is_finite() => {
                scale.fill(logits, weights);
                weights::pick_in_order(weights, share)
            }
            Method::TopK { k, candidates } if max.is_finite() => {
                let top = ranking::top_k(logits, *k, candidates);
                top.iter_mut().for_each(|candidate| candidate.weigh(scale));
                let total = ranking::mass(top);
                cut_and_pick(total, self.top_p, share, |target| ranking::reach(top, target))
            }
            Method::TopP(nucleus) if max.is_finite() => {
                let total = nucleus.weigh(logits, scale, self.top_p);
                cut_and_pick(total, self.top_p, share, |target| nucleus.reach(logits, target))
            }
            _ if max == f32::NEG_INFINITY => 0,
            _ => weights::position(logits, max),
        }
    }
}

/// `reach` gives the first candidate whose running weight reaches a target, and that weight.
fn cut_and_pick(
    total: f64,
    top_p: f64,
    share: f64,
    mut reach: impl FnMut(f64) -> (u32, f64),
) -> u32 {
    let kept = if top_p < 1.0 { reach(top_p * total).1 } else { total };
    reach(share * kept).0
}

/// The C engine's generator, so that a seed means the same in both.
#[derive(Clone, Debug)]
struct Random(u64);

impl Random {
    fn new(seed: Option<u64>) -> Self {
        match seed.unwrap_or_else(|| RandomState::new().hash_one(0)) {
            0 => Self(0x853c_49e6_748f_ea9b),
            seed => Self(seed),
        }
    }

    /// The next number in `[0, 1)`.
    fn fraction(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }
}
