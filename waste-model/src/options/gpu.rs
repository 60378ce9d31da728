//! The options that choose a GPU.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::{Error, Options, Result};

/// The file of timings in a container, unless [`Options::gpu_timings`] names another.
const TIMINGS_FILE: &str = "gpu-timings.json";

/// What a choice may be, for messages.
pub(super) const CHOICES: &str = "off, auto or a part of a GPU's name";

/// Which GPU a model uses. It parses from `off`, `auto` or a name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuChoice {
    /// None.
    #[default]
    Off,
    /// The machine's best, for the work in which it has been timed as faster than the CPU. It is never a
    /// software adapter.
    Auto,
    /// The first whose [name](crate::GpuInfo::name) contains this text in any letter case, for all work that
    /// it can do.
    Named(String),
}

impl FromStr for GpuChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_lowercase();
        // These would match some adapter by chance, and are meant as a switch or an index.
        let is_no_name = ["on", "no", "yes", "true", "false", "none"].contains(&&*name)
            || (name.len() <= 2 && name.bytes().all(|byte| byte.is_ascii_digit()));
        match name.as_str() {
            _ if is_no_name => {
                Err(Error::Option { name: "gpu", reason: format!("is {text:?}; use {CHOICES}") })
            }
            "off" => Ok(Self::Off),
            "auto" => Ok(Self::Auto),
            _ => Ok(Self::Named(text.trim().to_owned())),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct GpuOptions {
    /// Both are `None` until they are set, and then the environment no longer counts.
    pub choice: Option<GpuChoice>,
    pub budget: Option<u64>,
    pub timings: Option<PathBuf>,
    /// Each finding is set in one step, so a panic cannot leave it half done.
    #[cfg(feature = "gpu")]
    pub findings: std::sync::Arc<std::panic::AssertUnwindSafe<Findings>>,
}

/// What has been found out about the machine's GPU. Copies of options share it, since many plans are made
/// before a model opens, and all of them have to agree.
#[cfg(feature = "gpu")]
#[derive(Debug, Default)]
pub(crate) struct Findings {
    /// The adapter with the sizes of work that it takes, or the reason why there is none.
    pub adapter: std::sync::OnceLock<Result<(waste_gpu::Adapter, waste_gpu::Crossovers), String>>,
    pub memory: parking_lot::Mutex<FreeMemory>,
    /// For tests: whether a software adapter counts as a separate card.
    pub pretends_card: bool,
    /// For tests: whether the device is destroyed while the model opens.
    pub fails_to_open: bool,
}

/// How many bytes of a card have been asked for, and how many of those were free.
#[cfg(feature = "gpu")]
#[derive(Debug, Default)]
pub(crate) struct FreeMemory {
    pub asked: u64,
    pub free: u64,
}

impl Options {
    /// The GPU that multiplies prompts, and holds as much of the trunk as fits; [off](GpuChoice::Off) by
    /// default. It needs the feature `gpu`. If the device fails, the CPU takes over with a warning.
    pub fn gpu(self, choice: GpuChoice) -> Self {
        let GpuOptions { budget, timings, .. } = self.gpu;
        let mut gpu = GpuOptions::default();
        (gpu.choice, gpu.budget, gpu.timings) = (Some(choice), budget, timings);
        Self { gpu, ..self }
    }

    /// The most bytes of a GPU's memory to use. The default, 0, is what is free on a separate card, and half
    /// of the RAM for a GPU that shares it. Shared memory also counts in the [budget](Self::budget).
    ///
    /// It decides which matrices the GPU decodes with, and so may change a logit by rounding.
    pub fn gpu_budget(mut self, bytes: u64) -> Self {
        self.gpu.budget = Some(bytes);
        self
    }

    /// The file in which [`GpuChoice::Auto`] remembers its timings; by default `gpu-timings.json` in the
    /// container. They hold for any model, so one file can serve all.
    pub fn gpu_timings(mut self, path: impl Into<PathBuf>) -> Self {
        self.gpu.timings = Some(path.into());
        self
    }

    /// These options with the defaults that depend on the container's folder.
    pub(crate) fn in_container(&self, dir: &Path) -> Self {
        let mut options = self.clone();
        options.gpu.timings.get_or_insert_with(|| dir.join(TIMINGS_FILE));
        options
    }
}
