//! Reading the files of a model on a Hugging Face hub.
//!
//! [`Repository`] is the entry point. It takes files from the local [`cache`] where it can, and
//! otherwise asks the [`client`], which handles redirects and retries.

mod cache;
mod client;
mod origin;
mod repository;
mod response;
mod token;
mod transport;
mod url;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::Error;
use crate::hex::is_hex;
pub(crate) use origin::{ORIGIN_FILE, Origin};
pub(crate) use repository::{ListedFile, Repository};

/// `owner/name`, optionally followed by `@revision`. Every part is safe in a path and an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HubId {
    owner: String,
    name: String,
    revision: Option<String>,
}

impl HubId {
    /// The user or organisation.
    pub fn owner(&self) -> &str {
        &self.owner
    }

    /// The model's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The branch, tag or commit, unless it is `main`.
    pub fn revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    /// Whether `text` is this id. Like the hub, it ignores the letter case of the owner and name.
    pub(crate) fn is(&self, text: Option<&str>) -> bool {
        text.and_then(|text| text.parse::<Self>().ok()).is_some_and(|other| {
            self.owner.eq_ignore_ascii_case(&other.owner)
                && self.name.eq_ignore_ascii_case(&other.name)
                && self.revision == other.revision
        })
    }
}

/// Whether `text` is a full Git commit hash.
pub(crate) fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

impl FromStr for HubId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_valid = |part: &str| {
            (1..=96).contains(&part.len())
                && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
                && !part.starts_with(['.', '-'])
                && !part.ends_with('.')
        };
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        match repository.split_once('/') {
            Some((owner, name))
                if is_valid(owner) && is_valid(name) && revision.split('/').all(is_valid) =>
            {
                let revision = (revision != "main").then(|| revision.to_owned());
                Ok(Self { owner: owner.to_owned(), name: name.to_owned(), revision })
            }
            _ => Err(Error::Usage(format!("{text:?} is not a hub id: owner/name[@revision]"))),
        }
    }
}

impl fmt::Display for HubId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))
    }
}

/// How to reach the hub. The HTTP client also honours the system's proxy and certificate settings.
#[derive(Clone)]
#[non_exhaustive]
pub struct HubOptions {
    /// The hub's address; `https://huggingface.co` by default.
    pub endpoint: String,
    /// The access token. It goes to the endpoint only, never to where that redirects. If the hub
    /// rejects it, a public model is read without it.
    pub token: Option<String>,
    /// Where the token was found, such as the name of a variable or the path of a file. Messages
    /// about the token name this.
    pub token_source: Option<String>,
    /// Sends no request at all, so that only the files in `cache` can be read.
    pub offline: bool,
    /// The cache of Hugging Face's own tools, such as `~/.cache/huggingface/hub`. Files that it
    /// holds are not fetched, and if it holds any shard of a revision, that fixes the commit.
    pub cache: Option<PathBuf>,
    /// The number of concurrent requests; 8 by default.
    pub connections: usize,
    /// A read fails after this many consecutive retries that bring no byte; 10 by default. Until
    /// the hub has answered once, the limit is at most 2.
    pub retries: u32,
    /// The first pause before a retry, 1 s by default. It doubles up to a minute.
    pub retry_pause: Duration,
    /// How long a connection may be silent before it is retried; 30 s by default. A connection that
    /// brings less than 1 KiB a second for four times as long is retried too.
    pub stall_timeout: Duration,
}

impl Default for HubOptions {
    fn default() -> Self {
        Self {
            endpoint: "https://huggingface.co".to_owned(),
            token: None,
            token_source: None,
            offline: false,
            cache: None,
            connections: 8,
            retries: 10,
            retry_pause: Duration::from_secs(1),
            stall_timeout: Duration::from_secs(30),
        }
    }
}

impl fmt::Debug for HubOptions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("HubOptions")
            .field("endpoint", &self.endpoint)
            .field("has_token", &self.token.is_some())
            .field("token_source", &self.token_source)
            .field("offline", &self.offline)
            .field("cache", &self.cache)
            .field("connections", &self.connections)
            .finish_non_exhaustive()
    }
}
