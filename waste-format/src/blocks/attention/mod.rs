//! The kinds of attention, one module for each.

mod compressed;
mod delta_net;
mod gqa;
mod indexer;
mod kda;
mod mla;

pub(crate) use self::compressed::MAX_RATIO;
pub use self::compressed::{
    Candidates, Compressed, Compressor, Entries, EntryChoice, EntrySource, IndexKeys,
};
pub use self::delta_net::{DeltaNet, DeltaNetLayout};
pub use self::gqa::{Gqa, QkNorm};
pub use self::indexer::{
    FusedIndexer, IndexQueries, Indexer, IndexerKind, KeyPooling, LatentIndexer,
};
pub use self::kda::Kda;
pub use self::mla::Mla;
use super::rope::Rope;
use super::tensor::Tensor;

/// A layer's attention.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attention {
    /// Kimi Delta Attention: a gated linear recurrence.
    Kda(Box<Kda>),
    /// Multi-head latent attention.
    Mla(Box<Mla>),
    /// Grouped-query attention with rotary positions.
    Gqa(Box<Gqa>),
    /// Gated DeltaNet: a gated linear recurrence with one decay for each head.
    DeltaNet(Box<DeltaNet>),
    /// A window of positions, and compressed entries for older ones.
    Compressed(Box<Compressed>),
}

impl Attention {
    /// Its tensors.
    pub fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Kda(kda) => kda.tensors(),
            Self::Mla(mla) => mla.tensors(),
            Self::Gqa(gqa) => gqa.tensors(),
            Self::DeltaNet(net) => net.tensors(),
            Self::Compressed(compressed) => compressed.tensors(),
        }
    }

    /// Whether it attends to chosen or compressed positions.
    pub(crate) fn is_sparse(&self) -> bool {
        match self {
            Self::Kda(_) | Self::DeltaNet(_) => false,
            Self::Mla(mla) => mla.indexer.is_some(),
            Self::Gqa(gqa) => gqa.indexer.is_some(),
            Self::Compressed(_) => true,
        }
    }

    /// Its rotary positions, if it has any.
    pub(crate) fn rope(&self) -> Option<&Rope> {
        match self {
            Self::Kda(_) | Self::DeltaNet(_) => None,
            Self::Mla(mla) => mla.rope.as_ref(),
            Self::Gqa(gqa) => Some(&gqa.rope),
            Self::Compressed(compressed) => Some(&compressed.rope),
        }
    }

    /// The matrix that is also multiplied from the other side, if it has one.
    pub(crate) fn transposed(&self) -> Option<&Tensor> {
        if let Self::Mla(mla) = self { Some(&mla.kv_b) } else { None }
    }

    /// The projection whose result is added to the residual stream.
    pub(crate) fn output(&self) -> &Tensor {
        match self {
            Self::Kda(kda) => &kda.out,
            Self::Mla(mla) => &mla.out,
            Self::Gqa(gqa) => &gqa.out,
            Self::DeltaNet(net) => &net.out,
            Self::Compressed(compressed) => &compressed.out,
        }
    }
}
