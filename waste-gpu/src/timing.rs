//! Timing a GPU against the CPU, to find how large each kind of work must be for the GPU to win.
//!
//! A GPU pays for every transfer and every wait, so it loses on small work, and its lead grows with the size.

use std::time::{Duration, Instant};

use waste_kernels::{Activation, Backend, Engine, Matrix, Method};

use crate::{Adapter, Choice, Error, Expert, Gpu, Resident, Result, Sizes, Weights, Workload};

/// The GPU has to be this many times as fast, since brief timings are noisy.
const MARGIN: f64 = 1.2;
/// A timing is the best of this many runs, or of those that start within `PATIENCE`. The first run may
/// include compiling a shader, so there are at least two.
const RUNS: usize = 5;
const PATIENCE: Duration = Duration::from_millis(200);
/// A GPU that takes this long for one size, and loses, is not tried on larger ones.
const HOPELESS: Duration = Duration::from_millis(500);

/// The sizes that are tried: tokens for a matrix, tokens for each expert, and rows for a single token.
const MATRIX_TOKENS: [usize; 3] = [32, 128, 512];
const EXPERT_TOKENS: [usize; 5] = [1, 4, 16, 64, 256];
const RESIDENT_ROWS: [usize; 4] = [256, 1024, 4096, 16_384];
/// The columns of every matrix, and the rows of those that take many tokens.
const COLS: usize = 2048;
const EXPERTS: usize = 8;

/// For each kind of work, the least size at which a GPU is faster than the CPU, or `None` if there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Crossovers {
    /// The tokens that multiply a matrix which has to be uploaded.
    pub matrix_tokens: Option<usize>,
    /// The tokens of each expert.
    pub expert_tokens: Option<usize>,
    /// The bytes of a resident matrix that a single token multiplies.
    pub resident_bytes: Option<usize>,
}

impl Crossovers {
    /// Times both with random weights, in a few seconds and about 500 MB. The CPU runs `backend` on so many
    /// `threads`. The disk is not involved.
    pub fn measure(adapter: &Adapter, backend: Backend, threads: usize) -> Result<Self> {
        let engine = Engine::new(backend, threads, waste_kernels::Sizes::for_columns(COLS), |_| {});
        let engine = engine.map_err(|error| Error::Refused(error.to_string()))?;
        let (tokens, rows) = (MATRIX_TOKENS[2], RESIDENT_ROWS[3]);
        let workload = Workload::new(tokens).matrix([rows, COLS], rows * COLS);
        let top_k = EXPERTS * EXPERT_TOKENS[4] / tokens;
        let workload = workload.experts([COLS; 2], 3 * COLS * COLS / 2, EXPERTS, top_k);
        let gpu = Gpu::open(adapter, Sizes::new(adapter, &workload)?)?;
        let pool = Pool::new(2 * rows * COLS);
        let x = Vec::from_iter(
            pool.codes[..tokens * COLS].iter().map(|&code| f32::from(code as i8) / 64.0),
        );
        let mut race = Race { gpu, engine, out: x.clone(), x, pool, turn: 0 };
        Ok(Self {
            matrix_tokens: crossover(&MATRIX_TOKENS, |tokens| race.matrix(tokens))?,
            expert_tokens: crossover(&EXPERT_TOKENS, |tokens| race.experts(tokens))?,
            resident_bytes: crossover(&RESIDENT_ROWS, |rows| race.resident(rows))?
                .map(|rows| rows * COLS),
        })
    }
}

/// The least of the rising `sizes` at which the GPU wins. `time` gives the GPU's time and then the CPU's.
fn crossover(
    sizes: &[usize],
    mut time: impl FnMut(usize) -> Result<[Duration; 2]>,
) -> Result<Option<usize>> {
    for &size in sizes {
        match time(size)? {
            [gpu, cpu] if gpu.mul_f64(MARGIN) < cpu => return Ok(Some(size)),
            [gpu, _] if gpu > HOPELESS => break,
            _ => {}
        }
    }
    Ok(None)
}

fn best_time(mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    let (start, mut best) = (Instant::now(), Duration::MAX);
    for _ in (0..RUNS).take_while(|&run| run < 2 || start.elapsed() < PATIENCE) {
        let before = Instant::now();
        work()?;
        best = best.min(before.elapsed());
    }
    Ok(best)
}

/// Random weights. Each turn takes the next of them, so that they come from memory as a model's do.
struct Pool {
    codes: Vec<u8>,
    scales: Vec<u8>,
}

impl Pool {
    fn new(bytes: usize) -> Self {
        const SMALL_HALF: [u8; 2] = [0, 0x20];
        let words = (0..bytes as u64 / 8)
            .map(|i| (i * i).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes());
        Self {
            codes: Vec::from_iter(words).into_flattened(),
            scales: SMALL_HALF.repeat(bytes / 128),
        }
    }

    fn codes(&self, bytes: usize, turn: &mut usize) -> &[u8] {
        *turn += 1;
        &self.codes[*turn % (self.codes.len() / bytes) * bytes..][..bytes]
    }

    fn q8(&self, rows: usize, turn: &mut usize) -> Matrix<'_> {
        let scales = &self.scales[..2 * rows * COLS / 128];
        Matrix::grouped([rows, COLS], 8, 128, self.codes(rows * COLS, turn), scales)
    }

    fn t3(&self, turn: &mut usize) -> Matrix<'_> {
        Matrix::trellis(
            [COLS; 2],
            3,
            self.codes(3 * COLS * COLS / 8, turn),
            &self.scales[..2 * COLS],
        )
    }
}

/// The two devices, and what they multiply.
struct Race {
    gpu: Gpu,
    engine: Engine,
    pool: Pool,
    turn: usize,
    x: Vec<f32>,
    out: Vec<f32>,
}

impl Race {
    fn matrix(&mut self, tokens: usize) -> Result<[Duration; 2]> {
        let Self { gpu, engine, pool, turn, x, out } = self;
        let (x, out) = (&x[..tokens * COLS], &mut out[..tokens * COLS]);
        Ok([
            best_time(|| {
                gpu.matmul(Method::Tile, x, [(Weights::Host(pool.q8(COLS, turn)), &mut *out)])
            })?,
            best_time(|| {
                engine.matmul(Method::Tile, x, [(pool.q8(COLS, turn), out)]);
                Ok(())
            })?,
        ])
    }

    /// Every expert gets the same `tokens`, and the last expert's outputs stand for the sum.
    fn experts(&mut self, tokens: usize) -> Result<[Duration; 2]> {
        let Self { gpu, engine, pool, turn, x, out } = self;
        let (x, out) = (&x[..tokens * COLS], &mut out[..tokens * COLS]);
        let all = Vec::from_iter(0..tokens as u32);
        let on_gpu = best_time(|| {
            let (mut batch, mut first) = (gpu.experts(Method::Tile, Activation::Silu, x)?, 0);
            for _ in 0..EXPERTS {
                first = batch.add(Expert::new([(); 3].map(|()| pool.t3(turn))), &all)?;
            }
            batch.finish(
                &Vec::from_iter(all.iter().map(|token| Choice { row: first + token, weight: 1.0 })),
                out,
            )
        })?;
        let on_cpu = best_time(|| {
            (0..3 * EXPERTS).for_each(|_| engine.matmul(Method::Tile, x, [(pool.t3(turn), out)]));
            Ok(())
        })?;
        Ok([on_gpu, on_cpu])
    }

    fn resident(&mut self, rows: usize) -> Result<[Duration; 2]> {
        let Self { gpu, engine, pool, turn, x, out } = self;
        let (x, out) = (&x[..COLS], &mut out[..rows]);
        // Each run has a matrix of its own, since one would stay in the cache of a large GPU.
        let mut residents: [Resident; RUNS] = Default::default();
        residents.iter_mut().try_for_each(|resident| gpu.extend(resident, pool.q8(rows, turn)))?;
        let mut weights = residents.iter().map(Weights::Resident);
        Ok([
            best_time(|| gpu.matmul(Method::Vector, x, weights.next().map(|it| (it, &mut *out))))?,
            best_time(|| {
                engine.matmul(Method::Vector, x, [(pool.q8(rows, turn), out)]);
                Ok(())
            })?,
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The crossover among the sizes 0, 1 and so on, whose times in milliseconds are given.
    fn among(times: &[[u64; 2]]) -> Option<usize> {
        let sizes = Vec::from_iter(0..times.len());
        crossover(&sizes, |size| Ok(times[size].map(Duration::from_millis))).unwrap()
    }

    #[test]
    fn the_gpu_takes_over_at_its_first_clear_win() {
        assert_eq!(among(&[[10, 5], [10, 11], [10, 13], [10, 50]]), Some(2));
        assert_eq!(among(&[[10, 5], [20, 20]]), None);
        assert_eq!(among(&[[900, 5], [1, 50]]), None);
        assert_eq!(among(&[[900, 2000]]), Some(0));
    }
}
