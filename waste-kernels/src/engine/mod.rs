//! The engine, which runs kernels on all compute threads and owns their scratch memory.

mod alone;
mod block_diagonal;
mod limits;

use std::time::Duration;

pub use self::limits::Limits;
use crate::backends::Backend;
use crate::formats::{BLOCK, Matrix};
use crate::memory::{Floats, Grid, GridMut};
use crate::products::{Form, Method, Operand, PrepareTask, Tile, Tokens, prepare};
use crate::threads::Team;

/// The most tokens that one pass over a matrix serves. More would not stay in the cache.
const TOKENS_PER_PASS: usize = 512;
/// The amount of work, in floats, below which a second thread costs more than it saves.
const MIN_PARALLEL_FLOATS: usize = 8192;

/// The fewest bytes of weights that are worth handing to a thread, unless they are a whole block of rows.
const LEAST_BYTES: usize = 32 << 10;
/// The fewest multiply-adds in a part of a block of rows.
const MIN_PART_WORK: usize = 1 << 16;
/// The fewest tokens that are worth another expansion of the same weights.
const MIN_PART_TOKENS: usize = 24;

/// The sizes of an [`Engine`]'s buffers.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Sizes {
    /// Bytes for the prepared tokens of [`Engine::matmul`]: at least one token of any matrix.
    pub operand_bytes: usize,
    /// The length of [`Worker::floats`].
    pub worker_floats: usize,
    /// The bytes of [`Worker::operand`].
    pub worker_operand_bytes: usize,
}

impl Sizes {
    /// The sizes that [`Engine::matmul`] needs for matrices of up to `cols` columns.
    pub fn for_columns(cols: usize) -> Self {
        let table = Form::max_bytes(Method::Vector, cols, true);
        let batch = TOKENS_PER_PASS * Form::max_bytes(Method::Tile, cols, false) / 3;
        Self { operand_bytes: table.max(batch), ..Self::default() }
    }

    /// The memory of an engine with these sizes, thread stacks included.
    pub fn memory(&self, threads: usize) -> usize {
        const STACK: usize = 128 << 10;
        let worker = Tile::BYTES + self.worker_floats * 4 + self.worker_operand_bytes + STACK;
        self.operand_bytes + threads * worker
    }
}

/// One thread's scratch memory. Its contents last for one item of work.
#[derive(Debug)]
#[non_exhaustive]
pub struct Worker {
    /// The scratch memory that [`Backend::multiply`] takes.
    pub tile: Tile,
    /// A buffer for activations that only this thread multiplies.
    pub operand: Operand,
    /// Scratch floats for any other use.
    pub floats: Floats,
}

/// Runs kernels on a team of threads, of which the caller is one. It never allocates once built.
pub struct Engine {
    backend: Backend,
    team: Team,
    workers: Vec<Worker>,
    operand: Operand,
    /// For each thread, if there are several, an engine that runs on that thread [alone](Self::for_each_alone).
    solos: Vec<Engine>,
}

impl Engine {
    /// Starts `threads - 1` threads. Each calls `on_start` with its number, from 1.
    pub fn new(
        backend: Backend,
        threads: usize,
        sizes: Sizes,
        on_start: impl Fn(usize) + Send + Sync + 'static,
    ) -> std::io::Result<Self> {
        assert!(threads > 0);
        let worker = |_| Worker {
            tile: Tile::default(),
            operand: Operand::new(sizes.worker_operand_bytes),
            floats: Floats::zeros(sizes.worker_floats),
        };
        Ok(Self {
            backend,
            team: Team::new(threads, on_start)?,
            workers: (0..threads).map(worker).collect(),
            operand: Operand::new(sizes.operand_bytes),
            solos: Self::solos(backend, threads)?,
        })
    }

    /// The instruction set in use.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// The number of threads, the caller's included.
    pub fn threads(&self) -> usize {
        self.workers.len()
    }

    /// The time so far of the work that came in several items, so that threads could share it.
    pub fn parallel_time(&self) -> Duration {
        self.team.parallel_time
    }

    /// Calls `work` on every item, on all threads. Items are started in order.
    pub fn for_each<I: Iterator + Send>(
        &mut self,
        items: I,
        work: impl Fn(&mut Worker, I::Item) + Sync,
    ) {
        self.team.for_each(&mut self.workers, items, work);
    }

    /// Calls `work` with the number and the floats of each row, on all threads if that pays.
    pub fn for_rows(
        &mut self,
        rows: &mut [f32],
        cols: usize,
        work: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let height = MIN_PARALLEL_FLOATS.div_ceil(cols);
        let run = |(run, rows): (usize, &mut [f32])| {
            for (row, floats) in rows.chunks_exact_mut(cols).enumerate() {
                work(run * height + row, floats);
            }
        };
        if rows.len() <= height * cols {
            run((0, rows));
        } else {
            self.for_each(rows.chunks_mut(height * cols).enumerate(), |_, item| run(item));
        }
    }

    /// Prepares every row of `x` for each of `targets`, in its form.
    pub fn prepare<const N: usize>(&mut self, x: Grid, targets: [(Form, &mut Operand); N]) {
        let (team, workers) = (&mut self.team, &mut self.workers);
        prepare_in_parallel(self.backend, team, workers, x.rows(), |row| x.row(row), targets);
    }

    /// For each pair, writes the matrix times every token of `x` to the slice, token by token.
    ///
    /// The matrices have the same number of columns. Passing several shares the preparation of
    /// `x` and the wait for the last thread.
    pub fn matmul<const N: usize>(
        &mut self,
        method: Method,
        x: &[f32],
        products: [(Matrix, &mut [f32]); N],
    ) {
        let backend = self.backend;
        let x = Grid::new(x, products[0].0.cols());
        let mut products = products.map(|(matrix, out)| {
            assert_eq!((matrix.cols(), out.len()), (x.cols(), x.rows() * matrix.rows()));
            (Form::new(backend, method, &matrix), matrix, out)
        });
        for product in 0..N {
            let form = products[product].0;
            if products[..product].iter().any(|(earlier, ..)| *earlier == form) {
                continue;
            }
            let per_pass = self.tokens_per_pass(&form, x.rows());
            for first in (0..x.rows()).step_by(per_pass) {
                let tokens = first..x.rows().min(first + per_pass);
                let (team, workers) = (&mut self.team, &mut self.workers);
                let (row, targets) = (|row| x.row(first + row), [(form, &mut self.operand)]);
                prepare_in_parallel(backend, team, workers, tokens.len(), row, targets);
                let sharing = products.iter().filter(|(other, ..)| *other == form);
                let rows = sharing.map(|(_, matrix, _)| matrix.rows()).sum();
                let operand = self.operand.all();
                let grids = products.iter_mut().filter(|(other, ..)| *other == form).map(|p| {
                    let (_, matrix, out) = p;
                    let out = &mut out[tokens.start * matrix.rows()..tokens.end * matrix.rows()];
                    Product { matrix: *matrix, x: operand, out: GridMut::new(out, matrix.rows()) }
                });
                multiply_in_parallel(backend, team, workers, grids, rows);
            }
        }
    }

    /// Divides `tokens` evenly into as few passes over a matrix as the operand allows.
    fn tokens_per_pass(&self, form: &Form, tokens: usize) -> usize {
        let passes = tokens.div_ceil(self.operand.capacity(form).min(TOKENS_PER_PASS));
        tokens.div_ceil(passes.max(1)).max(1)
    }
}

/// Prepares the first `rows` results of `row` for each target, on all threads if there is enough work.
fn prepare_in_parallel<'x, const N: usize>(
    backend: Backend,
    team: &mut Team,
    workers: &mut [Worker],
    rows: usize,
    row: impl Fn(usize) -> &'x [f32] + Sync,
    targets: [(Form, &mut Operand); N],
) {
    let floats: usize = targets.iter().map(|(form, _)| form.bytes() / 4 * rows).sum();
    let tasks = targets.into_iter().flat_map(|(form, operand)| {
        operand.prepare_tasks(&form, 0..rows, 2).map(move |task| (form, task))
    });
    let work = |(form, task): (Form, PrepareTask)| {
        prepare(backend, &form, &row(task.token)[task.cols], task.out);
    };
    if floats <= MIN_PARALLEL_FLOATS {
        tasks.for_each(work);
    } else {
        team.for_each(workers, tasks, |_, task| work(task));
    }
}

/// A matrix, the tokens that it multiplies, and the place of the results.
struct Product<'a> {
    matrix: Matrix<'a>,
    x: Tokens<'a>,
    out: GridMut<'a>,
}

impl Product<'_> {
    /// Cuts it into about `parts`, as far as that pays: by tokens if it has many, and else by rows.
    fn split(self, parts: usize) -> impl Iterator<Item = Self> + Send {
        let Self { matrix, x, out } = self;
        let (tokens, rows) = (out.rows(), matrix.rows());
        let parts = parts.min(tokens * rows * matrix.cols() / MIN_PART_WORK).max(1);
        let runs = parts.min(tokens / MIN_PART_TOKENS).max(1);
        // A tile costs as much with a few rows as with a whole block.
        let step = if x.is_for_tiles() { BLOCK } else { matrix.row_step() };
        let height = rows.div_ceil(parts / runs).next_multiple_of(step);
        out.split_rows(tokens.div_ceil(runs)).flat_map(move |(token, out)| {
            out.split_cols(height).map(move |(row, out)| Self {
                matrix: matrix.slice_rows(row..row + out.cols()),
                x: x.skip(token),
                out,
            })
        })
    }
}

/// Runs some products, whose matrices have `rows` rows in all, as one job.
fn multiply_in_parallel<'a>(
    backend: Backend,
    team: &mut Team,
    workers: &mut [Worker],
    products: impl Iterator<Item = Product<'a>> + Send,
    rows: usize,
) {
    let tasks = RowChunks { products, current: None, rows_left: rows, threads: workers.len() };
    let work = |worker: &mut Worker, Product { matrix, x, out }| {
        backend.multiply(&matrix, x, out, &mut worker.tile);
    };
    // Routers and hyper-connections have long rows, but may have fewer blocks than there are threads.
    match workers.len().div_ceil(rows.div_ceil(BLOCK)) {
        1 => team.for_each(workers, tasks, work),
        parts => team.for_each(workers, tasks.flat_map(|task| task.split(parts)), work),
    }
}

/// Hands out the rows of some products in chunks that shrink towards the end. Long chunks suit the
/// memory bus, and short last ones let the threads finish together.
struct RowChunks<'a, I> {
    products: I,
    current: Option<Product<'a>>,
    rows_left: usize,
    threads: usize,
}

impl<'a, I: Iterator<Item = Product<'a>>> Iterator for RowChunks<'a, I> {
    type Item = Product<'a>;

    fn next(&mut self) -> Option<Self::Item> {
        let Product { matrix, x, out } = self.current.take().or_else(|| self.products.next())?;
        // A tile costs as much with a few rows as with a whole block, and so does widening for a batch.
        let is_batch = x.is_for_tiles() || out.rows() >= 4;
        let step = if is_batch {
            BLOCK
        } else {
            matrix
                .row_step()
                .max(LEAST_BYTES * matrix.rows() / matrix.bytes())
                .next_power_of_two()
                .min(BLOCK)
        };
        let share = (self.rows_left / (2 * self.threads)).max(1).next_multiple_of(step);
        self.rows_left -= share.min(matrix.rows());
        if share >= matrix.rows() {
            return Some(Product { matrix, x, out });
        }
        let (head, tail) = out.split_at_col(share);
        self.current =
            Some(Product { matrix: matrix.slice_rows(share..matrix.rows()), x, out: tail });
        Some(Product { matrix: matrix.slice_rows(0..share), x, out: head })
    }
}
