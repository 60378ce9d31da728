//! Where the time of forward passes goes.

use std::time::{Duration, Instant};

use waste_kernels::Matrix;

/// A part of the forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Reading embedding rows.
    Embedding,
    /// Products with the trunk's matrices, other than routers and the head.
    Trunk,
    /// Attention, without its projections.
    Attention,
    /// Routers, for this layer's choice and for lookahead.
    Routing,
    /// Products with routed experts.
    Experts,
    /// Waiting for experts, or for a streamed trunk, to arrive from disk.
    Waiting,
    /// The output head.
    Head,
    /// Norms, residuals and the rest.
    Other,
    /// Hyper-connections, with their products and their part in lookahead.
    Hyper,
    /// Requesting rows of n-gram tables, and waiting for them to arrive from disk.
    Rows,
    /// The indexers of sparse attention, without their projections.
    Indexer,
    /// Products on a GPU, with their transfers. Only their time is counted.
    Gpu,
}

impl Phase {
    /// Every phase.
    pub const ALL: &[Self] = &[
        Self::Embedding,
        Self::Trunk,
        Self::Attention,
        Self::Hyper,
        Self::Indexer,
        Self::Routing,
        Self::Experts,
        Self::Gpu,
        Self::Waiting,
        Self::Rows,
        Self::Head,
        Self::Other,
    ];

    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Embedding => "embedding",
            Self::Trunk => "trunk",
            Self::Attention => "attention",
            Self::Hyper => "hyper",
            Self::Indexer => "indexer",
            Self::Routing => "routing",
            Self::Experts => "experts",
            Self::Gpu => "gpu",
            Self::Waiting => "waiting",
            Self::Rows => "rows",
            Self::Head => "head",
            Self::Other => "other",
        }
    }
}

/// What one phase has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Work {
    /// The time on the clock.
    pub time: Duration,
    /// The bytes of weights and state that it had to take from memory.
    pub bytes: u64,
    /// The multiply-adds that its equations call for.
    pub multiply_adds: u64,
    /// How many of those are a prompt's attention, for the 16-bit integer kernels.
    pub int16_multiply_adds: u64,
}

/// The work of every phase since a model was opened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile {
    phases: [Work; Phase::ALL.len()],
    pub(crate) parallel_time: Duration,
}

impl Profile {
    /// The work of one phase.
    pub fn get(&self, phase: Phase) -> Work {
        self.phases[phase as usize]
    }

    /// The time of all phases.
    pub fn time(&self) -> Duration {
        self.phases.iter().map(|work| work.time).sum()
    }

    /// The share of `total` that no number of threads could share. `total` is the time on the clock for
    /// these passes and all between them, such as sampling. Waiting for experts or a GPU does not count,
    /// and neither does waiting for the last thread of a parallel step.
    pub fn one_thread_share(&self, total: Duration) -> f64 {
        let others = self.parallel_time + self.get(Phase::Waiting).time + self.get(Phase::Gpu).time;
        total.saturating_sub(others).as_secs_f64() / total.as_secs_f64().max(f64::MIN_POSITIVE)
    }

    /// What has been added since an earlier snapshot.
    pub fn since(&self, earlier: &Self) -> Self {
        let phases = std::array::from_fn(|phase| {
            let (now, then) = (self.phases[phase], earlier.phases[phase]);
            Work {
                time: now.time.saturating_sub(then.time),
                bytes: now.bytes.wrapping_sub(then.bytes),
                multiply_adds: now.multiply_adds.wrapping_sub(then.multiply_adds),
                int16_multiply_adds: now.int16_multiply_adds.wrapping_sub(then.int16_multiply_adds),
            }
        });
        Self { phases, parallel_time: self.parallel_time.saturating_sub(earlier.parallel_time) }
    }
}

/// Charges each moment of a pass to one phase.
pub(crate) struct Profiler {
    pub profile: Profile,
    last: Instant,
}

impl Profiler {
    pub fn new() -> Self {
        Self { profile: Profile::default(), last: Instant::now() }
    }

    /// Discards the time since the last lap, which belongs to no pass.
    pub fn restart(&mut self) {
        self.last = Instant::now();
    }

    /// Charges the time since the last lap to `phase`.
    pub fn lap(&mut self, phase: Phase) {
        let before = std::mem::replace(&mut self.last, Instant::now());
        self.profile.phases[phase as usize].time += self.last - before;
    }

    pub fn count(&mut self, phase: Phase, bytes: usize, multiply_adds: usize) {
        let work = &mut self.profile.phases[phase as usize];
        work.bytes = work.bytes.wrapping_add(bytes as u64);
        work.multiply_adds = work.multiply_adds.wrapping_add(multiply_adds as u64);
    }

    pub fn count_attention(&mut self, bytes: usize, multiply_adds: usize, in_integers: bool) {
        self.count(Phase::Attention, bytes, multiply_adds);
        if in_integers {
            let count = &mut self.profile.phases[Phase::Attention as usize].int16_multiply_adds;
            *count = count.wrapping_add(multiply_adds as u64);
        }
    }

    pub fn count_product(&mut self, phase: Phase, matrix: &Matrix, tokens: usize) {
        self.count(phase, matrix.bytes(), matrix.rows() * matrix.cols() * tokens);
    }
}
