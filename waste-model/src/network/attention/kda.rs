//! Kimi Delta Attention.

use waste_attn::{KdaInputs, KdaShape, KdaState, KdaWeights};
use waste_format::model as spec;
use waste_kernels::Engine;

use super::{DraftOutcome, span};
use crate::Result;
use crate::compute::{Arena, Context, Phase, ScratchSizes};
use crate::network::batch::Batch;
use crate::state::Part;
use crate::weights::trunk::{TrunkLoader, Weight};

/// Kimi Delta Attention, bound to its weights.
pub(crate) struct Kda {
    core: waste_attn::Kda,
    shape: KdaShape,
    qkv: [Weight; 3],
    decay: [Weight; 2],
    beta: Weight,
    /// The first factor of the output gate, if that has two.
    gate_a: Option<Weight>,
    gate: Weight,
    out: Weight,
}

pub(super) fn shape(kda: &spec::Kda) -> KdaShape {
    KdaShape { heads: kda.heads, head_dim: kda.head_dim, taps: kda.conv_kernel }
}

fn buffers(shape: KdaShape, tokens: usize) -> [usize; 8] {
    let (all, one) = (shape.heads * shape.head_dim, shape.head_dim);
    [all, all, all, all, all, one, one, shape.heads].map(|width| tokens * width)
}

/// The widths of what the recurrence is given for a token: query, key, value, decay and beta.
pub(super) fn inputs(shape: KdaShape) -> [usize; 5] {
    let all = shape.heads * shape.head_dim;
    [all, all, all, all, shape.heads]
}

pub(super) fn reserve(kda: &spec::Kda, sizes: &mut ScratchSizes) {
    sizes.arena(buffers(shape(kda), sizes.tokens));
    sizes.worker(shape(kda).worker_floats(), 0);
}

impl Kda {
    pub(super) fn bind(kda: &spec::Kda, epsilon: f32, loader: &mut TrunkLoader) -> Result<Self> {
        let [q, k, v] = [&kda.q_conv, &kda.k_conv, &kda.v_conv].map(|taps| loader.vector(taps));
        let weights = KdaWeights {
            convolutions: [q?, k?, v?],
            decay_bias: loader.vector(&kda.dt_bias)?,
            log_rates: loader.vector(&kda.a_log)?,
            lower_bound: kda.gate_lower_bound,
            norm: loader.vector(&kda.out_norm)?,
            epsilon,
        };
        Ok(Self {
            core: waste_attn::Kda::new(shape(kda), weights),
            shape: shape(kda),
            qkv: [&kda.q, &kda.k, &kda.v].map(|tensor| loader.matrix(tensor)),
            decay: [&kda.decay_a, &kda.decay_b].map(|tensor| loader.matrix(tensor)),
            beta: loader.matrix(&kda.beta),
            gate_a: kda.gate_a.as_ref().map(|tensor| loader.matrix(tensor)),
            gate: loader.matrix(&kda.gate),
            out: loader.matrix(&kda.out),
        })
    }

    pub(super) fn forward(
        &self,
        cx: &mut Context,
        batch: &mut Batch,
        layer: usize,
        x: &[f32],
        arena: &mut Arena,
        out: &mut [f32],
    ) {
        let [q, k, v, decay, gate, decay_low, gate_low, beta] =
            arena.take(buffers(self.shape, cx.tokens));
        let first_gate = match &self.gate_a {
            Some(gate_a) => (gate_a, &mut *gate_low),
            None => (&self.gate, &mut *gate),
        };
        let ([to_q, to_k, to_v], [to_low, to_decay]) = (&self.qkv, &self.decay);
        cx.project(
            x,
            [(to_q, q), (to_k, k), (to_v, v), first_gate, (to_low, decay_low), (&self.beta, beta)],
        );
        cx.project(decay_low, [(to_decay, decay)]);
        if self.gate_a.is_some() {
            cx.project(gate_low, [(&self.gate, gate)]);
        }

        batch.record(&[q, k, v, decay, beta]);
        let KdaShape { heads, head_dim, .. } = self.shape;
        batch.for_states(layer, |rows, state| {
            let state = state.recurrent(Part::Attention);
            let all = || span(&rows, heads * head_dim);
            let qkv = [&q[all()], &k[all()], &v[all()]];
            let inputs = KdaInputs { qkv, decay: &decay[all()], beta: &beta[span(&rows, heads)] };
            self.core.forward(cx.engine, state, inputs, &mut gate[all()]);
            let multiply_adds = 4 * all().len() * head_dim;
            cx.profiler.count(Phase::Attention, 4 * self.shape.state_floats(), multiply_adds);
        });
        cx.profiler.lap(Phase::Attention);
        cx.project(gate, [(&self.out, out)]);
    }

    /// Rolls `state` back, and advances it by the tokens of a draft that stand. Their inputs are taken
    /// from the front of `replay_log`.
    pub(super) fn replay(
        &self,
        engine: &mut Engine,
        state: &mut KdaState,
        replay_log: &mut &[f32],
        outcome: DraftOutcome,
        arena: &mut Arena,
    ) {
        let [q, k, v, decay, beta] = outcome.take_kept(replay_log, inputs(self.shape));
        let [unused] = arena.take([q.len()]);
        unused.fill(0.0);
        state.roll_back();
        self.core.forward(engine, state, KdaInputs { qkv: [q, k, v], decay, beta }, unused);
    }
}
