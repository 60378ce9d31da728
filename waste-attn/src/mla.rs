//! Multi-head latent attention, with the key and value projections absorbed.

use waste_kernels::{Engine, Form, Grid, GridMut, Matrix, Method};

use crate::History;
use crate::latent::{self, LANES, QUERIES};
use crate::span::{self, SPAN, partial_floats};

/// Tokens whose absorbed queries are held at once.
const TOKENS: usize = 24;
/// Rows of a key projection that are widened to floats at once.
const ROWS: usize = 16;

/// Multi-head latent attention without positional encoding.
///
/// Only each position's latent and shared key are kept. A head's key projection is applied to its
/// query instead of to every key, and its value projection to the weighted mean of the latents.
#[derive(Clone, Copy, Debug)]
pub struct Mla {
    /// The number of heads.
    pub heads: usize,
    /// The width of the latent.
    pub rank: usize,
    /// The part of a head's key that comes from the latent.
    pub own_dim: usize,
    /// The part of the key that all heads share.
    pub shared_dim: usize,
    /// The width of a head's value.
    pub value_dim: usize,
}

impl Mla {
    /// An empty history with room for `context` positions, unless the system refuses the memory.
    pub fn history(&self, context: usize) -> Option<History> {
        History::new(1, 0, self.position_floats(), context)
    }

    /// The floats that the history holds for each position.
    pub fn position_floats(&self) -> usize {
        self.rank + self.shared_dim
    }

    /// The floats that each worker of the engine needs.
    pub fn worker_floats(&self) -> usize {
        latent::floats(self.position_floats()).max(ROWS * self.rank)
    }

    /// The operand bytes that each worker of the engine needs.
    pub fn worker_operand_bytes(&self) -> usize {
        TOKENS * Form::max_bytes(Method::Exact, self.rank, false)
    }

    /// The scratch floats that [`forward`](Self::forward) needs for this many tokens.
    pub fn scratch_floats(&self, tokens: usize) -> usize {
        self.scratch(tokens.min(TOKENS)).iter().sum()
    }

    /// The floats of the queries' totals, of some spans' partials, and of the absorbed queries.
    fn scratch(&self, tokens: usize) -> [usize; 3] {
        let partial = partial_floats(self.rank);
        [tokens * partial, TOKENS * partial, tokens * self.position_floats()]
            .map(|n| n * self.heads)
    }

    /// Adds the tokens to `history`, and writes each head's output to `out`.
    ///
    /// `projection` has each head's key rows, then its value rows. For each token, `q` has each
    /// head's own part and then its shared part, and `latents` the normalised latent and then the
    /// shared key.
    pub fn forward(
        &self,
        engine: &mut Engine,
        history: &mut History,
        (projection, method): (Matrix, Method),
        [q, latents]: [&[f32]; 2],
        scratch: &mut [f32],
        out: &mut [f32],
    ) {
        let past = history.positions();
        let plane = history.grow(latents.len() / self.position_floats());
        plane[past * self.position_floats()..][..latents.len()].copy_from_slice(latents);
        let q = q.chunks(TOKENS * self.heads * (self.own_dim + self.shared_dim));
        let out = out.chunks_mut(TOKENS * self.heads * self.value_dim);
        for (first, (q, out)) in (past..).step_by(TOKENS).zip(q.zip(out)) {
            let (tokens, mut room) = (out.len() / self.heads / self.value_dim, &mut *scratch);
            let [totals, partials, absorbed] = self
                .scratch(tokens)
                .map(|len| room.split_off_mut(..len).expect("counted by `scratch_floats`"));
            self.absorb(engine, projection, q, absorbed);
            self.attend(
                engine,
                history.rows(0).slice_rows(0..first + tokens),
                absorbed,
                partials,
                totals,
            );
            self.project(engine, projection, method, totals, out);
        }
    }

    /// `q̂ = (Wkᵀ · own) ‖ shared` for each head.
    fn absorb(&self, engine: &mut Engine, projection: Matrix, q: &[f32], absorbed: &mut [f32]) {
        let (backend, width) = (engine.backend(), self.position_floats());
        let head_dim = self.own_dim + self.shared_dim;
        let q = Grid::new(q, self.heads * head_dim);
        let heads = GridMut::new(absorbed, self.heads * width).split_cols(width).enumerate();
        engine.for_each(heads, |worker, (head, (_, mut absorbed))| {
            let q = q.slice_cols(head * head_dim..(head + 1) * head_dim);
            for token in 0..q.rows() {
                let (own, shared) = absorbed.row(token).split_at_mut(self.rank);
                own.fill(0.0);
                shared.copy_from_slice(&q.row(token)[self.own_dim..]);
            }
            for first in (0..self.own_dim).step_by(ROWS) {
                let rows = first..self.own_dim.min(first + ROWS);
                let weights = &mut worker.floats[..rows.len() * self.rank];
                for (row, floats) in rows.clone().zip(weights.chunks_mut(self.rank)) {
                    let row = head * (self.own_dim + self.value_dim) + row;
                    backend.decode_row(&projection, row, floats);
                }
                let own = absorbed.reborrow().slice_cols(0..self.rank);
                backend.add_product(q.slice_cols(rows), Grid::new(weights, self.rank), own);
            }
        });
    }

    /// Writes each query's partial over all keys, the last of which are the queries' own tokens.
    ///
    /// Threads share out spans as well as queries, so one token with a long context keeps them busy.
    fn attend(
        &self,
        engine: &mut Engine,
        keys: Grid,
        absorbed: &[f32],
        partials: &mut [f32],
        totals: &mut [f32],
    ) {
        let (backend, size) = (engine.backend(), partial_floats(self.rank));
        let queries = Grid::new(absorbed, self.position_floats());
        let (first, spans) =
            (keys.rows() - queries.rows() / self.heads, keys.rows().div_ceil(SPAN));
        let scale = ((self.own_dim + self.shared_dim) as f32).sqrt().recip();
        // Wide tiles multiply fastest, so they are cut only as far as the threads need.
        let tiles = queries
            .rows()
            .div_ceil(QUERIES)
            .max(engine.threads().div_ceil((keys.rows() / SPAN).max(1)));
        let count = queries.rows().div_ceil(tiles).next_multiple_of(LANES);

        let (at_once, floats) = (partials.len() / totals.len(), totals.len());
        for round in (0..spans).step_by(at_once) {
            let partials = &mut partials[..at_once.min(spans - round) * floats];
            let tasks = partials.chunks_mut(floats).zip(round..).flat_map(|(partials, span)| {
                partials
                    .chunks_mut(count * size)
                    .zip((0..).step_by(count))
                    .map(move |tile| (span, tile))
            });
            engine.for_each(tasks, |worker, (span, (out, query))| {
                let keys = keys.slice_rows(span * SPAN..keys.rows().min((span + 1) * SPAN));
                let tile = latent::Tile {
                    queries: queries.slice_rows(query..query + out.len() / size),
                    keys,
                    values: keys.slice_cols(0..self.rank),
                    scale,
                };
                let seen = |lane: usize| {
                    (first + (query + lane) / self.heads + 1).saturating_sub(span * SPAN)
                };
                tile.attend(backend, seen, &mut worker.floats, out);
            });
            engine.for_rows(totals, size, |query, total| {
                for (partials, span) in partials.chunks(floats).zip(round..) {
                    let partial = &partials[query * size..][..size];
                    match span {
                        0 => total.copy_from_slice(partial),
                        _ => span::merge(backend, total, partial),
                    }
                }
                if round + at_once >= spans {
                    span::finish(backend, total, self.rank);
                }
            });
        }
    }

    /// `out = Wv · mean` for each head.
    fn project(
        &self,
        engine: &mut Engine,
        projection: Matrix,
        method: Method,
        means: &[f32],
        out: &mut [f32],
    ) {
        let (backend, width) = (engine.backend(), partial_floats(self.rank));
        let (means, form) =
            (Grid::new(means, self.heads * width), Form::new(backend, method, &projection));
        let heads = GridMut::new(out, self.heads * self.value_dim).split_cols(self.value_dim);
        engine.for_each(heads.enumerate(), |worker, (head, (_, out))| {
            for token in 0..means.rows() {
                let mean = &means.row(token)[head * width..][..self.rank];
                worker.operand.set(backend, &form, token, mean);
            }
            let end = (head + 1) * (self.own_dim + self.value_dim);
            let values = projection.slice_rows(end - self.value_dim..end);
            backend.multiply(&values, worker.operand.all(), out, &mut worker.tile);
        });
    }
}
