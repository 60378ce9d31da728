//! Softmax attention in floats over consecutive positions of a KV cache, for GQA and MLA alike.
//!
//! The queries are cut into tiles, each of which passes over its keys and values once, a block at a
//! time. Many tiles are shared among the threads tile by tile, and a few span by span, with the same
//! bits either way.

use std::ops::Range;

use waste_kernels::{Backend, Engine, Grid, GridMut, KvBlock};

use crate::attention::span::{self, SPAN, partial_floats};
use crate::state::{BLOCK, KvCache};

/// The most queries in a tile.
const QUERIES: usize = 32;
/// The fewest heads that are worth reading their rows once more.
const MIN_HEADS: usize = 4;
/// Memory is read at its full speed in runs of about this many bytes.
const RUN_BYTES: usize = 64 << 10;
/// The most partials of one head that are in progress at once, over all tokens and spans.
const PARTIALS: usize = 24;

/// The keys and values that queries see.
#[derive(Clone, Copy)]
pub(crate) struct Keys<'a> {
    /// Each position is in the slot that is its remainder by the number of slots.
    pub cache: &'a KvCache,
    /// The most positions that a query sees, its own included.
    pub window: usize,
}

impl<'a> Keys<'a> {
    /// A cache in which a query sees all positions up to its own.
    pub fn all(cache: &'a KvCache) -> Self {
        Self { cache, window: usize::MAX }
    }

    /// The positions that the query at `position` sees.
    pub fn seen_from(self, position: usize) -> Range<usize> {
        (position + 1).saturating_sub(self.window)..position + 1
    }

    /// The stored rows of one plane, for some `positions` of one block.
    pub fn rows(self, plane: usize, positions: Range<usize>) -> &'a [u8] {
        if positions.is_empty() {
            return &[];
        }
        let slot = positions.start % self.cache.slots();
        self.cache.rows(plane, slot..slot + positions.len())
    }
}

/// Attention in which each group of heads shares its rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DenseAttention<'a> {
    pub heads: usize,
    /// How many equal runs of heads have rows of their own. Their keys are the first planes.
    pub groups: usize,
    /// The width of a query, and of a row.
    pub width: usize,
    /// The plane of the first group's values. If it is 0, the keys serve as values.
    pub value_plane: usize,
    /// How many channels of a row, from the first, are its value.
    pub value_dim: usize,
    /// The factor of every score.
    pub scale: f32,
    /// For each head, or for none, one more score with a value of zero.
    pub sinks: &'a [f32],
}

/// How many groups, heads of each group, and consecutive tokens a tile has. If it has several groups,
/// it has all their heads.
#[derive(Clone, Copy)]
struct TileSize {
    groups: usize,
    heads: usize,
    tokens: usize,
}

/// Some queries that pass over the cache together.
#[derive(Clone, Copy)]
struct Tile {
    first_head: usize,
    first_token: usize,
    size: TileSize,
}

impl Tile {
    /// The token and the group of each run of a tile's heads, in the order of a task's buffers.
    fn runs(self) -> impl Iterator<Item = (usize, usize)> {
        let TileSize { groups, tokens, .. } = self.size;
        (0..groups).flat_map(move |group| (0..tokens).map(move |token| (token, group)))
    }
}

/// A tile at work on one thread.
struct Task<'a> {
    backend: Backend,
    keys: Keys<'a>,
    tile: Tile,
    /// The position of the tile's first token.
    first: usize,
    /// The scaled queries by group, token and head, padded with zeros to whole vectors.
    queries: &'a mut [f32],
    scratch: &'a mut [f32],
}

impl DenseAttention<'_> {
    /// The floats that each worker of the engine needs.
    pub fn worker_floats(&self) -> usize {
        self.worker_scratch(QUERIES).iter().sum()
    }

    /// The scratch floats with which [`attend`](Self::attend) shares spans among the threads.
    pub fn scratch_floats(&self) -> usize {
        (PARTIALS + 1) * self.heads * self.partial()
    }

    fn partial(&self) -> usize {
        partial_floats(self.value_dim)
    }

    fn padded_width(&self) -> usize {
        self.width.next_multiple_of(16)
    }

    /// The lengths of a worker's buffers: queries, the kernel's scratch, totals and one span's partials.
    fn worker_scratch(&self, queries: usize) -> [usize; 4] {
        let (kernel, partials) =
            (KvBlock::scratch_floats(queries, self.width), queries * self.partial());
        [queries * self.padded_width(), kernel, partials, partials]
    }

    /// Replaces the start of each query in `q` by its weighted mean of the values. The queries are by
    /// token and then head, from position `first` on. `scratch` may be shorter than
    /// [`scratch_floats`](Self::scratch_floats), which only leaves threads idle.
    pub fn attend(
        &self,
        engine: &mut Engine,
        keys: Keys,
        first: usize,
        q: &mut [f32],
        scratch: &mut [f32],
    ) {
        let (tokens, threads) = (q.len() / (self.heads * self.width), engine.threads());
        if tokens == 0 {
            return;
        }
        let seen = keys.seen_from(first).start..first + tokens;
        let copies = scratch.len() / (tokens * self.heads * self.partial());
        let spans = (seen.len() / SPAN).min(copies.saturating_sub(1)).max(1);
        let size = self.tile_size(keys, tokens, threads.div_ceil(spans));
        if threads > 1 && spans > 1 && self.count_tiles(size, tokens) < 8 * threads {
            self.attend_by_span(engine, keys, first, size, q, scratch);
        } else {
            self.attend_by_tile(engine, keys, first, size, q);
        }
    }

    /// The size of the tiles of so many `tokens`, if each span is to keep so many `threads` busy.
    fn tile_size(&self, keys: Keys, tokens: usize, threads: usize) -> TileSize {
        // Each tile reads its rows anew, so a group is cut only as far as the threads need.
        let group = self.heads / self.groups;
        let parts = threads.div_ceil(self.groups * tokens).max(group.div_ceil(QUERIES));
        let heads = group.div_ceil(parts).next_multiple_of(MIN_HEADS).min(group);
        let tokens = tokens.min(QUERIES / heads);
        // The rows of neighbouring groups follow each other in a block.
        let bytes = BLOCK * keys.cache.position_bytes() / self.groups;
        let most = (QUERIES / (group * tokens)).min(self.groups / (2 * threads));
        TileSize { groups: RUN_BYTES.div_ceil(bytes).min(most).max(1), heads, tokens }
    }

    fn count_tiles(&self, size: TileSize, tokens: usize) -> usize {
        let per_group = (self.heads / self.groups).div_ceil(size.heads);
        self.groups.div_ceil(size.groups) * per_group * tokens.div_ceil(size.tokens)
    }

    /// Cuts floats with `width` for each token and head into tiles of at most `size`.
    fn tiles<'a>(
        &self,
        size: TileSize,
        floats: &'a mut [f32],
        width: usize,
    ) -> impl Iterator<Item = (Tile, GridMut<'a>)> + Send + use<'a> {
        let group = self.heads / self.groups;
        let groups =
            GridMut::new(floats, self.heads * width).split_cols(size.groups * group * width);
        let columns = groups.flat_map(move |(start, grid)| {
            let parts = grid.split_cols(size.groups * size.heads * width);
            parts.map(move |(col, grid)| ((start + col) / width, grid))
        });
        columns.flat_map(move |(first_head, grid)| {
            grid.split_rows(size.tokens).map(move |(first_token, grid)| {
                let (heads, tokens) = (grid.cols() / width, grid.rows());
                let size =
                    TileSize { groups: heads.div_ceil(group), heads: heads.min(group), tokens };
                (Tile { first_head, first_token, size }, grid)
            })
        })
    }

    /// Divides a worker's `floats` into a task, whose queries are still to be set, and two buffers of
    /// partials.
    fn task<'a>(
        &self,
        backend: Backend,
        keys: Keys<'a>,
        first: usize,
        tile: Tile,
        mut floats: &'a mut [f32],
    ) -> (Task<'a>, [&'a mut [f32]; 2]) {
        let [queries, scratch, totals, partials] = self
            .worker_scratch(tile.size.groups * tile.size.tokens * tile.size.heads)
            .map(|len| floats.split_off_mut(..len).expect("counted by `worker_floats`"));
        let first = first + tile.first_token;
        (Task { backend, keys, tile, first, queries, scratch }, [totals, partials])
    }

    /// Gives a task one of its [runs](Tile::runs) of queries, which are the first of `queries`.
    fn set_queries(&self, task: &mut Task, run: usize, queries: &[f32]) {
        let len = task.tile.size.heads * self.padded_width();
        let padded = &mut task.queries[run * len..][..len];
        for (to, from) in padded.chunks_mut(self.padded_width()).zip(queries.chunks(self.width)) {
            to[..self.width].copy_from_slice(from);
            to[self.width..].fill(0.0);
        }
        task.backend.scale(padded, self.scale);
    }

    fn attend_by_tile(
        &self,
        engine: &mut Engine,
        keys: Keys,
        first: usize,
        tiles: TileSize,
        q: &mut [f32],
    ) {
        let (backend, size) = (engine.backend(), self.partial());
        engine.for_each(self.tiles(tiles, q, self.width), |worker, (tile, mut q)| {
            let (mut task, [totals, partials]) =
                self.task(backend, keys, first, tile, &mut worker.floats);
            let heads = tile.size.heads;
            for (run, (token, group)) in tile.runs().enumerate() {
                self.set_queries(&mut task, run, &q.row(token)[group * heads * self.width..]);
            }
            let seen = keys.seen_from(task.first).start..task.first + tile.size.tokens;
            self.attend_to_span(&mut task, seen.start / SPAN, seen.clone(), totals);
            for span in seen.start / SPAN + 1..seen.end.div_ceil(SPAN) {
                self.attend_to_span(&mut task, span, seen.clone(), partials);
                for (total, partial) in totals.chunks_mut(size).zip(partials.chunks(size)) {
                    span::merge(backend, total, partial);
                }
            }
            for (totals, (token, group)) in totals.chunks_mut(heads * size).zip(tile.runs()) {
                let out = &mut q.row(token)[group * heads * self.width..];
                self.finish(backend, tile.first_head + group * heads, totals, out);
            }
        });
    }

    fn attend_by_span(
        &self,
        engine: &mut Engine,
        keys: Keys,
        first: usize,
        tiles: TileSize,
        q: &mut [f32],
        scratch: &mut [f32],
    ) {
        let (backend, size) = (engine.backend(), self.partial());
        let queries = Grid::new(q, self.heads * self.width);
        let floats = queries.rows() * self.heads * size;
        let (totals, partials) = scratch.split_at_mut(floats);
        let spans = keys.seen_from(first).start / SPAN..(first + queries.rows()).div_ceil(SPAN);
        let at_once = partials.len() / floats;
        for round in spans.clone().step_by(at_once) {
            let partials = &mut partials[..at_once.min(spans.end - round) * floats];
            let tasks = partials.chunks_mut(floats).zip(round..).flat_map(|(partials, span)| {
                self.tiles(tiles, partials, size).map(move |tile| (span, tile))
            });
            engine.for_each(tasks, |worker, (span, (tile, mut out))| {
                let (mut task, [partials, _]) =
                    self.task(backend, keys, first, tile, &mut worker.floats);
                let heads = tile.size.heads;
                for (run, (token, group)) in tile.runs().enumerate() {
                    let start = (tile.first_head + group * heads) * self.width;
                    self.set_queries(
                        &mut task,
                        run,
                        &queries.row(tile.first_token + token)[start..],
                    );
                }
                let seen = keys.seen_from(task.first).start..task.first + tile.size.tokens;
                self.attend_to_span(&mut task, span, within(seen, span * SPAN, SPAN), partials);
                for (partials, (token, group)) in partials.chunks(heads * size).zip(tile.runs()) {
                    out.row(token)[group * heads * size..][..heads * size]
                        .copy_from_slice(partials);
                }
            });
            engine.for_rows(totals, size, |query, total| {
                for (partials, span) in partials.chunks(floats).zip(round..) {
                    let partial = &partials[query * size..][..size];
                    match span == spans.start {
                        true => total.copy_from_slice(partial),
                        false => span::merge(backend, total, partial),
                    }
                }
            });
        }
        let out = q.chunks_mut(self.heads * self.width);
        for (totals, out) in totals.chunks_mut(self.heads * size).zip(out) {
            self.finish(backend, 0, totals, out);
        }
    }

    /// Writes each query's partial over one span to `out`. `read` is what this thread reads, in this
    /// span and beyond it, and so what it prefetches.
    fn attend_to_span(&self, task: &mut Task, span: usize, read: Range<usize>, out: &mut [f32]) {
        let Task { backend, keys, tile, first, .. } = *task;
        let (TileSize { groups, heads, tokens }, bits) = (tile.size, keys.cache.shape().bits);
        let (size, padded) = (self.partial(), self.padded_width());
        let first_group = tile.first_head / (self.heads / self.groups);
        let rows = |group: usize, positions: Range<usize>| {
            let planes = [first_group + group, self.value_plane + first_group + group];
            planes.map(|plane| keys.rows(plane, positions.clone()))
        };
        out.chunks_mut(size).for_each(|partial| span::start(partial, f32::MIN, 0.0));
        let positions = within(read.clone(), span * SPAN, SPAN);
        for start in (positions.start / BLOCK * BLOCK..positions.end).step_by(BLOCK) {
            let seen = |token: usize| within(keys.seen_from(first + token), start, BLOCK);
            // A query never touches a row that it does not see. So at the edges of what the tile
            // sees, each token goes by itself.
            let together = if seen(0) == seen(tokens - 1) { tokens } else { 1 };
            let queries = task.queries.chunks(together * heads * padded);
            let calls = queries.zip(out.chunks_mut(together * heads * size));
            for ((queries, out), (token, group)) in calls.zip(tile.runs().step_by(together)) {
                let next = match group + 1 < groups {
                    true => rows(group + 1, seen(token)),
                    false => rows(0, within(read.clone(), start + BLOCK, BLOCK)),
                };
                let block = KvBlock::new(bits, self.width, rows(group, seen(token))).before(next);
                backend.attend_to_block(queries, block, task.scratch, GridMut::new(out, size));
            }
        }
    }

    /// Turns the totals of some heads of one token into their outputs.
    fn finish(&self, backend: Backend, first_head: usize, totals: &mut [f32], out: &mut [f32]) {
        let heads = totals.chunks_mut(self.partial()).zip(out.chunks_mut(self.width));
        for ((total, out), head) in heads.zip(first_head..) {
            if let Some(&sink) = self.sinks.get(head) {
                span::add_sink(backend, total, sink);
            }
            out[..self.value_dim].copy_from_slice(span::finish(backend, total, self.value_dim));
        }
    }
}

/// Those of `positions` that are among the `len` from `start` on.
pub(super) fn within(positions: Range<usize>, start: usize, len: usize) -> Range<usize> {
    positions.start.clamp(start, start + len)..positions.end.clamp(start, start + len)
}
