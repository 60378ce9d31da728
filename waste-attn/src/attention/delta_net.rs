//! Gated DeltaNet: a short convolution, then a gated linear recurrence for each value head.
//!
//! Several value heads share one key head. So a call first prepares each key head's queries and keys,
//! and then runs the value heads, each as a task of its own.

use waste_kernels::math::{exp, sigmoid, softplus};
use waste_kernels::{Activation, Backend, DeltaRuleInputs, Engine, GridMut};

use super::linear::{Convolution, normalize};
use crate::state::{KdaState, Update};

/// The dimensions of a Gated DeltaNet layer.
#[derive(Clone, Copy, Debug)]
pub struct DeltaNetShape {
    /// The number of heads of queries and keys.
    pub key_heads: usize,
    /// The width of a query and of a key.
    pub key_dim: usize,
    /// The number of heads of values. Each key head serves an equal run of them.
    pub value_heads: usize,
    /// The width of a value.
    pub value_dim: usize,
    /// The kernel size of the convolution.
    pub taps: usize,
}

impl DeltaNetShape {
    /// The floats that its state holds: the committed state and the tentative one.
    pub fn state_floats(&self) -> usize {
        2 * (self.value_heads * self.value_head_floats() + self.key_heads * self.key_head_floats())
    }

    /// The floats that each worker of the engine needs.
    pub fn worker_floats(&self) -> usize {
        self.key_dim + 2 * self.value_dim
    }

    /// The floats of scratch memory that a call with so many tokens needs.
    pub fn scratch_floats(&self, tokens: usize) -> usize {
        tokens * 2 * self.all_keys()
    }

    /// The size of a value head's state: its matrix, and then its convolution's earlier inputs.
    fn value_head_floats(&self) -> usize {
        self.value_dim * (self.key_dim + self.taps - 1)
    }

    /// The size of a key head's state: the earlier inputs of its queries, then those of its keys.
    fn key_head_floats(&self) -> usize {
        2 * self.key_dim * (self.taps - 1)
    }

    /// The value heads that share a key head.
    fn group(&self) -> usize {
        self.value_heads / self.key_heads
    }

    fn all_keys(&self) -> usize {
        self.key_heads * self.key_dim
    }

    fn all_values(&self) -> usize {
        self.value_heads * self.value_dim
    }
}

/// The weights of a Gated DeltaNet layer other than its projections.
#[derive(Clone, Debug)]
pub struct DeltaNetWeights {
    /// The convolution kernels, `[channels, taps]`, of all queries, then all keys, then all values.
    /// The last tap is the current token's.
    pub convolution: Vec<f32>,
    /// The bias of each value head's decay.
    pub decay_bias: Vec<f32>,
    /// The logarithm of each value head's decay rate `A`. The state fades by
    /// `exp(−A · softplus(a + bias))`.
    pub log_rates: Vec<f32>,
    /// The weight of the norm of each head's output, `[value_dim]`.
    pub norm: Vec<f32>,
    /// That norm's epsilon.
    pub epsilon: f32,
}

/// The projections of some tokens, each with a row for every token.
///
/// `q`, `k` and `v` are given before their convolution. `z` is the output gate before its activation, `b`
/// the update strength before its sigmoid, and `a` the decay before its bias.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum DeltaNetInputs<'a> {
    /// Four projections, each with its heads in order.
    Separate {
        /// All queries, then all keys, then all values.
        qkv: &'a [f32],
        /// As many numbers as the values.
        z: &'a [f32],
        /// One number for each value head.
        b: &'a [f32],
        /// One number for each value head.
        a: &'a [f32],
    },
    /// Two projections, which keep together all that belongs to a key head.
    ByKeyHead {
        /// For each key head: its query, its key, its value heads' `v`, and their `z`.
        qkvz: &'a [f32],
        /// For each key head: its value heads' `b`, and their `a`.
        ba: &'a [f32],
    },
}

/// One of the six inputs, wherever it lies in its projection.
#[derive(Clone, Copy)]
struct Input<'a> {
    /// Starts at the first token's first head.
    floats: &'a [f32],
    token_stride: usize,
    key_head_stride: usize,
}

impl<'a> Input<'a> {
    /// The floats from those of `key_head` on.
    #[inline(always)]
    fn at(&self, token: usize, key_head: usize) -> &'a [f32] {
        &self.floats[token * self.token_stride + key_head * self.key_head_stride..]
    }
}

impl<'a> DeltaNetInputs<'a> {
    /// Finds `q`, `k`, `v`, `z`, `b` and `a`.
    fn locate(self, shape: &DeltaNetShape) -> [Input<'a>; 6] {
        let (key, group, values) = (shape.key_dim, shape.group(), shape.group() * shape.value_dim);
        let input =
            |floats, token_stride, key_head_stride| Input { floats, token_stride, key_head_stride };
        match self {
            Self::Separate { qkv, z, b, a } => {
                let (keys, row) = (shape.all_keys(), 2 * shape.all_keys() + shape.all_values());
                [
                    input(qkv, row, key),
                    input(&qkv[keys..], row, key),
                    input(&qkv[2 * keys..], row, values),
                    input(z, shape.all_values(), values),
                    input(b, shape.value_heads, group),
                    input(a, shape.value_heads, group),
                ]
            }
            Self::ByKeyHead { qkvz, ba } => {
                let part = |floats, stride| input(floats, shape.key_heads * stride, stride);
                let [q, k, v, z] = [0, key, 2 * key, 2 * key + values]
                    .map(|start| part(&qkvz[start..], 2 * (key + values)));
                [q, k, v, z, part(ba, 2 * group), part(&ba[group..], 2 * group)]
            }
        }
    }
}

/// A Gated DeltaNet layer.
#[derive(Clone, Debug)]
pub struct DeltaNet {
    shape: DeltaNetShape,
    convolution: Convolution,
    /// The other weights.
    weights: DeltaNetWeights,
    has_sigmoid_gate: bool,
}

impl DeltaNet {
    /// Panics if a length does not fit `shape`.
    pub fn new(shape: DeltaNetShape, mut weights: DeltaNetWeights) -> Self {
        let heads = shape.value_heads;
        assert!(heads.is_multiple_of(shape.key_heads) && weights.norm.len() == shape.value_dim);
        assert!(weights.decay_bias.len() == heads && weights.log_rates.len() == heads);
        let channels = 2 * shape.all_keys() + shape.all_values();
        let convolution =
            Convolution::new(&std::mem::take(&mut weights.convolution), channels, shape.taps);
        Self { shape, convolution, weights, has_sigmoid_gate: false }
    }

    /// Sets whether the outputs are gated by `σ(z)`, and not by `silu(z)`.
    pub fn with_sigmoid_gate(self, has_sigmoid_gate: bool) -> Self {
        Self { has_sigmoid_gate, ..self }
    }

    /// The state before the first token, unless the system refuses the memory.
    ///
    /// For each value head it has the matrix and the earlier inputs of the values. Then, for each key
    /// head, it has the earlier inputs of the queries and those of the keys. Inputs are oldest first.
    pub fn state(&self) -> Option<KdaState> {
        KdaState::zeros(self.shape.state_floats() / 2)
    }

    /// Advances `state` by the tokens, and writes their gated outputs to `out`, which is
    /// `[tokens, value_heads · value_dim]`.
    pub fn forward(
        &self,
        engine: &mut Engine,
        state: &mut KdaState,
        inputs: DeltaNetInputs,
        scratch: &mut [f32],
        out: &mut [f32],
    ) {
        if out.is_empty() {
            return;
        }
        let (shape, out) = (&self.shape, GridMut::new(out, self.shape.all_values()));
        let call = Call { layer: self, backend: engine.backend(), inputs: inputs.locate(shape) };
        let Update { committed, tentative, in_place } = state.start_update();
        let (value_size, key_size) = (shape.value_head_floats(), shape.key_head_floats());
        let (value_states, mut key_states) = tentative.split_at_mut(shape.value_heads * value_size);
        let (value_starts, key_starts) = committed.split_at(value_states.len());

        let prepared = &mut scratch[..shape.scratch_floats(out.rows())];
        let per_head = prepared.len() / shape.key_heads;
        // A convolution of one tap has no state, which `chunks_mut` could not share out.
        let windows = std::iter::from_fn(|| key_states.split_off_mut(..key_size));
        let key_heads = prepared.chunks_mut(per_head).zip(windows).enumerate();
        engine.for_each(key_heads, |_, (head, (prepared, windows))| {
            if !in_place {
                windows.copy_from_slice(&key_starts[head * key_size..][..key_size]);
            }
            call.prepare_key_head(head, windows, prepared);
        });

        let states = value_starts.chunks(value_size).zip(value_states.chunks_mut(value_size));
        let value_heads = states.zip(out.split_cols(shape.value_dim)).enumerate();
        engine.for_each(value_heads, |worker, (head, ((start, state), (_, out)))| {
            let prepared = &prepared[head / shape.group() * per_head..][..per_head];
            let start = (!in_place).then_some(start);
            call.run_value_head(head, prepared, start, state, &mut worker.floats, out);
        });
    }
}

/// What all tasks of a call share.
struct Call<'a> {
    layer: &'a DeltaNet,
    backend: Backend,
    inputs: [Input<'a>; 6],
}

impl Call<'_> {
    /// Writes each token's query and key to `prepared`, convolved and scaled.
    fn prepare_key_head(&self, head: usize, windows: &mut [f32], prepared: &mut [f32]) {
        let (DeltaNet { shape, convolution, .. }, [raw_q, raw_k, ..]) = (self.layer, self.inputs);
        let (d, first) = (shape.key_dim, head * shape.key_dim);
        let (q_window, k_window) = windows.split_at_mut(windows.len() / 2);
        for (token, both) in prepared.chunks_exact_mut(2 * d).enumerate() {
            let (q, k) = both.split_at_mut(d);
            let (raw_q, raw_k) = (&raw_q.at(token, head)[..d], &raw_k.at(token, head)[..d]);
            self.backend.vectorize(
                #[inline(always)]
                || {
                    convolution.step(first, raw_q, q_window, q);
                    convolution.step(shape.all_keys() + first, raw_k, k_window, k);
                },
            );
            normalize(self.backend, q, k);
        }
    }

    /// Advances the head's `state` by every token, whose queries and keys are in `prepared`. With
    /// `start`, the first token reads that state instead.
    fn run_value_head(
        &self,
        head: usize,
        prepared: &[f32],
        start: Option<&[f32]>,
        state: &mut [f32],
        mut scratch: &mut [f32],
        mut out: GridMut,
    ) {
        let (DeltaNet { shape, convolution, weights, .. }, backend) = (self.layer, self.backend);
        let (key_dim, d, [_, _, raw_v, z, b, a]) = (shape.key_dim, shape.value_dim, self.inputs);
        let (key_head, member) = (head / shape.group(), head % shape.group());
        let (matrix, window) = state.split_at_mut(key_dim * d);
        let mut start = start.map(|start| {
            window.copy_from_slice(&start[key_dim * d..]);
            &start[..key_dim * d]
        });
        let [v, recalled, decay] = [d, d, key_dim]
            .map(|len| scratch.split_off_mut(..len).expect("counted by `worker_floats`"));
        let (rate, bias) = (exp(weights.log_rates[head]), weights.decay_bias[head]);
        for (token, both) in prepared.chunks_exact(2 * key_dim).enumerate() {
            let (out, (q, k)) = (out.row(token), both.split_at(key_dim));
            let [raw_v, z] = [raw_v, z].map(|x| &x.at(token, key_head)[member * d..][..d]);
            let [b, a] = [b, a].map(|x| x.at(token, key_head)[member]);
            backend.vectorize(
                #[inline(always)]
                || {
                    convolution.step(2 * shape.all_keys() + head * d, raw_v, window, v);
                    decay.fill(exp(-rate * softplus(a + bias)));
                },
            );
            let inputs = DeltaRuleInputs { q, k, v, decay, beta: sigmoid(b) };
            backend.delta_rule_step(start.take(), matrix, inputs, recalled);
            backend.rms_norm(recalled, &weights.norm, weights.epsilon);
            if self.layer.has_sigmoid_gate {
                out.copy_from_slice(recalled);
                backend.sigmoid_gate(out, z);
            } else {
                out.copy_from_slice(z);
                backend.activate(Activation::Silu, out, recalled);
            }
        }
    }
}
