//! Which of a checkpoint's shards are there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::shard::{self, Shard};
use crate::ledger::{DOWNLOADED, Ledger, RECLAIMED, RECLAIMED_HEADERS};
use crate::source::{Files, read_file};
use crate::{Error, Result};

const REFETCH: &str = "to fetch it again, remove its line from .reclaimed and repeat the download";

/// Which missing or short shards of a folder are passed over, instead of being an error.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    None,
    /// Those that a download into the folder has not finished.
    Downloads,
    Any,
}

#[derive(Default)]
pub(crate) struct Shards {
    /// What tells one release from another of the same shape, for each shard that is not awaited.
    pub digests: BTreeMap<Arc<str>, [u8; 32]>,
    /// Those of which only the header is left.
    pub reclaimed: BTreeSet<Arc<str>>,
    /// Those of which nothing is known yet.
    pub awaited: BTreeSet<Arc<str>>,
}

impl Shards {
    /// Notes what reading the header of `name` gave, and returns the shard unless it is awaited.
    pub(super) fn admit(
        &mut self,
        files: &Files,
        name: &Arc<str>,
        read: Result<Shard>,
        patience: Patience,
    ) -> Result<Option<Shard>> {
        let shard = match (read, files.folder()) {
            (Err(error), Some(dir)) if error.is_incomplete() => {
                let downloaded = Ledger::open(dir, DOWNLOADED)?;
                let is_coming = downloaded.exists() && !downloaded.contains(name);
                if Ledger::open(dir, RECLAIMED)?.contains(name) {
                    let path = dir.join(RECLAIMED_HEADERS).join(&**name);
                    let summary = read_file(&path)?.ok_or_else(|| reclaimed(files, name))?;
                    self.reclaimed.insert(name.clone());
                    shard::from_summary(name, &summary, &path.display().to_string())?
                } else if patience == Patience::Any || patience == Patience::Downloads && is_coming
                {
                    self.awaited.insert(name.clone());
                    return Ok(None);
                } else {
                    // A download may have finished it just now.
                    shard::read(files, name)?
                }
            }
            (read, _) => read?,
        };
        self.digests.insert(name.clone(), shard.digest);
        Ok(Some(shard))
    }

    pub fn check_none_awaited(&self, files: &Files) -> Result<()> {
        let reason = "missing or cut short, and the conversion cannot go on without it";
        self.awaited.first().map_or(Ok(()), |n| Err(Error::checkpoint(files.locate(n), reason)))
    }

    /// Refuses if any of `names` has been reclaimed.
    pub fn check_present<'a>(
        &self,
        files: &Files,
        mut names: impl Iterator<Item = &'a str>,
    ) -> Result<()> {
        let gone = names.find(|&name| self.reclaimed.contains(name));
        gone.map_or(Ok(()), |name| Err(reclaimed(files, name)))
    }
}

fn reclaimed(files: &Files, name: &str) -> Error {
    let reason = format!("is needed, but an earlier conversion has reclaimed it; {REFETCH}");
    Error::checkpoint(files.locate(name), reason)
}
