//! What a pass of a model multiplies and reads, and how long its reads make it. A measured
//! [`Forecast`](crate::Forecast) and an [`Estimate`](crate::Estimate) share this arithmetic.

use waste_format::model::{Attention, IndexerKind, Layer, Tensor};
use waste_format::{Bank, Manifest, Role, TrunkEntry};

use crate::Plan;

/// Real text reuses experts, so it misses the cache less often than uniform routing would. This is the
/// share of misses that it avoids. It is 0 with random weights, and 0.3 in Granite.
const LOCALITY: f64 = 0.15;
/// The share of the drive's speed that reads of experts reach. It is below 1 because a layer's experts
/// are known only shortly before it runs.
const EXPERT_DUTY: f64 = 0.85;
/// The share of the first drive's speed that an equal mirror adds.
const MIRROR_GAIN: f64 = 0.9;

/// The quantities that a model's times grow with.
#[derive(Clone, Debug)]
pub(super) struct Size {
    pub layers: f64,
    pub moe_layers: f64,
    pub experts: f64,
    pub mean_record: f64,
    pub layer_bytes: f64,
    head_bytes: f64,
}

impl Size {
    pub fn of(manifest: &Manifest) -> Self {
        let model = manifest.model();
        let records: usize = manifest.banks().iter().map(Bank::record_bytes).sum();
        Self {
            layers: model.layers.len() as f64,
            moe_layers: manifest.banks().len() as f64,
            experts: model.moe().experts as f64,
            mean_record: records as f64 / manifest.banks().len() as f64,
            layer_bytes: layer_matrices(manifest).map(|entry| entry.bytes() as f64).sum(),
            head_bytes: head(manifest).bytes() as f64,
        }
    }

    pub fn matrix_bytes(&self) -> f64 {
        self.layer_bytes + self.head_bytes
    }

    pub fn all_experts(&self) -> f64 {
        self.moe_layers * self.experts
    }

    /// The share of the experts that the cache has no slot for, or `None` below the floor.
    pub fn uncached_share(&self, plan: &Plan) -> Option<f64> {
        Some((1.0 - slots(plan)? / self.all_experts()).max(0.0))
    }

    /// What one decoded token reads, or `None` below the floor.
    pub fn token_reads(&self, plan: &Plan) -> Option<Reads> {
        let used = self.moe_layers * plan.experts_per_token as f64;
        let misses = self.uncached_share(plan)? * (1.0 - LOCALITY * (slots(plan)? / used).min(1.0));
        Some(Reads { trunk: plan.streamed_bytes as f64, experts: misses * used * self.mean_record })
    }
}

fn slots(plan: &Plan) -> Option<f64> {
    Some(plan.expert_cache_bytes? as f64 / plan.record_bytes as f64)
}

/// The matrices of the trunk's layers that a token multiplies early in the context.
pub(super) fn layer_matrices(manifest: &Manifest) -> impl Iterator<Item = &TrunkEntry> {
    let model = manifest.model();
    // There are so few positions that indexers choose them all, and make no queries.
    let idle = Vec::from_iter(model.layers.iter().filter_map(indexer_queries));
    let tensors = model.tensors().into_iter();
    tensors
        .filter(move |t| matches!(t.role, Role::Matrix | Role::Router) && !idle.contains(t))
        .map(|tensor| manifest.entry(tensor))
}

/// The matrix that gives the logits.
pub(super) fn head(manifest: &Manifest) -> &TrunkEntry {
    let model = manifest.model();
    manifest.entry(model.head.as_ref().unwrap_or(&model.embedding))
}

/// The projection that makes the queries of the indexer of a layer's MLA.
fn indexer_queries(layer: &Layer) -> Option<&Tensor> {
    let Attention::Mla(mla) = &layer.attention else { return None };
    let IndexerKind::Latent(indexer) = &mla.indexer.as_ref()?.kind else { return None };
    Some(&indexer.queries.q)
}

/// The bytes that come from disk.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reads {
    pub trunk: f64,
    pub experts: f64,
}

/// What reading costs.
#[derive(Clone, Copy, Debug)]
pub(super) struct ReadCosts {
    /// The bytes a second of the container's drive.
    pub disk: f64,
    /// How many more drives of that speed hold the experts.
    pub mirrors: usize,
    /// The seconds that each byte adds to the arithmetic, by waiting or by slowing it.
    pub added: f64,
}

impl ReadCosts {
    /// The time of `work` seconds of arithmetic that need these reads.
    pub fn time(&self, work: f64, Reads { trunk, experts }: Reads) -> Time {
        // The trunk comes from the container's drive alone.
        let drives = 1.0 + MIRROR_GAIN * self.mirrors as f64;
        let longest_queue = ((trunk + experts / EXPERT_DUTY) / drives).max(trunk);
        Time {
            computing: work + (trunk + experts) * self.added,
            reading: longest_queue / self.disk,
        }
    }
}

/// The seconds for which the processor and the disk are busy. They work at the same time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Time {
    pub computing: f64,
    pub reading: f64,
}

impl Time {
    pub fn seconds(self) -> f64 {
        self.computing.max(self.reading)
    }
}
