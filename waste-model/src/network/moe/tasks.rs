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

/// Rows are handed out in multiples of this, which suits every format.
pub(super) const ROW_STEP: usize = 64;

impl Job {
    /// The time that one output takes, in units of a token. Fetching and decoding the weights is worth
    /// about three.
    fn cost(&self) -> usize {
        self.tokens.len() + 3
    }
}

/// How the jobs of one step are cut into tasks. Those shrink as the work runs out, so that any number
/// of threads finish together, even if some are slower than others.
#[derive(Clone, Copy)]
pub(super) struct Cuts {
    pub threads: usize,
    /// The fewest outputs that are worth a task.
    pub least: usize,
    /// How many more matrices of each job follow in the same step.
    pub later_matrices: usize,
}

/// Gives each job its rows of `out`, cut into runs of columns.
pub(super) fn split_jobs<'a>(
    jobs: &'a [Job],
    mut out: &'a mut [f32],
    cols: usize,
    Cuts { threads, least, later_matrices }: Cuts,
) -> impl Iterator<Item = Task<'a>> + Send {
    let mut left = (1 + later_matrices) * cols * jobs.iter().map(Job::cost).sum::<usize>();
    let (mut jobs, mut rows, mut rest) = (jobs.iter(), 0, None);
    std::iter::from_fn(move || {
        let task = rest.take().or_else(|| {
            let (job, first_row) = (jobs.next()?, rows);
            rows += job.tokens.len();
            let out = out.split_off_mut(..job.tokens.len() * cols).expect("a row for each token");
            Some(Task { job, first_row, first_output: 0, out: GridMut::new(out, cols) })
        })?;
        let (cost, width) = (task.job.cost(), task.out.cols());
        let share = (left / (2 * threads * cost)).max(least).next_multiple_of(ROW_STEP);
        if threads == 1 || share + least > width {
            left -= width * cost;
            return Some(task);
        }
        left -= share * cost;
        let (head, tail) = task.out.split_at_col(share);
        rest = Some(Task { first_output: task.first_output + share, out: tail, ..task });
        Some(Task { out: head, ..task })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const COLS: usize = 2880;

    /// The share of the time for which threads of these `speeds` work, if each takes the next task when
    /// it is free. Every output must be given out exactly once.
    fn busy_share(tokens: &[usize], speeds: &[f64]) -> f64 {
        let job = |&count| Job { record: 0, expert: 0, tokens: 0..count, method: Method::Tile };
        let jobs = Vec::from_iter(tokens.iter().map(job));
        let mut out = vec![0.0; tokens.iter().sum::<usize>() * COLS];
        let cuts = Cuts { threads: speeds.len(), least: ROW_STEP, later_matrices: 0 };
        let (mut ends, mut work) = (vec![0f64; speeds.len()], 0.0);
        for mut task in split_jobs(&jobs, &mut out, COLS, cuts) {
            assert!(task.first_output.is_multiple_of(ROW_STEP));
            for token in 0..task.out.rows() {
                let places = (task.first_row + token) * COLS + task.first_output..;
                task.out.row(token).iter_mut().zip(places).for_each(|(out, at)| *out += at as f32);
            }
            let free = (0..ends.len()).min_by(|&a, &b| ends[a].total_cmp(&ends[b])).unwrap();
            let cost = (task.job.cost() * task.out.cols()) as f64;
            (ends[free], work) = (ends[free] + cost / speeds[free], work + cost);
        }
        assert!(out.iter().enumerate().all(|(at, &out)| out == at as f32));
        work / speeds.iter().sum::<f64>() / ends.into_iter().fold(0.0, f64::max)
    }

    #[test]
    fn any_threads_finish_together() {
        let mixed = [[1.0; 8], [0.5; 8]].concat();
        for speeds in [&[1.0][..], &[1.0; 2], &[0.5, 1.0], &mixed, &[1.0; 32]] {
            for tokens in [&[1; 10][..], &[90, 40, 12, 9, 9, 7, 3, 3, 2, 1, 1, 1]] {
                let share = busy_share(tokens, speeds);
                assert!(share > 0.85, "{share} for {tokens:?} on {speeds:?}");
            }
        }
    }
}
