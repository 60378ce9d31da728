//! An open model.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use waste_cache::{ExpertCache, Hotlist, Stats};
use waste_format::{Container, Manifest};
use waste_io::{Access, AffinityGuard, CpuList, DirectFile, Ram};
use waste_kernels::{Backend, Engine};
use waste_tokenizer::Tokenizer;

use crate::banks::Banks;
use crate::exclusive::Claim;
use crate::images::{self, Eyes};
use crate::integrity::{CheckPolicy, Identity};
use crate::network::{Network, Runtime};
use crate::observer::{Progress, Stage};
use crate::profile::Clock;
use crate::scratch::{Needs, Scratch, is_granted};
use crate::trunk::{Feed, Splits, Streamed};
use crate::{Error, Logits, Observer, Options, Plan, Profile, Result, Segment, Session};

/// A container's weights, with the threads and the memory to run them.
///
/// The weights never change, and the state of each sequence is in its [`Session`]. Threads may
/// share a model; their forward passes take turns. [`stats`](Self::stats),
/// [`profile`](Self::profile) and [`direct_io`](Self::direct_io) never wait: during a pass they
/// answer as of its start. Nothing that takes a turn may be called from an [`Observer`].
pub struct Model {
    container: Container,
    pub(crate) tokenizer: Option<Arc<Tokenizer>>,
    plan: Plan,
    backend: Backend,
    cpus: Option<CpuList>,
    hotlist: PathBuf,
    read_timeout: Duration,
    pub(crate) access: Access,
    pub(crate) fingerprint: std::sync::OnceLock<[u8; 32]>,
    pub(crate) eyes: Option<Eyes>,
    pub(crate) identity: Arc<Identity>,
    check_policy: CheckPolicy,
    pub(crate) network: Network,
    pub(crate) runtime: Mutex<Runtime>,
    /// Warns of the page cache once, since some file systems refuse direct I/O only at a read.
    fallback: std::sync::Once,
    /// What the runtime last showed, for those who ask while a pass holds it.
    snapshot: Mutex<Snapshot>,
    /// Last, so that the memory is free before another process gets in.
    _claim: Option<Claim>,
}

#[derive(Clone)]
struct Snapshot {
    stats: Stats,
    profile: Profile,
    direct_io: bool,
}

impl Snapshot {
    fn of(Runtime { cache, feed, clock, .. }: &Runtime) -> Self {
        let direct_io = cache.source().all_files().all(|file| file.is_direct());
        let mut stats = cache.stats();
        stats.bytes_read += feed.bytes_read();
        Self { stats, profile: clock.profile.clone(), direct_io }
    }
}

impl Model {
    /// Opens the container in `dir`, and reads its trunk.
    pub fn open(dir: impl AsRef<Path>, options: &Options) -> Result<Self> {
        Self::open_with(dir, options, &mut ())
    }

    /// As [`open`](Self::open), with an observer that sees the progress and may cancel.
    pub fn open_with(
        dir: impl AsRef<Path>,
        options: &Options,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let (dir, ram) = (dir.as_ref(), Ram::detect());
        let container = Container::open(dir)?;
        let claim = if options.exclusive { Claim::take(dir)? } else { None };
        let (manifest, tokenizer_bytes) = (container.manifest(), Tokenizer::memory_estimate(dir));
        let tower = images::config(dir, manifest, options)?;
        let plan = Plan::new(manifest, tokenizer_bytes, tower.as_ref(), options, ram)?;
        let tower = tower.filter(|_| options.vision);
        let slots = plan.admit(options, ram)?;
        let tokenizer = open_tokenizer(&container)?.map(Arc::new);
        let (access, layers) = (options.access(), container.model().layers.len());
        let banks = Banks::open(&container, options)?;
        let streamed = Splits::of(manifest).streamed(plan.kept_matrices, layers);
        let streamed: Vec<_> = streamed.into_iter().map(Streamed::new).collect();
        let trunk = || DirectFile::open(container.trunk_path(), access);
        let feed = Feed::start(trunk()?, &streamed, banks.drives.clone(), options)?;
        let mut runtime = start(&container, (banks, feed), slots, &plan, tower.as_ref(), options)?;

        let check_policy = options.check_policy();
        let network = Network::load(&container, &trunk()?, &streamed, check_policy, observer)?;
        if options.lock_trunk
            && let Err(error) = network.trunk.lock()
        {
            tracing::warn!("the trunk is not locked in RAM: {error}");
        }
        let hotlist = options.hotlist.clone().unwrap_or_else(|| dir.join(Hotlist::FILE_NAME));
        warm(&mut runtime.cache, &hotlist, observer)?;

        let model = Self {
            container,
            tokenizer,
            plan,
            backend: runtime.engine.backend(),
            cpus: options.cpus.clone(),
            hotlist,
            read_timeout: options.timeout(),
            access,
            fingerprint: Default::default(),
            eyes: tower.map(Eyes::new),
            identity: Arc::default(),
            check_policy,
            network,
            snapshot: Mutex::new(Snapshot::of(&runtime)),
            _claim: claim,
            runtime: Mutex::new(runtime),
            fallback: std::sync::Once::new(),
        };
        model.warn_of_fallback(&model.runtime.lock());
        Ok(model)
    }

    /// An empty session, or [`Error::OutOfMemory`]. The budget covers one; see [`Plan::state_bytes`].
    pub fn session(&self) -> Result<Session> {
        let (context, vocab) = (self.plan.ctx, self.container.model().vocab);
        Session::new(self.identity.clone(), self.network.states(context), context, vocab)
    }

    /// Appends `tokens` to `session`, and returns the logits after the last.
    ///
    /// On failure the session is as it was.
    pub fn eval<'s>(
        &self,
        session: &'s mut Session,
        tokens: &[u32],
        observer: &mut dyn Observer,
    ) -> Result<&'s [f32]> {
        self.forward(&mut [Segment::new(session, tokens)], observer)?;
        Ok(session.logits().expect("a segment keeps its last logits by default"))
    }

    /// Appends each segment's tokens to its session, in batches that read each weight once.
    ///
    /// On failure every session is as it was. A pass allocates nothing, unless it is
    /// [paused](Segment::pausable).
    pub fn forward(&self, segments: &mut [Segment], observer: &mut dyn Observer) -> Result<()> {
        self.attempt(segments, observer)?;
        segments.iter_mut().for_each(Segment::commit);
        Ok(())
    }

    /// A pass whose tokens stay tentative.
    pub(crate) fn attempt(
        &self,
        segments: &mut [Segment],
        observer: &mut dyn Observer,
    ) -> Result<()> {
        segments.iter().try_for_each(|segment| self.admit(segment))?;
        if segments.is_empty() {
            return Ok(());
        }
        let _bound = self.bind()?;
        let mut runtime = self.runtime.lock();
        let mut pass = self.network.forward(&mut runtime, segments, observer);
        // A drive that fails is replaced within the read, but one that hangs shows only here.
        if matches!(pass, Err(Error::Expert { .. }))
            && runtime.cache.source().drop_silent(self.read_timeout / 2)
            && self.can_repeat(segments)
        {
            pass = self.network.forward(&mut runtime, segments, observer);
        }
        *self.snapshot.lock() = Snapshot::of(&runtime);
        self.warn_of_fallback(&runtime);
        if self.shows_unchecked_damage(&runtime, &pass) {
            self.identity.note_damage();
        }
        pass
    }

    /// Whether a pass has shown that weights which earlier passes used unchecked are not sound.
    fn shows_unchecked_damage(&self, runtime: &Runtime, pass: &Result<()>) -> bool {
        let is_not_finite = matches!(pass, Err(Error::NotFinite { .. } | Error::Tensor { .. }));
        match self.check_policy {
            CheckPolicy::Never => is_not_finite || runtime.cache.source().has_found_damage(),
            _ => is_not_finite && self.manifest().trunk().iter().any(|entry| entry.crc.is_none()),
        }
    }

    /// Whether a pass that failed in a layer has given out no logits, and left nothing used up.
    fn can_repeat(&self, segments: &[Segment]) -> bool {
        let tokens: usize = segments.iter().map(|segment| segment.tokens.len()).sum();
        let is_silent = |s: &Segment| s.logits != Logits::All || tokens <= self.plan.batch_tokens;
        segments.iter().all(|segment| segment.tape.is_none() && is_silent(segment))
    }

    /// Commits the first `tokens` of a draft of `count`, and the `logits` after them.
    pub(crate) fn keep(
        &self,
        session: &mut Session,
        tokens: &[u32],
        count: usize,
        tape: &[f32],
        logits: &[f32],
    ) {
        if tokens.len() < count {
            // The pass itself has shown that binding works.
            let _bound = self.bind();
            self.network.take_back(&mut self.runtime.lock(), session, tape, [tokens.len(), count]);
        }
        session.next_logits.copy_from_slice(logits);
        session.commit(tokens, Logits::Last);
    }

    /// Keeps the calling thread on the compute threads' CPUs while the result lives.
    pub(crate) fn bind(&self) -> Result<Option<AffinityGuard>> {
        Ok(self.cpus.as_ref().map(CpuList::bind_scoped).transpose()?)
    }

    pub(crate) fn check_own(&self, session: &Session) -> Result<()> {
        Arc::ptr_eq(&session.model, &self.identity).then_some(()).ok_or(Error::ForeignSession)
    }

    fn admit(&self, Segment { session, tokens, .. }: &Segment) -> Result<()> {
        let vocab = self.container.model().vocab;
        self.check_own(session)?;
        if tokens.is_empty() {
            Err(Error::EmptyPrompt)
        } else if tokens.len() > session.room() {
            Err(Error::ContextFull {
                needed: tokens.len(),
                room: session.room(),
                context: self.plan.ctx,
            })
        } else if let Some(&id) = tokens.iter().find(|&&id| id as usize >= vocab) {
            Err(Error::UnknownToken { id, vocab })
        } else {
            Ok(())
        }
    }

    fn warn_of_fallback(&self, runtime: &Runtime) {
        let mut files = runtime.cache.source().all_files();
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
        self.eos_ids().any(|eos| eos == id)
    }

    /// Those that the config names, or else the tokenizer's.
    pub(crate) fn eos_ids(&self) -> impl Iterator<Item = u32> {
        let named = &self.container.model().eos_ids;
        let fallback = self.tokenizer.as_ref().filter(|_| named.is_empty());
        named.iter().copied().chain(fallback.and_then(|tokenizer| tokenizer.eos_id()))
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

    /// Whether every expert is read past the page cache.
    pub fn direct_io(&self) -> bool {
        self.snapshot().direct_io
    }

    /// The expert cache's totals since the model was opened. The bytes read include those of a
    /// streamed trunk.
    pub fn stats(&self) -> Stats {
        self.snapshot().stats
    }

    /// Where the time of all forward passes has gone.
    pub fn profile(&self) -> Profile {
        self.snapshot().profile
    }

    fn snapshot(&self) -> Snapshot {
        let mut snapshot = self.snapshot.lock();
        // Reads on a guess still arrive after a pass.
        if let Some(runtime) = self.runtime.try_lock() {
            *snapshot = Snapshot::of(&runtime);
        }
        snapshot.clone()
    }

    /// Saves which experts are hot, so that the next open starts with them cached. It takes a
    /// turn, as a pass does.
    pub fn save_hotlist(&self) -> Result<()> {
        let hotlist = self.runtime.lock().cache.hotlist();
        Ok(crate::hotlist::save(&hotlist, &self.hotlist)?)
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

/// The container's tokenizer, if it has one.
fn open_tokenizer(container: &Container) -> Result<Option<Tokenizer>> {
    let mut tokenizer = match Tokenizer::open(container.dir()) {
        Err(waste_tokenizer::Error::NoTokenizer { .. }) => return Ok(None),
        other => other?,
    };
    tokenizer.check_fit(container.model().vocab)?;
    if let Some(path) = container.manifest().missing_chat_file(container.dir()) {
        if tokenizer.chat().is_ok() {
            tracing::warn!("{}: missing; using the container's other chat format", path.display());
        }
        tokenizer.report_missing_chat_format(path);
    }
    Ok(Some(tokenizer))
}

/// Starts the threads and reserves the memory. None of it is resident yet.
fn start(
    container: &Container,
    (banks, feed): (Banks, Feed),
    slots: usize,
    plan: &Plan,
    tower: Option<&waste_vision::Config>,
    options: &Options,
) -> Result<Runtime> {
    let model = container.model();
    let (layers, experts) = (model.layers.len(), model.moe().experts);
    let shape =
        waste_cache::Shape { layers, experts, record_bytes: plan.record_bytes as usize, slots };
    let cache = banks.into_cache(shape, options.cache.clone().timeout(options.timeout()))?;
    if let Some(error) = cache.lock_error() {
        tracing::warn!("the expert cache is not locked in RAM: {error}");
    }

    // Binding this thread for a moment shows that the others can be bound.
    drop(options.cpus.as_ref().map(CpuList::bind_scoped).transpose()?);
    let cpus = options.cpus.clone();
    let bind = move |_| {
        if let Some(Err(error)) = cpus.as_ref().map(CpuList::bind) {
            tracing::warn!("a compute thread is not bound: {error}");
        }
    };
    let mut needs = Needs::of(container.manifest(), plan.batch_tokens);
    if let Some(sizes) = tower.map(waste_vision::Config::engine_sizes) {
        needs.worker(sizes.worker_floats, sizes.worker_operand_bytes);
        needs.engine.operand_bytes = needs.engine.operand_bytes.max(sizes.operand_bytes);
    }
    let backend = options.backend.unwrap_or_else(Backend::best);
    let batch = plan.batch_tokens;
    let refused = || Error::OutOfMemory { what: format!("a batch of {batch} positions") };
    let scratch =
        Scratch::new(model, &needs).filter(|_| is_granted(needs.engine.memory(plan.threads)));
    let mut scratch = scratch.ok_or_else(refused)?;
    scratch.moe.top_k = plan.experts_per_token;
    Ok(Runtime {
        scratch,
        feed,
        engine: Engine::new(backend, plan.threads, needs.engine, bind)
            .map_err(|cause| waste_io::Error::Spawn { cause })?,
        cache,
        pieces: Vec::with_capacity(plan.batch_tokens),
        clock: Clock::new(),
        precision: options.precision,
        batch_tokens: plan.batch_tokens,
    })
}

/// A hotlist changes only the speed, so a bad one is passed over.
fn warm(cache: &mut ExpertCache<Banks>, path: &Path, observer: &mut dyn Observer) -> Result<()> {
    let hotlist = Hotlist::load(path).unwrap_or_else(|error| {
        if error.cause.kind() != std::io::ErrorKind::NotFound {
            tracing::warn!("{error}; starting with an empty cache");
        }
        Hotlist::default()
    });
    let mut flow = std::ops::ControlFlow::Continue(());
    cache.warm(&hotlist, |done, total| {
        flow = observer.progress(Progress {
            stage: Stage::Warming,
            done: done as u64,
            total: total as u64,
        });
        flow
    });
    flow.continue_value().ok_or(Error::Cancelled)
}
