//! The options of `waste batch`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{PathBufValueParser, RangedU64ValueParser as Between, TypedValueParser};
use waste_server::batch::Shard;

use super::Shared;
use crate::units::parse_size;

const BATCH: &str = "Batch";

#[derive(Debug, Args)]
#[command(mut_arg("file", |arg| {
    arg.required(true).value_name("IN").help("The requests, one to a line; `-` is standard input")
}))]
#[command(mut_arg("max_tokens", |arg| {
    arg.help("The most tokens in a reply whose request sets no limit [default: 4096]")
}))]
#[command(mut_arg("system", |arg| arg.help("The system turn, unless a request has its own")))]
#[command(mut_arg("thinking", |arg| arg.help("Think first, unless a request says otherwise")))]
#[command(mut_arg("no_thinking", |arg| arg.help("Do not think first, unless a request asks")))]
#[command(mut_arg("json", |arg| arg.help("Print the summary as JSON")))]
#[command(mut_arg("quiet", |arg| arg.help("Show no progress, notices or summary")))]
pub struct Batch {
    #[command(flatten)]
    pub shared: Shared,
    /// The file for the answers; if it has some already, the batch goes on from there
    #[arg(long, value_name = "OUT", value_parser = PathBufValueParser::new().try_map(output))]
    pub out: PathBuf,
    /// Answer only share I of N, counted from 1; each needs its own --out
    #[arg(long, value_name = "I/N", value_parser = shard, help_heading = BATCH)]
    pub shard: Option<Shard>,
    /// The most replies computed together [default: as the budget allows]
    #[arg(long, value_name = "N", help_heading = BATCH)]
    #[arg(value_parser = Between::<usize>::new().range(1..=1024))]
    pub parallel: Option<usize>,
    /// The model's name in responses [default: the hub id, or the folder without .waste]
    #[arg(long, value_name = "NAME", help_heading = BATCH)]
    pub model_id: Option<String>,
    /// Take images, as base64 data: URLs
    #[arg(long, help_heading = BATCH)]
    pub vision: bool,
    /// Also let requests name image files
    #[arg(long, help_heading = BATCH)]
    pub allow_local_images: bool,
    /// Read the names of control tokens in a completion's prompt as those tokens
    #[arg(long, help_heading = BATCH)]
    pub parse_special: bool,
    /// Keep checkpoints in this folder, so that less is computed again after a stop
    #[arg(long, value_name = "DIR", help_heading = BATCH)]
    pub state_dir: Option<PathBuf>,
    /// The most disk space for those checkpoints
    #[arg(long, value_name = "SIZE", default_value = "32G", value_parser = parse_size)]
    #[arg(help_heading = BATCH)]
    pub state_limit: u64,
    /// The part of the budget for replies and shared prefixes [default: as the budget allows]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = BATCH)]
    pub state_memory: Option<u64>,
}

fn output(path: PathBuf) -> Result<PathBuf, &'static str> {
    match path.as_os_str() == "-" {
        true => Err("expected a file and not standard output, since a later run reads it"),
        false => Ok(path),
    }
}

fn shard(text: &str) -> Result<Shard, &'static str> {
    let read = |(number, count): (&str, &str)| {
        Shard::new(number.trim().parse().ok()?, count.trim().parse().ok()?)
    };
    text.split_once('/').and_then(read).ok_or("expected I/N with I from 1 to N, such as 1/4")
}
