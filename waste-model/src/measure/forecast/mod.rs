//! Predicting a model's speed on this machine, before it is downloaded.
//!
//! A few of its layers, the *stand-in*, are written with random weights and run by the real engine, once from RAM and
//! once from the drive. Their times are then scaled to the whole model.

mod bench;

use std::path::Path;
use std::time::Duration;

use waste_format::{Container, Manifest, synth};

use self::bench::{BATCHES, Bench, Times};
use super::scratch;
use super::workload::{ReadCosts, Reads, Size};
use crate::observer::{Stage, report};
use crate::{Observer, Options, Plan, Result};

/// The stand-in has at least this many bytes, so that it does not fit the CPU's caches.
const STAND_IN_BYTES: u64 = 600 << 20;
const DISK_TIME: Duration = Duration::from_millis(1500);
const CONTEXT: usize = 256;

/// What this machine was measured to do with a model's layers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Forecast {
    /// The bytes a second that the drive reads, as whole experts in random order.
    pub disk: f64,
    /// False if the drive refused direct reads, so that this figure may be the page cache's.
    pub direct_io: bool,
    /// Whether the drive is known to be removable, behind USB or on a network.
    pub is_external: bool,
    size: Size,
    costs: Costs,
}

/// The seconds that the whole model takes.
#[derive(Clone, Debug)]
struct Costs {
    /// For one token, with everything in RAM.
    decode: f64,
    /// For each token of a batch.
    batched_token: f64,
    /// For each expert that a batch uses.
    batched_expert: f64,
    /// What each byte read adds, by waiting or by slowing the arithmetic.
    read: f64,
    /// The part of that which slows the arithmetic. A batch has other work while it waits.
    batched_read: f64,
}

/// The times that were measured on the stand-in.
struct Samples {
    cached: Times,
    batches: [Times; 2],
    streamed: Times,
    /// The bytes that each of those streamed tokens read.
    bytes: f64,
}

impl Costs {
    fn fit(samples: &Samples, ours: &Size, whole: &Size, top_k: f64) -> Self {
        let Samples { cached, batches: [few, many], streamed, bytes } = samples;
        // A choice is one token's use of one expert. Both batches use nearly every expert.
        let choices = BATCHES.map(|tokens| tokens as f64 * top_k * ours.moe_layers);
        let slope = (many.experts - few.experts) / (choices[1] - choices[0]);
        let per_choice = slope.clamp(0.0, many.experts / choices[1]);
        let layers = whole.layers / ours.layers;
        let batch = many.matrices * whole.layer_bytes / ours.layer_bytes + many.rest * layers;
        let per_byte = |added: f64| if *bytes > 0.0 { added.max(0.0) / bytes } else { 0.0 };
        Self {
            decode: cached.matrices * whole.matrix_bytes() / ours.matrix_bytes()
                + cached.experts * whole.moe_layers / ours.moe_layers
                + cached.rest * layers,
            batched_token: batch / BATCHES[1] as f64 + per_choice * top_k * whole.moe_layers,
            batched_expert: (many.experts - per_choice * choices[1]) / ours.all_experts(),
            read: per_byte(streamed.busy() + streamed.waiting - cached.busy()),
            batched_read: per_byte(streamed.busy() - cached.busy()),
        }
    }
}

/// Tokens a second.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Speed {
    /// The speed of a reply early in the context, without drafts.
    pub decode: f64,
    /// The speed of a first prompt of [`Forecast::PROMPT_TOKENS`].
    pub prefill: f64,
}

impl Forecast {
    /// The length of the prompt that [`Speed::prefill`] is for.
    pub const PROMPT_TOKENS: usize = 512;

    /// Measures the drive of `dir`, and the kernels that `options` choose. For some seconds it holds
    /// about 1.5 GB, or for lossless K3 twice that, in that folder, and as much RAM.
    pub fn measure(
        manifest: &Manifest,
        dir: impl AsRef<Path>,
        options: &Options,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let dir = dir.as_ref();
        let stand_in = synth::stand_in(manifest, STAND_IN_BYTES);
        let stand_in = stand_in.map_err(|fault| fault.in_file(waste_format::MANIFEST_FILE))?;
        let (scratch, written) = scratch::write(dir, stand_in, observer)?;
        let stand_in = written.manifest();

        let options = options.for_stand_in().context(CONTEXT.min(context_limit(stand_in)));
        let mut bench = Bench { dir: scratch.path(), observer, steps: 0 };
        // Every slot of the cache has the size of the largest record.
        let experts = stand_in.banks().len() * stand_in.model().moe().experts;
        let slots = (experts * stand_in.record_layout().record_bytes()) as u64;
        let (cached, batches) = bench.cached(&options, slots.max(stand_in.disk_bytes()))?;
        let (streamed, bytes) = bench.streamed(&options)?;
        let record = manifest.record_layout().record_bytes();
        // A drive may serve what it has just written from a cache, so an existing container is the better test.
        let paths = |manifest: &Manifest, dir: &Path| {
            Vec::from_iter(manifest.banks().iter().map(|bank| dir.join(&bank.file)))
        };
        let banks = match Container::open(dir) {
            Ok(own) if own.manifest().record_layout().record_bytes() == record => {
                paths(own.manifest(), dir)
            }
            _ => paths(stand_in, scratch.path()),
        };
        let readers = waste_io::default_readers(record).max(4);
        let disk = waste_io::measure_disk(&banks, record, readers, DISK_TIME)?;
        report(bench.observer, Stage::Measuring, 1, 1)?;

        let (samples, size) = (Samples { cached, batches, streamed, bytes }, Size::of(manifest));
        let top_k = options.top_k(manifest.model())? as f64;
        Ok(Self {
            disk: disk.gb_per_s() * 1e9,
            direct_io: disk.direct,
            is_external: waste_io::is_external(dir),
            costs: Costs::fit(&samples, &Size::of(stand_in), &size, top_k),
            size,
        })
    }

    /// The speed to expect under a plan for the model, or `None` if that is below the floor.
    pub fn speed(&self, plan: &Plan) -> Option<Speed> {
        let Size { moe_layers: layers, experts, mean_record: record, .. } = self.size;
        let (costs, top_k) = (&self.costs, plan.experts_per_token as f64);
        let uncached = self.size.uncached_share(plan)?;
        let decode = self.read_costs().time(costs.decode, self.size.token_reads(plan)?).seconds();

        let prompt = Self::PROMPT_TOKENS.min(plan.ctx);
        let batches = prompt.div_ceil(plan.batch_tokens) as f64;
        let used = layers * experts * (1.0 - (1.0 - top_k / experts).powf(prompt as f64 / batches));
        let work = prompt as f64 * costs.batched_token + batches * used * costs.batched_expert;
        let bytes = used * record * (1.0 + (batches - 1.0) * uncached);
        let reads = Reads { trunk: batches * plan.streamed_bytes as f64, experts: bytes };
        let read_costs = ReadCosts { added: costs.batched_read, ..self.read_costs() };
        let prefill = read_costs.time(work, reads).seconds();
        Some(Speed { decode: decode.recip(), prefill: prompt as f64 / prefill })
    }

    /// The seconds of one token with everything in RAM.
    pub(super) fn cached_seconds(&self) -> f64 {
        self.costs.decode
    }

    pub(super) fn read_costs(&self) -> ReadCosts {
        ReadCosts { disk: self.disk, mirrors: 0, added: self.costs.read }
    }
}

fn context_limit(manifest: &Manifest) -> usize {
    manifest.model().max_context.unwrap_or(usize::MAX)
}
