//! Products of single matrices with all tokens of a batch.

use std::ops::Range;

use waste_kernels::Method;

use super::operand::Form;
use super::tiles::{MOST_ROWS, Tiles};
use super::weights::{Piece, Place, RowShape};
use super::{Gpu, Weights};
use crate::Result;
use crate::device::{Delivery, Room};
use crate::shaders::Kernel;
use crate::shaders::records::TILE_ROWS;

/// One matrix of a call, and how it is multiplied.
struct Job<'a> {
    weights: Weights<'a>,
    shape: RowShape,
    kernel: Kernel,
    form: Form<'a>,
    /// Which of the call's outputs is its own.
    target: usize,
    /// The blocks on its diagonal, each of which has an input of its own in every token.
    blocks: usize,
}

impl Gpu {
    /// For each pair, writes the matrix times every token of `x` to the slice, token by token.
    ///
    /// The matrices have the same number of columns. Passing several shares the upload of `x` and the wait.
    /// [`Method::Vector`] and [`Method::Exact`] round nothing, and [`Method::Tile`] may round `x` to bytes.
    pub fn matmul<'a, 'o>(
        &mut self,
        method: Method,
        x: &[f32],
        products: impl IntoIterator<Item = (Weights<'a>, &'o mut [f32])>,
    ) -> Result<()> {
        let (weights, mut targets): (Vec<_>, Vec<_>) = products.into_iter().unzip();
        self.multiply(method, x, &weights, 1, &mut targets)
    }

    /// As [`Engine::block_diagonal_matmul`](waste_kernels::Engine::block_diagonal_matmul).
    pub fn block_diagonal_matmul(
        &mut self,
        method: Method,
        weights: Weights,
        blocks: usize,
        x: &[f32],
        out: &mut [f32],
    ) -> Result<()> {
        assert!(weights.rows().is_multiple_of(blocks));
        self.multiply(method, x, &[weights], blocks, &mut [out])
    }

    fn multiply(
        &mut self,
        method: Method,
        x: &[f32],
        all: &[Weights],
        blocks: usize,
        targets: &mut [&mut [f32]],
    ) -> Result<()> {
        self.stream.start()?;
        let jobs = all.iter().enumerate().map(|(target, &weights)| {
            let (shape, column_scales) = weights.shape()?;
            assert_eq!(x.len() * weights.rows(), targets[target].len() * blocks * shape.cols);
            let kernel = self.kernel(method, shape.format);
            Ok(Job {
                weights,
                shape,
                kernel,
                form: Form::new(kernel, &shape, column_scales),
                target,
                blocks,
            })
        });
        let jobs = jobs.collect::<Result<Vec<_>>>()?;
        for jobs in jobs.chunk_by(|a, b| a.form == b.form) {
            let (form, width) = (jobs[0].form, blocks * jobs[0].shape.cols);
            let most =
                (self.sizes.operand_bytes / (4 * blocks * form.row_words())).min(self.sizes.tokens);
            assert!(most > 0, "a token exceeds the workload");
            for (x, first) in x.chunks(most * width).zip((0..).step_by(most)) {
                self.set_operand(&form, x, targets)?;
                for job in jobs {
                    self.pass(job, first..first + x.len() / width, targets)?;
                }
            }
        }
        self.stream.finish(targets)?;
        let counters = &mut self.stream.counters;
        counters.products += jobs.len() as u64;
        counters.multiply_adds +=
            all.iter().map(|it| (it.rows() * x.len() / blocks) as u64).sum::<u64>();
        Ok(())
    }

    /// Multiplies all rows of a job by the `tokens` that the operand holds.
    fn pass(&mut self, job: &Job, tokens: Range<usize>, targets: &mut [&mut [f32]]) -> Result<()> {
        let (height, mut top) = (job.weights.rows() / job.blocks, 0);
        while top < job.weights.rows() {
            let rest = top..(top + MOST_ROWS).min((top / height + 1) * height);
            let (piece, rows) = self.next_rows(job, rest, tokens.len(), targets)?;
            let stream = &mut self.stream;
            let (stride, cols) = (job.weights.rows(), rows.len());
            let start = tokens.start * stride + rows.start;
            let output = stream.deliver(Delivery {
                target: job.target,
                start,
                stride,
                rows: tokens.len(),
                cols,
            });
            stream.charge(tokens.len() * rows.len() * job.shape.cols);

            let within = rows.start - piece.rows.start..rows.end - piece.rows.start;
            let mut tiles = Tiles::new(job.kernel, piece.shape, within);
            let inputs = (0..tokens.len()).map(|token| (token * job.blocks + top / height) as u32);
            tiles.add(piece.place, inputs, output);
            let results = stream.results.clone();
            tiles.dispatch(stream, [&piece.buffer, &self.operand, &results]);
            top = rows.end;
        }
        Ok(())
    }

    /// Takes as many of the rows `rest` as a submission has room for, and uploads them unless they are resident.
    fn next_rows(
        &mut self,
        job: &Job,
        rest: Range<usize>,
        tokens: usize,
        targets: &mut [&mut [f32]],
    ) -> Result<(Piece, Range<usize>)> {
        let row =
            Room { upload_bytes: 0, result_floats: tokens, multiply_adds: tokens * job.shape.cols };
        let fitting = |room: Room| match job.weights {
            Weights::Host(_) => room.count(row).min(job.shape.rows_within(room.upload_bytes)),
            Weights::Resident(_) => room.count(row),
        };
        if fitting(self.stream.room()) < rest.len().min(TILE_ROWS) {
            self.stream.submit(targets)?;
        }
        let count = (fitting(self.stream.room()) / TILE_ROWS).max(1) * TILE_ROWS;
        let rows = rest.start..rest.end.min(rest.start + count);
        match job.weights {
            Weights::Host(matrix) => {
                let (shape, layout) = RowShape::of(&matrix.slice_rows(rows.clone()))?;
                let (place, buffer) =
                    (Place::upload(&mut self.stream, &layout)?, self.stream.uploads.clone());
                Ok((Piece { buffer, rows: rows.clone(), shape, place }, rows))
            }
            Weights::Resident(resident) => {
                let pieces = &resident.pieces;
                let piece = &pieces[pieces.partition_point(|piece| piece.rows.end <= rows.start)];
                Ok((piece.clone(), rows.start..rows.end.min(piece.rows.end)))
            }
        }
    }
}
