//! The options of `waste serve`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::RangedU64ValueParser as Between;

use super::Shared;
use crate::units::parse_size;

const SERVER: &str = "Server";

#[derive(Debug, Args)]
#[command(mut_arg("ctx", |arg| arg.value_parser(clap::value_parser!(usize))))]
#[command(mut_arg("max_tokens", |arg| {
    arg.help("The most tokens in a reply whose request sets no limit [default: 4096]")
}))]
pub struct Serve {
    #[command(flatten)]
    pub shared: Shared,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1", help_heading = SERVER)]
    pub host: String,
    /// The port; 0 takes any that is free
    #[arg(long, default_value_t = 8000, help_heading = SERVER)]
    pub port: u16,
    /// The model's name in responses [default: the hub id, or the folder without .waste]
    #[arg(long, value_name = "NAME", help_heading = SERVER)]
    pub model_id: Option<String>,
    /// Require `Authorization: Bearer KEY` everywhere but at /health; the page asks for it
    #[arg(long, value_name = "KEY", env = "WASTE_API_KEY", hide_env_values = true)]
    #[arg(allow_hyphen_values = true, help_heading = SERVER)]
    pub api_key: Option<String>,
    /// Let web pages of this origin, such as a proxy's, use the server, or all with `*`; repeatable
    #[arg(long, value_name = "ORIGIN", help_heading = SERVER)]
    pub allow_origin: Vec<String>,
    /// Take images, as base64 data: URLs
    #[arg(long, help_heading = SERVER)]
    pub vision: bool,
    /// Also let requests name any image file that the server can read
    #[arg(long, help_heading = SERVER)]
    pub allow_local_images: bool,
    /// Read the names of control tokens in a completion's prompt as those tokens
    #[arg(long, help_heading = SERVER)]
    pub parse_special: bool,
    /// The most replies computed together
    #[arg(long, value_name = "N", default_value_t = 8, help_heading = SERVER)]
    #[arg(value_parser = Between::<usize>::new().range(1..=64))]
    pub parallel: usize,
    /// The most requests that wait for their turn
    #[arg(long, value_name = "N", default_value_t = 64, help_heading = SERVER)]
    #[arg(value_parser = Between::<usize>::new().range(0..=4096))]
    pub queue: usize,
    /// Keep checkpoints of prompts in this folder, across restarts
    #[arg(long, value_name = "DIR", help_heading = SERVER)]
    pub state_dir: Option<PathBuf>,
    /// The most disk space for those checkpoints
    #[arg(long, value_name = "SIZE", default_value = "32G", value_parser = parse_size)]
    #[arg(help_heading = SERVER)]
    pub state_limit: u64,
    /// The part of the budget for checkpoints and further replies [default: as the budget allows]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = SERVER)]
    pub state_memory: Option<u64>,
    /// Show the server's memory plan, and exit
    #[arg(long, help_heading = SERVER)]
    pub plan: bool,
}
