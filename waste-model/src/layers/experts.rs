//! Running routed experts on their tokens, in whatever order they arrive.

use std::cmp::Reverse;
use std::ops::Range;

use waste_cache::{Demand, ReadError, Reads, Wave};
use waste_format::{Part, model as spec};
use waste_kernels::{Activation, Form, Grid, GridMut, Matrix, Method, Operand};

use crate::banks::{Banks, Decoder};
use crate::batch::{Arithmetic, Context};
use crate::profile::Phase;
use crate::scratch::{FEW, Needs};

/// The most tokens of one expert that a thread multiplies at once.
const JOB_TOKENS: usize = 192;
/// The most pairs of a token and an expert whose inner activations are held at once.
const GROUP_ROWS: usize = 768;

/// The choices of a batch, grouped by expert.
pub(super) struct Assignments {
    /// The chosen experts, the most popular first.
    demands: Vec<Demand>,
    /// The tokens of each expert, one expert after another.
    tokens: Vec<u32>,
    /// For each choice, its place among its expert's tokens.
    ranks: Vec<u32>,
    /// For each expert, where its tokens start, and where its outputs do once it has run.
    first_token: Vec<u32>,
    first_output: Vec<u32>,
}

impl Assignments {
    pub fn new(moe: &spec::Moe, tokens: usize) -> Self {
        Self {
            demands: Vec::with_capacity(moe.experts),
            tokens: vec![0; tokens * moe.top_k],
            ranks: vec![0; tokens * moe.top_k],
            first_token: vec![0; moe.experts],
            first_output: vec![0; moe.experts],
        }
    }

    /// Groups `chosen`, which has `top_k` experts for each token.
    pub fn group(&mut self, chosen: &[u32], top_k: usize) {
        let counts = &mut self.first_token;
        counts.fill(0);
        self.demands.clear();
        for (rank, &expert) in self.ranks.iter_mut().zip(chosen) {
            *rank = counts[expert as usize];
            counts[expert as usize] += 1;
            if *rank == 0 {
                self.demands.push(Demand { expert, tokens: 0 });
            }
        }
        self.demands.iter_mut().for_each(|demand| demand.tokens = counts[demand.expert as usize]);
        // Long jobs first keep the threads busy while the short ones are still being read.
        self.demands.sort_unstable_by_key(|demand| (Reverse(demand.tokens), demand.expert));
        let mut start = 0;
        for demand in &self.demands {
            self.first_token[demand.expert as usize] = start;
            start += demand.tokens;
        }
        for (choice, (&expert, rank)) in chosen.iter().zip(&self.ranks).enumerate() {
            self.tokens[(self.first_token[expert as usize] + rank) as usize] =
                (choice / top_k) as u32;
        }
    }

    pub fn demands(&self) -> &[Demand] {
        &self.demands
    }

    /// The row of the outputs that answers a choice of `expert`.
    pub fn output_row(&self, choice: usize, expert: u32) -> usize {
        (self.first_output[expert as usize] + self.ranks[choice]) as usize
    }
}

/// A layer's experts, on their way.
pub(super) struct Request<'c> {
    pub reads: Reads<'c, Banks>,
    /// The most experts to take at a time.
    pub wave: usize,
    /// The most experts to guess for the next layer.
    pub lookahead: usize,
}

/// Some tokens of one expert of a wave.
struct Job {
    record: usize,
    /// A range of [`Assignments::tokens`].
    tokens: Range<usize>,
    method: Method,
}

/// The buffers between an expert's input and its output.
pub(super) struct Pipeline {
    /// The batch's input for [`Method::Vector`], whose form differs between gate and up.
    vectors: [Operand; 2],
    /// The batch's input for any other method.
    batched: Operand,
    gate: waste_kernels::Floats,
    up: waste_kernels::Floats,
    jobs: Vec<Job>,
}

impl Pipeline {
    /// The bytes of each vector operand and of the batched one, and the rows of inner activations.
    fn sizes(moe: &spec::Moe, tokens: usize) -> (usize, usize, usize) {
        let vector = tokens.min(FEW) * Form::max_bytes(Method::Vector, moe.width, true);
        let batched = tokens * Form::max_bytes(Method::Exact, moe.width, true);
        (vector, batched, GROUP_ROWS.min(tokens * moe.top_k))
    }

    pub fn bytes(moe: &spec::Moe, tokens: usize) -> usize {
        let (vector, batched, rows) = Self::sizes(moe, tokens);
        2 * vector + batched + rows * (8 * moe.inner + size_of::<Job>())
    }

    pub fn needs(moe: &spec::Moe, needs: &mut Needs) {
        let vector = Arithmetic::VECTOR_TOKENS * Form::max_bytes(Method::Vector, moe.inner, true);
        let batched =
            JOB_TOKENS.min(needs.tokens) * Form::max_bytes(Method::Exact, moe.inner, true);
        needs.worker(moe.inner, vector.max(batched));
    }

    pub fn new(moe: &spec::Moe, tokens: usize) -> Self {
        let (vector, batched, rows) = Self::sizes(moe, tokens);
        let [gate, up] = [rows * moe.inner; 2].map(waste_kernels::Floats::zeros);
        let vectors = [vector; 2].map(Operand::new);
        Self { vectors, batched: Operand::new(batched), gate, up, jobs: Vec::with_capacity(rows) }
    }
}

/// The routed experts of one layer.
pub(super) struct Experts {
    decoder: Decoder,
    activation: Activation,
    width: usize,
    inner: usize,
}

impl Experts {
    pub fn new(decoder: Decoder, moe: &spec::Moe, activation: Activation) -> Self {
        Self { decoder, activation, width: moe.width, inner: moe.inner }
    }

    /// Writes each expert's output for each of its tokens.
    pub fn run(
        &self,
        cx: &mut Context,
        x: &[f32],
        Request { mut reads, wave, .. }: Request,
        assignments: &mut Assignments,
        pipeline: &mut Pipeline,
        mut outputs: &mut [f32],
    ) -> Result<(), ReadError<String>> {
        let (mut prepared, mut written) = (false, 0);
        cx.clock.lap(Phase::Other);
        while let Some(wave) = reads.next_wave(wave)? {
            cx.clock.lap(Phase::Waiting);
            if !std::mem::replace(&mut prepared, true) {
                self.prepare(cx, x, wave.get(0).1, &assignments.demands, pipeline);
            }
            let mut rows = 0;
            pipeline.jobs.clear();
            for (record, (index, _)) in wave.iter().enumerate() {
                let Demand { expert, tokens } = assignments.demands[index];
                assignments.first_output[expert as usize] = written;
                written += tokens;
                let (start, count) =
                    (assignments.first_token[expert as usize] as usize, tokens as usize);
                let method = cx.expert_method(count);
                let most =
                    if method == Method::Vector { Arithmetic::VECTOR_TOKENS } else { JOB_TOKENS };
                let size = count.div_ceil(count.div_ceil(most));
                for first in (start..start + count).step_by(size) {
                    let tokens = first..(start + count).min(first + size);
                    if (rows + tokens.len()) * self.inner > pipeline.gate.len() {
                        self.finish(cx, &wave, &assignments.tokens, pipeline, &mut outputs);
                        rows = 0;
                    }
                    rows += tokens.len();
                    pipeline.jobs.push(Job { record, tokens, method });
                }
            }
            self.finish(cx, &wave, &assignments.tokens, pipeline, &mut outputs);
            cx.clock.lap(Phase::Experts);
        }
        Ok(())
    }

    /// Prepares the batch's input in the forms that its experts call for. All experts of a layer
    /// share their forms, so any `record` shows them.
    fn prepare(
        &self,
        cx: &mut Context,
        x: &[f32],
        record: &[u8],
        demands: &[Demand],
        p: &mut Pipeline,
    ) {
        let (backend, x) = (cx.engine.backend(), Grid::new(x, self.width));
        let form = |method, part| Form::new(backend, method, &self.decoder.matrix(record, part));
        let [most, least] =
            [0, demands.len() - 1].map(|i| cx.expert_method(demands[i].tokens as usize));
        if most != Method::Vector {
            cx.engine.prepare(x, [(form(most, Part::Gate), &mut p.batched)]);
        }
        if least == Method::Vector {
            let [gate, up] = &mut p.vectors;
            cx.engine.prepare(x, [(form(least, Part::Gate), gate), (form(least, Part::Up), up)]);
        }
    }

    /// Runs the waiting jobs, and takes their rows from the front of `outputs`.
    fn finish(
        &self,
        cx: &mut Context,
        wave: &Wave<Banks>,
        tokens: &[u32],
        pipeline: &mut Pipeline,
        outputs: &mut &mut [f32],
    ) {
        let Pipeline { vectors, batched, gate, up, jobs } = pipeline;
        let (backend, threads) = (cx.engine.backend(), cx.engine.threads());
        let matrix = |job: &Job, part| self.decoder.matrix(wave.get(job.record).1, part);

        let parts = best_parts(2 * jobs.len(), threads, 0.03);
        let tasks = [(Part::Gate, &mut **gate), (Part::Up, &mut **up)].into_iter().flat_map(
            |(part, rows)| share_out(jobs, rows, self.inner, parts).map(move |task| (part, task)),
        );
        cx.engine.for_each(tasks, |worker, (part, task)| {
            let is_vector = task.job.method == Method::Vector;
            let x = if is_vector { &vectors[part as usize] } else { &*batched };
            let (weights, x) =
                (task.weights(matrix(task.job, part)), x.pick(&tokens[task.job.tokens.clone()]));
            backend.multiply(&weights, x, task.out, &mut worker.tile);
        });

        // Each part of a job prepares the whole inner activation for itself.
        let parts = best_parts(
            jobs.len(),
            threads,
            if jobs[0].method == Method::Vector { 0.2 } else { 0.05 },
        );
        let rows: usize = jobs.iter().map(|job| job.tokens.len()).sum();
        let out = outputs.split_off_mut(..rows * self.width).expect("a row for each choice");
        let (gate, up) = (Grid::new(gate, self.inner), Grid::new(up, self.inner));
        cx.engine.for_each(share_out(jobs, out, self.width, parts), |worker, task| {
            let weights = task.weights(matrix(task.job, Part::Down));
            let form = Form::new(backend, task.job.method, &weights);
            for token in 0..task.job.tokens.len() {
                let inner = &mut worker.floats[..self.inner];
                inner.copy_from_slice(gate.row(task.first_row + token));
                backend.activate(self.activation, inner, up.row(task.first_row + token));
                worker.operand.set(backend, &form, token, inner);
            }
            backend.multiply(&weights, worker.operand.all(), task.out, &mut worker.tile);
        });

        for job in jobs.drain(..) {
            for part in Part::ALL {
                cx.clock.count_product(Phase::Experts, &matrix(&job, part), job.tokens.len());
            }
        }
    }
}

/// Some outputs of one matrix for the tokens of one job.
struct Task<'a> {
    job: &'a Job,
    /// The row of the job's first token among those of all waiting jobs.
    first_row: usize,
    first_output: usize,
    out: GridMut<'a>,
}

impl Task<'_> {
    fn weights<'m>(&self, matrix: Matrix<'m>) -> Matrix<'m> {
        matrix.slice_rows(self.first_output..self.first_output + self.out.cols())
    }
}

/// Gives each job its rows of `out`, cut into about `parts` runs of columns.
fn share_out<'a>(
    jobs: &'a [Job],
    mut out: &'a mut [f32],
    cols: usize,
    parts: usize,
) -> impl Iterator<Item = Task<'a>> + Send {
    let mut rows = 0;
    jobs.iter().flat_map(move |job| {
        let first_row = rows;
        rows += job.tokens.len();
        let out = out.split_off_mut(..job.tokens.len() * cols).expect("a row for each token");
        let runs = GridMut::new(out, cols).split_cols(cols.div_ceil(parts).next_multiple_of(128));
        runs.map(move |(first_output, out)| Task { job, first_row, first_output, out })
    })
}

/// Into how many parts to cut each of `jobs` equal jobs so that the threads finish soonest, when
/// every part costs an `overhead` that is this fraction of a job.
fn best_parts(jobs: usize, threads: usize, overhead: f32) -> usize {
    // Threads do not run in step, so on average half a part is spent waiting for the last.
    let wait = if threads > 1 { 0.5 } else { 0.0 };
    let rounds = |parts: usize| (jobs * parts).div_ceil(threads) as f32 + wait;
    let time = |parts: usize| rounds(parts) * (1.0 / parts as f32 + overhead);
    (1..=16).min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(1)
}
