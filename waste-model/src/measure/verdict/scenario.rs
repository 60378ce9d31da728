//! A model, its options and a machine, which can be planned as they are or with a change.

use std::borrow::Cow;
use std::path::Path;

use waste_format::{Manifest, Settings};
use waste_tokenizer::Tokenizer;

use super::{Change, Resource, Shortfall};
use crate::measure::estimate::Hardware;
use crate::{Estimate, Fit, Options, Plan, Result, images, plan};

#[derive(Clone)]
pub(super) struct Scenario<'a> {
    pub manifest: Cow<'a, Manifest>,
    pub options: Options,
    pub hardware: Hardware,
    /// For a model that is not converted yet: where it would go, and the bytes that it may take there.
    pub space: Option<(&'a Path, u64)>,
    tokenizer_bytes: u64,
    tower: Option<waste_vision::Config>,
}

/// How a scenario turns out.
pub(super) struct Outcome {
    pub plan: Plan,
    pub estimate: Estimate,
    pub shortfalls: Vec<Shortfall>,
}

impl Outcome {
    /// The tokens a second, if nothing is short.
    pub fn speed(&self) -> Option<f64> {
        self.estimate.decode.filter(|_| self.shortfalls.is_empty())
    }
}

impl<'a> Scenario<'a> {
    pub fn new(
        manifest: &'a Manifest,
        options: &Options,
        container: Option<&Path>,
        hardware: Hardware,
    ) -> Result<Self> {
        let (tokenizer_bytes, tower) = match container {
            Some(dir) => (Tokenizer::memory_estimate(dir), images::config(dir, manifest, options)?),
            None => (
                plan::typical_tokenizer_bytes(manifest),
                images::predicted_config(manifest, options),
            ),
        };
        let threads = if options.threads == 0 { hardware.cores } else { options.threads };
        let (manifest, options) = (Cow::Borrowed(manifest), options.clone().threads(threads));
        Ok(Self { manifest, options, hardware, space: None, tokenizer_bytes, tower })
    }

    pub fn plan(&self) -> Result<Plan> {
        let (tower, ram) = (self.tower.as_ref(), self.hardware.ram);
        Plan::new(&self.manifest, self.tokenizer_bytes, tower, &self.options, ram)
    }

    pub fn outcome(&self) -> Result<Outcome> {
        let plan = self.plan()?;
        let estimate = self.hardware.estimate(&self.manifest, &plan, &self.options);
        let memory = (estimate.fit == Fit::No).then(|| self.memory_shortfall(&plan));
        let needed = self.manifest.folder_bytes();
        let disk =
            self.space.filter(|&(_, available)| available < needed).map(|(dir, available)| {
                Shortfall { resource: Resource::Disk(dir.to_owned()), needed, available }
            });
        Ok(Outcome { plan, estimate, shortfalls: memory.into_iter().chain(disk).collect() })
    }

    /// Why a plan that does not fit in memory does not.
    fn memory_shortfall(&self, plan: &Plan) -> Shortfall {
        let (ram, least) = (self.hardware.ram, plan.least_budget());
        let usable = ram.usable.unwrap_or(u64::MAX);
        let (resource, needed, available) = if plan.streaming_floor_bytes > usable {
            (Resource::Ram, plan.streaming_floor_bytes, usable)
        } else if self.options.budget == 0 {
            (Resource::FreeRam, least, ram.available.unwrap_or(usable))
        } else if plan.budget_bytes < least {
            (Resource::Budget, least, plan.budget_bytes)
        } else {
            (Resource::RamForBudget, plan.budget_bytes, usable)
        };
        Shortfall { resource, needed, available }
    }

    /// The same with one change, unless the model cannot be stored in the widths that it asks for.
    pub fn with(&self, change: Change) -> Option<Self> {
        let mut changed = self.clone();
        let Self { manifest, options, hardware, space, .. } = &mut changed;
        let ram = &mut hardware.ram;
        match change {
            Change::Budget(bytes) => options.budget = bytes,
            Change::AutomaticBudget => options.budget = 0,
            Change::StreamTrunk => options.stream_trunk = true,
            Change::Context(positions) => options.context = positions,
            Change::Threads(threads) => options.threads = threads,
            Change::Fit(bytes) => {
                let narrower = Manifest::fit(manifest.model(), &Settings::default(), bytes).ok();
                *manifest = Cow::Owned(narrower.filter(|found| found.folder_bytes() <= bytes)?);
            }
            Change::FreeRam => ram.available = ram.usable,
            Change::FreeDisk(bytes) => *space = space.map(|(dir, free)| (dir, free + bytes)),
            Change::Ram(bytes) => {
                let added = bytes.saturating_sub(ram.usable?);
                ram.available = ram.available.map(|free| free.saturating_add(added));
                (ram.physical, ram.usable, options.budget) = (Some(bytes), Some(bytes), 0);
            }
            Change::Cores(cores) => (hardware.cores, options.threads) = (cores, cores),
            Change::FasterDrive(rate) => hardware.disk = rate as f64,
            Change::NoGpu => *options = options.clone().gpu(crate::GpuChoice::Off),
            Change::SecondDrive => *options = options.clone().mirror(""),
        }
        Some(changed)
    }
}
