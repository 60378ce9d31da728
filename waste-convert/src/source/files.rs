//! The files of a release, in a folder or on a hub.

use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::Value;
use waste_format::{Model, parse_json};

use crate::disk::{read_file, read_file_range};
use crate::hub::{Origin, Repository};
use crate::{Error, HubId, HubOptions, Result};

pub(crate) const CONFIG_FILE: &str = "config.json";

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

/// Reads the files of a [`Source`] by name.
pub(crate) enum SourceFiles {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

impl SourceFiles {
    /// Opens `source`. `commit` is the one that an interrupted conversion of the same hub id was
    /// reading.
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

    /// The number of threads that should read at once.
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

    /// Reads a whole file, or returns `None` if it does not exist.
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Folder(dir) => read_file(&dir.join(name)),
            Self::Hub(repository) => repository.read(name),
        }
    }

    /// Reads a JSON file, or returns `None` if it does not exist.
    pub fn read_json(&self, name: &str) -> Result<Option<Value>> {
        let parse = |bytes: Vec<u8>| Ok(parse_json(&bytes, Path::new(&self.locate(name)))?);
        self.read(name)?.map(parse).transpose()
    }

    /// Reads `config.json`, and returns it with the model that it describes.
    pub fn read_config(&self) -> Result<(Value, Model)> {
        let at = self.locate(CONFIG_FILE);
        let reason = match self {
            Self::Folder(_) => "missing, so this is not a checkpoint folder",
            Self::Hub(_) => "not found; check the model's name and revision",
        };
        let config = self.read_json(CONFIG_FILE)?.ok_or_else(|| Error::checkpoint(&at, reason))?;
        let model = Model::from_config(&config).map_err(|fault| fault.in_file(at))?;
        Ok((config, model))
    }

    /// Reads exactly `range` of a file, and returns it with the file's size.
    pub fn read_range(&self, name: &str, range: Range<u64>) -> Result<(Vec<u8>, u64)> {
        match self {
            Self::Folder(dir) => read_file_range(&dir.join(name), range),
            Self::Hub(repository) => repository.read_range(name, range),
        }
    }
}
