//! Multi-head latent attention.

use waste_format::model as spec;

use super::indexer::{self, Indexer, IndexerInputs};
use super::{AttentionScratch, pairs, rope, span};
use crate::Result;
use crate::compute::{Context, Phase, ScratchSizes};
use crate::network::batch::{Batch, segment_tokens};
use crate::network::norm::RmsNorm;
use crate::state::{LayerShape, Part, PartShape};
use crate::weights::trunk::{TrunkLoader, Weight};

/// Multi-head latent attention, bound to its weights.
pub(crate) struct Mla {
    core: waste_attn::Mla,
    /// The first factor of the query projection and its norm, if that has two.
    q_a: Option<(Weight, RmsNorm)>,
    q: Weight,
    latent: Weight,
    latent_norm: RmsNorm,
    rope: Option<waste_attn::Rope>,
    score_factor: f32,
    keys_and_values: Weight,
    gate: Option<Weight>,
    out: Weight,
    indexer: Option<Indexer>,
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

/// If there is an indexer, it borrows `indexer_floats` of the last buffer before the attention does.
fn buffers(
    core: &waste_attn::Mla,
    q_rank: usize,
    tokens: usize,
    indexer_floats: Option<usize>,
) -> [usize; 6] {
    let (q, values) = (core.heads * (core.own_dim + core.shared_dim), core.heads * core.value_dim);
    let [q_low, q, latents, values] =
        [q_rank, q, core.position_floats(), values].map(|w| tokens * w);
    let scratch = match indexer_floats {
        Some(floats) => floats.max(core.sparse_scratch_floats(tokens)),
        None => core.scratch_floats(tokens),
    };
    [q_low, q, latents, values, values, scratch]
}

pub(super) fn reserve(mla: &spec::Mla, sizes: &mut ScratchSizes) {
    let (core, q_rank) = (core(mla), mla.q_a.as_ref().map_or(0, |q_a| q_a.proj.rows()));
    let indexer_floats = mla.indexer.as_ref().map(|indexer| indexer::reserve(indexer, sizes));
    sizes.arena(buffers(&core, q_rank, sizes.tokens, indexer_floats));
    let floats =
        if mla.indexer.is_some() { core.sparse_worker_floats() } else { core.worker_floats() };
    sizes.worker(floats, core.worker_operand_bytes());
}

pub(super) fn state(mla: &spec::Mla, shape: &mut LayerShape) {
    shape.own(Part::Attention, PartShape::KvCache(core(mla).kv_shape()));
    mla.indexer.iter().for_each(|indexer| indexer::state(indexer, shape));
}

impl Mla {
    pub(super) fn bind(mla: &spec::Mla, loader: &mut TrunkLoader) -> Result<Self> {
        Ok(Self {
            core: core(mla),
            q_a: match &mla.q_a {
                Some(q_a) => Some((
                    loader.matrix(&q_a.proj),
                    RmsNorm::bind(&q_a.norm, mla.norm_eps, loader)?,
                )),
                None => None,
            },
            q: loader.matrix(&mla.q),
            latent: loader.matrix(&mla.kv_a),
            latent_norm: RmsNorm::bind(&mla.kv_norm, mla.norm_eps, loader)?,
            rope: mla.rope.as_ref().map(rope),
            score_factor: mla.score_factor,
            keys_and_values: loader.matrix(&mla.kv_b),
            gate: mla.gate.as_ref().map(|tensor| loader.matrix(tensor)),
            out: loader.matrix(&mla.out),
            indexer: mla.indexer.as_ref().map(|own| Indexer::bind(own, loader)).transpose()?,
        })
    }

    pub(super) fn forward(
        &self,
        cx: &mut Context,
        batch: &mut Batch,
        layer: usize,
        x: &[f32],
        AttentionScratch { arena, choice }: AttentionScratch,
        out: &mut [f32],
    ) {
        let (core, q_rank) = (&self.core, self.q_a.as_ref().map_or(0, |(q_a, _)| q_a.rows()));
        let indexer_floats = self.indexer.as_ref().map(|indexer| indexer.scratch_floats(cx.tokens));
        let [q_low, q, latents, values, gate, scratch] =
            arena.take(buffers(core, q_rank, cx.tokens, indexer_floats));
        if let Some((q_a, norm)) = &self.q_a {
            cx.project(x, [(q_a, q_low), (&self.latent, latents)]);
            norm.apply_to_rows(cx, q_low);
            cx.project(q_low, [(&self.q, q)]);
        } else {
            cx.project(x, [(&self.q, q), (&self.latent, latents)]);
        }
        self.latent_norm.apply_to_rows(cx, latents);
        if self.score_factor != 1.0 {
            let backend = cx.engine.backend();
            cx.engine.for_rows(q, self.q.rows(), |_, q| backend.scale(q, self.score_factor));
        }
        if let Some(indexer) = &self.indexer {
            indexer.choose(cx, batch, layer, IndexerInputs { x, q_latent: q_low }, scratch, choice);
        }

        let (projection, width) = (cx.trunk.matrix(&self.keys_and_values), core.position_floats());
        let (spans, singles) = (batch.spans, batch.singles());
        if singles > 0 {
            let rows = 0..singles;
            let (q, latents) =
                (&mut q[span(&rows, self.q.rows())], &mut latents[span(&rows, width)]);
            if let Some(rope) = &self.rope {
                let tokens = q.chunks_mut(self.q.rows()).zip(latents.chunks_mut(width));
                for ((q, latent), single) in tokens.zip(spans) {
                    core.rotate(cx.engine, rope, batch.position(single.segment, 0), q, latent);
                }
            }
            let (values, method) = (&mut values[span(&rows, self.out.cols())], cx.method());
            let inputs = waste_attn::MlaInputs { q, latents, projection, method };
            let states = batch.single_states(layer, singles);
            let caches = states.map(|mut state| state.kv_cache(Part::Attention));
            match &self.indexer {
                Some(indexer) => {
                    let caches =
                        caches.zip(rows.map(|row| indexer.chosen(choice, &(row..row + 1))));
                    core.attend_each_sparse(cx.engine, caches, inputs, scratch, values);
                }
                None => core.attend_each(cx.engine, caches, inputs, scratch, values),
            }
        }
        batch.for_histories(layer, |rows, state| {
            let in_integers = self.indexer.is_none()
                && cx.arithmetic.attends_in_integers(segment_tokens(spans, rows.start));
            let history = state.kv_cache(Part::Attention);
            let (q, latents) =
                (&mut q[span(&rows, self.q.rows())], &mut latents[span(&rows, width)]);
            let is_done = rows.start < singles;
            if let Some(rope) = self.rope.as_ref().filter(|_| !is_done) {
                core.rotate(cx.engine, rope, history.positions(), q, latents);
            }
            let values = &mut values[span(&rows, self.out.cols())];
            let method = cx.arithmetic.method(rows.len());
            let inputs = waste_attn::MlaInputs { q, latents, projection, method };
            let (pairs, read) = if let Some(indexer) = &self.indexer {
                let chosen = indexer.chosen(choice, &rows);
                if !is_done {
                    core.attend_sparse(cx.engine, history, inputs, chosen, scratch, values);
                }
                indexer.pairs_and_positions(rows.len(), history.positions())
            } else {
                match in_integers {
                    _ if is_done => {}
                    true => core.prefill(cx.engine, history, inputs, scratch, values),
                    false => core.attend(cx.engine, history, inputs, scratch, values),
                }
                (pairs(rows.len(), history.positions()), history.positions())
            };
            let multiply_adds = core.heads * pairs * (width + core.rank);
            cx.profiler.count_attention(
                history.position_bytes() * read,
                multiply_adds,
                in_integers,
            );
            cx.profiler.count_product(Phase::Attention, &projection, rows.len());
        });
        cx.profiler.lap(Phase::Attention);

        if let Some(to_gate) = &self.gate {
            let backend = cx.engine.backend();
            cx.project(x, [(to_gate, gate)]);
            cx.zip_rows(values, gate, |values, gate| backend.sigmoid_gate(values, gate));
        }
        cx.project(values, [(&self.out, out)]);
    }
}
