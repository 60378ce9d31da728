//! Dividing a RAM budget between the trunk, the state, scratch memory and the expert cache.

mod advice;
mod context;
mod rows;
mod shares;
#[cfg(test)]
mod tests;

use std::path::Path;

use waste_format::Manifest;
use waste_io::Ram;
use waste_tokenizer::Tokenizer;

pub use self::advice::ContextAdvice;
use self::context::ContextLimits;
use self::shares::{MemoryDemand, TokenCount};
use crate::compute::MAX_DECODE_TOKENS;
use crate::gpu::{GpuDemand, GpuInputs};
use crate::network::{Architecture, Scratch};
use crate::options::CacheBonus;
use crate::state::Footprint;
use crate::weights::trunk::{self, Splits};
use crate::{Error, GpuChoice, GpuPlan, KvBits, Options, Result, Sampler, images};

const MAX_THREADS: usize = 1024;
/// The floor includes a batch of this many tokens.
const LEAST_BATCH: usize = 64;
/// No larger batch is chosen unless it is asked for.
const DEFAULT_LARGEST_BATCH: usize = 2048;
/// The floor includes this much for decoding an image, which holds most photographs.
const LEAST_DECODING_BYTES: u64 = 128 << 20;
/// Decoding the largest images takes this much.
const MOST_DECODING_BYTES: u64 = 1 << 30;
/// The program's code, its stacks and the allocator's slack.
const PROCESS_BYTES: u64 = 20 << 20;
/// Sessions may have this many memory mappings, of the 65,530 that Linux gives a process by default.
const SESSION_MAPPINGS: usize = 56_000;
/// They may reserve this many addresses, which is half of what a process has on x86-64.
const SESSION_ADDRESSES: u64 = 1 << 46;

/// How a model's memory is spent. Making one reads no weights and allocates nothing large.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// The most positions that a session holds: the context given, or else the longest that fits the
    /// budget beside the smallest expert cache.
    pub ctx: usize,
    /// Whether the context [grows](Options::context), so that its memory is the expert cache's until a
    /// session needs it.
    pub grows: bool,
    /// The positions that the floors count: the context given, or else 4,096 or the model's limit.
    pub floor_ctx: usize,
    /// The width of its attention caches.
    pub kv_bits: KvBits,
    /// The weights that every token needs. An embedding table that is not also the head is left out,
    /// and stays on disk. So is whatever a GPU holds in memory of its own.
    pub trunk_bytes: u64,
    /// One session of [`floor_ctx`](Self::floor_ctx) positions.
    pub state_bytes: u64,
    /// Working buffers for a small batch, codebooks, the tokenizer, the program itself and what
    /// the caller [reserves](Options::reserve).
    pub scratch_bytes: u64,
    /// The smallest expert cache: the experts of one token in two layers.
    pub min_expert_cache: u64,
    /// The sum of those four, which is the least budget that holds the whole trunk.
    pub floor_bytes: u64,
    /// The least budget if the trunk may [stream](Options::stream_trunk).
    pub streaming_floor_bytes: u64,
    /// The part of the trunk that every pass reads under this budget.
    pub streamed_bytes: u64,
    /// The floor plus three working sets, or plus all experts if that is less.
    pub recommended_bytes: u64,
    /// The experts of one token, counted for every layer.
    pub working_set_bytes: u64,
    /// The size of one expert, and of a slot of the cache. If layers differ, it is the largest.
    pub record_bytes: u64,
    /// The machine's RAM, or 0 if unknown.
    pub physical_ram_bytes: u64,
    /// That RAM within the limits set on this process, or 0 if unknown.
    pub usable_ram_bytes: u64,
    /// The budget given, or the one chosen.
    pub budget_bytes: u64,
    /// The expert cache under that budget, beside one empty session. `None` if the budget is below the
    /// floor.
    pub expert_cache_bytes: Option<u64>,
    /// What all sessions, images and other [loans](crate::Model::borrow) may take together within that
    /// budget. It includes all of the expert cache but its minimum.
    pub lendable_bytes: u64,
    /// The most positions in one batch under that budget.
    pub batch_tokens: usize,
    /// The most positions in a pass that checks a [draft](Options::drafts); 1 if there are none.
    pub draft_tokens: usize,
    /// The experts that a token uses in each layer.
    pub experts_per_token: usize,
    /// The compute threads.
    pub threads: usize,
    /// What lies between the floor and the budget given, or the most that would be chosen.
    pub spare_bytes: u64,
    /// The part of that which the model has no use for, even with every expert cached and the
    /// longest context.
    pub surplus_bytes: u64,
    /// The state that cannot rewind, which a [checkpoint](crate::Prefixes) has to copy. It is 0
    /// without recurrent layers, sliding windows and unfinished blocks.
    pub recurrent_bytes: u64,
    /// What each token of a [paused](crate::Segment::pausable) pass holds.
    pub paused_token_bytes: u64,
    /// What each position adds to a session, on average.
    pub position_bytes: u64,
    /// The vision tower and the memory for images, or 0 without a tower. It is part of
    /// [`scratch_bytes`](Self::scratch_bytes) only [with vision](Options::vision).
    pub vision_bytes: u64,
    /// The memory for decoding one image file, which grows with the budget.
    pub decoding_bytes: u64,
    /// The reader of n-gram tables with its smallest cache, or 0 without tables. It is part of
    /// [`scratch_bytes`](Self::scratch_bytes).
    pub row_reader_bytes: u64,
    /// The cache of their rows, which grows with the budget.
    pub row_cache_bytes: u64,
    /// The work of the [GPU](Options::gpu), if one is used. Its RAM for a small batch is part of
    /// [`scratch_bytes`](Self::scratch_bytes).
    pub gpu: Option<GpuPlan>,
    /// Why no GPU is used, if one was asked for.
    pub why_no_gpu: Option<String>,
    /// The positions whose embeddings fit beside a full session. With vision they are at least the floor's.
    pub(crate) image_positions: usize,
    pub(crate) cache_bonus: CacheBonus,
    may_stream: bool,
    limits: ContextLimits,
    /// Which of the [`Splits`] of the trunk is in force.
    pub(crate) kept_matrices: usize,
}

impl Plan {
    /// The plan for the container in `dir`, from its manifest and the sizes of its tokenizer files.
    pub fn for_container(dir: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let tokenizer = Tokenizer::memory_estimate(&dir);
        let manifest = Manifest::load(&dir)?;
        let tower = images::config(dir.as_ref(), &manifest, options)?;
        let options = &options.in_container(dir.as_ref());
        Self::new(&manifest, tokenizer, tower.as_ref(), options, Ram::detect())
    }

    /// The plan for a container that need not exist yet, with a typical tokenizer.
    pub fn for_manifest(manifest: &Manifest, options: &Options) -> Result<Self> {
        let tokenizer = typical_tokenizer_bytes(manifest);
        let tower = images::predicted_config(manifest, options);
        Self::new(manifest, tokenizer, tower.as_ref(), options, Ram::detect())
    }

    /// How far routers [prefer cached experts](Options::prefer_cached); 0 if they do not.
    pub fn prefer_cached(&self) -> f32 {
        self.cache_bonus.deviations()
    }

    pub(crate) fn new(
        manifest: &Manifest,
        tokenizer_bytes: u64,
        tower: Option<&waste_vision::Config>,
        options: &Options,
        ram: Ram,
    ) -> Result<Self> {
        let architecture = &Architecture::of(manifest)?;
        let (model, moe) = (manifest.model(), manifest.model().moe());
        let (limits, threads) = (ContextLimits::of(architecture, options)?, threads(options)?);
        let (footprint, floor_ctx) = (limits.footprint, limits.footprint.planned);
        let top_k = options.top_k(model)?;
        let record_bytes = manifest.record_layout().record_bytes() as u64;
        let records = |count: usize| record_bytes.saturating_mul(count as u64);
        let all_experts = records(model.moe_layers().count() * moe.experts);

        let state_bytes = footprint.bytes(floor_ctx);

        let largest =
            floor_ctx.min(if options.chunk > 0 { options.chunk } else { DEFAULT_LARGEST_BATCH });
        let smallest = largest.min(LEAST_BATCH);
        let (gpu, why_no_gpu) = match options.gpu.choice {
            None | Some(GpuChoice::Off) => (None, None),
            Some(_) => {
                let (viewed, batch_tokens) = (architecture.viewed_matrices(), [smallest, largest]);
                let prompt_tokens = MAX_DECODE_TOKENS + 1;
                let inputs = GpuInputs { viewed, batch_tokens, prompt_tokens, threads, top_k, ram };
                let found = GpuDemand::find(manifest, options, inputs)?;
                found.map_or_else(|reason| (None, Some(reason)), |gpu| (Some(gpu), None))
            }
        };
        let largest = gpu.as_ref().map_or(largest, GpuDemand::most_tokens);
        let on_card = gpu.as_ref().map_or(&[][..], GpuDemand::on_card);
        let (trunk_bytes, splits) =
            (trunk::trunk_bytes(manifest, on_card), Splits::of(manifest, on_card));
        let batch_bytes = |tokens| {
            Scratch::bytes(architecture, tokens, threads) as u64
                + rows::reader_bytes(manifest, tokens)
                + gpu.as_ref().map_or(0, |gpu| gpu.ram_bytes(tokens))
        };
        let [least_row_cache, most_row_cache] = rows::cache_bytes(manifest);
        let vision_bytes = tower.map_or(0, |tower| {
            images::tower_bytes(tower, manifest, floor_ctx, threads) + LEAST_DECODING_BYTES
        });
        let with_vision = u64::from(options.vision && tower.is_some());
        let scratch_bytes = sum([
            with_vision * vision_bytes,
            batch_bytes(smallest),
            least_row_cache,
            tokenizer_bytes,
            overhead(architecture, options),
            options.reserved,
        ]);
        let min_expert_cache = records(2 * top_k).min(all_experts);
        let floor = |trunk| sum([trunk, state_bytes, scratch_bytes, min_expert_cache]);
        let (floor_bytes, streaming_floor_bytes) =
            (floor(trunk_bytes), floor(splits.least_memory()));
        let working_set_bytes = records(top_k * model.layers.len());
        let useful =
            working_set_bytes.saturating_mul(3).min(records(moe.experts * model.layers.len()));

        let growth = |tokens| batch_bytes(tokens) - batch_bytes(smallest);
        let longest_draft = if options.no_drafts { 1 } else { smallest.min(MAX_DECODE_TOKENS) };
        let embeddings = |positions| with_vision * images::embedding_bytes(manifest, positions);
        let demand = MemoryDemand {
            context: TokenCount {
                least: floor_ctx,
                most: limits.longest,
                cost: &|positions| footprint.bytes(positions) - state_bytes,
            },
            narrowing_saves: limits.narrowing_saves,
            batch: TokenCount { least: smallest, most: largest, cost: &growth },
            batch_first: options.chunk > 0,
            draft: TokenCount {
                least: 1,
                most: longest_draft,
                cost: &|n| draft_bytes(architecture, n),
            },
            cache: all_experts
                .min(options.most_cache.unwrap_or(u64::MAX))
                .saturating_sub(min_expert_cache),
            decoding: with_vision * (MOST_DECODING_BYTES - LEAST_DECODING_BYTES),
            rows: most_row_cache - least_row_cache,
            working_set: working_set_bytes,
        };
        let more_images = embeddings(limits.longest - floor_ctx);
        let everything =
            sum([floor_bytes, demand.bytes(), demand.context.full_cost(), more_images]);
        let (ceiling, budget_bytes) = match options.budget {
            0 => {
                let ceiling = automatic_limit(ram).unwrap_or(floor_bytes.saturating_add(useful));
                (ceiling, everything.min(ceiling).max(streaming_floor_bytes))
            }
            given => (given, given),
        };
        let may_stream = options.stream_trunk || options.budget == 0;
        let (shares, split) = match budget_bytes.checked_sub(streaming_floor_bytes) {
            Some(spare) if may_stream && budget_bytes < floor_bytes => {
                demand.streaming(spare, &splits)
            }
            _ => {
                (demand.resident(budget_bytes.saturating_sub(floor_bytes)), splits.within(u64::MAX))
            }
        };
        let is_enough = budget_bytes >= floor(split.memory);
        let lendable_bytes = sum([state_bytes, embeddings(floor_ctx), shares.rest]);
        // Images past the floor's get only what the context leaves, so that text alone loses nothing.
        let ctx = demand.context.most_within(shares.rest);
        let images = TokenCount { least: 0, most: ctx, cost: &embeddings };
        let image_positions = images.most_within(lendable_bytes - footprint.bytes(ctx));
        let idle = if footprint.grows { lendable_bytes - footprint.bytes(0) } else { shares.rest };
        let expert_cache_bytes = is_enough
            .then(|| min_expert_cache + idle.min(demand.cache) / record_bytes * record_bytes);
        Ok(Self {
            ctx,
            grows: footprint.grows,
            floor_ctx,
            kv_bits: options.chosen_kv_bits(),
            trunk_bytes,
            state_bytes,
            scratch_bytes,
            min_expert_cache,
            floor_bytes,
            streaming_floor_bytes,
            streamed_bytes: split.streamed,
            recommended_bytes: floor_bytes.saturating_add(useful),
            working_set_bytes,
            record_bytes,
            physical_ram_bytes: ram.physical.unwrap_or(0),
            usable_ram_bytes: ram.usable.unwrap_or(0),
            budget_bytes,
            expert_cache_bytes,
            lendable_bytes,
            batch_tokens: shares.batch_tokens,
            draft_tokens: shares.draft_tokens,
            experts_per_token: top_k,
            cache_bonus: options.cache_bonus()?,
            threads,
            spare_bytes: ceiling.saturating_sub(floor_bytes),
            surplus_bytes: ceiling.saturating_sub(everything),
            recurrent_bytes: footprint.recurrent,
            paused_token_bytes: 4 * architecture.lasting_floats() as u64,
            position_bytes: footprint.position,
            vision_bytes,
            decoding_bytes: with_vision * LEAST_DECODING_BYTES + shares.decoding,
            row_reader_bytes: rows::reader_bytes(manifest, smallest) + least_row_cache,
            row_cache_bytes: least_row_cache + shares.rows,
            gpu: gpu.as_ref().map(|gpu| gpu.plan(shares.batch_tokens, split.streamed > 0)),
            why_no_gpu,
            image_positions,
            may_stream,
            limits,
            kept_matrices: split.kept,
        })
    }

    /// The most that is resident in a session of this many positions, which is what it borrows. If the
    /// context [grows](Self::grows) they may be any number, and otherwise they count up to the context.
    pub fn session_bytes(&self, positions: usize) -> u64 {
        self.limits.footprint.bytes(positions)
    }

    /// The most sessions that should exist at once, however short they are. Each reserves addresses
    /// for a whole context in a few mappings for each layer, and the system limits both.
    pub fn max_sessions(&self) -> usize {
        // A part has up to two mappings. Tokens, logits and a sampler have a few more.
        let by_mappings = SESSION_MAPPINGS / (2 * self.limits.footprint.parts + 8);
        let by_addresses = SESSION_ADDRESSES / self.session_bytes(self.ctx);
        (by_mappings as u64).min(by_addresses).max(1) as usize
    }

    pub(crate) fn footprint(&self) -> Footprint {
        self.limits.footprint
    }

    /// The floor that applies: the streaming one if the options allow that.
    pub fn least_budget(&self) -> u64 {
        if self.may_stream { self.streaming_floor_bytes } else { self.floor_bytes }
    }

    /// The bytes of the expert cache, or [`Error::Budget`] if the budget is below the floor.
    pub fn expert_cache(&self) -> Result<u64> {
        let (budget, floor, context) = (self.budget_bytes, self.least_budget(), self.floor_ctx);
        let may_stream = self.may_stream;
        self.expert_cache_bytes.ok_or(Error::Budget { budget, floor, context, may_stream })
    }

    /// The slots of the expert cache, or why the plan cannot be carried out.
    pub(crate) fn admit(&self, options: &Options, ram: Ram) -> Result<usize> {
        let (budget, floor, context) = (self.budget_bytes, self.least_budget(), self.floor_ctx);
        let cache = self.expert_cache()?;
        if let Some(available) = ram.available.filter(|&free| options.budget == 0 && free < floor) {
            return Err(Error::NotEnoughRam { available, floor, context });
        }
        if let Some(usable) = ram.usable.filter(|&usable| budget > cap(usable)) {
            tracing::warn!(
                "a budget of {} is over three quarters of the {} of usable RAM; if the system \
                 pages the cache out, a smaller budget is much faster",
                waste_io::format_size_down(budget),
                waste_io::format_size_down(usable),
            );
        }
        Ok((cache / self.record_bytes) as usize)
    }
}

/// The memory of a typical tokenizer with this model's vocabulary.
pub(crate) fn typical_tokenizer_bytes(manifest: &Manifest) -> u64 {
    (16 << 20) + 512 * manifest.model().vocab as u64
}

fn sum<const N: usize>(parts: [u64; N]) -> u64 {
    parts.into_iter().fold(0, u64::saturating_add)
}

fn cap(usable: u64) -> u64 {
    usable / 4 * 3
}

/// The largest automatic budget. It is at most three quarters of the usable RAM, and leaves a tenth of
/// the free RAM.
pub(crate) fn automatic_limit(ram: Ram) -> Option<u64> {
    [ram.usable.map(cap), ram.available.map(|free| free / 10 * 9)].into_iter().flatten().min()
}

/// The memory for drafts of up to `tokens`, each of which has its logits and its part of the replay log.
fn draft_bytes(architecture: &Architecture, tokens: usize) -> u64 {
    let floats = architecture.model.vocab + architecture.replay_floats();
    if tokens < 2 { 0 } else { (4 * tokens * floats) as u64 }
}

/// What is resident besides weights, state, the tokenizer and the buffers of a batch.
fn overhead(architecture: &Architecture, options: &Options) -> u64 {
    let manifest = architecture.manifest;
    let (model, layout) = (manifest.model(), manifest.record_layout());
    let (layers, experts) = (model.layers.len(), model.moe().experts);
    let viewers = 3 * architecture.expert_format.viewer_bytes();
    let descriptions = manifest.trunk().len() * 2048;

    let record_bytes = layout.record_bytes();
    let cache = waste_cache::Shape { layers, experts, record_bytes, slots: layers * experts };
    PROCESS_BYTES
        + (layers * viewers + descriptions) as u64
        + Sampler::memory_estimate(model.vocab)
        + manifest.codebook_bytes()
        + trunk::padding_bytes(manifest)
        + cache.bookkeeping_bytes()
        + options.cache.stack_bytes(record_bytes)
}

fn threads(options: &Options) -> Result<usize> {
    match (options.threads, &options.cpus) {
        (0, Some(cpus)) => Ok(cpus.cpus().len()),
        (0, None) => Ok(waste_io::default_threads()),
        (given @ ..=MAX_THREADS, _) => Ok(given),
        (given, _) => Err(Error::Option {
            name: "threads",
            reason: format!("{given} is more than the limit of {MAX_THREADS}"),
        }),
    }
}
