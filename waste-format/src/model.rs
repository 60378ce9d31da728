//! A model as data: its global values, its layers, and the name and shape of every tensor.
//!
//! Each family has one module that fills in this description. Nothing else knows a family or spells
//! a tensor's name.
//!
//! The enums gain variants as families are added. Code that runs a model must refuse a variant that
//! it does not know, and never treat it as another.
//!
//! Every dimension is bounded, so that sizes computed from them fit in 64 bits: at most 1,024
//! layers, 65,536 experts, 2²⁰ for a width in the config and 2²² for a side of a tensor.

pub use crate::blocks::attention::{
    Attention, Candidates, Compressed, Compressor, DeltaNet, DeltaNetLayout, Entries, EntryChoice,
    EntrySource, FusedIndexer, Gqa, IndexKeys, IndexQueries, Indexer, IndexerKind, Kda, KeyPooling,
    LatentIndexer, Mla, QkNorm,
};
pub use crate::blocks::expert_source::ExpertSource;
pub use crate::blocks::feed_forward::FeedForward;
pub use crate::blocks::hyper::{
    GatedConnection, GatedMix, HyperConnection, SinkhornConnection, StreamMerge, StreamWeights,
};
pub use crate::blocks::mlp::{Activation, Mlp};
pub use crate::blocks::model::{Layer, Model};
pub use crate::blocks::moe::{ExpertBiases, Latent, Moe};
pub use crate::blocks::ngram::{Engram, Ngram, NgramKind, NgramSource, Ple};
pub use crate::blocks::norm::NormedProjection;
pub use crate::blocks::residual::Mixer;
pub use crate::blocks::rope::{Rope, Yarn};
pub use crate::blocks::router::{Groups, Router, RouterKind};
pub use crate::blocks::tensor::{Role, Tensor};
pub use crate::families::TensorSource;
