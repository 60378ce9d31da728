//! The room on a disk.

use std::path::{Path, PathBuf};

use crate::sys;

/// The bytes that this user may still write under `path`, if its file system says. A path that
/// does not exist yet counts as its nearest folder that does.
pub fn free_bytes(path: impl AsRef<Path>) -> Option<u64> {
    sys::free_bytes(&existing(path.as_ref())?)
}

/// Whether deleting a file at one path is known to make room at the other.
pub fn same_volume(a: impl AsRef<Path>, b: impl AsRef<Path>) -> bool {
    let [a, b] = [a.as_ref(), b.as_ref()].map(|path| sys::volume(&existing(path)?));
    a.is_some() && a == b
}

fn existing(path: &Path) -> Option<PathBuf> {
    std::path::absolute(path).ok()?.ancestors().find_map(|path| path.canonicalize().ok())
}
