//! The choices of a conversion.

use std::path::Path;
use std::str::FromStr;

use waste_format::{ExpertFormat, Manifest, Model, Settings, Storage, Trellis, Vq};

use crate::{Error, HubOptions, Layers};

/// How routed experts are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Experts {
    /// Residual vector quantization, which the C engine reads: 3 bits a weight, in three stages.
    Vq3r,
    /// 2 bits a weight, at nearly twice the error.
    Vq2r,
    /// 3 bits a weight, in four small stages.
    Vq4p,
    /// The release's own MXFP4 or bfloat16 bytes, or F32 for a release in any other encoding.
    Native,
    /// Trellis codes of 2 bits a weight, at twice the error of 3.
    T2,
    /// Trellis codes of 3 bits a weight.
    T3,
    /// Trellis codes of 4 bits a weight, at half the error of 3.
    T4,
    /// [`T3`](Self::T3), unless the output folder holds work in VQ3R, which earlier releases chose by
    /// default. That is resumed or repaired as it is.
    #[default]
    Auto,
}

/// The bits per weight of most of the trunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TrunkBits {
    /// Q3G, which costs much quality.
    Three,
    /// T4 beside trellis experts, and otherwise Q4G.
    Four,
    /// Q8G.
    Eight,
    /// bfloat16.
    Sixteen,
}

/// How hard the encoder of residual vector quantization works. The trellis encoder has one effort.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effort {
    /// Takes the nearest codebook entry at each stage.
    Fast,
    /// Runs a beam search over the stages.
    #[default]
    Normal,
}

/// What becomes of a source folder's shards once they are converted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reclaim {
    /// The shards are kept.
    #[default]
    Off,
    /// The shards are kept, and a `tracing` event names each one when it could be deleted.
    Dry,
    /// The shards are deleted.
    On,
}

/// Gives a choice its command-line names, read in any letter case.
macro_rules! named {
    ($type:ty, $what:literal, $($variant:ident = $name:literal),+) => {
        impl $type {
            /// Its name on a command line.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                match text.to_ascii_lowercase().as_str() {
                    $($name => Ok(Self::$variant),)+
                    _ => {
                        let names = [$($name),+].join(", ");
                        Err(Error::Usage(format!("{text:?} is not {}; use one of {names}", $what)))
                    }
                }
            }
        }
    };
}

named!(
    Experts,
    "an expert format",
    Auto = "auto",
    T2 = "t2",
    T3 = "t3",
    T4 = "t4",
    Vq3r = "vq3r",
    Vq2r = "vq2r",
    Vq4p = "vq4p",
    Native = "native"
);
named!(TrunkBits, "a trunk width", Three = "3", Four = "4", Eight = "8", Sixteen = "16");
named!(Effort, "an effort", Fast = "fast", Normal = "normal");
named!(Reclaim, "a way to reclaim", Off = "off", Dry = "dry", On = "on");

impl FromStr for Layers {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let number = |text: &str| text.trim().parse::<u16>().ok().map(usize::from);
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
        };
        // A list that a script builds in a loop often ends with a comma.
        let items = text.trim().trim_end_matches(',').split(',');
        match items.map(range).collect::<Option<Vec<_>>>() {
            Some(ranges) => Ok(ranges.into_iter().flatten().collect()),
            None => Err(Error::Usage(format!("{text:?} is not a list of layers such as 1,4,7-10"))),
        }
    }
}

/// The choices of a conversion. Start from the default and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// How routed experts are stored.
    pub experts: Experts,
    /// The width of the trunk. By default 8 bits where that is under 4 GiB, else 4.
    pub trunk_bits: Option<TrunkBits>,
    /// Keeps every weight exactly as released. It overrides `experts` and `trunk_bits`.
    pub lossless: bool,
    /// The bytes that the whole container may take. The widths of the experts, and of the trunk
    /// unless `trunk_bits` is set, are then [chosen](Manifest::fit) for the least error. `experts`
    /// and `lossless` must be left as they are.
    pub fit: Option<u64>,
    /// How hard the expert encoder works.
    pub effort: Effort,
    /// A text whose activations the encoding is fitted to. Its first 32,768 tokens are used, and it
    /// needs at least 1,024.
    pub calibration: Option<String>,
    /// Patterns for tensors of the checkpoint that may be left out, in which `*` stands for any
    /// text. A tensor that the model does not use is otherwise an error, unless its family knows
    /// that it changes no result. A tensor that the model does use is converted regardless.
    pub ignore_tensors: Vec<String>,
    /// The layers whose experts and n-gram tables this run converts; all by default. Runs accumulate
    /// in one folder, and folders can be copied together.
    pub layers: Option<Layers>,
    /// Leaves the trunk to another run.
    pub skip_trunk: bool,
    /// Whether to delete each shard of a source folder once all of it is durably converted.
    pub reclaim: Reclaim,
    /// The bytes that must stay free on the output's disk, or the conversion does not start.
    pub min_free: u64,
    /// The threads that encode; 0 for one per CPU.
    pub threads: usize,
    /// Discards another container or conversion in the output folder, instead of refusing.
    pub replace: bool,
    /// How to reach the hub.
    pub hub: HubOptions,
}

impl Options {
    /// Whether the run converts only some parts of the container.
    pub(crate) fn is_partial(&self) -> bool {
        self.layers.is_some() || self.skip_trunk
    }

    /// Refuses a size to fit beside options that leave no widths to choose.
    pub(crate) fn check_fit(&self) -> Result<(), Error> {
        if self.fit.is_some() && (self.lossless || self.experts != Experts::Auto) {
            let reason = "a size to fit chooses the experts' format, so it goes with neither a \
                          format nor a lossless conversion";
            return Err(Error::Usage(reason.into()));
        }
        Ok(())
    }

    /// The manifest for `model` with some [`settings`](Self::settings), within the size to
    /// [`fit`](Self::fit) if there is one. `config` names the model's file in errors.
    pub fn predict(
        &self,
        model: &Model,
        settings: &Settings,
        config: impl AsRef<Path>,
    ) -> Result<Manifest, Error> {
        self.check_fit()?;
        let manifest = match self.fit {
            Some(size) => Manifest::fit(model, settings, size),
            None => Manifest::predict(model, settings),
        };
        let manifest = manifest.map_err(|fault| fault.in_file(config.as_ref()))?;
        match self.fit.map(|size| (size, manifest.folder_bytes())) {
            Some((size, least)) if least > size => Err(Error::DoesNotFit { size, least }),
            _ => Ok(manifest),
        }
    }

    /// The storage that these options choose, for a release whose experts are `released`. A size to
    /// fit is left to [`predict`](Self::predict).
    pub fn settings(&self, released: ExpertFormat) -> Settings {
        let mut settings = Settings::default().with_experts(match self.experts {
            _ if self.lossless => released,
            Experts::T2 => ExpertFormat::Trellis(Trellis::T2),
            Experts::T3 | Experts::Auto => ExpertFormat::Trellis(Trellis::T3),
            Experts::T4 => ExpertFormat::Trellis(Trellis::T4),
            Experts::Vq3r => ExpertFormat::Vq(Vq::VQ3R),
            Experts::Vq2r => ExpertFormat::Vq(Vq::VQ2R),
            Experts::Vq4p => ExpertFormat::Vq(Vq::VQ4P),
            Experts::Native => released,
        });
        settings.exact_tables = self.lossless;
        match self.trunk_bits {
            _ if self.lossless => settings.with_trunk(Storage::Bf16),
            None => settings,
            Some(TrunkBits::Three) => settings.with_trunk(Storage::Q3G),
            Some(TrunkBits::Four) => settings.with_trunk(settings.four_bit_trunk()),
            Some(TrunkBits::Eight) => settings.with_trunk(Storage::Q8G),
            Some(TrunkBits::Sixteen) => settings.with_trunk(Storage::Bf16),
        }
    }
}
