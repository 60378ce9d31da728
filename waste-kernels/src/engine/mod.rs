//! The engine, which runs kernels on all compute threads and owns their scratch memory.

mod limits;

pub use self::limits::Limits;
use crate::backends::Backend;
use crate::formats::{BLOCK, Matrix};
use crate::memory::{Floats, Grid, GridMut};
use crate::products::{Form, Method, Operand, PrepareTask, Tile, prepare};
use crate::threads::Team;

/// The most tokens that one pass over a matrix serves. More would not stay in the cache.
const TOKENS_PER_PASS: usize = 512;
/// The amount of work, in floats, below which a second thread costs more than it saves.
const MIN_PARALLEL_FLOATS: usize = 8192;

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
        prepare_in_parallel(self.backend, &mut self.team, &mut self.workers, x, targets);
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
            let passes = x.rows().div_ceil(self.operand.capacity(&form).min(TOKENS_PER_PASS));
            let per_pass = x.rows().div_ceil(passes.max(1)).max(1);
            for first in (0..x.rows()).step_by(per_pass) {
                let tokens = first..x.rows().min(first + per_pass);
                let (team, workers) = (&mut self.team, &mut self.workers);
                let targets = [(form, &mut self.operand)];
                prepare_in_parallel(backend, team, workers, x.slice_rows(tokens.clone()), targets);
                let sharing = products.iter().filter(|(other, ..)| *other == form);
                let rows = sharing.map(|(_, matrix, _)| matrix.rows()).sum();
                let grids = products.iter_mut().filter(|(other, ..)| *other == form).map(|p| {
                    let (_, matrix, out) = p;
                    let out = &mut out[tokens.start * matrix.rows()..tokens.end * matrix.rows()];
                    (*matrix, GridMut::new(out, matrix.rows()))
                });
                let tasks = RowChunks::new(grids, rows, workers.len());
                let operand = self.operand.all();
                team.for_each(workers, tasks, |worker, (matrix, out)| {
                    backend.multiply(&matrix, operand, out, &mut worker.tile);
                });
            }
        }
    }
}

/// Prepares every row of `x` for each target, on all threads if there is enough work.
fn prepare_in_parallel<const N: usize>(
    backend: Backend,
    team: &mut Team,
    workers: &mut [Worker],
    x: Grid,
    targets: [(Form, &mut Operand); N],
) {
    let floats: usize = targets.iter().map(|(form, _)| form.bytes() / 4 * x.rows()).sum();
    let tasks = targets.into_iter().flat_map(|(form, operand)| {
        operand.prepare_tasks(&form, 0..x.rows(), 2).map(move |task| (form, task))
    });
    let work = |(form, task): (Form, PrepareTask)| {
        prepare(backend, &form, &x.row(task.token)[task.cols], task.out);
    };
    if floats <= MIN_PARALLEL_FLOATS {
        tasks.for_each(work);
    } else {
        team.for_each(workers, tasks, |_, task| work(task));
    }
}

/// Hands out the rows of some products in chunks that shrink towards the end. Long chunks suit the
/// memory bus, and short last ones let the threads finish together.
struct RowChunks<'a, I> {
    products: I,
    current: Option<(Matrix<'a>, GridMut<'a>)>,
    rows_left: usize,
    threads: usize,
}

impl<I> RowChunks<'_, I> {
    fn new(products: I, rows: usize, threads: usize) -> Self {
        Self { products, current: None, rows_left: rows, threads }
    }
}

impl<'a, I: Iterator<Item = (Matrix<'a>, GridMut<'a>)>> Iterator for RowChunks<'a, I> {
    type Item = (Matrix<'a>, GridMut<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        let (matrix, out) = self.current.take().or_else(|| self.products.next())?;
        let share = (self.rows_left / (2 * self.threads)).max(1).next_multiple_of(BLOCK);
        self.rows_left -= share.min(matrix.rows());
        if share >= matrix.rows() {
            return Some((matrix, out));
        }
        let (head, tail) = out.split_at_col(share);
        self.current = Some((matrix.slice_rows(share..matrix.rows()), tail));
        Some((matrix.slice_rows(0..share), head))
    }
}
