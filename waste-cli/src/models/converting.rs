//! Runs a conversion or a download, with its sizes, the user's consent and its progress.

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use waste_convert::{
    CatalogueEntry, Error, Estimate, HubId, Options, Progress, Pull, Reclaim, Source, Stage,
};
use waste_model::Plan;
use waste_model::format::{Container, Manifest};
use waste_model::io::{format_size, format_size_down, format_size_up, free_bytes};

use super::names::{suggestion, to_type};
use crate::failure::usage;
use crate::output::notice;
use crate::progress::{self, Unit};
use crate::units::{disk_size, disk_size_rounded};
use crate::{environment, interrupt};

/// The user is asked before a download that is larger than this.
const LARGE_DOWNLOAD: u64 = 20 << 30;
/// Without a terminal, a long stage gets another line of progress this often.
const LINE_INTERVAL: Duration = Duration::from_secs(30);

pub fn default_conversion() -> Result<Options> {
    let mut options = Options::default();
    options.hub = environment::hub()?;
    Ok(options)
}

/// Says why the hub was asked for `id`, if the fault may come from that.
pub(super) fn taken_for_id(id: &HubId, error: Error) -> anyhow::Error {
    if matches!(error, Error::DoesNotFit { .. } | Error::Occupied { .. } | Error::Usage(_)) {
        return error.into();
    }
    let context = match suggestion(&id.to_string()).strip_prefix("; ") {
        Some(hint) => format!("{id} is not a folder, so it is taken for a hub id ({hint})"),
        None if CatalogueEntry::of(id).is_some() => format!("cannot get {id}"),
        None => format!("{id} is not a folder, so it is taken for a hub id"),
    };
    anyhow::Error::from(error).context(context)
}

/// Converts with progress, after asking about a large download.
pub fn convert(
    source: &Source,
    out: &Path,
    options: &Options,
    yes: bool,
    quiet: bool,
) -> Result<Container> {
    // `--reclaim` with a hub id is going to be refused, so there is no point in asking first.
    if let (Source::Hub(id), Reclaim::Off) = (source, options.reclaim) {
        let estimate =
            waste_convert::estimate(source, options).map_err(|error| taken_for_id(id, error))?;
        let is_share = options.layers.is_some() || options.skip_trunk;
        let action = if is_share { "converting part of" } else { "converting" };
        announce(&sizes(action, id, &estimate, out), estimate.download_bytes, yes, quiet)?;
    }
    Ok(interrupt::allow(|| waste_convert::convert(source, out, options, progress_callback(quiet)))?)
}

/// Like [`convert`], into the store. It also returns whether the model was there already.
pub fn pull(id: &HubId, options: &Options, yes: bool, quiet: bool) -> Result<(Container, bool)> {
    let store = environment::store()?;
    let pull = Pull::plan(&store, id, options).map_err(|error| match store.find(id) {
        Some(_) => error.into(),
        None => taken_for_id(id, error),
    })?;
    let was_stored = pull.estimate().is_none();
    if let Some(estimate) = pull.estimate() {
        let (needed, free) = (estimate.manifest.disk_bytes(), free_bytes(pull.dir()));
        // The conversion checks this too, but only after the question and every shard's header.
        if let Some(free) = free.filter(|&free| free < needed && !pull.dir().exists()) {
            let (needed, free) =
                (disk_size_rounded(needed, f64::ceil), disk_size_rounded(free, f64::floor));
            let root = store.root().display();
            bail!("{id} needs {needed} of disk, and {root} has {free} free; {}", space_advice(id));
        }
        warn_of_ram(&estimate.manifest);
        let action = match pull.resumes() {
            true => "resuming",
            false if options.replace && pull.dir().exists() => "replacing",
            false => "converting",
        };
        announce(&sizes(action, id, estimate, pull.dir()), estimate.download_bytes, yes, quiet)?;
    }
    match interrupt::allow(|| pull.run(progress_callback(quiet))) {
        Err(error @ Error::NoSpace { .. }) => Err(anyhow!("{error}; {}", space_advice(id))),
        result => Ok((result?, was_stored)),
    }
}

fn space_advice(id: &HubId) -> String {
    format!(
        "`waste pull {} --fit SIZE` makes it smaller, and WASTE_HOME moves the store",
        to_type(id)
    )
}

/// Warns before a long download of a model that this machine cannot run.
fn warn_of_ram(manifest: &Manifest) {
    if let Ok(plan) = Plan::for_manifest(manifest, &waste_model::Options::default())
        && (1..plan.streaming_floor_bytes).contains(&plan.usable_ram_bytes)
    {
        let needed = format_size_up(plan.streaming_floor_bytes);
        let usable = format_size_down(plan.usable_ram_bytes);
        notice(format_args!("warning: it needs {needed} of RAM, and this machine has {usable}"));
    }
}

fn sizes(action: &str, id: &HubId, estimate: &Estimate, out: &Path) -> String {
    let [download, disk] = [estimate.download_bytes, estimate.manifest.disk_bytes()].map(disk_size);
    let extent = if action == "resuming" { " in all" } else { "" };
    format!("{action} {id}: {download} to download{extent}, {disk} on disk in {}", out.display())
}

/// Shows `sizes`, and asks for consent if the download is large.
pub fn announce(sizes: &str, download_bytes: u64, yes: bool, quiet: bool) -> Result<()> {
    let must_ask = download_bytes > LARGE_DOWNLOAD && !yes;
    if must_ask || !quiet {
        notice(sizes);
    }
    if must_ask { ask() } else { Ok(()) }
}

/// Returns the progress callback for a conversion or a download, which also passes Ctrl-C on. It
/// shows a bar on a terminal, and otherwise prints a line for each stage.
pub fn progress_callback(quiet: bool) -> impl FnMut(&Progress) -> ControlFlow<()> {
    let (mut shown, mut printed, mut start) = (None, Instant::now(), Instant::now());
    move |now| {
        let is_new = shown.replace(now.stage) != Some(now.stage);
        if is_new && now.done <= now.resumed {
            start = Instant::now();
        }
        match now.stage {
            Stage::Done => progress::clear(),
            _ if quiet => {}
            stage if *progress::VISIBLE && now.total > 0 => {
                progress::show(&stage.to_string(), Unit::DiskBytes, now.done, now.total);
            }
            stage if now.total > 0 && (is_new || printed.elapsed() >= LINE_INTERVAL) => {
                let percent = (100.0 * now.done as f64 / now.total as f64).floor();
                let left = now.time_left(start.elapsed());
                notice(format_args!("{stage}, {percent}%{}", progress::time_left(left)));
                printed = Instant::now();
            }
            stage if is_new => notice(stage),
            _ => {}
        }
        interrupt::check()
    }
}

fn ask() -> Result<()> {
    if !io::stdin().is_terminal() {
        return Err(usage(format_args!(
            "a download above {} needs --yes",
            format_size(LARGE_DOWNLOAD)
        )));
    }
    notice("Go on? [y/N]");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).context("standard input")?;
    if !matches!(answer.trim().to_ascii_lowercase().as_str(), "y" | "yes") {
        bail!("nothing was downloaded");
    }
    Ok(())
}
