//! Keeping a copy of a hub model's files in a folder.

mod fetch;
mod plan;

use std::fs::File;
use std::io::Write;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::disk::{Lock, check_free_space};
use crate::hub::Repository;
use crate::progress::POLL_INTERVAL;
use crate::source::{DOWNLOADED, ShardList};
use crate::{Error, HubId, HubOptions, Progress, Result, Stage};
use fetch::Fetcher;

const LOG_FILE: &str = "download.log";
/// One failed file does not stop the others, but this many suggest that the hub or the disk is
/// gone.
const MAX_FAILURES: usize = 3;

/// The choices of a download. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DownloadOptions {
    /// The number of files that are fetched at once, from 1 to 64; 3 by default.
    pub jobs: usize,
    /// No file starts unless this many bytes would stay free after it.
    pub min_free: u64,
    /// If the server lists no sizes, asks it for the size of every shard, even of those that are
    /// recorded as finished.
    pub recheck: bool,
    /// Also fetches the shards that a conversion never reads, such as those of multi-token
    /// prediction layers. Other programs may need them.
    pub all_shards: bool,
    /// How to reach the hub. Its cache is not used.
    pub hub: HubOptions,
}

impl Default for DownloadOptions {
    fn default() -> Self {
        Self { jobs: 3, min_free: 0, recheck: false, all_shards: false, hub: HubOptions::default() }
    }
}

/// A file of a model on the hub, and what the folder has of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RemoteFile {
    /// A bare file name.
    pub name: String,
    /// Its size on the hub.
    pub bytes: u64,
    /// The size of the folder's copy, or of the part that has arrived.
    pub local_bytes: u64,
    /// Whether it needs no more bytes. A shard that a conversion has reclaimed needs none.
    pub is_whole: bool,
    /// Whether it is a shard that a conversion has deleted.
    pub is_reclaimed: bool,
    is_shard: bool,
    sha256: Option<String>,
}

impl RemoteFile {
    fn remaining(&self) -> u64 {
        match self.bytes.checked_sub(self.local_bytes) {
            _ if self.is_whole => 0,
            rest => rest.unwrap_or(self.bytes),
        }
    }

    /// The path that the file has while it is downloaded. A shard has its final name from the
    /// start, as with the C engine's tools.
    fn partial_path(&self, dir: &Path) -> PathBuf {
        dir.join(if self.is_shard { self.name.clone() } else { format!("{}.part", self.name) })
    }
}

/// The top-level files of a hub model at one commit, compared with a folder.
pub struct Download {
    id: HubId,
    dir: PathBuf,
    options: DownloadOptions,
    repository: Arc<Repository>,
    /// The shards come last, so that a conversion which sees any of them sees the rest too.
    files: Vec<RemoteFile>,
    unused_shards: usize,
}

impl Download {
    /// Asks the hub what there is, and writes nothing. An earlier download into `dir` fixes the
    /// commit.
    pub fn plan(id: &HubId, dir: impl AsRef<Path>, options: &DownloadOptions) -> Result<Self> {
        plan::plan(id, dir.as_ref(), options)
    }

    /// The files, as they were when planned.
    pub fn files(&self) -> &[RemoteFile] {
        &self.files
    }

    /// The number of shards that are not among the files, because a conversion never reads them.
    pub fn unused_shards(&self) -> usize {
        self.unused_shards
    }

    /// The bytes that are still to be fetched.
    pub fn remaining_bytes(&self) -> u64 {
        self.files.iter().map(RemoteFile::remaining).fold(0, u64::saturating_add)
    }

    /// The bytes that are free on the folder's disk, if it says.
    pub fn free_bytes(&self) -> Option<u64> {
        waste_io::free_bytes(&self.dir)
    }

    /// Fails unless the disk has room for the remaining bytes and 5% more.
    pub fn check_space(&self) -> Result<()> {
        match self.remaining_bytes() {
            0 => Ok(()),
            bytes => {
                let margin = (bytes / 20).max(self.options.min_free);
                check_free_space(&self.dir, bytes.saturating_add(margin))
            }
        }
    }

    /// Fetches what is missing, continuing partial files, and checks each file that the hub has a
    /// SHA-256 for.
    ///
    /// `progress` is called on this thread several times a second, and may cancel.
    pub fn run(self, mut progress: impl FnMut(&Progress) -> ControlFlow<()>) -> Result<()> {
        self.check_space()?;
        let _lock = Lock::take(&self.dir)?;
        // Another download may have started and ended since this one was planned.
        plan::earlier_commit(&self.id, &self.dir)?;
        self.repository.origin().save(&self.dir)?;
        let downloaded = ShardList::open(&self.dir, DOWNLOADED)?;
        downloaded.save()?;

        let total = self.files.iter().map(|file| file.bytes).fold(0, u64::saturating_add);
        let resumed = total - self.remaining_bytes();
        let fetcher = Fetcher {
            download: &self,
            downloaded: Mutex::new(downloaded),
            received: AtomicU64::new(0),
            stopped: AtomicBool::new(false),
        };
        let mut report = |stage| {
            let done = resumed.saturating_add(fetcher.received.load(Relaxed)).min(total);
            progress(&Progress { stage, done, resumed, total })
        };
        let mut failures = Vec::new();
        for files in self.files.chunk_by(|a, b| a.is_shard == b.is_shard) {
            self.fetch_all(&fetcher, files, &mut failures, || report(Stage::Downloading));
        }
        self.repository.abandon();
        match failures.into_iter().next() {
            Some(error) => Err(error),
            None => {
                // Nothing is left to cancel.
                let _ = report(Stage::Done);
                Ok(())
            }
        }
    }

    fn fetch_all(
        &self,
        fetcher: &Fetcher,
        files: &[RemoteFile],
        failures: &mut Vec<Error>,
        mut report: impl FnMut() -> ControlFlow<()>,
    ) {
        let (next, (sender, results)) = (&AtomicUsize::new(0), channel());
        thread::scope(|scope| {
            for _ in 0..self.options.jobs.clamp(1, 64) {
                let sender = sender.clone();
                let work = move || {
                    while let Some(file) = files.get(next.fetch_add(1, Relaxed)) {
                        let _ = sender.send((file, fetcher.fetch(file)));
                    }
                };
                if let Err(cause) = thread::Builder::new().spawn_scoped(scope, work) {
                    failures.push(Error::Thread(cause.to_string()));
                }
            }
            drop(sender);
            loop {
                match results.recv_timeout(POLL_INTERVAL) {
                    Ok((file, Ok(true))) => self.log(&format!("{}: done", file.name)),
                    Ok((_, Ok(false) | Err(Error::Cancelled))) | Err(RecvTimeoutError::Timeout) => {
                    }
                    Ok((_, Err(error))) => {
                        self.log(&error.to_string());
                        tracing::warn!("{error}");
                        failures.push(error);
                    }
                    Err(RecvTimeoutError::Disconnected) => break,
                }
                if !fetcher.stopped.load(Relaxed) && report().is_break() {
                    fetcher.stopped.store(true, Relaxed);
                    failures.insert(0, Error::Cancelled);
                } else if failures.len() >= MAX_FAILURES {
                    fetcher.stopped.store(true, Relaxed);
                }
            }
        });
    }

    /// Appends a line to the log. A failure to do so is no reason to stop the download.
    fn log(&self, line: &str) {
        let file = File::options().create(true).append(true).open(self.dir.join(LOG_FILE));
        let _ = file.and_then(|mut file| writeln!(file, "{:.0} {line}", jiff::Timestamp::now()));
    }
}
