//! Whether a model fits and roughly how fast it decodes, from its plan alone.

mod hardware;
#[cfg(test)]
mod tests;
mod typical;

use waste_format::Manifest;

pub(super) use self::hardware::Hardware;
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
    pub(super) const TYPICAL_DISK: f64 = typical::DISK;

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
