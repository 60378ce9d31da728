//! Which of a checkpoint's shards are there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::shard_header::{Shard, ShardSummary};
use super::shard_list::{DOWNLOADED, RECLAIMED, RECLAIMED_HEADERS, ShardList};
use super::{Prefetch, SourceFiles};
use crate::disk::read_file;
use crate::progress::Reporter;
use crate::{Error, Result};

const REFETCH: &str = "to fetch it again, remove its line from .reclaimed and repeat the download";

/// What to do about shards of a folder that are missing or cut short.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MissingShards {
    /// Any such shard is an error.
    Refuse,
    /// Those that a download into the folder has not finished are pending. Others are an error.
    AllowDownloading,
    /// All of them are pending.
    AllowAny,
}

/// The state of each shard of a checkpoint.
#[derive(Default)]
pub(crate) struct Shards {
    /// The digest of each shard that was read. They tell releases of the same shape apart.
    pub digests: BTreeMap<Arc<str>, [u8; 32]>,
    /// The shards that a conversion has deleted, of which only a summary is left.
    pub reclaimed: BTreeSet<Arc<str>>,
    /// The shards that are not here yet. Only the index says what they hold.
    pub pending: BTreeSet<Arc<str>>,
    /// The shards that hold nothing of use. They are not read, and need not be there.
    pub unused: BTreeSet<Arc<str>>,
}

impl Shards {
    /// Records the result of reading the header of `name`, and returns the shard unless it is
    /// pending.
    pub(super) fn add(
        &mut self,
        files: &SourceFiles,
        name: &Arc<str>,
        read: Result<Shard>,
        missing: MissingShards,
    ) -> Result<Option<Shard>> {
        let shard = match (read, files.folder()) {
            (Err(error), Some(dir)) if error.is_incomplete() => {
                let downloaded = ShardList::open(dir, DOWNLOADED)?;
                let is_downloading = downloaded.exists() && !downloaded.contains(name);
                if ShardList::open(dir, RECLAIMED)?.contains(name) {
                    let path = dir.join(RECLAIMED_HEADERS).join(&**name);
                    let summary = read_file(&path)?.ok_or_else(|| reclaimed(files, name))?;
                    self.reclaimed.insert(name.clone());
                    Shard::new(
                        name,
                        &ShardSummary::from_saved(summary, &path.display().to_string())?,
                    )
                } else if missing == MissingShards::AllowAny
                    || missing == MissingShards::AllowDownloading && is_downloading
                {
                    self.pending.insert(name.clone());
                    return Ok(None);
                } else {
                    // A download may have finished it just now.
                    Shard::read(files, name)?
                }
            }
            (read, _) => read?,
        };
        self.digests.insert(name.clone(), shard.digest);
        Ok(Some(shard))
    }

    /// [`digests`](Self::digests), with those of the unused shards that can be read.
    pub fn digests_with_unused(
        &self,
        files: &Arc<SourceFiles>,
        reporter: &mut Reporter,
    ) -> Result<BTreeMap<Arc<str>, [u8; 32]>> {
        let read = |files: &SourceFiles, name: &Arc<str>| Ok(Shard::read(files, name).ok());
        let mut headers = Prefetch::start(files, self.unused.iter().cloned().collect(), 1, read)?;
        let mut digests = self.digests.clone();
        for name in &self.unused {
            digests.extend(headers.next(reporter)?.map(|shard| (name.clone(), shard.digest)));
        }
        Ok(digests)
    }

    pub fn check_none_pending(&self, files: &SourceFiles) -> Result<()> {
        let reason = "missing or cut short, and the conversion cannot go on without it";
        self.pending.first().map_or(Ok(()), |n| Err(Error::checkpoint(files.locate(n), reason)))
    }

    /// Fails if any of `names` has been reclaimed.
    pub fn check_not_reclaimed<'a>(
        &self,
        files: &SourceFiles,
        mut names: impl Iterator<Item = &'a str>,
    ) -> Result<()> {
        let gone = names.find(|&name| self.reclaimed.contains(name));
        gone.map_or(Ok(()), |name| Err(reclaimed(files, name)))
    }
}

fn reclaimed(files: &SourceFiles, name: &str) -> Error {
    let reason = format!("is needed, but an earlier conversion has reclaimed it; {REFETCH}");
    Error::checkpoint(files.locate(name), reason)
}
