//! Resolves a `MODEL` argument to a container, and converts a hub model first if need be.

mod converting;
mod names;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use waste_convert::{CatalogueEntry, Error, HubId, Pull};
use waste_model::format::{self, MANIFEST_FILE, Manifest};
use waste_model::{Options, Plan};

use self::converting::taken_for_id;
pub use self::converting::{announce, convert, default_conversion, progress_callback, pull};
use self::names::{Location, locate};
pub use self::names::{hub_id, not_found, resolve, served_name, source, suggestion, to_type};
use crate::args::{Formats, Shared};
use crate::environment;
use crate::failure::usage;
use crate::output::notice;

const CONFIG_FILE: &str = "config.json";

fn is_checkpoint(dir: &Path) -> bool {
    !dir.join(MANIFEST_FILE).exists() && dir.join(CONFIG_FILE).exists()
}

/// Replaces the `error` of a `command` that has found no text, if its only argument is no model. That
/// argument is then the text, and the model is what is missing.
pub fn blame_missing(
    error: anyhow::Error,
    command: &str,
    flags: &Shared,
    text: Option<&str>,
) -> anyhow::Error {
    let name = &flags.model;
    let is_model = name.symlink_metadata().is_ok() || hub_id(name).is_some();
    if is_model || text.is_some() || flags.file.is_some() {
        return error;
    }
    usage(format_args!(
        "no model: name one first, as in `waste {command} granite:1b TEXT` ({})",
        not_found(name)
    ))
}

/// Returns a model's folder, converting a hub model first. The folder need not hold weights.
pub fn folder(name: &Path, flags: &Shared) -> Result<PathBuf> {
    let id = match locate(name)? {
        Location::Local(dir) => return Ok(dir),
        Location::Hub(id) => id,
    };
    let mut options = default_conversion()?;
    options.threads = environment::threads(flags.engine.threads)?;
    Ok(pull(&id, &options, flags.yes, flags.quiet)?.0.dir().to_owned())
}

/// Returns the folder of a model that is already on this machine.
pub fn existing(name: &Path) -> Result<PathBuf> {
    match locate(name)? {
        Location::Local(dir) => Ok(dir),
        Location::Hub(id) => bail!(
            "{id} is neither a folder nor a model in the store; `waste pull {}` puts it there",
            to_type(&id)
        ),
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
        Location::Hub(id) => match planned_pull(name, &id)? {
            manifest if formats.is_any_given() => manifest.model().clone(),
            manifest => return Ok(Description::Predicted(manifest.into())),
        },
        Location::Local(path) if path.is_file() => read(&path)?,
        Location::Local(dir) if is_checkpoint(&dir) => read(&dir.join(CONFIG_FILE))?,
        Location::Local(dir) if formats.is_any_given() => Manifest::load(dir)?.model().clone(),
        Location::Local(dir) => return Ok(Description::Container(dir)),
    };
    Ok(Description::Predicted(predict(&options, &model, name)?.into()))
}

/// Like [`describe`], for a caller that needs only sizes. A short name then needs no network.
pub fn sizes(name: &Path) -> Result<Manifest> {
    match name.to_str().and_then(CatalogueEntry::named).filter(|_| !name.exists()) {
        Some(entry) => predict(&waste_convert::Options::default(), &entry.model(), name),
        None => describe(name, &Formats::default())?.manifest(),
    }
}

fn predict(
    options: &waste_convert::Options,
    model: &format::Model,
    name: &Path,
) -> Result<Manifest> {
    Ok(options.predict(model, &options.settings(model.released_experts()), name)?)
}

/// What a pull would write: the default widths, or those that it was begun with. For a short name, the
/// catalogue stands in if the hub fails.
fn planned_pull(name: &Path, id: &HubId) -> Result<Manifest> {
    let options = default_conversion()?;
    let pull = Pull::plan(&environment::store()?, id, &options);
    match (pull, name.to_str().and_then(CatalogueEntry::named)) {
        (Ok(pull), _) => match pull.estimate() {
            Some(estimate) => Ok(estimate.manifest.clone()),
            None => Ok(Manifest::load(pull.dir())?),
        },
        (Err(error @ Error::Hub { .. }), Some(entry)) => {
            notice(format_args!("warning: this uses the catalogue, which has only sizes: {error}"));
            predict(&options, &entry.model(), name)
        }
        (Err(error), _) => Err(taken_for_id(id, error)),
    }
}
