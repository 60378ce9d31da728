//! Estimates how long the rest of a prefill will take.
//!
//! A token costs a fixed time, plus a time for each position that it attends to. The ratio of the two is
//! guessed from the model's shape at first, and measured once a few batches are done.

use std::time::Duration;

use waste_format::model::Attention;

use crate::Model;

/// Batches that span this many positions count as much as the guess.
const TRUSTED_SPAN: f64 = 1024.0;
/// A weight takes about half a byte.
const WEIGHTS_PER_BYTE: f64 = 2.0;

/// How the cost of a model's prefill grows with the position, as far as its shape tells.
#[derive(Clone, Copy, Debug)]
pub struct PrefillCost {
    layers: usize,
    /// The share of a first token's cost that each position adds.
    growth: f64,
}

impl PrefillCost {
    /// The guess for an open model.
    pub fn of(model: &Model) -> Self {
        let (layers, plan) = (&model.manifest().model().layers, model.plan());
        // The other kinds of attention read a bounded number of positions.
        let multiply_adds = layers.iter().map(|layer| match &layer.attention {
            Attention::Gqa(gqa) if gqa.window.is_none() && gqa.indexer.is_none() => {
                2 * gqa.heads * gqa.head_dim
            }
            Attention::Mla(mla) if mla.indexer.is_none() => {
                mla.heads * (2 * mla.kv_rank + mla.rope_dim)
            }
            _ => 0,
        });
        let card = plan.gpu.iter().filter(|gpu| !gpu.device.shares_memory);
        let trunk_bytes = plan.trunk_bytes + card.map(|gpu| gpu.trunk_bytes).sum::<u64>();
        let weights = WEIGHTS_PER_BYTE * (trunk_bytes + plan.working_set_bytes) as f64;
        Self { layers: layers.len(), growth: multiply_adds.sum::<usize>() as f64 / weights }
    }

    /// The number of layers that each batch goes through.
    pub fn layers(self) -> usize {
        self.layers
    }
}

/// The measured part of one batch.
#[derive(Clone, Copy, Debug, Default)]
struct Batch {
    tokens: f64,
    /// The mean position of those.
    position: f64,
    /// Tokens times layers.
    units: f64,
    seconds: f64,
}

/// Follows one prefill, a layer at a time, and estimates how long the rest will take.
#[derive(Clone, Debug)]
pub struct TimeLeft {
    shape: PrefillCost,
    /// The positions at which the present batch starts and the prompt ends.
    start: f64,
    end: f64,
    /// The layers that the present batch has been through.
    layer: usize,
    present: Batch,
    finished: Vec<Batch>,
}

impl TimeLeft {
    /// For the positions that are left, whose first batch has been through some layers already.
    pub fn new(shape: PrefillCost, positions: std::ops::Range<usize>, layer: usize) -> Self {
        let (start, end) = (positions.start as f64, positions.end as f64);
        Self { shape, start, end, layer, present: Batch::default(), finished: Vec::new() }
    }

    /// Records that a batch of so many `tokens` has been through one more layer.
    pub fn add_layer(&mut self, tokens: u64, time: Duration) {
        let (batch, tokens) = (&mut self.present, tokens as f64);
        (batch.tokens, batch.position) = (tokens, self.start + tokens / 2.0);
        batch.units += tokens;
        batch.seconds += time.as_secs_f64();
        self.layer += 1;
        if self.layer == self.shape.layers {
            (self.start, self.layer) = (self.start + tokens, 0);
            self.finished.push(std::mem::take(batch));
        }
    }

    /// `None` until a layer has been timed.
    pub fn estimate(&self) -> Option<Duration> {
        // The first batch finds the caches cold, so it counts only while there is no other.
        let batches = &self.finished[usize::from(self.finished.len() > 1)..];
        let sum =
            |term: fn(&Batch) -> f64| batches.iter().chain([&self.present]).map(term).sum::<f64>();
        let units = sum(|batch| batch.units);
        let (centre, cost) = (sum(|b| b.units * b.position) / units, sum(|b| b.seconds) / units);
        let slope = self.slope(batches, centre, cost);
        let seconds = |tokens: f64, position: f64| tokens * (cost + slope * (position - centre));

        let all = seconds(self.end - self.start, (self.start + self.end) / 2.0);
        let begun = seconds(self.present.tokens, self.present.position);
        let left = self.shape.layers as f64 * all - self.layer as f64 * begun;
        Duration::try_from_secs_f64(left.max(0.0)).ok().filter(|_| units > 0.0)
    }

    /// The seconds that one more position adds to a unit, which takes `cost` at the position `centre`.
    fn slope(&self, batches: &[Batch], centre: f64, cost: f64) -> f64 {
        let guess = cost * self.shape.growth / (1.0 + self.shape.growth * centre);
        let [first, .., last] = batches else { return guess };
        let mean = batches.iter().map(|batch| batch.position).sum::<f64>() / batches.len() as f64;
        let moment = |value: &dyn Fn(&Batch) -> f64| {
            batches.iter().map(|batch| (batch.position - mean) * value(batch)).sum::<f64>()
        };
        let measured = moment(&|b| b.seconds / b.units) / moment(&|b| b.position - mean);
        let trust = ((last.position - first.position) / TRUSTED_SPAN).powi(2);
        ((guess + trust * measured) / (1.0 + trust)).max(0.0).min(cost / centre)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYERS: usize = 4;
    const BATCH: usize = 1000;

    /// For each layer of a prefill whose cost doubles by position 5,000, the estimate over the truth.
    fn errors(growth: f64, positions: std::ops::Range<usize>, layer: usize) -> Vec<f64> {
        let seconds = |start: usize| 1.0 + (start + BATCH / 2) as f64 / 5000.0;
        let steps = positions.clone().step_by(BATCH).flat_map(|start| [seconds(start); LAYERS]);
        let steps = Vec::from_iter(steps.skip(layer));
        let mut left = TimeLeft::new(PrefillCost { layers: LAYERS, growth }, positions, layer);
        assert_eq!(left.estimate(), None);
        let error = |step: usize| {
            left.add_layer(BATCH as u64, Duration::from_secs_f64(steps[step]));
            left.estimate().unwrap().as_secs_f64() / steps[step + 1..].iter().sum::<f64>()
        };
        (0..steps.len() - 1).map(error).collect()
    }

    #[test]
    fn a_right_guess_gives_the_time_from_the_first_layer_also_after_resuming() {
        for (positions, layer) in [(0..20_000, 0), (12_000..20_000, 3)] {
            assert!(errors(1.0 / 5000.0, positions, layer).iter().all(|e| (e - 1.0).abs() < 1e-6));
        }
    }

    #[test]
    fn a_wrong_guess_is_corrected_after_a_few_batches() {
        for growth in [0.0, 1.0 / 1000.0] {
            let errors = errors(growth, 0..20_000, 0);
            assert!((errors[0] - 1.0).abs() > 0.5);
            assert!(errors[5 * LAYERS..].iter().all(|error| (error - 1.0).abs() < 0.1));
        }
    }
}
