//! Runs mixture-of-experts models far larger than RAM.
//!
//! A [`Model`] keeps a container's trunk in memory and streams its experts from disk, within a RAM
//! budget. A [`Session`] is the state of one sequence of tokens.
//!
//! ```
//! use waste_model::{Model, Options, format::synth};
//!
//! # let dir = tempfile::tempdir()?;
//! # let (dir, shape) = (dir.path(), synth::Shape::Tiny);
//! # synth::write(dir, &shape.config(), &shape.settings(), 1)?;
//! let model = Model::open(dir, &Options::default().budget(1 << 30))?;
//! let mut session = model.session()?;
//! let logits = model.eval(&mut session, &[72, 105], &mut ())?;
//! assert_eq!(logits.len(), model.manifest().model().vocab);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The library never prints or reads the environment. Warnings go to [`tracing`].

// Each module uses only those that come before it in this order: error, observer, options, weights,
// gpu, compute, state, images, network, plan, model, persist, generate, measure.
mod compute;
mod error;
mod generate;
mod gpu;
mod images;
mod measure;
mod model;
mod network;
mod observer;
mod options;
mod persist;
mod plan;
mod state;
#[doc(hidden)]
pub mod testing;
mod weights;

pub use compute::profile::{Phase, Profile, Work};
pub use error::{Error, Result};
pub use generate::conversation::{Ask, Conversation};
pub use generate::draft::Drafter;
pub use generate::generator::Generator;
#[cfg(feature = "grammar")]
pub use generate::grammar::{Constraint, Grammars};
pub use generate::output::{
    Finish, Reply, ReplyDelta, ScoredToken, Timing, TokenLogprob, ToolCall,
};
pub use generate::reply::{ReplyInProgress, StopFilter};
pub use generate::settings::Generation;
pub use gpu::{GpuInfo, GpuPlan, GpuStats, gpus};
pub use measure::estimate::{Bottleneck, Estimate, Fit};
pub use measure::forecast::{Forecast, Speed};
pub use measure::limits::{Limit, Limits};
pub use measure::perplexity::{Comparison, Perplexity, Score};
pub use measure::routes::RouteLog;
pub use measure::scorecard::{Measured, Scorecard};
pub use measure::time_left::{PrefillCost, TimeLeft};
pub use measure::verdict::{Advice, Assessment, Change, Shortfall, Verdict};
pub use model::{ImageEncoding, Model};
#[doc(hidden)]
pub use network::probe;
pub use observer::{DroppedTurns, Observer, Prefill, Progress, Route, Stage};
pub use options::{GpuChoice, Options, Precision};
pub use persist::prefix_cache::{PendingSave, PrefixKey, Prefixes};
pub use persist::session_file::save::SessionFile;
pub use plan::{ContextAdvice, Plan};
pub use state::{Image, Logits, Segment, Session};
pub use waste_cache::{ExpertMap, ExpertStatus, HotlistError, Loan, Policy as CachePolicy, Stats};
pub use waste_io::CpuList;
pub use waste_kernels::{Backend, KvBits};
pub use waste_sample::{Distribution, Sampler, Sampling, SamplingError};
pub use {waste_format as format, waste_io as io, waste_tokenizer as tokenizer};

/// The former name of [`ReplyDelta`].
#[deprecated(note = "renamed to `ReplyDelta`")]
pub type Piece<'a> = ReplyDelta<'a>;

/// Images before they are encoded.
pub mod vision {
    pub use waste_vision::{Error, MAX_PIXELS, Picture, Preparation, dimensions};
}

const _: () = assert!(cfg!(target_endian = "little"), "stored floats are used in place");

/// One line that names this version, the newest container format and the kernels.
pub fn build_line(backend: Backend) -> String {
    let (version, cpu) = (env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    let (container, kernels) = (format::NEWEST_VERSION, backend.name());
    format!("WASTE {version} (container v{container}, backend {kernels}, crc32 crc32fast, {cpu})")
}
