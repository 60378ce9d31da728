//! The options that every command with a model accepts, as the C engine's commands do.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use serde_json::{Map, Value};
use waste_model::{CachePolicy, Error, GpuChoice, KvBits, Options};

use super::sampling::{GrammarFlags, REPLY, SamplingFlags};
use crate::environment::{self, MAX_THREADS};
use crate::failure::usage;
use crate::units::parse_size;

pub const ENGINE: &str = "Engine";

#[derive(Debug, Args)]
pub struct Shared {
    /// A name from `waste models`, a container folder, or a Hugging Face id or address
    pub model: PathBuf,
    /// Read the text from a file; `-` is standard input
    #[arg(long, value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// Put this image before the text; repeatable
    #[arg(long, value_name = "FILE")]
    pub image: Vec<PathBuf>,
    /// Resume the conversation in this file if it exists, and save it there
    #[arg(long, value_name = "FILE")]
    pub session: Option<PathBuf>,
    /// Print only JSON
    #[arg(long)]
    pub json: bool,
    /// Show no progress, notices, statistics or generated text
    #[arg(short, long)]
    pub quiet: bool,
    /// Download more than 20 GiB without asking
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub reply: Reply,
    #[command(flatten)]
    pub engine: Engine,
}

#[derive(Debug, Args)]
pub struct Reply {
    /// The most tokens in a reply, or -1 [default: no limit; 128 after a raw prompt; 64 in bench]
    #[arg(short = 'n', long, value_name = "N", value_parser = token_limit)]
    #[arg(allow_negative_numbers = true, help_heading = REPLY)]
    pub max_tokens: Option<usize>,
    #[command(flatten)]
    pub sampling: SamplingFlags,
    #[command(flatten)]
    pub grammar: GrammarFlags,
    /// Never choose a token that ends the reply
    #[arg(long, help_heading = REPLY)]
    pub ignore_eos: bool,
    /// End a reply at this text, without printing it
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = REPLY)]
    pub stop: Option<String>,
    /// The system turn; in a server, unless a request has its own
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = REPLY)]
    pub system: Option<String>,
    /// Continue the text as it is, with no chat format
    #[arg(long, help_heading = REPLY)]
    pub raw: bool,
    /// Let the model think first, and show its thoughts on standard error
    #[arg(long, conflicts_with = "raw", overrides_with = "no_thinking", help_heading = REPLY)]
    pub thinking: bool,
    /// How hard it thinks; implies --thinking
    #[arg(long, value_name = "EFFORT", value_parser = ["low", "medium", "high", "xhigh", "max"], ignore_case = true)]
    #[arg(conflicts_with = "raw", overrides_with = "no_thinking", help_heading = REPLY)]
    pub thinking_effort: Option<String>,
    /// Do not think first; in a server, unless a request asks for it
    #[arg(long, help_heading = REPLY)]
    pub no_thinking: bool,
    /// Variables for the model's Jinja chat template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    #[arg(conflicts_with = "raw", help_heading = REPLY)]
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

fn json_object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

pub fn token_limit(text: &str) -> Result<usize, &'static str> {
    if text == "-1" { Ok(usize::MAX) } else { positive(text) }
}

#[derive(Debug, Args)]
pub struct Engine {
    /// The ceiling on RAM, such as 700M or 46G; 0 chooses one
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = parse_size)]
    #[arg(allow_hyphen_values = true, help_heading = ENGINE)]
    pub budget: u64,
    /// Allow a budget below the floor, by reading part of the trunk for every token
    #[arg(long, help_heading = ENGINE)]
    pub stream_trunk: bool,
    /// Share reads with a folder on another drive that has copies of banks; repeatable
    #[arg(long, value_name = "DIR", help_heading = ENGINE)]
    pub mirror: Vec<PathBuf>,
    /// Run fewer experts than the model was trained with: faster, and worse
    #[arg(long, value_name = "N", value_parser = positive, help_heading = ENGINE)]
    pub experts_per_token: Option<usize>,
    /// Let near ties go to cached experts, by a bonus such as 0.5: fewer reads, and worse answers that vary
    #[arg(long, value_name = "X", value_parser = cache_bonus)]
    #[arg(allow_negative_numbers = true, help_heading = ENGINE)]
    pub prefer_cached: Option<f32>,
    /// Give each token a pass of its own, even where a reply repeats earlier text
    #[arg(long, help_heading = ENGINE)]
    pub no_drafts: bool,
    /// Set aside this many positions for prompt and output [default: as many as fit, taken as needed]
    #[arg(long, value_name = "N", value_parser = positive, help_heading = ENGINE)]
    pub ctx: Option<usize>,
    /// Bits for each number in the attention caches: 32, 16 or 8 [default: 16; 32 at exact precision]
    #[arg(long, value_name = "BITS", value_parser = kv_bits, help_heading = ENGINE)]
    pub kv_bits: Option<KvBits>,
    /// Compute threads; 0 is one per core, or per CPU of --cpus
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = threads, help_heading = ENGINE)]
    pub threads: usize,
    /// Bind the compute threads to these CPUs, such as 0-2,6-8
    #[arg(long, value_name = "LIST", help_heading = ENGINE)]
    pub cpus: Option<String>,
    /// Share the work with a GPU: off, auto, or a part of a name that `waste version` lists [default: off]
    #[arg(long, value_name = "GPU", value_parser = gpu, help_heading = ENGINE)]
    pub gpu: Option<GpuChoice>,
    /// The ceiling on the GPU's memory, such as 6G; 0 chooses one
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    #[arg(allow_hyphen_values = true, help_heading = ENGINE)]
    pub gpu_budget: Option<u64>,
    /// The most prompt positions in one batch [default: as the budget allows]
    #[arg(long, value_name = "N", value_parser = positive, help_heading = ENGINE)]
    pub chunk: Option<usize>,
    /// Shrink images to this many patches, four to a position [default: as vision.json says]
    #[arg(long, value_name = "N", value_parser = positive, help_heading = ENGINE)]
    pub max_patches: Option<usize>,
    /// Whether the kernels may round activations [default: fast]
    #[arg(long, ignore_case = true, help_heading = ENGINE)]
    pub precision: Option<Precision>,
    /// Evict the least frequently used expert from the cache, or the least recently used
    #[arg(long, value_name = "POLICY", default_value = "lfru", ignore_case = true)]
    #[arg(help_heading = ENGINE)]
    pub cache: Policy,
    /// Read through the page cache
    #[arg(long, help_heading = ENGINE)]
    pub no_direct_io: bool,
    /// Read experts no faster than this a second, such as 500M, to leave the disk to other work
    #[arg(long, value_name = "SIZE", value_parser = read_limit, help_heading = ENGINE)]
    pub read_limit: Option<u64>,
    /// Check the checksums of weights on every read, not only on the first
    #[arg(long, help_heading = ENGINE)]
    pub verify: bool,
    /// Do not check weights on their first read, so that damaged ones may be used
    #[arg(long, conflicts_with = "verify", help_heading = ENGINE)]
    pub no_verify: bool,
    /// Fail if another process has the container open with this option
    #[arg(long, help_heading = ENGINE)]
    pub exclusive_open: bool,
    /// Save which experts are hot, so that the next start has them cached
    #[arg(long, help_heading = ENGINE)]
    pub learn: bool,
    /// The file of hot experts [default: usage.waste in the container]
    #[arg(long, value_name = "FILE", help_heading = ENGINE)]
    pub usage: Option<PathBuf>,
}

impl Engine {
    /// Combines these flags and the environment variables into the library's options.
    pub fn options(&self) -> Result<Options> {
        let mut options = Options::default()
            .budget(self.budget)
            .stream_trunk(self.stream_trunk)
            .experts_per_token(self.experts_per_token.unwrap_or(0))
            .prefer_cached(self.prefer_cached.unwrap_or(0.0))
            // A rejected draft would put a position in the route dump twice.
            .drafts(!self.no_drafts && environment::route_file().is_none())
            .context(self.ctx.unwrap_or(0))
            .chunk(self.chunk.unwrap_or(0))
            .threads(self.threads)
            .cache_policy(self.cache.into())
            .verify(self.verify)
            .direct_io(!self.no_direct_io)
            .read_limit(self.read_limit.unwrap_or(0))
            .exclusive(self.exclusive_open);
        if let Some(list) = self.cpus.as_ref().filter(|list| !list.is_empty()) {
            options = options.cpus(list.parse().context("--cpus")?);
        }
        options = self.mirror.iter().fold(options, Options::mirror);
        options = self.kv_bits.into_iter().fold(options, Options::kv_bits);
        options = self.gpu.iter().cloned().fold(options, Options::gpu);
        options = self.gpu_budget.into_iter().fold(options, Options::gpu_budget);
        if let Ok(store) = environment::store() {
            options = options.gpu_timings(store.root().join("gpu-timings.json"));
        }
        if let Some(patches) = self.max_patches {
            options = options.max_patches(patches);
        }
        if let Some(path) = &self.usage {
            options = options.hotlist(path);
        }
        let mut options = options.variables(environment::text).map_err(|error| match error {
            // As in the C engine, a bad CPU list has exit code 1 and not 2.
            Error::Option { name: "WASTE_CPUS", .. } => error.into(),
            _ => usage(error),
        })?;
        if self.no_verify {
            // This comes after the variables, so that it wins over `WASTE_VERIFY`.
            options = options.verify(false).skip_checks(true);
        }
        Ok(self
            .precision
            .into_iter()
            .fold(options, |options, precision| options.precision(precision.into())))
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Precision {
    Fast,
    Exact,
}

impl From<Precision> for waste_model::Precision {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::Fast => Self::Fast,
            Precision::Exact => Self::Exact,
        }
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Policy {
    Lfru,
    Lru,
}

impl From<Policy> for CachePolicy {
    fn from(policy: Policy) -> Self {
        match policy {
            Policy::Lfru => Self::Frequency,
            Policy::Lru => Self::Lru,
        }
    }
}

pub fn positive(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&number| number > 0).ok_or("expected a whole number above 0")
}

/// A lower limit is a slip, such as a missing unit, and a read of one expert could time out under it.
fn read_limit(text: &str) -> Result<u64, String> {
    match parse_size(text).map_err(|error| error.to_string())? {
        rate if rate == 0 || rate >= 1 << 20 => Ok(rate),
        _ => Err("expected at least 1M, or 0 for no limit".into()),
    }
}

fn cache_bonus(text: &str) -> Result<f32, &'static str> {
    let bonus = text.parse::<f32>().ok().filter(|&x| x == 0.0 || (0.001..=10.0).contains(&x));
    bonus.ok_or("expected a number from 0.001 to 10, or 0 for none")
}

fn gpu(text: &str) -> Result<GpuChoice, &'static str> {
    text.parse().map_err(|_| "expected off, auto or a part of a GPU's name")
}

fn kv_bits(text: &str) -> Result<KvBits, &'static str> {
    text.parse().ok().and_then(KvBits::from_bits).ok_or("expected 32, 16 or 8")
}

pub fn threads(text: &str) -> Result<usize, String> {
    let number = text.parse().ok().filter(|&number| number <= MAX_THREADS);
    number.ok_or_else(|| format!("expected a number from 0 to {MAX_THREADS}"))
}
