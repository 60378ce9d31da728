//! The options of `models` and `pull`.

use clap::Args;

use super::{Formats, Report};
use crate::units::parse_size;

#[derive(Debug, Args)]
pub struct Models {
    /// The ceiling on RAM to plan for, such as 700M or 46G; 0 chooses one
    #[arg(long = "budget", value_name = "SIZE", default_value = "0", value_parser = parse_size)]
    #[arg(allow_hyphen_values = true)]
    // An argument named `budget` would mark this as a command with all of the engine's options.
    pub ram: u64,
    /// Allow a budget below a model's floor, by reading part of the trunk for every token
    #[arg(long)]
    pub stream_trunk: bool,
    /// Print only JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Pull {
    /// A name from `waste models`, or a Hugging Face id or address
    #[arg(value_name = "MODEL")]
    pub name: String,
    #[command(flatten)]
    pub formats: Formats,
    /// Discard what the store has of this model in other widths
    #[arg(long)]
    pub replace: bool,
    /// Threads that encode; 0 is one per CPU
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = super::shared::threads)]
    pub threads: usize,
    /// Download more than 20 GiB without asking
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub report: Report,
}
