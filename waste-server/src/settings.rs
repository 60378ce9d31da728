//! How a server behaves.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use waste_model::Sampling;
use waste_model::tokenizer::Effort;

/// Turns the model's sampling into the server's.
type AdjustSampling = Arc<dyn Fn(Sampling) -> Sampling + Send + Sync + RefUnwindSafe>;

/// The most replies of a batch that are computed together, however much memory there is.
const MAX_BATCH_REPLIES: usize = 1024;

/// How a [`Server`](crate::Server) behaves.
#[derive(Clone)]
#[must_use]
pub struct Settings {
    pub(crate) model_id: Option<String>,
    /// The API key's digest. All digests are equally long, so a comparison does not reveal its length.
    pub(crate) key_digest: Option<[u8; 32]>,
    pub(crate) origins: Vec<String>,
    pub(crate) max_tokens: usize,
    pub(crate) sampling: AdjustSampling,
    pub(crate) system: Option<String>,
    pub(crate) template_variables: Map<String, Value>,
    /// The thinking switch for a request that has none. `None` leaves it to the chat format.
    pub(crate) thinking: Option<bool>,
    /// The effort of a request that thinks and names none.
    pub(crate) effort: Option<Effort>,
    pub(crate) parallel: usize,
    /// What [`parallel`](Self::parallel) was given, which a batch may follow beyond a server's limit.
    asked_parallel: Option<usize>,
    pub(crate) queue: usize,
    /// Whether the replies are [a batch's](Self::for_batch).
    pub(crate) is_batch: bool,
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) state_limit: u64,
    pub(crate) state_memory: Option<u64>,
    pub(crate) keep_alive: Duration,
    pub(crate) log: bool,
    pub(crate) local_images: bool,
    pub(crate) parse_special: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            model_id: None,
            key_digest: None,
            origins: Vec::new(),
            max_tokens: 4096,
            sampling: Arc::new(|sampling| sampling),
            system: None,
            template_variables: Map::new(),
            thinking: None,
            effort: None,
            parallel: 8,
            asked_parallel: None,
            queue: 64,
            is_batch: false,
            state_dir: None,
            state_limit: 32 << 30,
            state_memory: None,
            keep_alive: Duration::from_secs(5),
            log: true,
            local_images: false,
            parse_special: false,
        }
    }
}

impl Settings {
    /// The model's name in responses; by default its folder's, without `.waste`.
    pub fn model_id(self, id: impl Into<String>) -> Self {
        Self { model_id: Some(id.into()), ..self }
    }

    /// Requires `Authorization: Bearer KEY` or `x-api-key: KEY` everywhere but at `/health` and for
    /// the web page's files.
    pub fn api_key(self, key: &str) -> Self {
        Self { key_digest: Some(Sha256::digest(key.trim()).into()), ..self }
    }

    /// Lets the web pages of an origin, such as `http://localhost:3000`, use the server. `*` allows all.
    ///
    /// A server on loopback with no key then also answers browsers under the origin's name, as it must
    /// behind a proxy. Otherwise it answers them only under `localhost` or an IP address.
    pub fn allow_origin(mut self, origin: &str) -> Self {
        self.origins.push(origin.trim_end_matches('/').into());
        self
    }

    /// Whether a request may name any image file that this process can read; off by default. Images
    /// need a model that is opened [with vision](waste_model::Options::vision).
    pub fn allow_local_images(self, allow: bool) -> Self {
        Self { local_images: allow, ..self }
    }

    /// Whether the names of control tokens in the text of a completion's prompt become those tokens,
    /// unless its request says otherwise; off by default. The messages of a chat always stay text.
    pub fn parse_special(self, parse: bool) -> Self {
        Self { parse_special: parse, ..self }
    }

    /// The most tokens in a reply whose request sets no limit; 4,096 by default.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: tokens.max(1), ..self }
    }

    /// Turns the [model's sampling](waste_model::Model::sampling) into the server's default, of which
    /// each field of a request overrides one value.
    ///
    /// ```
    /// let settings = waste_server::Settings::default().sampling(|model_s| model_s.min_p(0.05));
    /// ```
    pub fn sampling(
        self,
        adjust: impl Fn(Sampling) -> Sampling + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        Self { sampling: Arc::new(adjust), ..self }
    }

    /// The system text of a conversation that does not start with one of its own.
    pub fn system(self, text: impl Into<String>) -> Self {
        Self { system: Some(text.into()), ..self }
    }

    /// Variables for the model's Jinja template. Those of a request override them one by one.
    pub fn template_variables(self, variables: Map<String, Value>) -> Self {
        Self { template_variables: variables, ..self }
    }

    /// Whether a model thinks as its chat format has it, which is the default, or only when a request
    /// asks for that.
    pub fn thinking(self, thinking: bool) -> Self {
        Self { thinking: (!thinking).then_some(false), ..self }
    }

    /// Has a model that can think do so unless a request says otherwise, even if its chat format would
    /// not. The `effort` holds for requests that name none.
    pub fn always_think(self, effort: Option<Effort>) -> Self {
        Self { thinking: Some(true), effort, ..self }
    }

    /// The most replies that are computed together. A server takes from 1 to 64, and 8 by default. A
    /// batch takes up to 1,024, and by default as many as its memory holds.
    pub fn parallel(self, replies: usize) -> Self {
        Self { parallel: replies.clamp(1, 64), asked_parallel: Some(replies), ..self }
    }

    /// The most requests that wait in the queue, up to 4,096; 64 by default. Further ones get a 429.
    pub fn queue(self, requests: usize) -> Self {
        Self { queue: requests.min(4096), ..self }
    }

    /// Keeps checkpoints in this folder too, where they outlast the process.
    pub fn state_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { state_dir: Some(dir.into()), ..self }
    }

    /// The most bytes of checkpoints in that folder; 32 GiB by default.
    pub fn state_limit(self, bytes: u64) -> Self {
        Self { state_limit: bytes, ..self }
    }

    /// The bytes of the budget for checkpoints and for replies beyond the first. They are
    /// reserved. By default this is what the model has no use for, or a quarter of the budget above its
    /// floor if that is more. If the context [grows](waste_model::Plan::grows), that default is borrowed
    /// only as checkpoints fill it, and replies may borrow all that the expert cache can lend.
    pub fn state_memory(self, bytes: u64) -> Self {
        Self { state_memory: Some(bytes), ..self }
    }

    /// How long a response may be silent before a keep-alive is sent; 5 s by default.
    pub fn keep_alive(self, interval: Duration) -> Self {
        Self { keep_alive: interval.max(Duration::from_millis(1)), ..self }
    }

    /// Whether a line about each reply goes to [`tracing`]; on by default. It holds counts and
    /// times, and no text of the prompt or the reply.
    pub fn log(self, log: bool) -> Self {
        Self { log, ..self }
    }

    /// The same settings for a batch, where only the time until the last reply counts.
    ///
    /// The caller keeps the scheduler's queue full, as far as `Shared::limits` allows: up to
    /// `queue_slots` requests at a time, which hold up to `bytes(Purpose::Queue)` together. No memory
    /// is set aside for HTTP.
    pub(crate) fn for_batch(self) -> Self {
        let parallel = self.asked_parallel.unwrap_or(usize::MAX).clamp(1, MAX_BATCH_REPLIES);
        Self { is_batch: true, parallel, ..self }
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings").field("model_id", &self.model_id).finish_non_exhaustive()
    }
}
