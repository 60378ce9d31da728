//! The advisory lock behind [`Options::exclusive`](crate::Options::exclusive).

use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Error, Result};

/// A folder's device and inode.
type Identity = (u64, u64);

/// The folders that this process has locked. A second `flock` of its own would be refused too.
static LOCKED: Mutex<Vec<(Identity, Arc<File>)>> = Mutex::new(Vec::new());

/// A share in the lock on a folder.
pub(crate) struct ExclusiveLock(Option<Arc<File>>);

impl ExclusiveLock {
    /// Locks `dir`. It gives `None` where folders cannot be locked at all.
    pub fn take(dir: &Path) -> Result<Option<Self>> {
        let Some((identity, folder)) = open(dir) else { return Ok(None) };
        let mut locked = LOCKED.lock();
        if let Some((_, folder)) = locked.iter().find(|(other, _)| *other == identity) {
            return Ok(Some(Self(Some(folder.clone()))));
        }
        match folder.try_lock() {
            Ok(()) => {
                let folder = Arc::new(folder);
                locked.push((identity, folder.clone()));
                Ok(Some(Self(Some(folder))))
            }
            Err(TryLockError::WouldBlock) => Err(Error::Busy { path: dir.into() }),
            Err(TryLockError::Error(cause)) => {
                tracing::warn!("{}: opening without a lock: {cause}", dir.display());
                Ok(None)
            }
        }
    }
}

impl Drop for ExclusiveLock {
    fn drop(&mut self) {
        let mut locked = LOCKED.lock();
        self.0 = None;
        for (_, folder) in locked.extract_if(.., |(_, folder)| Arc::strong_count(folder) == 1) {
            // Closing is not enough while a forked child has the descriptor, but it is the fallback.
            let _ = folder.unlock();
        }
    }
}

#[cfg(unix)]
fn open(dir: &Path) -> Option<(Identity, File)> {
    use std::os::unix::fs::MetadataExt;

    let folder = File::open(dir).ok()?;
    let metadata = folder.metadata().ok()?;
    Some(((metadata.dev(), metadata.ino()), folder))
}

#[cfg(not(unix))]
fn open(_: &Path) -> Option<(Identity, File)> {
    None
}
