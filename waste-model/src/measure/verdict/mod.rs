//! A verdict on a model and a machine: whether it fits, how fast it is, what limits it, and the change
//! that would help most.

mod changes;
mod scenario;
mod sentence;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use waste_format::Manifest;

pub use self::changes::{Advice, Change};
use self::scenario::Scenario;
use super::estimate::Hardware;
use crate::{Estimate, Forecast, Options, Result};

/// What a [`Verdict`] is to be given on.
///
/// ```
/// use waste_model::format::{Manifest, Model, synth::Shape};
/// use waste_model::{Assessment, Options};
///
/// let manifest = Manifest::predict(&Model::from_config(&Shape::Tiny.config())?, &Default::default())?;
/// let verdict = Assessment::new(&manifest, &Options::default().budget(1 << 10)).verdict()?;
/// assert!(verdict.to_string().starts_with("It does not fit"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Assessment<'a> {
    manifest: &'a Manifest,
    options: &'a Options,
    container: Option<&'a Path>,
    destination: Option<(&'a Path, u64)>,
    forecast: Option<&'a Forecast>,
}

impl<'a> Assessment<'a> {
    /// Assesses a model that would run on this machine with `options`.
    pub fn new(manifest: &'a Manifest, options: &'a Options) -> Self {
        Self { manifest, options, container: None, destination: None, forecast: None }
    }

    /// The folder that the manifest is from. Its own tokenizer is then counted, and not a typical one.
    pub fn container(self, dir: &'a Path) -> Self {
        Self { container: Some(dir), ..self }
    }

    /// Says that the model is yet to be converted, on the drive of `dir`, where an unfinished conversion has
    /// written `written_bytes` of it. The free disk then counts, and narrower widths may be advised.
    pub fn destination(self, dir: &'a Path, written_bytes: u64) -> Self {
        Self { destination: Some((dir, written_bytes)), ..self }
    }

    /// Takes the rates from a measurement of the same model and options, in place of typical ones.
    pub fn measured(self, forecast: &'a Forecast) -> Self {
        Self { forecast: Some(forecast), ..self }
    }

    /// Plans the model as it is, and then under a few dozen changes.
    ///
    /// # Errors
    ///
    /// Those of [`Plan::for_container`](crate::Plan::for_container).
    pub fn verdict(self) -> Result<Verdict> {
        let hardware = Hardware::typical(self.options);
        let mut scenario = Scenario::new(self.manifest, self.options, self.container, hardware)?;
        scenario.space = self.destination.map(|(dir, written)| {
            let free = waste_io::free_bytes(dir).unwrap_or(u64::MAX);
            (dir, free.saturating_add(written))
        });
        if let Some(forecast) = self.forecast {
            scenario.hardware = hardware.measured(forecast, self.manifest, &scenario.plan()?);
        }
        Ok(Verdict { is_measured: self.forecast.is_some(), ..Verdict::on(&scenario)? })
    }
}

/// Whether a model fits, how fast it is, what limits it and what would help most. It is displayed as one
/// sentence, which names the flags of the `waste` command.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Verdict {
    /// Why the model cannot run. There are none if it fits, and two if both RAM and disk are short.
    pub shortfalls: Vec<Shortfall>,
    /// Its fit in RAM, its speed and its bottleneck. These hold even if only the disk is too small.
    pub estimate: Estimate,
    /// Whether the speeds rest on a [`Forecast`], and not on typical rates.
    pub is_measured: bool,
    /// The change that would help most. There is none if no single change makes the model fit, or makes it
    /// a tenth faster.
    pub advice: Option<Advice>,
    cores: usize,
    disk: f64,
}

impl Verdict {
    /// Whether the model can run as it is.
    pub fn fits(&self) -> bool {
        self.shortfalls.is_empty()
    }

    fn on(scenario: &Scenario) -> Result<Self> {
        let outcome = scenario.outcome()?;
        Ok(Self {
            advice: changes::best(scenario, &outcome),
            shortfalls: outcome.shortfalls,
            estimate: outcome.estimate,
            is_measured: false,
            cores: outcome.plan.threads.min(scenario.hardware.cores),
            disk: scenario.hardware.disk,
        })
    }
}

/// Something that there is too little of. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortfall {
    resource: Resource,
    /// What the model, or its budget, takes.
    pub needed: u64,
    /// What there is.
    pub available: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Resource {
    Ram,
    /// The machine has enough RAM, but other programs hold it.
    FreeRam,
    /// The budget is below the floor.
    Budget,
    /// The budget would let the cache outgrow the RAM.
    RamForBudget,
    /// The drive of this folder.
    Disk(PathBuf),
}

impl Shortfall {
    /// Its name in JSON: `ram`, `free_ram`, `budget` (below the floor), `ram_for_budget` or `disk`.
    pub fn name(&self) -> &'static str {
        match self.resource {
            Resource::Ram => "ram",
            Resource::FreeRam => "free_ram",
            Resource::Budget => "budget",
            Resource::RamForBudget => "ram_for_budget",
            Resource::Disk(_) => "disk",
        }
    }
}
