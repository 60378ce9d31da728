//! The lock that keeps two writers out of one folder.

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::Duration;

use crate::{Error, Result};

/// The lock file stays when the work is done. If it were removed, two new writers could each lock a
/// different file of this name.
pub(crate) const LOCK_FILE: &str = ".lock";
/// [`is_locked`] holds the lock for a moment, so a writer tries several times before it gives up.
const TRIES: usize = 10;
const PAUSE: Duration = Duration::from_millis(20);

/// The right to write in a folder, until it is dropped or the process ends.
#[derive(Debug)]
pub(crate) struct Lock {
    _file: File,
}

impl Lock {
    /// Locks `dir`, creating it if it does not exist.
    pub fn take(dir: &Path) -> Result<Self> {
        let path = dir.join(LOCK_FILE);
        for _ in 0..TRIES {
            fs::create_dir_all(dir).map_err(Error::io(dir))?;
            let file = File::options().create(true).append(true).read(true).open(&path);
            let file = file.map_err(Error::io(&path))?;
            match file.try_lock() {
                Ok(()) if path.exists() => return Ok(Self { _file: file }),
                // The previous holder has removed the folder, so it must be created again.
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => std::thread::sleep(PAUSE),
                Err(TryLockError::Error(cause)) => {
                    tracing::warn!("{}: cannot lock out other writers: {cause}", dir.display());
                    return Ok(Self { _file: file });
                }
            }
        }
        Err(Error::Busy(dir.to_owned()))
    }
}

/// Whether something is writing in `dir`.
pub(crate) fn is_locked(dir: &Path) -> bool {
    let file = File::open(dir.join(LOCK_FILE));
    file.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}
