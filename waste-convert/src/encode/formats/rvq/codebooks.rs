//! Fitting the codebooks of one kind of matrix in one layer.
//!
//! Scaled rows look much alike everywhere, and jointly fitted codebooks improve slowly over
//! hundreds of rounds. So a large model spends those rounds once, on bell-shaped noise, and each
//! layer only adapts the result. No layer depends on another, which keeps resuming exact.

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{Rng, SeedableRng};
use rayon::prelude::*;
use waste_format::{VECTOR, Vq};
use waste_kernels::encode::{Beam, Code, Fit, Rvq, Vector, row_scale};

use crate::Result;
use crate::encode::ConversionContext;
use crate::source::Weights;

/// The number of vectors in one round of fitting.
const BATCH: usize = 1 << 16;
/// The most vectors sampled from a layer. Successive rounds see different ones.
const SAMPLE: usize = 8 * BATCH;
/// The number of vectors that one task searches.
const TASK: usize = 1024;

/// The number of rounds after each stage is added.
const STAGE_ROUNDS: usize = 6;
/// The number of rounds for a sample that fits in one batch, whose codebooks are fitted from
/// scratch.
const SMALL_ROUNDS: usize = 20;
/// The number of rounds that fit the shared codebooks to noise.
const SHARED_ROUNDS: usize = 300;
/// The number of rounds that adapt the shared codebooks to a layer.
const LAYER_ROUNDS: usize = 8;

/// Fits the codebooks of one layer after another.
pub(super) struct CodebookFitter {
    vq: Vq,
    /// The codebooks that are fitted to noise, once a layer has needed them.
    shared: Option<Fit>,
}

impl CodebookFitter {
    pub fn new(vq: Vq) -> Self {
        Self { vq, shared: None }
    }

    /// Fits codebooks to matrices of `cols` columns.
    pub fn fit(
        &mut self,
        cx: &mut ConversionContext,
        matrices: &[&Weights],
        cols: usize,
    ) -> Result<Rvq> {
        let samples = cx.pool.install(|| sample(matrices, cols))?;
        let (mut fit, rounds) = if samples.len() <= BATCH {
            (self.seed(cx, &samples)?, SMALL_ROUNDS)
        } else {
            (self.shared(cx)?, LAYER_ROUNDS)
        };
        let batches = samples.chunks_exact(BATCH.min(samples.len())).cycle();
        for (round, batch) in batches.take(rounds).enumerate() {
            improve(cx, &mut fit, cx.beam, batch, step_size(round, rounds))?;
        }
        Ok(fit.snap(cx.isa))
    }

    /// Adds one stage after another, each fitted to what the earlier ones leave.
    fn seed(&self, cx: &mut ConversionContext, samples: &[Vector]) -> Result<Fit> {
        let mut fit = Fit::new(self.vq.entries);
        let mut codes = vec![Code::default(); samples.len()];
        for _ in 0..self.vq.stages {
            fit.add_stage(samples, &codes);
            for _ in 0..STAGE_ROUNDS {
                codes = improve(cx, &mut fit, Beam::Greedy, samples, 1.0)?;
            }
        }
        Ok(fit)
    }

    fn shared(&mut self, cx: &mut ConversionContext) -> Result<Fit> {
        if let Some(fit) = &self.shared {
            return Ok(fit.clone());
        }
        let noise = |round: usize| -> Vec<Vector> {
            (0..BATCH).into_par_iter().map(|i| noise_vector((round * BATCH + i) as u64)).collect()
        };
        let batch = cx.pool.install(|| noise(SHARED_ROUNDS));
        let mut fit = self.seed(cx, &batch)?;
        for round in 0..SHARED_ROUNDS {
            let batch = cx.pool.install(|| noise(round));
            improve(cx, &mut fit, cx.beam, &batch, step_size(round, SHARED_ROUNDS))?;
        }
        Ok(self.shared.insert(fit).clone())
    }
}

/// The step size of a round. Steps start long, and get shorter to average out the noise of the
/// batches.
fn step_size(round: usize, rounds: usize) -> f32 {
    1.8 - 1.5 * round as f32 / rounds as f32
}

/// Runs one round: assigns codes to `batch`, and refits the codebooks to those. Returns the codes.
fn improve(
    cx: &mut ConversionContext,
    fit: &mut Fit,
    beam: Beam,
    batch: &[Vector],
    step_size: f32,
) -> Result<Vec<Code>> {
    let quantizer = fit.snap(cx.isa);
    let mut codes = vec![Code::default(); batch.len()];
    let tasks = batch.par_chunks(TASK).zip(codes.par_chunks_mut(TASK));
    cx.pool.install(|| tasks.for_each(|(batch, codes)| quantizer.search(beam, batch, codes)));
    fit.refit(batch, &codes, step_size);
    cx.reporter.report()?;
    Ok(codes)
}

/// Samples rows from all matrices in a shuffled order, and returns their scaled vectors. The result
/// is never empty.
fn sample(matrices: &[&Weights], cols: usize) -> Result<Vec<Vector>> {
    let rows = matrices[0].span.elements / cols;
    let mut picks: Vec<usize> = (0..matrices.len() * rows).collect();
    picks.sort_by_cached_key(|&pick| random_at(pick as u64).next_u64());
    picks.truncate(SAMPLE.div_ceil(cols / VECTOR));
    let scaled = |pick: usize| -> Result<Vec<Vector>> {
        let row = matrices[pick / rows].decode(pick % rows * cols, cols)?;
        let row = row.as_chunks().0;
        let scale = row_scale(row);
        let vectors = if scale.is_normal() { row } else { &[] };
        Ok(vectors.iter().map(|vector| vector.map(|weight| weight / scale)).collect())
    };
    let mut samples = picks.into_par_iter().map(scaled).collect::<Result<Vec<_>>>()?.concat();
    if samples.is_empty() {
        samples.extend((0..TASK as u64).map(noise_vector));
    }
    Ok(samples)
}

/// The generator with seed 0, as it is after `position` numbers. Tasks can thus draw their parts of
/// one sequence in any order.
fn random_at(position: u64) -> SplitMix64 {
    /// What SplitMix64 adds to its state for each number.
    const INCREMENT: u64 = 0x9E37_79B9_7F4A_7C15;
    SplitMix64::seed_from_u64(position.wrapping_mul(INCREMENT))
}

/// Nearly normal values of variance 1, each a sum of eight random bytes. Library functions such as
/// `ln` would make the bytes of a container depend on the system.
fn noise_vector(number: u64) -> Vector {
    let mut random = random_at(number * VECTOR as u64);
    std::array::from_fn(|_| {
        let bytes = random.next_u64().to_le_bytes();
        (bytes.iter().map(|&byte| u32::from(byte)).sum::<u32>() as f32 - 1020.0) / 209.0
    })
}
