//! How a model is opened.

pub(crate) mod gpu;
mod variables;

use std::path::PathBuf;
use std::time::Duration;

use waste_cache::Policy;
use waste_format::model as spec;
use waste_io::{Access, CpuList};
use waste_kernels::{Backend, KvBits};

pub use self::gpu::GpuChoice;
use crate::{Error, Result};

/// How much rounding the kernels may do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Activations and tables are rounded to integers, which costs far less accuracy than storing
    /// the weights in a few bits does.
    #[default]
    Fast,
    /// Everything is computed in `f32`.
    Exact,
}

/// When weights in an unchanged file are compared with their checksums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CheckPolicy {
    Never,
    FirstRead,
    EveryRead,
}

/// The bonus of cached experts, in thousandths of a standard deviation, as stored state names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CacheBonus(pub u16);

impl CacheBonus {
    pub const OFF: Self = Self(0);

    pub fn deviations(self) -> f32 {
        f32::from(self.0) / 1000.0
    }
}

/// How a model is opened.
///
/// Only [`precision`](Self::precision), [`kv_bits`](Self::kv_bits), [`backend`](Self::backend),
/// [`chunk`](Self::chunk) and the work that goes to a [`gpu`](Self::gpu) can change a logit, and only by
/// rounding. The others leave every bit as
/// it is, except that [`max_patches`](Self::max_patches) changes what is seen of an image, and
/// [`experts_per_token`](Self::experts_per_token) and [`prefer_cached`](Self::prefer_cached) what is
/// used of the model.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) budget: u64,
    pub(crate) reserved: u64,
    pub(crate) lent_reserve: u64,
    pub(crate) exclusive: bool,
    pub(crate) context: usize,
    pub(crate) threads: usize,
    pub(crate) cpus: Option<CpuList>,
    pub(crate) backend: Option<Backend>,
    pub(crate) precision: Precision,
    kv_bits: Option<KvBits>,
    pub(crate) chunk: usize,
    pub(crate) buffered: bool,
    pub(crate) verify: bool,
    skip_checks: bool,
    pub(crate) cache: waste_cache::Options,
    pub(crate) lock_trunk: bool,
    pub(crate) hotlist: Option<PathBuf>,
    pub(crate) vision: bool,
    pub(crate) max_patches: Option<usize>,
    pub(crate) stream_trunk: bool,
    pub(crate) mirrors: Vec<PathBuf>,
    pub(crate) no_drafts: bool,
    experts_per_token: usize,
    prefer_cached: f32,
    read_timeout: Option<Duration>,
    pub(crate) read_limit: u64,
    pub(crate) most_cache: Option<u64>,
    pub(crate) gpu: gpu::GpuOptions,
}

impl Options {
    /// The ceiling on the process's resident memory, in bytes, with one session.
    ///
    /// The default, 0, takes what the model can use, within three quarters of the usable RAM and
    /// within what is free. If that is below the floor, it [streams the trunk](Self::stream_trunk).
    pub fn budget(self, bytes: u64) -> Self {
        Self { budget: bytes, ..self }
    }

    /// Whether a budget may be as low as [`Plan::streaming_floor_bytes`](crate::Plan), so that every
    /// pass reads the part of the trunk that does not fit; off by default.
    pub fn stream_trunk(self, stream_trunk: bool) -> Self {
        Self { stream_trunk, ..self }
    }

    /// Adds a folder on another drive with copies of some or all of the banks. Reads are shared out
    /// by each drive's speed. One that differs from the container or fails is dropped with a warning.
    pub fn mirror(mut self, dir: impl Into<PathBuf>) -> Self {
        self.mirrors.push(dir.into());
        Self { cache: self.cache.drives(1 + self.mirrors.len()), ..self }
    }

    /// Whether replies are [drafted](crate::Drafter) where that pays; on by default.
    pub fn drafts(self, drafts: bool) -> Self {
        Self { no_drafts: !drafts, ..self }
    }

    /// Runs only a token's best experts, which reads less and gives worse answers. The default, 0, is
    /// as many as the model was trained with. A hash router runs the first experts of the token's row.
    pub fn experts_per_token(self, experts_per_token: usize) -> Self {
        Self { experts_per_token, ..self }
    }

    /// Lets a router's near ties go to experts that are already cached, which reads less and gives worse
    /// answers. **The output then depends on the cache**, and so differs from run to run.
    ///
    /// For the choice alone, a cached expert gains so many standard deviations of the token's router
    /// scores: from 0.001 to 10, to three decimals. The default, 0, is off. A token's best two experts
    /// always stay. Hash routers, and batches that read every expert anyway, are left as they are.
    pub fn prefer_cached(self, deviations: f32) -> Self {
        Self { prefer_cached: deviations, ..self }
    }

    /// Bytes of the budget that the caller keeps for data of its own. They raise the floor.
    pub fn reserve(self, bytes: u64) -> Self {
        Self { reserved: bytes, ..self }
    }

    /// How many of the [reserved](Self::reserve) bytes are for further sessions and other
    /// [loans](crate::Model::borrow). Those use them before they shrink the expert cache, and may
    /// exceed [`Plan::lendable_bytes`](crate::Plan::lendable_bytes) by as much.
    pub fn lend_reserved(self, bytes: u64) -> Self {
        Self { lent_reserve: bytes, ..self }
    }

    /// Whether to fail with [`Error::Busy`](crate::Error::Busy) if another process has the container
    /// open with this option; off by default.
    ///
    /// It is an advisory `flock` on the folder, which the models of one process share. Where there
    /// are no such locks, as on Windows, the model opens without one.
    pub fn exclusive(self, exclusive: bool) -> Self {
        Self { exclusive, ..self }
    }

    /// The positions that a session holds, prompt and output together. Their memory is set aside.
    ///
    /// With the default, 0, the context grows: a session may reach the model's trained length, as far
    /// as the budget allows, and borrows its memory from the expert cache as it needs it.
    /// [`Plan::ctx`](crate::Plan::ctx) says how far that is.
    pub fn context(self, positions: usize) -> Self {
        Self { context: positions, ..self }
    }

    /// Compute threads, up to 1,024. The default, 0, is one for each of [`cpus`](Self::cpus), or
    /// else for each physical performance core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Binds the compute threads to these CPUs, and the calling thread too during a forward pass.
    pub fn cpus(self, cpus: CpuList) -> Self {
        Self { cpus: Some(cpus), ..self }
    }

    /// The kernels to use; by default the fastest that the CPU has.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// How much the kernels may round.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The width of every attention cache. By default it is 16 bits at fast precision and 32 at exact,
    /// whatever the budget. Recurrent states are always `f32`.
    pub fn kv_bits(self, bits: KvBits) -> Self {
        Self { kv_bits: Some(bits), ..self }
    }

    /// The most positions in one batch. The default, 0, is as many as the budget allows. A batch of
    /// more than 4,096 needs a [context](Self::context) that is given.
    pub fn chunk(self, positions: usize) -> Self {
        Self { chunk: positions, ..self }
    }

    /// Whether the plan makes room for images, if the model has a vision tower; off by default. The
    /// tower is loaded only for the first image.
    pub fn vision(self, vision: bool) -> Self {
        Self { vision, ..self }
    }

    /// The patches that a larger image is shrunk to; by default as `vision.json` says. Four of them
    /// take one position.
    pub fn max_patches(self, patches: usize) -> Self {
        Self { max_patches: Some(patches), ..self }
    }

    /// Whether reads bypass the page cache where they can; on by default.
    pub fn direct_io(self, direct: bool) -> Self {
        Self { buffered: !direct, ..self }
    }

    /// Whether weights are compared with their checksums on every read; off by default.
    ///
    /// Without it, each expert and each part of the trunk that stays on disk is checked the first
    /// time that it is read, and on every read once its file has changed.
    pub fn verify(self, verify: bool) -> Self {
        Self { verify, ..self }
    }

    /// Whether to leave out the checks of first reads, so that damaged weights may be used; off by
    /// default. [`verify`](Self::verify) outranks it.
    ///
    /// What is read while the model opens is still checked, and so are mirrors and changed files.
    pub fn skip_checks(self, skip_checks: bool) -> Self {
        Self { skip_checks, ..self }
    }

    /// Which expert gives up its slot in the cache.
    pub fn cache_policy(self, policy: Policy) -> Self {
        Self { cache: self.cache.policy(policy), ..self }
    }

    /// The most experts of the next layer that may be read on a guess, up to 64. 0 is off.
    pub fn lookahead(self, experts: usize) -> Self {
        Self { cache: self.cache.lookahead(experts), ..self }
    }

    /// Threads that read experts, up to 256. With 0, reads are synchronous.
    pub fn io_threads(self, threads: usize) -> Self {
        Self { cache: self.cache.readers(threads), ..self }
    }

    /// The most reads in flight; at least the number of reading threads.
    pub fn io_depth(self, reads: usize) -> Self {
        Self { cache: self.cache.depth(reads), ..self }
    }

    /// How long a pass waits for a silent disk before it fails; two minutes by default.
    /// Synchronous reads have no limit.
    pub fn read_timeout(self, timeout: Duration) -> Self {
        Self { read_timeout: Some(timeout), ..self }
    }

    /// The most bytes a second at which experts and a streamed trunk are read, over all threads and
    /// drives. It leaves the disk to other work. The default, 0, is no limit.
    pub fn read_limit(self, bytes_per_second: u64) -> Self {
        Self { read_limit: bytes_per_second, ..self }
    }

    /// Keeps the expert cache within these bytes, or at its [smallest](crate::Plan::min_expert_cache)
    /// if that is more. Sessions may have the rest of the budget.
    pub fn expert_cache_limit(self, bytes: u64) -> Self {
        Self { most_cache: Some(bytes), ..self }
    }

    /// Keeps the trunk out of swap. A refusal is a warning.
    pub fn lock_trunk(self, lock: bool) -> Self {
        Self { lock_trunk: lock, ..self }
    }

    /// Keeps the expert cache out of swap. A refusal is a warning.
    pub fn lock_cache(self, lock: bool) -> Self {
        Self { cache: self.cache.lock(lock), ..self }
    }

    /// The hotlist to warm the cache from and to save to; by default `usage.waste` in the
    /// container.
    pub fn hotlist(self, path: impl Into<PathBuf>) -> Self {
        Self { hotlist: Some(path.into()), ..self }
    }

    pub(crate) fn chosen_kv_bits(&self) -> KvBits {
        self.kv_bits.unwrap_or(match self.precision {
            Precision::Fast => KvBits::F16,
            Precision::Exact => KvBits::F32,
        })
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.read_timeout.unwrap_or(Duration::from_secs(120))
    }

    pub(crate) fn check_policy(&self) -> CheckPolicy {
        match (self.verify, self.skip_checks) {
            (true, _) => CheckPolicy::EveryRead,
            (false, true) => CheckPolicy::Never,
            (false, false) => CheckPolicy::FirstRead,
        }
    }

    pub(crate) fn access(&self) -> Access {
        if self.buffered { Access::Buffered } else { Access::Direct }
    }

    pub(crate) fn top_k(&self, model: &spec::Model) -> Result<usize> {
        match (self.experts_per_token, model.moe().top_k) {
            (0, trained) => Ok(trained),
            (given, trained) if given <= trained => Ok(given),
            (given, trained) => Err(Error::Option {
                name: "experts_per_token",
                reason: format!(
                    "{given} is more than the {trained} that the model was trained with"
                ),
            }),
        }
    }

    pub(crate) fn cache_bonus(&self) -> Result<CacheBonus> {
        let given = self.prefer_cached;
        if given == 0.0 || (0.001..=10.0).contains(&given) {
            return Ok(CacheBonus((given * 1000.0).round() as u16));
        }
        let reason = format!("is {given}; use a number from 0.001 to 10, or 0 for none");
        Err(Error::Option { name: "prefer_cached", reason })
    }

    /// The options that decide how fast a layer runs, for timing a slice in place of the model.
    pub(crate) fn for_stand_in(&self) -> Self {
        let Self { threads, backend, precision, buffered, verify, experts_per_token, .. } = *self;
        let (cpus, other) = (self.cpus.clone(), Self::default().skip_checks(self.skip_checks));
        let other = other.kv_bits(self.chosen_kv_bits());
        Self { threads, cpus, backend, precision, buffered, verify, experts_per_token, ..other }
    }
}
