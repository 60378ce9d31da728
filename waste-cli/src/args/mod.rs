//! Defines and parses the command line.

mod batch;
mod catalogue;
mod chat;
mod convert;
mod download;
mod sampling;
mod serve;
mod shared;
mod unused;

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use clap::error::{ContextKind, ErrorKind};
use clap::{Args, CommandFactory, FromArgMatches, Parser};

pub use self::batch::Batch;
pub use self::catalogue::{Models, Pull};
pub use self::chat::Chat;
pub use self::convert::{Convert, Formats};
pub use self::download::Download;
pub use self::sampling::SamplingFlags;
pub use self::serve::Serve;
use self::shared::positive;
pub use self::shared::{Shared, token_limit};
use self::unused::hide_unused;
use crate::environment::MAX_THREADS;
use crate::failure::usage;
use crate::input::is_stdin;
use crate::output::notice;

/// Commands and options of the C engine and its tools that this version lacks.
const UNSUPPORTED: &[&str] = &["--cb-sample", "--container"];

/// Runs mixture-of-experts models far larger than RAM, streaming their experts from disk.
#[derive(Debug, Parser)]
#[command(name = "waste", version, args_override_self = true, arg_required_else_help = true)]
pub enum Command {
    /// List the supported models, whether each fits this machine, and which to try first
    Models(Models),
    /// Convert a model from the hub into the store, without running it
    Pull(Pull),
    /// Answer one prompt
    Run(TextArgs),
    /// Hold a conversation, in a terminal or from a pipe
    Chat(Chat),
    /// Serve the model over HTTP, in OpenAI's, Anthropic's and Ollama's protocols
    Serve(Serve),
    /// Answer a file of requests, in the JSONL of OpenAI's Batch API
    Batch(Batch),
    /// Show the likeliest tokens after a raw prompt
    Eval(Eval),
    /// Turn text into token ids
    Tokenize(Tokenize),
    /// Turn token ids into text
    Detokenize(Detokenize),
    /// Show the prompt for a chat request in JSON
    Render(TextArgs),
    /// Show the memory that a container, a hub id or a config.json needs
    Plan(Plan),
    /// Describe a model
    Info(ModelArgs),
    /// Measure the speed of prefill and decode
    Bench(Bench),
    /// Measure how near each phase comes to this machine's limits, on random weights
    Scorecard(Scorecard),
    /// Score a text, alone or against a base model
    Perplexity(Perplexity),
    /// Write a container with random weights, for tests and benchmarks
    Synth(Synth),
    /// Turn a checkpoint folder or a hub id into a container
    Convert(Convert),
    /// Keep a copy of a hub model's files in a folder
    Download(Download),
    /// Show the models in the store
    List(List),
    /// Delete a model from the store
    #[command(visible_alias = "rm")]
    Remove(Remove),
    /// Read a whole container, and name every damaged part
    Verify(Verify),
    /// Accept your edits of a container's manifest or tokenizer, by renewing their checksums
    Seal(Seal),
    /// Show the version and the kernels in use
    Version(Version),
    /// Print the script that completes these commands in a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

impl Command {
    /// Whether the command takes a text, and none of that text comes from standard input.
    pub fn ignores_stdin(&self) -> bool {
        let (shared, argument) = match self {
            Self::Run(input) | Self::Render(input) | Self::Tokenize(Tokenize { input, .. }) => {
                (&input.shared, input.text.as_deref())
            }
            Self::Eval(Eval { prompt, ids, .. }) => {
                (&prompt.shared, ids.as_deref().or(prompt.text.as_deref()))
            }
            Self::Detokenize(Detokenize { shared, ids }) => (shared, ids.as_deref()),
            Self::Perplexity(Perplexity { shared, .. }) => (shared, None),
            _ => return false,
        };
        let has_text = argument.is_some() || shared.file.is_some();
        let mut files = shared.file.iter().chain(&shared.image);
        has_text && argument != Some("-") && !files.any(|path| is_stdin(path))
    }
}

#[derive(Debug, Args)]
pub struct Report {
    /// Print only JSON
    #[arg(long)]
    pub json: bool,
    /// Show no progress
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Debug, Args)]
pub struct ModelArgs {
    #[command(flatten)]
    pub shared: Shared,
}

#[derive(Debug, Args)]
pub struct Plan {
    #[command(flatten)]
    pub shared: Shared,
    /// Time this machine's drive and kernels, and predict the speed
    #[arg(long)]
    pub measure: bool,
    /// A folder on the drive to time [default: the container, or the store]
    #[arg(long, value_name = "DIR", requires = "measure")]
    pub drive: Option<PathBuf>,
    #[command(flatten)]
    pub formats: Formats,
}

#[derive(Debug, Args)]
pub struct TextArgs {
    #[command(flatten)]
    pub shared: Shared,
    /// The text; `-` or none reads standard input
    pub text: Option<String>,
}

#[derive(Debug, Args)]
pub struct Eval {
    #[command(flatten)]
    pub prompt: TextArgs,
    /// The prompt as token ids, which needs no tokenizer
    #[arg(long, value_name = "IDS", conflicts_with_all = ["text", "file"])]
    pub ids: Option<String>,
    /// Write the logits after every position, as little-endian f32
    #[arg(long, value_name = "FILE")]
    pub dump_logits: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct Tokenize {
    #[command(flatten)]
    pub input: TextArgs,
    /// Keep the names of control tokens as text
    #[arg(long)]
    pub plain: bool,
}

#[derive(Debug, Args)]
pub struct Detokenize {
    #[command(flatten)]
    pub shared: Shared,
    /// Ids, separated by blanks or commas; `-` or none reads standard input
    pub ids: Option<String>,
}

#[derive(Debug, Args)]
pub struct Bench {
    #[command(flatten)]
    pub shared: Shared,
    /// Repeat or cut the fixed prompt to this many tokens
    #[arg(long, value_name = "N", value_parser = positive)]
    pub prompt_tokens: Option<usize>,
    /// Also time each phase, and compare it with this machine's measured limits
    #[arg(long)]
    pub profile: bool,
}

#[derive(Debug, Args)]
pub struct Scorecard {
    /// Names from `waste models`, or anything else that `plan` takes; no weights are downloaded
    #[arg(value_name = "MODEL", default_values = ["kimi-k3", "qwen3-next:80b", "gpt-oss:120b"])]
    pub models: Vec<PathBuf>,
    /// A folder on the drive to time, which needs about 10 GB, or 16 with --baseline [default: the store]
    #[arg(long, value_name = "DIR")]
    pub drive: Option<PathBuf>,
    /// Compute threads; 0 is one per core
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(..=MAX_THREADS as u64))]
    pub threads: usize,
    /// Also compare the prefill of the K3 slice with that of this older `waste`, which runs VQ3R
    #[arg(long, value_name = "PROGRAM")]
    pub baseline: Option<PathBuf>,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Debug, Args)]
pub struct Perplexity {
    #[command(flatten)]
    pub shared: Shared,
    /// The most windows to score [default: all]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub chunks: Option<usize>,
    /// Compare with this model, run at exact precision
    #[arg(long, value_name = "MODEL")]
    pub base: Option<PathBuf>,
    /// Keep the model's expert cache within this size, and report the bytes that it reads
    #[arg(long, value_name = "SIZE", value_parser = crate::units::parse_size)]
    pub expert_cache: Option<u64>,
}

#[derive(Debug, Args)]
pub struct Synth {
    /// A config.json, a model's folder or hub id, or one of tiny, tiny-linear, tiny-granite,
    /// k3-slice, linear-slice and k3-vision
    pub config: PathBuf,
    /// A folder that is new, empty or holds random weights
    pub out: PathBuf,
    /// Write a slice of this many layers, all with routed experts
    #[arg(long, value_name = "N", value_parser = positive)]
    pub layers: Option<usize>,
    /// The routed experts in a layer [default: the model's own]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub experts: Option<usize>,
    #[command(flatten)]
    pub formats: Formats,
    /// The same seed gives the same weights
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Debug, Args)]
pub struct Verify {
    /// A container folder, or the name or hub id of a model in the store
    pub model: PathBuf,
    /// Also report the weights' error against this checkpoint folder
    #[arg(long, alias = "src", value_name = "DIR")]
    pub source: Option<PathBuf>,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Debug, Args)]
pub struct Seal {
    /// A container folder, or the name or hub id of a model in the store
    pub model: PathBuf,
    /// Print only JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct List {
    /// Print only JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Remove {
    /// A hub id or a short name, as `waste list` shows them, or a hub address
    pub id: String,
    /// Print only JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Version {
    /// Print only JSON
    #[arg(long)]
    pub json: bool,
}

pub fn completions(shell: clap_complete::Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(
        shell,
        &mut Command::command().mut_subcommands(hide_unused),
        "waste",
        &mut script,
    );
    script
}

/// Parses the command line. For `--help` or an ordinary mistake, it prints and ends the process.
pub fn parse() -> Result<Command> {
    let mut definition = Command::command().mut_subcommands(hide_unused);
    let parsed = definition.try_get_matches_from_mut(std::env::args_os()).and_then(|matches| {
        for warning in unused::warnings(&definition, &matches) {
            notice(format_args!("warning: {warning}"));
        }
        Command::from_arg_matches(&matches)
    });
    parsed.map_err(|error| {
        let word = match error.kind() {
            ErrorKind::UnknownArgument => error.get(ContextKind::InvalidArg),
            ErrorKind::InvalidSubcommand => error.get(ContextKind::InvalidSubcommand),
            _ => None,
        };
        match word.map(ToString::to_string).filter(|word| UNSUPPORTED.contains(&word.as_str())) {
            Some(word) => usage(format_args!("this version does not support `{word}`")),
            None => error.exit(),
        }
    })
}
