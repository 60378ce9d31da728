//! The lock that keeps two writers out of one folder.

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::Duration;

use crate::{Error, Result};

/// It stays when the work is done: removing it would let two newcomers lock two different files.
pub(crate) const LOCK_FILE: &str = ".lock";
/// [`is_locked`] takes the lock for a moment, which must not turn a writer away.
const TRIES: usize = 10;
const PAUSE: Duration = Duration::from_millis(20);

/// The right to write in a folder, until it is dropped or the process ends.
#[derive(Debug)]
pub(crate) struct Lock {
    _file: File,
}

impl Lock {
    /// Creates the folder if need be.
    pub fn take(dir: &Path) -> Result<Self> {
        let path = dir.join(LOCK_FILE);
        for _ in 0..TRIES {
            fs::create_dir_all(dir).map_err(Error::io(dir))?;
            let file = File::options().create(true).append(true).read(true).open(&path);
            let file = file.map_err(Error::io(&path))?;
            match file.try_lock() {
                Ok(()) if path.exists() => return Ok(Self { _file: file }),
                // Its last holder has removed the folder.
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
