//! Chooses the entries that each token of compressed attention sees.

use std::ops::Range;

use waste_attn::{Indexer, RowCache, SearchInputs, Sparsity};
use waste_format::model as spec;

use crate::compute::{Context, Phase};
use crate::network::attention::indexer::{count_search, needs_queries};
use crate::network::attention::span;
use crate::network::batch::Batch;
use crate::network::carried::{CarriedWidths, Choice};
use crate::state::ChoiceUnit;
use crate::weights::trunk::{TrunkLoader, Weight};
use crate::{Error, Result};

/// The dimensions of a layer's own indexer.
#[derive(Clone, Copy)]
pub(super) struct IndexerShape {
    heads: usize,
    head_dim: usize,
    /// The positions of an entry.
    ratio: usize,
    sparsity: Sparsity,
    candidates: Option<spec::Candidates>,
}

/// The indexer of compressed attention, bound to its weights.
pub(super) struct EntryIndexer {
    shape: IndexerShape,
    core: Indexer,
    queries: Weight,
    weights: Weight,
}

/// An [`EntryIndexer`] with the queries of a batch, and the weights of their heads.
pub(super) struct ProjectedIndexer<'a> {
    indexer: &'a EntryIndexer,
    queries: &'a mut [f32],
    weights: &'a [f32],
}

/// Some tokens of one sequence, and its keys.
pub(super) struct Span<'a> {
    /// Their rows in the batch.
    pub rows: &'a Range<usize>,
    /// The position of the first.
    pub first: usize,
    pub keys: &'a RowCache,
}

impl IndexerShape {
    /// Gives `None` if the layer makes no choice of its own.
    pub fn of(entries: &spec::Entries) -> Option<Self> {
        let spec::EntryChoice::Indexed { top_k, ref queries, candidates } = entries.choice else {
            return None;
        };
        let (ratio, sparsity) = (entries.ratio, Sparsity::new(entries.ratio, top_k));
        Some(Self { heads: queries.heads, head_dim: queries.head_dim, ratio, sparsity, candidates })
    }

    pub fn core(self) -> Indexer {
        let core = Indexer::new(self.heads, self.head_dim, self.sparsity);
        match self.candidates {
            Some(kept) if kept.is_source => core.keeping_candidates(blocks(kept)),
            Some(kept) => core.within_candidates(blocks(kept)),
            None => core,
        }
    }

    /// The floats that [`EntryIndexer::project`] needs for each token.
    pub fn token_floats(self) -> usize {
        self.heads * (self.head_dim + 1)
    }

    pub fn carry(self, widths: &mut CarriedWidths) {
        widths.chosen = widths.chosen.max(self.sparsity.choice_width());
        widths.candidates = widths.candidates.max(self.candidates_width());
        widths.chosen_unit = Some(ChoiceUnit { stride: self.ratio, keys: 1 });
        if let Some(kept) = self.candidates.filter(|kept| kept.is_source) {
            widths.candidate_unit = Some(ChoiceUnit { stride: self.ratio, keys: kept.block });
        }
    }

    fn candidates_width(self) -> usize {
        self.candidates.map_or(0, |kept| blocks(kept).choice_width())
    }
}

fn blocks(candidates: spec::Candidates) -> Sparsity {
    Sparsity::new(candidates.block, candidates.count)
}

impl EntryIndexer {
    /// Gives `None` if the layer makes no choice of its own.
    pub fn bind(entries: &spec::Entries, loader: &mut TrunkLoader) -> Result<Option<Self>> {
        match (&entries.choice, IndexerShape::of(entries)) {
            (spec::EntryChoice::All | spec::EntryChoice::Shared { .. }, _) => Ok(None),
            (spec::EntryChoice::Indexed { queries, .. }, Some(shape)) => Ok(Some(Self {
                shape,
                core: shape.core(),
                queries: loader.matrix(&queries.q),
                weights: loader.matrix(&queries.weights),
            })),
            (other, _) => Err(Error::unsupported("choice of entries", other)),
        }
    }

    /// Projects the layer's input and the query latents into `buffer`.
    pub fn project<'a>(
        &'a self,
        cx: &mut Context,
        batch: &Batch,
        x: &[f32],
        latents: &[f32],
        buffer: &'a mut [f32],
    ) -> ProjectedIndexer<'a> {
        let (queries, rest) = buffer.split_at_mut(cx.tokens * self.queries.rows());
        let weights = &mut rest[..cx.tokens * self.weights.rows()];
        if needs_queries(cx, batch, &self.core) {
            cx.project(latents, [(&self.queries, queries)]);
            cx.project(x, [(&self.weights, weights)]);
        }
        ProjectedIndexer { indexer: self, queries, weights }
    }
}

impl ProjectedIndexer<'_> {
    /// Writes the entries that the tokens choose to their rows of `choice`.
    pub fn choose(
        &mut self,
        cx: &mut Context,
        attention: &waste_attn::Compressed,
        Span { rows, first, keys }: Span,
        scratch: &mut [f32],
        choice: &mut Choice,
    ) {
        let EntryIndexer { shape, core, .. } = self.indexer;
        let (IndexerShape { heads, head_dim, .. }, end) = (*shape, first + rows.len());
        let queries = &mut self.queries[span(rows, heads * head_dim)];
        if core.keys_scored(end - 1) > 0 {
            attention.rotate(cx.engine, queries, heads, head_dim, |token| first + token);
        }
        // The scores' common factor changes no choice, and is left out.
        let weights = Some(&self.weights[span(rows, heads)]);
        let inputs = SearchInputs { first, queries, weights, keys };
        let chosen = &mut choice.chosen[span(rows, choice.chosen_width)];
        let candidates = &mut choice.candidates[span(rows, shape.candidates_width())];
        core.search(cx.engine, inputs, scratch, chosen, candidates);
        count_search(cx, core, heads, keys, first..end);
        cx.profiler.lap(Phase::Indexer);
    }
}
