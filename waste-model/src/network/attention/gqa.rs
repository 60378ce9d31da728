//! Grouped-query attention.

use waste_attn::{GqaInputs, SparseGqa, SparseGqaInputs};
use waste_format::model as spec;
use waste_kernels::Engine;

use super::indexer::{self, Indexer, IndexerInputs};
use super::{AttentionScratch, rope, span};
use crate::compute::{Context, Phase, ScratchSizes};
use crate::network::batch::{Batch, segment_tokens};
use crate::network::norm::RmsNorm;
use crate::state::{LayerShape, Part, PartShape, PartState};
use crate::weights::trunk::{TrunkLoader, Weight};
use crate::{Error, Result};

/// The threads take single tokens whole only if each thread gets at least this many shares of the work.
const SHARES_PER_THREAD: usize = 4;

/// Grouped-query attention, bound to its weights.
pub(crate) struct Gqa {
    core: Core,
    qkv: [Weight; 3],
    qkv_bias: Option<[Vec<f32>; 3]>,
    /// The norms of the queries and of the keys.
    qk_norm: Option<[RmsNorm; 2]>,
    /// The width of a head, if a gate of that width follows each head's query.
    gated_head: Option<usize>,
    out: Weight,
    out_bias: Option<Vec<f32>>,
}

/// What lies between the projections.
enum Core {
    /// `window` is the most positions that a token sees, if there is a limit.
    Dense {
        core: waste_attn::Gqa,
        window: Option<usize>,
    },
    Sparse {
        core: SparseGqa,
        indexer: Box<Indexer>,
    },
}

pub(super) fn core(gqa: &spec::Gqa) -> waste_attn::Gqa {
    waste_attn::Gqa::new(gqa.heads, gqa.kv_heads, gqa.head_dim, gqa.rope_theta, gqa.scale)
        .with_rope(rope(&gqa.rope))
}

pub(super) fn reserve(gqa: &spec::Gqa, sizes: &mut ScratchSizes) {
    let ungated = if gqa.has_output_gate { gqa.out.cols() } else { 0 };
    let widths = [gqa.q.rows(), gqa.k.rows(), gqa.v.rows(), ungated];
    let [q, k, v, ungated] = widths.map(|width| sizes.tokens * width);
    let (scratch, worker_floats) = match &gqa.indexer {
        Some(indexer) => {
            let (core, floats) = (SparseGqa::new(core(gqa)), indexer::reserve(indexer, sizes));
            (core.scratch_floats(sizes.tokens).max(floats), core.worker_floats())
        }
        None => (core(gqa).scratch_floats(), core(gqa).worker_floats()),
    };
    sizes.arena([q, k, v, ungated, scratch]);
    sizes.worker(worker_floats, 0);
}

pub(super) fn state(gqa: &spec::Gqa, shape: &mut LayerShape) {
    let kv = core(gqa).kv_shape();
    let cache = match (&gqa.indexer, gqa.window) {
        (Some(_), _) => PartShape::KvCache(SparseGqa::new(core(gqa)).kv_shape()),
        (None, Some(window)) => PartShape::Window { kv, window },
        (None, None) => PartShape::KvCache(kv),
    };
    shape.own(Part::Attention, cache);
    gqa.indexer.iter().for_each(|indexer| indexer::state(indexer, shape));
}

impl Gqa {
    pub(super) fn bind(gqa: &spec::Gqa, epsilon: f32, loader: &mut TrunkLoader) -> Result<Self> {
        let qkv = [&gqa.q, &gqa.k, &gqa.v].map(|tensor| loader.matrix(tensor));
        let qkv_bias = match &gqa.qkv_bias {
            Some([q, k, v]) => Some([loader.vector(q)?, loader.vector(k)?, loader.vector(v)?]),
            None => None,
        };
        let norm = |weight| RmsNorm::bind(weight, epsilon, loader);
        let qk_norm = match &gqa.qk_norm {
            Some(weights) => Some([norm(&weights.q)?, norm(&weights.k)?]),
            None => None,
        };
        let core = match &gqa.sinks {
            Some(sinks) => core(gqa).with_sinks(loader.vector(sinks)?),
            None => core(gqa),
        };
        Ok(Self {
            core: match (&gqa.indexer, gqa.window) {
                (None, window) => Core::Dense { core, window },
                (Some(indexer), None) => Core::Sparse {
                    core: SparseGqa::new(core),
                    indexer: Indexer::bind(indexer, loader)?.into(),
                },
                (Some(indexer), Some(_)) => {
                    return Err(Error::unsupported("indexer in a sliding window", &indexer.kind));
                }
            },
            qkv,
            qkv_bias,
            qk_norm,
            gated_head: gqa.has_output_gate.then_some(gqa.head_dim),
            out: loader.matrix(&gqa.out),
            out_bias: gqa.out_bias.as_ref().map(|bias| loader.vector(bias)).transpose()?,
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
        let ([to_q, to_k, to_v], width) = (&self.qkv, self.out.cols());
        let widths = [to_q.rows(), to_k.rows(), to_v.rows(), to_q.rows() - width];
        let [q, k, v, ungated] = widths.map(|width| cx.tokens * width);
        let scratch = match &self.core {
            Core::Dense { core, .. } => core.scratch_floats(),
            Core::Sparse { core, indexer } => {
                core.scratch_floats(cx.tokens).max(indexer.scratch_floats(cx.tokens))
            }
        };
        let [projected, k, v, ungated, scratch] = arena.take([q, k, v, ungated, scratch]);
        cx.project(x, [(to_q, projected), (to_k, k), (to_v, v)]);
        for (rows, bias) in [&mut *projected, k, v].into_iter().zip(self.qkv_bias.iter().flatten())
        {
            cx.add_bias(rows, bias);
        }
        let (q, gates) = match self.gated_head {
            Some(d) => {
                let query = |head: usize| &projected[2 * head * d..][..d];
                cx.engine.for_rows(ungated, d, |head, q| q.copy_from_slice(query(head)));
                (ungated, Some((&*projected, d)))
            }
            None => (projected, None),
        };
        if let Some([q_norm, k_norm]) = &self.qk_norm {
            q_norm.apply_to_heads(cx, q);
            k_norm.apply_to_heads(cx, k);
        }
        if let Core::Sparse { indexer, .. } = &self.core {
            indexer.choose(cx, batch, layer, IndexerInputs { x, q_latent: &[] }, scratch, choice);
        }
        let singles = self.attend_singles(cx.engine, batch, layer, GqaInputs { q, k, v });
        let spans = batch.spans;
        batch.for_states(layer, |rows, state| {
            let in_integers = matches!(self.core, Core::Dense { .. })
                && cx.arithmetic.attends_in_integers(segment_tokens(spans, rows.start));
            let (heads, kv) = (span(&rows, width), span(&rows, to_k.rows()));
            let (q, k, v) = (&mut q[heads], &mut k[kv.clone()], &v[kv]);
            let (first, end) = (state.first, state.first + rows.len());
            let (shape, (pairs, read)) = match &self.core {
                Core::Dense { core, window } => {
                    let inputs = GqaInputs { q, k, v };
                    let shape = match state.take(Part::Attention) {
                        PartState::KvCache(history) => {
                            match in_integers {
                                _ if rows.start < singles => {}
                                true => core.prefill(cx.engine, history, inputs),
                                false => core.attend(cx.engine, history, inputs, scratch),
                            }
                            history.shape()
                        }
                        PartState::Window(ring) => {
                            match in_integers {
                                _ if rows.start < singles => {}
                                true => core.prefill_window(cx.engine, ring, inputs),
                                false => core.attend_window(cx.engine, ring, inputs, scratch),
                            }
                            ring.shape()
                        }
                        _ => unreachable!("the layer has declared one of these"),
                    };
                    let keys_seen = |position: usize| (position + 1).min(window.unwrap_or(end));
                    (shape, ((first..end).map(keys_seen).sum(), keys_seen(first) + rows.len() - 1))
                }
                Core::Sparse { core, indexer } => {
                    let (history, inputs) =
                        (state.kv_cache(Part::Attention), SparseGqaInputs { q, k, v });
                    core.forward(
                        cx.engine,
                        history,
                        inputs,
                        indexer.chosen(choice, &rows),
                        scratch,
                    );
                    (history.shape(), indexer.pairs_and_positions(rows.len(), end))
                }
            };
            let bytes = shape.position_bytes() * read;
            cx.profiler.count_attention(bytes, 2 * width * pairs, in_integers);
        });
        cx.profiler.lap(Phase::Attention);
        if let Some((projected, d)) = gates {
            let (backend, gate) =
                (cx.engine.backend(), |head: usize| &projected[(2 * head + 1) * d..][..d]);
            cx.engine.for_rows(q, d, |head, values| backend.sigmoid_gate(values, gate(head)));
        }
        cx.project(q, [(&self.out, out)]);
        self.out_bias.iter().for_each(|bias| cx.add_bias(out, bias));
    }

    /// Attends for the [single tokens](Batch::singles) of a batch, each on one thread, and says for how
    /// many it has. It leaves them all to the whole team if one long history would hold the threads up.
    fn attend_singles(
        &self,
        engine: &mut Engine,
        batch: &mut Batch,
        layer: usize,
        GqaInputs { q, k, v }: GqaInputs,
    ) -> usize {
        let Core::Dense { core, window } = &self.core else { return 0 };
        let count = batch.singles();
        let keys = batch.spans[..count].iter().map(|span| batch.position(span.segment, 0) + 1);
        let keys = keys.map(|keys| keys.min(window.unwrap_or(keys)));
        let most = keys.clone().sum::<usize>() / (SHARES_PER_THREAD * engine.threads());
        if keys.max().is_none_or(|longest| longest > most) {
            return 0;
        }
        let (width, kv_width) = (self.out.cols(), self.qkv[1].rows());
        let rows = q.chunks_mut(width).zip(k.chunks_mut(kv_width)).zip(v.chunks(kv_width));
        let tokens = batch.single_states(layer, count).zip(rows);
        engine.for_each_alone(tokens, |engine, (mut state, ((q, k), v))| {
            match state.take(Part::Attention) {
                PartState::KvCache(history) => core.forward(engine, history, q, k, v),
                PartState::Window(ring) => core.forward_window(engine, ring, q, k, v),
                _ => unreachable!("the layer has declared one of these"),
            }
        });
        count
    }
}
