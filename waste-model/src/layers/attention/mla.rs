//! Multi-head latent attention between its projections.

use waste_format::model as spec;

use super::{State, pairs, span};
use crate::Result;
use crate::batch::{Batch, Context};
use crate::profile::Phase;
use crate::scratch::{Arena, Needs};
use crate::trunk::{Binder, Weight};

pub(crate) struct Mla {
    pub(super) core: waste_attn::Mla,
    /// The first factor of the query projection and its norm, if that has two.
    q_a: Option<(Weight, Vec<f32>)>,
    q: Weight,
    latent: Weight,
    latent_norm: Vec<f32>,
    epsilon: f32,
    keys_and_values: Weight,
    gate: Option<Weight>,
    out: Weight,
}

pub(super) fn core(mla: &spec::Mla) -> waste_attn::Mla {
    waste_attn::Mla {
        heads: mla.heads,
        rank: mla.kv_rank,
        own_dim: mla.nope_dim,
        shared_dim: mla.rope_dim,
        value_dim: mla.v_dim,
    }
}

fn buffers(core: &waste_attn::Mla, q_rank: usize, tokens: usize) -> [usize; 6] {
    let (q, values) = (core.heads * (core.own_dim + core.shared_dim), core.heads * core.value_dim);
    let [q_low, q, latents, values] =
        [q_rank, q, core.position_floats(), values].map(|w| tokens * w);
    [q_low, q, latents, values, values, core.scratch_floats(tokens)]
}

pub(super) fn needs(mla: &spec::Mla, needs: &mut Needs) {
    let (core, q_rank) = (core(mla), mla.q_a.as_ref().map_or(0, |q_a| q_a.proj.rows()));
    needs.arena(buffers(&core, q_rank, needs.tokens));
    needs.worker(core.worker_floats(), core.worker_operand_bytes());
}

impl Mla {
    pub(super) fn bind(mla: &spec::Mla, binder: &mut Binder) -> Result<Self> {
        Ok(Self {
            core: core(mla),
            q_a: match &mla.q_a {
                Some(q_a) => Some((binder.matrix(&q_a.proj), binder.vector(&q_a.norm)?)),
                None => None,
            },
            q: binder.matrix(&mla.q),
            latent: binder.matrix(&mla.kv_a),
            latent_norm: binder.vector(&mla.kv_norm)?,
            epsilon: mla.norm_eps,
            keys_and_values: binder.matrix(&mla.kv_b),
            gate: mla.gate.as_ref().map(|tensor| binder.matrix(tensor)),
            out: binder.matrix(&mla.out),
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
        let (core, q_rank) = (&self.core, self.q_a.as_ref().map_or(0, |(q_a, _)| q_a.rows()));
        let [q_low, q, latents, values, gate, scratch] =
            arena.take(buffers(core, q_rank, cx.tokens));
        if let Some((q_a, norm)) = &self.q_a {
            cx.project(x, [(q_a, q_low), (&self.latent, latents)]);
            cx.normalize(q_low, norm, self.epsilon);
            cx.project(q_low, [(&self.q, q)]);
        } else {
            cx.project(x, [(&self.q, q), (&self.latent, latents)]);
        }
        cx.normalize(latents, &self.latent_norm, self.epsilon);

        let (projection, width) = (cx.trunk.matrix(&self.keys_and_values), core.position_floats());
        batch.for_states(layer, |rows, state| {
            let State::History(history) = state else { unreachable!("this layer made the state") };
            let inputs = [&q[span(&rows, self.q.rows())], &latents[span(&rows, width)]];
            let values = &mut values[span(&rows, self.out.cols())];
            let method = cx.arithmetic.method(rows.len());
            core.forward(cx.engine, history, (projection, method), inputs, scratch, values);
            let scores = core.heads * pairs(rows.len(), history.positions());
            cx.clock.count(
                Phase::Attention,
                4 * width * history.positions(),
                scores * (width + core.rank),
            );
            cx.clock.count_product(Phase::Attention, &projection, rows.len());
        });
        cx.clock.lap(Phase::Attention);

        if let Some(to_gate) = &self.gate {
            let backend = cx.engine.backend();
            cx.project(x, [(to_gate, gate)]);
            cx.zip_rows(values, gate, |values, gate| backend.sigmoid_gate(values, gate));
        }
        cx.project(values, [(&self.out, out)]);
    }
}
