//! Running routed experts on their tokens, in whatever order they arrive.

use waste_cache::{Demand, ReadError, Reads, Wave};
use waste_format::{Part, model as spec};
use waste_kernels::{Activation, Form, Grid, Method};

use super::MoeScratch;
use super::assignments::Assignments;
use super::biases::{BiasTables, Biases};
use super::buffers::{ExpertBuffers, JOB_TOKENS};
use super::tasks::{Cuts, Job, ROW_STEP, split_jobs};
use crate::compute::{Arithmetic, Context, Phase};
use crate::weights::banks::Banks;
use crate::weights::formats::ExpertViewer;
use crate::weights::trunk::TrunkLoader;

/// How many of a single token's outputs a thread sums at a time.
const SUM_COLS: usize = 512;

/// The reads of the experts that a layer has chosen.
pub(crate) struct ExpertReads<'c> {
    pub reads: Reads<'c, Banks>,
    /// The most experts to take at a time.
    pub wave: usize,
    /// The most experts to guess for the next layer.
    pub lookahead: usize,
}

/// The routed experts of one layer.
pub(super) struct Experts {
    #[cfg_attr(not(feature = "gpu"), expect(dead_code))]
    pub layer: usize,
    pub viewer: ExpertViewer,
    biases: Option<Biases>,
    pub activation: Activation,
    pub width: usize,
    pub inner: usize,
}

impl Experts {
    pub fn bind(
        layer: usize,
        viewer: ExpertViewer,
        moe: &spec::Moe,
        activation: Activation,
        loader: &mut TrunkLoader,
    ) -> Self {
        let biases = moe.biases.as_ref().map(|biases| Biases::bind(biases, loader));
        Self { layer, viewer, biases, activation, width: moe.width, inner: moe.inner }
    }

    pub fn biases<'a>(&self, cx: &Context<'a>) -> Option<BiasTables<'a>> {
        self.biases.as_ref().map(|biases| biases.tables(cx))
    }

    /// Writes the weighted sum of each token's experts to `sums`. Their input is `x`, or else what `sums`
    /// holds at first. `outputs` has room for a row for each choice.
    #[cfg_attr(not(feature = "gpu"), expect(unused_mut))]
    pub fn forward(
        &self,
        cx: &mut Context,
        x: Option<&[f32]>,
        mut request: ExpertReads,
        s: &mut MoeScratch,
        [sums, outputs]: [&mut [f32]; 2],
    ) -> Result<(), ReadError<String>> {
        let x = x.unwrap_or(sums);
        // A GPU that fails may have written anything, so it must not write to the input.
        #[cfg(feature = "gpu")]
        if self.try_on_gpu(cx, x, &mut request, s, &mut outputs[..x.len()])? {
            sums.copy_from_slice(&outputs[..sums.len()]);
            return Ok(());
        }
        self.run(cx, x, request, &mut s.assignments, &mut s.buffers, outputs)?;

        // Routing order, not arrival order: the timing of the disk must not reach the logits.
        let (backend, MoeScratch { top_k, chosen, weights, assignments, .. }) =
            (cx.engine.backend(), &*s);
        // A single token is shared out by columns, since its outputs lie in the caches of all threads.
        let step = if cx.tokens == 1 { SUM_COLS } else { self.width };
        let parts = sums.chunks_mut(self.width).enumerate().flat_map(|(token, sum)| {
            sum.chunks_mut(step).zip((0..).step_by(step)).map(move |part| (token, part))
        });
        cx.engine.for_each(parts, |_, (token, (sum, first))| {
            sum.fill(0.0);
            for choice in token * top_k..(token + 1) * top_k {
                let start = assignments.output_row(choice, chosen[choice]) * self.width + first;
                backend.add_scaled(sum, weights[choice], &outputs[start..][..sum.len()]);
            }
        });
        Ok(())
    }

    /// Writes each expert's output for each of its tokens.
    fn run(
        &self,
        cx: &mut Context,
        x: &[f32],
        ExpertReads { mut reads, wave, .. }: ExpertReads,
        assignments: &mut Assignments,
        buffers: &mut ExpertBuffers,
        mut outputs: &mut [f32],
    ) -> Result<(), ReadError<String>> {
        let (mut prepared, mut written) = (false, 0);
        cx.profiler.lap(Phase::Other);
        while let Some(wave) = reads.next_wave(wave)? {
            cx.profiler.lap(Phase::Waiting);
            if !std::mem::replace(&mut prepared, true) {
                self.prepare(cx, x, wave.get(0).1, &assignments.demands, buffers);
            }
            let mut rows = 0;
            buffers.jobs.clear();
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
                    if (rows + tokens.len()) * self.inner > buffers.gate.len() {
                        self.run_jobs(cx, &wave, &assignments.tokens, buffers, &mut outputs);
                        rows = 0;
                    }
                    rows += tokens.len();
                    buffers.jobs.push(Job { record, expert, tokens, method });
                }
            }
            self.run_jobs(cx, &wave, &assignments.tokens, buffers, &mut outputs);
            cx.profiler.lap(Phase::Experts);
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
        p: &mut ExpertBuffers,
    ) {
        let (backend, x) = (cx.engine.backend(), Grid::new(x, self.width));
        let form = |method, part| Form::new(backend, method, &self.viewer.matrix(record, part));
        let [most, least] =
            [0, demands.len() - 1].map(|i| cx.expert_method(demands[i].tokens as usize));
        if most != Method::Vector {
            cx.engine.prepare(x, [(form(most, Part::Gate), &mut p.batched)]);
        }
        if least == Method::Vector {
            let ([gate, up], forms) =
                (&mut p.vectors, [form(least, Part::Gate), form(least, Part::Up)]);
            p.up_shares_input = forms[0] == forms[1];
            match p.up_shares_input {
                true => cx.engine.prepare(x, [(forms[0], gate)]),
                false => cx.engine.prepare(x, [(forms[0], gate), (forms[1], up)]),
            }
        }
    }

    /// Runs the waiting jobs, and takes their rows from the front of `outputs`.
    fn run_jobs(
        &self,
        cx: &mut Context,
        wave: &Wave<Banks>,
        tokens: &[u32],
        buffers: &mut ExpertBuffers,
        outputs: &mut &mut [f32],
    ) {
        let ExpertBuffers { vectors, up_shares_input, batched, gate, up, jobs } = buffers;
        let vectors = [&vectors[0], &vectors[usize::from(!*up_shares_input)]];
        let (backend, threads) = (cx.engine.backend(), cx.engine.threads());
        let matrix = |job: &Job, part| self.viewer.matrix(wave.get(job.record).1, part);

        let matrices = [(Part::Gate, &mut **gate, 1), (Part::Up, &mut **up, 0)];
        let tasks = matrices.into_iter().flat_map(|(part, rows, later_matrices)| {
            let cuts = Cuts { threads, least: ROW_STEP, later_matrices };
            split_jobs(jobs, rows, self.inner, cuts).map(move |task| (part, task))
        });
        cx.engine.for_each(tasks, |worker, (part, task)| {
            let is_vector = task.job.method == Method::Vector;
            let x = if is_vector { vectors[part as usize] } else { &*batched };
            let (weights, x) =
                (task.weights(matrix(task.job, part)), x.pick(&tokens[task.job.tokens.clone()]));
            backend.multiply(&weights, x, task.out, &mut worker.tile);
        });

        // Each task prepares the whole inner activation for itself, which takes as long as a hundred
        // outputs or more.
        let cuts = Cuts { threads, least: 256.max(self.width / 8), later_matrices: 0 };
        let rows: usize = jobs.iter().map(|job| job.tokens.len()).sum();
        let out = outputs.split_off_mut(..rows * self.width).expect("a row for each choice");
        let (gate, up) = (Grid::new(gate, self.inner), Grid::new(up, self.inner));
        let biases = self.biases(cx);
        cx.engine.for_each(split_jobs(jobs, out, self.width, cuts), |worker, mut task| {
            let (weights, expert) =
                (task.weights(matrix(task.job, Part::Down)), task.job.expert as usize);
            let form = Form::new(backend, task.job.method, &weights);
            let (inner, scratch) = worker.floats.split_at_mut(self.inner);
            let mut bias = biases.map(|biases| biases.gate_up(expert, scratch));
            for token in 0..task.job.tokens.len() {
                inner.copy_from_slice(gate.row(task.first_row + token));
                let up = up.row(task.first_row + token);
                let up = bias.as_mut().map_or(up, |bias| bias.add(inner, up));
                backend.activate(self.activation, inner, up);
                worker.operand.set(backend, &form, token, inner);
            }
            backend.multiply(&weights, worker.operand.all(), task.out.reborrow(), &mut worker.tile);
            if let Some(biases) = biases {
                biases.add_down(expert, task.first_output, task.out, scratch);
            }
        });

        for job in jobs.drain(..) {
            for part in Part::ALL {
                cx.profiler.count_product(Phase::Experts, &matrix(&job, part), job.tokens.len());
            }
        }
    }
}
