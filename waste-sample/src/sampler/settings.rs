//! The settings of a sampler, and their valid ranges.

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
    /// `min_p` is outside `[0, 1]`.
    #[error("min_p must be from 0 to 1, not {0}")]
    MinP(f32),
    /// `typical_p` is outside `(0, 1]`.
    #[error("typical_p must be above 0 and at most 1, not {0}")]
    TypicalP(f32),
    /// The repeat penalty is not a finite number above 0.
    #[error("the repeat penalty must be a finite number above 0, not {0}")]
    RepeatPenalty(f32),
}

/// How to choose tokens. The default is greedy.
///
/// ```
/// use waste_sample::{Sampler, Sampling};
///
/// let sampling = Sampling::new().temperature(0.7).top_k(2).seed(42);
/// let mut sampler = Sampler::new(&sampling, 4)?;
/// assert!([1, 3].contains(&sampler.sample(&[0.0, 2.0, -1.0, 1.5])));
/// # Ok::<(), waste_sample::SamplingError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Sampling {
    /// Divides the logits. A temperature of 0 takes the highest logit, and the lowest id on a tie.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: usize,
    /// Of those, keeps the fewest whose probability reaches this. 1 keeps all.
    pub top_p: f32,
    /// Makes the choices repeatable. Without one, each [`Sampler`](crate::Sampler) is seeded at random.
    pub seed: Option<u64>,
    /// The amount subtracted from the logit of each token that is already in the reply.
    pub presence_penalty: f32,
    /// The amount subtracted from a token's logit for each time that it occurs in the reply.
    pub frequency_penalty: f32,
    /// Pairs of a token id and the amount added to that token's logit.
    pub logit_bias: Vec<(u32, f32)>,
    /// Drops the tokens that are less than this many times as likely as the likeliest. 0 keeps all.
    pub min_p: f32,
    /// Keeps the tokens whose surprisal is nearest to the entropy, until their probability reaches
    /// this. 1 keeps all.
    pub typical_p: f32,
    /// Divides the logit of each recent token by this, or multiplies it if it is negative. 1 is off.
    pub repeat_penalty: f32,
    /// How many of the last tokens of the prompt and the reply count as recent. The default is 64, as
    /// in llama.cpp. `usize::MAX` counts all, as `transformers` does.
    pub repeat_last_n: usize,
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
            min_p: 0.0,
            typical_p: 1.0,
            repeat_penalty: 1.0,
            repeat_last_n: 64,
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

    /// Sets [`min_p`](Self#structfield.min_p).
    pub fn min_p(self, min_p: f32) -> Self {
        Self { min_p, ..self }
    }

    /// Sets [`typical_p`](Self#structfield.typical_p).
    pub fn typical_p(self, typical_p: f32) -> Self {
        Self { typical_p, ..self }
    }

    /// Sets [`repeat_penalty`](Self#structfield.repeat_penalty).
    pub fn repeat_penalty(self, repeat_penalty: f32) -> Self {
        Self { repeat_penalty, ..self }
    }

    /// Sets [`repeat_last_n`](Self#structfield.repeat_last_n).
    pub fn repeat_last_n(self, repeat_last_n: usize) -> Self {
        Self { repeat_last_n, ..self }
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

    /// Checks the settings, as [`Sampler::new`](crate::Sampler::new) does, without a model at hand.
    pub fn validate(&self) -> Result<(), SamplingError> {
        if !(0.0..f32::INFINITY).contains(&self.temperature) {
            return Err(SamplingError::Temperature(self.temperature));
        }
        if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            return Err(SamplingError::TopP(self.top_p));
        }
        if !(0.0..=1.0).contains(&self.min_p) {
            return Err(SamplingError::MinP(self.min_p));
        }
        if !(self.typical_p > 0.0 && self.typical_p <= 1.0) {
            return Err(SamplingError::TypicalP(self.typical_p));
        }
        if !(self.repeat_penalty > 0.0 && self.repeat_penalty.is_finite()) {
            return Err(SamplingError::RepeatPenalty(self.repeat_penalty));
        }
        let biases = self.logit_bias.iter().map(|&(_, bias)| bias);
        let mut all = biases.chain([self.presence_penalty, self.frequency_penalty]);
        all.find(|value| !value.is_finite()).map_or(Ok(()), |v| Err(SamplingError::Adjustment(v)))
    }
}
