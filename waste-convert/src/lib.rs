//! Converts Hugging Face checkpoints to WASTE containers.
//!
//! [`convert`] streams a checkpoint from a folder or a hub, and keeps no copy of it. The output
//! does not depend on the thread count or on interruptions: calling it again resumes. A [`Store`]
//! gives each hub model a folder where it is found again with no network. A [`Download`]
//! keeps the shards, for those who want them.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//! use waste_convert::{HubId, Options, Source, Store, convert};
//!
//! let id: HubId = "ibm-granite/granite-3.1-1b-a400m-instruct".parse()?;
//! let store = Store::new("models");
//! if store.find(&id).is_none() {
//!     convert(&Source::Hub(id.clone()), store.path(&id), &Options::default(), |progress| {
//!         eprintln!("{}: {} of {} bytes", progress.stage, progress.done, progress.total);
//!         ControlFlow::Continue(())
//!     })?;
//! }
//! # Ok::<(), waste_convert::Error>(())
//! ```

mod calibrate;
mod checkpoint;
mod codebooks;
mod download;
mod error;
mod experts;
mod hub;
mod importance;
mod job;
mod layers;
mod ledger;
mod lock;
mod options;
mod output;
mod parts;
mod plan;
mod prefetch;
mod progress;
mod recipe;
mod reclaim;
mod side_files;
mod source;
mod space;
mod storage;
mod store;
mod trunk;
mod verify;
mod work;

pub use download::{Download, DownloadOptions, RemoteFile};
pub use error::Error;
pub use hub::{HubId, HubOptions};
pub use job::convert;
pub use layers::Layers;
pub use options::{Effort, Experts, Options, Reclaim, TrunkBits};
pub use plan::{Estimate, estimate};
pub use progress::{Progress, Stage};
pub use source::Source;
pub use store::{State, Store, Stored};
pub use verify::{Comparison, Damage, Verdict, WeightError, verify};

type Result<T> = std::result::Result<T, Error>;
