//! The machine that an estimate is for. It is this one, or this one with something changed.

use waste_format::Manifest;
use waste_io::Ram;

use super::typical::{self, KernelRates, Processor};
use super::{Bottleneck, Estimate, Fit};
use crate::measure::workload::{ReadCosts, Size};
use crate::{Forecast, Options, Plan};

#[derive(Clone, Copy, Debug)]
pub(in crate::measure) struct Hardware {
    pub ram: Ram,
    /// The cores that compute threads could use. More threads than that gain nothing.
    pub cores: usize,
    /// The bytes a second of a drive.
    pub disk: f64,
    pub(super) rates: KernelRates,
    correction: Correction,
}

/// How a measurement differed from the typical rates.
#[derive(Clone, Copy, Debug)]
struct Correction {
    /// The factor on the time of the arithmetic.
    work: f64,
    /// The factor on the processor's time for reads.
    reads: f64,
    /// The share of each read's duration for which the arithmetic stands still.
    waiting: f64,
}

impl Hardware {
    /// This machine, with typical rates.
    pub fn typical(options: &Options) -> Self {
        let cores = options.cpus.as_ref().map(|list| list.cpus().len());
        Self {
            ram: Ram::detect(),
            cores: cores.unwrap_or_else(waste_io::default_threads),
            disk: typical::DISK,
            rates: KernelRates::of(options),
            correction: Correction { work: 1.0, reads: 1.0, waiting: 0.0 },
        }
    }

    /// An idle machine with AVX2.
    #[cfg(test)]
    pub fn imagined(ram_bytes: u64, cores: usize) -> Self {
        let (mut ram, bytes) = (Ram::default(), Some(ram_bytes));
        (ram.physical, ram.usable, ram.available) = (bytes, bytes, bytes);
        Self { ram, cores, rates: KernelRates::AVX2, ..Self::typical(&Options::default()) }
    }

    /// Corrects the rates, so that the estimate for `plan` is what `forecast` predicts. The effect of
    /// another number of cores, or of other formats, still follows from the typical rates.
    pub fn measured(self, forecast: &Forecast, manifest: &Manifest, plan: &Plan) -> Self {
        let (processor, costs) = (self.processor(plan), forecast.read_costs());
        // Whatever a read costs beyond the processor's typical share is taken for waiting.
        let busy = costs.added.min(processor.read_seconds());
        let correction = Correction {
            work: forecast.cached_seconds() / processor.cached_time(manifest, plan).seconds,
            reads: busy / processor.read_seconds(),
            waiting: (costs.added - busy) * costs.disk,
        };
        Self { disk: costs.disk, correction, ..self }
    }

    pub fn estimate(&self, manifest: &Manifest, plan: &Plan, options: &Options) -> Estimate {
        let reads = Size::of(manifest).token_reads(plan);
        let Some(reads) = reads.filter(|_| self.holds(plan, options)) else {
            return Estimate { fit: Fit::No, decode: None, bottleneck: None };
        };
        let fit = if reads.trunk > 0.0 {
            Fit::StreamsTrunk
        } else if reads.experts > 0.0 {
            Fit::StreamsExperts
        } else {
            Fit::Whole
        };
        let (processor, mirrors) = (self.processor(plan), options.mirrors.len());
        let cached = processor.cached_time(manifest, plan);
        let time = |added| {
            let costs = ReadCosts { disk: self.disk, mirrors, added };
            costs.time(cached.seconds * self.correction.work, reads)
        };
        let busy = processor.read_seconds() * self.correction.reads;
        let waiting = self.correction.waiting / (self.disk * (1 + mirrors) as f64);
        let bottleneck = if time(busy).reading > time(busy).computing {
            Bottleneck::Disk
        } else if cached.at_memory_limit > cached.seconds / 2.0 {
            Bottleneck::Memory
        } else {
            Bottleneck::Cpu
        };
        let decode = time(busy + waiting).seconds().recip();
        Estimate { fit, decode: Some(decode), bottleneck: Some(bottleneck) }
    }

    fn processor(&self, plan: &Plan) -> Processor {
        Processor { rates: self.rates, cores: plan.threads.min(self.cores) }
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
