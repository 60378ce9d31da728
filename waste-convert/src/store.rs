//! The folder that keeps converted hub models.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use waste_format::{MANIFEST_FILE, TRUNK_FILE};

use crate::disk::{self, LOCK_FILE, Lock, entry_names, remove_file};
use crate::job::JOURNAL_FILE;
use crate::{Error, HubId, Result};

/// A model in a [`Store`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stored {
    /// Its id.
    pub id: HubId,
    /// Its folder.
    pub dir: PathBuf,
    /// The size of its files.
    pub bytes: u64,
    /// How far its conversion is.
    pub state: State,
}

/// How far the conversion of a stored model is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It is finished.
    Ready,
    /// It is running.
    Converting,
    /// It was interrupted, and can resume.
    Unfinished,
}

impl State {
    /// Its name in a listing.
    pub fn name(self) -> &'static str {
        ["ready", "converting", "unfinished"][self as usize]
    }
}

/// A folder with one container per hub id, at `owner/name` or `owner/name@revision`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    /// The store at `root`, which need not exist yet.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// The `waste` folder in the platform's cache folder, or `None` if the variables name no such
    /// folder.
    ///
    /// `os` is a value of [`std::env::consts::OS`]. `variable` is asked for `LOCALAPPDATA` on
    /// Windows, `HOME` on macOS, and `XDG_CACHE_HOME` then `HOME` elsewhere.
    pub fn default_root(os: &str, variable: impl Fn(&str) -> Option<OsString>) -> Option<PathBuf> {
        let folder = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let cache = match os {
            "windows" => folder("LOCALAPPDATA")?,
            "macos" => folder("HOME")?.join("Library").join("Caches"),
            _ => match folder("XDG_CACHE_HOME").filter(|path| path.has_root()) {
                Some(cache) => cache,
                None => folder("HOME")?.join(".cache"),
            },
        };
        Some(cache.join("waste"))
    }

    /// The store's folder.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The folder that `id` is converted into. Like the hub, it ignores the letter case of the
    /// owner and the name.
    pub fn path(&self, id: &HubId) -> PathBuf {
        let mut name = id.name().to_ascii_lowercase();
        if let Some(revision) = id.revision() {
            name = format!("{name}@{}", revision.replace('/', "%2F"));
        }
        self.root.join(id.owner().to_ascii_lowercase()).join(name)
    }

    /// The folder of `id`, if its conversion is finished.
    pub fn find(&self, id: &HubId) -> Option<PathBuf> {
        Some(self.path(id)).filter(|dir| dir.join(MANIFEST_FILE).is_file())
    }

    /// Every model, finished or not, in the order of their ids. Other folders are passed over.
    pub fn list(&self) -> Result<Vec<Stored>> {
        let mut models = Vec::new();
        // The root of a disk has folders such as `lost+found`, which cannot be read.
        let is_owner = |name: &&String| {
            format!("{name}/model").parse::<HubId>().is_ok() && self.root.join(name).is_dir()
        };
        for owner in entry_names(&self.root)?.iter().filter(is_owner) {
            for name in entry_names(&self.root.join(owner))? {
                let id = format!("{owner}/{}", name.replace("%2F", "/")).parse().ok();
                let id = id.filter(|id| self.path(id) == self.root.join(owner).join(&name));
                models.extend(id.map(|id| self.inspect(&id)).transpose()?.flatten());
            }
        }
        Ok(models)
    }

    /// Deletes a model, finished or not, and returns what it was; `None` if there is none. Where
    /// its folder is a link, only the link goes.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] if it is being converted.
    pub fn remove(&self, id: &HubId) -> Result<Option<Stored>> {
        let Some(model) = self.inspect(id)? else { return Ok(None) };
        let dir = &model.dir;
        let lock = Lock::take(dir)?;
        if !dir.is_symlink() {
            // The manifest goes first, so that an interrupted removal leaves nothing that looks
            // like a container.
            remove_file(&dir.join(MANIFEST_FILE))?;
            for name in entry_names(dir)?.iter().filter(|name| *name != LOCK_FILE) {
                let path = dir.join(name);
                let removed =
                    if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
                removed.map_err(Error::io(&path))?;
            }
            remove_file(&dir.join(LOCK_FILE))?;
            drop(lock);
            // The model's folder and its owner's stay unless they are empty. A new conversion may
            // just have begun in them.
            let _ = dir.ancestors().take(2).try_for_each(fs::remove_dir);
        } else {
            // This does not follow a link, and knows how each system removes one.
            fs::remove_dir_all(dir).map_err(Error::io(dir))?;
        }
        Ok(Some(model))
    }

    pub(crate) fn inspect(&self, id: &HubId) -> Result<Option<Stored>> {
        let dir = self.path(id);
        if ![LOCK_FILE, JOURNAL_FILE, TRUNK_FILE].iter().any(|name| dir.join(name).is_file()) {
            return Ok(None);
        }
        let files =
            entry_names(&dir)?.into_iter().filter_map(|name| dir.join(name).metadata().ok());
        let bytes = files.filter(|file| file.is_file()).map(|file| file.len()).sum();
        let state = match self.find(id) {
            _ if disk::is_locked(&dir) => State::Converting,
            Some(_) => State::Ready,
            None => State::Unfinished,
        };
        Ok(Some(Stored { id: id.clone(), dir, bytes, state }))
    }
}
