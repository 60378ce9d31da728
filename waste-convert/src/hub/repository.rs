//! Reads from one repository at one commit, over connections that may fail.

use std::io::{self, Read};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;

use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::cache::Cache;
use super::client::Client;
use super::response::{Attempt, Failure, body, position};
use super::transport::escape;
use super::{HubId, HubOptions, Origin, is_commit};
use crate::disk::{MAX_FILE_BYTES, read_file, read_file_range};
use crate::error::{CUT_SHORT, MISSING};
use crate::hex::hex;
use crate::{Error, Result};

/// If a server ignores ranges, a conversion reads and discards at most this much to reach a range.
const MAX_SKIP_BYTES: u64 = 16 << 20;
const CHUNK_BYTES: u64 = 1 << 20;

/// One model on the hub, at one commit.
pub(crate) struct Repository {
    client: Client,
    id: HubId,
    cache: Option<Cache>,
    /// Whether the first request was answered. If it was not, and the cache holds shards, the cache
    /// is used alone. A hub that fails later is an error, so that no side file is left out by
    /// accident.
    online: OnceLock<bool>,
}

/// A file in the hub's listing. Mirrors may give only its name.
#[derive(Default, Deserialize)]
pub(crate) struct ListedFile {
    #[serde(rename = "rfilename")]
    pub name: String,
    pub size: Option<u64>,
    pub lfs: Option<Lfs>,
}

/// What the hub's listing says of a file that is stored in Git LFS.
#[derive(Deserialize)]
pub(crate) struct Lfs {
    pub sha256: Option<String>,
}

#[derive(Deserialize)]
struct Listing {
    sha: Option<String>,
    siblings: Vec<ListedFile>,
}

impl Repository {
    pub fn new(id: &HubId, options: &HubOptions, commit: Option<&str>) -> Result<Self> {
        let client = Client::new(options)?;
        let cache = options.cache.as_deref().and_then(|root| Cache::find(root, id));
        let cached = || {
            let cache = cache.as_ref()?;
            let commit = cache.commit(id.revision().unwrap_or("main"))?;
            (options.offline || cache.shard_bytes(&commit) > 0).then_some(commit)
        };
        if let Some(commit) = commit.filter(|c| is_commit(c)).map(str::to_owned).or_else(cached) {
            client.commit.get_or_init(|| commit);
        }
        Ok(Self { client, id: id.clone(), cache, online: OnceLock::new() })
    }

    pub fn url(&self, name: &str) -> String {
        let (endpoint, id) = (&self.client.options.endpoint, &self.id);
        let revision = escape(self.revision().unwrap_or("main"));
        format!("{endpoint}/{}/{}/resolve/{revision}/{}", id.owner(), id.name(), escape(name))
    }

    pub fn origin(&self) -> Origin {
        Origin { hub_id: Some(self.id.to_string()), commit: self.client.commit.get().cloned() }
    }

    pub fn connections(&self) -> usize {
        self.client.options.connections.clamp(1, 64)
    }

    pub fn abandon(&self) {
        self.client.abandon();
    }

    pub fn cached_bytes(&self) -> u64 {
        self.snapshot().map_or(0, |(cache, commit)| cache.shard_bytes(commit))
    }

    /// The SHA-256 of a file in Git LFS. It is known only after the file has been requested.
    pub fn sha256(&self, name: &str) -> Option<String> {
        self.client.file_info(name, |info| info.sha256.clone())
    }

    /// The repository's files, or `None` if the server has no listing.
    pub fn list(&self) -> Result<Option<Vec<ListedFile>>> {
        let (endpoint, id) = (&self.client.options.endpoint, &self.id);
        let revision = self.revision().map(|revision| format!("/revision/{}", escape(revision)));
        let path = format!("{}/{}{}", id.owner(), id.name(), revision.unwrap_or_default());
        let url = format!("{endpoint}/api/models/{path}?blobs=true");
        let Some(text) = self.fetch_whole(&url, &url)? else { return Ok(None) };
        let listing: Listing = serde_json::from_slice(&text)
            .map_err(|cause| Error::Hub { url, reason: format!("not a list of files: {cause}") })?;
        if let Some(commit) = listing.sha.filter(|sha| is_commit(sha)) {
            self.client.commit.get_or_init(|| commit);
        }
        Ok(Some(listing.siblings))
    }

    /// The size of a file, if it exists.
    pub fn size(&self, name: &str) -> Result<Option<u64>> {
        let url = self.url(name);
        self.client.with_retries(&url, |_| {
            // A range would fail on an empty file, so the whole file is requested. Its body is read
            // only if the server does not give the size.
            let response = self.client.request(name, &url, None)?;
            match position(&response)? {
                (_, Some(size)) => Ok(size),
                _ => Ok(io::copy(&mut self.body(response), &mut io::sink())?),
            }
        })
    }

    /// Reads a whole file, or returns `None` if it does not exist.
    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        if let Some(path) = self.cached(name) {
            return read_file(&path);
        } else if self.online.get() == Some(&false) {
            return Ok(None);
        }
        match self.fetch_whole(name, &self.url(name)) {
            Err(error @ Error::Hub { .. })
                if self.cached_bytes() > 0 && self.online.set(false).is_ok() =>
            {
                tracing::warn!("{error}; going on with the files in the Hugging Face cache");
                Ok(None)
            }
            result => result.inspect(|_| _ = self.online.set(true)),
        }
    }

    /// Exactly `range` of a file, and the file's size.
    pub fn read_range(&self, name: &str, range: Range<u64>) -> Result<(Vec<u8>, u64)> {
        if let Some(path) = self.cached(name) {
            return read_file_range(&path, range);
        }
        let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
        self.transfer(name, range, MAX_SKIP_BYTES, |chunk| {
            bytes.extend_from_slice(chunk);
            Ok(())
        })?;
        _ = self.online.set(true);
        let size = self.client.file_info(name, |info| info.size);
        Ok((
            bytes,
            size.ok_or_else(|| Error::Hub { url: self.url(name), reason: ranges_ignored() })?,
        ))
    }

    /// Passes the rest of a file to `sink`, even from a server that ignores ranges.
    pub fn read_rest(
        &self,
        name: &str,
        rest: Range<u64>,
        sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.client.file_info(name, |info| info.size = Some(rest.end));
        self.transfer(name, rest, u64::MAX, sink)
    }

    /// Passes the bytes `rest` of a file to `sink`. A broken transfer continues from its last byte.
    fn transfer(
        &self,
        name: &str,
        mut rest: Range<u64>,
        max_skip: u64,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (url, mut chunk) = (self.url(name), Vec::new());
        let found = self.client.with_retries(&url, |advanced| {
            let response = self.client.request(name, &url, Some(&rest))?;
            let (start, size) = position(&response)?;
            size.map_or(Ok(()), |size| self.check_size(name, size, rest.end))?;
            let skip = rest.start.checked_sub(start).filter(|&skip| skip <= max_skip);
            let skip = skip.ok_or_else(|| Failure::Permanent(ranges_ignored()))?;
            let mut body = self.body(response);
            io::copy(&mut (&mut body).take(skip), &mut io::sink())?;
            while !rest.is_empty() {
                let wanted = CHUNK_BYTES.min(rest.end - rest.start);
                chunk.clear();
                let read = (&mut body).take(wanted).read_to_end(&mut chunk);
                sink(&chunk).map_err(Failure::Local)?;
                rest.start += chunk.len() as u64;
                *advanced |= !chunk.is_empty();
                if (chunk.len() as u64) < wanted {
                    return Err(read.err().unwrap_or(io::ErrorKind::UnexpectedEof.into()).into());
                }
            }
            // Seeing the end of the body is what returns the connection to the pool.
            let _ = body.read(&mut [0]);
            Ok(())
        })?;
        found.ok_or_else(|| Error::checkpoint(url, MISSING))
    }

    /// Fails if the file has changed its size, or ends before `end`.
    fn check_size(&self, name: &str, size: u64, end: u64) -> Attempt<()> {
        match self.client.file_info(name, |info| *info.size.get_or_insert(size)) {
            earlier if earlier != size => {
                Err(Failure::Permanent(format!("it had {earlier} bytes, and now has {size}")))
            }
            _ if size < end => Err(Failure::Permanent(format!("{CUT_SHORT} at {size} bytes"))),
            _ => Ok(()),
        }
    }

    fn fetch_whole(&self, name: &str, url: &str) -> Result<Option<Vec<u8>>> {
        self.client.with_retries(url, |_| {
            let response = self.client.request(name, url, None)?;
            if response.status() != 200 {
                return Err(Failure::Permanent(
                    "a part was sent in place of the whole file".into(),
                ));
            }
            let mut bytes = Vec::new();
            self.body(response).take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
            if bytes.len() as u64 > MAX_FILE_BYTES {
                return Err(Failure::Permanent("larger than the 256 MiB allowed".into()));
            }
            match self.sha256(name) {
                Some(sha256) if !sha256.eq_ignore_ascii_case(&hex(&Sha256::digest(&bytes))) => {
                    Err(Failure::Transient("its SHA-256 is not the hub's".into(), None))
                }
                _ => Ok(bytes),
            }
        })
    }

    fn body(&self, response: ureq::http::Response<ureq::Body>) -> impl Read + use<> {
        body(response, self.client.options.stall_timeout)
    }

    fn revision(&self) -> Option<&str> {
        self.client.commit.get().map(String::as_str).or(self.id.revision())
    }

    fn snapshot(&self) -> Option<(&Cache, &String)> {
        self.cache.as_ref().zip(self.client.commit.get())
    }

    fn cached(&self, name: &str) -> Option<PathBuf> {
        self.snapshot().and_then(|(cache, commit)| cache.file(commit, name))
    }
}

fn ranges_ignored() -> String {
    "the server ignores ranged requests; download the checkpoint (`waste download`) and convert \
     its folder"
        .into()
}
