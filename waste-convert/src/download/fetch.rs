//! Downloading one file, or the rest of it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use sha2::{Digest, Sha256};

use super::{Download, RemoteFile};
use crate::disk::{check_free_space, file_size, remove_file};
use crate::hex::hex;
use crate::progress::POLL_INTERVAL;
use crate::source::ShardList;
use crate::{Error, Result};

/// The number of chunks that may wait between a connection and its file.
const QUEUE: usize = 8;

/// What the threads of a download share.
pub(super) struct Fetcher<'a> {
    pub download: &'a Download,
    pub downloaded: Mutex<ShardList>,
    pub received: AtomicU64,
    pub stopped: AtomicBool,
}

impl Fetcher<'_> {
    /// Downloads what is missing of `file`, and returns whether there was anything to do.
    pub fn fetch(&self, file: &RemoteFile) -> Result<bool> {
        let Download { dir, repository, .. } = self.download;
        let is_listed = self.downloaded().contains(&file.name);
        if file.is_whole && (is_listed || file.is_reclaimed || !file.is_shard) {
            return Ok(false);
        }
        self.check_stop()?;
        if is_listed {
            self.downloaded().set(&file.name, false)?;
        }
        let path = file.partial_path(dir);
        // Without a hash, nothing would reveal that a partial small file is from another version,
        // so it is fetched from the start.
        if !file.is_shard && file.sha256.is_none() {
            remove_file(&path)?;
        }
        if !self.complete(file, &path)? {
            tracing::warn!("{} is not the hub's file; fetching it from the start", path.display());
            remove_file(&path)?;
            if !self.complete(file, &path)? {
                remove_file(&path)?;
                let reason = "what arrives does not have the SHA-256 that the hub names".into();
                return Err(Error::Hub { url: repository.url(&file.name), reason });
            }
        }
        if file.is_shard {
            self.downloaded().set(&file.name, true)?;
        } else {
            fs::rename(&path, dir.join(&file.name)).map_err(Error::io(&path))?;
        }
        Ok(true)
    }

    /// Appends what `path` lacks, and returns whether it is sound.
    ///
    /// The last bytes are written only if the hash agrees. So a conversion that runs alongside
    /// never takes a damaged shard for a whole one.
    fn complete(&self, file: &RemoteFile, path: &Path) -> Result<bool> {
        let Download { dir, options, repository, .. } = self.download;
        let mut size = file_size(path)?.unwrap_or(0);
        let Some(lacking) = file.bytes.checked_sub(size) else { return Ok(false) };
        if lacking > 0 {
            check_free_space(dir, lacking.saturating_add(options.min_free))?;
        }
        let output = File::options().create(true).append(true).read(true).open(path);
        let mut output = output.map_err(Error::io(path))?;
        let mut hash = self.hash(&mut output, size, path)?;
        let agrees = |hash: &Sha256| {
            let wanted = file.sha256.clone().or_else(|| repository.sha256(&file.name));
            wanted.is_none_or(|wanted| wanted.eq_ignore_ascii_case(&hex(&hash.clone().finalize())))
        };

        let chunks = self.receive(&file.name, size..file.bytes)?;
        while size < file.bytes {
            self.check_stop()?;
            let chunk = match chunks.recv_timeout(POLL_INTERVAL) {
                Ok(chunk) => chunk?,
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => panic!("a reader ended before its file"),
            };
            hash.update(&chunk);
            size += chunk.len() as u64;
            if size == file.bytes && !agrees(&hash) {
                return Ok(false);
            }
            output.write_all(&chunk).map_err(Error::io(path))?;
            self.received.fetch_add(chunk.len() as u64, Relaxed);
        }
        waste_format::sync_file(&output).map_err(Error::io(path))?;
        Ok(agrees(&hash))
    }

    /// Hashes the first `size` bytes of `file`, which an earlier run has written.
    fn hash(&self, file: &mut File, size: u64, path: &Path) -> Result<Sha256> {
        let (mut hash, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
        for start in (0..size).step_by(buffer.len()) {
            self.check_stop()?;
            buffer.truncate((size - start) as usize);
            file.read_exact(&mut buffer).map_err(Error::io(path))?;
            hash.update(&buffer);
        }
        Ok(hash)
    }

    /// Reads on a thread that is not joined, since it may be stuck on a dead connection. It writes
    /// nothing, and ends when it finds the receiver gone.
    fn receive(&self, name: &str, rest: Range<u64>) -> Result<Receiver<Result<Vec<u8>>>> {
        let (sender, chunks) = sync_channel(QUEUE);
        let (repository, name) = (self.download.repository.clone(), name.to_owned());
        if !rest.is_empty() {
            let read = move || {
                let sink = |chunk: &[u8]| sender.send(Ok(chunk.to_vec())).or(Err(Error::Cancelled));
                if let Err(error) = repository.read_rest(&name, rest, sink) {
                    let _ = sender.send(Err(error));
                }
            };
            let thread = thread::Builder::new().name("waste-source".into()).spawn(read);
            thread.map_err(|cause| Error::Thread(cause.to_string()))?;
        }
        Ok(chunks)
    }

    fn check_stop(&self) -> Result<()> {
        if self.stopped.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }

    fn downloaded(&self) -> MutexGuard<'_, ShardList> {
        self.downloaded.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
