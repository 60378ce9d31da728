//! The file of `--session`, which another process may write too.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;

use crate::output::notice;

pub struct Keeper {
    path: PathBuf,
    /// The file's length and time when this process last read or wrote it.
    known: Option<(u64, SystemTime)>,
    /// Whether the last save failed.
    pub is_behind: bool,
}

fn stamp(path: &Path) -> Option<(u64, SystemTime)> {
    let found = path.metadata().ok()?;
    Some((found.len(), found.modified().ok()?))
}

impl Keeper {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), known: stamp(path), is_behind: false }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Saves with `write`. If another has written the file meanwhile, both are kept.
    pub fn save(&mut self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if stamp(&self.path).is_some_and(|now| Some(now) != self.known) {
            let mut name = OsString::from(&self.path);
            name.push(format!(".{}", std::process::id()));
            let taken = std::mem::replace(&mut self.path, name.into());
            let (taken, ours) = (taken.display(), self.path.display());
            notice(format_args!("warning: {taken} has been written by another; saving to {ours}"));
        }
        let result = write(&self.path);
        (self.known, self.is_behind) = (stamp(&self.path), result.is_err());
        result
    }

    /// Notes that this process has written `path`, which may be the kept file.
    pub fn wrote(&mut self, path: &Path) {
        if path.canonicalize().ok() == self.path.canonicalize().ok() {
            (self.known, self.is_behind) = (stamp(path), false);
        }
    }
}
