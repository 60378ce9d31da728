//! An open model, which ties the weights, the plan and the network together.

mod exclusive;
mod image_encoding;
mod images;
mod live;
mod loans;
mod open;
mod pass;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use waste_cache::{Lender, Stats};
use waste_format::{Container, GenerationConfig, Manifest};
use waste_io::{Access, AffinityGuard, CpuList};
use waste_kernels::Backend;
use waste_tokenizer::Tokenizer;

use self::exclusive::ExclusiveLock;
pub use self::image_encoding::ImageEncoding;
use self::live::LiveView;
use self::loans::PlanInputs;
use crate::gpu::Offload;
use crate::images::ImageEncoder;
use crate::network::{Network, Runtime};
use crate::options::CheckPolicy;
use crate::state::{Identity, Session, SessionLoan};
use crate::weights::banks::hotlist;
use crate::{Error, GpuStats, Plan, Profile, Result, Sampling};

/// A container's weights, with the threads and the memory to run them.
///
/// The weights never change, and the state of each sequence is in its [`Session`]. Threads may
/// share a model; their forward passes take turns. [`stats`](Self::stats),
/// [`profile`](Self::profile) and [`direct_io`](Self::direct_io) never wait: during a pass they
/// answer as of its start. No method that waits for a pass may be called from an [`Observer`](crate::Observer).
pub struct Model {
    container: Container,
    pub(crate) tokenizer: Option<Arc<Tokenizer>>,
    generation_config: GenerationConfig,
    /// The ids that end a text. A grammar ends its text with the first.
    pub(crate) eos_ids: Vec<u32>,
    plan: Plan,
    plan_inputs: PlanInputs,
    lender: Lender,
    live: LiveView,
    backend: Backend,
    cpus: Option<CpuList>,
    hotlist: PathBuf,
    read_timeout: Duration,
    pub(crate) access: Access,
    pub(crate) fingerprint: std::sync::OnceLock<[u8; 32]>,
    pub(crate) image_encoder: Option<ImageEncoder>,
    pub(crate) identity: Arc<Identity>,
    check_policy: CheckPolicy,
    /// The floats that a draft records for each of its tokens.
    pub(crate) replay_floats: usize,
    pub(crate) network: Network,
    pub(crate) runtime: Mutex<Runtime>,
    /// Warns of the page cache once, since some file systems refuse direct I/O only at a read.
    fallback: std::sync::Once,
    /// What the runtime last showed, for those who ask while a pass holds it.
    snapshot: Mutex<Snapshot>,
    /// It is dropped last, so that the memory is free before another process gets in.
    _lock: Option<ExclusiveLock>,
}

/// The figures that callers may ask for at any time.
#[derive(Clone)]
struct Snapshot {
    stats: Stats,
    /// The part of `stats` that comes from n-gram tables.
    row_stats: Stats,
    profile: Profile,
    gpu_stats: Option<GpuStats>,
    direct_io: bool,
}

impl Snapshot {
    fn of(runtime: &Runtime) -> Self {
        let Runtime { cache, trunk_stream, scratch, profiler, .. } = runtime;
        let direct_io = runtime.files().all(|file| file.is_direct());
        let mut stats = cache.stats();
        stats.bytes_read += trunk_stream.bytes_read();
        scratch.tables.iter().for_each(|tables| tables.add_stats(&mut stats));
        let mut row_stats = Stats::default();
        scratch.tables.iter().for_each(|tables| tables.add_stats(&mut row_stats));
        let gpu_stats = runtime.gpu.as_ref().map(Offload::stats);
        Self { stats, row_stats, profile: profiler.profile.clone(), gpu_stats, direct_io }
    }
}

impl Model {
    /// An empty session, or [`Error::OutOfMemory`]. The budget covers one of the whole context, or
    /// any number that stay within [`Plan::lendable_bytes`] together.
    pub fn session(&self) -> Result<Session> {
        let (context, vocab) = (self.plan.ctx, self.container.model().vocab);
        let bits = self.plan.kv_bits;
        let states = self.network.states(context, bits);
        let loan = SessionLoan::new(self.lender.clone(), self.plan.footprint());
        Session::new(self.identity.clone(), states, context, bits, vocab, loan)
    }

    /// Keeps the calling thread on the compute threads' CPUs while the result lives.
    pub(crate) fn bind(&self) -> Result<Option<AffinityGuard>> {
        Ok(self.cpus.as_ref().map(CpuList::bind_scoped).transpose()?)
    }

    pub(crate) fn check_own(&self, session: &Session) -> Result<()> {
        Arc::ptr_eq(&session.model, &self.identity).then_some(()).ok_or(Error::ForeignSession)
    }

    fn warn_of_fallback(&self, runtime: &Runtime) {
        let mut files = runtime.files();
        if let Some((file, cause)) = files.find_map(|file| Some((file, file.fallback()?))) {
            self.fallback.call_once(|| {
                let path = file.path().display();
                tracing::warn!(
                    "{path}: direct I/O was refused ({cause}); reading through the page cache"
                );
            });
        }
    }

    /// The container's tokenizer, or an error if it has none.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        let missing = || waste_tokenizer::Error::NoTokenizer { dir: self.dir().to_owned() }.into();
        self.tokenizer.as_deref().ok_or_else(missing)
    }

    /// Whether the model ends a text with this token.
    pub fn is_eos(&self, id: u32) -> bool {
        self.eos_ids.contains(&id)
    }

    /// How the model's makers would have it sample, by its `generation_config.json`. Without that
    /// file it is greedy. To change one value, call its setter on the result.
    pub fn sampling(&self) -> Sampling {
        let config = &self.generation_config;
        let sampling = Sampling::new()
            .temperature(config.temperature)
            .top_k(config.top_k)
            .top_p(config.top_p)
            .min_p(config.min_p)
            .typical_p(config.typical_p)
            .penalties(config.presence_penalty, config.frequency_penalty);
        match config.repetition_penalty {
            1.0 => sampling,
            // The file is written for `transformers`, whose penalty covers every token so far.
            penalty => sampling.repeat_penalty(penalty).repeat_last_n(usize::MAX),
        }
    }

    /// Adds biases under which no token that ends a text or a turn is chosen, unless a grammar allows
    /// no other. This is `ignore_eos` as llama.cpp has it. [`Generation::ignore_eos`](crate::Generation::ignore_eos)
    /// lets the model choose such a token, and goes on past it.
    pub fn ban_eos(&self, sampling: Sampling) -> Sampling {
        const BAN: f32 = -1e30;
        let chat = self.tokenizer().ok().and_then(|tokenizer| tokenizer.chat().ok());
        let ids = self.eos_ids.iter().chain(chat.map_or(&[][..], |chat| chat.stop_ids()));
        let known = ids.filter(|&&id| (id as usize) < self.manifest().model().vocab);
        known.fold(sampling, |sampling, &id| sampling.bias(id, BAN))
    }

    /// The container's folder.
    pub fn dir(&self) -> &Path {
        self.container.dir()
    }

    /// What the container holds.
    pub fn manifest(&self) -> &Manifest {
        self.container.manifest()
    }

    /// The memory plan in force.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The kernels in use.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// The number of compute threads.
    pub fn threads(&self) -> usize {
        self.plan.threads
    }

    /// Whether every expert, and every row of an n-gram table, is read past the page cache.
    pub fn direct_io(&self) -> bool {
        self.snapshot().direct_io
    }

    /// The expert cache's totals since the model was opened. The bytes read include those of a
    /// streamed trunk and of n-gram tables.
    pub fn stats(&self) -> Stats {
        self.snapshot().stats
    }

    /// Where the time of all forward passes has gone.
    pub fn profile(&self) -> Profile {
        self.snapshot().profile
    }

    /// What the [plan's GPU](Plan::gpu) has done, if there is one. During a pass it answers as of its start.
    pub fn gpu_stats(&self) -> Option<GpuStats> {
        self.snapshot().gpu_stats
    }

    fn snapshot(&self) -> Snapshot {
        let mut snapshot = self.snapshot.lock();
        // Reads on a guess still arrive after a pass.
        if let Some(runtime) = self.runtime.try_lock() {
            *snapshot = Snapshot::of(&runtime);
        }
        snapshot.clone()
    }

    /// Saves which experts are hot, so that the next open starts with them cached. It waits for a
    /// forward pass that is under way.
    pub fn save_hotlist(&self) -> Result<()> {
        let hotlist = self.runtime.lock().cache.hotlist();
        Ok(hotlist::save(&hotlist, &self.hotlist)?)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("dir", &self.dir())
            .field("plan", &self.plan)
            .finish_non_exhaustive()
    }
}
