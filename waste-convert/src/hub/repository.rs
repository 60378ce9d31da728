//! Reads from one repository at one commit, over connections that may fail.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use ureq::http::Response;
use ureq::{Agent, Body};

use super::transport::{agent, escape, follow, origin};
use super::{HubId, HubOptions};
use crate::source::MAX_FILE_BYTES;
use crate::{Error, Result};

const MAX_REDIRECTS: usize = 8;
const MAX_PAUSE: Duration = Duration::from_secs(60);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);
/// From a server that ignores ranges, at most this much is read and dropped to reach one.
const MAX_SKIP_BYTES: u64 = 16 << 20;

pub(crate) struct Repository {
    agent: Agent,
    options: HubOptions,
    origin: String,
    /// The address up to the revision.
    base: String,
    revision: String,
    commit: OnceLock<String>,
    /// Where each file last redirected to. Going there directly halves the requests, and keeps
    /// them clear of the hub's own rate limit.
    targets: Mutex<HashMap<String, String>>,
    answered: AtomicBool,
    abandoned: AtomicBool,
}

/// Why one attempt failed.
enum Failure {
    NotFound,
    /// Worth another try, after the pause that the server asks for, if any.
    Passing(String, Option<Duration>),
    Final(String),
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self::Passing(cause.to_string(), None)
    }
}

type Attempt<T> = std::result::Result<T, Failure>;

impl Repository {
    pub fn new(id: &HubId, options: &HubOptions, commit: Option<&str>) -> Result<Self> {
        let endpoint = options.endpoint.trim().trim_end_matches('/');
        let fault = |reason: &str| Error::Hub { url: endpoint.to_owned(), reason: reason.into() };
        let mut options = options.clone();
        options.token =
            options.token.map(|token| token.trim().to_owned()).filter(|t| !t.is_empty());
        if options.token.iter().any(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(fault("the access token holds characters that no token has"));
        }
        Ok(Self {
            origin: origin(endpoint).ok_or_else(|| fault("not an http:// or https:// address"))?,
            agent: agent(&options).map_err(fault)?,
            options,
            base: format!("{endpoint}/{}/{}/resolve", id.owner(), id.name()),
            revision: id.revision().unwrap_or("main").to_owned(),
            commit: commit.map(|commit| commit.to_owned().into()).unwrap_or_default(),
            targets: Mutex::default(),
            answered: false.into(),
            abandoned: false.into(),
        })
    }

    pub fn url(&self, name: &str) -> String {
        let revision = self.commit().unwrap_or(&self.revision);
        format!("{}/{}/{}", self.base, escape(revision), escape(name))
    }

    pub fn commit(&self) -> Option<&str> {
        self.commit.get().map(String::as_str)
    }

    pub fn connections(&self) -> usize {
        self.options.connections.clamp(1, 64)
    }

    pub fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
    }

    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.persist(name, |_| {
            let response = self.request(name, None)?;
            if response.status() != 200 {
                return Err(Failure::Final("a part was sent in place of the whole file".into()));
            }
            let mut bytes = Vec::new();
            response.into_body().into_reader().take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
            if bytes.len() as u64 > MAX_FILE_BYTES {
                return Err(Failure::Final("larger than the 256 MiB allowed".into()));
            }
            Ok(bytes)
        })
    }

    /// A broken transfer continues from its last byte.
    pub fn read_range(&self, name: &str, range: Range<u64>) -> Result<(Vec<u8>, u64)> {
        let wanted = (range.end - range.start) as usize;
        let mut bytes = Vec::with_capacity(wanted);
        let size = self.persist(name, |advanced| {
            let rest = range.start + bytes.len() as u64..range.end;
            let response = self.request(name, Some(&rest))?;
            let (skip, size) = position(&response, &rest)?;
            let mut body = response.into_body().into_reader();
            io::copy(&mut (&mut body).take(skip), &mut io::sink())?;
            let before = bytes.len();
            let read = (&mut body).take(rest.end - rest.start).read_to_end(&mut bytes);
            *advanced = bytes.len() > before;
            if bytes.len() < wanted {
                return Err(read.err().unwrap_or(io::ErrorKind::UnexpectedEof.into()).into());
            }
            // Seeing the end of the body is what returns the connection to the pool.
            let _ = body.read(&mut [0]);
            Ok(size)
        })?;
        Ok((bytes, size.ok_or_else(|| Error::checkpoint(self.url(name), "missing"))?))
    }

    /// Repeats `attempt`, which says through its argument whether it gained anything.
    fn persist<T>(
        &self,
        name: &str,
        mut attempt: impl FnMut(&mut bool) -> Attempt<T>,
    ) -> Result<Option<T>> {
        let mut failures = 0;
        loop {
            let mut advanced = false;
            let (reason, asked) = match attempt(&mut advanced) {
                Ok(value) => return Ok(Some(value)),
                Err(Failure::NotFound) => return Ok(None),
                Err(Failure::Final(reason)) => {
                    return Err(Error::Hub { url: self.url(name), reason });
                }
                Err(Failure::Passing(reason, asked)) => (reason, asked),
            };
            failures = if advanced { 0 } else { failures + 1 };
            // With no network at all, say so in seconds rather than minutes.
            let patience = if self.answered.load(Relaxed) { u32::MAX } else { 2 };
            if failures > self.options.retries.min(patience) {
                let reason = format!("{reason} (tried {failures} times)");
                return Err(Error::Hub { url: self.url(name), reason });
            }
            let doubled = self.options.retry_pause.saturating_mul(1 << failures.min(16)) / 2;
            // Jitter keeps connections that failed together from returning together.
            let jitter = 0.75 + (RandomState::new().hash_one(failures) % 512) as f64 / 1024.0;
            let pause = doubled.min(MAX_PAUSE).mul_f64(jitter).max(asked.unwrap_or_default());
            tracing::warn!("{name}: {reason}; trying again in {pause:.1?}");
            self.wait(pause)?;
        }
    }

    fn wait(&self, pause: Duration) -> Result<()> {
        let end = Instant::now() + pause;
        while !self.abandoned.load(Relaxed) {
            match end.checked_duration_since(Instant::now()) {
                Some(left) => std::thread::sleep(left.min(Duration::from_millis(100))),
                None => return Ok(()),
            }
        }
        Err(Error::Cancelled)
    }

    fn targets(&self) -> MutexGuard<'_, HashMap<String, String>> {
        self.targets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A response with status 200 or 206.
    fn request(&self, name: &str, range: Option<&Range<u64>>) -> Attempt<Response<Body>> {
        let known = self.targets().get(name).cloned();
        if let Some(target) = known {
            // Such addresses expire. Whatever went wrong, the hub has a fresh one.
            match self.send(&target, range) {
                Ok(response) if matches!(response.status().as_u16(), 200 | 206) => {
                    return Ok(response);
                }
                _ => self.targets().remove(name),
            };
        }
        let mut url = self.url(name);
        for hop in 0..=MAX_REDIRECTS {
            let response = self.send(&url, range)?;
            let (status, at_hub) = (response.status(), self.is_hub(&url));
            let commit = header(&response, "x-repo-commit").filter(|_| at_hub);
            if let Some(commit) = commit.filter(|c| c.len() == 40) {
                self.commit.get_or_init(|| commit.to_owned());
            }
            match status.as_u16() {
                200 | 206 => {
                    if hop > 0 {
                        self.targets().insert(name.to_owned(), url);
                    }
                    return Ok(response);
                }
                301..=303 | 307 | 308 => {
                    let target = header(&response, "location").and_then(|to| follow(&url, to));
                    url = target.ok_or(Failure::Final("redirected to no safe address".into()))?;
                }
                404 if at_hub => return Err(Failure::NotFound),
                401 | 403 if at_hub => {
                    return Err(Failure::Final(format!(
                        "{status}: the model does not exist, or is private or gated. Check its \
                         name, accept its terms on its page, and give an access token (HF_TOKEN)"
                    )));
                }
                416 => return Err(Failure::Final("the file is cut short".into())),
                400..=499 if at_hub && !matches!(status.as_u16(), 408 | 429) => {
                    return Err(Failure::Final(status.to_string()));
                }
                _ => {
                    let seconds = header(&response, "retry-after").and_then(|s| s.parse().ok());
                    let asked = seconds.map(|s| Duration::from_secs(s).min(MAX_RETRY_AFTER));
                    return Err(Failure::Passing(status.to_string(), asked));
                }
            }
        }
        Err(Failure::Final("too many redirects".into()))
    }

    fn is_hub(&self, url: &str) -> bool {
        origin(url).is_some_and(|origin| origin.eq_ignore_ascii_case(&self.origin))
    }

    fn send(&self, url: &str, range: Option<&Range<u64>>) -> Attempt<Response<Body>> {
        let mut request = self.agent.get(url).header("accept-encoding", "identity");
        if let Some(range) = range {
            request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
        }
        if let Some(token) = self.options.token.as_ref().filter(|_| self.is_hub(url)) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let response = request.call().map_err(|cause| Failure::Passing(cause.to_string(), None))?;
        self.answered.store(true, Relaxed);
        Ok(response)
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// How many bytes of the body come before `range`, and the size of the whole file.
fn position(response: &Response<Body>, range: &Range<u64>) -> Attempt<(u64, u64)> {
    let sent = || -> Option<(u64, u64)> {
        if response.status() == 200 {
            return Some((0, header(response, "content-length")?.parse().ok()?));
        }
        let (span, size) =
            header(response, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
        Some((span.split_once('-')?.0.parse().ok()?, size.parse().ok()?))
    };
    let (start, size) =
        sent().ok_or(Failure::Final("the server does not say what it sent".into()))?;
    match range.start.checked_sub(start) {
        _ if size < range.end => Err(Failure::Final(format!("cut short at {size} bytes"))),
        Some(skip @ 0..=MAX_SKIP_BYTES) => Ok((skip, size)),
        _ => Err(Failure::Final(
            "the server ignores ranged requests; download the checkpoint with another tool and \
             convert its folder"
                .into(),
        )),
    }
}
