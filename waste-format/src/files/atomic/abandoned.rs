//! Telling the temporary files of killed writers from those of live ones.
//!
//! A writer keeps its temporary file open until the rename. On Unix it holds a lock on the file,
//! and on Windows it lets nobody else open it for writing. The system ends both with the process.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;
use std::time::Duration;

use super::folder_of;

/// A unique temporary name ends in this mark, the random characters and the suffix.
pub(super) const MARK: &str = ".waste-";
pub(super) const RANDOM_CHARS: usize = 12;
pub(super) const SUFFIX: &str = ".tmp";

/// Where no lock can tell, a writer counts as dead once its file has not changed for this long.
const IDLE_LIMIT: Duration = Duration::from_secs(600);

/// Keeps [`remove_abandoned`] away from `file`, which has just been opened at `path`. If another
/// process was quicker, the error is [`io::ErrorKind::AlreadyExists`], on which `tempfile` tries
/// another name.
pub(super) fn mark_as_live(file: &File, path: &Path) -> io::Result<()> {
    // A lock on Windows would also keep out the readers of the renamed file.
    let is_taken = cfg!(unix) && matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    if is_taken || !path.try_exists()? {
        return Err(io::Error::new(io::ErrorKind::AlreadyExists, "another process is writing it"));
    }
    Ok(())
}

/// Deletes the temporary files that killed writers have left in the folder of `path`.
///
/// The unique names that [`AtomicFile`](super::AtomicFile) gives are recognised, whichever file they
/// were meant for. `is_leftover` is asked about every other name that ends in `.tmp`, and gets it
/// without that ending. Such a file may be from an earlier release, whose writers took no lock,
/// so it must also have been left alone for ten minutes.
///
/// A file that cannot be examined or deleted stays, and so does anything but a regular file.
pub fn remove_abandoned(path: &Path, is_leftover: impl Fn(&str) -> bool) {
    for entry in fs::read_dir(folder_of(path)).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let Some(stem) = name.to_str().and_then(|name| name.strip_suffix(SUFFIX)) else { continue };
        if !entry.file_type().is_ok_and(|kind| kind.is_file()) {
            continue;
        }
        let path = entry.path();
        if is_unique_name(stem) || is_leftover(stem) && is_idle(&path) {
            remove_unless_live(&path);
        }
    }
}

fn is_unique_name(stem: &str) -> bool {
    stem.rsplit_once(MARK).is_some_and(|(_, random)| {
        random.len() == RANDOM_CHARS && random.bytes().all(|byte| byte.is_ascii_alphanumeric())
    })
}

fn is_idle(path: &Path) -> bool {
    let modified = fs::metadata(path).and_then(|metadata| metadata.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > IDLE_LIMIT))
}

pub(super) fn remove_unless_live(path: &Path) {
    let Ok(file) = File::options().write(true).open(path) else { return };
    let is_abandoned = match file.try_lock() {
        Ok(()) => true,
        Err(TryLockError::WouldBlock) => false,
        Err(TryLockError::Error(_)) => is_idle(path),
    };
    // The lock is held until the file is gone, so a writer that has only just created it notices.
    if is_abandoned {
        let _ = fs::remove_file(path);
    }
}
