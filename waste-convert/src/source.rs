//! The files of a release, in a folder or on a hub.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::Value;
use waste_format::parse_json;

use crate::hub::Repository;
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

    /// The commit that every read refers to, once the hub has named one.
    pub fn commit(&self) -> Option<&str> {
        match self {
            Self::Folder(_) => None,
            Self::Hub(repository) => repository.commit(),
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
        let path = match self {
            Self::Hub(repository) => return repository.read(name),
            Self::Folder(dir) => dir.join(name),
        };
        match size(&path)? {
            None => Ok(None),
            Some(0..=MAX_FILE_BYTES) => fs::read(&path).map(Some).map_err(Error::io(&path)),
            Some(_) => Err(Error::checkpoint(path.display(), "larger than the 256 MiB allowed")),
        }
    }

    /// A JSON file, if it exists.
    pub fn read_json(&self, name: &str) -> Result<Option<Value>> {
        let parse = |bytes: Vec<u8>| Ok(parse_json(&bytes, Path::new(&self.locate(name)))?);
        self.read(name)?.map(parse).transpose()
    }

    /// Exactly `range` of a file, and the file's size.
    pub fn read_range(&self, name: &str, range: Range<u64>) -> Result<(Vec<u8>, u64)> {
        let path = match self {
            Self::Hub(repository) => return repository.read_range(name, range),
            Self::Folder(dir) => dir.join(name),
        };
        let size = size(&path)?.ok_or_else(|| Error::checkpoint(path.display(), "missing"))?;
        if range.end > size {
            return Err(Error::checkpoint(path.display(), format!("cut short at {size} bytes")));
        }
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let read = |mut file: File| {
            file.seek(SeekFrom::Start(range.start))?;
            file.read_exact(&mut bytes)
        };
        File::open(&path).and_then(read).map_err(Error::io(&path))?;
        Ok((bytes, size))
    }
}

fn size(path: &Path) -> Result<Option<u64>> {
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_file() => Ok(Some(metadata.len())),
        Ok(_) => Err(Error::checkpoint(path.display(), "not a file")),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::io(path)(cause)),
    }
}
