//! Resolves a `MODEL` argument to a container, and converts a hub model first if need be.

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use waste_convert::{HubId, Progress, Reclaim, Source, Stage};
use waste_model::format::{self, Container, MANIFEST_FILE, Manifest};
use waste_model::io::format_size;
use waste_model::{Options, Plan};

use crate::args::{Formats, Shared};
use crate::failure::usage;
use crate::output::notice;
use crate::progress::{self, Unit};
use crate::{environment, interrupt};

const CONFIG_FILE: &str = "config.json";
/// The user is asked before a download that is larger than this.
const LARGE_DOWNLOAD: u64 = 20 << 30;

enum Location {
    Local(PathBuf),
    /// A model that is not in the store yet.
    Hub(HubId),
}

/// Returns the hub id that `name` stands for, unless it is or looks like a path.
///
/// A missing name in a folder that exists is a mistyped path, unless it has a revision or is in the
/// store already.
pub fn hub_id(name: &Path) -> Option<HubId> {
    let is_file_name = name.extension().is_some_and(|end| end == "waste" || end == "json");
    let text = name.to_str().filter(|_| !is_file_name && !name.exists())?;
    let id = text.parse().ok()?;
    let is_stored = || environment::store().is_ok_and(|store| store.find(&id).is_some());
    let is_mistyped =
        name.parent().is_some_and(Path::is_dir) && !text.contains('@') && !is_stored();
    (!is_mistyped).then_some(id)
}

fn locate(name: &Path) -> Result<Location> {
    match hub_id(name) {
        Some(id) => Ok(environment::store()?.find(&id).map_or(Location::Hub(id), Location::Local)),
        None if name.ends_with(MANIFEST_FILE) && name.is_file() => {
            Ok(Location::Local(Path::new(".").join(name).with_file_name("")))
        }
        None => Ok(Location::Local(name.to_owned())),
    }
}

fn is_checkpoint(dir: &Path) -> bool {
    !dir.join(MANIFEST_FILE).exists() && dir.join(CONFIG_FILE).exists()
}

fn default_conversion() -> Result<waste_convert::Options> {
    let mut options = waste_convert::Options::default();
    options.hub = environment::hub()?;
    Ok(options)
}

fn taken_for_id(id: &HubId) -> String {
    format!("{id} is not a folder, so it is taken for a hub id")
}

/// Returns a model's folder, converting a hub model first. The folder need not hold weights.
pub fn folder(name: &Path, flags: &Shared) -> Result<PathBuf> {
    let id = match locate(name)? {
        Location::Local(dir) => return Ok(dir),
        Location::Hub(id) => id,
    };
    let (dir, mut options) = (environment::store()?.path(&id), default_conversion()?);
    options.threads = environment::threads(flags.engine.threads)?;
    convert(&Source::Hub(id), &dir, &options, flags.yes, flags.quiet)?;
    Ok(dir)
}

/// Returns the folder of a model that is already on this machine.
pub fn existing(name: &Path) -> Result<PathBuf> {
    match locate(name)? {
        Location::Local(dir) => Ok(dir),
        Location::Hub(id) => bail!("{id} is neither a folder nor a model in the store"),
    }
}

/// Like [`folder`], but refuses a checkpoint that has not been converted.
pub fn container(name: &Path, flags: &Shared) -> Result<PathBuf> {
    let dir = folder(name, flags)?;
    if is_checkpoint(&dir) {
        let dir = dir.display();
        bail!("{dir}: a checkpoint with no {MANIFEST_FILE}; `waste convert {dir} OUT` converts it");
    }
    Ok(dir)
}

/// What `plan` and `info` report on: a container, or the manifest that a conversion would write.
pub enum Description {
    Container(PathBuf),
    Predicted(Box<Manifest>),
}

impl Description {
    pub fn manifest(&self) -> Result<Manifest> {
        Ok(match self {
            Self::Container(dir) => Manifest::load(dir)?,
            Self::Predicted(manifest) => Manifest::clone(manifest),
        })
    }

    pub fn plan(&self, options: &Options) -> Result<Plan> {
        Ok(match self {
            Self::Container(dir) => Plan::for_container(dir, options)?,
            Self::Predicted(manifest) => Plan::for_manifest(manifest, options)?,
        })
    }
}

/// Describes a model without converting it. At most its config is downloaded. If any of `formats` is
/// given, a container is described as it would be in those.
pub fn describe(name: &Path, formats: &Formats) -> Result<Description> {
    let options = formats.apply(waste_convert::Options::default());
    let read = |config: &Path| {
        let model = format::Model::from_config(&format::read_json(config)?);
        model.map_err(|fault| fault.in_file(config))
    };
    let model = match locate(name)? {
        Location::Hub(id) => {
            let estimate =
                waste_convert::estimate(&Source::Hub(id.clone()), &default_conversion()?);
            estimate.with_context(|| taken_for_id(&id))?.manifest.model().clone()
        }
        Location::Local(path) if path.is_file() => read(&path)?,
        Location::Local(dir) if is_checkpoint(&dir) => read(&dir.join(CONFIG_FILE))?,
        Location::Local(dir) if formats.is_any_given() => Manifest::load(dir)?.model().clone(),
        Location::Local(dir) => return Ok(Description::Container(dir)),
    };
    let manifest = options.predict(&model, &options.settings(model.released_experts()), name)?;
    Ok(Description::Predicted(manifest.into()))
}

/// Converts with progress, after asking about a large download.
pub fn convert(
    source: &Source,
    out: &Path,
    options: &waste_convert::Options,
    yes: bool,
    quiet: bool,
) -> Result<Container> {
    // `--reclaim` with a hub id is going to be refused, so there is no point in asking first.
    if let (Source::Hub(id), Reclaim::Off) = (source, options.reclaim) {
        let estimate = match waste_convert::estimate(source, options) {
            Err(error @ waste_convert::Error::DoesNotFit { .. }) => return Err(error.into()),
            other => other.with_context(|| taken_for_id(id))?,
        };
        let is_share = options.layers.is_some() || options.skip_trunk;
        let sizes = format!(
            "converting {}{id}: {} to download, {} on disk in {}",
            if is_share { "part of " } else { "" },
            format_size(estimate.download_bytes),
            format_size(estimate.manifest.disk_bytes()),
            out.display(),
        );
        announce(&sizes, estimate.download_bytes, yes, quiet)?;
    }
    Ok(interrupt::allow(|| waste_convert::convert(source, out, options, progress_callback(quiet)))?)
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
    let mut shown = None;
    move |now| {
        let is_new = shown.replace(now.stage) != Some(now.stage);
        match now.stage {
            Stage::Done => progress::clear(),
            _ if quiet => {}
            stage if *progress::VISIBLE && now.total > 0 => {
                progress::show(&stage.to_string(), Unit::Bytes, now.done, now.total);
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
