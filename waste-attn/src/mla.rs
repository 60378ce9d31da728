//! Multi-head latent attention, with the key and value projections absorbed.

use waste_kernels::{Engine, Form, Grid, GridMut, Matrix, Method};

use crate::History;
use crate::softmax::{LANES, QUERIES, Tile};

/// Tokens whose absorbed queries are held at once.
const TOKENS: usize = 48;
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
    /// An empty history with room for `context` positions.
    pub fn history(&self, context: usize) -> History {
        History::new(1, self.position_floats(), context)
    }

    /// The floats that the history holds for each position.
    pub fn position_floats(&self) -> usize {
        self.rank + self.shared_dim
    }

    /// The floats that each worker of the engine needs.
    pub fn worker_floats(&self) -> usize {
        Tile::floats(QUERIES, self.position_floats(), self.rank).max(ROWS * self.rank)
    }

    /// The operand bytes that each worker of the engine needs.
    pub fn worker_operand_bytes(&self) -> usize {
        TOKENS * Form::max_bytes(Method::Exact, self.rank, false)
    }

    /// The scratch floats that [`forward`](Self::forward) needs for this many tokens.
    pub fn scratch_floats(&self, tokens: usize) -> usize {
        tokens.min(TOKENS) * self.heads * self.position_floats()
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
        for latent in latents.chunks(self.position_floats()) {
            history.push().for_each(|row| row.copy_from_slice(latent));
        }
        let q = q.chunks(TOKENS * self.heads * (self.own_dim + self.shared_dim));
        let out = out.chunks_mut(TOKENS * self.heads * self.value_dim);
        for (first, (q, out)) in (past..).step_by(TOKENS).zip(q.zip(out)) {
            let absorbed =
                &mut scratch[..self.scratch_floats(out.len() / self.heads / self.value_dim)];
            self.absorb(engine, projection, q, absorbed);
            self.attend(engine, history, first, absorbed);
            self.project(engine, projection, method, absorbed, out);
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

    /// Replaces the start of each absorbed query by its weighted mean of the latents.
    fn attend(&self, engine: &mut Engine, history: &History, first: usize, absorbed: &mut [f32]) {
        let (backend, width) = (engine.backend(), self.position_floats());
        let scale = ((self.own_dim + self.shared_dim) as f32).sqrt().recip();
        let share = (absorbed.len() / width).div_ceil(engine.threads());
        let count = share.next_multiple_of(LANES).min(QUERIES);
        let keys = history.plane(0);
        engine.for_each(
            absorbed.chunks_mut(count * width).enumerate(),
            |worker, (run, queries)| {
                let dims = [width, self.rank];
                let mut tile = Tile::new(backend, &mut worker.floats, queries.len() / width, dims);
                for (lane, query) in queries.chunks(width).enumerate() {
                    tile.set(lane, query, scale, first + (run * count + lane) / self.heads);
                }
                let means = tile.attend(keys, keys.slice_cols(0..self.rank));
                for (query, mean) in queries.chunks_mut(width).zip(means) {
                    query[..self.rank].copy_from_slice(mean);
                }
            },
        );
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
        let (backend, width) = (engine.backend(), self.position_floats());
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
