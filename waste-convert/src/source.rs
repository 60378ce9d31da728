//! The files of a release, in a folder or on a hub.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::Value;
use waste_format::parse_json;

use crate::error::{CUT_SHORT, MISSING};
use crate::hub::Repository;
use crate::ledger::Origin;
use crate::{Error, HubId, HubOptions, Result};

/// The largest file that is read whole. Kimi K3's index of tensors is about 60 MB.
pub(crate) const MAX_FILE_BYTES: u64 = 256 << 20;

/// Where a checkpoint is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// A folder with `config.json` and safetensors files.
    Folder(PathBuf),
    /// A model on the hub.
    Hub(HubId),
}

impl Source {
    /// A path that exists is a folder; anything else must be a hub id.
    pub fn resolve(name: impl AsRef<Path>) -> Result<Self> {
        let path = name.as_ref();
        if path.exists() {
            return Ok(Self::Folder(path.to_owned()));
        }
        path.to_str().and_then(|name| name.parse().ok()).map(Self::Hub).ok_or_else(|| {
            Error::Usage(format!(
                "{}: no such folder, and not a hub id (owner/name)",
                path.display()
            ))
        })
    }
}

/// An open source.
pub(crate) enum Files {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

impl Files {
    /// `commit` is the one that an interrupted conversion of the same hub id was reading.
    pub fn open(source: &Source, hub: &HubOptions, commit: Option<&str>) -> Result<Self> {
        match source {
            Source::Hub(id) => Ok(Self::Hub(Repository::new(id, hub, commit)?.into())),
            Source::Folder(dir) if dir.metadata().map_err(Error::io(dir))?.is_dir() => {
                Ok(Self::Folder(dir.clone()))
            }
            Source::Folder(dir) => Err(Error::checkpoint(dir.display(), "not a checkpoint folder")),
        }
    }

    /// The path or address of a file, for messages.
    pub fn locate(&self, name: &str) -> String {
        match self {
            Self::Folder(dir) => dir.join(name).display().to_string(),
            Self::Hub(repository) => repository.url(name),
        }
    }

    /// How many reads are worth having in flight.
    pub fn readers(&self) -> usize {
        match self {
            Self::Folder(_) => 1,
            Self::Hub(repository) => repository.connections(),
        }
    }

    pub fn folder(&self) -> Option<&Path> {
        match self {
            Self::Folder(dir) => Some(dir),
            Self::Hub(_) => None,
        }
    }

    /// The hub id and the commit that the files are from, as far as they are known.
    pub fn origin(&self) -> Result<Origin> {
        match self {
            Self::Folder(dir) => Origin::of(dir),
            Self::Hub(repository) => Ok(repository.origin()),
        }
    }

    /// The size of a hub model's shards that need no download.
    pub fn cached_bytes(&self) -> u64 {
        match self {
            Self::Folder(_) => 0,
            Self::Hub(repository) => repository.cached_bytes(),
        }
    }

    /// Makes reads in flight on other threads give up.
    pub fn abandon(&self) {
        if let Self::Hub(repository) = self {
            repository.abandon();
        }
    }

    /// A whole file, if it exists.
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Folder(dir) => read_file(&dir.join(name)),
            Self::Hub(repository) => repository.read(name),
        }
    }

    /// A JSON file, if it exists.
    pub fn read_json(&self, name: &str) -> Result<Option<Value>> {
        let parse = |bytes: Vec<u8>| Ok(parse_json(&bytes, Path::new(&self.locate(name)))?);
        self.read(name)?.map(parse).transpose()
    }

    /// Exactly `range` of a file, and the file's size.
    pub fn read_range(&self, name: &str, range: Range<u64>) -> Result<(Vec<u8>, u64)> {
        match self {
            Self::Folder(dir) => read_file_range(&dir.join(name), range),
            Self::Hub(repository) => repository.read_range(name, range),
        }
    }
}

/// A whole file, if it exists.
pub(crate) fn read_file(path: &Path) -> Result<Option<Vec<u8>>> {
    match file_size(path)? {
        None => Ok(None),
        Some(0..=MAX_FILE_BYTES) => fs::read(path).map(Some).map_err(Error::io(path)),
        Some(_) => Err(Error::checkpoint(path.display(), "larger than the 256 MiB allowed")),
    }
}

/// Exactly `range` of a file, and the file's size.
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

/// The sorted names in a folder; none if it does not exist.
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
