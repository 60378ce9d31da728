//! The folder that keeps converted hub models.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use waste_format::MANIFEST_FILE;

use crate::HubId;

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

    /// The `waste` folder in the platform's cache folder, if `variable` reveals one.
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
}
