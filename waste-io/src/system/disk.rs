//! The free space on a disk, and what kind of disk it is.

use std::path::{Path, PathBuf};

use super::sys;

/// The bytes that this user may still write under `path`, if its file system says. A path that
/// does not exist yet counts as its nearest folder that does.
pub fn free_bytes(path: impl AsRef<Path>) -> Option<u64> {
    sys::free_bytes(&existing(path.as_ref())?)
}

/// Whether both paths are known to be on one volume, so that deleting a file at one frees space at
/// the other.
pub fn same_volume(a: impl AsRef<Path>, b: impl AsRef<Path>) -> bool {
    let [a, b] = [a.as_ref(), b.as_ref()].map(|path| sys::volume(&existing(path)?));
    a.is_some() && a == b
}

/// Whether `path` is known to be on a removable drive, behind USB or on a network. Windows reports
/// most USB drives as fixed.
pub fn is_external(path: impl AsRef<Path>) -> bool {
    existing(path.as_ref()).is_some_and(|path| sys::is_external(&path))
}

fn existing(path: &Path) -> Option<PathBuf> {
    std::path::absolute(path).ok()?.ancestors().find_map(|path| path.canonicalize().ok())
}
