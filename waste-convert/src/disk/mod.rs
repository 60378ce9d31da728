//! Helpers for local files and folders, whose errors name the path.

mod lock;

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

pub(crate) use self::lock::{LOCK_FILE, Lock, is_locked};
use crate::error::{CUT_SHORT, MISSING};
use crate::{Error, Result};

/// The largest file that is read whole. Kimi K3's index of tensors is about 60 MB.
pub(crate) const MAX_FILE_BYTES: u64 = 256 << 20;

/// Reads a whole file, or returns `None` if it does not exist.
pub(crate) fn read_file(path: &Path) -> Result<Option<Vec<u8>>> {
    match file_size(path)? {
        None => Ok(None),
        Some(0..=MAX_FILE_BYTES) => fs::read(path).map(Some).map_err(Error::io(path)),
        Some(_) => Err(Error::checkpoint(path.display(), "larger than the 256 MiB allowed")),
    }
}

/// Reads exactly `range` of a file, and returns it with the file's size.
pub(crate) fn read_file_range(path: &Path, range: Range<u64>) -> Result<(Vec<u8>, u64)> {
    let size = file_size(path)?.ok_or_else(|| Error::checkpoint(path.display(), MISSING))?;
    if range.end > size {
        return Err(Error::checkpoint(path.display(), format!("{CUT_SHORT} at {size} bytes")));
    }
    let mut bytes = vec![0; (range.end - range.start) as usize];
    let read = |mut file: File| {
        file.seek(SeekFrom::Start(range.start))?;
        file.read_exact(&mut bytes)
    };
    File::open(path).and_then(read).map_err(Error::io(path))?;
    Ok((bytes, size))
}

/// The sorted names in a folder, or an empty list if it does not exist.
pub(crate) fn entry_names(dir: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(dir) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(Error::io(dir))?,
    };
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>().map_err(Error::io(dir))?;
    names.sort();
    Ok(names)
}

/// Removes a file, if it exists.
pub(crate) fn remove_file(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::io(path)(cause)),
        _ => Ok(()),
    }
}

/// Whether `name` means a file directly inside a folder on every system, and fits on a line.
pub(crate) fn is_bare_name(name: &str) -> bool {
    !name.is_empty()
        && !name.ends_with(['.', ' '])
        && !name.contains(|c: char| c.is_control() || matches!(c, '/' | '\\' | ':'))
}

/// The size of a file, if it exists.
pub(crate) fn file_size(path: &Path) -> Result<Option<u64>> {
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_file() => Ok(Some(metadata.len())),
        Ok(_) => Err(Error::checkpoint(path.display(), "not a file")),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::io(path)(cause)),
    }
}

/// Fails if fewer than `needed` bytes are free in `dir`. The check passes on a file system that
/// does not report its free space.
pub(crate) fn check_free_space(dir: &Path, needed: u64) -> Result<()> {
    match waste_io::free_bytes(dir) {
        Some(free) if free < needed => Err(Error::NoSpace { dir: dir.to_owned(), needed, free }),
        _ => Ok(()),
    }
}
