//! Dividing the products of experts among the threads.

use std::ops::Range;

use waste_kernels::{GridMut, Matrix, Method};

/// Some of the tokens that chose one expert, which are multiplied together.
pub(super) struct Job {
    /// The expert's place in the wave, which is the experts that have arrived together.
    pub record: usize,
    /// The expert's number in its layer.
    pub expert: u32,
    /// A range of [`Assignments::tokens`](super::assignments::Assignments::tokens).
    pub tokens: Range<usize>,
    pub method: Method,
}

/// Some outputs of one matrix for the tokens of one job.
pub(super) struct Task<'a> {
    pub job: &'a Job,
    /// The row of the job's first token among those of all waiting jobs.
    pub first_row: usize,
    pub first_output: usize,
    pub out: GridMut<'a>,
}

impl Task<'_> {
    /// The rows of `matrix` that give this task's outputs.
    pub fn weights<'m>(&self, matrix: Matrix<'m>) -> Matrix<'m> {
        matrix.slice_rows(self.first_output..self.first_output + self.out.cols())
    }
}

/// Gives each job its rows of `out`, cut into about `parts` runs of columns.
pub(super) fn split_jobs<'a>(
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
pub(super) fn best_parts(jobs: usize, threads: usize, overhead: f32) -> usize {
    // Threads do not run in step, so on average half a part is spent waiting for the last.
    let wait = if threads > 1 { 0.5 } else { 0.0 };
    let rounds = |parts: usize| (jobs * parts).div_ceil(threads) as f32 + wait;
    let time = |parts: usize| rounds(parts) * (1.0 / parts as f32 + overhead);
    (1..=16).min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(1)
}
