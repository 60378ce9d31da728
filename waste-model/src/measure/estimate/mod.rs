//! Whether a model fits and roughly how fast it decodes, from its plan alone.

mod typical;

use waste_format::Manifest;
use waste_io::Ram;

use self::typical::{KernelRates, Processor};
use super::workload::{ReadCosts, Size};
use crate::{Options, Plan};

/// Where a model's weights are while it runs, from the best case to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Fit {
    /// The trunk and every expert are in RAM.
    Whole,
    /// The trunk is in RAM, and experts come from disk.
    StreamsExperts,
    /// A part of the trunk comes from disk too, for every token.
    StreamsTrunk,
    /// The plan cannot run in its budget, or in this machine's RAM.
    No,
}

impl Fit {
    /// Its name in JSON: `whole`, `streams_experts`, `streams_trunk` or `no`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Whole => "whole",
            Self::StreamsExperts => "streams_experts",
            Self::StreamsTrunk => "streams_trunk",
            Self::No => "no",
        }
    }
}

/// What sets the pace of decoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bottleneck {
    /// The cores that have a compute thread.
    Cpu,
    /// The bandwidth of the memory.
    Memory,
    /// The drive that weights are read from.
    Disk,
}

impl Bottleneck {
    /// Its name in JSON: `cpu`, `memory` or `disk`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Disk => "disk",
        }
    }
}

/// Whether a model fits this machine's RAM, and a rough speed. Nothing is timed: the speed rests on this
/// machine's cores and kernels, with typical memory and a typical NVMe SSD. Show it as an estimate, since
/// it may be off by a factor of two. A [`Forecast`](crate::Forecast) measures instead.
///
/// ```
/// use waste_model::format::{Manifest, Model, synth::Shape};
/// use waste_model::{Estimate, Fit, Options, Plan};
///
/// let model = Model::from_config(&Shape::Tiny.config())?;
/// let (manifest, options) = (Manifest::predict(&model, &Default::default())?, Options::default());
/// let estimate = Estimate::new(&manifest, &Plan::for_manifest(&manifest, &options)?, &options);
/// assert_eq!(estimate.fit, Fit::Whole);
/// assert!(estimate.decode > Some(1.0));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Estimate {
    /// Where the weights are. Free disk is not considered.
    pub fit: Fit,
    /// The tokens a second of a reply early in the context, without drafts. `None` if it does not fit.
    pub decode: Option<f64>,
    /// What sets that pace. `None` if it does not fit.
    pub bottleneck: Option<Bottleneck>,
}

impl Estimate {
    /// The bytes a second of the drive that an estimate assumes.
    pub const TYPICAL_DISK: f64 = typical::DISK;

    /// The estimate for `plan`, which was made for `manifest` with `options`.
    pub fn new(manifest: &Manifest, plan: &Plan, options: &Options) -> Self {
        Hardware::typical(options).estimate(manifest, plan, options)
    }

    /// Writes tokens a second with no more digits than an estimate deserves: `0.08`, `0.4`, `3.2`, `17` or
    /// `250`.
    pub fn format_speed(tokens_per_second: f64) -> String {
        let digits = if tokens_per_second < 0.1 { 1 } else { 2 };
        let last_place = tokens_per_second.max(1e-9).log10().floor() as i32 + 1 - digits;
        let scale = 10f64.powi(-last_place);
        let rounded = (tokens_per_second * scale).round() / scale;
        let text = format!("{rounded:.*}", (-last_place).max(0) as usize);
        if last_place < 0 { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
    }
}

/// The machine that an estimate is for, which need not be this one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hardware {
    pub ram: Ram,
    /// The cores that compute threads could use. More threads than that gain nothing.
    pub cores: usize,
    pub rates: KernelRates,
    /// The bytes a second of a drive.
    pub disk: f64,
}

impl Hardware {
    /// This machine, with typical rates.
    pub fn typical(options: &Options) -> Self {
        let cores = options.cpus.as_ref().map(|list| list.cpus().len());
        Self {
            ram: Ram::detect(),
            cores: cores.unwrap_or_else(waste_io::default_threads),
            rates: KernelRates::of(options),
            disk: typical::DISK,
        }
    }

    pub fn estimate(&self, manifest: &Manifest, plan: &Plan, options: &Options) -> Estimate {
        let size = Size::of(manifest);
        let Some(reads) = size.token_reads(plan).filter(|_| self.holds(plan, options)) else {
            return Estimate { fit: Fit::No, decode: None, bottleneck: None };
        };
        let fit = if reads.trunk > 0.0 {
            Fit::StreamsTrunk
        } else if reads.experts > 0.0 {
            Fit::StreamsExperts
        } else {
            Fit::Whole
        };
        let processor = Processor { rates: self.rates, cores: plan.threads.min(self.cores) };
        let cached = processor.cached_time(manifest, plan);
        let costs =
            ReadCosts { disk: self.disk, mirrors: options.mirrors.len(), ..processor.read_costs() };
        let time = costs.time(cached.seconds, reads);
        let bottleneck = if time.reading > time.computing {
            Bottleneck::Disk
        } else if cached.at_memory_limit > cached.seconds / 2.0 {
            Bottleneck::Memory
        } else {
            Bottleneck::Cpu
        };
        Estimate { fit, decode: Some(time.seconds().recip()), bottleneck: Some(bottleneck) }
    }

    /// Whether the RAM holds what `plan` makes resident.
    fn holds(&self, plan: &Plan, options: &Options) -> bool {
        let usable = self.ram.usable.unwrap_or(u64::MAX);
        if options.budget == 0 {
            return plan.least_budget() <= usable.min(self.ram.available.unwrap_or(u64::MAX));
        }
        // A budget is only a ceiling, and a small model leaves most of a large one unused.
        let cached = plan.expert_cache_bytes.unwrap_or(0).saturating_sub(plan.min_expert_cache);
        plan.budget_bytes.min(plan.floor_bytes.saturating_add(cached)) <= usable
    }
}
