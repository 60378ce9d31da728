//! Gated DeltaNet.

use waste_attn::{DeltaNetInputs, DeltaNetShape, DeltaNetWeights, KdaState};
use waste_format::model as spec;
use waste_kernels::Engine;

use super::{DraftOutcome, span};
use crate::compute::{Arena, Context, Phase, ScratchSizes};
use crate::network::batch::Batch;
use crate::state::Part;
use crate::weights::trunk::{TrunkLoader, Weight};
use crate::{Error, Result};

/// Gated DeltaNet, bound to its weights.
pub(crate) struct DeltaNet {
    core: waste_attn::DeltaNet,
    shape: DeltaNetShape,
    projections: Projections,
    widths: [usize; 4],
    out: Weight,
}

/// The projections of the input, as each [`spec::DeltaNetLayout`] lists them.
enum Projections {
    Separate(Box<[Weight; 4]>),
    ByKeyHead(Box<[Weight; 2]>),
}

pub(super) fn shape(net: &spec::DeltaNet) -> DeltaNetShape {
    let &spec::DeltaNet { key_heads, key_dim, value_heads, value_dim, conv_kernel: taps, .. } = net;
    DeltaNetShape { key_heads, key_dim, value_heads, value_dim, taps }
}

/// The width of each projection. It is 0 for those that the layout lacks.
pub(super) fn widths(net: &spec::DeltaNet) -> [usize; 4] {
    std::array::from_fn(|number| net.projections.get(number).map_or(0, spec::Tensor::rows))
}

/// The lengths of the projections, of the core's scratch memory and of the heads' outputs.
fn buffers(shape: DeltaNetShape, widths: [usize; 4], tokens: usize) -> [usize; 6] {
    let [first, second, third, fourth] = widths.map(|width| tokens * width);
    let heads = tokens * shape.value_heads * shape.value_dim;
    [first, second, third, fourth, shape.scratch_floats(tokens), heads]
}

pub(super) fn reserve(net: &spec::DeltaNet, sizes: &mut ScratchSizes) {
    sizes.arena(buffers(shape(net), widths(net), sizes.tokens));
    sizes.worker(shape(net).worker_floats(), 0);
}

impl DeltaNet {
    pub(super) fn bind(
        net: &spec::DeltaNet,
        epsilon: f32,
        loader: &mut TrunkLoader,
    ) -> Result<Self> {
        let weights = DeltaNetWeights {
            convolution: loader.vector(&net.conv)?,
            decay_bias: loader.vector(&net.dt_bias)?,
            log_rates: loader.vector(&net.a_log)?,
            norm: loader.vector(&net.out_norm)?,
            epsilon,
        };
        let matrix = |number: usize| loader.matrix(&net.projections[number]);
        let projections = match net.layout {
            spec::DeltaNetLayout::Separate => {
                Projections::Separate([0, 1, 2, 3].map(matrix).into())
            }
            spec::DeltaNetLayout::ByKeyHead => Projections::ByKeyHead([0, 1].map(matrix).into()),
            other => return Err(Error::unsupported("layout of Gated DeltaNet", &other)),
        };
        Ok(Self {
            core: waste_attn::DeltaNet::new(shape(net), weights)
                .with_sigmoid_gate(net.has_sigmoid_gate),
            shape: shape(net),
            projections,
            widths: widths(net),
            out: loader.matrix(&net.out),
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
        let [first, second, third, fourth, scratch, heads] =
            arena.take(buffers(self.shape, self.widths, cx.tokens));
        match &self.projections {
            Projections::Separate(weights) => {
                let [qkv, z, b, a] = &**weights;
                cx.project(x, [(qkv, first), (z, second), (b, third), (a, fourth)]);
            }
            Projections::ByKeyHead(weights) => {
                let [qkvz, ba] = &**weights;
                cx.project(x, [(qkvz, first), (ba, second)]);
            }
        }
        let projected = [&*first, second, third, fourth];
        batch.record(&projected);
        batch.for_states(layer, |rows, state| {
            let state = state.recurrent(Part::Attention);
            let own = std::array::from_fn(|part| &projected[part][span(&rows, self.widths[part])]);
            let heads = &mut heads[span(&rows, self.shape.value_heads * self.shape.value_dim)];
            self.core.forward(cx.engine, state, self.inputs(own), scratch, heads);
            let multiply_adds = 4 * heads.len() * self.shape.key_dim;
            cx.profiler.count(Phase::Attention, 4 * self.shape.state_floats(), multiply_adds);
        });
        cx.profiler.lap(Phase::Attention);
        cx.project(heads, [(&self.out, out)]);
    }

    /// Rolls `state` back, and advances it by the tokens of a draft that stand. Their projections are
    /// taken from the front of `replay_log`.
    pub(super) fn replay(
        &self,
        engine: &mut Engine,
        state: &mut KdaState,
        replay_log: &mut &[f32],
        outcome: DraftOutcome,
        arena: &mut Arena,
    ) {
        let projected = outcome.take_kept(replay_log, self.widths);
        let [.., scratch, unused] = arena.take(buffers(self.shape, self.widths, outcome.kept));
        state.roll_back();
        self.core.forward(engine, state, self.inputs(projected), scratch, unused);
    }

    /// Names the results of the projections.
    fn inputs<'a>(&self, projected: [&'a [f32]; 4]) -> DeltaNetInputs<'a> {
        match (&self.projections, projected) {
            (Projections::Separate(_), [qkv, z, b, a]) => DeltaNetInputs::Separate { qkv, z, b, a },
            (Projections::ByKeyHead(_), [qkvz, ba, ..]) => DeltaNetInputs::ByKeyHead { qkvz, ba },
        }
    }
}
