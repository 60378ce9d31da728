//! Opening a model: planning its memory, starting its threads and reading its trunk.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use waste_cache::{ExpertCache, Hotlist};
use waste_format::{Container, GenerationConfig};
use waste_io::{CpuList, DirectFile, Ram};
use waste_kernels::{Backend, Engine};
use waste_tokenizer::Tokenizer;

use super::exclusive::ExclusiveLock;
use super::loans::PlanInputs;
use super::{Model, Snapshot};
use crate::compute::{Profiler, is_granted};
use crate::gpu::Offload;
use crate::images::{self, ImageEncoder};
use crate::network::{Architecture, Network, Runtime, Scratch};
use crate::observer::{Progress, Stage};
use crate::state::Identity;
use crate::weights::banks::Banks;
use crate::weights::tables::TableReader;
use crate::weights::trunk::{Splits, StreamedLayer, TrunkStream};
use crate::{Error, GpuChoice, Observer, Options, Plan, Result};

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
        let (container, options) = (Container::open(dir)?, &options.in_container(dir));
        let lock = if options.exclusive { ExclusiveLock::take(dir)? } else { None };
        let (manifest, tokenizer_bytes) = (container.manifest(), Tokenizer::memory_estimate(dir));
        let tower = images::config(dir, manifest, options)?;
        let plan = Plan::new(manifest, tokenizer_bytes, tower.as_ref(), options, ram)?;
        let tower = tower.filter(|_| options.vision);
        let slots = plan.admit(options, ram)?;
        let gpu = match start_gpu(&container, &plan, options, observer)? {
            Ok(gpu) => gpu,
            Err(reason) => {
                tracing::warn!("using the CPU alone: {reason}");
                // The budget may have counted on the card's memory.
                let options = options.clone().gpu(GpuChoice::Off).stream_trunk(true);
                let mut model = Self::open_with(dir, &options, observer)?;
                model.plan.why_no_gpu = Some(reason);
                return Ok(model);
            }
        };
        let (on_gpu, on_card) =
            plan.gpu.as_ref().map(|gpu| (&gpu.held[..], gpu.on_card())).unwrap_or_default();
        let tokenizer = open_tokenizer(&container)?.map(Arc::new);
        let generation_config = GenerationConfig::read(dir)?;
        let eos_ids = eos_ids(&container, &generation_config, tokenizer.as_deref());
        let (access, layers) = (options.access(), container.model().layers.len());
        let architecture = Architecture::of(manifest)?;
        let streamed = Splits::of(manifest, on_card).streamed(plan.kept_matrices, layers);
        let streamed: Vec<_> = streamed.into_iter().map(StreamedLayer::new).collect();
        let trunk = || DirectFile::open(container.trunk_path(), access);
        let banks = Banks::open(&container, options)?;
        let trunk_stream = TrunkStream::start(trunk()?, &streamed, banks.drives.clone(), options)?;
        let mut cache = start_cache(banks, &architecture, slots, options)?;
        let spare_cache = plan.expert_cache()? - plan.min_expert_cache;
        let least_slots = (plan.min_expert_cache / plan.record_bytes) as usize;
        let reserved = options.lent_reserve.min(options.reserved);
        let lender = cache.lender(plan.lendable_bytes - spare_cache + reserved, least_slots);
        let (engine, mut scratch) = start_compute(&architecture, &plan, tower.as_ref(), options)?;
        let row_cache = plan.row_cache_bytes as usize;
        scratch.tables = TableReader::open(&container, plan.batch_tokens, row_cache, options)?;
        let mut runtime = Runtime {
            engine,
            gpu,
            cache,
            trunk_stream,
            scratch,
            spans: Vec::with_capacity(plan.batch_tokens),
            profiler: Profiler::new(),
            precision: options.precision,
            batch_tokens: plan.batch_tokens,
        };

        let check_policy = options.check_policy();
        let network = Network::load(
            &container,
            &architecture,
            &trunk()?,
            &streamed,
            on_gpu,
            check_policy,
            observer,
        )?;
        if options.lock_trunk
            && let Err(error) = network.trunk.lock()
        {
            tracing::warn!("the trunk is not locked in RAM: {error}");
        }
        let hotlist = options.hotlist.clone().unwrap_or_else(|| dir.join(Hotlist::FILE_NAME));
        warm(&mut runtime.cache, &hotlist, observer)?;

        let replay_floats = architecture.replay_floats();
        let choices = architecture.choices();
        drop(architecture);
        let identity = Identity::new(plan.batch_tokens, plan.paused_token_bytes as usize, choices);
        let model = Self {
            container,
            replay_floats,
            tokenizer,
            generation_config,
            eos_ids,
            plan,
            plan_inputs: PlanInputs { options: options.clone(), tokenizer_bytes, ram },
            lender,
            live: super::LiveView::of(&runtime),
            backend: runtime.engine.backend(),
            cpus: options.cpus.clone(),
            hotlist,
            read_timeout: options.timeout(),
            access,
            fingerprint: Default::default(),
            image_encoder: tower.map(ImageEncoder::new),
            identity: identity.into(),
            check_policy,
            network,
            snapshot: Mutex::new(Snapshot::of(&runtime)),
            _lock: lock,
            runtime: Mutex::new(runtime),
            fallback: std::sync::Once::new(),
        };
        model.warn_of_fallback(&model.runtime.lock());
        Ok(model)
    }
}

/// Starts the plan's GPU if it has one, or gives the reason why that has failed.
fn start_gpu(
    container: &Container,
    plan: &Plan,
    options: &Options,
    observer: &mut dyn Observer,
) -> Result<Result<Option<Offload>, String>> {
    if let Some(reason) = &plan.why_no_gpu {
        tracing::info!("using the CPU alone: {reason}");
    }
    let Some(gpu) = &plan.gpu else { return Ok(Ok(None)) };
    if !gpu.left_to_cpu.is_empty() {
        tracing::warn!(
            "the GPU cannot multiply {}, which stay on the CPU",
            gpu.left_to_cpu.join(" or ")
        );
    }
    Ok(Offload::start(container, plan, gpu, options, observer)?.map(Some))
}

/// The container's tokenizer, if it has one.
fn open_tokenizer(container: &Container) -> Result<Option<Tokenizer>> {
    let mut tokenizer = match Tokenizer::open(container.dir()) {
        Err(waste_tokenizer::Error::NoTokenizer { .. }) => return Ok(None),
        other => other?,
    };
    // A tokenizer whose checksum was recorded is this model's, however many rows it leaves unused.
    let is_own = container.manifest().has_side_file("tokenizer.json");
    let rows = container.model().vocab;
    tokenizer.check_fit(if is_own { rows.min(tokenizer.vocab_size()) } else { rows })?;
    if let Some(path) = container.manifest().missing_chat_file(container.dir()) {
        if tokenizer.chat().is_ok() {
            tracing::warn!("{}: missing; using the container's other chat format", path.display());
        }
        tokenizer.report_missing_chat_format(path);
    }
    Ok(Some(tokenizer))
}

/// The ids that end a text: those of `generation_config.json`, those that end a turn in the model's
/// dialect, and those of its config or, if that has none, of its tokenizer.
fn eos_ids(
    container: &Container,
    config: &GenerationConfig,
    tokenizer: Option<&Tokenizer>,
) -> Vec<u32> {
    let named = &container.model().eos_ids;
    let fallback = tokenizer.filter(|_| named.is_empty()).and_then(Tokenizer::eos_id);
    let of_dialect = tokenizer.map_or(&[][..], Tokenizer::end_of_turn_ids);
    let mut ids = Vec::new();
    for id in config.eos_ids.iter().chain(of_dialect).chain(named).copied().chain(fallback) {
        if !ids.contains(&id) {
            ids.push(id);
        }
    }
    ids
}

/// Starts the reader threads, and reserves a cache of `slots` experts. None of it is resident yet.
fn start_cache(
    banks: Banks,
    architecture: &Architecture,
    slots: usize,
    options: &Options,
) -> Result<ExpertCache<Banks>> {
    let (layers, experts) = (architecture.layers.len(), architecture.model.moe().experts);
    let record_bytes = architecture.manifest.record_layout().record_bytes();
    let shape = waste_cache::Shape { layers, experts, record_bytes, slots };
    let cache = banks.into_cache(shape, options.cache.clone().timeout(options.timeout()))?;
    if let Some(error) = cache.lock_error() {
        tracing::warn!("the expert cache is not locked in RAM: {error}");
    }
    Ok(cache)
}

/// Starts the compute threads, and reserves the scratch memory. None of it is resident yet.
fn start_compute(
    architecture: &Architecture,
    plan: &Plan,
    tower: Option<&waste_vision::Config>,
    options: &Options,
) -> Result<(Engine, Scratch)> {
    // Binding this thread for a moment shows that the others can be bound.
    drop(options.cpus.as_ref().map(CpuList::bind_scoped).transpose()?);
    let cpus = options.cpus.clone();
    let bind = move |_| {
        if let Some(Err(error)) = cpus.as_ref().map(CpuList::bind) {
            tracing::warn!("a compute thread is not bound: {error}");
        }
    };
    let mut sizes = Scratch::sizes(architecture, plan.batch_tokens);
    if let Some(tower) = tower.map(waste_vision::Config::engine_sizes) {
        sizes.worker(tower.worker_floats, tower.worker_operand_bytes);
        sizes.engine.operand_bytes = sizes.engine.operand_bytes.max(tower.operand_bytes);
    }
    let backend = options.backend.unwrap_or_else(Backend::best);
    let batch = plan.batch_tokens;
    let refused = || Error::OutOfMemory { what: format!("a batch of {batch} positions") };
    let scratch = Scratch::new(architecture, &sizes)
        .filter(|_| is_granted(sizes.engine.memory(plan.threads)));
    let mut scratch = scratch.ok_or_else(refused)?;
    scratch.moe.top_k = plan.experts_per_token;
    scratch.moe.preference.deviations = plan.prefer_cached();
    let engine = Engine::new(backend, plan.threads, sizes.engine, bind);
    Ok((engine.map_err(|cause| waste_io::Error::Spawn { cause })?, scratch))
}

/// Fills the cache with the experts of the hotlist at `path`.
///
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
