//! Reading a Hugging Face checkpoint, from a folder or from the hub.
//!
//! [`SourceFiles`] reads the bytes of files. [`Checkpoint`] reads the headers of the safetensors
//! shards, and *binds* each tensor that the model calls for: it finds the tensor by name, checks
//! its shape, and returns the [`Span`] where its weights lie. Reading a span gives [`Weights`],
//! which decode to f32 whichever of the [`encodings`] they are stored in.

mod checkpoint;
mod encodings;
mod files;
mod index;
mod prefetch;
mod shard_header;
mod shard_list;
mod shard_presence;
mod shard_storage;
pub(crate) mod side_files;
mod stream;
mod table;
mod unbound;
mod weights;

pub(crate) use self::checkpoint::Checkpoint;
pub use self::files::Source;
pub(crate) use self::files::{CONFIG_FILE, SourceFiles};
pub(crate) use self::index::{INDEX_FILE, Index, SINGLE_FILE};
pub(crate) use self::prefetch::Prefetch;
pub(crate) use self::shard_header::ShardSummary;
pub(crate) use self::shard_list::{DOWNLOADED, RECLAIMED, RECLAIMED_HEADERS, ShardList};
pub(crate) use self::shard_presence::{MissingShards, Shards};
pub(crate) use self::shard_storage::{ShardFile, remove_links};
pub(crate) use self::stream::WeightStream;
pub(crate) use self::table::TableSource;
pub(crate) use self::unbound::{UnboundTensors, unused_shards};
pub(crate) use self::weights::{Span, Weights, total_bytes};
