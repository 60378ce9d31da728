//! Sending routed experts to a GPU, straight from the cache's slots, in whatever order they arrive.

use waste_cache::{Demand, ReadError};
use waste_format::Part;
use waste_gpu::{Choice, Expert};

use super::experts::{ExpertReads, Experts};
use super::{MoeScratch, request_kind};
use crate::compute::{Context, Phase};

impl Experts {
    /// Writes each token's weighted sum to `sums` if that is for the GPU, and says whether it has. If the
    /// GPU fails, the experts are requested anew for the CPU.
    pub fn try_on_gpu(
        &self,
        cx: &mut Context,
        x: &[f32],
        ExpertReads { reads, wave, .. }: &mut ExpertReads,
        s: &mut MoeScratch,
        sums: &mut [f32],
    ) -> Result<bool, ReadError<String>> {
        let (method, biases, choices) = (cx.method(), self.biases(cx), cx.tokens * s.top_k);
        let Some(offload) = cx.gpu.as_mut().filter(|gpu| gpu.takes_experts()) else {
            return Ok(false);
        };
        let (profiler, assignments) = (&mut *cx.profiler, &mut s.assignments);
        profiler.lap(Phase::Other);
        let outcome = offload.run_experts(|gpu| {
            let mut batch = gpu.experts(method, self.activation, x)?;
            loop {
                let wave = match reads.next_wave(*wave) {
                    Ok(Some(wave)) => wave,
                    Ok(None) => break,
                    Err(error) => return Ok(Err(error)),
                };
                profiler.lap(Phase::Waiting);
                for (index, record) in wave.iter() {
                    let Demand { expert, tokens } = assignments.demands[index];
                    let number = expert as usize;
                    let tokens = &assignments.tokens[assignments.first_token[number] as usize..]
                        [..tokens as usize];
                    let biases = biases.map(|biases| biases.of_expert(number));
                    let expert =
                        Expert::new(Part::ALL.map(|part| self.viewer.matrix(record, part)));
                    let expert = biases
                        .iter()
                        .fold(expert, |it, rows| it.biases(rows.each_ref().map(Vec::as_slice)));
                    assignments.first_output[number] = batch.add(expert, tokens)?;
                }
                profiler.lap(Phase::Gpu);
            }
            let choice = |choice| Choice {
                row: assignments.output_row(choice, s.chosen[choice]) as u32,
                weight: s.weights[choice],
            };
            batch.finish(&Vec::from_iter((0..choices).map(choice)), sums).map(Ok)
        });
        profiler.lap(Phase::Gpu);
        if outcome.is_none() {
            reads.replace(self.layer, &assignments.demands, request_kind(cx.tokens));
        }
        outcome.transpose().map(|done| done.is_some())
    }
}
