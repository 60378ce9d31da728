//! The lock that makes a save one step among processes, and keeps it apart from any load.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

/// A lock on `FILE.waste-lock`, which exists only while a process holds or awaits it.
///
/// The session file cannot carry the lock itself: it may not exist yet, and a rename replaces it.
pub(super) struct SaveLock {
    file: Option<File>,
    path: PathBuf,
    /// It is false on a file system without locks.
    pub is_held: bool,
}

impl SaveLock {
    /// Waits for the right to save or load `session`. A file system without locks is used without one.
    pub fn take(session: &Path) -> io::Result<Self> {
        let path = session.with_added_extension("waste-lock");
        let name_it =
            |cause: io::Error| io::Error::new(cause.kind(), format!("{}: {cause}", path.display()));
        loop {
            let file = open(&path).map_err(name_it)?;
            match file.lock() {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                // The last holder has deleted this file, so a newcomer would lock another.
                Ok(()) if !is_at(&file, &path).map_err(name_it)? => {}
                locked => return Ok(Self { file: Some(file), path, is_held: locked.is_ok() }),
            }
        }
    }

    /// The user who owns a file that this process makes in the folder.
    #[cfg(unix)]
    pub fn owner(&self) -> Option<u32> {
        Some(std::os::unix::fs::MetadataExt::uid(&self.file.as_ref()?.metadata().ok()?))
    }
}

impl Drop for SaveLock {
    fn drop(&mut self) {
        // On Unix the file must go while it is locked. Windows deletes it only if nobody has it open.
        if cfg!(windows) {
            self.file = None;
        }
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(unix)]
fn open(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).open(path)
}

#[cfg(unix)]
fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    use std::os::unix::fs::MetadataExt;

    let held = file.metadata()?;
    match fs::metadata(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
        named => named.map(|named| (named.dev(), named.ino()) == (held.dev(), held.ino())),
    }
}

/// Opens the file so that nobody can delete it. While it is being deleted, opening fails briefly.
#[cfg(windows)]
fn open(path: &Path) -> io::Result<File> {
    use std::os::windows::fs::OpenOptionsExt;

    const FILE_SHARE_READ: u32 = 1;
    const FILE_SHARE_WRITE: u32 = 2;
    const RETRIES: usize = 50;

    let mut options = File::options();
    options.write(true).create(true).truncate(false).share_mode(FILE_SHARE_READ | FILE_SHARE_WRITE);
    for _ in 0..RETRIES {
        match options.open(path) {
            Ok(file) => return Ok(file),
            Err(_) => std::thread::sleep(std::time::Duration::from_millis(10)),
        }
    }
    options.open(path)
}

#[cfg(windows)]
fn is_at(_file: &File, _path: &Path) -> io::Result<bool> {
    Ok(true)
}
