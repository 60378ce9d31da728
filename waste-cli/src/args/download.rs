//! The options of `download`, with the C downloader's spellings and variables.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use waste_convert::{DownloadOptions, HubId};

use crate::failure::usage;
use crate::units::parse_size;
use crate::{environment, models};

/// What the C downloader fetches when it is given only a folder.
const DEFAULT_MODEL: &str = "moonshotai/Kimi-K3";
const MAX_JOBS: u8 = 64;

#[derive(Debug, Args)]
pub struct Download {
    /// A name from `waste models`, or a Hugging Face id or address
    id: Option<PathBuf>,
    /// The folder to fill; running again resumes
    #[arg(value_name = "DEST")]
    target: Option<PathBuf>,
    /// Files in flight [default: 3]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_JOBS.into()))]
    jobs: Option<u8>,
    /// Start no file unless this much of the disk would stay free
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    min_free: Option<u64>,
    /// Also fetch the shards that a conversion never reads
    #[arg(long)]
    all_shards: bool,
    /// Only show the sizes and the free space
    #[arg(long)]
    pub dry_run: bool,
    /// Only compare the sizes of the files in DEST with the hub's
    #[arg(long, conflicts_with = "dry_run")]
    pub check: bool,
    /// Download more than 20 GiB without asking
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub report: super::Report,

    #[arg(long, hide = true)]
    repo: Option<PathBuf>,
    #[arg(long, hide = true)]
    dest: Option<PathBuf>,
}

impl Download {
    /// Returns the model to download and the folder to put it in.
    pub fn places(&self) -> Result<(HubId, PathBuf)> {
        let mut positionals = self.id.iter().chain(&self.target);
        let variable = |name| environment::value(name).map(PathBuf::from);
        let id = self.repo.as_ref().or_else(|| positionals.next()).cloned();
        let id = id.or_else(|| variable("REPO")).unwrap_or(DEFAULT_MODEL.into());
        let dir = self.dest.as_ref().or_else(|| positionals.next()).cloned();
        match (dir.or_else(|| variable("DEST")), positionals.next()) {
            (Some(dir), None) => Ok((models::resolve(&id.to_string_lossy())?, dir)),
            _ => Err(usage("give one hub id and one folder: waste download ID DEST")),
        }
    }

    pub fn options(&self) -> Result<DownloadOptions> {
        let mut options = DownloadOptions::default();
        let jobs = || environment::number("JOBS", MAX_JOBS.into());
        let jobs = self.jobs.map_or_else(jobs, |jobs| Ok(Some(jobs.into())))?;
        options.jobs = jobs.filter(|&jobs| jobs > 0).unwrap_or(options.jobs);
        let gigabytes =
            |text| parse_size(&format!("{text}G")).map_err(usage).context("MIN_FREE_GB");
        let variable = || environment::text("MIN_FREE_GB").map_or(Ok(0), gigabytes);
        options.min_free = self.min_free.map_or_else(variable, Ok)?;
        options.recheck = self.check;
        options.all_shards = self.all_shards;
        options.hub = environment::hub()?;
        if let Some(attempts) = environment::number("MAX_RETRY", 1 << 20)? {
            options.hub.retries = attempts.saturating_sub(1) as u32;
        }
        Ok(options)
    }
}
