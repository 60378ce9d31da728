//! Dense attention for a prompt, on the integer kernels.
//!
//! A tile rounds every key and value that it reads, so tiles are as large as the threads allow. How
//! the queries are cut into tiles changes no bit.

use waste_kernels::{Backend, Engine, GridMut, KvBlock, QueryTile, TileShape};

use crate::attention::dense::{DenseAttention, Keys, within};
use crate::state::BLOCK;

/// The most channels of queries and results in one tile, unless that leaves too few queries.
const TILE_CHANNELS: usize = 64 << 10;
/// The fewest queries for which rounding the keys costs little.
const MIN_QUERIES: usize = 96;
/// More queries than these would save next to nothing.
const MAX_QUERIES: usize = 512;
/// With this many tiles each, the threads finish at about the same time.
const TILES_PER_THREAD: usize = 4;

const _: () = assert!(BLOCK == QueryTile::BLOCK);

impl DenseAttention<'_> {
    /// The floats that each worker of the engine needs for [`prefill`](Self::prefill).
    pub fn prefill_floats(&self) -> usize {
        self.tile_shape().floats(self.largest_tile().max(self.adjacent_queries()))
    }

    fn tile_shape(&self) -> TileShape {
        TileShape::new(self.width, self.value_dim)
    }

    fn largest_tile(&self) -> usize {
        let queries =
            (TILE_CHANNELS / (self.width + self.value_dim)).clamp(MIN_QUERIES, MAX_QUERIES);
        queries / QueryTile::LANES * QueryTile::LANES
    }

    /// How many queries stay together in a tile: a token's heads of one group. If there is only one
    /// group, its queries are evenly spaced and can be cut anywhere.
    fn adjacent_queries(&self) -> usize {
        if self.groups == 1 { 1 } else { self.heads / self.groups }
    }

    /// The most queries in a tile, if each group has `queries`.
    fn tile_queries(&self, queries: usize, threads: usize) -> usize {
        let per_thread = (self.groups * queries).div_ceil(threads);
        let wanted = (per_thread / TILES_PER_THREAD).max(MIN_QUERIES).min(per_thread);
        let tiles =
            queries.div_ceil(wanted.next_multiple_of(QueryTile::LANES).min(self.largest_tile()));
        queries.div_ceil(tiles).next_multiple_of(QueryTile::LANES)
    }

    /// Does what [`attend`](Self::attend) does, in 16-bit integers.
    pub fn prefill(&self, engine: &mut Engine, keys: Keys, first: usize, q: &mut [f32]) {
        if q.is_empty() {
            return;
        }
        let (backend, adjacent) = (engine.backend(), self.adjacent_queries());
        let cols = adjacent * self.width;
        let q = GridMut::new(q, self.groups * cols);
        let height = (self.tile_queries(q.rows() * adjacent, engine.threads()) / adjacent).max(1);
        // The last tokens see the most keys, so they go first.
        let tiles = q.split_rows(height).rev().flat_map(move |(row, q)| {
            q.split_cols(cols).map(move |(col, q)| (col / cols, row * adjacent, q))
        });
        let heads = self.heads / self.groups;
        engine.for_each(tiles, |worker, (group, start, q)| {
            let place = |query: usize| {
                (first + (start + query) / heads, group * heads + (start + query) % heads)
            };
            self.prefill_tile(backend, keys, group, place, q, &mut worker.floats);
        });
    }

    /// Replaces some queries of a `group` by their results. `place` gives each one's position and head.
    fn prefill_tile(
        &self,
        backend: Backend,
        keys: Keys,
        group: usize,
        place: impl Fn(usize) -> (usize, usize),
        mut q: GridMut,
        scratch: &mut [f32],
    ) {
        let adjacent = self.adjacent_queries();
        let count = q.rows() * adjacent;
        let mut tile = QueryTile::new(backend, self.tile_shape(), count, scratch);
        for row in 0..q.rows() {
            for (query, number) in q.row(row).chunks(self.width).zip(row * adjacent..) {
                tile.set(number, query, self.scale, keys.seen_from(place(number).0));
            }
        }

        let seen = keys.seen_from(place(0).0).start..place(count - 1).0 + 1;
        let rows = |start: usize| {
            let positions = within(seen.clone(), start, BLOCK);
            [group, self.value_plane + group].map(|plane| keys.rows(plane, positions.clone()))
        };
        for start in (seen.start / BLOCK * BLOCK..seen.end).step_by(BLOCK) {
            let block = KvBlock::new(keys.cache.shape().bits, self.width, rows(start));
            tile.attend(start.max(seen.start), block.before(rows(start + BLOCK)));
        }

        for row in 0..q.rows() {
            for (out, number) in q.row(row).chunks_mut(self.width).zip(row * adjacent..) {
                let sink = self.sinks.get(place(number).1).copied();
                tile.result(number, sink, &mut out[..self.value_dim]);
            }
        }
    }
}
