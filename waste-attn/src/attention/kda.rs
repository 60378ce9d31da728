//! Kimi Delta Attention: short convolutions, then a gated linear recurrence for each head.

use waste_kernels::math::{exp, sigmoid, softplus};
use waste_kernels::{Backend, DeltaRuleInputs, Engine, GridMut};

use super::linear::{Convolution, normalize};
use crate::state::{KdaState, Update};

/// The dimensions of a KDA layer.
#[derive(Clone, Copy, Debug)]
pub struct KdaShape {
    /// The number of heads.
    pub heads: usize,
    /// The width of a head's keys and of its values.
    pub head_dim: usize,
    /// The kernel size of each convolution.
    pub taps: usize,
}

impl KdaShape {
    /// The floats that a [`KdaState`] holds: the committed state and the tentative one.
    pub fn state_floats(&self) -> usize {
        2 * self.heads * self.head_floats()
    }

    /// The floats that each worker of the engine needs.
    pub fn worker_floats(&self) -> usize {
        5 * self.head_dim
    }

    /// The size of one head's state: its matrix, and then the earlier inputs of its three
    /// convolutions.
    fn head_floats(&self) -> usize {
        self.head_dim * (self.head_dim + 3 * (self.taps - 1))
    }
}

/// The weights of a KDA layer other than its projections. `C` is `heads · head_dim`.
#[derive(Clone, Debug)]
pub struct KdaWeights {
    /// The convolution kernels of the queries, keys and values, each `[C, taps]`. The last tap is
    /// the current token's.
    pub convolutions: [Vec<f32>; 3],
    /// The bias of the decay, `[C]`.
    pub decay_bias: Vec<f32>,
    /// The logarithm of each head's decay rate `A`.
    pub log_rates: Vec<f32>,
    /// With a bound `λ`, the logarithm of the decay is `λ · σ(A · z)`. Without one it is `−A ·
    /// softplus(z)`.
    pub lower_bound: Option<f32>,
    /// The weight of the norm of each head's output, `[head_dim]`.
    pub norm: Vec<f32>,
    /// That norm's epsilon.
    pub epsilon: f32,
}

/// The projections of some tokens.
#[derive(Clone, Copy, Debug)]
pub struct KdaInputs<'a> {
    /// Queries, keys and values before their convolutions, each `[tokens, C]`.
    pub qkv: [&'a [f32]; 3],
    /// The decay before its bias, `[tokens, C]`.
    pub decay: &'a [f32],
    /// The update strength before its sigmoid, `[tokens, heads]`.
    pub beta: &'a [f32],
}

/// A KDA layer.
#[derive(Clone, Debug)]
pub struct Kda {
    shape: KdaShape,
    convolutions: [Convolution; 3],
    /// The other weights.
    weights: KdaWeights,
}

impl Kda {
    /// Panics if a length does not fit `shape`.
    pub fn new(shape: KdaShape, mut weights: KdaWeights) -> Self {
        let channels = shape.heads * shape.head_dim;
        assert!(weights.decay_bias.len() == channels && weights.norm.len() == shape.head_dim);
        assert!(weights.log_rates.len() >= shape.heads);
        let convolutions = std::mem::take(&mut weights.convolutions)
            .map(|taps| Convolution::new(&taps, channels, shape.taps));
        Self { shape, convolutions, weights }
    }

    /// The state before the first token, unless the system refuses the memory.
    pub fn state(&self) -> Option<KdaState> {
        KdaState::zeros(self.shape.heads * self.shape.head_floats())
    }

    /// Advances `state` by the tokens. `gate` comes in as the output gate before its sigmoid,
    /// `[tokens, C]`, and leaves as the gated output.
    pub fn forward(
        &self,
        engine: &mut Engine,
        state: &mut KdaState,
        inputs: KdaInputs,
        gate: &mut [f32],
    ) {
        if gate.is_empty() {
            return;
        }
        let (backend, d, size) = (engine.backend(), self.shape.head_dim, self.shape.head_floats());
        let Update { committed, tentative, in_place } = state.start_update();
        let states = committed.chunks(size).zip(tentative.chunks_mut(size));
        let heads = states.zip(GridMut::new(gate, self.shape.heads * d).split_cols(d)).enumerate();
        engine.for_each(heads, |worker, (number, ((committed, state), (_, gate)))| {
            let head = Head { layer: self, backend, number, inputs };
            head.run((!in_place).then_some(committed), state, &mut worker.floats, gate);
        });
    }
}

/// One head's share of a call, which one thread runs.
struct Head<'a> {
    layer: &'a Kda,
    backend: Backend,
    number: usize,
    inputs: KdaInputs<'a>,
}

impl Head<'_> {
    /// Advances the head's `state` by every token. With `start`, the first token reads that state
    /// instead.
    fn run(
        &self,
        start: Option<&[f32]>,
        state: &mut [f32],
        mut scratch: &mut [f32],
        mut gate: GridMut,
    ) {
        let (Kda { shape, convolutions, weights }, backend) = (self.layer, self.backend);
        let d = shape.head_dim;
        let (matrix, windows) = state.split_at_mut(d * d);
        let mut start = start.map(|start| {
            windows.copy_from_slice(&start[d * d..]);
            &start[..d * d]
        });
        let [q, k, v, decay, out] =
            [d; 5].map(|len| scratch.split_off_mut(..len).expect("counted by `worker_floats`"));
        for token in 0..gate.rows() {
            backend.vectorize(
                #[inline(always)]
                || {
                    for (which, out) in [&mut *q, &mut *k, &mut *v].into_iter().enumerate() {
                        let size = windows.len() / 3;
                        let input = self.channels(self.inputs.qkv[which], token);
                        let window = &mut windows[which * size..][..size];
                        convolutions[which].step(self.number * d, input, window, out);
                    }
                    self.decay(token, decay);
                },
            );
            normalize(backend, q, k);
            let beta = sigmoid(self.inputs.beta[token * shape.heads + self.number]);
            let inputs = DeltaRuleInputs { q, k, v, decay, beta };
            backend.delta_rule_step(start.take(), matrix, inputs, out);
            backend.rms_norm(out, &weights.norm, weights.epsilon);
            backend.sigmoid_gate(out, gate.row(token));
            gate.row(token).copy_from_slice(out);
        }
    }

    /// This head's channels in one row of a `[rows, C]` array.
    #[inline(always)]
    fn channels<'a>(&self, all: &'a [f32], row: usize) -> &'a [f32] {
        let KdaShape { heads, head_dim, .. } = self.layer.shape;
        &all[(row * heads + self.number) * head_dim..][..head_dim]
    }

    /// The factor by which each key channel's memory fades at this token.
    #[inline(always)]
    fn decay(&self, token: usize, out: &mut [f32]) {
        let weights = &self.layer.weights;
        let rate = exp(weights.log_rates[self.number]);
        let z = self
            .channels(self.inputs.decay, token)
            .iter()
            .zip(self.channels(&weights.decay_bias, 0));
        match weights.lower_bound {
            Some(bound) => {
                for (out, (z, bias)) in out.iter_mut().zip(z) {
                    *out = exp(bound * sigmoid(rate * (z + bias)));
                }
            }
            None => {
                for (out, (z, bias)) in out.iter_mut().zip(z) {
                    *out = exp(-rate * softplus(z + bias));
                }
            }
        }
    }
}
