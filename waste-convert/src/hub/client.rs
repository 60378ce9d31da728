//! Requests to a hub: redirects, retries, and what the answers reveal about each file.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use ureq::http::Response;
use ureq::{Agent, Body};

use super::response::{
    Attempt, Failure, grants_access, header, is_content, is_redirect, position, refusal,
};
use super::token::Token;
use super::transport::{agent, follow, origin};
use super::{HubOptions, is_commit};
use crate::hex::is_hex;
use crate::{Error, Result};

/// The requests that one attempt may make on its way through redirects.
const MAX_STEPS: usize = 16;
const MAX_PAUSE: Duration = Duration::from_secs(60);

/// Sends requests to one hub. All reader threads share it.
pub(super) struct Client {
    /// The HTTP client, or `None` in offline mode.
    agent: Option<Agent>,
    /// The options, with the endpoint trimmed.
    pub options: HubOptions,
    token: Token,
    /// The scheme and host of the hub, which is the only place that the token is sent to.
    origin: String,
    /// The commit that every read refers to, once one is known.
    pub commit: OnceLock<String>,
    files: Mutex<HashMap<String, FileInfo>>,
    /// Whether any request has had a response.
    answered: AtomicBool,
    abandoned: AtomicBool,
}

/// What the server's responses have revealed about one file.
#[derive(Default)]
pub(super) struct FileInfo {
    route: Route,
    pub sha256: Option<String>,
    pub size: Option<u64>,
}

/// Where the bytes of a file come from.
#[derive(Clone, Default, PartialEq)]
enum Route {
    #[default]
    Unknown,
    /// The hub sends them itself.
    Direct,
    /// The hub redirects to this address. Going there directly halves the requests, and keeps them
    /// clear of the hub's own rate limit.
    Redirected(String),
}

impl Client {
    pub fn new(options: &HubOptions) -> Result<Self> {
        let mut options = options.clone();
        let url = options.endpoint.trim().trim_end_matches('/').to_owned();
        let fault = |reason: &str| Error::Hub { url: url.clone(), reason: reason.into() };
        options.endpoint = url.clone();
        Ok(Self {
            token: Token::new(&options).map_err(|reason| fault(&reason))?,
            origin: origin(&url).ok_or_else(|| fault("not an http:// or https:// address"))?,
            agent: (!options.offline).then(|| agent(&options)).transpose().map_err(fault)?,
            options,
            commit: OnceLock::new(),
            files: Mutex::default(),
            answered: false.into(),
            abandoned: false.into(),
        })
    }

    /// Makes every retry loop, on any thread, give up.
    pub fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
    }

    /// Gives `visit` access to what is known about the file `name`.
    pub fn file_info<T>(&self, name: &str, visit: impl FnOnce(&mut FileInfo) -> T) -> T {
        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        visit(files.entry(name.to_owned()).or_default())
    }

    /// Repeats `attempt` until it succeeds or fails for good. Returns `None` if the file does not
    /// exist. An attempt sets its argument if it received any bytes, which resets the count of
    /// failures.
    pub fn with_retries<T>(
        &self,
        url: &str,
        mut attempt: impl FnMut(&mut bool) -> Attempt<T>,
    ) -> Result<Option<T>> {
        let (mut failures, fault) = (0, |reason| Error::Hub { url: url.to_owned(), reason });
        loop {
            let mut advanced = false;
            let (reason, asked) = match attempt(&mut advanced) {
                Ok(value) => return Ok(Some(value)),
                Err(Failure::NotFound) => return Ok(None),
                Err(Failure::Permanent(reason)) => return Err(fault(reason)),
                Err(Failure::Local(error)) => return Err(error),
                Err(Failure::Transient(reason, asked)) => (reason, asked),
            };
            failures = if advanced { 0 } else { failures + 1 };
            // If the hub has never answered, there is probably no network, so fail within seconds.
            let limit = if self.answered.load(Relaxed) { u32::MAX } else { 2 };
            if failures > self.options.retries.min(limit) {
                return Err(fault(format!("{reason} (tried {failures} times)")));
            }
            let pause = backoff(self.options.retry_pause, failures).max(asked.unwrap_or_default());
            let name = url.rsplit('/').next().unwrap_or(url);
            self.wait(Duration::ZERO)?;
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

    /// Requests the file `name` at `url`, and returns a response with status 200 or 206.
    pub fn request(
        &self,
        name: &str,
        url: &str,
        range: Option<&Range<u64>>,
    ) -> Attempt<Response<Body>> {
        let route = self.file_info(name, |info| info.route.clone());
        if let Route::Redirected(address) = &route {
            match self.send(address, range) {
                Ok(response) if is_content(&response) => return Ok(response),
                // Signed addresses expire, so after any failure the hub is asked for a new one.
                _ => self.file_info(name, |info| info.route = Route::Unknown),
            }
        }
        self.resolve(name, url, range, route == Route::Direct)
    }

    /// Follows redirects from `start` to the file's bytes, and remembers where they led.
    ///
    /// The hub signs the address in a redirect for the range that the request named, and the file
    /// host then refuses every other range. So the hub is asked without a range, unless it is known
    /// to send this file itself, and a redirect that answers a range is asked for again without.
    fn resolve(
        &self,
        name: &str,
        start: &str,
        range: Option<&Range<u64>>,
        is_direct: bool,
    ) -> Attempt<Response<Body>> {
        let mut url = start.to_owned();
        let mut sent_range = range.filter(|_| is_direct);
        let mut has_asked_without_range = false;
        for _ in 0..MAX_STEPS {
            let (response, at_hub) = (self.send(&url, sent_range)?, self.is_hub(&url));
            has_asked_without_range |= sent_range.is_none();
            if at_hub {
                self.record_headers(name, &response);
            }
            if is_content(&response) {
                let route =
                    if url == start { Route::Direct } else { Route::Redirected(url.clone()) };
                self.file_info(name, |info| info.route = route);
                // The whole file will do for a range at its start, if it comes with its size.
                let starts_file = range.is_some_and(|range| range.start == 0);
                if sent_range == range
                    || starts_file && matches!(position(&response), Ok((0, Some(_))))
                {
                    return Ok(response);
                }
                sent_range = range;
            } else if !is_redirect(&response) {
                return Err(refusal(&response, at_hub, &self.token));
            } else if has_asked_without_range {
                let target = header(&response, "location").and_then(|to| follow(&url, to));
                url = target.ok_or(Failure::Permanent("redirected to no safe address".into()))?;
                (sent_range, has_asked_without_range) =
                    (range.filter(|_| !self.is_hub(&url)), false);
            } else {
                sent_range = None;
            }
        }
        Err(Failure::Permanent("too many redirects".into()))
    }

    /// Notes the commit and the file's SHA-256, if a response from the hub names them.
    fn record_headers(&self, name: &str, response: &Response<Body>) {
        if let Some(commit) = header(response, "x-repo-commit").filter(|text| is_commit(text)) {
            self.commit.get_or_init(|| commit.to_owned());
        }
        // For a file outside Git LFS, this tag is a Git hash, which is shorter.
        let tag = header(response, "x-linked-etag").map(|tag| tag.trim_matches(['W', '/', '"']));
        if let Some(sha256) = tag.filter(|tag| is_hex(tag, 64)) {
            self.file_info(name, |info| info.sha256 = Some(sha256.to_owned()));
        }
    }

    fn is_hub(&self, url: &str) -> bool {
        origin(url).is_some_and(|origin| origin.eq_ignore_ascii_case(&self.origin))
    }

    /// Sends a request, with the token if it goes to the hub.
    ///
    /// The hub answers an expired token with 401 even for a public model, so such a request is
    /// repeated without the token.
    fn send(&self, url: &str, range: Option<&Range<u64>>) -> Attempt<Response<Body>> {
        let secret = self.token.secret().filter(|_| self.is_hub(url));
        let response = self.get(url, range, secret)?;
        if secret.is_none() || response.status() != 401 {
            return Ok(response);
        }
        let anonymous = self.get(url, range, None)?;
        if grants_access(&anonymous) {
            self.token.mark_rejected();
        } else if matches!(anonymous.status().as_u16(), 403 | 404) {
            // The first answer is the one which shows that the token is at fault.
            return Ok(response);
        }
        Ok(anonymous)
    }

    fn get(
        &self,
        url: &str,
        range: Option<&Range<u64>>,
        secret: Option<&str>,
    ) -> Attempt<Response<Body>> {
        let Some(agent) = &self.agent else {
            return Err(Failure::Permanent("not fetched in offline mode (HF_HUB_OFFLINE)".into()));
        };
        let mut request = agent.get(url).header("accept-encoding", "identity");
        if let Some(range) = range {
            request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
        }
        if let Some(secret) = secret {
            request = request.header("authorization", format!("Bearer {secret}"));
        }
        let response =
            request.call().map_err(|cause| Failure::Transient(cause.to_string(), None))?;
        self.answered.store(true, Relaxed);
        Ok(response)
    }
}

/// The pause before a retry. Its jitter keeps connections that failed together from retrying
/// together.
fn backoff(first: Duration, failures: u32) -> Duration {
    let doubled = first.saturating_mul(1 << failures.min(16)) / 2;
    let jitter = 0.75 + (RandomState::new().hash_one(failures) % 512) as f64 / 1024.0;
    doubled.min(MAX_PAUSE).mul_f64(jitter)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn pauses_double_up_to_a_minute_and_differ() {
        for (failures, seconds) in [(1, 1.0), (2, 2.0), (5, 16.0), (7, 60.0), (u32::MAX, 60.0)] {
            let pauses: HashSet<_> =
                (0..100).map(|_| backoff(Duration::from_secs(1), failures)).collect();
            assert!(pauses.len() > 1);
            assert!(pauses.iter().all(|p| (0.75..1.25).contains(&(p.as_secs_f64() / seconds))));
        }
    }
}
