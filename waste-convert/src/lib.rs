//! Converts Hugging Face checkpoints to WASTE containers.
//!
//! [`convert`] streams a checkpoint from a folder or a hub, and keeps no copy of it. The output
//! does not depend on the thread count or on interruptions: calling it again resumes. A [`Store`]
//! gives each hub model a folder where it is found again with no network. A [`Download`]
//! keeps the shards, for those who want them.
//!
//! [`resolve_name`] finds the model that a short name or an address means, a [`Survey`] says which
//! models of the catalogue fit this machine, and a [`Pull`] brings one into the store.
//!
//! Experts are stored in trellis codes of 3 bits, unless [`Options::experts`] says otherwise. The C
//! engine reads only residual vector quantization, such as [`Experts::Vq3r`].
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

// The modules form layers, and none imports from a later one:
//
// - `layers`, `error`, `progress`, `hex` and `disk` are small things that all others share.
// - `hub` reads files from a Hugging Face hub, and `options` has the choices of a conversion.
// - `source` reads the tensors of a checkpoint, in any source encoding.
// - `download` copies a checkpoint from the hub into a folder.
// - `encode` turns weights into the bytes of a weight format.
// - `job` plans a conversion, writes its files, and resumes it.
// - `verify` checks a finished container, and `store` keeps one for each hub id.
// - `pull` converts into the store, and `catalogue` lists the models that have a short name.
mod catalogue;
mod disk;
mod download;
mod encode;
mod error;
mod hex;
mod hub;
mod job;
mod layers;
mod options;
mod progress;
mod pull;
mod source;
mod store;
mod verify;

pub use catalogue::{Candidate, CatalogueEntry, Survey, resolve_name};
pub use download::{Download, DownloadOptions, RemoteFile};
pub use error::Error;
pub use hub::{HubId, HubOptions};
pub use job::{Estimate, convert, estimate};
pub use layers::Layers;
pub use options::{Effort, Experts, Options, Reclaim, TrunkBits};
pub use progress::{Progress, Stage};
pub use pull::Pull;
pub use source::Source;
pub use store::{State, Store, Stored};
pub use verify::{Comparison, Damage, Verdict, WeightError, verify};

type Result<T> = std::result::Result<T, Error>;
