//! Products with a block-diagonal matrix, such as a grouped output projection.

use super::{Engine, Product, multiply_in_parallel, prepare_in_parallel};
use crate::formats::Matrix;
use crate::memory::{Grid, GridMut};
use crate::products::{Form, Method};

impl Engine {
    /// Multiplies every token of `x` by a block-diagonal matrix, and writes the results token by token.
    ///
    /// `matrix` holds the `blocks` one above another. A token has an input for each block in turn, and
    /// its result has their outputs in the same order. An RVQ matrix needs blocks of a multiple of 64 rows.
    pub fn block_diagonal_matmul(
        &mut self,
        method: Method,
        matrix: Matrix,
        blocks: usize,
        x: &[f32],
        out: &mut [f32],
    ) {
        let (backend, x, height) =
            (self.backend, Grid::new(x, matrix.cols()), matrix.rows() / blocks);
        let (form, tokens) = (Form::new(backend, method, &matrix), x.rows() / blocks);
        assert_eq!(
            (matrix.rows(), x.rows(), out.len()),
            (blocks * height, blocks * tokens, tokens * matrix.rows())
        );
        // A block is expanded once for each pass, so the operand's room goes to tokens first. With few
        // tokens the inputs of all blocks fit, and the whole product is one job.
        let per_pass = self.tokens_per_pass(&form, tokens);
        let per_job = self.operand.capacity(&form) / per_pass;
        let (team, workers) = (&mut self.team, &mut self.workers);
        for (out, first_token) in
            out.chunks_mut(per_pass * matrix.rows()).zip((0..).step_by(per_pass))
        {
            let jobs = GridMut::new(out, matrix.rows()).split_cols(per_job * height);
            for (first_row, out) in jobs {
                let (count, rows) = (out.rows(), out.cols());
                let input = |slot: usize| {
                    x.row((first_token + slot % count) * blocks + first_row / height + slot / count)
                };
                let targets = [(form, &mut self.operand)];
                prepare_in_parallel(backend, team, workers, rows / height * count, input, targets);
                let operand = self.operand.all();
                let products = out.split_cols(height).map(|(row, out)| Product {
                    matrix: matrix.slice_rows(first_row + row..first_row + row + height),
                    x: operand.skip(row / height * count),
                    out,
                });
                multiply_in_parallel(backend, team, workers, products, rows);
            }
        }
    }
}
