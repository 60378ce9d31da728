//! How near the engine comes to this machine's limits, on a slice of a model with random weights.
//!
//! A machine's speed drifts, so each round measures its limit right after its work, and the round with
//! the median share stands for all.

mod run;

use std::path::Path;
use std::time::{Duration, Instant};

use waste_format::{MANIFEST_FILE, Manifest, synth};

use self::run::{Progress, Run};
use super::scratch;
use crate::{Observer, Options, Phase, Plan, Result, Stats};

const LAYERS: usize = 4;
const ROUNDS: usize = 3;
/// The most bytes of experts in a slice.
const EXPERT_BYTES: u64 = 7_000_000_000;
const REPLY_TOKENS: usize = 32;
/// The tokens of a prompt whose only purpose is to come before a reply.
const SHORT_PROMPT: usize = 4;
/// The cache of streamed decoding holds one of this many experts.
const CACHED_PART: u64 = 8;
const DISK_TIME: Duration = Duration::from_secs(1);

/// Something that was reached, and what the machine allows.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Measured {
    /// The tokens a second.
    pub speed: f64,
    /// The bytes or the multiply-adds a second of the work.
    pub rate: f64,
    /// Those of a plain loop that does nothing else.
    pub limit: f64,
    /// The share of the rate that went to wrong guesses of experts. It is 0 unless the work is reading.
    pub wasted: f64,
}

impl Measured {
    /// The share of the limit that was reached.
    pub fn share(&self) -> f64 {
        self.rate / self.limit
    }
}

/// The speed of each phase on a slice of a model, against the limit that bounds it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scorecard {
    /// The slice that was measured.
    pub slice: Manifest,
    /// The number of compute threads.
    pub threads: usize,
    /// False if the drive refused direct reads, so that its figures may be the page cache's.
    pub direct_io: bool,
    /// False if even the smallest slice did not fit the RAM, so that cached work had to read.
    pub is_cached: bool,
    /// Decoding with every expert in RAM, in bytes of weights and state, against the memory bus.
    pub cached: Measured,
    /// Decoding with an eighth of the experts in RAM, in bytes read, against the drive.
    pub streamed: Measured,
    /// The same with reads held to [`SLOW_DRIVE`](Self::SLOW_DRIVE), or to the drive's own speed if
    /// that is less.
    pub throttled: Measured,
    /// The products of the trunk and the experts in a prompt of [`PROMPT_TOKENS`](Self::PROMPT_TOKENS),
    /// with every expert in RAM, against the int8 rate of the vector units. Its speed is that of the
    /// whole prompt.
    pub prefill: Measured,
    /// The share of cached decoding, sampling included, that no number of threads could share.
    pub one_thread: f64,
    /// The time from opening the slice to the first token after a prompt of one.
    pub start: Duration,
    /// The time that the drive needs for the trunk and for that token's experts.
    pub start_reads: Duration,
}

impl Scorecard {
    /// The length of the prompt of [`prefill`](Self::prefill).
    pub const PROMPT_TOKENS: usize = 512;
    /// The bytes a second of a SATA drive.
    pub const SLOW_DRIVE: u64 = 500_000_000;

    /// Measures four layers of the model with the threads and the kernels that `options` choose.
    ///
    /// They keep their width and the vocabulary, but not the size of any n-gram tables.
    /// Their experts are halved until they take at most 7 GB,
    /// and fit this machine's RAM. The slice is held in the folder `dir` for a minute or so.
    pub fn measure(
        manifest: &Manifest,
        dir: impl AsRef<Path>,
        options: &Options,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let most = manifest.model().max_context.unwrap_or(usize::MAX);
        let context = most.min(Self::PROMPT_TOKENS + REPLY_TOKENS);
        // Drafts would measure how much the text repeats itself.
        let options = options.for_stand_in().drafts(false).context(context);
        let slice = fitting_slice(manifest, &options)?;
        let (folder, _) = scratch::write(dir.as_ref(), slice.clone(), observer)?;
        let mut progress = Progress::new(observer, 4 * ROUNDS + 3);

        let model = progress.open(folder.path(), &options)?;
        let (threads, prompt) = (model.threads(), context.saturating_sub(REPLY_TOKENS).max(1));
        // This reads the experts, and makes all memory resident.
        progress.run(&model, prompt, REPLY_TOKENS)?;
        let (mut cached, mut prefill, mut one_thread) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            let (long, _) = progress.run(&model, prompt, 1)?;
            let limits = model.measure_cores()?;
            let (_, reply) = progress.run(&model, SHORT_PROMPT, REPLY_TOKENS)?;
            prefill.push(long.products(limits.int8));
            cached.push(reply.memory_traffic(limits.memory));
            one_thread.push(reply.profile.one_thread_share(reply.timing.time));
        }
        let is_cached = model.plan().expert_cache_bytes >= Some(expert_bytes(&slice));
        let direct_io = model.direct_io();
        drop(model);
        // The multipliers have one speed, which a round can only have measured too low.
        let int8 = prefill.iter().map(|round| round.limit).fold(0.0, f64::max);
        prefill.iter_mut().for_each(|round| round.limit = int8);

        let streaming = options.clone().expert_cache_limit(expert_bytes(&slice) / CACHED_PART);
        let (model, mut streamed) = (progress.open(folder.path(), &streaming)?, Vec::new());
        progress.run(&model, SHORT_PROMPT, REPLY_TOKENS)?;
        for _ in 0..ROUNDS {
            let (_, reply) = progress.run(&model, SHORT_PROMPT, REPLY_TOKENS)?;
            streamed.push(reply.reads(model.measure_disk(reply.timing.time.min(DISK_TIME))?));
        }
        drop(model);
        let streamed = median(streamed, Measured::share);

        let model = progress.open(folder.path(), &streaming.read_limit(Self::SLOW_DRIVE))?;
        let (_, reply) = progress.run(&model, 1, REPLY_TOKENS / 4)?;
        let throttled = reply.reads(streamed.limit.min(Self::SLOW_DRIVE as f64));
        drop(model);

        let (mut starts, mut bytes) = (Vec::new(), 0);
        for _ in 0..ROUNDS {
            let started = Instant::now();
            let model = progress.open(folder.path(), &options)?;
            progress.run(&model, 1, 1)?;
            starts.push(started.elapsed());
            bytes = model.plan().trunk_bytes + model.plan().working_set_bytes;
        }
        Ok(Self {
            slice,
            threads,
            direct_io,
            is_cached,
            cached: median(cached, Measured::share),
            streamed,
            throttled,
            prefill: median(prefill, Measured::share),
            one_thread: median(one_thread, |&share| share),
            start: median(starts, Duration::as_secs_f64),
            start_reads: Duration::from_secs_f64(bytes as f64 / streamed.limit),
        })
    }
}

impl Run {
    fn measured(&self, amount: u64, time: Duration, limit: f64) -> Measured {
        Measured {
            speed: self.timing.rate(),
            rate: amount as f64 / time.as_secs_f64(),
            limit,
            wasted: 0.0,
        }
    }

    fn memory_traffic(&self, limit: f64) -> Measured {
        let bytes = Phase::ALL.iter().map(|&phase| self.profile.get(phase).bytes).sum();
        self.measured(bytes, self.timing.time, limit)
    }

    fn reads(&self, limit: f64) -> Measured {
        let Stats { bytes_read, misses, guesses_issued, guesses_right, .. } = self.stats;
        let wrong = guesses_issued.saturating_sub(guesses_right);
        let wasted = wrong as f64 / (wrong + misses).max(1) as f64;
        Measured { wasted, ..self.measured(bytes_read, self.timing.time, limit) }
    }

    fn products(&self, limit: f64) -> Measured {
        let [trunk, experts] = [Phase::Trunk, Phase::Experts].map(|phase| self.profile.get(phase));
        self.measured(trunk.multiply_adds + experts.multiply_adds, trunk.time + experts.time, limit)
    }
}

fn median<T>(mut values: Vec<T>, key: impl Fn(&T) -> f64) -> T {
    values.sort_by(|a, b| key(a).total_cmp(&key(b)));
    values.swap_remove(values.len() / 2)
}

fn expert_bytes(slice: &Manifest) -> u64 {
    let records = slice.banks().len() * slice.model().moe().experts;
    (records * slice.record_layout().record_bytes()) as u64
}

/// The slice with the most experts that all stay in the cache. It has at least those of one token.
fn fitting_slice(manifest: &Manifest, options: &Options) -> Result<Manifest> {
    let (layers, moe) = (LAYERS.min(manifest.model().layers.len()), manifest.model().moe());
    let mut experts = moe.experts;
    loop {
        let slice = synth::small_slice(manifest, layers, experts);
        let slice = slice.map_err(|fault| fault.in_file(MANIFEST_FILE))?;
        let cache = Plan::for_manifest(&slice, options)?.expert_cache_bytes.unwrap_or(0);
        if expert_bytes(&slice) <= cache.min(EXPERT_BYTES) || experts / 2 < moe.top_k {
            return Ok(slice);
        }
        experts /= 2;
    }
}
