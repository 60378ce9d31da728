//! Softmax attention over a list of chosen rows, each of which is a key and a value for many heads.
//!
//! The list is cut into spans, whose partials merge in order as those of [`span`] do. Many tokens are
//! shared among the threads token by token, and a few span by span, with the same bits either way.

use std::ops::Range;

use waste_kernels::{Backend, Engine, Gathered, Grid, GridMut, KvBits, math::exp};

use crate::attention::span::{self, partial_floats};

/// How many queries fill one vector.
const LANES: usize = 16;
/// The most queries that pass over the rows together.
const QUERIES: usize = 64;
/// How many rows are multiplied at a time.
const TILE: usize = 48;
/// How many rows a span has.
const SPAN: usize = 4 * TILE;
/// The most spans of one token that are in progress at once.
const SPANS: usize = 16;

/// The rows that each of some tokens attends to. They may come from several places.
pub(crate) trait RowLists: Sync {
    /// How many rows `token` attends to. The tokens of a call count from 0.
    fn len(&self, token: usize) -> usize;

    /// How all of the rows are stored.
    fn bits(&self) -> KvBits;

    /// Row `index` of the list of `token`, for the heads of `group`, as it is stored.
    fn row(&self, token: usize, group: usize, index: usize) -> &[u8];
}

/// Attention in which each group of heads shares its rows.
#[derive(Clone, Debug)]
pub(crate) struct GatheredAttention {
    pub heads: usize,
    /// How many equal runs of heads have rows of their own.
    pub groups: usize,
    /// The width of a query. A row's key is its first channels.
    pub key_dim: usize,
    /// The channels of a row that are its value.
    pub values: Range<usize>,
    /// The factor of every score.
    pub scale: f32,
}

/// Some heads of one token, all of one group.
#[derive(Clone, Copy)]
struct Heads<'a> {
    token: usize,
    group: usize,
    queries: Grid<'a>,
}

impl GatheredAttention {
    /// The floats that each worker of the engine needs.
    pub fn worker_floats(&self) -> usize {
        self.worker_scratch(self.widest_task()).iter().sum()
    }

    /// The scratch floats that [`attend`](Self::attend) needs, for any number of tokens.
    pub fn scratch_floats(&self) -> usize {
        (SPANS + 1) * self.heads * self.partial()
    }

    fn partial(&self) -> usize {
        partial_floats(self.values.len())
    }

    /// The most heads of a task. The tasks of a group are about equal.
    fn widest_task(&self) -> usize {
        let heads = self.heads / self.groups;
        heads.div_ceil(heads.div_ceil(QUERIES)).next_multiple_of(LANES)
    }

    /// The lengths of a worker's buffers: packed queries, scores, totals and one span's partials.
    fn worker_scratch(&self, heads: usize) -> [usize; 4] {
        let (lanes, partials) = (heads.next_multiple_of(LANES), heads * self.partial());
        [lanes * self.key_dim, lanes * TILE, partials, partials]
    }

    /// Writes each head's weighted mean of its token's values to `out`. Like `queries`, that is by
    /// token and then head. `sinks` is empty, or has one more score for each head, with a value of
    /// zero. A head with neither rows nor a sink gives zeros.
    pub fn attend(
        &self,
        engine: &mut Engine,
        queries: &[f32],
        lists: &impl RowLists,
        sinks: &[f32],
        scratch: &mut [f32],
        out: &mut [f32],
    ) {
        let (queries, width) = (Grid::new(queries, self.key_dim), self.heads * self.values.len());
        let (tokens, threads) = (out.len() / width, engine.threads());
        // The last tokens, which would leave threads idle, are shared by span.
        let tasks_per_token = self.groups * (self.heads / self.groups).div_ceil(self.widest_task());
        let idle = (tokens * tasks_per_token).next_multiple_of(threads) - tokens * tasks_per_token;
        let by_span = match 8 * idle > tokens * tasks_per_token {
            true => (threads - idle).div_ceil(tasks_per_token).min(tokens),
            false => 0,
        };
        let (whole, rest) = out.split_at_mut((tokens - by_span) * width);
        self.attend_by_token(engine, queries, lists, sinks, whole);
        for (out, token) in rest.chunks_mut(width).zip(tokens - by_span..) {
            let totals = self.attend_by_span(engine, queries, lists, token, scratch);
            self.finish(engine.backend(), totals, sinks, out);
        }
    }

    /// Cuts floats with `width` for each head of one token into tasks of at most `count` heads. Each
    /// comes with its first head.
    fn tasks<'a>(
        &self,
        queries: Grid<'a>,
        token: usize,
        count: usize,
        floats: &'a mut [f32],
    ) -> impl Iterator<Item = (usize, Heads<'a>, &'a mut [f32])> + Send + use<'a> {
        let (all, per_group, width) =
            (self.heads, self.heads / self.groups, floats.len() / self.heads);
        floats.chunks_mut(per_group * width).enumerate().flat_map(move |(group, floats)| {
            let tasks = floats.chunks_mut(count * width).zip((group * per_group..).step_by(count));
            tasks.map(move |(floats, head)| {
                let first = token * all + head;
                let queries = queries.slice_rows(first..first + floats.len() / width);
                (head, Heads { token, group, queries }, floats)
            })
        })
    }

    fn attend_by_token(
        &self,
        engine: &mut Engine,
        queries: Grid,
        lists: &impl RowLists,
        sinks: &[f32],
        out: &mut [f32],
    ) {
        if out.is_empty() {
            return;
        }
        let (backend, count) = (engine.backend(), self.widest_task());
        let tokens = out.chunks_mut(self.heads * self.values.len()).enumerate();
        let tasks = tokens.flat_map(|(token, out)| self.tasks(queries, token, count, out));
        engine.for_each(tasks, |worker, (first_head, heads, out)| {
            let mut scratch = &mut worker.floats[..];
            let [panels, scores, totals, partials] = self
                .worker_scratch(heads.queries.rows())
                .map(|len| scratch.split_off_mut(..len).expect("counted by `worker_floats`"));
            backend.pack_queries(heads.queries, self.scale, panels);
            let len = lists.len(heads.token);
            for start in (0..len.max(1)).step_by(SPAN) {
                let span =
                    Span { heads, panels, rows: start..len.min(start + SPAN), list_end: len };
                if start == 0 {
                    self.attend_to_span(backend, span, lists, scores, totals);
                } else {
                    self.attend_to_span(backend, span, lists, scores, partials);
                    let size = self.partial();
                    for (total, partial) in totals.chunks_mut(size).zip(partials.chunks(size)) {
                        span::merge(backend, total, partial);
                    }
                }
            }
            self.finish(backend, totals, sinks.get(first_head..).unwrap_or_default(), out);
        });
    }

    /// Gives the totals of one token's heads.
    fn attend_by_span<'a>(
        &self,
        engine: &mut Engine,
        queries: Grid,
        lists: &impl RowLists,
        token: usize,
        scratch: &'a mut [f32],
    ) -> &'a mut [f32] {
        let (backend, size, len) = (engine.backend(), self.partial(), lists.len(token));
        let (floats, spans) = (self.heads * size, len.div_ceil(SPAN).max(1));
        let (totals, partials) = scratch.split_at_mut(floats);
        // Each task reads its rows anew, so heads are split only as far as the threads need.
        let parts = (2 * engine.threads()).div_ceil(spans.min(SPANS) * self.groups);
        let count = (self.heads / self.groups).div_ceil(parts).next_multiple_of(LANES);
        let count = count.min(self.widest_task());
        for round in (0..spans).step_by(SPANS) {
            let partials = &mut partials[..SPANS.min(spans - round) * floats];
            let tasks = partials.chunks_mut(floats).zip(round..).flat_map(|(partials, span)| {
                self.tasks(queries, token, count, partials).map(move |task| (span * SPAN, task))
            });
            engine.for_each(tasks, |worker, (start, (_, heads, partials))| {
                let (panels, scores) =
                    worker.floats.split_at_mut(self.worker_scratch(heads.queries.rows())[0]);
                backend.pack_queries(heads.queries, self.scale, panels);
                let end = len.min(start + SPAN);
                let span = Span { heads, panels, rows: start..end, list_end: end };
                self.attend_to_span(backend, span, lists, scores, partials);
            });
            engine.for_rows(totals, size, |head, total| {
                for (partials, span) in partials.chunks(floats).zip(round..) {
                    let partial = &partials[head * size..][..size];
                    match span {
                        0 => total.copy_from_slice(partial),
                        _ => span::merge(backend, total, partial),
                    }
                }
            });
        }
        totals
    }

    /// Writes each head's partial over one span to `out`, by a running softmax over its tiles.
    fn attend_to_span(
        &self,
        backend: Backend,
        span: Span,
        lists: &impl RowLists,
        scores: &mut [f32],
        out: &mut [f32],
    ) {
        let Span { heads, panels, rows: indices, list_end } = span;
        let (lanes, size) = (panels.len() / self.key_dim, self.partial());
        let mut softmax = RunningSoftmax { tops: [f32::MIN; QUERIES], sums: [0.0; QUERIES] };
        let (bits, width) = (lists.bits(), self.key_dim.max(self.values.end));
        let mut rows: [&[u8]; SPAN + TILE] = [&[]; SPAN + TILE];
        let rows = &mut rows[..(list_end - indices.start).min(SPAN + TILE)];
        for (row, index) in rows.iter_mut().zip(indices.start..) {
            *row = lists.row(heads.token, heads.group, index);
        }
        out.fill(0.0);
        for first in (0..indices.len()).step_by(TILE) {
            let listed = &rows[first..rows.len().min(first + 2 * TILE)];
            let (now, next) = listed.split_at(listed.len().min(TILE));
            // Each of the two products prefetches half of the next tile.
            let (early, late) = next.split_at(next.len() / 2);
            let scores = &mut scores[..now.len() * lanes];
            backend.score_rows(
                panels,
                self.key_dim,
                Gathered::new(bits, width, now, early),
                scores,
            );
            let shares = backend.vectorize(
                #[inline(always)]
                || softmax.weigh(scores.as_chunks_mut().0, lanes / LANES),
            );
            for (partial, share) in out.chunks_mut(size).zip(shares) {
                if share != 1.0 && first != 0 {
                    backend.scale(partial, share);
                }
            }
            let (weights, rows) = (Grid::new(scores, lanes), Gathered::new(bits, width, now, late));
            let sums = GridMut::new(out, size).slice_cols(0..self.values.len());
            backend.add_weighted_rows(weights, rows, self.values.clone(), sums);
        }
        for (lane, partial) in out.chunks_mut(size).enumerate() {
            partial[size - 2..].copy_from_slice(&[softmax.tops[lane], softmax.sums[lane]]);
        }
    }

    /// Turns the totals of some heads into their outputs.
    fn finish(&self, backend: Backend, totals: &mut [f32], sinks: &[f32], out: &mut [f32]) {
        let heads = totals.chunks_mut(self.partial()).zip(out.chunks_mut(self.values.len()));
        for (head, (total, out)) in heads.enumerate() {
            if let Some(&sink) = sinks.get(head) {
                span::add_sink(backend, total, sink);
            }
            match total.last() == Some(&0.0) {
                true => out.fill(0.0),
                false => out.copy_from_slice(span::finish(backend, total, out.len())),
            }
        }
    }
}

/// Some heads with their packed queries, and one span of their list.
struct Span<'a> {
    heads: Heads<'a>,
    panels: &'a [f32],
    rows: Range<usize>,
    /// The end of the rows that this thread will read, and so prefetches.
    list_end: usize,
}

/// The top score so far, and the sum of the weights, of each query.
struct RunningSoftmax {
    tops: [f32; QUERIES],
    sums: [f32; QUERIES],
}

impl RunningSoftmax {
    /// Turns rows of `vectors` vectors of scores into weights. Returns the factor by which each query's
    /// earlier weights shrink.
    #[inline(always)]
    fn weigh(&mut self, scores: &mut [[f32; LANES]], vectors: usize) -> [f32; QUERIES] {
        let mut shares = [1.0; QUERIES];
        for vector in 0..vectors {
            let old_tops: [f32; LANES] = self.tops.as_chunks().0[vector];
            let mut sums: [f32; LANES] = self.sums.as_chunks().0[vector];
            let mut tops = old_tops;
            for scores in scores[vector..].iter().step_by(vectors) {
                for lane in 0..LANES {
                    tops[lane] = if scores[lane] > tops[lane] { scores[lane] } else { tops[lane] };
                }
            }
            let shares: &mut [f32; LANES] = &mut shares.as_chunks_mut().0[vector];
            for lane in 0..LANES {
                shares[lane] = exp(old_tops[lane] - tops[lane]);
                sums[lane] *= shares[lane];
            }
            for scores in scores[vector..].iter_mut().step_by(vectors) {
                for lane in 0..LANES {
                    scores[lane] = exp(scores[lane] - tops[lane]);
                    sums[lane] += scores[lane];
                }
            }
            self.tops.as_chunks_mut().0[vector] = tops;
            self.sums.as_chunks_mut().0[vector] = sums;
        }
        shares
    }
}
