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

mod bank_file;
mod banks;
mod batch;
mod conversation;
mod distribution;
mod draft;
mod error;
mod exclusive;
mod forecast;
mod generate;
#[cfg(feature = "grammar")]
mod grammar;
mod hotlist;
mod images;
mod integrity;
mod layers;
mod limits;
mod mirrors;
mod model;
mod network;
mod observer;
mod options;
mod perplexity;
mod plan;
mod prefix;
pub mod probe;
mod profile;
mod routes;
mod sampling;
mod scratch;
mod session;
mod state_file;
mod supported;
mod trunk;
mod variables;

pub use conversation::Conversation;
pub use distribution::Distribution;
pub use draft::Drafter;
pub use error::{Error, Result};
pub use forecast::{Forecast, Speed};
pub use generate::{Finish, Generation, Generator, Piece, Reply, StopFilter, Timing};
#[cfg(feature = "grammar")]
pub use grammar::{Constraint, Grammars};
pub use images::{Image, ImageEncoding};
pub use limits::{Limit, Limits};
pub use model::Model;
pub use observer::{Observer, Progress, Route, Stage};
pub use options::{Options, Precision};
pub use perplexity::{Comparison, Perplexity, Score};
pub use plan::Plan;
pub use prefix::{PendingSave, PrefixKey, Prefixes};
pub use profile::{Phase, Profile, Work};
pub use routes::RouteLog;
pub use sampling::{Sampler, Sampling, SamplingError};
pub use session::save::SessionFile;
pub use session::{Logits, Segment, Session};
pub use waste_cache::{HotlistError, Policy as CachePolicy, Stats};
pub use waste_io::CpuList;
pub use waste_kernels::Backend;
pub use {waste_format as format, waste_io as io, waste_tokenizer as tokenizer};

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
