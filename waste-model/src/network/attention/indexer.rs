//! The indexer of sparse MLA and sparse GQA, which chooses the positions that a token attends to.

use std::ops::Range;

use waste_attn::{IndexerState, KeyPooling, RowCache, Sparsity};
use waste_format::model as spec;

use super::{rope, span};
use crate::compute::{Context, Phase, ScratchSizes};
use crate::network::batch::Batch;
use crate::network::carried::{CarriedWidths, Choice};
use crate::network::norm::RmsNorm;
use crate::state::{ChoiceUnit, LayerShape, Part, PartShape};
use crate::weights::trunk::{TrunkLoader, Weight};
use crate::{Error, Result};

/// The dimensions of an indexer that makes its own choice.
#[derive(Clone, Copy)]
struct Shape {
    heads: usize,
    head_dim: usize,
    sparsity: Sparsity,
    /// The width of a token's pooling gates, if it has any.
    gate_dim: usize,
    /// The width of a token's fused projection, if it has one.
    fused_dim: usize,
}

impl Shape {
    fn of(indexer: &spec::Indexer) -> Option<Self> {
        let sparsity = sparsity(indexer);
        match &indexer.kind {
            spec::IndexerKind::Latent(own) => {
                let spec::IndexQueries { heads, head_dim, .. } = own.queries;
                let gate_dim = if own.pooling.is_some() { head_dim } else { 0 };
                Some(Self { heads, head_dim, sparsity, gate_dim, fused_dim: 0 })
            }
            spec::IndexerKind::Fused(own) => {
                let (heads, head_dim, fused_dim) = (own.heads, own.head_dim, own.qk.rows());
                Some(Self { heads, head_dim, sparsity, gate_dim: 0, fused_dim })
            }
            _ => None,
        }
    }

    fn core(self) -> waste_attn::Indexer {
        waste_attn::Indexer::new(self.heads, self.head_dim, self.sparsity)
    }

    /// The lengths of the search's scratch, the queries, the keys, the gates, the fused projection and
    /// the heads' weights.
    fn buffers(self, tokens: usize) -> [usize; 6] {
        let Self { heads, head_dim, gate_dim, fused_dim, .. } = self;
        let [q, k, gates, fused, weights] =
            [heads * head_dim, head_dim, gate_dim, fused_dim, heads].map(|width| tokens * width);
        [self.core().scratch_floats(tokens), q, k, gates, fused, weights]
    }
}

pub(super) fn sparsity(indexer: &spec::Indexer) -> Sparsity {
    Sparsity::new(indexer.block, indexer.top_k)
}

/// Asks for the workers' memory, and returns the floats that the attention must lend it.
pub(super) fn reserve(indexer: &spec::Indexer, sizes: &mut ScratchSizes) -> usize {
    let Some(shape) = Shape::of(indexer) else { return 0 };
    sizes.worker(shape.core().worker_floats(), 0);
    shape.buffers(sizes.tokens).iter().sum()
}

pub(super) fn state(indexer: &spec::Indexer, layer: &mut LayerShape) {
    let Some(Shape { head_dim, gate_dim, .. }) = Shape::of(indexer) else { return };
    layer.own(Part::IndexKeys, PartShape::RowCache { width: head_dim, stride: indexer.block });
    let (width, window) = (head_dim + gate_dim, indexer.block - 1);
    layer.own(Part::UnfinishedKey, PartShape::RowWindow { width, window });
}

pub(super) fn carry(indexer: &spec::Indexer, widths: &mut CarriedWidths) {
    widths.chosen = widths.chosen.max(sparsity(indexer).choice_width());
    widths.chosen_unit = Some(ChoiceUnit { stride: indexer.block, keys: 1 });
}

/// Whether `core` needs the queries of `batch`. Early tokens choose every key without any, but
/// calibration has to see the input of every matrix, however short its texts are.
pub(super) fn needs_queries(cx: &Context, batch: &Batch, core: &waste_attn::Indexer) -> bool {
    let mut ends = batch.spans.iter().map(|span| batch.position(span.segment, span.tokens.end));
    cx.hook.is_some() || ends.any(|end| core.keys_scored(end - 1) > 0)
}

/// Counts the work of searching `keys` with so many `heads`, for the tokens at `positions`.
pub(super) fn count_search(
    cx: &mut Context,
    core: &waste_attn::Indexer,
    heads: usize,
    keys: &RowCache,
    positions: Range<usize>,
) {
    let held = keys.rows_within(positions.end);
    let scores: usize = positions.map(|position| core.keys_scored(position)).sum();
    let bytes = keys.row_bytes() * held.min(scores);
    cx.profiler.count(Phase::Indexer, bytes, scores * heads * keys.width());
}

/// An indexer, bound to its weights.
pub(super) struct Indexer {
    sparsity: Sparsity,
    /// It is absent if the layer takes the choice of an earlier one.
    scorer: Option<Scorer>,
}

struct Scorer {
    shape: Shape,
    core: waste_attn::Indexer,
    projections: Projections,
}

enum Projections {
    Latent(Box<Latent>),
    Fused { qk: Weight, q_norm: RmsNorm },
}

struct Latent {
    q: Weight,
    weights: Weight,
    k: Weight,
    k_norm: LayerNorm,
    gate: Option<Weight>,
}

/// `weight ⊙ (x − mean) / √(variance + epsilon) + bias`
struct LayerNorm {
    weight: Vec<f32>,
    bias: Vec<f32>,
    epsilon: f32,
}

impl LayerNorm {
    fn apply_to_rows(&self, cx: &mut Context, x: &mut [f32]) {
        let backend = cx.engine.backend();
        cx.engine.for_rows(x, self.weight.len(), |_, row| {
            let mean = row.iter().sum::<f32>() / row.len() as f32;
            row.iter_mut().for_each(|value| *value -= mean);
            backend.rms_norm(row, &self.weight, self.epsilon);
            backend.add_scaled(row, 1.0, &self.bias);
        });
    }
}

/// What an indexer projects, with a row for each token of the batch.
#[derive(Clone, Copy)]
pub(super) struct IndexerInputs<'a> {
    /// The layer's normed input.
    pub x: &'a [f32],
    /// MLA's normed query latent. GQA has none.
    pub q_latent: &'a [f32],
}

/// The results of the projections.
struct Projected<'a> {
    q: &'a mut [f32],
    k: &'a mut [f32],
    gates: &'a mut [f32],
    fused: &'a mut [f32],
    weights: &'a mut [f32],
}

impl Indexer {
    pub fn bind(indexer: &spec::Indexer, loader: &mut TrunkLoader) -> Result<Self> {
        let scorer = match (&indexer.kind, Shape::of(indexer)) {
            (spec::IndexerKind::Latent(own), Some(shape)) => {
                Some(Scorer::latent(own, shape, loader)?)
            }
            (spec::IndexerKind::Fused(own), Some(shape)) => {
                Some(Scorer::fused(own, shape, loader)?)
            }
            (spec::IndexerKind::Shared, _) => None,
            (other, _) => return Err(Error::unsupported("indexer", other)),
        };
        Ok(Self { sparsity: sparsity(indexer), scorer })
    }

    /// The floats of the `scratch` that [`choose`](Self::choose) takes.
    pub fn scratch_floats(&self, tokens: usize) -> usize {
        self.scorer.as_ref().map_or(0, |scorer| scorer.shape.buffers(tokens).iter().sum())
    }

    /// Adds the batch's keys to the layer's state, and leaves each token's blocks in `choice`.
    pub fn choose(
        &self,
        cx: &mut Context,
        batch: &mut Batch,
        layer: usize,
        inputs: IndexerInputs,
        mut scratch: &mut [f32],
        choice: &mut Choice,
    ) {
        let width = self.sparsity.choice_width();
        assert_eq!(choice.chosen_width, width, "all indexers of a model choose as many blocks");
        let Some(scorer @ Scorer { shape, core, projections }) = &self.scorer else { return };
        let [search, q, k, gates, fused, weights] = shape
            .buffers(cx.tokens)
            .map(|len| scratch.split_off_mut(..len).expect("in `scratch_floats`"));
        let needs_queries = needs_queries(cx, batch, core);
        scorer.project(cx, inputs, needs_queries, Projected { q, k, gates, fused, weights });
        let weights = matches!(projections, Projections::Latent(_)).then_some(&*weights);

        let Shape { heads, head_dim, gate_dim, .. } = *shape;
        batch.for_states(layer, |rows, state| {
            let positions = state.first..state.first + rows.len();
            let mut state = IndexerState {
                keys: state.row_cache(Part::IndexKeys),
                unfinished: state
                    .owns(Part::UnfinishedKey)
                    .then(|| state.row_window(Part::UnfinishedKey)),
            };
            let (k, gates) = (&k[span(&rows, head_dim)], &mut gates[span(&rows, gate_dim)]);
            core.add_keys(cx.engine, &mut state, k, gates);
            let q = &mut q[span(&rows, heads * head_dim)];
            let weights = weights.map(|weights| &weights[span(&rows, heads)]);
            let chosen = &mut choice.chosen[span(&rows, width)];
            core.choose(cx.engine, state.keys, q, weights, search, chosen);
            count_search(cx, core, heads, state.keys, positions);
        });
        cx.profiler.lap(Phase::Indexer);
    }

    /// What these rows of the batch have chosen.
    pub fn chosen<'a>(&self, choice: &'a Choice, rows: &Range<usize>) -> waste_attn::Chosen<'a> {
        self.sparsity.chosen(&choice.chosen[span(rows, choice.chosen_width)])
    }

    /// For `tokens` that end a history of `positions`: the pairs of a query and a position that it
    /// sees, and the most positions that they read between them.
    pub fn pairs_and_positions(&self, tokens: usize, positions: usize) -> (usize, usize) {
        let pairs =
            (positions - tokens..positions).map(|at| self.sparsity.positions_seen(at)).sum();
        (pairs, positions.min(pairs))
    }
}

impl Scorer {
    fn latent(own: &spec::LatentIndexer, shape: Shape, loader: &mut TrunkLoader) -> Result<Self> {
        let mut core = shape.core();
        if let Some(rotation) = &own.rope {
            core = core.with_rope(rope(rotation));
        }
        if let Some(pooling) = &own.pooling {
            let position_bias = loader.vector(&pooling.position_bias)?;
            core = core.with_pooling(KeyPooling::Softmax { position_bias });
        }
        let (weight, bias) = (loader.vector(&own.k_norm)?, loader.vector(&own.k_bias)?);
        let latent = Latent {
            q: loader.matrix(&own.queries.q),
            weights: loader.matrix(&own.queries.weights),
            k: loader.matrix(&own.k),
            k_norm: LayerNorm { weight, bias, epsilon: own.norm_eps },
            gate: own.pooling.as_ref().map(|pooling| loader.matrix(&pooling.gate)),
        };
        Ok(Self { shape, core, projections: Projections::Latent(latent.into()) })
    }

    fn fused(own: &spec::FusedIndexer, shape: Shape, loader: &mut TrunkLoader) -> Result<Self> {
        let epsilon = loader.model().eps;
        let weight = RmsNorm::bind(&own.k_norm, epsilon, loader)?.weight;
        let core = shape.core().with_rope(rope(&own.rope));
        let core = core.with_pooling(KeyPooling::NormedMean { weight, epsilon });
        let q_norm = RmsNorm::bind(&own.q_norm, epsilon, loader)?;
        let projections = Projections::Fused { qk: loader.matrix(&own.qk), q_norm };
        Ok(Self { shape, core, projections })
    }

    /// Makes the raw keys with their gates, and if `needs_queries`, the queries with their weights.
    fn project(
        &self,
        cx: &mut Context,
        inputs: IndexerInputs,
        needs_queries: bool,
        out: Projected,
    ) {
        let (IndexerInputs { x, q_latent }, Projected { q, k, gates, fused, weights }) =
            (inputs, out);
        match &self.projections {
            Projections::Latent(own) => {
                match &own.gate {
                    Some(gate) => cx.project(x, [(&own.k, k), (gate, gates)]),
                    None => cx.project(x, [(&own.k, k)]),
                }
                own.k_norm.apply_to_rows(cx, k);
                if needs_queries {
                    cx.project(x, [(&own.weights, weights)]);
                    cx.project(q_latent, [(&own.q, q)]);
                }
            }
            Projections::Fused { qk, q_norm } => {
                cx.project(x, [(qk, fused)]);
                let (d, row) =
                    (self.shape.head_dim, |token| &fused[token * qk.rows()..][..qk.rows()]);
                let width = qk.rows() - d;
                cx.engine.for_rows(k, d, |token, k| k.copy_from_slice(&row(token)[width..]));
                if needs_queries {
                    cx.engine
                        .for_rows(q, width, |token, q| q.copy_from_slice(&row(token)[..width]));
                    q_norm.apply_to_heads(cx, q);
                }
            }
        }
    }
}
