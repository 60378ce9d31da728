//! Rotary position embeddings (RoPE), with or without YaRN.

use std::f64::consts::TAU;

use waste_kernels::{Backend, Engine};

/// How many tokens one thread rotates at a time.
const TOKENS: usize = 16;
/// How many pairs of channels have their angles computed at a time.
const PAIRS: usize = 32;

/// Rotates a span of each head's channels, in pairs, by angles that grow with the position.
#[derive(Clone, Debug)]
pub struct Rope {
    theta: f32,
    /// The angle per position of each pair of channels.
    frequencies: Vec<f32>,
    is_interleaved: bool,
    magnitude: f32,
}

/// The settings of YaRN, which stretches a model's context by slowing its slow rotations.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Yarn {
    /// How many times longer the context becomes.
    pub factor: f32,
    /// The context before it was stretched.
    pub original_context: usize,
    /// A pair that turns more often than this in the original context is left alone.
    pub beta_fast: f32,
    /// A pair that turns less often than this is slowed by the whole factor.
    pub beta_slow: f32,
    /// Whether the pairs at which the slowing starts and ends are rounded outwards.
    pub truncate: bool,
    /// The factor of every rotated channel.
    pub magnitude: f32,
}

impl Yarn {
    /// The usual settings: betas of 32 and 1, rounded bounds, and a magnitude of 1.
    pub fn new(factor: f32, original_context: usize) -> Self {
        let (beta_fast, beta_slow) = (32.0, 1.0);
        Self { factor, original_context, beta_fast, beta_slow, truncate: true, magnitude: 1.0 }
    }
}

/// The heads of some tokens, one token after another.
pub(crate) struct Heads<'a> {
    pub floats: &'a mut [f32],
    /// The number of heads of one token.
    pub count: usize,
    /// The width of a head.
    pub width: usize,
    /// The first channel of a head that is rotated.
    pub first_channel: usize,
}

impl Rope {
    /// Rotates `dim` channels, pairing channel `i` with channel `i + dim / 2` as GPT-NeoX does.
    /// `theta` is the base of the frequencies.
    ///
    /// # Panics
    /// If `dim` is odd.
    pub fn new(dim: usize, theta: f32) -> Self {
        assert!(dim.is_multiple_of(2));
        let frequency = |i| theta.powf(2.0 * i as f32 / dim as f32).recip();
        let frequencies = (0..dim / 2).map(frequency).collect();
        Self { theta, frequencies, is_interleaved: false, magnitude: 1.0 }
    }

    /// Pairs channel `2i` with channel `2i + 1` instead.
    pub fn interleaved(self) -> Self {
        Self { is_interleaved: true, ..self }
    }

    /// Applies YaRN, which acts at every position.
    pub fn with_yarn(mut self, yarn: Yarn) -> Self {
        let dim = self.dim() as f64;
        let pair_that_turns = |times: f32| {
            let wavelength = yarn.original_context as f64 / f64::from(times);
            dim * (wavelength / TAU).ln() / (2.0 * f64::from(self.theta).ln())
        };
        let (mut low, mut high) =
            (pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow));
        if yarn.truncate {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(dim - 1.0));
        let ramp_length = if high == low { 0.001 } else { high - low };
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let slowed = ((pair as f64 - low) / ramp_length).clamp(0.0, 1.0);
            let share = 1.0 - slowed + slowed / f64::from(yarn.factor);
            *frequency = (f64::from(*frequency) * share) as f32;
        }
        Self { magnitude: yarn.magnitude, ..self }
    }

    /// The number of channels that are rotated.
    pub(crate) fn dim(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Rotates the heads of the one token at `position`, in place and on this thread.
    pub(crate) fn rotate_token(&self, backend: Backend, position: usize, heads: Heads) {
        self.turn_heads(backend, heads, |first_pair| self.turns(position, first_pair));
    }

    /// As [`rotate_token`](Self::rotate_token), by the opposite angles.
    pub(crate) fn rotate_token_back(&self, backend: Backend, position: usize, heads: Heads) {
        self.turn_heads(backend, heads, |first_pair| {
            let [sines, cosines] = self.turns(position, first_pair);
            [sines.map(|sine| -sine), cosines]
        });
    }

    fn turn_heads(
        &self,
        backend: Backend,
        heads: Heads,
        turns: impl Fn(usize) -> [[f32; PAIRS]; 2],
    ) {
        for first_pair in (0..self.frequencies.len()).step_by(PAIRS) {
            let turns = turns(first_pair);
            backend.vectorize(
                #[inline(always)]
                || {
                    for head in heads.floats.chunks_mut(heads.width) {
                        self.turn(&turns, first_pair, &mut head[heads.first_channel..]);
                    }
                },
            );
        }
    }

    /// Rotates the queries and keys of the tokens from position `first` on, in place.
    pub(crate) fn rotate(&self, engine: &mut Engine, first: usize, q: Heads, k: Heads) {
        let (backend, q_row, k_row) = (engine.backend(), q.count * q.width, k.count * k.width);
        let runs = q.floats.chunks_mut(TOKENS * q_row).zip(k.floats.chunks_mut(TOKENS * k_row));
        engine.for_each(runs.zip((first..).step_by(TOKENS)), |_, ((queries, keys), first)| {
            let tokens = queries.chunks_mut(q_row).zip(keys.chunks_mut(k_row));
            for ((queries, keys), position) in tokens.zip(first..) {
                for first_pair in (0..self.frequencies.len()).step_by(PAIRS) {
                    let turns = self.turns(position, first_pair);
                    backend.vectorize(
                        #[inline(always)]
                        || {
                            for head in queries.chunks_mut(q.width) {
                                self.turn(&turns, first_pair, &mut head[q.first_channel..]);
                            }
                            for head in keys.chunks_mut(k.width) {
                                self.turn(&turns, first_pair, &mut head[k.first_channel..]);
                            }
                        },
                    );
                }
            }
        });
    }

    /// The sines and the cosines at `position` of the pairs from `first_pair` on.
    fn turns(&self, position: usize, first_pair: usize) -> [[f32; PAIRS]; 2] {
        let (mut sines, mut cosines) = ([0.0; PAIRS], [0.0; PAIRS]);
        for (i, frequency) in self.frequencies[first_pair..].iter().take(PAIRS).enumerate() {
            // The models are trained with this angle rounded to f32.
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (sines[i], cosines[i]) = (sin * self.magnitude, cos * self.magnitude);
        }
        [sines, cosines]
    }

    /// Turns the pairs from `first_pair` on, in the span that `channels` starts with.
    #[inline(always)]
    fn turn(&self, [sines, cosines]: &[[f32; PAIRS]; 2], first_pair: usize, channels: &mut [f32]) {
        let (channels, turns) = (&mut channels[..self.dim()], sines.iter().zip(cosines));
        if self.is_interleaved {
            for ([a, b], (sin, cos)) in
                channels.as_chunks_mut().0[first_pair..].iter_mut().zip(turns)
            {
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        } else {
            let (low, high) = channels.split_at_mut(self.frequencies.len());
            let pairs = low[first_pair..].iter_mut().zip(&mut high[first_pair..]);
            for ((a, b), (sin, cos)) in pairs.zip(turns) {
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
    }
}
