//! What the kinds of sparse attention share: pooling blocks of positions, choosing the best keys, and
//! attending to a list of chosen rows.

pub(crate) mod blocks;
pub(crate) mod gather;
pub(crate) mod indexer;
pub(crate) mod pool;
pub(crate) mod search;
