//! The lists that a checkpoint folder keeps of its downloaded and reclaimed shards.

use std::path::{Path, PathBuf};

use waste_format::{decode_text, write_atomic};

use crate::Result;
use crate::disk::{entry_names, read_file};

/// The file that lists the shards which are completely downloaded.
pub(crate) const DOWNLOADED: &str = ".download-state";
/// The file that lists the shards which a conversion has deleted.
pub(crate) const RECLAIMED: &str = ".reclaimed";
/// The folder that keeps the summary of each deleted shard, under the shard's name.
pub(crate) const RECLAIMED_HEADERS: &str = ".reclaimed-headers";

/// A list of file names, one a line, as the C engine's tools keep it. Letter case does not count.
#[derive(Debug)]
pub(crate) struct ShardList {
    path: PathBuf,
    names: Vec<String>,
}

impl ShardList {
    /// The list called `file` in `dir`, which is empty if there is none.
    pub fn open(dir: &Path, file: &str) -> Result<Self> {
        let spelling = entry_names(dir)?.into_iter().rfind(|name| name.eq_ignore_ascii_case(file));
        let path = dir.join(spelling.as_deref().unwrap_or(file));
        let bytes = read_file(&path)?.unwrap_or_default();
        let text = String::from_utf8_lossy(&decode_text(&bytes, &path)?).into_owned();
        let names = text.split(['\r', '\n']).map(str::trim).filter(|name| !name.is_empty());
        Ok(Self { names: names.map(str::to_owned).collect(), path })
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.names.iter().any(|listed| listed.eq_ignore_ascii_case(name))
    }

    /// Adds `name` to the list or removes it, and saves the list durably.
    pub fn set(&mut self, name: &str, is_listed: bool) -> Result<()> {
        self.names.retain(|listed| !listed.eq_ignore_ascii_case(name));
        self.names.extend(is_listed.then(|| name.to_owned()));
        self.save()
    }

    pub fn save(&self) -> Result<()> {
        let text: String = self.names.iter().flat_map(|name| [name, "\n"]).collect();
        Ok(write_atomic(&self.path, text.as_bytes())?)
    }
}
