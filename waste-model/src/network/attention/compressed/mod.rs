//! Compressed attention. [`source`] makes the entries and their index keys, and [`indexer`] chooses
//! among them.

mod indexer;
mod source;

use waste_attn::{CompressedInputs, Sparsity};
use waste_format::model as spec;

use self::indexer::{EntryIndexer, IndexerShape};
use self::source::EntrySource;
use super::{AttentionScratch, rope, span};
use crate::Result;
use crate::compute::{Context, Phase, ScratchSizes};
use crate::network::batch::Batch;
use crate::network::carried::CarriedWidths;
use crate::network::norm::RmsNorm;
use crate::state::{LayerShape, Part, PartShape};
use crate::weights::trunk::{TrunkLoader, Weight};

/// Compressed attention, bound to its weights.
pub(crate) struct Compressed {
    core: waste_attn::Compressed,
    layout: Layout,
    q_a: Weight,
    q_norm: RmsNorm,
    q: Weight,
    kv: Weight,
    kv_norm: RmsNorm,
    /// What makes the entries, unless there are none or an earlier layer makes them.
    source: Option<EntrySource>,
    /// What chooses among them, unless all are seen or an earlier layer chooses.
    indexer: Option<EntryIndexer>,
    out_a: Weight,
    out: Weight,
}

/// The sizes of a layer, from which its buffers and its work follow.
#[derive(Clone, Copy)]
struct Layout {
    heads: usize,
    head_dim: usize,
    window: usize,
    q_rank: usize,
    groups: usize,
    out_rank: usize,
    /// The positions of an entry, if there are entries.
    ratio: Option<usize>,
    /// The most entries that a token sees, if they are chosen.
    top: Option<usize>,
    /// The floats of a token's projections for the compressors.
    source_floats: usize,
    /// The floats of a new entry and its key, before they are stored.
    block_floats: usize,
    indexer: Option<IndexerShape>,
}

impl Layout {
    fn of(attention: &spec::Compressed) -> Self {
        let entries = attention.entries.as_ref();
        Self {
            heads: attention.heads,
            head_dim: attention.head_dim,
            window: attention.window,
            q_rank: attention.q.cols(),
            groups: attention.groups,
            out_rank: attention.out_a.rows(),
            ratio: entries.map(|entries| entries.ratio),
            top: entries.and_then(|entries| match entries.choice {
                spec::EntryChoice::Indexed { top_k, .. } | spec::EntryChoice::Shared { top_k } => {
                    Some(top_k)
                }
                _ => None,
            }),
            source_floats: entries.map_or(0, source::token_floats),
            block_floats: entries.map_or(0, source::block_floats),
            indexer: entries.and_then(IndexerShape::of),
        }
    }

    /// The query latents, the queries, the rows of the window, the compressors' projections, a buffer
    /// that serves first the indexer and then the output projection, and scratch memory.
    fn buffers(&self, core: &waste_attn::Compressed, tokens: usize) -> [usize; 6] {
        let shared = self.indexer.map_or(0, IndexerShape::token_floats).max(self.out_rank);
        let widths =
            [self.q_rank, self.heads * self.head_dim, self.head_dim, self.source_floats, shared];
        let [q_low, q, kv, projections, shared] = widths.map(|width| tokens * width);
        let search = self.indexer.map_or(0, |shape| shape.core().scratch_floats(tokens));
        let blocks = self.ratio.map_or(0, |ratio| tokens.div_ceil(ratio)) * self.block_floats;
        [q_low, q, kv, projections, shared, core.scratch_floats(tokens).max(search).max(blocks)]
    }

    /// Counts the work of attending, for so many tokens from position `first` on.
    fn count(&self, cx: &mut Context, first: usize, tokens: usize, row_bytes: usize) {
        let complete = |positions: usize| self.ratio.map_or(0, |ratio| positions / ratio);
        let (mut window_rows, mut entries) = (0, 0);
        for positions in first + 1..=first + tokens {
            window_rows += positions.min(self.window);
            entries += complete(positions).min(self.top.unwrap_or(usize::MAX));
        }
        let read = first.min(self.window - 1) + tokens + entries.min(complete(first + tokens));
        let multiply_adds = 2 * self.heads * self.head_dim * (window_rows + entries);
        cx.profiler.count(Phase::Attention, row_bytes * read, multiply_adds);
    }
}

fn core(attention: &spec::Compressed) -> waste_attn::Compressed {
    let spec::Compressed { heads, head_dim, window, .. } = *attention;
    waste_attn::Compressed::new(heads, head_dim, window, rope(&attention.rope))
}

pub(super) fn reserve(attention: &spec::Compressed, sizes: &mut ScratchSizes) {
    let (core, layout) = (core(attention), Layout::of(attention));
    sizes.arena(layout.buffers(&core, sizes.tokens));
    sizes.worker(core.worker_floats(), 0);
    sizes.worker(layout.indexer.map_or(0, |shape| shape.core().worker_floats()), 0);
}

pub(super) fn state(attention: &spec::Compressed, shape: &mut LayerShape) {
    let (width, window) = (attention.head_dim, attention.window);
    shape.own(Part::Attention, PartShape::RowWindow { width, window });
    attention.entries.iter().for_each(|entries| source::state(entries, shape));
}

pub(super) fn carry(attention: &spec::Compressed, widths: &mut CarriedWidths) {
    Layout::of(attention).indexer.iter().for_each(|shape| shape.carry(widths));
}

impl Compressed {
    pub(super) fn bind(
        attention: &spec::Compressed,
        epsilon: f32,
        loader: &mut TrunkLoader,
    ) -> Result<Self> {
        let (core, entries) = (core(attention), attention.entries.as_ref());
        let core = core.with_sinks(loader.vector(&attention.sinks)?);
        Ok(Self {
            core: if attention.has_query_norm { core.with_query_norm(epsilon) } else { core },
            layout: Layout::of(attention),
            q_a: loader.matrix(&attention.q_a.proj),
            q_norm: RmsNorm::bind(&attention.q_a.norm, epsilon, loader)?,
            q: loader.matrix(&attention.q),
            kv: loader.matrix(&attention.kv.proj),
            kv_norm: RmsNorm::bind(&attention.kv.norm, epsilon, loader)?,
            source: entries
                .map_or(Ok(None), |entries| EntrySource::bind(entries, epsilon, loader))?,
            indexer: entries.map_or(Ok(None), |entries| EntryIndexer::bind(entries, loader))?,
            out_a: loader.matrix(&attention.out_a),
            out: loader.matrix(&attention.out),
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
        let Self { core, layout, .. } = self;
        let [q_low, q, kv, projections, shared, scratch] =
            arena.take(layout.buffers(core, cx.tokens));
        cx.project(x, [(&self.q_a, q_low), (&self.kv, kv)]);
        self.q_norm.apply_to_rows(cx, q_low);
        self.kv_norm.apply_to_rows(cx, kv);
        cx.project(q_low, [(&self.q, q)]);
        let mut source = self.source.as_ref().map(|source| source.project(cx, x, projections));
        let mut indexer =
            self.indexer.as_ref().map(|indexer| indexer.project(cx, batch, x, q_low, shared));

        batch.for_states(layer, |rows, state| {
            let (entries, keys) = match &mut source {
                Some(source) => source.extend(cx, core, &rows, state, scratch),
                None => (
                    layout.ratio.map(|_| state.read(Part::Entries)),
                    layout.indexer.map(|_| state.read(Part::IndexKeys)),
                ),
            };
            if let Some(indexer) = &mut indexer {
                cx.profiler.lap(Phase::Attention);
                let keys = keys.expect("entries that are chosen have keys");
                let span = indexer::Span { rows: &rows, first: state.first, keys };
                indexer.choose(cx, core, span, scratch, choice);
            }
            let chosen = layout.ratio.zip(layout.top).map(|(ratio, top)| {
                Sparsity::new(ratio, top).chosen(&choice.chosen[span(&rows, choice.chosen_width)])
            });
            let inputs = CompressedInputs {
                q: &mut q[span(&rows, self.q.rows())],
                kv: &mut kv[span(&rows, layout.head_dim)],
                entries,
                chosen,
            };
            let window = state.row_window(Part::Attention);
            core.attend(cx.engine, window, inputs, scratch);
            layout.count(cx, state.first, rows.len(), window.row_bytes());
        });
        cx.profiler.lap(Phase::Attention);

        let low = &mut shared[..cx.tokens * layout.out_rank];
        cx.project_groups(q, &self.out_a, layout.groups, low);
        cx.project(low, [(&self.out, out)]);
    }
}
