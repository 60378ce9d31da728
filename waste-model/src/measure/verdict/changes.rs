//! Finding the change that helps most, by planning the model anew under each candidate.

use std::iter::successors;

use super::scenario::{Outcome, Scenario};
use crate::{Estimate, plan};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// A change is worth naming if it multiplies the speed by this much.
const LEAST_GAIN: f64 = 1.1;
/// A flag that gains this much goes before any change that costs money or quality.
const GOOD_GAIN: f64 = 1.25;
/// Of the changes that reach this share of the best speed, the mildest is named.
const NEARLY_BEST: f64 = 0.95;
/// The bytes a second of a good PCIe 4 drive.
const FAST_DRIVE: u64 = 7_000_000_000;
/// No shorter context is advised for speed.
const USEFUL_CONTEXT: usize = 4096;
/// No shorter context is advised even to make a model fit.
const LEAST_CONTEXT: usize = 1024;

/// A change, and the speed that it would bring.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Advice {
    /// What to change.
    pub change: Change,
    /// The tokens a second after it.
    pub decode: f64,
}

/// A change of the options, the conversion or the machine. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// This [budget](crate::Options::budget), which the machine has room for.
    Budget(u64),
    /// No given budget.
    AutomaticBudget,
    /// Letting the [trunk stream](crate::Options::stream_trunk).
    StreamTrunk,
    /// This shorter [context](crate::Options::context).
    Context(usize),
    /// This many [threads](crate::Options::threads), which the machine has cores for.
    Threads(usize),
    /// A conversion [within this size](waste_format::Manifest::fit), which gives worse answers.
    Fit(u64),
    /// Ending the other programs that hold RAM.
    FreeRam,
    /// This much more free disk.
    FreeDisk(u64),
    /// A machine with this much RAM, and the automatic budget.
    Ram(u64),
    /// A processor with this many cores.
    Cores(usize),
    /// A drive that reads this many bytes a second.
    FasterDrive(u64),
    /// One more drive of the same speed, as a [mirror](crate::Options::mirror).
    SecondDrive,
    /// No [GPU](crate::Options::gpu), whose driver and buffers take RAM.
    NoGpu,
}

impl Change {
    /// Its name in JSON, such as `budget` or `second_drive`, and its size or count if it has one.
    pub fn name_and_value(self) -> (&'static str, Option<u64>) {
        match self {
            Self::Budget(bytes) => ("budget", Some(bytes)),
            Self::AutomaticBudget => ("automatic_budget", None),
            Self::StreamTrunk => ("stream_trunk", None),
            Self::Context(positions) => ("ctx", Some(positions as u64)),
            Self::Threads(threads) => ("threads", Some(threads as u64)),
            Self::Fit(bytes) => ("fit", Some(bytes)),
            Self::FreeRam => ("free_ram", None),
            Self::FreeDisk(bytes) => ("free_disk", Some(bytes)),
            Self::Ram(bytes) => ("ram", Some(bytes)),
            Self::Cores(cores) => ("cores", Some(cores as u64)),
            Self::FasterDrive(rate) => ("faster_drive", Some(rate)),
            Self::NoGpu => ("no_gpu", None),
            Self::SecondDrive => ("second_drive", None),
        }
    }
}

/// The change that helps most. Each list of candidates has the mildest first.
pub(super) fn best(scenario: &Scenario, now: &Outcome) -> Option<Advice> {
    let attempt = |change| {
        let decode = scenario.with(change)?.outcome().ok()?.speed()?;
        Some(Advice { change, decode })
    };
    let mut tried = Vec::from_iter(flags(scenario, now).into_iter().filter_map(attempt));
    let Some(speed) = now.speed() else {
        return fastest(&tried, 0.0).or_else(|| remedies(scenario).into_iter().find_map(attempt));
    };
    fastest(&tried, GOOD_GAIN * speed).or_else(|| {
        tried.extend(upgrades(scenario).into_iter().filter_map(attempt));
        fastest(&tried, LEAST_GAIN * speed)
    })
}

/// The first that is nearly the fastest, of those that reach the speed `least`.
fn fastest(tried: &[Advice], least: f64) -> Option<Advice> {
    let best = tried.iter().map(|advice| advice.decode).fold(0.0, f64::max);
    tried.iter().find(|advice| advice.decode >= least.max(NEARLY_BEST * best)).copied()
}

/// The changes that take only another flag.
fn flags(scenario: &Scenario, now: &Outcome) -> Vec<Change> {
    let (options, hardware, mut all) = (&scenario.options, &scenario.hardware, Vec::new());
    // Speeds leave the GPU out, so only a model that does not fit is advised against it.
    all.extend((now.plan.gpu.is_some() && now.speed().is_none()).then_some(Change::NoGpu));
    if options.budget > 0 {
        let limit = plan::automatic_limit(hardware.ram).unwrap_or(0);
        // The budgets are round: 256M, 384M, 512M, 768M, 1G and so on.
        let budgets = powers_of_two(256 * MIB).flat_map(|bytes| [bytes, bytes / 2 * 3]);
        let budgets = budgets.take_while(|&bytes| bytes <= limit);
        all.extend(budgets.filter(|&bytes| bytes >= now.plan.least_budget()).map(Change::Budget));
        all.extend([Change::AutomaticBudget, Change::StreamTrunk]);
    }
    all.extend((options.threads < hardware.cores).then_some(Change::Threads(hardware.cores)));
    let shortest = if now.speed().is_some() { USEFUL_CONTEXT } else { LEAST_CONTEXT };
    let contexts = successors(Some(now.plan.floor_ctx.next_power_of_two() / 2), |n| Some(n / 2));
    all.extend(contexts.take_while(|&positions| positions >= shortest).map(Change::Context));
    all
}

/// The other changes that might make a model fit.
fn remedies(scenario: &Scenario) -> Vec<Change> {
    let mut all = vec![Change::FreeRam];
    let needed = scenario.manifest.folder_bytes();
    if let Some((_, free)) = scenario.space.filter(|&(_, free)| free < needed) {
        // A drive should not be filled to its last byte.
        all.extend([Change::Fit(round_down(free / 50 * 49)), Change::FreeDisk(needed - free)]);
    }
    all.extend(larger_rams(scenario).take(12).map(Change::Ram));
    all
}

/// The changes that cost money or quality. Each of the hardware is about a doubling, so that they compare.
fn upgrades(scenario: &Scenario) -> Vec<Change> {
    let (options, hardware) = (&scenario.options, &scenario.hardware);
    let is_drive_slow = hardware.disk < Estimate::TYPICAL_DISK / 2.0;
    let drive = if is_drive_slow { Estimate::TYPICAL_DISK as u64 } else { FAST_DRIVE };
    let mut all = vec![Change::FreeRam, Change::FasterDrive(drive), Change::SecondDrive];
    // More is of no use to someone who has chosen not to use what there is.
    if options.budget == 0 || Some(options.budget) >= plan::automatic_limit(hardware.ram) {
        all.extend(larger_rams(scenario).next().map(Change::Ram));
    }
    all.extend((options.threads >= hardware.cores).then_some(Change::Cores(2 * hardware.cores)));
    // Five sixths of the size leave 3-bit experts about 2.5 bits.
    let smaller = Change::Fit(round_down(scenario.manifest.folder_bytes() / 6 * 5));
    all.extend(scenario.space.map(|_| smaller));
    all
}

/// The usual sizes of RAM that are well above this machine's.
fn larger_rams(scenario: &Scenario) -> impl Iterator<Item = u64> {
    let usable = scenario.hardware.ram.usable.unwrap_or(u64::MAX);
    powers_of_two(GIB).filter(move |&bytes| bytes / 5 * 4 > usable)
}

fn powers_of_two(first: u64) -> impl Iterator<Item = u64> {
    successors(Some(first), |&bytes| (bytes < 1 << 60).then(|| 2 * bytes))
}

/// Keeps the first three digits.
fn round_down(bytes: u64) -> u64 {
    let unit = 10u64.pow(bytes.max(1).ilog10().saturating_sub(2));
    bytes / unit * unit
}
