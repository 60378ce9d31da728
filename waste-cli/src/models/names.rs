//! Tells paths from hub ids, short names and addresses.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use waste_convert::{CatalogueEntry, HubId, Source, resolve_name};
use waste_model::format::MANIFEST_FILE;

use crate::environment;

pub(super) enum Location {
    Local(PathBuf),
    /// A model that is not in the store yet.
    Hub(HubId),
}

/// Returns the hub id that `text` stands for, in a command that takes no path.
pub fn resolve(text: &str) -> Result<HubId> {
    Ok(resolve_name(text, environment::text("HF_ENDPOINT").as_deref())?)
}

/// Returns the hub id that `name` stands for, unless it is or looks like a path.
///
/// A missing name in a folder that exists is a mistyped path, unless it has a revision or is in the
/// store already.
pub fn hub_id(name: &Path) -> Option<HubId> {
    let text = name.to_str().filter(|_| !name.exists())?;
    let Ok(id) = text.parse() else {
        // A link to a drive that is not mounted must not start a download.
        return resolve(text).ok().filter(|_| !name.is_symlink());
    };
    let is_stored = || environment::store().is_ok_and(|store| store.find(&id).is_some());
    let is_mistyped =
        name.parent().is_some_and(Path::is_dir) && !text.contains('@') && !is_stored();
    (!is_file_name(name) && !is_mistyped).then_some(id)
}

fn is_file_name(name: &Path) -> bool {
    name.extension().is_some_and(|end| end == "waste" || end == "json")
}

/// Whether `name` could be a short name, since it has no folder and is not named like a file.
fn is_bare(name: &Path) -> bool {
    name.file_name() == Some(name.as_os_str()) && !is_file_name(name)
}

fn from_url(name: &Path) -> Option<Result<HubId, waste_convert::Error>> {
    HubId::from_url(name.to_str()?, environment::text("HF_ENDPOINT").as_deref())
}

/// Returns where a checkpoint or a container is, without regard to the store.
pub fn source(name: &Path) -> Result<Source> {
    if let Some(id) = hub_id(name) {
        return Ok(Source::Hub(id));
    }
    if name.exists() || name.is_symlink() {
        return Ok(Source::Folder(name.into()));
    }
    match from_url(name) {
        Some(Err(error)) => Err(error.into()),
        _ if is_bare(name) => bail!(not_found(name)),
        // Whatever opens the path says what is wrong with it.
        _ => Ok(Source::Folder(name.into())),
    }
}

pub(super) fn locate(name: &Path) -> Result<Location> {
    Ok(match source(name)? {
        Source::Hub(id) => {
            environment::store()?.find(&id).map_or(Location::Hub(id), Location::Local)
        }
        _ if name.ends_with(MANIFEST_FILE) && name.is_file() => {
            Location::Local(Path::new(".").join(name).with_file_name(""))
        }
        _ => Location::Local(name.to_owned()),
    })
}

/// The message for a `name` that is neither a path that exists nor a model on the hub.
pub fn not_found(name: &Path) -> String {
    let text = name.to_string_lossy();
    match from_url(name) {
        Some(Err(error)) => error.to_string(),
        _ if is_bare(name) => {
            format!(
                "{text}: no such folder, and no such name in `waste models`{}",
                suggestion(&text)
            )
        }
        _ => format!("{text}: no such folder"),
    }
}

/// The end of a message about a model that was not found, if the catalogue has one of nearly that name.
pub fn suggestion(text: &str) -> String {
    let nearest = CatalogueEntry::nearest(text).map(|entry| match text.contains('/') {
        true => entry.id().to_string(),
        false => entry.name().to_owned(),
    });
    let other = nearest.filter(|name| !name.eq_ignore_ascii_case(text));
    other.map(|name| format!("; did you mean {name}?")).unwrap_or_default()
}

/// The shortest argument that means `id` in the working directory.
pub fn to_type(id: &HubId) -> String {
    let short = CatalogueEntry::of(id).map(|entry| entry.name().to_owned());
    let mut names = short.into_iter().chain([id.to_string()]);
    names.find(|name| hub_id(name.as_ref()).is_some()).unwrap_or_else(|| format!("{id}@main"))
}

/// What a server calls a hub model: the name as it was typed, or the id in place of an address.
pub fn served_name(name: &Path) -> Option<String> {
    let id = hub_id(name)?;
    Some(from_url(name).map_or_else(|| name.display().to_string(), |_| id.to_string()))
}
