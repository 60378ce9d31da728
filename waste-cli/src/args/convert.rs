//! The options of `convert`, with the C converter's spellings.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use waste_convert::{Effort, Experts, Layers, Options, Reclaim, TrunkBits};

use crate::environment;
use crate::failure::usage;
use crate::input::{Newlines, Text};
use crate::units::{parse_disk_size, parse_size};

/// The options of `convert` that decide a container's size, for the commands that predict one.
#[derive(Debug, Default, Args)]
pub struct Formats {
    /// The format of the experts, as in `convert`
    #[arg(long, value_name = "FORMAT")]
    expert_format: Option<Experts>,
    /// The width of the trunk, as in `convert`
    #[arg(long, value_name = "BITS")]
    trunk_bits: Option<TrunkBits>,
    /// The widths with the least error within this much disk, as in `convert`
    #[arg(long, value_name = "SIZE", value_parser = parse_disk_size)]
    #[arg(conflicts_with = "expert_format")]
    pub fit: Option<u64>,
}

impl Formats {
    pub fn is_any_given(&self) -> bool {
        self.expert_format.is_some() || self.trunk_bits.is_some() || self.fit.is_some()
    }

    pub fn leaves_trunk_to_fit(&self) -> bool {
        self.fit.is_some() && self.trunk_bits.is_none()
    }

    /// Overrides `options` by those that were given.
    pub fn apply(&self, mut options: Options) -> Options {
        options.experts = self.expert_format.unwrap_or(options.experts);
        options.trunk_bits = self.trunk_bits.or(options.trunk_bits);
        options.fit = self.fit.or(options.fit);
        options
    }
}

#[derive(Debug, Args)]
pub struct Convert {
    /// A checkpoint folder, a name from `waste models`, or a Hugging Face id or address
    source: Option<PathBuf>,
    /// The container folder to write; running again resumes
    #[arg(value_name = "OUT")]
    target: Option<PathBuf>,
    /// t2, t3 or t4 (that many bits); vq3r, vq2r or vq4p (for the C engine); or native [default: t3]
    #[arg(long, value_name = "FORMAT", conflicts_with_all = ["stages", "entries", "index_bits"])]
    expert_format: Option<Experts>,
    /// 3, 4, 8 or 16 [default: 8 if that trunk is under 4 GiB, else 4]
    #[arg(long, value_name = "BITS")]
    trunk_bits: Option<TrunkBits>,
    /// Choose the widths with the least error within this much disk, such as 300GB or 280GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_disk_size)]
    #[arg(conflicts_with_all = ["expert_format", "lossless", "stages", "entries", "index_bits"])]
    fit: Option<u64>,
    /// Keep every weight exactly as released
    #[arg(long, conflicts_with_all = ["expert_format", "trunk_bits", "trunk8"])]
    #[arg(conflicts_with_all = ["stages", "entries", "index_bits"])]
    lossless: bool,
    /// For the vq formats: fast encodes experts greedily; normal searches
    #[arg(long, default_value = "normal")]
    effort: Effort,
    /// Fit the encoding to the activations of the text in FILE
    #[arg(long, value_name = "FILE", conflicts_with = "lossless")]
    calibrate: Option<PathBuf>,
    /// Leave out unused tensors whose names match PATTERN, in which * is any text; repeatable
    #[arg(long, value_name = "PATTERN")]
    ignore_tensors: Vec<String>,
    /// Convert only the experts of these layers, from 0, such as 1,4,7-10; runs accumulate
    #[arg(long, value_name = "LIST", conflicts_with = "calibrate")]
    layers: Option<Layers>,
    /// Leave the trunk to another run
    #[arg(long, conflicts_with = "calibrate")]
    skip_trunk: bool,
    /// on deletes each shard of a source folder once it is converted; dry only names them
    #[arg(long, value_name = "off|dry|on", default_value = "off")]
    reclaim: Reclaim,
    /// Do not start unless this much of the disk would stay free
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = parse_size)]
    min_free: u64,
    /// Threads that encode; 0 is one per CPU
    #[arg(long, alias = "jobs", value_name = "N", default_value_t = 0)]
    #[arg(value_parser = super::shared::threads)]
    threads: usize,
    /// Discard another container or conversion in OUT
    #[arg(long)]
    replace: bool,
    /// Download more than 20 GiB without asking
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub report: super::Report,

    #[arg(long, hide = true)]
    src: Option<PathBuf>,
    #[arg(long, hide = true)]
    out: Option<PathBuf>,
    #[arg(long, hide = true)]
    stages: Option<usize>,
    #[arg(long, hide = true)]
    entries: Option<usize>,
    #[arg(long, hide = true)]
    index_bits: Option<usize>,
    #[arg(long, hide = true)]
    trunk8: bool,
    #[arg(long, hide = true, default_value = "cpu")]
    device: String,
    #[arg(long, hide = true, default_value = "0")]
    experts: String,
}

impl Convert {
    /// The source and the output folder.
    pub fn paths(&self) -> Result<(&Path, &Path)> {
        let mut positionals = self.source.iter().chain(&self.target);
        let source = self.src.as_ref().or_else(|| positionals.next());
        let out = self.out.as_ref().or_else(|| positionals.next());
        match (source, out, positionals.next()) {
            (Some(source), Some(out), None) => Ok((source, out)),
            _ => Err(usage("give one source and one output folder: waste convert SOURCE OUT")),
        }
    }

    pub fn options(&self) -> Result<Options> {
        for (flag, value, only) in
            [("device", &self.device, "cpu"), ("experts", &self.experts, "0")]
        {
            if !value.eq_ignore_ascii_case(only) {
                return Err(usage(format_args!(
                    "this version does not support `--{flag} {value}`"
                )));
            }
        }
        let mut options = Options::default();
        options.experts = self.expert_format.map_or_else(|| self.quantizer(), Ok)?;
        options.trunk_bits = if self.trunk8 { Some(TrunkBits::Eight) } else { self.trunk_bits };
        options.lossless = self.lossless;
        options.fit = self.fit;
        options.effort = self.effort;
        if let Some(file) = &self.calibrate {
            let text = Text::open("calibration text", None, Some(file), Newlines::Unix)?;
            options.calibration = Some(text.into_whole()?);
        }
        options.threads = environment::threads(self.threads)?;
        options.ignore_tensors = self.ignore_tensors.clone();
        options.layers = self.layers.clone();
        options.skip_trunk = self.skip_trunk;
        options.reclaim = self.reclaim;
        options.min_free = self.min_free;
        options.replace = self.replace;
        options.hub = environment::hub()?;
        Ok(options)
    }

    fn quantizer(&self) -> Result<Experts> {
        if self.stages.or(self.entries).or(self.index_bits).is_none() {
            return Ok(Experts::Auto);
        }
        match (self.stages.unwrap_or(3), self.entries.unwrap_or(256), self.index_bits.unwrap_or(8))
        {
            (3, 256, 8) => Ok(Experts::Vq3r),
            (2, 256, 8) => Ok(Experts::Vq2r),
            (4, 64, 6) => Ok(Experts::Vq4p),
            (stages, entries, bits) => Err(usage(format_args!(
                "this version does not support `--stages {stages} --entries {entries} \
                 --index-bits {bits}`; see --expert-format"
            ))),
        }
    }
}
